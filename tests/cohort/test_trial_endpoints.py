"""The endpoints of a polycystic trial, through a cohort run and its review."""

import json
import shutil

import numpy as np
import pytest

import renalkit
from renalkit.imaging.substructures import Part
from renalkit.server.review.cohort_session import CohortSession
from renalkit.server.review.request_schema import Action
from renalkit.simulate.structural.follow_up import warp_to_follow_up
from tests.helpers import PATIENT, load_voxels, save_image
from tests.support.bundle_runner import read_csv_rows

COLUMNS = "case,subject,image,mask,date,arm,scanner"


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory, polycystic_mri):
    """A directory with three visits of one subject, and the true total growth in percent at each."""
    directory, (case, _) = tmp_path_factory.mktemp("trial"), polycystic_mri
    # The margin keeps the kidneys in view in a new pose.
    scan, label = (
        image.replace_voxels(np.pad(image.voxels, [(0, 0), (4, 4), (0, 0)], "reflect"))
        for image in (case.scan, case.label)
    )
    label.voxels[:, :4] = label.voxels[:, -4:] = 0
    visits = [(scan, label, 0)]
    visits += [warp_to_follow_up(scan, label, 5 * year, np.random.default_rng(year)) for year in (1, 2)]
    for year, (scan, label, _) in enumerate(visits):
        save_image(directory / f"{year}.nii", scan)
        save_image(directory / f"mask{year}.nii", label)
    rows = [f"V{year},P,{year}.nii,mask{year}.nii,{2020 + year}-01-01,drug,{year}" for year in (2, 0, 1)]
    (directory / "list.csv").write_text("\n".join([COLUMNS, *rows]))
    renalkit.run_cohort(directory / "list.csv", directory / "out")
    return directory, [percent for _, _, percent in visits]


@pytest.fixture
def study(tmp_path, finished_study):
    return shutil.copytree(finished_study[0], tmp_path / "study")


def read_report(study, name):
    return json.loads((study / "out" / name / "report.json").read_text())


def test_tables_and_every_report_have_registered_growth(finished_study):
    study, true_percent = finished_study
    (subject,), visits = (read_csv_rows(study / "out" / name) for name in ("subjects.csv", "visits.csv"))
    # Each pair of consecutive visits is one registration.
    registered_percent = [float(row["registered_change_percent"]) for row in visits]
    assert np.diff([0, *registered_percent]) == pytest.approx(np.diff([0, *true_percent]), abs=0.7)
    assert [row["disagrees"] for row in visits] == ["no"] * 3
    low, high = (float(subject[f"registered_growth_{end}_percent_per_year"]) for end in ("low", "high"))
    assert high - 2 < low < 100 * ((1 + true_percent[2] / 100) ** 0.5 - 1) < high
    assert (subject["arm"], "scanner" in subject) == ("drug", False)
    for name in ("V0", "V1", "V2"):
        rate = read_report(study, name)["growth"]["registered_percent_per_year"]
        assert rate == float(subject["registered_growth_percent_per_year"])
        assert "Where the kidneys grew" in (study / "out" / name / "report.html").read_text()
    index = (study / "out" / "index.html").read_text()
    assert index.index(">V0<") < index.index(">V1<") < index.index(">V2<")
    assert {row["status"] for row in read_csv_rows(study / "out" / "cyst_changes.csv")} == {"stable"}


def test_rerun_registers_and_rewrites_nothing(study, monkeypatch):
    renalkit.run_cohort(study / "list.csv", study / "out")
    history = (study / "out" / "V1" / "history.jsonl").read_text()
    monkeypatch.delattr("renalkit.pipeline.scan_comparison.register_kidney")
    renalkit.run_cohort(study / "list.csv", study / "out")
    assert (study / "out" / "V1" / "history.jsonl").read_text() == history


def test_visit_with_wrong_mask_is_flagged_until_it_is_rejected(study):
    label = renalkit.read_image(study / "mask1.nii")
    dilated = np.maximum.reduce([np.roll(label.voxels, shift, axis) for shift in (-1, 1) for axis in range(3)])
    save_image(study / "mask1.nii", label.replace_voxels(dilated))
    rows = renalkit.run_cohort(study / "list.csv", study / "out")
    assert {row["case"]: row["flags"] for row in rows} == {"V0": "", "V1": "growth_mismatch", "V2": ""}
    assert "what registration to the other visits gives" in (study / "out" / "V1" / "report.html").read_text()
    session = CohortSession(study / "out")
    for name, action in (("V0", "accept"), ("V1", "reject")):
        version = (case := session.open_case(name)).get_view(False, complete=True)["version"]
        case.apply_action(Action(action=action, by="Ann", version=version, reason="Too wide"))
    session.write_report("V0")
    report = read_report(study, "V0")
    session.close()
    assert [visit["date"] for visit in report["growth"]["visits"]] == ["2020-01-01", "2022-01-01"]
    assert (report["review"]["state"], report["review"]["changes"]) == ("accepted", [])
    assert read_report(study, "V1")["flags"] == []


