"""Padding: regions of one constant value, where the scanner or a later program left no data."""

import statistics
from functools import lru_cache
from itertools import combinations

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import Box, make_box, pad_mask
from renalkit.imaging.image import Image
from renalkit.imaging.modality import is_ct, sample_voxels

CONSTANT_CUBE_MM = 40.0  # No tissue is constant over such a cube, including fat clipped by a CT window.
# A constant value on more of a region's border is background, as in a noise-free phantom, and not padding.
MAX_BORDER_FRACTION = 0.6  # The cut face of half a kidney is about a third of its surface.
# Heuristic thresholds, not fitted to data.
SAMPLE_STEP_MM = 4.0
CONSTANT_TOLERANCE_FRACTION = 0.02  # Of the intensity range around the kidney, for resampled or noisy padding.
CONTACT_GAP_MM = 2.0  # Between a model's mask and padding.
MIN_CUT_FACE_FRACTION = 0.4  # Of a region's cross-section.
MIN_FILL_FRACTION = 0.001  # Of the voxels, at the scan's minimum, for that minimum to be a fill value.
MAX_NEGATIVE_FRACTION = 0.05  # Of the remaining voxels, for the minimum to be a fill value.


def remove_negative_padding(scan: Image) -> Image:
    """Return an MRI with its negative padding, such as -1024, set to 0. Any other scan is returned unchanged."""
    sample = sample_voxels(scan)
    is_minimum = sample == (minimum := sample.min())
    if minimum >= 0 or is_minimum.mean() < MIN_FILL_FRACTION or is_minimum.all() or is_ct(scan):
        return scan
    if (sample[~is_minimum] < 0).mean() > MAX_NEGATIVE_FRACTION:
        return scan
    return scan.replace_voxels(np.maximum(scan.voxels, 0))


def is_scanned(scan: Image, point_mm: np.ndarray) -> bool:
    """Return whether a point in patient space is inside the scan and not in its padding."""
    volume, index = _select_volume(scan), np.rint(scan.grid.to_index(point_mm)).astype(int)
    if ((index < 0) | (index >= volume.grid.shape)).any():
        return False
    regions = _find_constant_regions(volume, make_box(index, index + 1), 0)
    return not regions.get(float(volume.voxels[tuple(index)]), np.False_).any()


def measure_padding_contact_mm2(scan: Image, region: np.ndarray, region_box: Box) -> float:
    """Return the largest area, projected along an array axis, over which `region` meets padding.

    Args:
        scan: A volume or a series.
        region: A boolean mask within `region_box` of the scan's grid.
        region_box: The region's bounding box.
    """
    volume, spacing_mm = _select_volume(scan), scan.grid.spacing_mm
    gaps_voxels = np.maximum(np.rint(CONTACT_GAP_MM / spacing_mm), 1).astype(int)
    box, region_mask = pad_mask(region, region_box, gaps_voxels + 1, scan.grid)
    values, areas_mm2 = volume.voxels[box].astype(np.float32), [0.0]
    tolerance = CONSTANT_TOLERANCE_FRACTION * float(np.ptp(np.percentile(values[::2, ::2, ::2], [1, 99])))
    for fill_value, is_near_fill in _find_constant_regions(volume, box, tolerance).items():
        is_fill = np.abs(values - fill_value) <= tolerance
        # Interpolation overshoots the fill value beside the edge, away from the region's own intensity.
        is_overshoot = (values - fill_value) * (np.median(values[region_mask]) - fill_value) < 0
        border = ndimage.binary_dilation(region_mask) & ~region_mask
        if not border.any() or is_fill[border].mean() > MAX_BORDER_FRACTION:
            continue
        padding = (is_fill | is_overshoot) & is_near_fill
        for axis, gap_voxels in enumerate(gaps_voxels):
            contact_count, wider_contact_count = (
                (ndimage.maximum_filter1d(region_mask, 2 * radius + 1, axis) & padding).any(axis=axis).sum()
                for radius in (gap_voxels, gap_voxels + 1)
            )
            # Interpolation leaves a half-filled voxel between a cut face and the padding. An uncut pole is narrow.
            if wider_contact_count > MIN_CUT_FACE_FRACTION * region_mask.any(axis=axis).sum():
                contact_count = wider_contact_count
            areas_mm2.append(contact_count * spacing_mm.prod() / spacing_mm[axis])
    return float(max(areas_mm2))


def _select_volume(scan: Image) -> Image:
    return scan.replace_voxels(scan.voxels[scan.frames // 2]) if scan.frames > 1 else scan


def _find_constant_regions(volume: Image, box: Box, tolerance: float) -> dict[float, np.ndarray]:
    """Return, for each fill value near `box`, the voxels of `box` that are within two samples of its region.

    Such a region consists of constant cubes, or of planes that are constant throughout the neighbourhood of `box`. The
    volume is extended by edge replication, so that a thin layer of padding at a face counts.

    Args:
        volume: A 3D scan.
        box: The voxels of interest.
        tolerance: The largest range of values that counts as constant.
    """
    strides = np.maximum(np.rint(SAMPLE_STEP_MM / volume.grid.spacing_mm), 1).astype(int)
    cube_shape = 2 * np.ceil(CONSTANT_CUBE_MM / 2 / (strides * volume.grid.spacing_mm)).astype(int) + 1
    indices, nearest_samples = [], []
    for extent, margin, stride, size in zip(box, cube_shape, strides, volume.grid.shape, strict=True):
        positions = np.arange(extent.start - margin * stride, extent.stop + (margin + 1) * stride, stride)
        indices.append(positions.clip(0, size - 1))
        nearest_samples.append(margin + (np.arange(extent.stop - extent.start) + stride // 2) // stride)
    samples = volume.voxels[np.ix_(*indices)].astype(np.float64)
    is_constant = _find_constant_samples(samples.tobytes(), samples.shape, tuple(cube_shape), tolerance)
    sampled_box = tuple(slice(nearest[0] - 2, nearest[-1] + 3) for nearest in nearest_samples)
    regions = {}
    while is_constant[sampled_box].any():
        value = float(statistics.median_low(samples[sampled_box][is_constant[sampled_box]].tolist()))
        is_region = is_constant & (np.abs(samples - value) <= tolerance)
        regions[value] = ndimage.maximum_filter(is_region, 5)[np.ix_(*nearest_samples)]
        is_constant = is_constant & ~is_region
    return regions


@lru_cache(4)  # Review measures both kidneys after each brush stroke, which seldom changes their bounding boxes.
def _find_constant_samples(
    buffer: bytes, shape: tuple[int, ...], cube_shape: tuple[int, ...], tolerance: float
) -> np.ndarray:
    """Return which float64 samples in `buffer` lie in a cube or a plane whose range is at most `tolerance`."""
    samples = np.frombuffer(buffer).reshape(shape)
    cube_ranges = ndimage.maximum_filter(samples, cube_shape) - ndimage.minimum_filter(samples, cube_shape)
    if (is_constant := cube_ranges <= tolerance).any():
        is_constant = ndimage.maximum_filter(is_constant, cube_shape)
    for plane_axes in combinations(range(3), 2):
        is_constant |= np.ptp(samples, axis=plane_axes, keepdims=True) <= tolerance
    return is_constant
