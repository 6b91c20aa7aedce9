"""Acquisition metadata from DICOM attributes, read from DICOM files or from a converter's sidecar."""

import datetime
import re
from collections.abc import Callable
from typing import Any

# A fat-selective inversion, such as GE's SPECIAL, reports a shorter time and leaves water in steady state. Heuristic.
MIN_PREPARATION_MS = 50.0
YEARS_PER_UNIT = {"D": 1 / 365.25, "W": 7 / 365.25, "M": 1 / 12, "Y": 1.0, "": 1.0}
FIRST_SCAN_YEAR = 1980  # Anonymisers write earlier placeholder dates, such as 19000101 and 19700101.
# Heuristic ranges of plausible values.
AGE_RANGE_YEARS = (0, 120)
HEIGHT_RANGE_M = (0.4, 2.5)
HEIGHT_RANGE_CM = (40, 250)  # A PatientSize in this range is read as cm.
WEIGHT_RANGE_KG = (0.3, 400)
CONTRAST_RANGE_ML = (0.1, 500)


def describe_preparation(get_attribute: Callable[[str], Any], inversion_ms: float | None) -> str | None:
    """Return a description of the sequence's magnetisation preparation, or None if it has none.

    Args:
        get_attribute: Returns the value of a DICOM keyword, or None.
        inversion_ms: The inversion time in ms, if known.
    """

    def get_codes(keyword: str) -> set[str]:
        return set(re.findall(r"[A-Z]+", str(get_attribute(keyword) or "").upper()))

    if inversion_ms and inversion_ms >= MIN_PREPARATION_MS:
        return f"an inversion time of {inversion_ms:g} ms"
    if "IR" in get_codes("ScanningSequence") or "YES" in get_codes("InversionRecovery"):
        return "an inversion-recovery sequence"
    if "YES" in get_codes("SaturationRecovery"):
        return "a saturation-recovery sequence"
    return "a magnetisation-prepared sequence" if "MP" in get_codes("SequenceVariant") else None


def parse_patient_attributes(get_attribute: Callable[[str], Any]) -> dict[str, Any]:
    """Return the age, height, weight, scan date and contrast volume as keyword arguments for Acquisition.

    An implausible value is treated as a placeholder or a data-entry error and becomes None.
    """

    def validate_range(value: Any, low: float, high: float) -> float | None:
        return float(value) if isinstance(value, int | float) and low <= value <= high else None

    height_cm = validate_range(get_attribute("PatientSize"), *HEIGHT_RANGE_CM)
    dates = (parse_dicom_date(get_attribute(name)) for name in ("StudyDate", "AcquisitionDate", "AcquisitionDateTime"))
    return {
        "age_years": validate_range(parse_age_years(get_attribute("PatientAge")), *AGE_RANGE_YEARS),
        "height_m": height_cm / 100 if height_cm else validate_range(get_attribute("PatientSize"), *HEIGHT_RANGE_M),
        "weight_kg": validate_range(get_attribute("PatientWeight"), *WEIGHT_RANGE_KG),
        "date": next((date.isoformat() for date in dates if date and date.year >= FIRST_SCAN_YEAR), None),
        "contrast_ml": validate_range(get_attribute("ContrastBolusVolume"), *CONTRAST_RANGE_ML),
    }


def parse_dicom_date(text: Any) -> datetime.date | None:
    try:
        return datetime.date.fromisoformat(re.sub(r"[-.]", "", str(text))[:8])
    except ValueError:
        return None


def parse_age_years(text: Any) -> float | None:
    """Parse a DICOM age string (004Y, 018M) or a number of years. Return None if anonymised to zero or empty."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([DWMY]?)", str(text).strip().upper())
    return float(match[1]) * YEARS_PER_UNIT[match[2]] or None if match else None
