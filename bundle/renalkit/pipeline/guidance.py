"""User-drawn outlines that guide a model."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from renalkit.imaging.image import Image, find_slice_axis
from renalkit.imaging.labels import read_kidneys
from renalkit.imaging.outline_extraction import extract_drawn_outlines
from renalkit.imaging.slice_outline import Outlines, SliceOutline
from renalkit.options.groups import ReadOptions
from renalkit.utils.atomic_io import PathLike

# Heuristic values with which slices are ranked.
MIN_OUTLINE_DISTANCE_MM = 8.0
SAMPLE_STRIDE = 2
MIN_SAMPLE_PROBABILITY = 0.1


@dataclass(frozen=True, eq=False)
class Guidance:
    outlines: Outlines
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    located: dict[int, Image] | None = None  # Cached output of `Model.locate` for this scan, if it has been computed.


def load_guidance(outline: PathLike | Image | np.ndarray, scan: Image, options: ReadOptions | None = None) -> Guidance:
    outline_mask = read_kidneys(outline, scan, options)
    return Guidance(extract_drawn_outlines(outline_mask), notes=outline_mask.notes, files=outline_mask.files)


def select_next_outline(scan: Image, probability: Image, slice_outlines: list[SliceOutline]) -> dict[str, float] | None:
    """Return the scan slice with the highest model uncertainty, as the next slice to outline.

    Args:
        scan: Scan whose native slices are ranked.
        probability: Probability map of one kidney.
        slice_outlines: Existing outlines of that kidney.

    Returns:
        The slice's `axis`, its index `slice` and its position `superior_mm`, or None if every slice of the kidney is
        within `MIN_OUTLINE_DISTANCE_MM` of an existing outline.
    """
    samples = probability.voxels[::SAMPLE_STRIDE, ::SAMPLE_STRIDE, ::SAMPLE_STRIDE]
    sample_indices = np.argwhere(samples > MIN_SAMPLE_PROBABILITY) * SAMPLE_STRIDE
    probabilities, points_mm = probability.voxels[tuple(sample_indices.T)], probability.grid.to_world(sample_indices)
    axis, scan_indices = find_slice_axis(scan), scan.grid.to_index(points_mm)
    is_candidate = ((scan_indices > -0.5) & (scan_indices < np.array(scan.grid.shape) - 0.5)).all(axis=1)
    for outline in slice_outlines:
        is_candidate &= np.abs((points_mm - outline.points_mm[0]) @ outline.normal) > MIN_OUTLINE_DISTANCE_MM
    slice_indices, probabilities = np.rint(scan_indices[is_candidate, axis]).astype(int), probabilities[is_candidate]
    # A slice with no kidney voxel (probability above 0.5) cannot be outlined, so it scores 0.
    has_kidney = np.bincount(slice_indices, probabilities > 0.5) > 0
    uncertainty = np.bincount(slice_indices, np.minimum(probabilities, 1 - probabilities) ** 2) * has_kidney
    if not uncertainty.any():
        return None
    slice_index = int(uncertainty.argmax())
    superior_mm = float(points_mm[is_candidate][slice_indices == slice_index, 2].mean())
    return {"axis": axis, "slice": slice_index, "superior_mm": round(superior_mm, 1)}
