"""Uniform slice spacing for a DICOM series, distinguishing a change of spacing from a missing slice."""

from pathlib import Path

import numpy as np

from renalkit.imaging.io.dicom.planes import Plane
from renalkit.utils.errors import InputError

# Heuristic thresholds, not fitted to data.
SLICE_SPACING_TOLERANCE = 0.1  # Deviation of a slice position from uniform spacing, as a fraction of the spacing.
MIN_GAPS_PER_RUN = 3  # A shorter run of equal gaps is attributed to missing slices.
MAX_SPACING_RATIO = 10  # Of the largest to the smallest gap.


def compute_uniform_slices(planes: list[Plane], source: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Compute a uniform slice grid for `planes`, which are sorted by position.

    The step is derived from ImagePositionPatient, not SliceThickness. With a tilted gantry it is not perpendicular to
    the slices.

    Returns:
        The (3,) step between slices in LPS millimetres, and the fractional index into `planes` of each uniform slice.
        The indices are None if the spacing is already uniform.
    """
    offsets_mm = np.array([plane["ImagePositionPatient"] for plane in planes])
    offsets_mm = offsets_mm - offsets_mm[0]
    if _are_at_fractions(offsets_mm, np.linspace(0, 1, len(planes))):
        return offsets_mm[-1] / (len(planes) - 1), None
    gaps_mm = np.linalg.norm(np.diff(offsets_mm, axis=0), axis=1)
    fractions = np.concatenate([[0], gaps_mm.cumsum()]) / gaps_mm.sum()
    if not (_are_at_fractions(offsets_mm, fractions) and _is_spacing_change_intended(planes, gaps_mm)):
        median_gap_mm = np.sort(gaps_mm)[(len(gaps_mm) - 1) // 2]
        outlier_index = int(np.abs(gaps_mm - median_gap_mm).argmax())
        raise InputError(
            f"{source}: a slice is missing or the spacing is uneven: a gap of {gaps_mm[outlier_index]:.2f} mm between "
            f"{planes[outlier_index].path.name} and {planes[outlier_index + 1].path.name}, "
            f"and {median_gap_mm:.2f} mm elsewhere. Export the whole series again."
        )
    step_count = round(gaps_mm.sum() / gaps_mm.min())
    return offsets_mm[-1] / step_count, np.interp(np.linspace(0, 1, step_count + 1), fractions, range(len(planes)))


def interpolate_slices(voxels: np.ndarray, fractional_indices: np.ndarray) -> np.ndarray:
    """Interpolate `voxels` linearly at `fractional_indices` along the last axis."""
    interpolated = np.empty((*voxels.shape[:-1], len(fractional_indices)), np.float32, order="F")
    for index, fractional_index in enumerate(fractional_indices):
        lower_index = min(int(fractional_index), voxels.shape[-1] - 2)
        weight = np.float32(fractional_index - lower_index)
        interpolated[..., index] = voxels[..., lower_index] * (1 - weight) + voxels[..., lower_index + 1] * weight
    return interpolated


def _are_at_fractions(offsets_mm: np.ndarray, fractions: np.ndarray) -> bool:
    """Return whether each of the (planes, 3) `offsets_mm` is at its fraction of the line from the first to the last."""
    deviations_mm = np.linalg.norm(offsets_mm - np.outer(fractions, offsets_mm[-1]), axis=1)
    return bool(deviations_mm.max() <= SLICE_SPACING_TOLERANCE * np.linalg.norm(offsets_mm[-1]) / (len(fractions) - 1))


def _is_spacing_change_intended(planes: list[Plane], gaps_mm: np.ndarray) -> bool:
    """Return whether uneven `gaps_mm` result from the acquisition protocol and not from missing slices.

    The gaps must form runs of equal size, with at most one intermediate gap between two runs. Either SliceThickness
    must follow the gaps, or InstanceNumber must be consecutive.
    """
    runs = np.split(gaps_mm, np.flatnonzero(np.abs(np.diff(np.log(gaps_mm))) > SLICE_SPACING_TOLERANCE) + 1)
    for index, run in enumerate(runs):
        low_mm, high_mm = sorted([runs[index - 1][0], runs[(index + 1) % len(runs)][0]])
        is_transition = 0 < index < len(runs) - 1 and len(run) == 1 and low_mm < run[0] < high_mm
        if len(run) < MIN_GAPS_PER_RUN and not is_transition:
            return False
    instance_numbers = np.array([plane["InstanceNumber"] for plane in planes], float)
    thickness_mm = np.array([plane["SliceThickness"] or np.nan for plane in planes], float)
    pitches = gaps_mm / np.maximum(thickness_mm[1:], thickness_mm[:-1])
    has_constant_pitch = pitches.max() <= (1 + SLICE_SPACING_TOLERANCE) * np.median(pitches)
    is_confirmed = (has_constant_pitch and np.ptp(thickness_mm) > 0) or (np.abs(np.diff(instance_numbers)) == 1).all()
    return bool(is_confirmed and gaps_mm.max() <= MAX_SPACING_RATIO * gaps_mm.min())
