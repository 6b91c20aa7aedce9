import pytest

import renalkit
from renalkit.server.monai_label.model_promotion import (
    REFERENCE_SUBJECT,
    evaluate_promotion,
    group_studies_by_patient,
    select_held_out_patients,
)


def make_score_rows(dices, reference_dice=0.9):
    subject_dices = [(f"p{index}", dice) for index, dice in enumerate(dices)] + [(REFERENCE_SUBJECT, reference_dice)]
    return [{"subject": subject, "case": subject, "side": "left", "dice": dice} for subject, dice in subject_dices]


@pytest.mark.parametrize(
    ("candidate_rows", "expected_promoted", "expected_reason"),
    [
        (make_score_rows([0.9, 0.91, 0.89, 0.9]), True, "gains 0.100"),
        (make_score_rows([0.9, 0.75, 0.83, 0.76]), False, "could be chance"),
        (make_score_rows([0.99, 0.99, 0.99, 0.6]), False, "left kidney of p3"),
        (make_score_rows([0.9, 0.91, 0.89, 0.9], reference_dice=0.85), False, "fixed set"),
    ],
)
def test_evaluate_promotion_requires_significant_gain_without_regression(
    candidate_rows, expected_promoted, expected_reason
):
    decision = evaluate_promotion(make_score_rows([0.8] * 4), candidate_rows)
    assert (decision.is_promoted, expected_reason in decision.reason) == (expected_promoted, True)


def test_evaluate_promotion_rejects_single_held_out_patient():
    assert not evaluate_promotion(make_score_rows([0.5]), make_score_rows([0.99])).is_promoted


def test_group_studies_by_patient_groups_scans_of_same_patient(ct):
    def measure_kidneys(case):
        report = renalkit.measure_mask(case.scan, case.label).report
        return {side: report[side] for side in ("right", "left")}

    cases = {"a": ct, "a again": renalkit.simulate_ct(41, spacing_mm=3), "b": renalkit.simulate_ct(44, spacing_mm=3)}
    measurements = {study: measure_kidneys(case) for study, case in cases.items()}
    assert group_studies_by_patient(measurements, {}) == {"a": "a", "a again": "a", "b": "b"}
    assert len(set(group_studies_by_patient(measurements, {"a": "x", "b": "x"}).values())) == 1


def test_select_held_out_patients_excludes_training_patients_of_served_model():
    patients = {f"s{index}": f"p{index // 2}" for index in range(16)}
    assert select_held_out_patients(patients, {"s1", "s4"}) == {"p1", "p3", "p4"}
