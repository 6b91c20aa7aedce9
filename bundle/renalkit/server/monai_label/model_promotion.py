"""Select held-out patients, and decide whether a newly trained model replaces the served one."""

from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from renalkit.measure.patient_matching import KidneyEntries, is_same_patient

REFERENCE_SUBJECT = "fixed"  # Subject of the simulated cases in the fixed reference set.
# Heuristic thresholds, not fitted to data.
HELD_OUT_FRACTION = 0.25
MIN_HELD_OUT_PATIENTS = 3  # With fewer, an improvement cannot be distinguished from chance.
SIGNIFICANCE_LEVEL = 0.1  # Of the one-sided t-test: the probability of promoting a model that is no better.
MAX_KIDNEY_DICE_DROP = 0.1  # On any one kidney. A larger decrease counts as a failed segmentation.
MAX_REFERENCE_DICE_DROP = 0.02  # In the reference set's mean, from fine-tuning on one site's scans.
SCAN_INTERVAL_YEARS = 2.0  # Assumed between two scans when testing whether they are of the same patient.


class PromotionDecision(NamedTuple):
    is_promoted: bool
    reason: str


def group_studies_by_patient(kidneys: dict[str, KidneyEntries], known_subjects: dict[str, str]) -> dict[str, str]:
    """Return the patient identifier of each study in `kidneys`.

    This is the study's entry in `known_subjects`, or else the patient of the first study with matching kidney
    measurements, or else the study's id.
    """
    patients = {study: known_subjects[study] for study in kidneys if study in known_subjects}
    for study, study_kidneys in kidneys.items():
        matching_studies = (
            candidate
            for candidate in patients
            if study_kidneys.keys() == kidneys[candidate].keys()
            and is_same_patient(study_kidneys, kidneys[candidate], SCAN_INTERVAL_YEARS)
        )
        patients[study] = patients.get(study) or patients.get(next(matching_studies, ""), study)
    return patients


def select_held_out_patients(patients: dict[str, str], trained_studies: set[str]) -> set[str]:
    """Return the patients to hold out, from those with no study in the served model's `trained_studies`.

    The target count is HELD_OUT_FRACTION of all patients and at least MIN_HELD_OUT_PATIENTS, capped at half of all
    patients. `patients` maps each study to its patient.
    """
    all_patients = set(patients.values())
    unseen_patients = sorted(all_patients - {patients[study] for study in trained_studies})
    target_count = max(round(HELD_OUT_FRACTION * len(all_patients)), MIN_HELD_OUT_PATIENTS)
    return set(unseen_patients[: min(target_count, len(all_patients) // 2)])


def evaluate_promotion(current_scores: list[dict[str, Any]], new_scores: list[dict[str, Any]]) -> PromotionDecision:
    """Decide whether to promote the new model, by a one-sided t-test on the mean Dice gain of each patient.

    The decreases in Dice must also be within MAX_KIDNEY_DICE_DROP and MAX_REFERENCE_DICE_DROP.

    Args:
        current_scores: One row per kidney for the served model, with the keys `case`, `side`, `subject` and `dice`.
            Cases of the reference set have the subject REFERENCE_SUBJECT.
        new_scores: The corresponding rows for the new model.
    """
    current_dice = {(row["subject"], row["case"], row["side"]): row["dice"] for row in current_scores}
    new_dice = {(row["subject"], row["case"], row["side"]): row["dice"] for row in new_scores}
    # A kidney listed for only one model is that model's false positive, so the other model scores a Dice of 1.
    gains = {key: new_dice.get(key, 1.0) - current_dice.get(key, 1.0) for key in current_dice.keys() | new_dice.keys()}
    subjects = [subject for subject, _, _ in gains]
    gain_by_subject = {name: np.mean([gain for key, gain in gains.items() if key[0] == name]) for name in subjects}
    reference_gain = gain_by_subject.pop(REFERENCE_SUBJECT, 0.0)
    if (patient_count := len(gain_by_subject)) < MIN_HELD_OUT_PATIENTS:
        reason = f"{patient_count} held-out patients cannot show that it is better"
        return PromotionDecision(False, f"{reason}. Label {2 * MIN_HELD_OUT_PATIENTS} or more")
    _, case, side = worst_key = min(gains, key=gains.__getitem__)
    if gains[worst_key] < -MAX_KIDNEY_DICE_DROP:
        return PromotionDecision(False, f"Dice decreases by {-gains[worst_key]:.2f} on the {side} kidney of {case}")
    if reference_gain < -MAX_REFERENCE_DICE_DROP:
        return PromotionDecision(False, f"mean Dice decreases by {-reference_gain:.3f} on the fixed set")
    patient_gains = np.array(list(gain_by_subject.values()))
    margin = stats.t.ppf(1 - SIGNIFICANCE_LEVEL, patient_count - 1) * patient_gains.std(ddof=1) / patient_count**0.5
    if (gain := patient_gains.mean()) <= margin:
        return PromotionDecision(False, f"its gain in Dice over {patient_count} patients, {gain:+.3f}, could be chance")
    return PromotionDecision(True, f"it gains {gain:.3f} of Dice over {patient_count} patients")
