import csv
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import renalkit
from renalkit.imaging.geometry import find_bounding_box, find_nonzero_indices
from renalkit.imaging.image import Acquisition, Image
from renalkit.imaging.resample import resample
from renalkit.measure.aorta import find_aorta
from renalkit.measure.gfr import estimate_gfr
from renalkit.measure.kinetics import fit_patlak
from renalkit.measure.motion import estimate_kidney_motion
from renalkit.measure.renogram import measure_function
from renalkit.measure.signal_extraction import MARGIN_MM
from renalkit.measure.spgr import SpgrSequence
from renalkit.options.groups import GfrParameters
from renalkit.simulate.dce.tracer import compute_parker_blood_mm
from tests.helpers import simulate_model_curves


def read_osipi_rows(real_data, file_name):
    return list(csv.DictReader((real_data / "osipi" / file_name).read_text("utf-8-sig").splitlines()))


@given(st.floats(0, 40), st.floats(0.3, 3), st.floats(5, 40))
def test_compute_rate_change_inverts_signal_equation(rate_change_per_s, t1_s, flip_deg):
    sequence = SpgrSequence(0.004, flip_deg)
    ratio = sequence.compute_signal(1 / t1_s + rate_change_per_s) / sequence.compute_signal(1 / t1_s)
    assert sequence.compute_rate_change_per_s(ratio, t1_s) == pytest.approx(rate_change_per_s, abs=1e-6)


@pytest.mark.parametrize("dose", [0.25, 1])
@pytest.mark.parametrize("gfr_ml_min", [8, 30, 70])
def test_estimate_gfr_recovers_known_gfr_at_fixed_volume(gfr_ml_min, dose):
    assert estimate_gfr(simulate_model_curves(gfr_ml_min, dose)).kidneys[1].gfr_ml_min == pytest.approx(
        gfr_ml_min, rel=0.06
    )


def test_estimate_gfr_scales_with_plasma_fraction():
    adult_gfr_ml_min, child_gfr_ml_min = (
        estimate_gfr(simulate_model_curves(40), GfrParameters(haematocrit, blood_t1_s=1.63)).total_ml_min
        for haematocrit in (0.45, 0.35)
    )
    assert adult_gfr_ml_min / child_gfr_ml_min == pytest.approx(0.55 / 0.65, rel=0.01)


@pytest.mark.parametrize(
    ("corrupt", "expected_reason"),
    [
        (lambda curves: replace(curves, acquisition=Acquisition("MR", None, 17, 3)), "TR or the flip angle"),
        (lambda curves: replace(curves, acquisition=Acquisition("MR", 0.004, 17, 7)), "tabulated"),
        (lambda curves: replace(curves, aorta=np.ones_like(curves.aorta)), "no bolus"),
        (lambda curves: replace(curves, aorta=curves.aorta + 6 * curves.aorta[0]), "too low"),
        (
            lambda curves: replace(curves, aorta=curves.aorta - 0.9 * curves.aorta[0]),
            "further than this sequence allows",
        ),
        (lambda curves: replace(curves, times_s=curves.times_s / 5), "GFR needs 60 s"),
    ],
)
def test_estimate_gfr_returns_reason_instead_of_value_for_invalid_input(corrupt, expected_reason):
    estimate = estimate_gfr(corrupt(simulate_model_curves(40)))
    assert estimate.total_ml_min is None
    assert expected_reason in estimate.reasons[1]


@pytest.mark.parametrize(
    ("noise_fraction", "volume_ml", "expected_pattern"),
    [
        (0.9, 150, r"Fit rejected: relative residual 0\.[5-9]\d exceeds 0\.5\."),
        (0.3, 1500, r"Fit rejected: GFR standard deviation \d+\.\d mL/min exceeds \d+\.\d mL/min\."),
    ],
)
def test_fit_rejection_names_value_and_limit(noise_fraction, volume_ml, expected_pattern):
    curves = simulate_model_curves(0)
    baseline, enhancement = curves.kidneys[1][0], curves.kidneys[1] - curves.kidneys[1][0]
    signal = baseline + enhancement * (1 + noise_fraction * np.resize([1, 1, -1, -1], len(enhancement)))
    reason = estimate_gfr(replace(curves, kidneys={1: signal}, volumes_ml={1: volume_ml})).reasons[1]
    assert re.fullmatch(expected_pattern, reason)


