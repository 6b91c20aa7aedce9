"""Find the lumen of the abdominal aorta in a dynamic series."""

import numpy as np
from scipy import ndimage

from renalkit.imaging.bolus import find_curve_arrival_s, select_baseline_frames
from renalkit.imaging.geometry import Grid, find_bounding_box, make_box
from renalkit.imaging.image import Image
from renalkit.utils.errors import InputError

AORTA_NOT_FOUND_MESSAGE = "No aorta was found beside the kidneys. Give a mask of its lumen with --aorta."
REGION_REMEDY = "Keep it to the middle of the aorta's lumen."

# Heuristic values. The suffix _LENGTHS denotes multiples of the kidney's length.
FIRST_PASS_S = 25.0
ARRIVAL_MARGIN_S = 4
SEARCH_BOUNDS_LENGTHS = np.array([[-0.45, -0.35, -0.7], [0.45, 0.9, 0.45]])  # relative to the centre of the kidneys
SINGLE_KIDNEY_MEDIAL_BOUNDS_LENGTHS = np.array([0.15, 1.3])
SEED_SIGMA_LENGTHS = np.array([0.015, 0.015, 0.06])
ENHANCEMENT_SIGMA_VOXELS = (0.4, 0.4, 1)
LUMEN_THRESHOLD_FRACTION = 0.6  # of the seed voxel's enhancement
MIN_LUMEN_EXTENT_LENGTHS = 0.2
MAX_LUMEN_RADIUS_LENGTHS = 0.3
CORE_DEPTH_FRACTION = 0.7  # of the lumen's radius in the same slice
MIN_RADIUS_FRACTION = 0.7  # of the reference radius
REFERENCE_RADIUS_QUANTILE = 0.8
INFLOW_TOLERANCE = 0.12  # relative excess of the reference enhancement-to-baseline ratio over a slice's
REFERENCE_RATIO_QUANTILE = 0.75
INFLOW_WINDOW_SLICES = 9
MAX_REGION_DELAY_S = 4.0  # of a given region's enhancement after the bolus arrival
NEIGHBOURHOOD_RADIUS_LENGTHS = 0.06  # around a given region, within an axial slice


def find_aorta(series: Image, mask: Image, arrival_s: float) -> np.ndarray:
    """Return the (n, 3) indices of voxels in the centre of the lumen. Both images must be canonical."""
    assert series.frame_times_s is not None
    length_mm, box = _compute_search_box(mask)
    region, times_s = series.crop(box), series.frame_times_s
    spacing_mm = region.grid.spacing_mm
    baseline = region.voxels[select_baseline_frames(times_s, arrival_s)].mean(axis=0, dtype=np.float32)
    first_pass_frames = np.flatnonzero((times_s > arrival_s - ARRIVAL_MARGIN_S) & (times_s < arrival_s + FIRST_PASS_S))
    if not len(first_pass_frames):
        raise InputError(AORTA_NOT_FOUND_MESSAGE)
    enhancements = region.voxels[first_pass_frames].astype(np.float32) - baseline
    enhancements *= ~ndimage.maximum_filter(mask.voxels[box] > 0, 3)
    # Aortic blood enhances first and most strongly, so earlier frames have higher weights.
    frame_weights = np.exp(-np.maximum(times_s[first_pass_frames] - arrival_s, 0) / FIRST_PASS_S)
    smoothed = ndimage.gaussian_filter(enhancements, (0, *(length_mm * SEED_SIGMA_LENGTHS / spacing_mm)), truncate=2)
    peak_index = int((smoothed.max(axis=(1, 2, 3)) * frame_weights).argmax())
    enhancement = enhancements[max(peak_index - 1, 0) : peak_index + 1].mean(axis=0)
    enhancement = ndimage.gaussian_filter(enhancement, ENHANCEMENT_SIGMA_VOXELS)
    seed = np.unravel_index(smoothed[peak_index].argmax(), enhancement.shape)
    components, _ = ndimage.label(enhancement > LUMEN_THRESHOLD_FRACTION * enhancement[seed])
    lumen = (components == components[seed]) & (components > 0)
    if lumen.any(axis=(0, 1)).sum() * spacing_mm[2] < MIN_LUMEN_EXTENT_LENGTHS * length_mm:
        raise InputError(AORTA_NOT_FOUND_MESSAGE)
    depth_mm = ndimage.distance_transform_edt(np.pad(lumen, ((1, 1), (1, 1), (0, 0))), spacing_mm)[1:-1, 1:-1]
    if depth_mm.max() > MAX_LUMEN_RADIUS_LENGTHS * length_mm:
        raise InputError(AORTA_NOT_FOUND_MESSAGE)
    # Select the core by depth, because selecting by intensity would favour noise.
    slice_radii_mm = depth_mm.max(axis=(0, 1))
    reference_radius_mm = np.quantile(slice_radii_mm[slice_radii_mm > 0], REFERENCE_RADIUS_QUANTILE)
    core = lumen & (depth_mm >= CORE_DEPTH_FRACTION * slice_radii_mm)
    core &= slice_radii_mm >= MIN_RADIUS_FRACTION * reference_radius_mm
    core &= _select_inflow_free_slices(core, baseline, enhancement)
    return np.argwhere(core) + np.array([axis_slice.start for axis_slice in box])


