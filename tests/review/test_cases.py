import base64
import shutil
import urllib.error
import urllib.request
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import renalkit
from renalkit import InputError
from renalkit.editing.rasterization import SliceAnnotation
from renalkit.imaging.geometry import Grid
from renalkit.imaging.io.nifti import write_nifti
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.report_builder import build_result
from renalkit.qc.flags import Flag
from renalkit.report.viewer_data import ViewerVolume
from renalkit.server.review.case_session import CaseSession
from renalkit.server.review.cohort_session import CohortSession
from renalkit.server.review.request_schema import Action, OutOfDateError
from tests.helpers import AFFINE, PATIENT, compute_dice, load_voxels, reorder_axes, save_image, select_right_kidney
from tests.support.browser import run_review_server, trace_contour_mm


def apply_action(session, action, path_mm=(), **action_fields):
    path_mm = np.reshape(path_mm, (-1, 3)).tolist()
    session.apply_action(
        Action(action=action, by="A", version=session.get_view(False)["version"], path_mm=path_mm, **action_fields)
    )


@pytest.fixture(scope="module")
def segmented_study(tmp_path_factory, ct):
    """Return a directory with a scan and its result, and a pristine copy of that directory."""
    directory = tmp_path_factory.mktemp("study")
    scan = save_image(directory / "scans" / "scan.nii.gz", reorder_axes(ct.scan, (2, 0, 1), (-1, 1, -1)))
    renalkit.segment(scan, directory / "out", also="seg.nrrd")
    return directory, shutil.copytree(directory, tmp_path_factory.mktemp("pristine") / "study")


@pytest.fixture
def result_directory(segmented_study):
    """Return the unedited result directory of a scan stored with permuted and flipped axes."""
    directory, pristine_directory = segmented_study
    shutil.rmtree(directory, ignore_errors=True)
    return shutil.copytree(pristine_directory, directory) / "out"


def read_stored_mask(directory):
    return renalkit.read_image(directory / "kidneys.nii.gz").to_canonical().voxels


@given(st.integers(0, 2), st.floats(0.1, 9), st.integers(0, 2**31))
def test_stroke_annotation_covers_pixels_within_radius(axis, radius_mm, seed):
    grid, rng = Grid((20, 17, 13), AFFINE), np.random.default_rng(seed)
    endpoint_indices = rng.uniform(0, 12, (2, 3))
    endpoint_indices[:, axis] = 5
    start_mm, end_mm = grid.to_world(endpoint_indices)
    annotation = SliceAnnotation.from_stroke(grid, axis, np.array([start_mm, end_mm]), radius_mm)
    pixels_mm = grid.to_world(np.insert(np.argwhere(np.ones_like(annotation.inside)), axis, 5, axis=1))
    line_mm = end_mm - start_mm
    segment_fraction = np.clip((pixels_mm - start_mm) @ line_mm / (line_mm @ line_mm), 0, 1)
    distance_mm = np.linalg.norm(pixels_mm - start_mm - segment_fraction[:, None] * line_mm, axis=1)
    assert annotation.index == 5
    assert annotation.inside.ravel()[distance_mm < radius_mm - 0.5].all()
    assert not annotation.inside.ravel()[distance_mm > max(radius_mm, 1.81)].any()


@given(st.integers(0, 2**31))
def test_polygon_annotation_is_invariant_to_rounding_error_of_affine(seed):
    grid, noisy_affine = Grid((20, 17, 13), AFFINE), AFFINE.copy()
    noisy_affine[:3, 3] += np.random.default_rng(seed).normal(0, 1e-6, 3)
    # Every edge passes through pixel centres.
    path_mm = grid.to_world([[2, 2, 5], [14, 2, 5], [14, 8, 5], [8, 14, 5], [2, 14, 5]])
    annotation = SliceAnnotation.from_polygon(Grid(grid.shape, noisy_affine), 2, path_mm)
    assert np.array_equal(annotation.inside, SliceAnnotation.from_polygon(grid, 2, path_mm).inside)


