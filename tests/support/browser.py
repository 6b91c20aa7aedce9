"""Drive the pages in Chromium with mouse and keyboard events."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import quote

import numpy as np
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import sync_playwright

# The voxel axes along which each plane's pane extends.
HORIZONTAL_AXES = (1, 0, 0)
VERTICAL_AXES = (2, 2, 1)
PLANES = ("Sagittal", "Coronal", "Axial")
# Polls on every animation frame. Playwright's polling interval of up to 0.5 s is slower.
WAIT_FOR_SELECTOR_SCRIPT = """async selector => {
  for (const end = Date.now() + 60000; !document.querySelector(selector); await new Promise(requestAnimationFrame)) {
    if (Date.now() > end) throw new Error(`Timeout waiting for ${selector}`);
  }
}"""


@contextmanager
def launch_chromium():
    options = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options)


@contextmanager
def run_review_server(directory):
    """Yield the server's process, with its address as the attribute `url`."""
    command = [sys.executable, "-m", "renalkit", "review", os.fspath(directory), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            server.url = re.search(r"http://\S+", server.stdout.readline())[0]
            yield server
        finally:
            server.send_signal(signal.SIGINT)


class ReviewPage:
    """One tab of the review page."""

    def __init__(self, page, url):
        self.page, self.url = page, url

    def open(self, key):
        self.page.goto(f"{self.url}/#{quote(key)}")
        return self.wait_for_case(key)

    def wait_for_case(self, key):
        self.wait_until_drawn(key)
        self.wait_until_idle()
        self.stack = self.page.request.get(f"{self.url}/cases/{quote(key)}/pictures").json()
        return self

    def wait_until_drawn(self, key):
        self.wait_for_selector(f'#case:has(#report[href="results/{quote(key)}/report.html"]) .viewer[data-ready]')

    def wait_until_idle(self):
        self.wait_for_selector("#case:not(.busy)")

    def wait_for_selector(self, selector):
        self.page.evaluate(WAIT_FOR_SELECTOR_SCRIPT, selector)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        self.wait_until_idle()

    def get_text(self, selector):
        return self.page.inner_text(selector)

    def move_to_slice(self, point_mm):
        """Scroll the main pane to the slice of `point_mm`."""
        plane = PLANES.index(self.page.locator("canvas.plane").first.get_attribute("aria-label").split()[0])
        slice_offset = round(self._to_indices([point_mm])[0, plane]) - int(self.page.input_value("[name=slice]"))
        self.page.locator("canvas.plane").first.focus()
        self.press(*["ArrowDown" if slice_offset > 0 else "ArrowUp"] * abs(slice_offset))

    def to_pixels(self, path_mm):
        """Return the page coordinates of `path_mm` in the main pane, which must not be zoomed."""
        pane = self.page.locator("canvas.plane").first
        plane, box = PLANES.index(pane.get_attribute("aria-label").split()[0]), pane.bounding_box()
        axes, size = [HORIZONTAL_AXES[plane], VERTICAL_AXES[plane]], np.array([box["width"], box["height"]])
        spacing_mm = np.linalg.norm(np.array(self.stack["affine"])[:3, :3], axis=0)[axes]
        shape = np.array(self.stack["shape"])[axes]
        scales = spacing_mm * (size / (shape * spacing_mm)).min()
        return [box["x"], box["y"]] + (size - shape * scales) / 2 + (self._to_indices(path_mm)[:, axes] + 0.5) * scales

    def draw(self, path_mm, button="left", before_release=lambda: None):
        """Drag the mouse along `path_mm` on its slice, and wait for the result."""
        self.start_drawing(path_mm, button)
        before_release()
        self.page.mouse.up(button=button)
        self.wait_until_idle()

    def start_drawing(self, path_mm, button="left"):
        self.move_to_slice(path_mm[0])
        pixels = self.to_pixels(path_mm)
        self.page.mouse.move(*pixels[0])
        self.page.mouse.down(button=button)
        for pixel in pixels[1:]:
            self.page.mouse.move(*pixel)

    def _to_indices(self, points_mm):
        affine = np.array(self.stack["affine"])
        return (np.asarray(points_mm) - affine[:3, 3]) @ np.linalg.inv(affine[:3, :3]).T


def list_serious_violations(page):
    """Return the accessibility rules of axe-core that `page` violates with a serious or critical impact."""
    violations = Axe().run(page).response["violations"]
    serious = [entry for entry in violations if entry["impact"] in ("serious", "critical")]
    return [(entry["id"], entry["nodes"][0]["html"][:120]) for entry in serious]


def trace_contour_mm(label, side, axis):
    """Return points on the contour of the kidney's largest slice along the voxel axis `axis`."""
    from skimage.measure import find_contours

    kidney = label.voxels == side
    index = kidney.sum(axis=tuple({0, 1, 2} - {axis})).argmax()
    contour = max(find_contours(np.pad(kidney.take(index, axis), 1), 0.5), key=len) - 1
    return label.grid.to_world(np.insert(contour[:: len(contour) // 30 + 1], axis, index, axis=1))
