"""User-supplied masks and columns in a cohort, and per-subject growth rates."""

import csv
from dataclasses import replace

import numpy as np
import pytest

import renalkit
from renalkit.cohort.longitudinal import SubjectScan, analyse_subject, build_subject_row
from renalkit.measure.growth import find_disagreeing_visits
from tests.helpers import save_image, select_right_kidney


def analyse_scans(report, *scans, modalities=()):
    """Return the row of a subject with `scans`, each a tuple (date, volume_ml, *flags), and one failed scan."""
    subject_scans = []
    for index, (date, volume_ml, *flags) in enumerate(scans):
        changes = {"total_volume_ml": volume_ml, "flags": flags, "patient": replace(report.patient, date=date)}
        changes |= {"scan": report.scan.model_copy(update={"modality": modalities[index]})} if modalities else {}
        subject_scans.append(SubjectScan(f"scan{index}", "P", report.model_copy(update=changes)))
    return build_subject_row(analyse_subject([*subject_scans, SubjectScan("failed", "P", None)]))


def test_subject_row_averages_visit_without_outlier_and_flagged_scans(ct_result):
    first_visit_scans = [
        ("2020-01-01", 990),
        ("2020-01-01", 1010),
        ("2020-01-01", 1300),
        ("2020-01-01", 1040, "low_confidence"),
    ]
    row = analyse_scans(ct_result.findings, *first_visit_scans, ("2024-01-01", 1000 * 1.05**4))
    assert (row["visits"], row["first_volume_ml"], row["outliers"]) == (2, 1000, "scan2")
    assert row["growth_percent_per_year"] == pytest.approx(5, abs=0.01)
    assert row["left_out"] == "scan2; scan3; failed"


@pytest.mark.parametrize(
    ("scans", "expected_reason"),
    [
        ([("2020-01-01", 1000), ("2020-01-01", 1300), ("2022-01-01", 1200)], "scan0 and scan1 disagree"),
        ([("2020-01-01", 1000, "truncated"), ("2022-01-01", 1200)], "cuts off"),
        ([("2020-01-01", 1000), (None, 1200)], "two dates"),
        ([("2020-01-01", 300), ("2021-01-01", 1200)], "different patients"),
    ],
)
def test_subject_row_withholds_growth_for_unreliable_volumes(ct_result, scans, expected_reason):
    row = analyse_scans(ct_result.findings, *scans)
    assert row["growth_percent_per_year"] is None
    assert expected_reason in row["no_growth_because"]


@pytest.mark.parametrize(("date", "has_growth"), [("2025-01-01", False), ("2029-01-01", True)])
def test_growth_requires_long_interval_across_modalities(ct_result, date, has_growth):
    row = analyse_scans(ct_result.findings, ("2024-01-01", 400), (date, 400), modalities=("CT", "MR"))
    assert (row["growth_percent_per_year"] == 0) == has_growth


def test_growth_compares_only_scans_of_one_contrast(ct_result):
    scans = ("2024-01-01", 380), ("2024-01-01", 400), ("2025-01-01", 400)
    row = analyse_scans(ct_result.findings, *scans, modalities=("CT", "MR", "MR"))
    assert (row["growth_percent_per_year"], row["left_out"]) == (0, "scan0; failed")


def test_unshared_contrast_makes_no_outlier_of_shared_one(ct_result):
    scans = ("2024-01-01", 350), ("2024-01-01", 400), ("2025-01-01", 400)
    assert analyse_scans(ct_result.findings, *scans, modalities=("CT", "MR", "MR"))["growth_percent_per_year"] == 0


@pytest.mark.parametrize(
    ("differences", "expected"), [([0, 0.04], []), ([0, 0.06], [0, 1]), ([0, 0.08, 0], [1]), ([0, 0.04, 0.08], [0, 2])]
)
def test_find_disagreeing_visits(differences, expected):
    assert np.flatnonzero(find_disagreeing_visits(np.array(differences))).tolist() == expected


def test_truncated_visit_is_left_out_of_growth(ct_result):
    scans = [(f"{2020 + year}-01-01", 1000 * 1.05**year) for year in range(3)]
    row = analyse_scans(ct_result.findings, *scans, ("2023-01-01", 800, "truncated"))
    assert row["growth_percent_per_year"] == pytest.approx(5, abs=0.01)
    assert (row["last_date"], row["remarks"]) == ("2022-01-01", "The scan of 2023-01-01 cuts off a kidney.")


def test_cohort_measures_listed_mask_until_result_mask_is_edited(tmp_path, files, ct):
    save_image(tmp_path / "mask.nii.gz", ct.label)
    lines = [
        f"{name},<b>P,{files['ct']},mask.nii.gz,{date},=arm,x"
        for name, date in (("a", "15.03.2020"), ("b", "15.03.2022"))
    ]
    (tmp_path / "list.csv").write_text("\n".join(["case,subject,image,mask,date,Study arm,status", *lines]))

    def compute_first_row():
        return renalkit.run_cohort(tmp_path / "list.csv", tmp_path / "out")[0]

    assert compute_first_row()["total_volume_ml"] == pytest.approx(
        (ct.label.voxels > 0).sum() * ct.scan.grid.voxel_volume_ml, abs=0.01
    )
    summary_row, subject_row = (
        next(csv.DictReader((tmp_path / "out" / name).read_text().splitlines()))
        for name in ("summary.csv", "subjects.csv")
    )
    assert (summary_row["study_arm"], summary_row["given_status"], summary_row["status"]) == ("'=arm", "x", "ok")
    assert float(subject_row["growth_percent_per_year"]) == 0
    assert "&lt;b&gt;P: " in (tmp_path / "out" / "index.html").read_text()
    save_image(tmp_path / "mask.nii.gz", select_right_kidney(ct.label))
    assert compute_first_row()["left_volume_ml"] is None
    save_image(
        tmp_path / "out" / "a" / "kidneys.nii.gz", ct.label.replace_voxels(ct.label.voxels * (ct.label.voxels == 2))
    )
    for _ in range(2):
        assert compute_first_row()["right_volume_ml"] is None
