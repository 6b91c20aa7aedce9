"""Tests that inputs that would produce an incorrect measurement are rejected or flagged."""

import resource
import subprocess
import sys
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from isal import igzip
from nibabel.affines import from_matvec
from scipy import ndimage

import renalkit
from renalkit import Image, InputError
from renalkit.imaging.geometry import find_bounding_box, find_nonzero_indices
from renalkit.imaging.outline_extraction import extract_drawn_outlines
from renalkit.simulate.completion import rasterize_ellipsoid
from tests.helpers import PATIENT


@pytest.mark.parametrize(
    ("typical", "has_mayo_class"), [("no", False), ("No", False), (False, False), ("yes", True), (1, True)]
)
def test_measure_mask_parses_text_options(ct, typical, has_mayo_class):
    options = {"age_years": "40", "height_m": "1,8", "typical": typical}
    assert bool(renalkit.measure_mask(ct.scan, ct.label, **options).report["mayo_class"]) == has_mayo_class


@pytest.mark.parametrize("options", [{"typical": "maybe"}, {"age_years": True}, {"height_m": "tall"}, {"fit_s": [3]}])
def test_measure_mask_rejects_option_of_wrong_type(ct, options):
    with pytest.raises(InputError, match=next(iter(options))):
        renalkit.measure_mask(ct.scan, ct.label, **options)


def remove_interior(label):
    return label * ~ndimage.binary_erosion(label, ndimage.generate_binary_structure(2, 1)[..., None])


@pytest.mark.parametrize(
    ("make_invalid_mask", "expected_flag"),
    [
        (lambda case: case.outline.voxels, "incomplete_mask"),
        (lambda case: case.label.voxels * (case.outline.voxels > 0).any(axis=(0, 1)), "incomplete_mask"),
        (lambda case: case.label.voxels * (np.arange(case.label.grid.shape[2]) % 2), "incomplete_mask"),
        (
            lambda case: case.label.voxels * (np.arange(case.label.grid.shape[2]) < 0.55 * case.label.grid.shape[2]),
            "incomplete_mask",
        ),
        (lambda case: remove_interior(case.label.voxels), "incomplete_mask"),
        (lambda case: np.roll(case.label.voxels, -36, axis=1), "off_kidney"),
        (lambda case: np.roll(case.label.voxels, -15, axis=1), "off_kidney"),
    ],
    ids=["outline", "one slice", "every other slice", "half done", "hollow", "moved 72 mm", "moved 30 mm"],
)
def test_measure_mask_flags_invalid_mask_and_withholds_mayo_class(ct, make_invalid_mask, expected_flag):
    report = renalkit.measure_mask(ct.scan, make_invalid_mask(ct).astype(np.uint8), **PATIENT).report
    assert (expected_flag in report["flags"], report["doubtful"], report["mayo_class"], report["httkv_ml_m"]) == (
        True,
        True,
        None,
        None,
    )


def test_measure_mask_does_not_flag_valid_masks(ct, dce, polycystic_mri):
    for scan, label in (
        (ct.scan, ct.label),
        (dce.series, dce.label),
        (polycystic_mri[0].scan, polycystic_mri[0].label),
    ):
        assert renalkit.measure_mask(scan, label).report["flags"] == []


@pytest.mark.parametrize("model", ["abdomen", "forest"])
def test_segment_ct_flags_outline_on_spleen(real_data, model):
    for case_id in ("0023", "0030", "0033"):
        scan, organs = (
            renalkit.read_image(real_data / "ct" / f"btcv{case_id}_{suffix}.nii.gz") for suffix in ("image", "organs")
        )
        spleen = organs.voxels == 7
        outline = spleen * (np.arange(spleen.shape[2]) == spleen.sum(axis=(0, 1)).argmax()) * np.uint8(2)
        assert renalkit.segment_ct(scan, outline, model=model).report["doubtful"]


def measure_growth(tmp_path, earlier_case, later_case, earlier_options=None, **options):
    renalkit.measure_mask(
        earlier_case.scan, earlier_case.label.voxels, tmp_path, date="2024-01-01", **(earlier_options or {})
    )
    report = renalkit.measure_mask(
        later_case.scan, later_case.label.voxels, earlier=tmp_path, date="2026-01-01", **options
    ).report
    return report["growth"], " ".join(flag["message"] for flag in report["flag_details"])


def test_growth_is_withheld_for_different_patients_unless_same_patient_is_set(tmp_path, ct):
    other_patient = renalkit.simulate_ct(44, spacing_mm=2.0)
    growth, messages = measure_growth(tmp_path, other_patient, ct)
    assert (growth, "different patients" in messages) == (None, True)
    assert measure_growth(tmp_path, other_patient, ct, same_patient="yes")[0] is not None


@pytest.mark.parametrize(("option_name", "values"), [("age_years", (40, 55)), ("height_m", (1.6, 1.8))])
def test_growth_is_withheld_when_age_or_height_is_inconsistent(tmp_path, ct, option_name, values):
    growth, messages = measure_growth(tmp_path, ct, ct, {option_name: values[0]}, **{option_name: values[1]})
    assert (growth, "different patients" in messages) == (None, True)


