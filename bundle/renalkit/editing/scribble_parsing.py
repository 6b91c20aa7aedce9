"""Classification of brush scribbles into slice outlines and correction strokes. The brush may be a large sphere."""

import numpy as np
from scipy import ndimage

from renalkit.imaging.image import Image
from renalkit.imaging.outline_extraction import MAX_GAP_MM, fill_enclosed_area
from renalkit.imaging.slice_outline import SliceOutline

# Heuristic thresholds, not fitted to data.
MIN_RING_AREA_GAIN = 0.2  # Relative increase in area when the scribble is filled.
MIN_RING_AREA_MM2 = 40.0  # Of the scribble before it is filled.
MIN_FILLED_WIDTH_MM = 18.0  # A wider solid scribble is a filled outline. 3D Slicer's brush is 10 mm wide.
MIN_OUTLINE_COVERAGE = 0.6  # Fraction of the kidney on its slice. A ring that encloses less marks a region to add.


def parse_scribbles(scribbles: Image, kidney_mask: np.ndarray) -> tuple[list[SliceOutline], np.ndarray]:
    """Split `scribbles` into slice outlines and correction strokes.

    Args:
        scribbles: Boolean image of the brushed voxels.
        kidney_mask: Current boolean mask of the kidney, on the grid of `scribbles`.

    Returns:
        The outlines, and a boolean mask of the remaining strokes.
    """
    outlines, strokes = [], np.zeros(scribbles.grid.shape, bool)
    # Dilation merges arcs that are separated by small gaps into one ring.
    kernel_size = 2 * (MAX_GAP_MM / 2 // scribbles.grid.spacing_mm).astype(int) + 1
    dilated = ndimage.maximum_filter(scribbles.voxels, kernel_size)
    components, component_count = ndimage.label(dilated, np.ones((3, 3, 3)))
    for component_label in range(1, component_count + 1):
        component, near_outlines = scribbles.voxels & (components == component_label), np.zeros_like(strokes)
        # Rings in different planes may intersect, so all three axes are tested.
        for axis in range(3):
            areas, pixel_mm = component.sum(axis=tuple({0, 1, 2} - {axis})), np.delete(scribbles.grid.spacing_mm, axis)
            for index in _find_peak_slices(areas, scribbles.grid.spacing_mm[axis]):
                scribble_slice, kidney_slice = component.take(index, axis), kidney_mask.take(index, axis)
                interior, is_ring = _fill_ring(scribble_slice, pixel_mm)
                unpainted_count = (kidney_slice & ~scribble_slice).sum()
                covers_kidney = (interior & kidney_slice).sum() >= MIN_OUTLINE_COVERAGE * unpainted_count
                is_wide = 2 * ndimage.distance_transform_edt(np.pad(interior, 1), pixel_mm).max() > MIN_FILLED_WIDTH_MM
                if (is_ring and covers_kidney) or (is_wide and not kidney_mask.any()):
                    outlines.append(SliceOutline.from_slice(interior, scribbles.grid, axis, index))
                    near_outlines |= outlines[-1].compute_plane_distance_mm(scribbles.grid) < MIN_FILLED_WIDTH_MM / 2
                elif is_ring:
                    np.moveaxis(strokes, axis, 0)[index] |= interior
        strokes |= component & ~near_outlines
    return outlines, strokes


def _find_peak_slices(areas: np.ndarray, spacing_mm: float) -> list[int]:
    """Return the indices of the annotated slices, which are the local maxima of `areas`.

    A spherical brush also marks adjacent slices, with a smaller area.
    """
    window_size = 2 * int(MIN_FILLED_WIDTH_MM / 3 / spacing_mm) + 1
    peaks, peak_count = ndimage.label((areas == ndimage.maximum_filter1d(areas, window_size)) & (areas > 0))
    return [round(centre) for (centre,) in ndimage.center_of_mass(areas, peaks, range(1, peak_count + 1))]


def _fill_ring(scribble: np.ndarray, pixel_mm: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the area that the 2D `scribble` encloses, and whether it is a ring.

    A ring is filled up to the centre line of its stroke. Any other scribble is returned unchanged.
    """
    filled = fill_enclosed_area(scribble, pixel_mm) if scribble.sum() * pixel_mm.prod() > MIN_RING_AREA_MM2 else None
    if filled is None or filled.sum() < (1 + MIN_RING_AREA_GAIN) * scribble.sum():
        return scribble, False
    hole_distance_mm = ndimage.distance_transform_edt(scribble | ~filled, pixel_mm)
    return filled & (hole_distance_mm <= ndimage.distance_transform_edt(filled, pixel_mm)), True
