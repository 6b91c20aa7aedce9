from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import renalkit
from renalkit.cascade.predict import CascadePredictor, KidneyPrediction
from renalkit.imaging.geometry import Grid, find_bounding_box
from renalkit.imaging.resample import resample
from renalkit.imaging.substructures import Part
from renalkit.measure.mayo import classify_mayo
from renalkit.simulate.structural.acquisition import AcquisitionProtocol
from renalkit.transforms.base import LazyPreprocessedImage
from renalkit.transforms.input_channels import MRI, SCANNED
from tests.helpers import (
    compute_dice,
    compute_side_dices,
    load_voxels,
    make_noise_image,
    reorder_axes,
)


def test_segment_reports_kidneys_cysts_and_mayo_class_for_polycystic_mri(tmp_path, polycystic_mri):
    case, result = polycystic_mri
    assert min(compute_side_dices(result.mask.voxels, case.label.voxels)) > 0.93
    assert result.report["total_cyst_volume_ml"] == pytest.approx(sum(case.cyst_ml.values()), rel=0.1)
    true_ml = np.count_nonzero(case.label.voxels) * case.label.grid.voxel_volume_ml
    assert (result.report["flags"], result.report["mayo_class"]) == ([], classify_mayo(true_ml / 1.8, 40))
    result.write(tmp_path)
    parts = load_voxels(tmp_path / "parts.nii.gz")
    assert np.array_equal(parts > 0, result.mask.voxels > 0)
    assert compute_dice(parts == 4, case.parts.voxels == 4) > 0.8


@pytest.fixture(scope="module")
def round_spleen(polycystic_mri):
    """Return the mask of a 270 mL sphere that touches the left kidney's upper pole."""
    label, radius_mm = polycystic_mri[0].label, 40
    kidney_mm = label.grid.to_world(np.argwhere(label.voxels == 2))
    centre_mm = kidney_mm[kidney_mm[:, 2].argmax()] + [-0.5 * radius_mm, 0, 0.7 * radius_mm]
    squared_mm2 = sum(
        (axis_mm - mm) ** 2 for axis_mm, mm in zip(label.grid.get_coordinates_mm(), centre_mm, strict=True)
    )
    return label.replace_voxels((squared_mm2 < radius_mm**2) & (label.voxels == 0))


@pytest.mark.xfail(
    reason="the shipped model misclassifies this spleen as a large cyst", raises=AssertionError, strict=True
)
def test_segment_excludes_round_bright_spleen_from_polycystic_kidney(polycystic_mri, round_spleen):
    case, _ = polycystic_mri
    cyst_signal = np.median(case.scan.voxels[case.parts.voxels == Part.CYST])
    signal = np.random.default_rng(0).normal(0.8 * cyst_signal, 0.04 * cyst_signal, case.scan.grid.shape)
    scan = case.scan.replace_voxels(np.where(round_spleen.voxels, signal, case.scan.voxels))
    assert min(compute_side_dices(renalkit.segment(scan).mask.voxels, case.label.voxels)) > 0.93


def test_segment_flags_spleen_false_positive(monkeypatch, polycystic_mri, round_spleen):
    segment_kidney, spleen = CascadePredictor.segment, round_spleen.to_canonical()

    def segment_with_false_positive(predictor, side, *arguments):
        """Return the segmenter's prediction, with the spleen labelled as a cyst of the left kidney."""
        kidney = segment_kidney(predictor, side, *arguments)
        posteriors = {
            part: resample(kidney.extent.replace_voxels(posterior), spleen.grid, outside=0)
            for part, posterior in kidney.posteriors.items()
        }
        for part, posterior in posteriors.items():
            posterior[spleen.voxels & (side == 2)] = part == Part.CYST
        extent = spleen.replace_voxels(sum(posteriors.values()))
        return KidneyPrediction(extent, posteriors, np.ones(spleen.grid.shape, bool))

    monkeypatch.setattr(CascadePredictor, "segment", segment_with_false_positive)
    result = renalkit.segment(polycystic_mri[0].scan)
    assert (result.mask.voxels[round_spleen.voxels] == 2).all()
    assert [flag["side"] for flag in result.report["flag_details"] if flag["code"] == "low_confidence"] == ["left"]


def test_segment_returns_only_outlined_kidney_on_mri(polycystic_mri):
    case, _ = polycystic_mri
    mask = renalkit.segment(case.scan, outline=case.outline.voxels * (case.outline.voxels == 2)).mask.voxels
    assert compute_dice(mask > 0, case.label.voxels == 2) > 0.93


