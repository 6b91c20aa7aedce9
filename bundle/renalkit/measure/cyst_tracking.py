"""The change of each large cyst between two registered visits."""

from typing import Literal, NamedTuple

import numpy as np
from scipy import ndimage

from renalkit.imaging.image import Image
from renalkit.imaging.resample import sample_points
from renalkit.measure.cyst_instances import compute_diameter_mm
from renalkit.measure.registration import KidneyRegistration

# Heuristic values.
MIN_TRACKED_DIAMETER_MM = 20
MIN_SIGNAL_CHANGE = 0.4  # of the difference between fluid and tissue, for a voxel to have become or ceased to be cyst
MAX_NEW_RATIO = 0.25  # of the earlier volume to the later
MIN_GROWN_RATIO = 1.4  # of the later volume to the earlier; 12% in diameter
MAX_COLLAPSED_RATIO = 0.5
WINDOW_VOXELS = 15  # over which the scans' intensities are matched


class TrackedCyst(NamedTuple):
    """A cyst's value in each visit's label map, or None if it has none, and its volumes."""

    earlier_cyst: int | None
    later_cyst: int | None
    earlier_volume_ml: float
    later_volume_ml: float

    @property
    def status(self) -> Literal["new", "grew", "stable", "collapsed"]:
        if self.earlier_volume_ml < MAX_NEW_RATIO * self.later_volume_ml:
            return "new"
        if self.later_volume_ml < MAX_COLLAPSED_RATIO * self.earlier_volume_ml:
            return "collapsed"
        return "grew" if self.later_volume_ml > MIN_GROWN_RATIO * self.earlier_volume_ml else "stable"


def track_cysts(
    registration: KidneyRegistration, scans: tuple[Image, Image], cyst_labels: tuple[Image, Image]
) -> list[TrackedCyst]:
    """Follow one kidney's large cysts.

    A cyst is followed as tissue, through the registration. It gains or loses only the voxels whose signal changes too,
    so a cyst that one mask misses, or that is split differently, does not appear to change.

    Args:
        registration: The kidney's registration.
        scans: The earlier and the later scan.
        cyst_labels: Their maps of that kidney's cysts, with one value per cyst.
    """
    points_mm, (earlier_ml, later_ml) = registration.points_mm, registration.volumes_ml
    earlier, later = (sample_points(*pair, 0, "grid-constant") for pair in zip(cyst_labels, points_mm, strict=True))
    is_tissue, is_fluid = (registration.weights > 0.5) & (earlier == 0) & (later == 0), (earlier > 0) | (later > 0)
    if not (is_fluid.any() and is_tissue.any()):
        return []
    signals = [sample_points(*pair) for pair in zip(scans, points_mm, strict=True)]
    is_unchanged = is_tissue | ((earlier > 0) & (later > 0))
    sums = [ndimage.uniform_filter(abs(signal) * is_unchanged, WINDOW_VOXELS) for signal in signals]
    # The gain differs between scans, and across each. Far from unchanged voxels, it tends to the kidney's average.
    earlier_sum, later_sum = (local + local.mean() / WINDOW_VOXELS + 1e-20 for local in sums)
    signals[1] *= earlier_sum / later_sum
    fluid_signals = np.concatenate([signal[cysts > 0] for signal, cysts in zip(signals, (earlier, later), strict=True)])
    contrast = np.median(fluid_signals) - np.median((signals[0] + signals[1])[is_tissue]) / 2
    change = (signals[1] - signals[0]) / (contrast or 1)
    is_gained, is_lost = (earlier == 0) & (change > MIN_SIGNAL_CHANGE), (later == 0) & (change < -MIN_SIGNAL_CHANGE)
    gained_ml, tracked = _sum_by_label(later, later_ml * is_gained), []
    kept_ml = _sum_by_label(earlier, later_ml * ~is_lost)
    earlier_volumes_ml, later_volumes_ml = _sum_by_label(earlier, earlier_ml), _sum_by_label(later, later_ml)
    claimed_values = set()
    for value in _select_large(earlier_volumes_ml):
        match = _find_largest_overlap(later[earlier == value])
        volume_ml = kept_ml[value] + (gained_ml[match] if match and match not in claimed_values else 0)
        claimed_values.add(match)
        tracked.append(TrackedCyst(value, match, float(earlier_volumes_ml[value]), float(volume_ml)))
    existing_ml = _sum_by_label(later, earlier_ml * ~is_gained)
    for value in (value for value in _select_large(later_volumes_ml) if value not in claimed_values):
        match = _find_largest_overlap(earlier[later == value])
        tracked.append(TrackedCyst(match, value, float(existing_ml[value]), float(later_volumes_ml[value])))
    return tracked


def _sum_by_label(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(labels.ravel(), values.ravel())


def _select_large(volumes_ml: np.ndarray) -> list[int]:
    """Return the non-zero labels of the large cysts, largest first."""
    order = np.argsort(-volumes_ml).tolist()
    return [value for value in order if value and compute_diameter_mm(volumes_ml[value]) >= MIN_TRACKED_DIAMETER_MM]


def _find_largest_overlap(labels: np.ndarray) -> int | None:
    return int(np.bincount(labels[labels > 0]).argmax()) if labels.any() else None