@pytest.mark.parametrize("gain", [0.5, 2])
def test_estimate_gfr_is_robust_to_aortic_gain_on_real_curves(real_renograms, gain):
    relative_changes = []
    for curves, estimate in real_renograms:
        baseline = curves.aorta[1:4].mean()
        scaled_curves = replace(curves, aorta=baseline + gain * (curves.aorta - baseline))
        original_gfr, scaled_gfr = estimate.total_ml_min, estimate_gfr(scaled_curves).total_ml_min
        relative_changes += [abs(scaled_gfr / original_gfr - 1)] if original_gfr and scaled_gfr else []
    assert len(relative_changes) > 39
    assert np.median(relative_changes) <= 0.25


def test_estimate_gfr_corrects_out_of_range_aorta_unless_trust_aorta_is_set():
    curves = simulate_model_curves(40, dose=1)
    amplified_curves = replace(curves, aorta=curves.aorta[0] + 2.2 * (curves.aorta - curves.aorta[0]))
    estimate = estimate_gfr(amplified_curves)
    assert abs(estimate.total_ml_min - 40) < 2 * estimate.total_sd_ml_min < 40
    assert (
        "further than this sequence allows"
        in estimate_gfr(amplified_curves, GfrParameters(trust_aorta="yes")).reasons[1]
    )


def test_estimate_gfr_returns_split_function_without_tr():
    curves = replace(
        simulate_model_curves(45),
        kidneys={1: simulate_model_curves(45).kidneys[1], 2: simulate_model_curves(15).kidneys[1]},
        volumes_ml={1: 150, 2: 150},
    )
    estimate = estimate_gfr(replace(curves, acquisition=Acquisition("MR")))
    assert (estimate.total_ml_min, estimate.splits_percent) == (None, pytest.approx({1: 75, 2: 25}, abs=2))


def test_exported_curves_reproduce_gfr(tmp_path, dce_result):
    dce_result.write(tmp_path)
    findings, assumptions = dce_result.findings, dce_result.report["assumptions"]
    (tmp_path / "cases.csv").write_text(
        "case,curves,tr_s,flip_deg,field_t,right_volume_ml,left_volume_ml\n"
        f"A,curves.csv,{assumptions['tr_s']},{assumptions['flip_deg']},{assumptions['field_t']},{findings.right.volume_ml},{findings.left.volume_ml}"
    )
    (row,) = renalkit.gfr(tmp_path / "cases.csv")
    assert (row["total_gfr_ml_min"], row["total_gfr_sd_ml_min"]) == pytest.approx(
        (findings.total_gfr_ml_min, findings.total_gfr_sd_ml_min), rel=1e-3
    )


def test_kidney_without_gfr_is_nan_in_map_and_keeps_curve(tmp_path, dce):
    voxels, left_mask = dce.series.voxels.astype(np.float32), dce.label.voxels == 2
    voxels[12::2, left_mask] *= 0.4
    voxels[13::2, left_mask] *= 1.9
    result = renalkit.measure_mask(dce.series.replace_voxels(voxels), dce.label, tmp_path)
    assert (result.findings.left.gfr_ml_min, result.findings.right.gfr_ml_min > 0) == (None, True)
    assert np.isnan(result.renogram.gfr_map.voxels[left_mask]).all()
    assert ">left<" in (tmp_path / "report.html").read_text()


