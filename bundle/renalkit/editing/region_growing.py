"""Stroke-based correction of one kidney's mask.

A stroke changes only regions that it touches. An adding stroke never removes voxels, and an erasing stroke never adds.
"""

import numpy as np
from scipy import ndimage

from renalkit.forest.geodesic import compute_geodesic_distance_mm
from renalkit.imaging.geometry import find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.modality import is_hounsfield

# Heuristic thresholds, not fitted to data.
MAX_GROWTH_RADIUS_MM = 45.0  # A region that extends farther from the stroke is another organ.
EDGE_THRESHOLD_HU = 35.0  # Minimum intensity step of an edge on CT.
EDGE_THRESHOLD_FRACTION = 0.15  # The same on MRI, relative to the reference intensity.
REFERENCE_PERCENTILE = 98  # Of the MRI intensities near the stroke.
CORE_DEPTH_FRACTION = 0.6  # Of the stroke's maximum depth. Deeper voxels are the core, which is always applied.
MAX_PATH_INTENSITY_CHANGE = 1.5  # Cumulative, from the core to an accepted stroke voxel, in edge thresholds.
MIN_MISLABELLED_FRACTION = 0.5  # Of the adjacent voxels of similar intensity. A stroke grows only above it.
MAX_GROWTH_FRACTION = 0.35  # Limits a region grown by intensity, relative to the kidney's voxel count.
MIN_THICKNESS_MM = 4.0  # Of a grown region. It excludes vessels and partial-volume rims.


def apply_stroke(
    scan: Image,
    mask: np.ndarray,
    stroke_mask: np.ndarray,
    model_mask: np.ndarray,
    *,
    adding: bool,
    kidney_voxel_count: int = 0,
) -> np.ndarray:
    """Return a copy of `mask` with `stroke_mask` added or erased.

    Stroke voxels that an intensity edge separates from the stroke's core are ignored. A stroke inside a mislabelled
    region grows through that region, if `model_mask` or the image intensity bounds it.

    Args:
        scan: CT or MR volume.
        mask: Current boolean mask of one kidney, on the grid of `scan`.
        stroke_mask: Boolean mask of the brushed voxels, on the same grid.
        model_mask: Boolean mask that the model predicted, on the same grid.
        adding: True to add the stroke, False to erase it.
        kidney_voxel_count: Voxel count of the whole kidney, if it extends beyond a cropped `scan`.
    """
    mask, is_ct, spacing_mm = mask.copy(), is_hounsfield(scan), scan.grid.spacing_mm
    if not stroke_mask.any():
        return mask
    max_voxel_count = MAX_GROWTH_FRACTION * max(mask.sum(), model_mask.sum(), kidney_voxel_count)
    stroke_box = find_bounding_box(stroke_mask)
    components, component_count = ndimage.label(stroke_mask[stroke_box], np.ones((3, 3, 3)))
    for component_label in range(1, component_count + 1):
        component = np.zeros_like(stroke_mask)
        component[stroke_box] = components == component_label
        box = find_bounding_box(component, np.ceil(MAX_GROWTH_RADIUS_MM / spacing_mm))
        stroke, mislabelled = component[box], mask[box] != adding
        intensity = _normalize_intensity(scan.crop(box), is_ct)
        core, accepted = _select_stroke_voxels(stroke, intensity, spacing_mm)
        similar = np.abs(intensity - np.median(intensity[core])) < 1
        # The stroke may have overwritten the mask under it, so adjacent voxels of similar intensity determine whether
        # it lies in a mislabelled region.
        neighbours = ndimage.binary_dilation(stroke) & ~stroke & similar
        if neighbours.any() and mislabelled[neighbours].mean() > MIN_MISLABELLED_FRACTION:
            mislabelled |= accepted
            model_region = _select_connected_region(mislabelled & (model_mask[box] == adding), core, spacing_mm)
            image_region = _select_connected_region(mislabelled & similar, core, spacing_mm)
            is_bounded = image_region.sum() < max_voxel_count and not _is_on_box_boundary(image_region, box, mask.shape)
            accepted |= model_region | (image_region & is_bounded)
        mask[box][accepted] = adding
    return mask


def _normalize_intensity(region: Image, is_ct: bool) -> np.ndarray:
    """Return the smoothed intensities of `region`, divided by the edge threshold."""
    values = ndimage.gaussian_filter(region.voxels.astype(np.float32), 1 / region.grid.spacing_mm)
    if is_ct:
        return values / EDGE_THRESHOLD_HU
    reference_intensity = float(np.percentile(values[::2, ::2, ::2], REFERENCE_PERCENTILE))
    return values / max(EDGE_THRESHOLD_FRACTION * reference_intensity, 1e-20)


def _select_stroke_voxels(
    stroke: np.ndarray, intensity: np.ndarray, spacing_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the stroke's core and of the stroke voxels that no edge separates from the core."""
    box = find_bounding_box(stroke, 1)
    depth_mm = ndimage.distance_transform_edt(stroke[box], spacing_mm)
    core, accepted = np.zeros_like(stroke), np.zeros_like(stroke)
    core[box] = depth_mm >= CORE_DEPTH_FRACTION * depth_mm.max()
    # The spatial cost is negligible, so the distance is the minimum cumulative intensity change from the core.
    intensity_change = compute_geodesic_distance_mm(intensity[box], core[box], spacing_mm * 1e-3, 1.0)
    accepted[box] = stroke[box] & (intensity_change < MAX_PATH_INTENSITY_CHANGE)
    return core, accepted


def _select_connected_region(region: np.ndarray, core: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Return the part of `region` that connects to `core` through structures at least `MIN_THICKNESS_MM` thick."""
    kernel_size = 2 * np.rint(MIN_THICKNESS_MM / 2 / spacing_mm).astype(int) + 1
    components, component_count = ndimage.label(ndimage.minimum_filter(region, kernel_size))
    touches_core = np.bincount(components[ndimage.maximum_filter(core, kernel_size)], minlength=component_count + 1) > 0
    touches_core[0] = False
    return ndimage.maximum_filter(touches_core[components], kernel_size + 2) & region


def _is_on_box_boundary(region: np.ndarray, box: tuple[slice, ...], scan_shape: tuple[int, ...]) -> bool:
    """Return whether `region` touches a face of `box`, ignoring faces that lie on the boundary of the scan."""
    return any(
        (extent.start > 0 and region.take(0, axis).any()) or (extent.stop < size and region.take(-1, axis).any())
        for axis, (extent, size) in enumerate(zip(box, scan_shape, strict=True))
    )
