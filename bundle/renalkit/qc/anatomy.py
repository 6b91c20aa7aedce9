"""Check a scan's header and slice order against the body that it shows."""

from collections.abc import Mapping

import numpy as np

from renalkit.imaging.geometry import AXIAL, CORONAL, find_bounding_box, find_nonzero_indices
from renalkit.imaging.image import Image, find_slice_axis
from renalkit.imaging.resample import shrink
from renalkit.imaging.substructures import Organ
from renalkit.qc.flags import Flag

# Heuristic values, not fitted to data.
MIN_CONTRADICTION_MM = 8.0  # by which a landmark must lie on the wrong side of another
MIN_CANAL_ELONGATION = 3.0  # ratio of the canal's two largest standard deviations, for its direction to count
MIN_CANAL_COSINE = 0.6  # with the superior axis
SAMPLE_STEP_MM = 3.0
BLOCK_SIZE_MM = 9.0  # in plane; averages out noise
MARGIN_MM = 50.0  # in plane, around the kidneys
NEIGHBOUR_COUNT = 4  # on each side of a slice; breath-holds may alternate between slices
MAX_DISTANCE_RATIO = 0.9
MAX_MISPLACED_FRACTION = 0.5
MAX_COMPARED_SLICE_COUNT = 32


def check_orientation(organs: Mapping[Organ, Image], kidneys: Mapping[int, Image]) -> list[Flag]:
    """Return a flag if the organs lie where the header's directions say that they cannot.

    Args:
        organs: The probability map of each organ that a model found.
        kidneys: The probability map of each kidney, by side.
    """
    points_mm = {organ: _find_points_mm(image) for organ, image in organs.items() if organ != Organ.LIVER_CYST}
    centres_mm = {organ: points.mean(axis=0) for organ, points in points_mm.items()}
    kidney_mm = [_find_points_mm(image).mean(axis=0) for image in kidneys.values()]
    liver_mm, spleen_mm, canal_mm, aorta_mm = (
        centres_mm.get(organ) for organ in (Organ.LIVER, Organ.SPLEEN, Organ.SPINAL_CANAL, Organ.AORTA)
    )
    # Each entry has an axis, the landmarks that lie towards its positive end and those that lie towards its negative.
    relations = [
        (AXIAL, [liver_mm, spleen_mm], kidney_mm, "the liver and spleen lie below the kidneys"),
        (CORONAL, [liver_mm, aorta_mm], [canal_mm], "the spine lies in front of the organs"),
        (0, [liver_mm], [spleen_mm, canal_mm], "the liver lies on the left"),
    ]
    findings = []
    for axis, *groups, finding in relations:
        high_mm, low_mm = ([centre[axis] for centre in group if centre is not None] for group in groups)
        if high_mm and low_mm and np.mean(low_mm) - np.mean(high_mm) > MIN_CONTRADICTION_MM:
            findings.append(finding)
    if canal_mm is not None:
        variances, axes = np.linalg.eigh(np.cov(points_mm[Organ.SPINAL_CANAL].T))
        if variances[2] > MIN_CANAL_ELONGATION**2 * variances[1] and abs(axes[AXIAL, 2]) < MIN_CANAL_COSINE:
            findings.append("the spine does not run from head to foot")
    if not (findings and kidneys):
        return []
    remedy = "Check the patient's position in the header, and give the true one with --orientation."
    message = f"By the scan's header, {', and '.join(findings)}, so the sides may be swapped. {remedy}"
    return [Flag("anatomy_mismatch", f"{message} In situs inversus, the header may be right.")]


def check_slice_order(scan: Image, mask: Image) -> list[Flag]:
    """Return a flag if most slices through the kidneys resemble a distant slice more than their own neighbours.

    Args:
        scan: A single volume.
        mask: The kidney label map, on the grid of `scan`. It must not be empty.
    """
    axis, spacing_mm = find_slice_axis(scan), scan.grid.spacing_mm
    box = find_bounding_box(mask.voxels, np.where(np.arange(3) == axis, 0, np.ceil(MARGIN_MM / spacing_mm)))
    strides = np.maximum(SAMPLE_STEP_MM // spacing_mm, 1).astype(int).tolist()
    region = [slice(extent.start, extent.stop, stride) for extent, stride in zip(box, strides, strict=True)]
    region[axis] = slice(None)
    blocks = shrink(scan.crop(tuple(region)), np.where(np.arange(3) == axis, 0, BLOCK_SIZE_MM)).voxels
    if blocks.shape[axis] <= NEIGHBOUR_COUNT:
        return []
    slices = np.moveaxis(blocks, axis, 0).reshape(blocks.shape[axis], -1).astype(np.float32)
    # Standardise each slice, because some exports window each one separately.
    slices = (slices - slices.mean(axis=1, keepdims=True)) / (slices.std(axis=1, keepdims=True) + 1e-20)
    indices = np.unique(np.linspace(box[axis].start, box[axis].stop - 1, MAX_COMPARED_SLICE_COUNT).astype(int))
    distances = np.array([np.linalg.norm(slices - slices[index], axis=1) for index in indices])
    offsets = abs(indices[:, None] - np.arange(len(slices)))
    # A slice has two true neighbours, so one similar slice nearby may be a coincidence.
    near_distances = np.sort(np.where((offsets > 0) & (offsets <= NEIGHBOUR_COUNT), distances, np.inf), axis=1)[:, 1]
    far_distances = np.where(offsets > NEIGHBOUR_COUNT, distances, np.inf).min(axis=1)
    if np.mean(far_distances < MAX_DISTANCE_RATIO * near_distances) <= MAX_MISPLACED_FRACTION:
        return []
    cause = "The slices are not in spatial order, or the stack is stored more than once."
    return [Flag("anatomy_mismatch", f"{cause} The volumes are then wrong. Export the scan again.")]


def _find_points_mm(probability: Image) -> np.ndarray:
    return probability.grid.to_world(find_nonzero_indices(probability.voxels > 0.5))
