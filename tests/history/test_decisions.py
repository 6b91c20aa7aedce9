"""A decision belongs to a scan and a mask, and the history records what happened to them."""

import json

import numpy as np
import pytest

import renalkit
from renalkit import InputError
from renalkit.qc.flags import Flag
from renalkit.server.review.request_schema import Action, OutOfDateError
from tests.helpers import save_image
from tests.history.stub_study import BACKGROUND_INDEX, LABELS, LEFT_INDEX, RIGHT_INDEX, SCANS, read_rows

PATIENT_COLUMNS = "case,image,age_years,height_m,typical"
LOW_CONFIDENCE = Flag("low_confidence", "Check the left kidney.", 2)


def test_renamed_case_stays_rejected_and_out_of_growth(study):
    columns = "case,image,subject,date"
    study.run("A,0.nii,P,2020-01-01", "B,1.nii,P,2022-01-01", columns=columns)
    assert read_rows(study.out / "subjects.csv")[0]["growth_percent_per_year"]
    study.apply_action("B", "reject")
    rows = study.run("A,0.nii,P,2020-01-01", "new,1.nii,P,2022-01-01", columns=columns)
    assert (rows["new"]["review"], rows["new"]["rejected_because"]) == ("rejected", "Motion")
    assert read_rows(study.out / "subjects.csv")[0]["left_out"] == "new"


def test_added_file_with_same_name_neither_cancels_nor_inherits_decision(study):
    for directory, index in (("x", 2), ("y", 3)):
        save_image(study.directory / directory / "scan.nii", SCANS[index])
    study.run("x/scan.nii", columns="image")
    study.apply_action("scan", "reject")
    rows = study.run("y/scan.nii", "x/scan.nii", columns="image")
    assert {name: row["review"] for name, row in rows.items()} == {"y_scan": "to review", "x_scan": "rejected"}


def test_decision_follows_scan_that_is_converted_and_renamed(study):
    study.apply_action("A", "reject")
    save_image(study.directory / "converted.nii.gz", SCANS[0].crop((slice(None, None, -1),) * 3))
    study.before_segmenting = pytest.fail
    study.apply_action("A", "accept")
    assert study.run("new,converted.nii.gz")["new"]["review"] == "accepted"


def test_swapped_names_retitle_both_reports(study):
    study.apply_action("A", "accept")
    rows = study.run("B,0.nii", "A,1.nii")
    assert (rows["B"]["review"], rows["A"]["review"]) == ("accepted", "to review")
    assert all(f"<h1>{name}</h1>" in study.read_page(row["folder"]) for name, row in rows.items())


def test_scan_replaced_in_place_is_not_accepted_until_original_returns(study):
    study.apply_action("A", "accept")
    save_image(study.directory / "0.nii", SCANS[2])
    row = study.session.get_worklist()[0]
    assert row["state"] == "failed" and "the scan has changed" in row["remarks"]
    assert study.run()["A"]["review"] == "to review"
    assert study.session.open_case("A").get_view(False)["events"] == []
    save_image(study.directory / "original.nii", SCANS[0])
    assert study.run("A,0.nii", "C,original.nii")["C"]["review"] == "accepted"


def test_automatic_mask_copied_back_has_its_own_volume_and_provenance(study):
    automatic_report, automatic_bytes = study.read_report("A"), (study.out / "A" / "kidneys.nii.gz").read_bytes()
    study.apply_action("A", "erase", RIGHT_INDEX)
    study.apply_action("A", "accept")
    study.session.get_worklist()
    (study.out / "A" / "kidneys.nii.gz").write_bytes(automatic_bytes)
    assert study.session.open_case("A").get_view(False)["state"] == "to review"
    study.stop_server()
    assert study.read_report("A") == automatic_report


def test_corrected_age_keeps_acceptance_and_logs_changed_class(study):
    old_class = study.run("A,0.nii,60,1.2,yes", columns=PATIENT_COLUMNS)["A"]["mayo_class"]
    study.apply_action("A", "accept")
    row = study.run("A,0.nii,18,1.2,yes", columns=PATIENT_COLUMNS)["A"]
    assert row["review"] == "accepted" and row["mayo_class"] != old_class
    expected = f"Age in years from 60 to 18; Mayo class from {old_class} to {row['mayo_class']}"
    assert row["changed_after_review"] == expected
    assert expected in study.read_page("A") and study.session.get_worklist()[0]["urgent"]
    events = json.loads((study.out / "A" / "review.json").read_text())["events"]
    assert events[-2]["changes"] == [{"name": "age_years", "old": 60, "new": 18}]
    study.apply_action("A", "accept")
    assert study.run()["A"]["changed_after_review"] is None


