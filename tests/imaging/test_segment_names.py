"""Tests of mapping segments to kidney labels by name, code and label value."""

from dataclasses import replace

import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy import ndimage

import renalkit
from renalkit import InputError
from renalkit.imaging.geometry import LPS_TO_RAS, find_nonzero_indices
from renalkit.imaging.io.dicom.segmentation import write_segmentation
from renalkit.imaging.labels import read_kidneys, read_label
from renalkit.imaging.segment_names import SegmentCategory, classify_segment_name
from renalkit.options.groups import ReadOptions
from tests.helpers import PATIENT, save_image, write_dicom


@pytest.mark.parametrize(
    ("expected_category", "names"),
    [
        (
            SegmentCategory.KIDNEY,
            ["Kidney_R", "LeftKidney", "left renal cortex", "RK", "Niere links", "kidney (reader 2)"],
        ),
        (SegmentCategory.CYST, ["kidney_cyst_left", "cysts", "exophytic cyst R"]),
        (SegmentCategory.MASS, ["renal mass", "Tumor", "left kidney lesion"]),
        (
            SegmentCategory.OTHER,
            ["liver", "liver cyst", "right peri-renal fat", "left renal collecting system", "renal vein"],
        ),
        (SegmentCategory.OTHER, ["Kidney_L_PRV", "adrenal_gland_left", "kidney stone", "gallbladder", "renal hilum"]),
        (
            SegmentCategory.KIDNEY,
            ["Right kidney incl. cysts", "kidney without pelvis", "leftkidney", "left kidney (pelvic)"],
        ),
        (SegmentCategory.UNKNOWN, ["angiomyolipoma", "psoas"]),
        (SegmentCategory.UNNAMED, ["", "Segment_1", "left", "ROI 2"]),
    ],
)
def test_classify_segment_name_returns_expected_category(expected_category, names):
    assert [classify_segment_name(name) for name in names] == [expected_category] * len(names)


def test_classify_segment_name_uses_code_for_generic_name_or_to_exclude_kidney():
    assert classify_segment_name("Segment_1", "Kidney Left") == SegmentCategory.KIDNEY
    assert (
        classify_segment_name("Segment_1", "Liver")
        == classify_segment_name("left kidney", "Renal artery")
        == SegmentCategory.OTHER
    )


@pytest.fixture(scope="module")
def masks(ct):
    right, left = ct.label.voxels == 1, ct.label.voxels == 2
    is_superior = np.indices(right.shape)[2] > find_nonzero_indices(right | left)[:, 2].mean() + 4
    fat = ndimage.binary_dilation(right, iterations=2) & ~right
    return {
        "right": right,
        "left": left,
        "right cyst": right & is_superior,
        "left cyst": left & is_superior,
        "fat": fat,
    }


def write_layered_nrrd(path, scan, segments):
    fields = {}
    for layer, name in enumerate(segments):
        fields |= {
            f"Segment{layer}_Name": name,
            f"Segment{layer}_Layer": str(layer),
            f"Segment{layer}_LabelValue": str(layer + 1),
        }
    affine_lps = LPS_TO_RAS @ scan.affine
    geometry = {
        "space": "left-posterior-superior",
        "space origin": affine_lps[:3, 3],
        "kinds": ["list", *["domain"] * 3],
    }
    voxels = np.stack([mask * np.uint8(value) for value, mask in enumerate(segments.values(), start=1)])
    directions = np.vstack([np.full(3, np.nan), affine_lps[:3, :3].T])
    nrrd.write(str(path), voxels, geometry | fields | {"space directions": directions}, compression_level=1)
    return path


def test_measure_mask_merges_named_cysts_and_excludes_adjacent_segments(tmp_path, ct, masks):
    cysts = masks["right cyst"] | masks["left cyst"]
    segments = {"right kidney": masks["right"] & ~cysts, "left kidney": masks["left"] & ~cysts, "cysts": cysts}
    excluded_segments = {"right perirenal fat": masks["fat"], "renal mass": masks["left cyst"]}
    result = renalkit.measure_mask(
        ct.scan, write_layered_nrrd(tmp_path / "a.seg.nrrd", ct.scan, segments | excluded_segments), **PATIENT
    )
    assert np.array_equal(result.mask.voxels, ct.label.voxels)
    assert np.array_equal(result.parts.voxels == 4, cysts)
    assert (result.report["flags"], result.report["mayo_class"] is None) == ([], False)
    assert result.report["notes"] == ["Not counted as kidney: 'right perirenal fat', 'renal mass'."]


