import csv
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import renalkit
from renalkit.imaging.image import Acquisition
from renalkit.imaging.substructures import Part, fit_parts_to_mask
from renalkit.measure.gfr import estimate_gfr
from renalkit.measure.renogram import measure_function
from renalkit.measure.transit import find_urine_arrival_s
from renalkit.measure.urography import find_time_to_peak_s
from renalkit.options.groups import GfrParameters
from renalkit.simulate.dce.protocol import DceProtocol, KidneyPhysiology
from tests.helpers import compute_dice, load_voxels, simulate_model_curves
from tests.support.pseudo_volume import PYRAMIDS, build_pseudo_volume, score_middle_slice

TIMES_SINCE_BOLUS_S = np.concatenate([np.arange(-15, 100, 3.0), 100 + 10 * 1.2 ** np.arange(22)])


@pytest.fixture(scope="module")
def long_series():
    """Return a 900 s case with increasing frame intervals, one normal and one obstructed kidney, and its result."""
    kidneys = {"right": KidneyPhysiology(0.4), "left": KidneyPhysiology(0.2, rim_mm=8)}
    protocol = DceProtocol(**kidneys, pixel_mm=2.2, slice_mm=3.5, frame_step_s=4, duration_s=900, gap_growth=1.2)
    case = renalkit.simulate_dce(3, protocol)
    return case, renalkit.segment_dce(case.series)


@given(st.floats(60, 400), st.integers(0, 2**31))
def test_find_urine_arrival_is_within_one_frame_despite_partial_volume(true_arrival_s, seed):
    random, elapsed_s = np.random.default_rng(seed), np.maximum(TIMES_SINCE_BOLUS_S, 0)
    tissue_curves = np.column_stack(
        [300 * elapsed_s / 10 * np.exp(1 - elapsed_s / 10), 300 * (1 - np.exp(-elapsed_s / 50))]
    )
    mixed_curves = (
        100 + tissue_curves @ random.uniform(0, 0.6, (2, 60)) + random.normal(0, 5, (len(TIMES_SINCE_BOLUS_S), 60))
    )
    urine_curves = np.clip(TIMES_SINCE_BOLUS_S - true_arrival_s, 0, 4)[:, None] * random.uniform(60, 150, 60)
    assert find_urine_arrival_s(mixed_curves, tissue_curves, TIMES_SINCE_BOLUS_S, np.arange(4), 100) is None
    frame_interval_s = np.diff(TIMES_SINCE_BOLUS_S)[np.searchsorted(TIMES_SINCE_BOLUS_S, true_arrival_s + 1) - 1]
    assert find_urine_arrival_s(
        mixed_curves + urine_curves, tissue_curves, TIMES_SINCE_BOLUS_S, np.arange(4), 100
    ) == pytest.approx(true_arrival_s + 1, abs=frame_interval_s)


def test_find_time_to_peak_returns_reason_for_rising_curve():
    assert find_time_to_peak_s(np.exp(-(((TIMES_SINCE_BOLUS_S - 60) / 50) ** 2)), TIMES_SINCE_BOLUS_S) == 60
    assert "has not passed its peak" in find_time_to_peak_s(np.maximum(TIMES_SINCE_BOLUS_S, 0), TIMES_SINCE_BOLUS_S)


def test_plasma_flow_equals_plasma_volume_over_transit_time():
    (kidney,) = estimate_gfr(simulate_model_curves(50)).kidneys.values()
    assert kidney.fit.perfusion_per_s == pytest.approx(0.2 / 5, rel=0.12)


def test_segment_dce_reports_all_urography_measures_for_long_series(long_series, tmp_path):
    case, result = long_series
    result.write(tmp_path)
    parts, times_since_bolus_s = load_voxels(tmp_path / "parts.nii.gz"), case.series.frame_times_s - 18
    for part, min_dice in ((Part.CORTEX, 0.8), (Part.MEDULLA, 0.75), (Part.PELVIS, 0.88)):
        assert compute_dice(parts == part, case.parts.voxels == part) > min_dice
    assert np.array_equal(np.isin(parts, [Part.CORTEX, Part.MEDULLA]), result.mask.voxels > 0)
    right, left = result.findings.right, result.findings.left
    for side, kidney in ((1, right), (2, left)):
        assert kidney.unknown_because == {}
        assert kidney.cortex_volume_ml + kidney.medulla_volume_ml == pytest.approx(kidney.volume_ml, abs=0.01)
        for name in ("calyceal_transit_s", "renal_transit_s"):
            expected_s = getattr(case, name)[side]
            assert getattr(kidney, name) == pytest.approx(
                expected_s, abs=np.diff(times_since_bolus_s)[np.searchsorted(times_since_bolus_s, expected_s) - 1]
            )
    assert left.pelvis_volume_ml > 4 * right.pelvis_volume_ml
    assert right.volume_split_percent == pytest.approx(
        100 * right.volume_ml / result.findings.total_volume_ml, abs=0.01
    )
    assert right.patlak_split_percent == pytest.approx(100 * 0.4 / 0.6, abs=7)
    with (tmp_path / "curves.csv").open() as file:
        assert {"aorta", "left_kidney", "left_cortex", "left_medulla", "right_pelvis"} <= set(next(csv.reader(file)))