def test_growth_is_withheld_when_earlier_report_is_doubtful(tmp_path, ct):
    shifted_case = replace(ct, label=ct.label.replace_voxels(np.roll(ct.label.voxels, -30, axis=1)))
    growth, messages = measure_growth(tmp_path, shifted_case, ct)
    assert (growth, "2024-01-01 is doubtful" in messages) == (None, True)


@pytest.mark.parametrize("side", [1, 2])
@pytest.mark.parametrize("includes_flank", [True, False], ids=["with its flank", "tight"])
def test_segment_dce_assigns_correct_side_or_flags_unilateral_field_of_view(dce, side, includes_flank):
    series, label = dce.series.to_canonical(), dce.label.to_canonical()
    x_slice = find_bounding_box(label.voxels == side, 8)[0]
    if includes_flank:
        # The field of view may end inside the body, so 30 mm of air are appended to the lateral face of the crop.
        air_width = round(30 / series.grid.spacing_mm[0])
        affine = series.affine @ from_matvec(np.eye(3), [x_slice.start - air_width * (side == 2), 0, 0])
        padding = ((0, 0), (0, air_width) if side == 1 else (air_width, 0), (0, 0), (0, 0))
        series = replace(series, voxels=np.pad(series.voxels[:, x_slice], padding), affine=affine)
    else:
        series = series.crop((x_slice, slice(None), slice(None)))
    report = renalkit.segment_dce(series).report
    detected_sides = [side_value for side_value, name in enumerate(("right", "left"), start=1) if report[name]]
    assert detected_sides == [side] if includes_flank else "unsure_side" in report["flags"]


@pytest.mark.parametrize("segment_function", [renalkit.segment, renalkit.segment_dce, renalkit.segment_ct])
def test_segment_functions_reject_multiphase_ct(ct, segment_function):
    phases = np.stack(
        [np.where(ct.scan.voxels > 35, 35 + gain * (ct.scan.voxels - 35), ct.scan.voxels) for gain in (0, 1, 0.7)]
    )
    with pytest.raises(InputError, match="3 phases of a CT"):
        segment_function(Image(phases, ct.scan.affine, np.array([0, 40.0, 80])))


@pytest.mark.parametrize("model", ["abdomen", "forest"])
def test_next_outline_slice_is_inside_scan_and_intersects_kidney(ct, model):
    slice_index = find_nonzero_indices(ct.outline.voxels == 1)[0, 2]
    box = (slice(None), slice(None), slice(slice_index - 9, slice_index + 7))
    scan, label = ct.scan.crop(box), ct.label.crop(box)
    outline = ct.outline.voxels[box] * (ct.outline.voxels[box] == 1)
    next_outline = renalkit.segment_ct(scan, outline, model=model).report["right"]["next_outline"]
    min_mm, max_mm = scan.grid.get_bounds_mm()[:, 2]
    assert min_mm <= next_outline["superior_mm"] <= max_mm
    assert (label.voxels[..., next_outline["slice"]] == 1).any()


def test_measure_mask_flags_both_kidneys_of_asymmetric_pair(ct):
    left_mask = ct.label.voxels == 2
    depth_mm = ndimage.distance_transform_edt(left_mask, ct.label.grid.spacing_mm)
    eroded_label = ct.label.voxels * (~left_mask | (depth_mm > np.percentile(depth_mm[left_mask], 88)))
    flags = renalkit.measure_mask(ct.scan, ct.label.replace_voxels(eroded_label)).report["flag_details"]
    assert {flag["side"] for flag in flags if flag["code"] == "unusual_size"} == {"right", "left"}


def test_extract_drawn_outlines_accepts_thin_arc_as_atrophic_kidney(ct):
    grid = replace(ct.scan.grid, affine=np.diag([0.5, 0.5, 1, 1]) @ ct.scan.affine)
    radius = rasterize_ellipsoid(grid, grid.to_world([30, 60, 20]), (16, 16, 2))
    outline = ((radius > 0.8) & (radius < 1)).astype(np.uint8)
    outline[30:] = outline[..., :20] = outline[..., 21:] = 0
    (section,) = extract_drawn_outlines(Image(outline, grid.affine))[1]
    assert len(section.points_mm) >= outline.sum()


def test_segment_command_reports_out_of_memory_without_traceback(tmp_path):
    header = nibabel.Nifti1Image(np.zeros((1, 1, 1), np.int16), np.diag([0.4, 0.4, 0.4, 1])).header
    header.set_data_shape((1024, 1024, 400))
    header.set_data_offset(352)
    with igzip.open(tmp_path / "large.nii.gz", "wb", compresslevel=1) as file:
        file.write(header.binaryblock + bytes(4))
        for _ in range(400):
            file.write(bytes(2**21))

    def set_memory_limit():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30 + 2**28,) * 2)

    command = [sys.executable, "-m", "renalkit", "segment", tmp_path / "large.nii.gz", "--out", tmp_path / "out"]
    process = subprocess.run(command, capture_output=True, text=True, preexec_fn=set_memory_limit)
    assert (
        process.returncode,
        "too large for this computer's memory" in process.stderr,
        "Traceback" in process.stderr,
    ) == (
        2,
        True,
        False,
    )
