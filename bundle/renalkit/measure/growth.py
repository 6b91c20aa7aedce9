"""Yearly growth of total kidney volume, and the conditions under which a patient's visits can be compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from renalkit.measure.contrast_signature import is_same_contrast
from renalkit.measure.patient_matching import KidneyEntries
from renalkit.tables.date_parsing import parse_date

DAYS_PER_YEAR = 365.25
MIN_MIXED_CONTRAST_SPAN_DAYS = 4 * DAYS_PER_YEAR  # over it, the difference of two contrasts is about 1% per year
INTERVAL_SDS = 1.96
# The SD of the logarithm of one scan's volume. A real volunteer's rescans and simulated ones differ by 2.3% (RMS).
REPEAT_LOG_SD = 0.018
MIXED_CONTRAST_LOG_SD = 0.04  # a volunteer's T2 and MPRAGE differ by 5%

# Heuristic thresholds.
MIN_SPAN_DAYS = 90  # over a shorter span, measurement error far exceeds growth
AGE_TOLERANCE_YEARS = 1.1  # between the change in recorded age and the time between two scans
ADULT_HEIGHT_TOLERANCE_M = 0.06
ADULT_AGE_YEARS = 20
MAX_LOG_VOLUME_ERROR = 0.15
MAX_LOG_CHANGE_PER_YEAR = 0.25
CHILD_GROWTH_FACTOR = 3
MAX_LOG_DISAGREEMENT = 0.05  # between the subtracted and the registered change: about twice the SD of the former


@dataclass(frozen=True, eq=False)
class Visit:
    date: str
    total_volume_ml: float | None
    volume_of: str
    kidneys: KidneyEntries
    truncated: bool
    doubtful: bool = False
    age_years: float | None = None
    height_m: float | None = None
    modality: str | None = None
    contrast_signature: Sequence[float] | None = None
    is_supplied: bool = False  # Masks that are not a model's may follow one convention in every contrast.

    @property
    def time_years(self) -> float:
        return parse_date(self.date).toordinal() / DAYS_PER_YEAR

    def has_same_contrast(self, other: "Visit") -> bool:
        is_same_modality = {self.modality, other.modality} != {"CT", "MR"} and self.volume_of == other.volume_of
        return is_same_modality and is_same_contrast(self.contrast_signature, other.contrast_signature)

    def describe_defect(self) -> str | None:
        """Return the reason why this scan's volume cannot count towards growth, or None."""
        if not self.total_volume_ml:
            return f"The scan of {self.date} has no kidney volume."
        if self.truncated:
            return f"The scan of {self.date} cuts off a kidney."
        return (
            f"The result of {self.date} is doubtful. Check its mask, then correct or accept it."
            if self.doubtful
            else None
        )


class GrowthRate(NamedTuple):
    percent_per_year: float
    interval_percent_per_year: list[float]


def check_growth_eligibility(visits: list[Visit]) -> str | None:
    """Return the reason why growth cannot be computed from one patient's `visits`, or None."""
    if defect := next(filter(None, (visit.describe_defect() for visit in visits)), None):
        return defect
    if len({visit.volume_of for visit in visits}) > 1:
        return "Some volumes are of parenchyma and some of whole kidneys."
    if len({tuple(visit.kidneys) for visit in visits}) > 1:
        return "The scans do not hold the same kidneys."
    if _compute_span_days(visits) < MIN_SPAN_DAYS:
        return f"The scans span under {MIN_SPAN_DAYS} days."
    return None


def can_mix_contrasts(visits: list[Visit]) -> bool:
    """Return whether a difference in contrast among `visits` would be small beside their growth."""
    is_supplied = all(visit.is_supplied for visit in visits)
    return is_supplied or _compute_span_days(visits) >= MIN_MIXED_CONTRAST_SPAN_DAYS


def describe_record_mismatch(first: Visit, second: Visit) -> str | None:
    """Return why the ages, heights or volumes of two visits, in order of date, cannot be one patient's, or None."""
    interval_years = second.time_years - first.time_years
    ages_years = [visit.age_years for visit in (first, second) if visit.age_years is not None]
    if len(ages_years) == 2 and abs(ages_years[1] - ages_years[0] - interval_years) > AGE_TOLERANCE_YEARS:
        return "their ages do not fit the dates"
    is_child = bool(ages_years) and ages_years[-1] - interval_years < ADULT_AGE_YEARS
    height_change_m = abs(second.height_m - first.height_m) if first.height_m and second.height_m else 0
    if not is_child and height_change_m > ADULT_HEIGHT_TOLERANCE_M:
        return "their heights differ"
    max_log_growth = MAX_LOG_CHANGE_PER_YEAR * interval_years * (CHILD_GROWTH_FACTOR if is_child else 1)
    log_volume_change = abs(np.log((second.total_volume_ml or 1) / (first.total_volume_ml or 1)))
    return "no kidney changes so fast" if log_volume_change > MAX_LOG_VOLUME_ERROR + max_log_growth else None


def fit_volume_growth(visits: list[Visit], *, is_mixed_contrast: bool = False) -> GrowthRate:
    """Return the compound yearly growth of the volumes of `visits`, each of which has an independent error."""
    times_years = np.array([visit.time_years for visit in visits])
    log_sd = MIXED_CONTRAST_LOG_SD if is_mixed_contrast else REPEAT_LOG_SD
    log_volumes = np.log([visit.total_volume_ml or 1 for visit in visits])
    return _fit_growth(times_years, log_volumes, log_sd**2 * np.eye(len(visits)))


def fit_registered_growth(times_years: Sequence[float], log_changes: np.ndarray, log_sds: np.ndarray) -> GrowthRate:
    """Return the compound yearly growth from the change between each two consecutive visits.

    Args:
        times_years: The time of each visit, ascending, (n,).
        log_changes: The logarithm of each ratio of volumes, (n - 1,).
        log_sds: Their independent errors, (n - 1,).
    """
    cumulative = np.tri(len(times_years), len(log_changes), -1)
    return _fit_growth(np.array(times_years), cumulative @ log_changes, cumulative * log_sds**2 @ cumulative.T)


def find_disagreeing_visits(log_differences: np.ndarray) -> np.ndarray:
    """Return whether each visit's subtracted minus registered log change is far from that of most other visits.

    If none is, as in a steady drift, the result marks both visits of each pair that is far apart.
    """
    is_far = abs(log_differences[:, None] - log_differences) > MAX_LOG_DISAGREEMENT
    is_outlier = 2 * is_far.sum(axis=1) > len(log_differences) - 1
    return is_outlier if is_outlier.any() else is_far.any(axis=1)


def _fit_growth(times_years: np.ndarray, log_volumes: np.ndarray, covariance: np.ndarray) -> GrowthRate:
    """Fit a line by least squares. Its slope's error is from `covariance`, or from the residuals if that is larger."""
    times_years, log_volumes = times_years - times_years.mean(), log_volumes - log_volumes.mean()
    weights = times_years / (times_years @ times_years)
    slope, residual_count = weights @ log_volumes, max(len(weights) - 2, 1)
    residual_variance = np.square(log_volumes - slope * times_years).sum() / residual_count * (weights @ weights)
    margin = INTERVAL_SDS * np.sqrt(max(weights @ covariance @ weights, residual_variance))
    rate, *interval = (100 * np.expm1(slope + np.array([0, -margin, margin]))).round(3) + 0.0
    return GrowthRate(float(rate), list(map(float, interval)))


def _compute_span_days(visits: list[Visit]) -> int:
    return round(np.ptp([visit.time_years for visit in visits]) * DAYS_PER_YEAR)
