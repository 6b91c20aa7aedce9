"""Tests that a measurement invalidated by a flag is withheld from every output until the mask is accepted."""

import csv
import json

import numpy as np
import pydicom
import pytest

import renalkit
from renalkit.imaging.geometry import find_bounding_box, find_nonzero_indices
from renalkit.server.review.cohort_session import CohortSession
from renalkit.server.review.request_schema import Action
from tests.helpers import PATIENT, load_voxels, save_image, write_dicom


@pytest.fixture
def low_confidence_model(monkeypatch):
    """Set LOW_CONFIDENCE_THRESHOLD above 1, so that every kidney is flagged `low_confidence`."""
    monkeypatch.setattr("renalkit.pipeline.segmentation.LOW_CONFIDENCE_THRESHOLD", 1.1)


def record_decision(directory, key, action):
    study = CohortSession(directory)
    case = study.open_case(key)
    case.apply_action(Action(action=action, by="A", version=case.get_view(False)["version"], reason="Wrong contour"))
    study.close()


def read_report(directory):
    return json.loads((directory / "report.json").read_text())


def read_summary_row(directory):
    return next(csv.DictReader((directory / "summary.csv").read_text().splitlines()))


def test_doubtful_result_has_volumes_but_no_class(ct, ct_result, low_confidence_model):
    report = renalkit.segment_ct(ct.scan, ct.outline, **PATIENT).findings
    assert (report.httkv_ml_m, report.mayo_class, report.mayo_growth_percent_per_year) == (None, None, None)
    assert report.total_volume_ml == ct_result.findings.total_volume_ml
    assert "Low confidence" in report.no_mayo_class_because
    assert set(report.withheld) == {
        "httkv_ml_m",
        "mayo_class",
        "mayo_growth_percent_per_year",
        "mayo_class_without_exophytic",
        "mayo_classes_in_interval",
        "mayo_margin_percent",
    }


def test_acceptance_releases_class_and_rejection_withholds_it(tmp_path, ct, low_confidence_model):
    write_dicom(tmp_path / "scan", ct.scan)
    (tmp_path / "cases.csv").write_text("case,image,age_years,height_m,typical\na,scan,40,1.8,yes\n")
    study, case = tmp_path / "study", tmp_path / "study" / "a"
    renalkit.run_cohort(tmp_path / "cases.csv", study, also="dicom-sr")
    unreviewed, mask_bytes = read_report(case), (case / "kidneys.nii.gz").read_bytes()

    def list_class_outputs():
        return [
            bool(read_report(case)["mayo_class"]),
            bool(read_summary_row(study)["mayo_class"]),
            "Mayo imaging class</th>" in (case / "report.html").read_text(),
            "Mayo imaging class" in str(pydicom.dcmread(case / "measurements.dcm")),
        ]

    assert list_class_outputs() == [False] * 4
    record_decision(study, "a", "accept")
    assert list_class_outputs() == [True] * 4
    assert read_report(case)["httkv_ml_m"] == pytest.approx(unreviewed["total_volume_ml"] / 1.8, abs=0.01)
    assert read_report(case)["model"] == unreviewed["model"]
    renalkit.run_cohort(tmp_path / "cases.csv", study, also="dicom-sr")
    assert list_class_outputs() == [True] * 4
    record_decision(study, "a", "reject")
    assert list_class_outputs() == [False] * 4
    assert (rejected := read_report(case))["review"]["state"] == "rejected"
    assert (rejected | {"review": unreviewed["review"]}, (case / "kidneys.nii.gz").read_bytes()) == (
        unreviewed,
        mask_bytes,
    )


def test_acceptance_survives_corrected_height(tmp_path, files, low_confidence_model):
    for height_m in (1.8, 1.6):
        (tmp_path / "cases.csv").write_text(f"case,image,height_m\na,{files['ct']},{height_m}\n")
        (row,) = renalkit.run_cohort(tmp_path / "cases.csv", tmp_path / "study")
        if height_m == 1.8:
            record_decision(tmp_path / "study", "a", "accept")
    assert "low_confidence" in row["flags"]
    assert row["httkv_ml_m"] == pytest.approx(row["total_volume_ml"] / 1.6, abs=0.01)


