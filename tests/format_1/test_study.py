"""A study that release 0.1.0 wrote, opened by today's code."""

import json
import shutil
from pathlib import Path

import pytest

import renalkit
from renalkit.imaging.io.nrrd_io import write_slicer_segmentation
from renalkit.server.review.cohort_session import CohortSession
from tests.helpers import list_backups, save_image, select_right_kidney
from tests.support.analytic_phantom import make_ct_voxels, save_voxels


@pytest.fixture
def study(tmp_path):
    save_voxels(tmp_path / "P1.nii", make_ct_voxels())
    (tmp_path / "list.csv").write_text("case,image,date\nP1,P1.nii,2024-01-01\n")
    output_directory = shutil.copytree(Path(__file__).parent / "out", tmp_path / "out")
    for name in ("index.html", "P1/report.html", "P1/overlay.png"):
        (output_directory / name).write_text("A placeholder for a file that is too large to commit.")
    assert json.loads((output_directory / "P1" / "report.json").read_text())["version"] == "0.1.0"
    return tmp_path


def run_study(study):
    (row,) = renalkit.run_cohort(study / "list.csv", study / "out", "ct")
    assert row["status"] == "ok"
    return row


def test_rerun_replaces_unedited_result_and_backs_up_unknown_files(study):
    segmentation = (study / "out" / "P1" / "kidneys.seg.nrrd").read_bytes()
    assert run_study(study)["confidence"] is not None
    assert ("kidneys.seg.nrrd", segmentation) in list_backups(study / "out" / "P1")


@pytest.mark.parametrize("name", ["kidneys.nii.gz", "kidneys.seg.nrrd"])
def test_rerun_measures_edited_mask(study, name):
    path = study / "out" / "P1" / name
    edited = select_right_kidney(renalkit.read_image(path.with_name("kidneys.nii.gz")))
    (write_slicer_segmentation if name.endswith(".nrrd") else save_image)(path, edited)
    content = path.read_bytes()
    for _ in range(2):
        assert run_study(study)["left_volume_ml"] is None
    assert path.read_bytes() == content


def test_report_is_valid_prior_visit(study):
    directory = study / "out" / "P1"
    report = renalkit.measure_mask(
        study / "P1.nii", directory / "kidneys.nii.gz", earlier=directory, date="2025-01-01"
    ).report
    assert report["growth"]["percent_per_year"] == pytest.approx(0, abs=0.01)


def test_rerun_does_not_assign_edit_to_other_scan_on_same_grid(study):
    path, scan = study / "out" / "P1" / "kidneys.nii.gz", renalkit.read_image(study / "P1.nii")
    save_image(path, select_right_kidney(renalkit.read_image(path)))
    save_image(study / "other.nii.gz", scan.replace_voxels(scan.voxels + 3))
    (study / "list.csv").write_text("case,image\nQ9,other.nii.gz\n")
    row = run_study(study)
    assert (row["folder"], row["left_volume_ml"] is None) == ("Q9", False)


def test_review_lists_cohort_and_opens_case_after_rerun(study):
    reviewed = CohortSession(study / "out")
    assert [(row["case"], row["state"]) for row in reviewed.get_worklist()] == [("P1", "to review")]
    with pytest.raises(renalkit.InputError, match="Run `renalkit cohort`"):
        reviewed.open_case("P1").get_view(False)
    run_study(study)
    assert reviewed.open_case("P1").get_view(False)["state"] == "to review"
