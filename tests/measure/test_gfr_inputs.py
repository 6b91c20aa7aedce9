"""Tests that faulty GFR inputs yield either the correct GFR or no GFR."""

import json
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from scipy import ndimage

import renalkit
from renalkit import InputError
from renalkit.measure.gfr import estimate_gfr
from renalkit.options.groups import GfrParameters
from tests.helpers import make_noise_image, save_image, simulate_model_curves, write_dicom

VALID_CASES_CSV = "case,curves,tr_s,flip_deg,field_t,right_volume_ml,left_volume_ml\nA,c.csv,0.004,17,3,150,150\n"


def drop_leading_frames(curves, start_frame):
    kidneys = {side: signal[start_frame:] for side, signal in curves.kidneys.items()}
    return replace(
        curves,
        times_s=curves.times_s[start_frame:] - curves.times_s[start_frame],
        aorta=curves.aorta[start_frame:],
        kidneys=kidneys,
    )


@pytest.mark.parametrize("start_frame", range(10, 22))
def test_estimate_gfr_rejects_curves_without_baseline(start_frame):
    assert estimate_gfr(drop_leading_frames(simulate_model_curves(40), start_frame)).total_ml_min is None


@pytest.mark.parametrize("sigma_frames", [1, 2, 3])
def test_estimate_gfr_is_stable_or_none_when_slow_bolus_baseline_is_truncated(sigma_frames):
    original = simulate_model_curves(40)
    aorta, kidney = (
        ndimage.gaussian_filter1d(signal, sigma_frames) for signal in (original.aorta, original.kidneys[1])
    )
    smoothed = replace(original, aorta=aorta, kidneys={1: kidney})
    full_gfr, *truncated_gfrs = (
        estimate_gfr(drop_leading_frames(smoothed, start_frame)).total_ml_min for start_frame in range(14)
    )
    assert [gfr or full_gfr for gfr in truncated_gfrs] == pytest.approx([full_gfr] * 13, rel=0.2)


def test_estimate_gfr_rejects_real_curves_without_baseline(real_renograms):
    estimate_count = 0
    for curves, estimate in real_renograms:
        if arrival_s := estimate.arrival_s:
            start_frame = int(np.searchsorted(curves.times_s, arrival_s))
            estimate_count += sum(
                bool(estimate_gfr(drop_leading_frames(curves, start_frame + offset)).kidneys)
                for offset in (-1, 0, 1, 3)
            )
    assert estimate_count == 0


@pytest.mark.parametrize("factor", [0, 0.4, 3])
@pytest.mark.parametrize("frame", [0, 1, 5, 8])
@pytest.mark.parametrize("curve_name", ["aorta", "kidney"])
def test_estimate_gfr_ignores_baseline_dropout_or_spike(curve_name, frame, factor):
    curves = simulate_model_curves(40)
    expected = estimate_gfr(curves).total_ml_min
    (curves.aorta if curve_name == "aorta" else curves.kidneys[1])[frame] *= factor
    assert estimate_gfr(curves).total_ml_min == pytest.approx(expected, rel=0.01)


def test_blood_t1_depends_on_haematocrit_at_3_tesla():
    parameters = estimate_gfr(simulate_model_curves(40), GfrParameters(haematocrit=0.3)).parameters
    assert parameters.blood_t1_s == pytest.approx(1 / (0.52 * 0.3 + 0.38))


def test_measure_mask_assumes_paediatric_haematocrit_for_child(tmp_path, dce):
    def get_assumed_haematocrit(series, **options):
        return renalkit.measure_mask(series, dce.label, **options).report["assumptions"]["haematocrit"]

    write_dicom(tmp_path, make_noise_image(4), PatientAge="048M")
    dicom_acquisition = replace(dce.series.acquisition, age_years=renalkit.read_image(tmp_path).acquisition.age_years)
    assert (
        get_assumed_haematocrit(dce.series, age_years=4)
        == get_assumed_haematocrit(replace(dce.series, acquisition=dicom_acquisition))
        == 0.36
    )
    assert get_assumed_haematocrit(dce.series, age_years=4, haematocrit=0.3) == 0.3