@pytest.mark.parametrize("operation", ["height", "measure", "empty erase", "undo", "erase and paint"])
def test_unchanged_mask_remains_models(study, operation):
    study.flags, study.model_version = (LOW_CONFIDENCE,), 1
    study.run("A,0.nii,40,1.8,yes", columns=PATIENT_COLUMNS)
    expected = study.read_report("A")
    if operation == "height":
        study.apply_action("A", "accept")
        study.run("A,0.nii,40,1.7,yes", columns=PATIENT_COLUMNS)
    elif operation == "measure":
        renalkit.measure_mask(
            study.directory / "0.nii", study.out / "A" / "kidneys.nii.gz", study.out / "A", height_m=1.7
        )
    elif operation == "empty erase":
        study.apply_action("A", "erase", BACKGROUND_INDEX)
    else:
        study.apply_action("A", "erase", LEFT_INDEX)
        study.session.get_worklist()
        assert (study.read_report("A")["method"], study.read_report("A")["confidence"]) == ("given", None)
        study.apply_action("A", "undo" if operation == "undo" else "paint", LEFT_INDEX)
    study.stop_server()
    report = study.read_report("A")
    for name in ("method", "model", "confidence", "flags", "notes", "corrected_in_review"):
        assert report[name] == expected[name]
    assert report["review"]["mask_source"] == "model"


def test_edit_does_not_validate_other_kidney(study, monkeypatch):
    flags = [Flag("off_kidney", "Off.", side) for side in (1, 2)]
    monkeypatch.setattr("renalkit.pipeline.case_derivation.validate_external_mask", lambda *_: flags)
    study.apply_action("A", "erase", LEFT_INDEX)
    study.stop_server()
    assert [detail["side"] for detail in study.read_report("A")["flag_details"]] == ["left"]


def test_undo_restores_rejection(study):
    study.apply_action("A", "reject", by="Ben")
    study.apply_action("A", "erase", RIGHT_INDEX)
    assert study.session.get_worklist()[0]["state"] == "edited"
    study.apply_action("A", "undo")
    assert [study.run()["A"][name] for name in ("review", "reviewed_by")] == ["rejected", "Ben"]


def test_rerun_keeps_names_of_editors_whose_edits_remain(study):
    study.apply_action("A", "erase", RIGHT_INDEX)
    study.apply_action("A", "erase", LEFT_INDEX, by="Ben")
    study.apply_action("A", "undo")
    row = study.run("A,0.nii,40,1.7,yes", columns=PATIENT_COLUMNS)["A"]
    assert study.read_report("A")["notes"] == ["Corrected by Ann."]
    assert [row[name] for name in ("mask_source", "edited_by", "model_file", "model_digest")] == [
        "edited",
        "Ann",
        "stub.pt",
        "v0",
    ]


def test_history_file_is_only_appended_to(study):
    path, contents = study.out / "A" / "history.jsonl", []
    for action in ("erase", "accept", "undo", "reject"):
        study.apply_action("A", action, RIGHT_INDEX)
        study.model_version += 1
        study.run()
        contents.append(path.read_bytes())
    assert all(contents[-1].startswith(content) for content in contents) and len(set(contents)) == 4
    assert all(event["by"] and event["at"] for event in map(json.loads, contents[-1].splitlines()))


def test_mask_measured_into_another_directory_keeps_rejection(study):
    study.apply_action("A", "reject")
    result = renalkit.measure_mask(
        study.directory / "0.nii", study.out / "A" / "kidneys.nii.gz", study.directory / "copy"
    )
    assert (result.findings.review.state, result.findings.review.by) == ("rejected", "Ann")


def test_drawing_is_refused_after_another_scan_takes_directory(study):
    case = study.session.open_case("A")
    version, path_mm = case.get_view(False)["version"], SCANS[0].grid.to_world([RIGHT_INDEX]).tolist()
    study.run("A,2.nii")
    with pytest.raises(OutOfDateError):
        case.apply_action(Action(action="erase", by="Ann", version=version, path_mm=path_mm))
    assert np.array_equal(study.read_mask("A"), LABELS[2])


def test_measure_mask_adopts_users_file_in_output_directory(study):
    path = study.save_mask("mine/kidneys.nii.gz", LABELS[0] * np.uint8(7))
    content = path.read_bytes()
    for height_m in (1.7, 1.8):
        renalkit.measure_mask(study.directory / "0.nii", path, path.parent, height_m=height_m)
    assert path.read_bytes() == content
    with pytest.raises(InputError, match="was edited"):
        renalkit.segment(study.directory / "0.nii", path.parent)
