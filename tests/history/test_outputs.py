"""Every output shows the present state, and one case's trouble stays with that case."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import renalkit
from renalkit import InputError
from renalkit.cli.main import main
from renalkit.cohort import directory_assignment
from renalkit.cohort.data_list import read_data_list
from renalkit.server.review.cohort_session import CohortSession
from tests.history.stub_study import LABELS, RIGHT_INDEX, VOXEL_ML, predict_mask, read_rows


@pytest.fixture
def visits(study):
    """The study with the dated results out/A and out/B, of which B has A as its earlier visit."""
    shutil.rmtree(study.out)
    renalkit.segment(study.directory / "0.nii", study.out / "A", date="2020-01-01")
    renalkit.segment(study.directory / "1.nii", study.out / "B", date="2022-01-01", earlier=study.out / "A")
    return study


def get_first_visit_ml(report):
    return report["growth"]["visits"][0]["total_volume_ml"]


def test_reports_show_rejection_and_escape_its_reason(study):
    study.apply_action("A", "reject", by="<Ann>")
    study.stop_server()
    review = study.read_report("A")["review"]
    assert (review["state"], review["by"], review["reason"]) == ("rejected", "<Ann>", "Motion")
    assert "<b>Rejected</b> by &lt;Ann&gt;" in study.read_page("A")


def test_growth_leaves_out_rejected_earlier_visit_before_its_report_is_written(visits):
    visits.apply_action("A", "reject")
    report = renalkit.segment(visits.directory / "2.nii", date="2024-01-01", earlier=visits.out / "A").report
    assert report["growth"] is None and "was rejected" in report["flag_details"][-1]["message"]
    report = renalkit.segment(
        visits.directory / "2.nii", date="2024-01-01", earlier=[visits.out / name for name in "AB"]
    ).report
    assert [visit["date"] for visit in report["growth"]["visits"]] == ["2022-01-01", "2024-01-01"]


def test_growth_uses_unwritten_edit_of_earlier_visit(visits):
    visits.apply_action("A", "erase", RIGHT_INDEX)
    report = renalkit.segment(visits.directory / "2.nii", date="2024-01-01", earlier=visits.out / "A").report
    assert get_first_visit_ml(report) == pytest.approx((np.count_nonzero(LABELS[0]) - 1) * VOXEL_ML)


@pytest.mark.parametrize("key", ["A", "B"])
def test_stored_growth_follows_later_edit_and_rejection(visits, key):
    visits.apply_action("A", "erase", RIGHT_INDEX)
    CohortSession(visits.out / "A").close()
    assert get_first_visit_ml(visits.read_report("B")) == visits.read_report("A")["total_volume_ml"]
    visits.apply_action(key, "reject")
    CohortSession(visits.out / key).close()
    assert visits.read_report("B")["growth"] is None


def test_moved_study_keeps_growth_and_survives_missing_earlier_visit(visits):
    visits.directory = shutil.move(visits.directory, visits.directory.with_name("moved"))
    visits.apply_action("B", "erase", RIGHT_INDEX)
    visits.stop_server()
    assert get_first_visit_ml(visits.read_report("B")) == visits.read_report("A")["total_volume_ml"]
    shutil.rmtree(visits.out / "A")
    visits.stop_server()
    assert visits.read_report("B")["growth"] is None and "is missing" in visits.read_report("B")["notes"][-1]


def test_compare_leaves_out_rejected_case_and_uses_unwritten_edit(study, capsys):
    other = shutil.copytree(study.out, study.directory / "other")
    study.apply_action("A", "reject")
    study.apply_action("B", "erase", RIGHT_INDEX)
    renalkit.compare(study.out, other, study.directory / "agreement")
    rows = read_rows(study.directory / "agreement" / "pairs.csv")
    assert [(row["case"], float(row["dice"]) < 1) for row in rows] == [("B", True), ("B", False)]
    assert "was rejected" in capsys.readouterr().err
    with pytest.raises(InputError, match="no masks"):
        renalkit.compare(study.out / "A" / "kidneys.nii.gz", other / "A", study.directory / "agreement")


def test_exported_list_follows_decisions_and_rows_and_can_be_moved(study):
    def read_export():
        return [(row["case"], row["subject"]) for row in read_rows(study.out / "accepted.csv")]

    for key in "AB":
        study.apply_action(key, "accept")
    study.session.export_accepted_masks()
    assert [row["review"] for row in study.read_summary().values()] == ["accepted"] * 2
    study.run("A,0.nii,P", columns="case,image,subject")
    assert read_export() == [("A", "P")]
    study.kill_server()
    study.directory = shutil.move(study.directory, study.directory.with_name("moved"))
    (case,) = read_data_list(study.out / "accepted.csv")
    assert case.image.samefile(study.directory / "0.nii") and case.label.is_file()
    study.apply_action("A", "reject")
    study.stop_server()
    assert read_export() == []


def test_acceptance_during_run_keeps_mask_and_does_not_fail_case(study):
    study.model_version, study.before_segmenting = 1, lambda: study.apply_action("A", "accept")
    row = study.run("A,0.nii,1.7", columns="case,image,height_m")["A"]
    assert (row["status"], row["review"], row["height_m"]) == ("ok", "accepted", 1.7)
    assert np.array_equal(study.read_mask("A"), predict_mask(0))


@pytest.mark.parametrize("is_accepted", [False, True])
def test_changed_or_removed_mask_column_takes_effect(study, is_accepted):
    for name, version in (("first", 5), ("second", 9), (None, 0)):
        study.save_mask(f"masks/{name}.nii", predict_mask(0, version))
        row = study.run(f"A,0.nii,{f'masks/{name}.nii' if name else ''}", columns="case,image,mask")["A"]
        assert np.array_equal(study.read_mask("A"), predict_mask(0, version))
        expected = ["supplied", f"masks/{name}.nii", None] if name else ["model", None, "stub.pt"]
        assert [row[column] for column in ("mask_source", "mask_file", "model_file")] == expected
        assert (row["review"], row["mask_version"]) == ("to review", renalkit.__version__)
        if is_accepted:
            study.apply_action("A", "accept")


def test_changed_mask_column_is_reported_if_edit_is_kept(study, capsys):
    study.apply_action("A", "erase", RIGHT_INDEX)
    study.save_mask("mask.nii", predict_mask(0, 5))
    assert study.run("A,0.nii,mask.nii", columns="case,image,mask")["A"]["mask_source"] == "edited"
    assert "its edited mask is kept" in capsys.readouterr().err


def test_measure_command_updates_tables_of_study(study):
    path = study.save_mask("mask.nii", predict_mask(0, 5))
    assert main(["measure", str(study.directory / "0.nii"), str(path), "--out", str(study.out / "A")]) == 0
    assert study.read_summary()["A"]["mask_source"] == study.run()["A"]["mask_source"] == "supplied"


@pytest.mark.parametrize("name", ["", "history.jsonl", "report.json", "review.json", "renalkit_history.json"])
def test_damaged_case_does_not_block_tables(study, name):
    study.apply_action("A", "accept")
    study.stop_server()
    if name:
        (study.out / "A" / name).write_text("{" if name == "history.jsonl" else "")
    else:
        shutil.rmtree(study.out / "A")
    study.apply_action("B", "reject")
    study.stop_server()
    expected_state = "" if name in ("", "history.jsonl") else "accepted"
    assert [row["review"] for row in study.read_summary().values()] == [expected_state, "rejected"]
    assert study.run()["B"]["status"] == "ok"


@pytest.mark.parametrize(
    "pattern", ["A/renalkit_history.json", "A/history.jsonl", "A/*history.json*", "renalkit_history.json", "A/review/*"]
)
def test_rerun_recovers_from_deleted_record(study, pattern):
    study.apply_action("A", "erase", RIGHT_INDEX)
    study.apply_action("A", "accept")
    study.session.export_accepted_masks()
    mask = study.read_mask("A")
    for path in list(study.out.glob(pattern)):
        path.unlink()
    row = study.run("A,0.nii,1.7", columns="case,image,height_m")["A"]
    assert (row["error"], row["review"], row["height_m"]) == (None, "accepted", 1.7)
    assert np.array_equal(study.read_mask("A"), mask)
    study.apply_action("A", "reject")
    study.stop_server()
    assert not (study.out / "accepted.csv").exists()


def test_second_run_into_one_directory_exits_with_status_2(study):
    def start_second_run():
        (study.directory / "other.csv").write_text("image\n3.nii\n")
        command = [sys.executable, "-m", "renalkit", "cohort", study.directory / "other.csv", "--out", study.out]
        processes.append(subprocess.run(command, capture_output=True, text=True))

    processes, study.before_segmenting = [], start_second_run
    study.run("A,0.nii", "C,2.nii")
    assert processes[0].returncode == 2 and "another run is writing here" in processes[0].stderr
    assert list(study.read_summary()) == ["A", "C"]


def test_renaming_rows_decodes_no_scan_to_find_their_directories(study, monkeypatch):
    for key in "AB":
        study.apply_action(key, "reject")
    monkeypatch.setattr(directory_assignment, "load_scan", pytest.fail)
    study.before_segmenting = pytest.fail
    assert {name: row["folder"] for name, row in study.run("Y,1.nii", "X,0.nii").items()} == {"Y": "B", "X": "A"}


def test_rerun_of_finished_study_changes_no_case_file(study):
    study.apply_action("A", "erase", RIGHT_INDEX)
    study.apply_action("A", "accept")
    study.run()
    contents = {path: path.read_bytes() for path in study.out.glob("*/**/*.*")}
    study.run()
    assert {path: path.read_bytes() for path in study.out.glob("*/**/*.*")} == contents
    assert json.loads(contents[study.out / "A" / "review.json"])["automatic_mask"].startswith("earlier/")


def test_mask_saved_by_another_program_during_write_is_imported(study, monkeypatch):
    def save_mask_and_write(path, content):
        study.save_mask("out/A/kidneys.nii.gz", predict_mask(0, 5))
        path.write_text(json.dumps(content))

    study.apply_action("A", "accept")
    monkeypatch.setattr("renalkit.pipeline.case_derivation.write_json", save_mask_and_write)
    study.session.open_case("A").write_result()
    assert [study.run()["A"][name] for name in ("review", "mask_source")] == ["to review", "edited"]


def test_case_that_fails_on_rerun_withdraws_page_and_recovers_with_decision(study):
    study.apply_action("A", "accept")
    path = (study.directory / "0.nii").rename(study.directory / "elsewhere.nii")
    assert study.run()["A"]["status"] == "failed"
    study.stop_server()
    assert "This case failed" in study.read_page("A")
    path.rename(study.directory / "0.nii")
    assert study.run()["A"]["review"] == "accepted" and "<b>Accepted</b>" in study.read_page("A")


def test_two_readers_masks_of_one_scan_keep_their_decisions_when_renamed(study):
    for version in (3, 5):
        study.save_mask(f"mask{version}.nii", predict_mask(2, version))
    study.run("C,2.nii,mask3.nii", "D,2.nii,mask5.nii", columns="case,image,mask")
    study.apply_action("C", "accept")
    study.apply_action("D", "reject")
    rows = study.run("X,2.nii,mask5.nii", "Y,2.nii,mask3.nii", columns="case,image,mask")
    assert [row["review"] for row in rows.values()] == ["rejected", "accepted"]
    rows = study.run("C,2.nii,mask5.nii", "D,2.nii,mask3.nii", "X,2.nii,", columns="case,image,mask")
    assert [row["review"] for row in rows.values()] == ["rejected", "accepted", "to review"]
