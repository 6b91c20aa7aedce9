from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import renalkit
from renalkit import InputError
from renalkit.imaging.image import Acquisition
from renalkit.simulate.dce.protocol import DceProtocol, KidneyPhysiology
from tests.helpers import compute_dice, compute_side_dices, reorder_axes

COARSE_PROTOCOL_OPTIONS = {"pixel_mm": 2.0, "duration_s": 150}


def test_segment_dce_reports_masks_and_gfr(dce, dce_result):
    report = dce_result.report
    assert min(compute_side_dices(dce_result.mask.voxels, dce.label.voxels)) > 0.88
    assert [report[side]["gfr_ml_min"] for side in ("right", "left")] == pytest.approx(
        list(dce.gfr_ml_min.values()), rel=0.25
    )
    assert report["right"]["split_percent"] + report["left"]["split_percent"] == pytest.approx(100)
    assert (report["volume_of"], report["total_gfr_ml_min_1_73m2"], report["flags"]) == ("parenchyma", None, [])
    assert "not been validated on patients" in report["model"]["notice"]


def test_segment_dce_excludes_pelvis_from_mask(dce, dce_result):
    parenchyma = dce.label.voxels == 2
    pelvis = ndimage.binary_erosion(ndimage.binary_closing(parenchyma, iterations=8) & ~parenchyma)
    assert (dce_result.mask.voxels[pelvis] > 0).mean() < 0.05


def test_segment_dce_is_invariant_to_orientation_and_intensity_scale(dce, dce_result):
    order_and_flips = ((1, 2, 0), (-1, 1, -1))
    result = renalkit.segment_dce(
        reorder_axes(dce.series.replace_voxels(dce.series.voxels * np.float32(1e-4)), *order_and_flips)
    )
    assert min(compute_side_dices(result.mask.voxels, reorder_axes(dce_result.mask, *order_and_flips).voxels)) > 0.995
    assert result.report["total_gfr_ml_min"] == pytest.approx(dce_result.report["total_gfr_ml_min"], rel=0.01)


def test_segment_dce_detects_only_solitary_kidney_in_infant():
    case = renalkit.simulate_dce(
        44, DceProtocol(right=None, left=KidneyPhysiology(), size=0.45, pixel_mm=1.3, slice_mm=2.5, duration_s=150)
    )
    result = renalkit.segment_dce(case.series)
    assert result.report["right"] is None
    assert compute_dice(result.mask.voxels == 2, case.label.voxels == 2) > 0.88


@pytest.mark.parametrize("seed", [45, 48, 51])
def test_segment_dce_returns_no_kidneys_without_contrast(seed):
    report = renalkit.segment_dce(
        renalkit.simulate_dce(seed, DceProtocol(dose=0, **COARSE_PROTOCOL_OPTIONS)).series
    ).report
    assert (report["right"], report["left"], report["total_volume_ml"], report["total_gfr_ml_min"]) == (None,) * 4


def test_segment_dce_returns_empty_mask_for_noise(dce):
    noise = np.random.default_rng(0).integers(0, 300, dce.series.voxels.shape, np.int16)
    assert not renalkit.segment_dce(dce.series.replace_voxels(noise)).mask.voxels.any()


def test_measure_mask_reports_volumes_and_reason_without_sequence_parameters(dce):
    series = replace(dce.series, acquisition=Acquisition())
    report = renalkit.measure_mask(series, dce.label).report
    assert report["right"]["gfr_ml_min"] is None
    assert report["right"]["volume_ml"] > 50
    assert "--tr-s" in report["flag_details"][0]["message"]
    complete_report = renalkit.measure_mask(
        series, dce.label, tr_s=0.0036, flip_deg=15, field_t=3, height_m=1.6, weight_kg=90
    ).report
    assert complete_report["total_gfr_ml_min_1_73m2"] == pytest.approx(
        complete_report["total_gfr_ml_min"] * 1.73 / 2, abs=0.01
    )


def test_measure_mask_uses_supplied_aorta_mask(dce):
    report = renalkit.measure_mask(dce.series, dce.label, aorta=dce.label.voxels == 1).report
    assert (report["assumptions"]["aorta"], report["total_gfr_ml_min"]) == ("given", None)


def test_segment_dce_rejects_missing_frame_times_and_3d_scan(dce, ct):
    with pytest.raises(InputError, match="--frame-times"):
        renalkit.segment_dce(replace(dce.series, frame_times_s=None))
    with pytest.raises(InputError, match="`renalkit segment`"):
        renalkit.segment_dce(ct.scan)
