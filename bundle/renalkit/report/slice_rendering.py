"""Render slices with contours in radiological convention: the patient's right is on the left of the image."""

from dataclasses import dataclass

import numpy as np
from PIL import Image as Picture
from PIL import ImageDraw, ImageFont

from renalkit.imaging.bolus import select_nephrogram_frame
from renalkit.imaging.geometry import AXIAL, CORONAL, LEFT, RIGHT, SIDE_COLOURS, Grid, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.modality import is_hounsfield
from renalkit.imaging.resample import resample
from renalkit.imaging.substructures import Part

WIDTH_PIXELS = 480  # of the longer side of a rendered slice
OVERVIEW_GAP_PIXELS = 4
TRAINING_OVERLAY_ZOOM = 5
CT_WINDOW_HU = (-125.0, 275.0)
REFERENCE_COLOUR = (80, 255, 80)
PART_COLOURS = {Part.CYST: (255, 220, 0), Part.MEDULLA: (255, 220, 0), Part.PELVIS: (60, 255, 120)}
PART_COLOURS[Part.MASS] = (255, 40, 200)
# RGB stops of the overlay's colour map, evenly spaced from low to high.
MAP_COLOURS = np.array([(40, 10, 90), (140, 40, 130), (230, 80, 90), (253, 165, 110), (252, 253, 190)])

# Heuristic values.
MARGIN_MM = 35.0
CYST_OPACITY = 0.22
WINDOW_PERCENTILES = (1, 99.7)  # the display window for modalities other than CT
SEARCH_WIDTH_PIXELS = 60  # of the slices sampled to find the largest cross-section
MAX_POINT_DISTANCE_MM = 3