@pytest.mark.parametrize(
    "tags", [{"ScanningSequence": ["GR", "IR"]}, {"InversionTime": 300}, {"SequenceVariant": ["SP", "MP"]}]
)
def test_estimate_gfr_rejects_magnetisation_prepared_sequence(tmp_path, tags):
    write_dicom(tmp_path / "dicom", make_noise_image(4), **tags)
    path = save_image(tmp_path / "a.nii", make_noise_image(4))
    sidecar = {name: value / 1000 if name == "InversionTime" else "\\".join(value) for name, value in tags.items()}
    (tmp_path / "a.json").write_text(json.dumps(sidecar))
    for source in (tmp_path / "dicom", path):
        curves = simulate_model_curves(40)
        curves = replace(
            curves, acquisition=replace(curves.acquisition, preparation=renalkit.info(source)["preparation"])
        )
        assert "spoiled gradient-echo equation does not hold" in estimate_gfr(curves).reasons[1]
        assert estimate_gfr(curves, GfrParameters(steady_state="yes")).total_ml_min == pytest.approx(40, rel=0.06)


@pytest.mark.parametrize("is_implicit_vr", [False, True])
def test_read_image_normalises_philips_per_frame_scale(tmp_path, is_implicit_vr):
    series = make_noise_image(3)
    gains = [4.0, 2.0, 1.0]
    scaled = series.replace_voxels(series.voxels * np.array(gains, np.int16)[:, None, None, None])
    for (frame, _), path in write_dicom(tmp_path, scaled, RescaleSlope=1.7, RescaleIntercept=0).items():
        dataset = pydicom.dcmread(path)
        dataset.private_block(0x2005, "Philips MR Imaging DD 001", create=True).add_new(0x0E, "FL", gains[frame])
        dataset.file_meta.TransferSyntaxUID = (
            pydicom.uid.ImplicitVRLittleEndian if is_implicit_vr else dataset.file_meta.TransferSyntaxUID
        )
        dataset.save_as(path, implicit_vr=is_implicit_vr)
    assert np.array_equal(renalkit.read_image(tmp_path).voxels, series.voxels)


def compute_gfr_row(
    directory, cases=VALID_CASES_CSV, heading="time_s,aorta,right_kidney,left_kidney", number_format="{:.0f}"
):
    curves = simulate_model_curves(40)
    signals = np.column_stack([curves.aorta, curves.kidneys[1], curves.kidneys[1]]) * 300 / curves.aorta[0]
    lines = [
        ",".join([f"{time_s:g}", *(f'"{number_format.format(value)}"' for value in row)])
        for time_s, row in zip(curves.times_s, signals, strict=True)
    ]
    (directory / "c.csv").write_text("\n".join([heading, *lines]))
    (directory / "cases.csv").write_text(cases)
    return renalkit.gfr(directory / "cases.csv")[0]


def build_cases_csv_with_column(heading, value):
    return VALID_CASES_CSV.replace("_ml\n", f"_ml,{heading}\n").replace(",150\n", f",150,{value}\n")


@pytest.mark.parametrize(
    "csv_options",
    [
        {"heading": "Time (s),Aorta,right,left"},
        {"heading": "t,AIF,RK,Kidney L"},
        {"number_format": "{:,.0f}"},
        {"cases": VALID_CASES_CSV.replace("tr_s,flip_deg", "TR (ms),Flip angle").replace("0.004", "4")},
    ],
)
def test_gfr_accepts_heading_and_number_format_variants(tmp_path, csv_options):
    assert compute_gfr_row(tmp_path, **csv_options) == pytest.approx(compute_gfr_row(tmp_path))


@pytest.mark.parametrize(("heading", "value"), [("Hct", "0.3"), ("Hct (%)", "30"), ("Hematocrit", "30%")])
def test_gfr_accepts_haematocrit_heading_aliases(tmp_path, heading, value):
    assert compute_gfr_row(tmp_path, build_cases_csv_with_column(heading, value))["haematocrit"] == pytest.approx(0.3)


def test_gfr_reports_near_match_heading(tmp_path):
    with pytest.raises(InputError, match="venous_hct is not understood"):
        compute_gfr_row(tmp_path, build_cases_csv_with_column("venous Hct", 0.3))
    assert (
        "left_kidny is not understood"
        in compute_gfr_row(tmp_path, heading="time_s,aorta,right_kidney,left_kidny")["reason"]
    )
    assert "no left_kidney values" in compute_gfr_row(tmp_path, heading="time_s,aorta,right_kidney,other")["reason"]


def test_estimate_gfr_rejects_signal_dropout_at_aortic_peak():
    curves = simulate_model_curves(40)
    curves.aorta[curves.aorta.argmax()] = 0
    assert "lost in the first pass" in estimate_gfr(curves).reasons[1]
