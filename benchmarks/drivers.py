"""Start renalkit's servers on loopback, and drive the review page in Chromium."""

import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import numpy as np
from playwright.sync_api import Browser, Page, sync_playwright
from skimage.measure import find_contours

from renalkit.imaging.geometry import Grid
from renalkit.imaging.image import Image, find_slice_axis

PLANE_NAMES = ("Sagittal", "Coronal", "Axial")
PANE_AXES = ([1, 2], [0, 2], [0, 1])  # The horizontal and vertical voxel axes of each plane's pane.
CONTOUR_POINT_COUNT = 30  # Maximum.
# Polls on every animation frame, because Playwright's polling interval of up to 0.5 s is too coarse.
WAIT_FOR_SELECTOR_SCRIPT = """async selector => {
  for (const end = Date.now() + 60000; !document.querySelector(selector); await new Promise(requestAnimationFrame)) {
    if (Date.now() > end) throw new Error(`Timeout waiting for ${selector}`);
  }
}"""


@contextmanager
def run_server(*arguments: str | Path) -> Iterator[tuple[str, int]]:
    """Run the renalkit command with `arguments` on a free port, and yield its URL and process id once it is ready."""
    command = [sys.executable, "-m", "renalkit", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            matches = (re.match(r"(Serving|Review) .* at (http://\S+)", line) for line in process.stdout or ())
            if (match := next(filter(None, matches), None)) is None:
                raise RuntimeError(f"`renalkit {arguments[0]}` exited before it was ready.")
            yield match[2], process.pid
        finally:
            process.send_signal(signal.SIGINT)


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    options = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options)


def trace_contour_mm(mask: Image, side: int) -> np.ndarray:
    """Return points, (n, 3), on the contour of the kidney's largest acquired slice."""
    kidney, axis = mask.voxels == side, find_slice_axis(mask)
    index = kidney.sum(axis=tuple({0, 1, 2} - {axis})).argmax()
    contour = max(find_contours(np.pad(kidney.take(index, axis), 1), 0.5), key=len) - 1
    return mask.grid.to_world(np.insert(contour[:: len(contour) // CONTOUR_POINT_COUNT + 1], axis, index, axis=1))


class TimedReviewPage:
    """One tab of the review page, with timed mouse gestures."""

    def __init__(self, page: Page, url: str) -> None:
        self.page, self._url = page, url

    def open_case(self, key: str) -> None:
        self.page.goto(f"{self._url}/#{quote(key)}")
        self.wait_for_case(key)

    def wait_for_case(self, key: str) -> None:
        """Wait until the case accepts input, and read the grid of its viewer."""
        self.wait_until_drawn(key)
        self._wait_until_idle()
        stack = self.page.request.get(f"{self._url}/cases/{quote(key)}/pictures").json()
        self._grid = Grid(tuple(stack["shape"]), np.array(stack["affine"]))

    def wait_until_drawn(self, key: str) -> None:
        self.wait_for_selector(f'#case:has(#report[href="results/{quote(key)}/report.html"]) .viewer[data-ready]')

    def wait_for_selector(self, selector: str) -> None:
        self.page.evaluate(WAIT_FOR_SELECTOR_SCRIPT, selector)

    def time_gesture(self, tool_key: str, path_mm: np.ndarray) -> float:
        """Draw `path_mm` (points, 3) with a tool, and return the seconds from release or confirmation until idle."""
        self._press_keys([tool_key])
        pane, indices = self.page.locator("canvas.plane").first, self._grid.to_index(path_mm)
        plane = PLANE_NAMES.index(str(pane.get_attribute("aria-label")).split()[0])
        slice_offset = round(indices[0, plane]) - int(self.page.input_value("[name=slice]"))
        self._press_keys(["ArrowDown" if slice_offset > 0 else "ArrowUp"] * abs(slice_offset))
        box, axes = pane.bounding_box(), PANE_AXES[plane]
        assert box is not None
        shape, spacing_mm = np.array(self._grid.shape)[axes], self._grid.spacing_mm[axes]
        origin, size = np.array([box["x"], box["y"]]), np.array([box["width"], box["height"]])
        scales = spacing_mm * (size / (shape * spacing_mm)).min()
        pixels = origin + (size - shape * scales) / 2 + (indices[:, axes] + 0.5) * scales
        self.page.mouse.move(*pixels[0])
        self.page.mouse.down()
        for pixel in pixels[1:]:
            self.page.mouse.move(*pixel)
        release_time_s = time.perf_counter()
        self.page.mouse.up()
        self.wait_for_selector("#case:not(.busy), #confirmation[open]")
        if self.page.evaluate("document.querySelector('#confirmation').open"):
            release_time_s = time.perf_counter()
            self.page.evaluate("document.querySelector('#confirmation .primary').click()")
            self._wait_until_idle()
        return time.perf_counter() - release_time_s

    def _press_keys(self, keys: list[str]) -> None:
        for key in keys:
            self.page.keyboard.press(key)
        self._wait_until_idle()

    def _wait_until_idle(self) -> None:
        self.wait_for_selector("#case:not(.busy)")
