"""Start the real server on loopback, and build requests as 3D Slicer does."""

import contextlib
import subprocess

import numpy as np
from scipy import ndimage

from tests.support.fork_server import get_forking_executable

SEGMENTS = ["right kidney", "left kidney", "background_scribbles", "foreground_scribbles"]
# Label values of the two scribble segments.
BACKGROUND = 3
FOREGROUND = 4


@contextlib.contextmanager
def run_label_server(studies, *options, env=None):
    """Yield the server's URL and its process."""
    command = [get_forking_executable(), "-m", "renalkit", "serve", "--studies", studies, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            line = next((line for line in process.stdout if line.startswith("Serving")), None)
            assert line, "the server ended before it was ready"
            yield line.split()[-1], process
        finally:
            process.terminate()


def build_slicer_params(selected):
    info = [{"name": name, "id": number} for number, name in enumerate(SEGMENTS, start=1)]
    return {
        "label_info": info,
        "selected_label_name": selected,
        "roi": [],
        "result_extension": ".nrrd",
        "result_dtype": "uint8",
        "result_compress": False,
    }


def paint_with_brush(grid, points_mm, radius_mm=5.0):
    """Return the mask that Slicer's default brush, a 10 mm sphere, paints at `points_mm`."""
    marks = np.zeros(grid.shape, bool)
    marks[tuple(np.rint(grid.to_index(points_mm)).astype(int).T)] = True
    return ndimage.distance_transform_edt(~marks, grid.spacing_mm) <= radius_mm


def to_foreground_scribbles(outline, side):
    return outline.replace_voxels((outline.voxels == side) * np.int16(FOREGROUND))