def test_estimate_kidney_motion_recovers_translation_and_tilt(dce):
    box = find_bounding_box(dce.label.voxels == 1, np.ceil(MARGIN_MM / dce.label.grid.spacing_mm))
    kidney_mask, series = dce.label.voxels[box] == 1, dce.series.crop(box)
    points_mm = series.grid.to_world(np.argwhere(kidney_mask))
    # The superior displacement is larger at the upper pole, and the anterior displacement at the lower pole.
    motion_per_mm = np.zeros((4, 4))
    motion_per_mm[1:3, 2], motion_per_mm[1:3, 3] = (
        (-0.004, 0.004),
        np.array([0.2, 1]) - points_mm[:, 2].mean() * np.array([-0.004, 0.004]),
    )
    true_transforms = np.eye(4) + np.resize([0, 8, 0, -7, 0], 15)[:, None, None] * motion_per_mm
    frames = np.stack(
        [
            resample(Image(dce.series.voxels[15], transform @ dce.series.affine), series.grid)
            for transform in true_transforms
        ]
    )
    errors_mm = (estimate_kidney_motion(series.replace_voxels(frames), kidney_mask) - true_transforms)[
        :, :3
    ] @ np.vstack([points_mm.T, np.ones(len(points_mm))])
    assert np.linalg.norm(errors_mm, axis=1).max() < 1.5


def test_find_aorta_selects_voxels_below_inflow_artefact(dce):
    series, mask = dce.series.to_canonical(), dce.label.to_canonical()
    slice_index = int(find_nonzero_indices(mask.voxels)[:, 2].mean())
    brightened = series.voxels.copy()
    brightened[..., slice_index:] += 150
    assert np.quantile(find_aorta(series.replace_voxels(brightened), mask, 24)[:, 2], 0.95) <= slice_index


def test_measure_function_recovers_gfr_and_map_sums_to_it(dce):
    renogram = measure_function(dce.series, dce.label, GfrParameters())
    for side, kidney in renogram.function.kidneys.items():
        assert kidney.gfr_ml_min == pytest.approx(dce.gfr_ml_min[side], rel=0.2)
        assert renogram.gfr_map.voxels[
            dce.label.voxels == side
        ].sum() * dce.label.grid.voxel_volume_ml == pytest.approx(kidney.gfr_ml_min, rel=1e-3)
    assert len(renogram.function.kidneys) == 2


def test_compute_rate_change_matches_osipi_concentrations(real_data):
    for case in read_osipi_rows(real_data, "SI2Conc_data.csv"):
        signal, expected = (np.array(case[name].split(), float) for name in ("s", "conc"))
        ratio = signal / signal[1 : int(case["numbaselinepts"])].mean()
        rate_change_per_s = SpgrSequence(float(case["TR"]), float(case["FA"])).compute_rate_change_per_s(
            ratio, float(case["T1base"])
        )
        assert np.allclose(rate_change_per_s[1:] / float(case["r1"]), expected[1:], rtol=1e-5, atol=1e-5)


def test_fit_patlak_matches_osipi_reference(real_data):
    for case in read_osipi_rows(real_data, "patlak_sd_0.02_delay_0.csv"):
        times_s, tissue, plasma = (np.array(case[name].split(), float) for name in ("t", "C_t", "cp_aif"))
        flow_per_s, plasma_fraction = fit_patlak(times_s, plasma, tissue, times_s >= 0)
        assert abs(60 * flow_per_s - float(case["ps"])) <= 0.005 + 0.1 * float(case["ps"])
        assert plasma_fraction == pytest.approx(float(case["vp"]), abs=0.025)


def test_compute_parker_blood_matches_osipi_reference(real_data):
    rows = [row for row in read_osipi_rows(real_data, "ParkerAIF_ref.csv") if float(row["delay"]) == 0]
    times_min, expected = (np.array([row[name] for row in rows], float) for name in ("time", "Cb"))
    assert np.allclose(compute_parker_blood_mm(60 * times_min), expected, rtol=0.01, atol=1e-4)


def test_gfr_agrees_with_isotope_reference_on_real_renograms(real_data):
    rows = renalkit.gfr(real_data / "renography" / "cases.csv")
    reference = {
        row["case"]: row
        for row in csv.DictReader((real_data / "renography" / "reference.csv").read_text().splitlines())
    }
    columns = ("right_gfr_ml_min", "left_gfr_ml_min")
    errors_ml_min = [
        row[column] - float(reference[row["case"]][column]) for row in rows for column in columns if column in row
    ]
    assert len(errors_ml_min) >= 0.9 * 2 * len(rows)
    assert abs(np.mean(errors_ml_min)) <= 2
    assert np.std(errors_ml_min, ddof=1) <= 6.5
