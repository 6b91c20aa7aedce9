"""Checks that an external mask is complete and aligned with the scan's kidneys."""

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import SIDE_NAMES, find_bounding_box, find_nonzero_indices
from renalkit.imaging.image import Image
from renalkit.imaging.resample import resample
from renalkit.measure.confidence import ConfidenceFeatures
from renalkit.measure.volumes import is_cut_by_padding
from renalkit.qc.flags import Flag

ELLIPSOID_END_AREA_FACTOR = 3.0  # in an ellipsoid of n slices, the end slice has about this / n of the maximum area
MIN_LOCALISER_OVERLAP = 0.6  # real labels exceed 0.7, and most are below 0.5 when shifted by 30 mm
MIN_EDGE_SUPPORT = 0.66  # real labels exceed 0.68 unless atrophic, and score about 0.35 when shifted by 30 mm or more

# Heuristic thresholds.
SKIPPED_SLICE_AREA_FRACTION = 0.25  # of the area of both neighbouring slices
MIN_BULK_AREA_FRACTION = 0.3  # of the maximum area; gaps are expected in smaller slices, at a pole or an isolated cyst
MIN_THICKNESS_TO_LENGTH_RATIO = 0.17
MAX_END_AREA_EXCESS = 0.3  # over the ellipsoid's area fraction
MAX_HOLE_VOLUME_RATIO = 0.8  # in-slice holes relative to a whole kidney's mask; unfilled contours give a multiple of it
CROP_MARGIN_VOXELS = 4
MIN_SCAN_SIZE_VOXELS = 3  # along each axis, for the scan to be checked
OVERLAP_PROBABILITY_THRESHOLD = 0.2  # of the localiser


def validate_mask(mask: Image, volume_of: str, scan: Image, localiser_probabilities: dict[int, Image]) -> list[Flag]:
    """Return a flag for each kidney whose mask is incomplete or misaligned.

    Args:
        mask: The kidney label map, on the grid of `scan`.
        volume_of: The structure that the mask covers: "parenchyma" or "whole_kidney".
        scan: A 3D scan.
        localiser_probabilities: A model's coarse probability map of each kidney that it detects in `scan`, by side.
    """
    flags: list[Flag] = []
    if not mask.voxels.any() or min(scan.grid.shape) < MIN_SCAN_SIZE_VOXELS:
        return flags
    cropped_mask = mask.crop(find_bounding_box(mask.voxels, CROP_MARGIN_VOXELS))
    for side, name in SIDE_NAMES.items():
        if not (side_mask := cropped_mask.voxels == side).any():
            continue
        kidney = cropped_mask.replace_voxels(side_mask).crop(find_bounding_box(side_mask, CROP_MARGIN_VOXELS))
        cause = _describe_incompleteness(kidney, volume_of, is_truncated=False)
        # The search for padding is slow, and matters only if the mask appears incomplete.
        if cause and is_cut_by_padding(scan, find_nonzero_indices(mask.voxels == side)):
            cause = _describe_incompleteness(kidney, volume_of, is_truncated=True)
        if cause:
            finding = f"The {name} kidney's mask {cause}"
            remedy = "Fill in every slice, or give outlines to `renalkit segment` with --outline."
            flags.append(Flag("incomplete_mask", f"{finding}, so its volume is too low. {remedy}", side, finding))
        elif cause := _describe_misalignment(kidney, volume_of, scan, localiser_probabilities.get(side)):
            message = f"The {name} kidney's mask {cause}. Check it, and that it was made on this scan."
            flags.append(Flag("off_kidney", message, side))
    return flags


def _describe_incompleteness(kidney: Image, volume_of: str, *, is_truncated: bool) -> str | None:
    """Return the reason that the mask `kidney` is incomplete, or None if it is complete."""
    box = find_bounding_box(kidney.voxels)
    kidney_mask, size_mm = kidney.voxels[box], np.ptp(kidney.grid.crop(box).get_bounds_mm(), axis=0)
    for axis, axis_slice in enumerate(box):
        areas = kidney_mask.sum(axis=tuple(other_axis for other_axis in range(3) if other_axis != axis))
        if _has_skipped_slices(areas, is_whole_kidney=volume_of == "whole_kidney"):
            return "skips slices"
        # Ignore an end of the mask that coincides with the boundary of the scan.
        end_areas = areas[[0, -1]][[axis_slice.start > 0, axis_slice.stop < kidney.grid.shape[axis]]]
        thickness_mm = len(areas) * kidney.grid.spacing_mm[axis]
        if len(end_areas) == 2 and (len(areas) == 1 or thickness_mm < MIN_THICKNESS_TO_LENGTH_RATIO * size_mm.max()):
            return "lies on one slice or very few"
        max_end_area = (MAX_END_AREA_EXCESS + ELLIPSOID_END_AREA_FACTOR / len(areas)) * areas.max()
        if not is_truncated and (end_areas > max_end_area).any():
            return "stops flat, short of the kidney's end"
    for axis in range(3) if volume_of == "whole_kidney" else ():
        in_plane_structure = np.expand_dims(ndimage.generate_binary_structure(2, 1), axis)
        filled_mask = ndimage.binary_fill_holes(kidney_mask, in_plane_structure)
        if filled_mask.sum() > (1 + MAX_HOLE_VOLUME_RATIO) * kidney_mask.sum():
            return "is hollow"
    return None


def _has_skipped_slices(areas: np.ndarray, *, is_whole_kidney: bool) -> bool:
    """Return whether a slice within the bulk of the mask is empty or, for a whole kidney, abruptly smaller.

    A narrowing between cysts is gradual, so it does not count. `areas` holds the voxel count of each slice.
    """
    max_area_before, max_area_after = np.maximum.accumulate(areas), np.maximum.accumulate(areas[::-1])[::-1]
    is_skipped = areas == 0
    if is_whole_kidney:
        is_skipped[1:-1] |= areas[1:-1] < SKIPPED_SLICE_AREA_FRACTION * np.minimum(areas[:-2], areas[2:])
    return bool(is_skipped[np.minimum(max_area_before, max_area_after) > MIN_BULK_AREA_FRACTION * areas.max()].any())


def _describe_misalignment(kidney: Image, volume_of: str, scan: Image, located: Image | None) -> str | None:
    """Return the reason that the mask `kidney` is misaligned with `scan`, or None if it is aligned.

    A mask that follows image edges passes regardless of the localiser, because it may correct a model error.
    """
    cause = "lies on nothing that looks like a kidney"
    if located is not None:
        is_overlapping = resample(located, kidney.grid, outside=0)[kidney.voxels] > OVERLAP_PROBABILITY_THRESHOLD
        located_ml = (located.voxels > 0.5).sum() * located.grid.voxel_volume_ml
        covered_fraction = is_overlapping.sum() * kidney.grid.voxel_volume_ml / located_ml
        is_on_kidney = is_overlapping.mean() >= MIN_LOCALISER_OVERLAP
        if is_on_kidney and (volume_of != "whole_kidney" or covered_fraction >= MIN_LOCALISER_OVERLAP):
            return None
        cause = f"{'covers only part of' if is_on_kidney else 'is not on'} the kidney that this scan shows"
    features = ConfidenceFeatures(scan, kidney.replace_voxels(kidney.voxels.astype(np.float32)))
    return None if (features.compute_edge_support() or 0) >= MIN_EDGE_SUPPORT else cause
