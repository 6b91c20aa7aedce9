"""Random perturbation of bounding boxes and outlines, for augmentation."""

import numpy as np
from scipy import ndimage

from renalkit.cascade.detection import enforce_min_box_size
from renalkit.imaging.image import Image
from renalkit.imaging.morphology import close_mask
from renalkit.imaging.outline_perturbation import displace_outline
from renalkit.imaging.slice_outline import SliceOutline

# Heuristic distribution of the shift of a box face, in fractions of the box size.
BOX_SHIFT_SDS = (0.04, 0.1, 0.2)
BOX_SHIFT_SD_PROBABILITIES = (0.45, 0.37, 0.18)
MAX_BOX_SHIFT_FRACTION = 0.35

# Heuristic distribution of outlines. Positions are fractions of the kidney's slices.
SCAN_AXIS_PROBABILITY = 0.75
RANDOM_AXIS_PROBABILITIES = (0.15, 0.4, 0.45)  # of x, y and z
MIN_OUTLINE_AREA_VOXELS = 30
OUTLINE_COUNT_PROBABILITIES = (0.7, 0.2, 0.1)  # of 1, 2 and 3 outlines
FIRST_POSITION_SD = 0.16
POSITION_RANGE = (0.03, 0.97)
LARGE_OFFSET_PROBABILITY = 0.25
LARGE_OFFSET_RANGE_MM = (-5, 6)
OFFSET_SD_MM = 1.6
HILUM_CLOSING_PROBABILITY = 0.3  # many annotators draw straight across the hilum
HILUM_CLOSING_RADIUS_RANGE_MM = (3, 9)
CONTOUR_ERROR_RANGE_MM = (0.2, 1.8)
CONTOUR_SIGMA_RANGE_MM = (5, 18)


def jitter_box(bounds_mm: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return the (2, 3) box `bounds_mm` with simulated localiser or outline error: usually small, sometimes large."""
    shift_sd = random.choice(BOX_SHIFT_SDS, p=BOX_SHIFT_SD_PROBABILITIES)
    size_mm = np.ptp(enforce_min_box_size(bounds_mm), axis=0)
    shifts = np.clip(random.normal(0, shift_sd, (2, 3)), -MAX_BOX_SHIFT_FRACTION, MAX_BOX_SHIFT_FRACTION)
    return enforce_min_box_size(bounds_mm + size_mm * shifts)


def simulate_outlines(kidney: Image, scan_axis: int, random: np.random.Generator) -> list[SliceOutline]:
    """Simulate manual outlines on 1 to 3 slices, with a random contour offset and smooth contour noise.

    Args:
        kidney: The boolean mask of one kidney.
        scan_axis: The scan's slice axis, which is the most likely axis of the outlines.
        random: The random generator.

    Returns:
        The outlines, or an empty list if no slice exceeds `MIN_OUTLINE_AREA_VOXELS`.
    """
    axis = scan_axis if random.random() < SCAN_AXIS_PROBABILITY else int(random.choice(3, p=RANDOM_AXIS_PROBABILITIES))
    areas = kidney.voxels.sum(axis=tuple(other_axis for other_axis in range(3) if other_axis != axis))
    slice_indices = np.flatnonzero(areas > MIN_OUTLINE_AREA_VOXELS)
    if not len(slice_indices):
        return []
    outline_count = random.choice([1, 2, 3], p=OUTLINE_COUNT_PROBABILITIES)
    positions = np.clip([random.normal(0.5, FIRST_POSITION_SD), *random.random(outline_count - 1)], *POSITION_RANGE)
    is_offset_large = random.random() < LARGE_OFFSET_PROBABILITY
    offset_mm = random.uniform(*LARGE_OFFSET_RANGE_MM) if is_offset_large else random.normal(0, OFFSET_SD_MM)
    outlines, pixel_mm = [], np.delete(kidney.grid.spacing_mm, axis)
    for index in np.unique(slice_indices[(positions * len(slice_indices)).astype(int)]).tolist():
        mask = ndimage.binary_fill_holes(kidney.voxels.take(index, axis))
        if random.random() < HILUM_CLOSING_PROBABILITY:
            mask = close_mask(mask, pixel_mm, random.uniform(*HILUM_CLOSING_RADIUS_RANGE_MM))
        outline = SliceOutline.from_slice(mask, kidney.grid, axis, index)
        error_mm, sigma_mm = random.uniform(*CONTOUR_ERROR_RANGE_MM), random.uniform(*CONTOUR_SIGMA_RANGE_MM)
        plane = displace_outline(outline, error_mm, random, sigma_mm, bias_sd=0).plane
        outlines.append(SliceOutline(plane.replace_voxels(plane.voxels - np.float32(offset_mm))))
    return outlines
