"""Test whether two results could belong to one patient, from the shape and position of the kidneys."""

from typing import Any

import numpy as np

KidneyEntries = dict[str, dict[str, Any]]  # each kidney's report entry, keyed by side name

SPHERE_ELONGATION = 1.24  # elongation is length divided by the cube root of volume

# Heuristic values. Each SD is between one patient's scans; between patients, it is two to five times as large.
LOG_VOLUME_RATIO_SD = 0.05  # right to left
LOG_ELONGATION_SD = 0.025
OFFSET_SD = np.array([0.09, 0.1, 0.17])  # between the kidneys, in their mean size (about 55 mm); respiration acts on z
AXIS_SD = 0.07  # of each long axis component at typical elongation; the axis of a rounder kidney is less certain
TYPICAL_ELONGATION = 2.0
MIN_EXCESS_ELONGATION = 0.01  # over a sphere's, which keeps the axis SD finite
VARIANCE_DOUBLING_YEARS = 4.0  # through disease progression
MAX_MEAN_SQUARE = 3.0  # of the feature differences, in units of variance
# For registered scans. These were set on 27 pairs of different real patients, one real volunteer's rescans, and
# simulated follow-ups.
MIN_CORRELATION = 0.5
MAX_STRAIN = 0.22
STRAIN_PER_LOG_GROWTH = 0.5  # the uneven growth of cysts distorts a kidney
MAX_NORMAL_KIDNEY_ML = 300
MAX_LOG_GROWTH_PER_YEAR = 0.08


def is_same_kidney_shape(
    correlation: float, strain: float, kidney_ml: float, log_change: float, interval_years: float
) -> bool:
    """Return whether a registration could be of one patient's kidneys.

    Args:
        correlation: Of the registered images. Other patients' cysts do not match, but their normal kidneys can.
        strain: The distortion that the registration needed.
        kidney_ml: The mean volume of one kidney.
        log_change: The logarithm of the ratio of the volumes.
        interval_years: The time between the scans.
    """
    log_growth = min(abs(log_change), MAX_LOG_GROWTH_PER_YEAR * interval_years) * (kidney_ml > MAX_NORMAL_KIDNEY_ML)
    return correlation >= MIN_CORRELATION and strain <= MAX_STRAIN + STRAIN_PER_LOG_GROWTH * log_growth


def is_same_patient(first: KidneyEntries, second: KidneyEntries, interval_years: float) -> bool:
    """Return whether two reports' kidney entries, for the same sides, are consistent with one patient.

    This weaker test is for scans that cannot be registered. Reports of release 0.1.0 have no positions, and are
    compared by the remaining features.
    """
    has_positions = all("centre_mm" in kidney for kidney in (*first.values(), *second.values()))
    first_features, feature_sds = _extract_features(first, has_positions)
    second_features, _ = _extract_features(second, has_positions)
    mean_square = float(np.mean(((first_features - second_features) / feature_sds) ** 2))
    return mean_square / (1 + interval_years / VARIANCE_DOUBLING_YEARS) <= MAX_MEAN_SQUARE


def _extract_features(kidneys: KidneyEntries, has_positions: bool) -> tuple[np.ndarray, np.ndarray]:
    sizes_mm = {side: 10 * np.cbrt(kidney["volume_ml"]) for side, kidney in kidneys.items()}
    features: list[tuple[Any, Any]] = []
    for side, kidney in kidneys.items():
        elongation = max(kidney["length_mm"], 1) / sizes_mm[side]
        features.append((np.log(elongation), LOG_ELONGATION_SD))
        if has_positions:
            excess_elongation = max(elongation - SPHERE_ELONGATION, MIN_EXCESS_ELONGATION)
            axis_sd = AXIS_SD * max((TYPICAL_ELONGATION - SPHERE_ELONGATION) / excess_elongation, 1)
            features += [(component, axis_sd) for component in kidney["long_axis"][:2]]
    if len(kidneys) == 2:
        features.append((3 * np.log(sizes_mm["right"] / sizes_mm["left"]), LOG_VOLUME_RATIO_SD))
        if has_positions:
            offset_mm = np.subtract(kidneys["right"]["centre_mm"], kidneys["left"]["centre_mm"])
            features += zip(offset_mm / np.mean(list(sizes_mm.values())), OFFSET_SD, strict=True)
    values, feature_sds = np.array(features, float).T
    return values, feature_sds
