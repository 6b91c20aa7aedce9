"""A series whose patient moves gives the function of the same series at rest, or none."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import renalkit
from renalkit.imaging.geometry import make_centred_affine, make_rotation_matrix
from renalkit.imaging.image import Image, PatientMotion
from renalkit.imaging.patient_motion import estimate_patient_motion
from renalkit.imaging.resample import sample_points
from renalkit.pipeline.case_derivation import LoadedScan
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.series_alignment import align_series
from renalkit.simulate.dce.patient_motion import move_patient
from tests.helpers import compute_dice, save_image

STEP_S = 75


def assert_same_function(report, expected):
    assert report["total_gfr_ml_min"] == pytest.approx(expected["total_gfr_ml_min"], rel=0.1)
    assert report["left"]["split_percent"] == pytest.approx(expected["left"]["split_percent"], abs=3)


@pytest.mark.parametrize("seed", range(4))
def test_estimate_recovers_random_step_and_drift(seed):
    random = np.random.default_rng(seed)
    texture = np.exp(8 * ndimage.gaussian_filter(random.normal(size=(48, 36, 40)), 1.5))
    series = Image(np.array([texture * gain for gain in np.linspace(1, 3, 12)]), np.diag([5.0, 5, 5, 1]))
    shift_mm, rotation_deg = random.uniform(-17, 17, 3), random.uniform(-3, 3, 3)
    fractions = np.arange(12) >= 6 if seed % 2 else np.maximum(np.linspace(-0.5, 1, 12), 0)
    transforms, is_registered = estimate_patient_motion(move_patient(series, shift_mm, rotation_deg, fractions))
    expected = make_centred_affine(series.grid.get_bounds_mm().mean(axis=0), make_rotation_matrix(rotation_deg))
    expected[:3, 3] += shift_mm
    points_mm = random.uniform(50, 130, (10, 3))
    actual_mm, expected_mm = PatientMotion(np.array([transforms[-1], expected]), is_registered).move_points(points_mm)
    assert is_registered.all() and abs(actual_mm - expected_mm).max() < 1


@pytest.mark.parametrize(("slice_count", "blank_count"), [(3, 0), (20, 5)])
def test_thin_slab_or_blank_baseline_is_registered(slice_count, blank_count):
    texture = np.exp(8 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(80, slice_count, 60)), 1.5))
    has_signal = np.arange(12) >= blank_count
    series = Image(np.multiply.outer(has_signal, texture), np.diag([6.0, 3, 6, 1]))
    assert np.array_equal(estimate_patient_motion(series)[1], has_signal)


def test_series_at_rest_is_not_resampled(dce, dce_result):
    assert align_series(dce.series).voxels is dce.series.voxels
    assert not any("moved" in note or "left out" in note for note in dce_result.findings.notes)


def test_step_changes_neither_function_nor_mask_and_result_reopens(dce, dce_result, tmp_path):
    moved = move_patient(dce.series, [15, 0, 12], [0, 3, 0], dce.series.frame_times_s > STEP_S)
    result = renalkit.segment_dce(save_image(tmp_path / "moved.nii.gz", moved), tmp_path / "out")
    assert_same_function(result.report, dce_result.report)
    assert compute_dice(result.mask.voxels > 0, dce_result.mask.voxels > 0) > 0.95
    assert "Movement of the patient" in (tmp_path / "out" / "report.html").read_text()
    reopened = LoadedScan.open(directory := CaseDirectory(tmp_path / "out")).derive_result(directory)
    assert reopened.findings.total_gfr_ml_min == result.findings.total_gfr_ml_min


def test_mask_that_was_drawn_after_step_gives_same_function(dce, dce_result, tmp_path):
    moved = move_patient(dce.series, [12, 0, 0], [0, 0, 0], dce.series.frame_times_s > STEP_S)
    x_mm, y_mm, z_mm = np.broadcast_arrays(*dce.label.grid.get_coordinates_mm())
    mask = sample_points(dce_result.mask, np.array([x_mm - 12, y_mm, z_mm]), 0).astype(np.uint8)
    result = renalkit.measure_mask(save_image(tmp_path / "moved.nii.gz", moved), mask, tmp_path / "out")
    assert_same_function(result.report, dce_result.report)
    reopened = LoadedScan.open(directory := CaseDirectory(tmp_path / "out")).derive_result(directory)
    assert reopened.findings.total_gfr_ml_min == result.findings.total_gfr_ml_min


def test_frames_without_whole_kidneys_are_flagged_and_function_is_withheld(dce):
    half_depth_mm = np.ptp(dce.series.grid.get_bounds_mm()[:, 1]) / 2
    moved = move_patient(dce.series, [0, 0.8 * half_depth_mm, 0], [0, 0, 0], dce.series.frame_times_s > STEP_S)
    report = renalkit.segment_dce(moved).report
    assert "patient_motion" in report["flags"] and report["total_volume_ml"]
    assert report["total_gfr_ml_min"] is report["left"]["split_percent"] is None


def test_one_corrupted_frame_is_left_out(dce, dce_result):
    voxels = dce.series.voxels.copy()
    voxels[20] = np.random.default_rng(0).permutation(voxels[20].ravel()).reshape(voxels[20].shape)
    result = renalkit.segment_dce(dce.series.replace_voxels(voxels))
    assert_same_function(result.report, dce_result.report)
    assert "Frames that are distorted or lack part of a kidney are left out: 21." in result.findings.notes


@pytest.mark.parametrize("fault", [None, "wall", "vein"])
def test_given_aortic_region_is_checked(dce, dce_result, fault, tmp_path):
    series, core = dce_result.segmentation.scan, np.zeros(dce.series.grid.shape, bool)
    core[tuple(np.rint(series.grid.to_index(dce_result.renogram.aorta_mm)).astype(int).T)] = True
    near, far = (ndimage.binary_dilation(core, iterations=count) for count in (2, 3))
    if fault == "vein":
        voxels = series.voxels.copy()
        voxels[3:, far] = series.voxels[:-3, far]
        series = replace(series, voxels=voxels)
    renogram = renalkit.measure_mask(
        series, dce.label, tmp_path, aorta=far & ~near if fault == "wall" else core
    ).renogram
    assert fault in renogram.function.reasons[1] if fault else renogram.function.total_ml_min