def test_outline_in_review_gives_same_kidney_as_segment(tmp_path, polycystic_mri):
    case, _ = polycystic_mri
    scan_path = save_image(tmp_path / "scan.nii.gz", case.scan)
    renalkit.segment(scan_path, tmp_path / "out")
    label, session = case.label.to_canonical(), CaseSession(tmp_path / "out")
    path_mm = trace_contour_mm(label, 2, 1)
    apply_action(session, "outline", path_mm, plane=1)
    session.write_result()
    outline = label.replace_voxels(np.zeros_like(label.voxels))
    outline.voxels[tuple(SliceAnnotation.from_polygon(label.grid, 1, path_mm).get_indices().T)] = 2
    expected = renalkit.segment(scan_path, outline=outline).mask.to_canonical()
    assert np.array_equal(read_stored_mask(tmp_path / "out") == 2, expected.voxels == 2)


def test_add_stroke_restores_only_missing_region(tmp_path, files, ct):
    label = ct.label.to_canonical()
    centre_mm = trace_contour_mm(label, 1, 2).mean(axis=0) + np.array([17, 0, 0])
    points_mm = np.stack(np.broadcast_arrays(*label.grid.get_coordinates_mm()), axis=-1)
    incomplete_label = label.replace_voxels(label.voxels * (np.linalg.norm(points_mm - centre_mm, axis=-1) > 14))
    renalkit.measure_mask(files["ct"], incomplete_label, tmp_path)
    apply_action(session := CaseSession(tmp_path), "add", centre_mm)
    session.write_result()
    added, missing = read_stored_mask(tmp_path) != incomplete_label.voxels, label.voxels != incomplete_label.voxels
    assert compute_dice(added, missing) > 0.8


def test_paint_across_both_kidneys_changes_only_selected_side(result_directory, ct):
    original_mask, session = read_stored_mask(result_directory), CaseSession(result_directory)
    right_mm, left_mm = (trace_contour_mm(ct.label, side, 2).mean(axis=0) for side in (1, 2))
    apply_action(session, "paint", [right_mm, [*left_mm[:2], right_mm[2]]], side=1)
    session.write_result()
    assert np.array_equal(read_stored_mask(result_directory) == 2, original_mask == 2)
    assert (read_stored_mask(result_directory) == 1).sum() > (original_mask == 1).sum() + 50
    assert (result_directory / "kidneys.seg.nrrd").is_file()
    assert np.array_equal(
        load_voxels(result_directory / "parts.nii.gz") > 0, load_voxels(result_directory / "kidneys.nii.gz") > 0
    )


def test_outline_rejects_side_that_contradicts_position(result_directory, ct):
    with pytest.raises(InputError, match="drawing is on the patient's left"):
        apply_action(CaseSession(result_directory), "outline", trace_contour_mm(ct.label, 2, 2), side=1)


def test_undo_restores_automatic_result_across_sessions(result_directory, ct):
    original_report = (result_directory / "report.json").read_text()
    for side in (1, 2):
        apply_action(CaseSession(result_directory), "clear", trace_contour_mm(ct.label, side, 2).mean(axis=0))
    for _ in range(2):
        apply_action(session := CaseSession(result_directory), "undo")
    session.write_result()
    assert (result_directory / "report.json").read_text() == original_report
    with pytest.raises(InputError, match="nothing to undo"):
        apply_action(session, "undo")


def test_acceptance_blocks_overwrite_and_resets_when_mask_changes(result_directory, ct):
    apply_action(session := CaseSession(result_directory), "accept")
    with pytest.raises(InputError, match="accepted"):
        renalkit.segment(result_directory.parent / "scans" / "scan.nii.gz", result_directory)
    mask = renalkit.read_image(result_directory / "kidneys.nii.gz")
    write_nifti(result_directory / "kidneys.nii.gz", select_right_kidney(mask).voxels, mask.affine)
    assert CaseDirectory(result_directory).review.state == session.get_view(False)["state"] == "to review"
    apply_action(session, "accept")
    session.write_result()
    assert (CaseDirectory(result_directory).report.left, CaseDirectory(result_directory).review.state) == (
        None,
        "accepted",
    )


def test_session_opens_relocated_study_and_reports_missing_scan(result_directory, tmp_path_factory):
    new_directory = tmp_path_factory.mktemp("elsewhere") / "all"
    shutil.move(result_directory.parent, new_directory)
    assert CohortSession(new_directory / "out").open_case("out").get_view(False)["state"] == "to review"
    (new_directory / "scans").rename(new_directory / "other")
    with pytest.raises(InputError, match="the scan is no longer there"):
        CaseSession(new_directory / "out").get_view(False)
    renalkit.measure_mask(
        new_directory / "other" / "scan.nii.gz", new_directory / "out" / "kidneys.nii.gz", new_directory / "out"
    )
    assert CaseSession(new_directory / "out").get_view(False)["can_undo"] is False