def test_read_kidneys_rejects_file_with_only_non_kidney_segments(tmp_path, ct, masks):
    path = write_layered_nrrd(tmp_path / "a.seg.nrrd", ct.scan, {"liver": masks["right"], "spleen": masks["left"]})
    with pytest.raises(InputError, match="names no kidney, only 'liver', 'spleen'"):
        read_kidneys(path, ct.scan)
    assert np.array_equal(read_kidneys(path, ct.scan, ReadOptions(kidney_values="1,2")).voxels, ct.label.voxels)


def test_read_kidneys_classifies_dicom_segment_by_code(tmp_path, ct):
    write_dicom(tmp_path / "ct", ct.scan)
    scan = renalkit.read_image(tmp_path / "ct")
    write_segmentation(tmp_path / "seg.dcm", replace(ct.label, affine=scan.affine), scan.files, "SEMIAUTOMATIC")
    dataset = pydicom.dcmread(tmp_path / "seg.dcm")
    for segment in dataset.SegmentSequence:
        segment.SegmentLabel = "Segment"
    dataset.SegmentSequence[1].SegmentedPropertyTypeCodeSequence[0].CodeMeaning = "Spleen"
    dataset.save_as(tmp_path / "seg.dcm")
    assert np.array_equal(read_kidneys(tmp_path / "seg.dcm", scan).voxels, ct.label.voxels == 1)


@pytest.mark.parametrize(
    ("label_values", "partial_values", "all_values"),
    [((24, 23, 2, 3), "2,3", "2,3,23,24"), ((3, 3, 1, 1), "1", "1,3")],
    ids=["by side", "for both"],
)
def test_measure_mask_flags_excluded_value_inside_kidney(ct, masks, label_values, partial_values, all_values):
    label = np.select([masks[name] for name in ("right cyst", "left cyst", "right", "left")], label_values)
    report = renalkit.measure_mask(ct.scan, label, kidney_values=partial_values, **PATIENT).report
    assert ("left_out" in report["flags"], report["doubtful"], report["mayo_class"]) == (True, True, None)
    complete_result = renalkit.measure_mask(ct.scan, label, kidney_values=all_values, **PATIENT)
    assert np.array_equal(complete_result.mask.voxels, ct.label.voxels)
    assert complete_result.report["flags"] == []


def test_read_label_notes_adjacent_organ_without_flagging_it(ct):
    label = ct.label.voxels.copy()
    x, y, z = find_nonzero_indices(label == 1).max(axis=0)
    label[max(x - 50, 0) : x + 5, max(y - 60, 0) : y + 5, z + 1 :] = 5
    loaded = read_label(label, ct.scan, ReadOptions(kidney_values="1,2"))
    assert (loaded.embedded_segments, loaded.mask.notes) == ((), ("Not counted as kidney: value 5.",))


def test_read_kidneys_does_not_split_one_side_into_two_kidneys(ct, masks):
    is_below_mean_x = np.indices(ct.label.grid.shape)[0] < find_nonzero_indices(masks["right"])[:, 0].mean()
    label = masks["right"] * np.where(is_below_mean_x, 1, 2)
    with pytest.raises(InputError, match="do not lie one on each side"):
        read_kidneys(label, ct.scan)
    assert np.array_equal(read_kidneys(label, ct.scan, ReadOptions(kidney_values="1,2")).voxels, masks["right"])


def test_read_kidneys_merges_per_organ_files(tmp_path, ct, masks):
    for name, mask_key in {"kidney_right": "right", "kidney_left": "left", "liver": "fat"}.items():
        save_image(tmp_path / f"{name}.nii.gz", ct.label.replace_voxels(masks[mask_key].astype(np.uint8)))
    assert np.array_equal(read_kidneys(tmp_path, ct.scan).voxels, ct.label.voxels)


