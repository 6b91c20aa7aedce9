"""Assumed values of the GFR parameters that the user did not give."""

from dataclasses import replace

import numpy as np

from renalkit.imaging.image import Acquisition
from renalkit.measure.spgr import KIDNEY_T1_S, get_blood_t1_table_s, interpolate_t1_s
from renalkit.options.groups import GfrParameters, Patient
from renalkit.utils.errors import InputError

# Typical haematocrit by age in years. It is high at birth, lowest in infancy, and increases through childhood.
HAEMATOCRIT_BY_AGE = {0: 0.52, 0.08: 0.43, 0.17: 0.34, 1: 0.35, 4: 0.36, 9: 0.39, 14: 0.42, 18: 0.45}
CHILD_HAEMATOCRIT = 0.36  # for a child of unknown age: the typical value at 4 years
# A patient of unknown age below either heuristic limit is treated as a child.
CHILD_HEIGHT_M = 1.35
CHILD_WEIGHT_KG = 30.0


def estimate_haematocrit(age_years: float | None) -> float:
    """Return the typical haematocrit at `age_years`, or the adult value if it is None."""
    ages_years, values = zip(*HAEMATOCRIT_BY_AGE.items(), strict=True)
    return round(float(np.interp(np.inf if age_years is None else age_years, ages_years, values)), 3)


def adapt_to_patient(parameters: GfrParameters, patient: Patient, *, is_child_sized: bool = False) -> GfrParameters:
    """Fill in a missing haematocrit from the patient's age or, if that is unknown, from body size.

    A child is identified by height, by weight, or by `is_child_sized`, which describes the body in the scan.
    """
    if parameters.haematocrit is not None:
        return parameters
    if patient.age_years is not None:
        return replace(parameters, haematocrit=estimate_haematocrit(patient.age_years))
    is_small = (patient.height_m or np.inf) < CHILD_HEIGHT_M or (patient.weight_kg or np.inf) < CHILD_WEIGHT_KG
    return replace(parameters, haematocrit=CHILD_HAEMATOCRIT) if is_small or is_child_sized else parameters


def fill_from_acquisition(parameters: GfrParameters, acquisition: Acquisition) -> GfrParameters:
    tr_s, flip_deg = parameters.tr_s or acquisition.tr_s, parameters.flip_deg or acquisition.flip_deg
    field_t = parameters.field_t or acquisition.field_t
    if not tr_s or not flip_deg:
        raise InputError("TR or the flip angle is unknown. Give them with --tr-s and --flip-deg.")
    if acquisition.preparation and not parameters.steady_state:
        raise InputError(
            f"Its files give {acquisition.preparation}, so the spoiled gradient-echo equation does not hold. "
            "If that pulse only suppresses fat, give --steady-state yes."
        )
    haematocrit = parameters.haematocrit or estimate_haematocrit(acquisition.age_years)
    return replace(
        parameters,
        haematocrit=haematocrit,
        tr_s=tr_s,
        flip_deg=flip_deg,
        field_t=field_t,
        blood_t1_s=parameters.blood_t1_s or interpolate_t1_s(get_blood_t1_table_s(haematocrit), field_t),
        kidney_t1_s=parameters.kidney_t1_s or interpolate_t1_s(KIDNEY_T1_S, field_t),
    )
