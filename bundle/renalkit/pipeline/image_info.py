"""Image metadata read from the headers of a file or directory."""

from dataclasses import asdict
from typing import Any

import numpy as np
from nibabel.orientations import aff2axcodes

from renalkit.imaging.frame_times import FrameTimes
from renalkit.imaging.io.reader import read_header
from renalkit.options.groups import ReadOptions
from renalkit.utils.atomic_io import PathLike


def info(
    path: PathLike, *, orientation: str | None = None, series: str | None = None, frame_times: FrameTimes | None = None
) -> dict[str, Any]:
    """Return an image's format, geometry, timing and acquisition metadata, from its headers only.

    Args:
        path: Image file or directory.
        orientation: Orientation override, as for --orientation.
        series: DICOM series selector, as for --series.
        frame_times: Frame interval in seconds, frame times in seconds, or path of a file of frame times.
    """
    header = read_header(path, ReadOptions(orientation, series, frame_times))
    has_affine = header.affine is not None
    geometry_note = header.geometry_error or "Its sides are unknown. State them with --orientation."
    return {
        "format": header.format,
        "shape": [int(size) for size in header.shape],
        "spacing_mm": [round(float(size), 6) if np.isfinite(size) else None for size in header.spacing_mm],
        "frames": int(header.frames),
        "frame_times_s": None if header.frame_times_s is None else np.round(header.frame_times_s, 4).tolist(),
        "orientation": "".join(aff2axcodes(header.affine)) if has_affine else None,
        "affine_ras": None if header.affine is None else header.affine.round(6).tolist(),
        **asdict(header.acquisition),
        "notes": [*header.notes, *([] if has_affine else [geometry_note])],
    }