def test_measure_function_returns_reasons_for_short_undersampled_series(long_series):
    case, frames = long_series[0], slice(0, 22, 2)
    series = replace(case.series, voxels=case.series.voxels[frames], frame_times_s=case.series.frame_times_s[frames])
    urography = measure_function(series, case.label, GfrParameters(), parts=case.parts).urography[1]
    assert "8.0 s apart" in urography["plasma_flow_ml_min"]
    assert "No contrast is seen in the calyces" in urography["renal_transit_s"]
    assert "Too few frames" in urography["patlak_split_percent"]


def test_measure_mask_reports_split_and_transit_without_sequence_parameters(long_series):
    case, result = long_series
    kidney = renalkit.measure_mask(replace(case.series, acquisition=Acquisition()), case.label).findings.right
    assert (kidney.gfr_ml_min, kidney.plasma_flow_ml_min) == (None, None)
    assert "--tr-s" in kidney.unknown_because["plasma_flow_ml_min"]
    assert kidney.patlak_split_percent == pytest.approx(result.findings.right.patlak_split_percent, abs=4)
    assert kidney.renal_transit_s == pytest.approx(result.findings.right.renal_transit_s, abs=10)


def test_fit_parts_to_mask_preserves_pelvis_and_extends_nearest_part():
    parts = np.array([1, 0, 0, 2, 3, 3, 0, 0, 0, 0], np.uint8).reshape(-1, 1, 1)
    mask = renalkit.Image(np.array([0, 0, 1, 1, 1, 0, 0, 0, 0, 1], np.uint8).reshape(-1, 1, 1), np.diag([2, 1, 1, 1]))
    assert fit_parts_to_mask(parts, mask).voxels.ravel().tolist() == [0, 0, 2, 2, 2, 3, 0, 0, 0, 5]


def test_segment_dce_includes_medulla_on_real_low_dose_slice(real_data):
    dices, included_pyramid_count, medulla_count = score_middle_slice(
        renalkit.segment_dce(build_pseudo_volume(real_data))
    )
    print(f"Dice {np.round(dices, 3)}; {included_pyramid_count} pyramids are in the mask, {medulla_count} as medulla.")
    assert min(dices) > 0.9
    assert included_pyramid_count == len(PYRAMIDS)


@pytest.mark.parametrize("has_pelvis_mask", [True, False], ids=["pelvis found", "pelvis mostly missed"])
def test_contrast_only_in_last_frame_is_not_reported_absent(long_series, has_pelvis_mask):
    case, parts = long_series[0], long_series[0].parts.voxels.copy()
    times_s = case.series.frame_times_s
    frames = [*np.flatnonzero(times_s < 75), np.searchsorted(times_s, 18 + case.calyceal_transit_s[1] + 100)]
    voxels = case.series.voxels[frames]
    if not has_pelvis_mask:
        # Keep every 20th pelvis voxel, and reset those voxels to baseline intensity in the last frame.
        indices = np.argwhere(parts == Part.PELVIS)
        parts[tuple(indices.T)] = 0
        parts[tuple(indices[::20].T)] = Part.PELVIS
        voxels[-1][parts == Part.PELVIS] = voxels[1][parts == Part.PELVIS]
    series = replace(case.series, voxels=voxels, frame_times_s=times_s[frames])
    renogram = measure_function(
        series, case.label, GfrParameters(), parts=case.parts.replace_voxels(parts), correct_motion=False
    )
    assert renogram.urography[1]["calyceal_transit_s"].startswith("Not measurable")


def test_series_that_ends_in_first_minute_does_not_report_contrast_absent(long_series):
    case = long_series[0]
    series = replace(case.series, voxels=case.series.voxels[:14], frame_times_s=case.series.frame_times_s[:14])
    reason = measure_function(series, case.label, GfrParameters(), parts=case.parts).urography[1]["calyceal_transit_s"]
    assert reason.startswith("Not measurable: the series ends")
