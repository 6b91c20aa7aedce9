"""Completion of the patient's data from a scan's metadata."""

from dataclasses import replace
from typing import Literal

from renalkit.imaging.image import Acquisition
from renalkit.options.groups import Patient

ACQUISITION_FIELDS = ("age_years", "height_m", "weight_kg", "date")  # fields of `Patient` that a scan can supply


def fill_patient(patient: Patient, acquisition: Acquisition) -> tuple[Patient, dict[str, Literal["given", "scan"]]]:
    """Return `patient` with missing values filled from `acquisition`, and the source of each known value."""
    user_fields = [name for name, value in vars(patient).items() if value is not None]
    missing_fields = [name for name in ACQUISITION_FIELDS if name not in user_fields]
    scan_values = {name: value for name in missing_fields if (value := getattr(acquisition, name))}
    patient = replace(patient, **scan_values)
    return patient, {name: "given" if name in user_fields else "scan" for name in (*user_fields, *scan_values)}