def require_aortic_region(series: Image, mask: Image, arrival_s: float, indices: np.ndarray, curve: np.ndarray) -> None:
    """Raise InputError unless the voxels at `indices`, (n, 3), with the mean `curve`, enhance as the lumen does.

    Both images must be canonical.
    """
    assert series.frame_times_s is not None
    times_s = series.frame_times_s
    if (region_arrival_s := find_curve_arrival_s(times_s, curve)) is None:
        return  # The GFR fit gives the reason.
    if (delay_s := region_arrival_s - arrival_s) > MAX_REGION_DELAY_S:
        finding = f"Contrast reaches the aortic region {delay_s:.0f} s after the bolus arrives, as it would a vein."
        raise InputError(f"{finding} {REGION_REMEDY}")
    radii = np.ceil(_compute_search_box(mask)[0] * NEIGHBOURHOOD_RADIUS_LENGTHS / series.grid.spacing_mm * [1, 1, 0])
    radii = radii.astype(int)
    starts = np.maximum(indices.min(axis=0) - radii, 0)
    region = series.crop(make_box(starts, indices.max(axis=0) + radii + 1))
    peak_frame = np.where(times_s < region_arrival_s + FIRST_PASS_S, curve, -np.inf).argmax()
    baseline = region.voxels[select_baseline_frames(times_s, arrival_s)].mean(axis=0, dtype=np.float32)
    enhancement, local_indices = region.voxels[peak_frame] - baseline, tuple((indices - starts).T)
    maxima = ndimage.maximum_filter(ndimage.gaussian_filter(enhancement, ENHANCEMENT_SIGMA_VOXELS), 2 * radii + 1)
    if (fraction := enhancement[local_indices].mean() / maxima[local_indices].mean()) < LUMEN_THRESHOLD_FRACTION:
        finding = f"The aortic region enhances only {fraction:.0%} as much as what is beside it, as the wall would."
        raise InputError(f"{finding} {REGION_REMEDY}")


def _compute_search_box(mask: Image) -> tuple[float, tuple[slice, ...]]:
    """Return the longer kidney's axial extent in mm, and the box of voxels in which to search."""
    kidneys = mask.crop(find_bounding_box(mask.voxels))
    sides = np.unique(kidneys.voxels[kidneys.voxels > 0])
    kidney_grids = [kidneys.grid.crop(find_bounding_box(kidneys.voxels == side)) for side in sides]
    length_mm = max(np.ptp(grid.get_bounds_mm()[:, 2]) for grid in kidney_grids)
    offsets_mm = SEARCH_BOUNDS_LENGTHS * length_mm
    if len(sides) == 1:
        offsets_mm[:, 0] = np.sort(SINGLE_KIDNEY_MEDIAL_BOUNDS_LENGTHS * length_mm * (-1 if sides[0] == 1 else 1))
    centre_mm = kidneys.grid.get_bounds_mm().mean(axis=0) + offsets_mm.mean(axis=0)
    search_grid = Grid.from_box(centre_mm, np.ptp(offsets_mm, axis=0), (1, 1, 1))
    return float(length_mm), mask.grid.find_covering_box(search_grid)


def _select_inflow_free_slices(core: np.ndarray, baseline: np.ndarray, enhancement: np.ndarray) -> np.ndarray:
    """Return a mask of the axial slices to keep.

    Inflow and partial volume both reduce the ratio of `enhancement` to `baseline`.
    """
    slice_enhancements = ndimage.uniform_filter1d((enhancement * core).sum(axis=(0, 1)), INFLOW_WINDOW_SLICES)
    slice_baselines = ndimage.uniform_filter1d((baseline * core).sum(axis=(0, 1)), INFLOW_WINDOW_SLICES)
    ratios = slice_enhancements / np.maximum(slice_baselines, 1e-30)
    return ratios * (1 + INFLOW_TOLERANCE) >= np.quantile(ratios[core.any(axis=(0, 1))], REFERENCE_RATIO_QUANTILE)