def test_failed_registration_leaves_subtracted_rate_and_tables(study, monkeypatch):
    shutil.rmtree(study / "out" / "V1" / "comparisons")
    monkeypatch.setattr("renalkit.pipeline.scan_comparison.register_kidney", lambda *_: 1 / 0)
    renalkit.run_cohort(study / "list.csv", study / "out")
    (subject,) = read_csv_rows(study / "out" / "subjects.csv")
    assert subject["growth_percent_per_year"] and not subject["registered_growth_percent_per_year"]
    assert "registration failed" in subject["no_registered_growth_because"]


def test_contrast_of_report_without_signature_is_computed_from_its_scan(study):
    report = read_report(study, "V0")
    report["scan"]["contrast_signature"] = None
    (study / "out" / "V0" / "report.json").write_text(json.dumps(report))
    scan = renalkit.read_image(study / "1.nii")
    inverted = scan.replace_voxels(scan.voxels.max() - scan.voxels)
    result = renalkit.measure_mask(inverted, study / "mask1.nii", date="2021-01-01", earlier=study / "out" / "V0")
    assert "same sequence" in result.findings.growth.no_registered_growth_because


def test_earlier_option_gives_cohort_change(finished_study):
    study, _ = finished_study
    options = {"date": "2021-01-01", "earlier": study / "out" / "V0"}
    growth = renalkit.measure_mask(study / "1.nii", study / "mask1.nii", **options).findings.growth
    expected = read_report(study, "V1")["growth"]["visits"][1]["registered_change_percent"]
    assert growth.visits[1].registered_change_percent == pytest.approx(expected, abs=0.01)


def test_supplied_mask_gets_cyst_files_that_agree_with_report(finished_study, polycystic_mri):
    directory, report = finished_study[0] / "out" / "V0", read_report(finished_study[0], "V0")
    rows, labels = read_csv_rows(directory / "cysts.csv"), load_voxels(directory / "cysts.nii.gz")
    assert np.array_equal(labels > 0, load_voxels(directory / "parts.nii.gz") == Part.CYST)
    assert [int(row["cyst"]) for row in rows] == np.unique(labels)[1:].tolist()
    assert report["total_cyst_volume_ml"] == pytest.approx(sum(float(row["volume_ml"]) for row in rows), abs=0.1)
    assert report["total_cyst_volume_ml"] == pytest.approx(polycystic_mri[1].findings.total_cyst_volume_ml, rel=0.1)
    assert report["total_cyst_count"] == sum(float(row["volume_ml"]) >= np.pi / 6 for row in rows)


def test_data_list_named_visits_is_not_replaced(study):
    (study / "visits.csv").write_text(text := "\n".join((study / "list.csv").read_text().splitlines()[:2]))
    renalkit.run_cohort(study / "visits.csv", study)
    assert (study / "visits.csv").read_text() == text


@pytest.mark.parametrize(("typical", "expected_class"), [(" 2a", "2A"), ("2B", "2B"), ("no", None)])
def test_atypical_class_is_recorded(ct, tmp_path, typical, expected_class):
    report = renalkit.measure_mask(ct.scan, ct.label, tmp_path, **PATIENT | {"typical": typical}).findings
    assert (report.mayo_class, report.mayo_growth_percent_per_year) == (expected_class, None)
    assert ("Atypical disease, as a reader" in (tmp_path / "report.html").read_text()) == bool(expected_class)


def test_real_mask_without_exophytic_cysts_keeps_its_class(real_data):
    paths = [real_data / "adpkd_t2" / f"adpkd006_{name}.nii.gz" for name in ("image", "label", "exophytic")]
    patient = {"age_years": 40, "height_m": 1.75, "typical": True}
    report = renalkit.segment(paths[0], **patient).findings
    assert (report.mayo_class, report.mayo_class_without_exophytic) == ("1E", "1C")
    mask = load_voxels(paths[1]) * (load_voxels(paths[2]) == 0)
    report = renalkit.measure_mask(paths[0], mask, **patient).findings
    assert (report.flags, report.mayo_class) == ([], "1C")
    shifted_mask = np.roll(mask, 15, np.argmax(abs(renalkit.read_image(paths[0]).affine[2, :3])))
    assert "off_kidney" in renalkit.measure_mask(paths[0], shifted_mask).findings.flags
