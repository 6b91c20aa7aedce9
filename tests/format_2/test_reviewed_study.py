"""A study that was reviewed with release 0.2.0, and then moved to another directory."""

import hashlib
import json
import shutil

import numpy as np
import pytest

import renalkit
from renalkit.server.review.cohort_session import CohortSession
from renalkit.server.review.request_schema import Action
from tests.helpers import load_voxels
from tests.support.bundle_runner import read_csv_rows

PHANTOM_DIGESTS = {
    "P1": "fc3ea349ecb49062",
    "P2": "ebb19a85c12258da",
    "dce": "1bf0fb4ef23df5c6",
    "label": "7d7f2158e211da35",
    "outline": "439606d175a96116",
}


@pytest.fixture
def study(stored, phantoms, tmp_path):
    directory = shutil.copytree(stored / "study", tmp_path / "study")
    for name in ("P1", "P2"):
        shutil.copy(phantoms[name], directory)
    return directory


def test_phantoms_equal_scans_that_fixtures_were_computed_from(phantoms):
    digests = {name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for name, path in phantoms.items()}
    assert digests == PHANTOM_DIGESTS


def test_review_lists_decisions_and_events(study):
    session = CohortSession(study / "out")
    assert {row["case"]: row["state"] for row in session.get_worklist()} == {"P1": "accepted", "P2": "rejected"}
    events = session.open_case("P1").get_view(False)["events"]
    assert [(event["action"], event["side"]) for event in events] == [
        ("outline", "left"),
        ("erase", "right"),
        ("accept", None),
    ]


def test_undo_restores_automatic_mask(study):
    case = CohortSession(study / "out").open_case("P1")
    mask_path = study / "out" / "P1" / "kidneys.nii.gz"
    automatic = load_voxels(next(mask_path.parent.glob("earlier/*/kidneys.nii.gz")))
    assert not np.array_equal(load_voxels(mask_path), automatic)
    for _ in range(2):
        case.apply_action(Action(action="undo", by="B", version=case.get_view(False)["version"]))
    case.write_result()
    assert np.array_equal(load_voxels(mask_path), automatic)


def test_rerun_keeps_accepted_mask_and_decision(study):
    mask_path = study / "out" / "P1" / "kidneys.nii.gz"
    accepted = load_voxels(mask_path)
    renalkit.run_cohort(study / "list.csv", study / "out")
    row = read_csv_rows(study / "out" / "summary.csv")[0]
    assert (row["review"], row["reviewed_by"], float(row["total_volume_ml"])) == ("accepted", "A", 316.4)
    assert np.array_equal(load_voxels(mask_path), accepted)


def test_report_is_valid_prior_visit(study):
    case_directory = study / "out" / "P1"
    report = renalkit.measure_mask(
        study / "P1.nii", case_directory / "kidneys.nii.gz", earlier=case_directory, date="2025-01-01"
    ).report
    assert report["growth"]["percent_per_year"] == pytest.approx(0, abs=0.01)


def test_review_shows_rejection_in_report_and_keeps_numbers(study):
    CohortSession(study / "out").close()
    accepted, rejected = (json.loads((study / "out" / name / "report.json").read_text()) for name in ("P1", "P2"))
    assert (rejected["review"]["reason"], rejected["confidence"], rejected["total_volume_ml"]) == (
        "motion",
        0.704,
        381.52,
    )
    assert (accepted["review"]["changes"], accepted["notes"]) == ([], ["Corrected by A."])
    assert (accepted["review"]["model_file"], accepted["corrected_in_review"]) == ("abdomen.safetensors", True)
    review_list = json.loads((study / "out" / "P1" / "review.json").read_text())
    assert review_list["automatic_mask"] == "earlier/2027-01-10_085428_811142/kidneys.nii.gz"
    assert review_list["events"][-1]["at"] == "2027-01-10T08:54:28+00:00"


def test_renamed_rows_keep_their_directories(study):
    (study / "list.csv").write_text("case,image,height_m\nP2,P1.nii,1.7\nP1,P2.nii,1.7\n")
    rows = renalkit.run_cohort(study / "list.csv", study / "out")
    assert ([row["folder"] for row in rows], rows[0]["review"]) == (["P1", "P2"], "accepted")
    assert "Height in m from 1.8 to 1.7" in rows[0]["changed_after_review"]


def test_empty_review_file_fails_only_its_case_until_it_is_deleted(study):
    (study / "out" / "P1" / "review.json").write_text("")
    CohortSession(study / "out").close()
    first_row, second_row = read_csv_rows(study / "out" / "summary.csv")
    assert "delete it" in first_row["error"] and second_row["review"] == "rejected"
    (study / "out" / "P1" / "review.json").unlink()
    assert renalkit.run_cohort(study / "list.csv", study / "out")[0]["total_volume_ml"] == 316.4


def test_rerun_without_manifest_keeps_accepted_mask(study):
    (study / "out" / "P1" / "renalkit_history.json").unlink()
    row = renalkit.run_cohort(study / "list.csv", study / "out")[0]
    assert (row["review"], row["total_volume_ml"]) == ("accepted", 316.4)


def test_decision_returns_with_scan_whose_directory_was_taken(study):
    for rows in ("P1,P2.nii\nP2,P2.nii", "P3,P1.nii"):
        (study / "list.csv").write_text(f"case,image\n{rows}")
        row = renalkit.run_cohort(study / "list.csv", study / "out")[0]
    assert (row["folder"], row["review"], row["total_volume_ml"]) == ("P3", "accepted", 316.4)