def test_acceptance_releases_growth_of_result_without_height(tmp_path, ct, files, low_confidence_model):
    renalkit.segment(files["ct"], tmp_path, date="2024-01-01")

    def measure_growth():
        return renalkit.measure_mask(ct.scan, ct.label, date="2025-01-01", earlier=tmp_path).findings.growth

    assert measure_growth() is None
    record_decision(tmp_path, tmp_path.name, "accept")
    assert measure_growth() is not None


def test_acceptance_releases_gfr_and_its_map(tmp_path, files, dce_result, low_confidence_model):
    report = renalkit.segment(files["dce"], tmp_path).findings
    assert (report.total_gfr_ml_min, report.left.gfr_ml_min, report.left.calyceal_transit_s) == (None, None, None)
    assert "no_gfr" in report.flags
    assert not (tmp_path / "gfr_map.nii.gz").exists()
    record_decision(tmp_path, tmp_path.name, "accept")
    assert read_report(tmp_path)["total_gfr_ml_min"] == pytest.approx(dce_result.findings.total_gfr_ml_min, rel=0.01)
    assert read_report(tmp_path)["flags"] == ["low_confidence"]
    assert (tmp_path / "gfr_map.nii.gz").exists()


def test_truncated_dce_kidney_has_no_gfr_or_split_even_if_accepted(tmp_path, dce, dce_result):
    series, label = dce.series.to_canonical(), dce.label.to_canonical()
    box = (slice(int(np.median(find_nonzero_indices(label.voxels == 2)[:, 0])), None), slice(None), slice(None))
    path = save_image(tmp_path / "series.nii.gz", series.crop(box))
    renalkit.measure_mask(path, label.crop(box), tmp_path / "out")
    record_decision(tmp_path / "out", "out", "accept")
    report = read_report(tmp_path / "out")
    right, left = report["right"], report["left"]
    assert (left["gfr_ml_min"], left["plasma_flow_ml_min"], report["total_gfr_ml_min"]) == (None, None, None)
    assert [kidney[name] for kidney in (right, left) for name in ("split_percent", "volume_split_percent")] == [
        None
    ] * 4
    assert "Cut off by the scan" in report["withheld"]["right.split_percent"]
    assert right["gfr_ml_min"] == pytest.approx(dce_result.findings.right.gfr_ml_min, rel=0.2)
    gfr_map, mask = (load_voxels(tmp_path / "out" / f"{name}.nii.gz") for name in ("gfr_map", "kidneys"))
    assert np.isnan(gfr_map[mask == 2]).all()
    assert np.isfinite(gfr_map[mask == 1]).all()


@pytest.mark.parametrize("is_padded", [False, True], ids=["cropped", "padded"])
def test_kidney_outside_scan_has_no_httkv_and_is_not_reported_absent(ct, is_padded):
    scan, label = ct.scan.to_canonical(), ct.label.to_canonical()
    start = find_bounding_box(label.voxels == 2, 3)[0].stop
    if is_padded:
        scan = scan.replace_voxels(np.where(np.arange(scan.grid.shape[0])[:, None, None] < start, -1024, scan.voxels))
    else:
        scan, label = (image.crop((slice(start, None), slice(None), slice(None))) for image in (scan, label))
    for result in (
        renalkit.segment(scan, **PATIENT),
        renalkit.measure_mask(scan, label.voxels * (label.voxels == 1), **PATIENT),
    ):
        messages = " ".join(flag.message for flag in result.findings.flag_details)
        assert result.findings.httkv_ml_m is None
        assert "does not cover the position of the left kidney" in messages
        assert "absent" not in messages


def test_solitary_kidney_gets_httkv_once_accepted(tmp_path, ct, files):
    report = renalkit.measure_mask(files["ct"], ct.label.voxels * (ct.label.voxels == 1), tmp_path, **PATIENT).findings
    assert (report.flags, report.httkv_ml_m) == (["one_kidney"], None)
    record_decision(tmp_path, tmp_path.name, "accept")
    assert read_report(tmp_path)["httkv_ml_m"] == pytest.approx(report.total_volume_ml / 1.8, abs=0.01)


def test_every_flag_invalidates_only_fields_of_report():
    from renalkit.qc.flags import FLAG_TYPES, Flag
    from renalkit.report.schema import Kidney

    kidney_paths = {f"{side}.{name}" for side in ("right", "left") for name in Kidney.model_fields}
    paths = {path for code in FLAG_TYPES for path in Flag(code, "").invalidated_paths}
    assert {"mayo_class", "left.gfr_ml_min"} <= paths <= kidney_paths | set(renalkit.Report.model_fields)
