"""Tests that user-created and user-modified files in an output directory are preserved."""

import json
import shutil

import pydicom
import pytest

import renalkit
from renalkit import InputError
from renalkit.imaging.io.nrrd_io import write_slicer_segmentation
from tests.helpers import list_backups, load_voxels, save_image, select_right_kidney, write_dicom

RESULT_FILES = ["kidneys.nii.gz", "kidneys.seg.nrrd", "parts.nii.gz", "report.json", "report.html", "overlay.png"]


@pytest.fixture(scope="module")
def result(ct):
    return renalkit.segment(ct.scan, also="seg.nrrd")


@pytest.mark.parametrize("file_name", RESULT_FILES)
def test_write_does_not_overwrite_user_file(tmp_path, result, file_name):
    (tmp_path / file_name).write_text("mine")
    with pytest.raises(InputError, match=f"{file_name} is not renalkit's"):
        result.write(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {file_name: "mine", ".lock": ""}


@pytest.mark.parametrize("file_name", ["kidneys.dcm", "kidneys.seg.nrrd", "gfr_map.nii.gz"])
def test_write_does_not_delete_user_file(tmp_path, ct_result, file_name):
    (tmp_path / file_name).write_text("mine")
    for _ in range(2):
        ct_result.write(tmp_path)
    assert (tmp_path / file_name).read_text() == "mine"


def test_write_backs_up_only_modified_report_page(tmp_path, result, ct_result):
    result.write(tmp_path)
    (tmp_path / "report.html").write_text("checked")
    ct_result.write(tmp_path)
    assert list_backups(tmp_path) == [("report.html", b"checked")]
    assert not (tmp_path / "kidneys.seg.nrrd").exists()
    (entry,) = json.loads((tmp_path / "renalkit_history.json").read_text())["kept"]
    assert entry["by"] and entry["saved"] <= entry["kept"]


def test_edited_segmentation_is_preserved_across_reruns_and_later_edits(tmp_path, result, ct):
    result.write(tmp_path)
    path = tmp_path / "kidneys.seg.nrrd"
    write_slicer_segmentation(path, select_right_kidney(ct.label))
    first_edit_bytes = path.read_bytes()
    for _ in ("before it is measured", "and after"):
        with pytest.raises(InputError, match=r"kidneys\.seg\.nrrd was edited"):
            result.write(tmp_path)
        assert renalkit.measure_mask(ct.scan, path, tmp_path, also="seg.nrrd").report["left"] is None
        assert path.read_bytes() == first_edit_bytes
    assert load_voxels(tmp_path / "kidneys.nii.gz").max() == 1
    write_slicer_segmentation(path, ct.label)
    renalkit.measure_mask(ct.scan, path, tmp_path)
    assert ("kidneys.seg.nrrd", first_edit_bytes) in list_backups(tmp_path)


def test_write_backs_up_supplied_mask_before_replacing_it(tmp_path, ct, ct_result):
    renalkit.measure_mask(ct.scan, select_right_kidney(ct.label), tmp_path)
    supplied_mask_bytes = (tmp_path / "kidneys.nii.gz").read_bytes()
    ct_result.write(tmp_path)
    assert list_backups(tmp_path) == [("kidneys.nii.gz", supplied_mask_bytes)]


def test_measure_mask_preserves_predicted_cysts_after_edit(tmp_path, polycystic_mri):
    case, result = polycystic_mri
    result.write(tmp_path)
    edited_path = save_image(tmp_path / "kidneys.nii.gz", select_right_kidney(result.mask))
    report = renalkit.measure_mask(case.scan, edited_path, tmp_path).report
    assert report["total_cyst_volume_ml"] == result.report["right"]["cyst_volume_ml"] > 0


@pytest.mark.parametrize("cause", ["StudyInstanceUID", "not DICOM"])
def test_seg_export_failure_does_not_block_other_outputs(tmp_path, files, ct, cause):
    for path in write_dicom(tmp_path / "dicom", ct.scan).values():
        del (dataset := pydicom.dcmread(path)).StudyInstanceUID
        dataset.save_as(path)
    scan = files["ct"] if cause == "not DICOM" else tmp_path / "dicom"
    renalkit.measure_mask(scan, ct.label.voxels, tmp_path / "out", also="dicom-seg,seg.nrrd")
    assert cause in json.loads((tmp_path / "out" / "report.json").read_text())["notes"][-1]
    assert {path.name for path in (tmp_path / "out").glob("kidneys.*")} == {"kidneys.nii.gz", "kidneys.seg.nrrd"}


def test_run_cohort_backs_up_modified_summary(tmp_path, files):
    (tmp_path / "list.csv").write_text(f"image\n{files['ct']}\n")
    (tmp_path / "summary.csv").write_text("mine")
    renalkit.run_cohort(tmp_path / "list.csv", tmp_path)
    renalkit.run_cohort(tmp_path / "list.csv", tmp_path)
    assert list_backups(tmp_path) == [("summary.csv", b"mine")]


class EditedStudy:
    """A cohort whose case P1 has an edited segmentation with the left kidney erased."""

    def __init__(self, directory, files, ct):
        self.directory, self.output_directory = directory, directory / "out"
        for directory_name in ("a", "b"):
            (directory / directory_name).mkdir()
        shutil.copy(files["ct"], directory / "a" / "scan.nii.gz")
        save_image(directory / "b" / "scan.nii.gz", ct.scan.replace_voxels(ct.scan.voxels + 1))
        self.run("P1,a/scan.nii.gz", also="seg.nrrd")
        write_slicer_segmentation(self.output_directory / "P1" / "kidneys.seg.nrrd", select_right_kidney(ct.label))
        self.edited_bytes = (self.output_directory / "P1" / "kidneys.seg.nrrd").read_bytes()

    def run(self, *lines, **options):
        """Run the cohort on CSV `lines`; return the summary rows and, per row, whether the left kidney is erased."""
        (self.directory / "list.csv").write_text("\n".join(["case,image", *lines]))
        rows = renalkit.run_cohort(self.directory / "list.csv", self.output_directory, **options)
        assert [row["error"] for row in rows] == [None] * len(lines)
        return rows, [row["left_volume_ml"] is None for row in rows]


@pytest.fixture
def study(tmp_path, files, ct):
    return EditedStudy(tmp_path, files, ct)


def test_run_cohort_measures_edit_once_and_preserves_it(study):
    assert study.run("P1,a/scan.nii.gz")[1] == [True]
    modified_time_ns = (study.output_directory / "P1" / "report.json").stat().st_mtime_ns
    assert study.run("P1,a/scan.nii.gz")[1] == [True]
    assert (study.output_directory / "P1" / "report.json").stat().st_mtime_ns == modified_time_ns
    assert (study.output_directory / "P1" / "kidneys.seg.nrrd").read_bytes() == study.edited_bytes


def test_run_cohort_matches_edit_to_scan_when_rows_are_added_or_renamed(study):
    rows, has_edit = study.run("P1,a/scan.nii.gz", "P1,b/scan.nii.gz")
    assert (has_edit, rows[0]["case"]) == ([True, False], "P1")
    rows, has_edit = study.run("P1,b/scan.nii.gz", "P1,a/scan.nii.gz")
    assert (has_edit, [row["subject"] for row in rows]) == ([False, True], ["P1", "P1"])
    rows, has_edit = study.run("P1,b/scan.nii.gz", "renamed,a/scan.nii.gz")
    assert (has_edit, len({row["folder"] for row in rows})) == ([False, True], 2)


def test_run_cohort_does_not_apply_edit_to_different_scan(study):
    assert study.run("P1,b/scan.nii.gz")[1] == [False]
    assert ("kidneys.seg.nrrd", study.edited_bytes) in list_backups(study.output_directory / "P1")
