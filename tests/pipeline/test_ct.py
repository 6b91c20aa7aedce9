import json
import subprocess
import sys
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import renalkit
from renalkit import Image, InputError
from renalkit.imaging.geometry import Grid, find_nonzero_indices, make_centred_affine, make_rotation_matrix
from renalkit.simulate.completion import rasterize_ellipsoid
from renalkit.simulate.structural.scans import draw_mid_slice_outlines
from tests.helpers import PATIENT, compute_dice, compute_side_dices, load_voxels, reorder_axes, save_image, write_dicom


def test_segment_ct_segments_both_outlined_kidneys(ct, ct_result):
    assert min(compute_side_dices(ct_result.mask.voxels, ct.label.voxels)) > 0.9
    assert ct_result.report["flags"] == []
    assert ct_result.report["right"]["volume_ml"] == pytest.approx((ct_result.mask.voxels == 1).sum() * 0.016, abs=1e-3)


@settings(max_examples=4)
@given(st.permutations([0, 1, 2]), st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_segment_ct_is_invariant_to_axis_order(ct, ct_result, order, flips):
    mask = renalkit.segment_ct(reorder_axes(ct.scan, order, flips), ct.outline).mask
    assert min(compute_side_dices(mask.voxels, reorder_axes(ct_result.mask, order, flips).voxels)) > 0.999


def test_segment_ct_preserves_sides_on_oblique_scan(ct):
    affine = make_centred_affine(np.zeros(3), make_rotation_matrix([12, -8, 15])) @ ct.scan.affine
    mask = renalkit.segment_ct(replace(ct.scan, affine=affine), ct.outline.voxels).mask
    assert min(compute_side_dices(mask.voxels, ct.label.voxels)) > 0.9


def test_segment_ct_accepts_coronal_outline(ct):
    outline = np.swapaxes(draw_mid_slice_outlines(np.swapaxes(ct.label.voxels, 1, 2)), 1, 2)
    assert min(compute_side_dices(renalkit.segment_ct(ct.scan, outline).mask.voxels, ct.label.voxels)) > 0.9


@pytest.fixture(scope="module")
def polycystic_ct():
    case = renalkit.simulate_ct(43, kidney_ml=1500, spacing_mm=2.5)
    return case, renalkit.segment_ct(case.scan, case.outline, **PATIENT)


@pytest.mark.parametrize("side", [1, 2])
def test_segment_ct_segments_polycystic_kidneys(polycystic_ct, side):
    case, result = polycystic_ct
    assert compute_dice(result.mask.voxels == side, case.label.voxels == side) > 0.9


def test_segment_ct_reports_mayo_class_for_polycystic_kidneys(polycystic_ct):
    _, result = polycystic_ct
    assert result.report["httkv_ml_m"] == pytest.approx(result.report["total_volume_ml"] / 1.8, abs=0.01)
    assert result.report["mayo_class"] in ("1D", "1E")


def test_segment_ct_returns_one_kidney_and_no_mayo_class_for_one_outline(ct):
    report = renalkit.segment_ct(ct.scan, ct.outline.voxels * (ct.outline.voxels == 2), **PATIENT).report
    assert (report["right"], report["mayo_class"], report["flags"]) == (None, None, ["one_kidney"])


def test_segment_ct_flags_truncated_kidney(ct):
    box = (slice(None), slice(None), slice(find_nonzero_indices(ct.outline.voxels)[:, 2].min() - 4, None))
    report = renalkit.segment_ct(ct.scan.crop(box), ct.outline.crop(box), **PATIENT).report
    assert "truncated" in report["flags"]
    assert report["mayo_class"] is None
    assert report["total_volume_ml"] > 100


@pytest.mark.parametrize("fill_value", [np.nan, np.inf, -2000, -3024])
def test_segment_ct_ignores_distant_nonfinite_and_padding_voxels(ct, ct_result, fill_value):
    voxels = ct.scan.voxels.astype(np.float32)
    voxels[:4, :4] = fill_value
    assert np.array_equal(
        renalkit.segment_ct(ct.scan.replace_voxels(voxels), ct.outline).mask.voxels, ct_result.mask.voxels
    )


def test_segment_ct_is_invariant_to_intensity_windowing(ct, ct_result):
    assert np.array_equal(
        renalkit.segment_ct(ct.scan.replace_voxels(ct.scan.voxels.clip(-160, 300)), ct.outline).mask.voxels,
        ct_result.mask.voxels,
    )


def test_segment_ct_rejects_non_ct_input(ct, dce):
    for voxels in ((ct.scan.voxels + 1024) / 2000, ct.scan.voxels + 1024, dce.series.voxels[20]):
        with pytest.raises(InputError, match="not Hounsfield units"):
            renalkit.segment_ct(Image(voxels, ct.scan.affine))
    with pytest.raises(InputError, match="segment-dce"):
        renalkit.segment_ct(dce.series)


def test_segment_ct_detects_kidneys_without_outline(ct):
    assert min(compute_side_dices(renalkit.segment_ct(ct.scan).mask.voxels, ct.label.voxels)) > 0.9


def make_head_scan():
    grid = Grid.from_box(np.zeros(3), (220, 240, 180), (110, 120, 60))
    radius = rasterize_ellipsoid(grid, np.zeros(3), (75, 95, 80))
    hu = np.select([radius < 0.2, radius < 0.86, radius < 0.94, radius < 1], [8, 35, 1000, 0], -1000)
    return Image(hu + np.random.default_rng(0).normal(0, 5, grid.shape), grid.affine)


def test_segment_ct_returns_empty_result_for_noise_and_head_scan(ct):
    noise = ct.scan.replace_voxels(np.random.default_rng(0).normal(40, 120, ct.scan.grid.shape))
    for scan, outline in ((noise, None), (noise, ct.outline), (make_head_scan(), None)):
        result = renalkit.segment_ct(scan, outline)
        assert not result.mask.voxels.any()
        assert result.report["total_volume_ml"] is None
        assert ("needs_outline" in result.report["flags"]) == (outline is None)


@pytest.mark.parametrize("shift_voxels", [(-28, 0, 0), (0, 0, -24)], ids=["horseshoe", "transplant"])
def test_measure_mask_flags_unusual_kidney_position(ct, shift_voxels):
    scan, label = (image.to_canonical() for image in (ct.scan, ct.label))
    scan, label = (replace(image, voxels=np.pad(image.voxels, ((0, 0), (0, 0), (30, 0)))) for image in (scan, label))
    mask = np.maximum(np.roll(label.voxels == 1, shift_voxels, (0, 1, 2)), 2 * (label.voxels == 2))
    assert "unusual_position" in renalkit.measure_mask(scan, mask).report["flags"]


def test_next_outline_slice_intersects_kidney_and_differs_from_outlined_slice(ct, ct_result):
    slice_index = ct_result.report["left"]["next_outline"]["slice"]
    assert (ct.label.voxels[..., slice_index - 1 : slice_index + 2] == 2).any()
    assert not (ct.outline.voxels[..., slice_index] == 2).any()


def test_segment_ct_command_matches_python_api_without_importing_torch(tmp_path, files, ct, ct_result):
    script = (
        "import sys; from renalkit.cli.main import main; main(sys.argv[1:]); "
        "print({'torch', 'monai', 'itk'} & set(sys.modules))"
    )
    for outline_arguments in ([], ["--outline", files["outline"]]):
        process = subprocess.run(
            [sys.executable, "-c", script, "segment-ct", files["ct"], *outline_arguments, "--out", "é #1"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=True,
        )
        assert process.stdout.endswith("set()\n")
    output_image = nibabel.load(tmp_path / "é #1" / "kidneys.nii.gz")
    assert output_image.get_data_dtype() == np.uint8
    assert np.allclose(output_image.affine, ct.scan.affine, atol=1e-4)
    assert min(compute_side_dices(np.asarray(output_image.dataobj), ct_result.mask.voxels)) > 0.999


def test_outputs_other_than_dicom_seg_contain_no_patient_identifiers(tmp_path, ct):
    write_dicom(tmp_path / "dicom", ct.scan)
    renalkit.segment_ct(tmp_path / "dicom", ct.outline, tmp_path / "out", also="seg.nrrd,dicom-seg")
    for path in (tmp_path / "out").rglob("*.*"):
        assert (b"SECRET" in path.read_bytes() or b"19510203" in path.read_bytes()) == (path.name == "kidneys.dcm")
    remeasured = renalkit.measure_mask(tmp_path / "dicom", tmp_path / "out" / "kidneys.dcm")
    assert compute_dice(remeasured.mask.voxels == 1, load_voxels(tmp_path / "out" / "kidneys.nii.gz") == 1) == 1


def test_measure_mask_measures_and_preserves_mask_edited_in_place(tmp_path, files, ct_result):
    ct_result.write(tmp_path)
    path = tmp_path / "kidneys.nii.gz"
    assert renalkit.measure_mask(files["ct"], path).report["total_volume_ml"] == pytest.approx(
        ct_result.report["total_volume_ml"]
    )
    edited_bytes = save_image(
        path, ct_result.mask.replace_voxels(ct_result.mask.voxels * (ct_result.mask.voxels == 1))
    ).read_bytes()
    renalkit.measure_mask(files["ct"], path, tmp_path)
    assert json.loads((tmp_path / "report.json").read_text())["left"] is None
    assert path.read_bytes() == edited_bytes


def test_measure_mask_computes_growth_from_earlier_report(tmp_path, ct):
    scaled_affine = np.diag([1 / 1.1, 1, 1, 1]) @ ct.scan.affine
    renalkit.measure_mask(replace(ct.scan, affine=scaled_affine), ct.label.voxels, tmp_path)
    with pytest.raises(InputError, match="holds no date"):
        renalkit.measure_mask(ct.scan, ct.label, earlier=tmp_path, date="2026-01-01")
    report = renalkit.measure_mask(ct.scan, ct.label, earlier=f"{tmp_path}=2025-01-01", date="2026-01-01").report
    assert report["growth"]["percent_per_year"] == pytest.approx(10, abs=0.02)


@pytest.mark.parametrize(
    ("overrides", "expected_reason"),
    [
        ({"typical": None}, 'option "typical"'),
        ({"age_years": 12}, "ages 15"),
        ({"volume_of": "parenchyma"}, "whole kidneys"),
    ],
)
def test_measure_mask_omits_mayo_class_when_criteria_are_unmet(ct, overrides, expected_reason):
    report = renalkit.measure_mask(ct.scan, ct.label, **(PATIENT | overrides)).report
    assert report["mayo_class"] is None
    assert expected_reason in report["no_mayo_class_because"]


@pytest.mark.parametrize("model", ["abdomen", "forest"])
def test_segment_ct_volume_is_robust_to_outline_erosion_and_dilation(model):
    case = renalkit.simulate_ct(41, spacing_mm=0.8)
    in_plane_structure = ndimage.generate_binary_structure(2, 1)[..., None]
    filled = ndimage.binary_fill_holes(case.outline.voxels == 1, in_plane_structure)
    outlines = (ndimage.binary_erosion(filled, in_plane_structure), ndimage.binary_dilation(filled, in_plane_structure))
    eroded_volume_ml, dilated_volume_ml = (
        renalkit.segment_ct(case.scan, outline, model=model).report["total_volume_ml"] for outline in outlines
    )
    assert dilated_volume_ml == pytest.approx(eroded_volume_ml, rel=0.02)
