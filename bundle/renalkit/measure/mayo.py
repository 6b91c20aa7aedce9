"""The Mayo imaging class of autosomal dominant polycystic kidney disease."""

import bisect

import numpy as np
from numpy.typing import ArrayLike

from renalkit.measure.volumes import KidneySize
from renalkit.options.groups import Patient

BIRTH_HTTKV_ML_M = 150.0  # height-adjusted total kidney volume at birth that the classification assumes
CLASSES = ("1A", "1B", "1C", "1D", "1E")  # of typical disease, in order of increasing growth rate
LIMITS_PERCENT = (1.5, 3.0, 4.5, 6.0)  # yearly growth at the boundaries between consecutive classes
AGES_YEARS = (15, 80)  # inclusive range in which the classification is valid
# Half-widths of the 95% interval of a polycystic TKV. The model's RMS error is 5% on five real patients, and published
# differences between two readers are 1 to 7%.
MODEL_INTERVAL_PERCENT = 10.0
READER_INTERVAL_PERCENT = 6.0


def compute_lifetime_growth_percent(httkv_ml_m: float, age_years: float) -> float:
    return 100 * ((httkv_ml_m / BIRTH_HTTKV_ML_M) ** (1 / age_years) - 1)


def predict_httkv_ml_m(growth_percent: float, age_years: ArrayLike) -> np.ndarray:
    return BIRTH_HTTKV_ML_M * (1 + growth_percent / 100) ** np.asarray(age_years, float)


def classify_mayo(httkv_ml_m: float, age_years: float) -> str:
    growth_percent = compute_lifetime_growth_percent(httkv_ml_m, age_years)
    # The upper limit is exclusive for class 1A and inclusive for the other classes.
    index = 0 if growth_percent < LIMITS_PERCENT[0] else max(bisect.bisect_left(LIMITS_PERCENT, growth_percent), 1)
    return CLASSES[index]


def compute_boundary_margin_percent(httkv_ml_m: float, age_years: float) -> float:
    """Return the signed change in volume that would reach the nearest boundary between classes."""
    boundaries_ml_m = np.array([predict_httkv_ml_m(limit_percent, age_years) for limit_percent in LIMITS_PERCENT])
    return float(min(100 * (boundaries_ml_m / httkv_ml_m - 1), key=abs))


def list_classes_in_interval(httkv_ml_m: float, age_years: float, interval_percent: float) -> list[str]:
    """Return the classes of the volumes within `interval_percent` of `httkv_ml_m`."""
    low, high = (classify_mayo(httkv_ml_m * (1 + sign * interval_percent / 100), age_years) for sign in (-1, 1))
    return list(CLASSES[CLASSES.index(low) : CLASSES.index(high) + 1])


def check_mayo_eligibility(sizes: dict[int, KidneySize], volume_of: str, patient: Patient) -> str | None:
    """Return the reason why no class from 1A to 1E can be assigned, or None."""
    if volume_of != "whole_kidney":
        return "It needs whole kidneys, and these volumes are of parenchyma."
    if len(sizes) < 2:
        return "It needs both kidneys."
    if any(size.truncated for size in sizes.values()):
        return "The scan cuts off a kidney."
    if patient.height_m is None or patient.age_years is None:
        return "It needs the patient's height and age."
    if not AGES_YEARS[0] <= patient.age_years <= AGES_YEARS[1]:
        return f"It holds for ages {AGES_YEARS[0]} to {AGES_YEARS[1]}."
    if patient.typical is None:
        return (
            'It holds for typical disease, bilateral and diffuse. State that in review, or with the option "typical".'
        )
    return (
        None if patient.typical is True else "The disease was judged atypical. No reader has given it class 2A or 2B."
    )