@pytest.mark.parametrize("is_sheared", [True, False])
def test_exported_mask_aligns_in_itk_when_qform_and_sform_differ(tmp_path, ct, is_sheared):
    sform = ct.scan.affine.copy()
    sform[1, 2 if is_sheared else 3] += 0.9 if is_sheared else 25
    nifti = nibabel.Nifti1Image(ct.scan.voxels, sform)
    nifti.header.set_qform(ct.scan.affine, 1)
    nifti.header.set_sform(sform, 1 if is_sheared else 2)
    nifti.to_filename(scan_path := tmp_path / "scan.nii")
    renalkit.measure_mask(scan_path, ct.label.voxels, tmp_path / "out", also="seg.nrrd")
    for name in ("kidneys.nii.gz", "kidneys.seg.nrrd"):
        resampled = sitk.Resample(
            sitk.ReadImage(tmp_path / "out" / name),
            sitk.ReadImage(scan_path),
            sitk.Transform(),
            sitk.sitkNearestNeighbor,
        )
        assert np.array_equal(sitk.GetArrayFromImage(resampled).T, ct.label.voxels)
        sitk.WriteImage(resampled, tmp_path / "saved.nii")
        assert np.array_equal(renalkit.measure_mask(scan_path, tmp_path / "saved.nii").mask.voxels, ct.label.voxels)


def test_measure_mask_flags_unknown_segment_that_may_be_kidney(tmp_path, ct, masks):
    with_embedded_segment = {
        "right kidney": masks["right"] & ~masks["right cyst"],
        "left kidney": masks["left"],
        "Blase": masks["right cyst"],
    }
    with_unnamed_segment = {"right kidney": masks["right"], "Segment_1": masks["left"]}
    for segments in (with_embedded_segment, with_unnamed_segment):
        assert (
            "left_out"
            in renalkit.measure_mask(ct.scan, write_layered_nrrd(tmp_path / "a.seg.nrrd", ct.scan, segments)).report[
                "flags"
            ]
        )


def test_read_kidneys_merges_chained_cysts_in_any_order(tmp_path, ct, masks):
    outer_cyst = masks["right"] & (
        np.indices(ct.label.grid.shape)[2] > find_nonzero_indices(masks["right"])[:, 2].max() - 4
    )
    segments = {
        "cyst 1": outer_cyst,
        "cyst 2": masks["right cyst"] & ~outer_cyst,
        "kidney": masks["right"] & ~masks["right cyst"],
    }
    assert np.array_equal(
        read_kidneys(write_layered_nrrd(tmp_path / "a.seg.nrrd", ct.scan, segments), ct.scan).voxels, masks["right"]
    )


def test_measure_mask_omits_mayo_class_for_parenchyma_segments(tmp_path, ct, masks):
    path = write_layered_nrrd(
        tmp_path / "a.seg.nrrd", ct.scan, {f"{side} renal parenchyma": masks[side] for side in ("right", "left")}
    )
    report = renalkit.measure_mask(ct.scan, path, **PATIENT).report
    assert (report["volume_of"], report["mayo_class"]) == ("parenchyma", None)


@pytest.mark.parametrize(
    ("expected_category", "names"),
    [
        (
            SegmentCategory.KIDNEY,
            ["Riñón derecho", "Правая почка", "左腎", "右肾", "좌측 신장", "Rechte Niere", "left kidney ✓"],
        ),
        (
            SegmentCategory.UNKNOWN,
            ["Селезёнка", "脾臓", "左副腎", "Σπλήνας", "??????", "Segment \ufffd", "kidney опухоль"],
        ),
        (SegmentCategory.UNKNOWN, ["Pôle du rein droit", "Киста почки", "Grasa riñón izquierdo"]),
        (SegmentCategory.KIDNEY, ["Niere_li", "Rein_D", "Rinon_izq", "Niere links gesamt", "Left kidney (Bjørn)"]),
    ],
)
def test_classify_segment_name_accepts_only_recognised_non_english_names(expected_category, names):
    assert [classify_segment_name(name) for name in names] == [expected_category] * len(names)


@pytest.mark.parametrize("kidney_name", ["Правая почка", "Riñón derecho"])
def test_read_kidneys_decodes_utf_8_segment_names(tmp_path, ct, masks, kidney_name):
    path = write_layered_nrrd(tmp_path / "a.seg.nrrd", ct.scan, {"FIRST": masks["right"], "SECOND": masks["left"]})
    header, _, data = path.read_bytes().partition(b"\n\n")
    header = header.replace(b"FIRST", kidney_name.encode()).replace(b"SECOND", "Селезёнка".encode())
    path.write_bytes(header + b"\n\n" + data)
    mask = read_kidneys(path, ct.scan)
    assert np.array_equal(mask.voxels, masks["right"])
    assert "Селезёнка" in mask.notes[-1]