@dataclass(frozen=True, eq=False)
class SliceRenderer:
    """Renders slices, normal to the patient axes, of the region of a scan around the kidneys."""

    scan: Image
    kidneys: Image  # (2, x, y, z): the right and the left mask, with values from 0 to 1
    bounds_mm: np.ndarray
    kidney_bounds_mm: np.ndarray
    window: tuple[float, float]
    reference: Image | None = None
    cysts: Image | None = None

    @classmethod
    def from_scan(
        cls,
        scan: Image,
        mask: Image,
        reference: Image | None = None,
        parts: Image | None = None,
        extra_points_mm: np.ndarray | None = None,
    ) -> "SliceRenderer":
        """Crop `scan` around the kidneys and choose its display window.

        Args:
            scan: Volume or time series. For a time series, the nephrogram frame is rendered.
            mask: Side labels (1 right, 2 left) on the scan's grid.
            reference: Reference mask on the scan's grid, drawn as a green contour.
            parts: `Part` labels on the scan's grid, from which cysts are tinted.
            extra_points_mm: World coordinates, (n, 3), that the cropped region must also contain.
        """
        scan, window = select_nephrogram_frame(scan), CT_WINDOW_HU if is_hounsfield(scan) else None
        labelled = mask.voxels if reference is None else mask.voxels | reference.voxels
        if labelled.max():
            kidney_box = find_bounding_box(labelled)
            box = find_bounding_box(labelled, np.ceil(MARGIN_MM / mask.grid.spacing_mm))
        else:
            kidney_box = box = tuple(slice(None, None, size // WIDTH_PIXELS + 1) for size in labelled.shape)
        if extra_points_mm is not None:
            points_mm = np.vstack([extra_points_mm, scan.grid.crop(box).get_bounds_mm()])
            centre_mm = (points_mm.min(axis=0) + points_mm.max(axis=0)) / 2
            box = scan.grid.find_covering_box(Grid.from_box(centre_mm, np.ptp(points_mm, axis=0), (1, 1, 1)))
        region = scan.crop(box).replace_voxels(scan.voxels[box].astype(np.float32))
        if window is None:
            low, high = np.percentile(region.voxels[::3, ::3, ::3], WINDOW_PERCENTILES)
            window = (float(low), float(max(high, low + 1e-6)))
        labels = mask.crop(kidney_box)
        side_masks = np.stack([labels.voxels == side for side in (RIGHT, LEFT)], axis=-1).astype(np.float32, order="C")
        kidneys, reference_mask, cysts = labels.replace_voxels(np.moveaxis(side_masks, -1, 0)), None, None
        if reference is not None:
            reference_mask = labels.replace_voxels((reference.voxels[kidney_box] > 0).astype(np.float32))
        if parts is not None and (is_cyst := parts.voxels[kidney_box] == Part.CYST).any():
            cysts = labels.replace_voxels(is_cyst.astype(np.float32))
        bounds_mm = region.grid.get_bounds_mm()
        return cls(region, kidneys, bounds_mm, labels.grid.get_bounds_mm(), window, reference_mask, cysts)

    def find_largest_slice_mm(self, axis: int) -> float:
        """Return the world coordinate along `axis` of the slice with the largest kidney cross-sections.

        The square roots of the two areas are summed, which favours the smaller kidney.
        """
        positions_mm = np.interp(np.arange(1, 12) / 12, [0, 1], self.kidney_bounds_mm[:, axis])
        grids = [self._make_slice_grid(axis, position_mm, SEARCH_WIDTH_PIXELS) for position_mm in positions_mm]
        areas = [resample(self.kidneys, grid, outside=0).sum(axis=(1, 2, 3)) for grid in grids]
        return float(positions_mm[np.sqrt(areas).sum(axis=1).argmax()])

    def render_slice(
        self, axis: int, position_mm: float, overlay: Image | None = None, points_mm: np.ndarray | None = None
    ) -> Picture.Image:
        """Return an RGB image of one slice with the kidney contours.

        Args:
            axis: Patient axis normal to the slice.
            position_mm: World coordinate of the slice along `axis`.
            overlay: Values from 0 to 1 that colour the kidneys. NaN voxels are not coloured.
            points_mm: World coordinates, (n, 3). Points within MAX_POINT_DISTANCE_MM of the slice are drawn in red.
        """
        plane = self._make_slice_grid(axis, position_mm, WIDTH_PIXELS)

        def sample_slice(image: Image, outside: float | None = 0) -> np.ndarray:
            return np.swapaxes(resample(image, plane, outside).squeeze(axis - 3), -1, -2)

        pixels = _apply_window(sample_slice(self.scan, self.window[0]), self.window)
        masks = sample_slice(self.kidneys) > 0.5
        if overlay is not None:
            inside = masks.any(axis=0) & np.isfinite(values := sample_slice(overlay))
            stops = np.linspace(0, 1, len(MAP_COLOURS))
            pixels[inside] = np.column_stack([np.interp(values[inside], stops, channel) for channel in MAP_COLOURS.T])
        if self.cysts is not None:
            inside = sample_slice(self.cysts) > 0.5
            pixels[inside] = pixels[inside] + CYST_OPACITY * (np.array(PART_COLOURS[Part.CYST]) - pixels[inside])
        if self.reference is not None:
            pixels[_find_contour(sample_slice(self.reference) > 0.5)] = REFERENCE_COLOUR
        for side, mask in zip((RIGHT, LEFT), masks, strict=True):
            pixels[_find_contour(mask)] = SIDE_COLOURS[side]
        draw = ImageDraw.Draw(rendered := Picture.fromarray(pixels))
        if points_mm is not None:
            visible_points_mm = points_mm[np.abs(points_mm[:, axis] - position_mm) < MAX_POINT_DISTANCE_MM]
            for column, row in np.delete(plane.to_index(visible_points_mm), axis, axis=1):
                draw.circle((column, row), 1, "red")
        font = ImageFont.load_default(20)
        for column, letter, side in ((6, "R", RIGHT), (rendered.width - 18, "L", LEFT)):
            draw.text((column, 4), letter, SIDE_COLOURS[side], font, stroke_width=2, stroke_fill="black")
        return rendered

    def render_overview(self) -> Picture.Image:
        """Return a coronal and an axial slice side by side."""
        panels = [self.render_slice(axis, self.find_largest_slice_mm(axis)) for axis in (CORONAL, AXIAL)]
        offset = panels[0].width + OVERVIEW_GAP_PIXELS
        montage = Picture.new("RGB", (offset + panels[1].width, max(panel.height for panel in panels)))
        for left_pixel, panel in zip((0, offset), panels, strict=True):
            montage.paste(panel, (left_pixel, (montage.height - panel.height) // 2))
        return montage

    def _make_slice_grid(self, axis: int, position_mm: float, width_pixels: int) -> Grid:
        """Return the one-voxel-thick grid of a slice whose longer side has `width_pixels` pixels."""
        centre_mm, size_mm = self.bounds_mm.mean(axis=0), np.ptp(self.bounds_mm, axis=0)
        pixel_mm = np.delete(size_mm, axis).max() / width_pixels
        shape = np.maximum(np.rint(size_mm / pixel_mm), 1)
        centre_mm[axis], shape[axis] = position_mm, 1
        return Grid.from_box(centre_mm, -shape * pixel_mm, shape)


def render_training_overlay(voxels: np.ndarray, target: np.ndarray, prediction: np.ndarray) -> Picture.Image:
    """Render the coronal slice with the largest `target` area, with the target contour in green.

    `voxels`, `target` and `prediction` all have shape (x, y, z), on the network's grid.
    """
    slice_index = int((target > 0).sum(axis=(0, 2)).argmax())

    def extract_slice(volume: np.ndarray) -> np.ndarray:
        pixels = volume[::-1, slice_index, ::-1].T
        return pixels.repeat(TRAINING_OVERLAY_ZOOM, axis=0).repeat(TRAINING_OVERLAY_ZOOM, axis=1)

    pixels = _apply_window(extract_slice(voxels), (float(voxels.min()), float(voxels.max()) + 1e-6))
    pixels[_find_contour(extract_slice(target) > 0)] = REFERENCE_COLOUR
    for side, colour in SIDE_COLOURS.items():
        pixels[_find_contour(extract_slice(prediction) == side)] = colour
    return Picture.fromarray(pixels)


def _apply_window(values: np.ndarray, window: tuple[float, float]) -> np.ndarray:
    """Map `values` linearly from `window` to 0-255, and return uint8 grey RGB of shape (..., 3)."""
    grey_levels = np.clip((values - window[0]) * (255 / (window[1] - window[0])), 0, 255).astype(np.uint8)
    return np.repeat(grey_levels[..., None], 3, axis=-1)


def _find_contour(mask: np.ndarray) -> np.ndarray:
    """Return the contour of a 2D `mask`: one pixel on each side of its boundary."""
    padded = np.pad(mask, 1)
    neighbours = (padded[2:, 1:-1], padded[:-2, 1:-1], padded[1:-1, 2:], padded[1:-1, :-2])
    return np.any([neighbour != mask for neighbour in neighbours], axis=0)