def test_review_server_rejects_foreign_origins_and_invalid_requests(result_directory):
    def get_status(path, data=None, **headers):
        try:
            return urllib.request.urlopen(urllib.request.Request(server.url + path, data, headers)).status
        except urllib.error.HTTPError as error:
            return error.code

    with run_review_server(result_directory) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert [get_status(path) for path in ("/", "/worklist", "/results/out/report.html")] == [200] * 3
        assert get_status("/worklist", Host="renalkit.example") == 403
        assert get_status("/export", b"{}", Origin="http://renalkit.example") == 403
        assert get_status("/results/out/kidneys.nii.gz") == 404
        assert get_status("/results/../report.html") == get_status("/cases/out/action", b"{}") == 400


def test_accept_reports_new_slice_gap_flag_first(result_directory, ct):
    session, centre_mm = CaseSession(result_directory), trace_contour_mm(ct.label, 1, 2).mean(axis=0)
    apply_action(session, "erase", centre_mm, radius_mm=50, side=1)
    with pytest.raises(OutOfDateError, match="new flag"):
        apply_action(session, "accept")
    assert "skips slices" in session.get_view(False)["numbers"]
    apply_action(session, "accept")


def test_editing_one_kidney_preserves_flag_of_other_kidney(tmp_path, files, ct):
    segmentation = renalkit.segment(files["ct"]).segmentation
    build_result(replace(segmentation, flags=(Flag("low_confidence", "Check the left.", 2),))).write(tmp_path)
    for side, expected_needs_review in ((1, True), (2, False)):
        apply_action(session := CaseSession(tmp_path), "paint", trace_contour_mm(ct.label, side, 2)[0])
        session.write_result()
        assert CaseDirectory(tmp_path).report.doubtful == expected_needs_review
        assert (
            renalkit.measure_mask(files["ct"], tmp_path / "kidneys.nii.gz").report["doubtful"] == expected_needs_review
        )


def test_newer_external_mask_overrides_unwritten_edit_until_undo(result_directory, ct):
    apply_action(CaseSession(result_directory), "clear", trace_contour_mm(ct.label, 1, 2).mean(axis=0))
    mask = renalkit.read_image(result_directory / "kidneys.nii.gz")
    write_nifti(result_directory / "kidneys.nii.gz", select_right_kidney(mask).voxels, mask.affine)
    CohortSession(result_directory).close()
    assert np.unique(read_stored_mask(result_directory)).tolist() == [0, 1]
    apply_action(session := CaseSession(result_directory), "undo")
    session.write_result()
    assert np.unique(read_stored_mask(result_directory)).tolist() == [0, 2]


def test_open_case_reloads_options_after_rerun(result_directory):
    cohort_session = CohortSession(result_directory)
    assert "Mayo imaging class</th>" not in cohort_session.open_case("out").get_view(False)["numbers"]
    renalkit.segment(result_directory.parent / "scans" / "scan.nii.gz", result_directory, **PATIENT)
    assert "Mayo imaging class</th>" in cohort_session.open_case("out").get_view(False)["numbers"]


@pytest.mark.parametrize("downsampling", [1, 2, 3, 4])
def test_annotation_appears_on_displayed_slice_of_downsampled_volume(ct, downsampling):
    scan = ct.scan.to_canonical()
    viewer_volume, mask = (
        ViewerVolume(scan, (slice(0, 41),) * 3, downsampling, [0]),
        scan.replace_voxels(np.zeros(scan.grid.shape, np.uint8)),
    )
    annotation = SliceAnnotation.from_stroke(scan.grid, 1, viewer_volume.grid.to_world([[4, 5, 6]]), 9)
    mask.voxels[tuple(annotation.get_indices().T)] = 1
    displayed_labels = np.frombuffer(
        zlib.decompress(base64.b64decode(viewer_volume.encode_labels(mask, None, None, None)["labels"])), np.uint8
    )
    assert displayed_labels.reshape(viewer_volume.grid.shape[::-1])[6, 5, 4] == 1