@pytest.mark.parametrize(
    ("order", "flips", "intensity_scale"), [((2, 0, 1), (-1, 1, -1), 1e-4), ((1, 0, 2), (1, -1, 1), 3e4)]
)
def test_segment_is_invariant_to_axis_order_and_intensity_scale(polycystic_mri, order, flips, intensity_scale):
    case, result = polycystic_mri
    mask = renalkit.segment(
        reorder_axes(case.scan.replace_voxels(case.scan.voxels * intensity_scale), order, flips)
    ).mask
    assert min(compute_side_dices(mask.voxels, reorder_axes(result.mask, order, flips).voxels)) > 0.999


@pytest.mark.parametrize("contrast", ["t1", "ct"])
def test_segment_has_no_false_positive_for_absent_kidney(contrast):
    case = renalkit.simulate_abdomen(
        46, contrast, conditions=("absent", "healthy"), protocol=AcquisitionProtocol(2, 1.6, 4, 4, 0.5)
    )
    result = renalkit.segment(case.scan)
    assert (result.report["right"], "one_kidney" in result.report["flags"]) == (None, True)
    assert compute_dice(result.mask.voxels == 2, case.label.voxels == 2) > 0.88


@given(st.floats(0, 12), st.floats(0.01, 1e6))
def test_prepare_network_input_marks_field_of_view_and_normalises_mri(shift_mm, intensity_scale):
    scan = make_noise_image(shape=(16, 14, 12))
    grid = Grid.from_box(scan.grid.get_bounds_mm().mean(axis=0) + shift_mm, (30, 30, 30), (20, 20, 20))
    stage = renalkit.open_model("abdomen").recipe.segmenter
    channels = stage.prepare_network_input(
        LazyPreprocessedImage(stage.before, scan.replace_voxels(scan.voxels * intensity_scale)), grid
    )["image"].voxels
    indices = scan.grid.to_index(grid.to_world(np.argwhere(np.ones(grid.shape))))
    depth_voxels = np.minimum(indices + 0.5, np.array(scan.grid.shape) - 0.5 - indices).min(axis=1)
    is_off_boundary = np.abs(depth_voxels) > 0.01
    assert np.array_equal(channels[SCANNED].ravel()[is_off_boundary], depth_voxels[is_off_boundary] > 0)
    assert np.mean(channels[MRI][channels[SCANNED] > 0] ** 2) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "min_dice"),
    [
        ("adpkd_t2/adpkd002", 0.95),
        ("mr_t2/chaos01", 0.92),
        ("mr_coronal/S05V01_t2", 0.92),
        ("mr_coronal/S05V01_t1", 0.86),
    ],
)
def test_segment_exceeds_min_dice_on_held_out_real_mri(real_data, name, min_dice):
    result = renalkit.segment(real_data / f"{name}_image.nii.gz")
    assert min(compute_side_dices(result.mask.voxels, load_voxels(real_data / f"{name}_label.nii.gz"))) > min_dice
    assert result.report["flags"] == []


def test_segment_flags_and_measures_real_truncated_kidney(real_data):
    box = (slice(None), slice(None), slice(41))
    scan, label = (
        renalkit.read_image(real_data / "ct" / f"btcv0026_{suffix}.nii.gz").crop(box) for suffix in ("image", "label")
    )
    left = renalkit.segment(scan).report["left"]
    assert left["truncated"]
    assert left["volume_ml"] == pytest.approx((label.voxels == 2).sum() * label.grid.voxel_volume_ml, rel=0.1)


def test_segment_detects_real_atrophic_kidneys_with_and_without_outline(real_data):
    scan, label = (
        renalkit.read_image(real_data / "ct_more" / f"btcv0008_{suffix}.nii.gz") for suffix in ("image", "label")
    )
    kidney_slices = find_bounding_box(label.voxels)[2]
    outline = replace(
        label, voxels=label.voxels * (np.arange(label.grid.shape[2]) == (kidney_slices.start + kidney_slices.stop) // 2)
    )
    for input_outline in (None, outline):
        assert min(compute_side_dices(renalkit.segment(scan, outline=input_outline).mask.voxels, label.voxels)) > 0.7


def test_segment_runs_one_pass_per_normal_kidney_and_at_least_two_per_polycystic(ct, polycystic_mri):
    model, pass_counts = renalkit.open_model("abdomen"), []
    for scan in (ct.scan, polycystic_mri[0].scan):
        segmenter = mock.Mock(side_effect=model.networks["segmenter"])
        replace(model, runners={"segmenter": segmenter}).segment(scan)
        pass_counts.append(segmenter.call_count)
    assert pass_counts[0] == 2
    assert pass_counts[1] >= 4
