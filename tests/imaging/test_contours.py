"""Tests of reading masks and outlines stored as contours, on a different grid, or with a time axis."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from pydicom.uid import ExplicitVRLittleEndian, RTStructureSetStorage, generate_uid
from scipy import ndimage
from skimage.measure import find_contours

from renalkit import Image, InputError
from renalkit.imaging.geometry import LPS_TO_RAS, find_bounding_box
from renalkit.imaging.io.contours import rasterize_contours
from renalkit.imaging.io.dicom.segmentation import write_segmentation
from renalkit.imaging.io.nrrd_io import write_slicer_segmentation
from renalkit.imaging.labels import read_kidneys, read_label
from renalkit.options.groups import ReadOptions
from renalkit.pipeline.guidance import load_guidance
from tests.helpers import compute_dice, save_image, write_dicom


def extract_contours_lps(label, side, slice_index):
    contours = find_contours(np.pad(label.voxels[..., slice_index] == side, 1), 0.5)
    return [
        apply_affine(LPS_TO_RAS @ label.affine, np.insert(contour - 1, 2, slice_index, axis=1)) for contour in contours
    ]


def build_dataset(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset


def write_structures(path, structures):
    structure_set = build_dataset(SOPClassUID=RTStructureSetStorage, SOPInstanceUID=generate_uid(), Modality="RTSTRUCT")
    structure_set.file_meta = pydicom.dataset.FileMetaDataset(build_dataset(TransferSyntaxUID=ExplicitVRLittleEndian))
    structure_set.StructureSetROISequence, structure_set.ROIContourSequence = [], []
    for roi_number, (name, contours) in enumerate(structures.items(), start=11):
        structure_set.StructureSetROISequence.append(
            build_dataset(ROINumber=roi_number, ROIName=name, ReferencedFrameOfReferenceUID="1.2")
        )
        contour_items = [
            build_dataset(ContourGeometricType="CLOSED_PLANAR", ContourData=contour.round(3).ravel().tolist())
            for contour in contours
        ]
        structure_set.ROIContourSequence.append(
            build_dataset(ReferencedROINumber=roi_number, ContourSequence=contour_items)
        )
    structure_set.save_as(path, enforce_file_format=True)
    return path


def build_kidney_structures(label):
    slice_indices = range(label.grid.shape[2])
    return {
        name: [contour for index in slice_indices for contour in extract_contours_lps(label, side, index)]
        for side, name in ((1, "Kidney_R"), (2, "Kidney_L"))
    }


def test_read_kidneys_preserves_holes_in_rtstruct(tmp_path, ct):
    label = ct.label.replace_voxels(ct.label.voxels.copy())
    x, y, z = np.argwhere(label.voxels == 1).mean(axis=0).astype(int)
    label.voxels[x - 3 : x + 3, y - 3 : y + 3, z], label.voxels[x - 1 : x + 1, y - 1 : y + 1, z] = 1, 0
    structures = build_kidney_structures(label)
    path = write_structures(tmp_path / "rs", structures | {"Couch": [structures["Kidney_R"][0] + 900]})
    loaded = read_kidneys(path, ct.scan)
    assert np.array_equal(loaded.voxels, label.voxels)
    assert "Couch" in loaded.notes[-1]


def test_read_kidneys_excludes_rtstruct_margins_and_rejects_duplicates(tmp_path, ct):
    structures = build_kidney_structures(ct.label)
    dilated_contours = build_kidney_structures(ct.label.replace_voxels(ndimage.maximum_filter(ct.label.voxels, 3)))[
        "Kidney_L"
    ]
    path = write_structures(
        tmp_path / "rs", structures | dict.fromkeys(("PTV_Kidney_L", "Kidney_L+5mm", "BODY"), dilated_contours)
    )
    assert np.array_equal(read_kidneys(tmp_path, ct.scan).voxels, ct.label.voxels)
    write_structures(path, structures | {"Kidney_L_old": dilated_contours})
    with pytest.raises(InputError, match=r"two versions.*--kidney-values \(11 for 'Kidney_R', 12 for"):
        read_kidneys(path, ct.scan)
    assert np.array_equal(read_kidneys(path, ct.scan, ReadOptions(kidney_values="11,12")).voxels, ct.label.voxels)


def test_read_label_reports_unknown_embedded_segment_in_zip(tmp_path, ct):
    core = ndimage.binary_erosion(ct.label.voxels == 2, iterations=2)
    masks = {"kidney_right": ct.label.voxels == 1, "kidney_left": (ct.label.voxels == 2) & ~core, "necrosis": core}
    (tmp_path / "organs").mkdir()
    for name, mask in masks.items():
        save_image(tmp_path / "organs" / f"{name}.nii", ct.label.replace_voxels(mask.astype(np.uint8)))
    loaded = read_label(shutil.make_archive(tmp_path / "organs", "zip", tmp_path / "organs"), ct.scan)
    assert [title for title, _ in loaded.embedded_segments] == ["'necrosis'"]


def test_read_kidneys_rejects_rtstruct_of_different_scan(tmp_path, ct):
    structures = build_kidney_structures(ct.label)
    with pytest.raises(InputError, match="another study"):
        read_kidneys(write_structures(tmp_path / "rs", structures), replace(ct.scan, frame_of_reference="1.3"))
    shifted_structures = {name: [contour + 500 for contour in contours] for name, contours in structures.items()}
    with pytest.raises(InputError, match="lies outside"):
        read_kidneys(write_structures(tmp_path / "rs", shifted_structures), ct.scan)


@pytest.mark.parametrize(
    ("names", "coordinate_system"), [(("CC", "CC_1"), "LPS"), (("right kidney", "left kidney"), "RAS")]
)
def test_read_kidneys_reads_slicer_closed_curves_as_outlines(tmp_path, ct, names, coordinate_system):
    middle_indices = {side: int(np.argwhere(ct.label.voxels == side)[:, 2].mean()) for side in (1, 2)}
    for (side, index), name in zip(middle_indices.items(), names, strict=True):
        points = max(extract_contours_lps(ct.label, side, index), key=len)[:-1:4] * (
            [-1, -1, 1] if coordinate_system == "RAS" else 1
        )
        curve = {
            "type": "ClosedCurve",
            "coordinateSystem": coordinate_system,
            "controlPoints": [{"position": point} for point in points.tolist()],
        }
        (tmp_path / f"{name}.mrk.json").write_text(json.dumps({"markups": [curve]}))
    loaded = read_kidneys(tmp_path, ct.scan)
    for side, index in middle_indices.items():
        assert compute_dice(loaded.voxels[..., index] == side, ct.label.voxels[..., index] == side) > 0.93
    assert set(load_guidance(tmp_path, ct.scan).outlines) == {1, 2}


def upsample_image(image, factor):
    voxels = image.voxels.repeat(factor, 0).repeat(factor, 1).repeat(factor, 2)
    return Image(voxels, image.affine @ from_matvec(np.eye(3) / factor, [(1 / factor - 1) / 2] * 3), name="fine")


@pytest.mark.parametrize("factor", [2, 3])
def test_read_kidneys_resamples_finer_mask_with_note(tmp_path, ct, factor):
    upsampled = upsample_image(ct.label, factor)
    write_slicer_segmentation(tmp_path / "a.seg.nrrd", upsampled.crop(find_bounding_box(upsampled.voxels, 1)))
    for source in (upsampled, tmp_path / "a.seg.nrrd"):
        loaded = read_kidneys(source, ct.scan)
        assert np.array_equal(loaded.voxels, ct.label.voxels)
        assert "resampled" in loaded.notes[0]


def test_read_kidneys_resamples_seg_only_in_same_frame_of_reference(tmp_path, ct):
    dicom_paths = list(write_dicom(tmp_path / "thick", ct.scan, FrameOfReferenceUID="1.2").values())
    write_segmentation(tmp_path / "seg.dcm", ct.label, dicom_paths, "AUTOMATIC")
    loaded = read_kidneys(tmp_path / "seg.dcm", replace(upsample_image(ct.scan, 2), frame_of_reference="1.2"))
    assert np.array_equal(loaded.voxels, upsample_image(ct.label, 2).voxels)
    assert "resampled" in loaded.notes[0]
    with pytest.raises(InputError, match="not on the grid"):
        read_kidneys(tmp_path / "seg.dcm", replace(upsample_image(ct.scan, 2), frame_of_reference="1.3"))


def test_read_kidneys_resamples_coarser_mask(ct):
    scan = upsample_image(ct.scan, 2)
    assert np.array_equal(read_kidneys(ct.label, scan).voxels, upsample_image(ct.label, 2).voxels)


@pytest.mark.parametrize("erased_slice_offset", [0, 1])
def test_read_kidneys_preserves_single_slice_outline_when_downsampling(ct, erased_slice_offset):
    upsampled = upsample_image(ct.outline, 2)
    upsampled.voxels[..., erased_slice_offset::2] = 0
    assert np.array_equal(read_kidneys(upsampled, ct.scan).voxels, ct.outline.voxels)


@pytest.mark.parametrize("transform", [from_matvec(np.eye(3), [3.5, 0, 0]), np.diag([0.87, 0.87, 0.87, 1])])
def test_read_kidneys_rejects_shifted_or_scaled_finer_mask(ct, transform):
    upsampled = upsample_image(ct.label, 2)
    with pytest.raises(InputError, match="not on the grid"):
        read_kidneys(replace(upsampled, affine=upsampled.affine @ transform), ct.scan)


def test_read_kidneys_accepts_4d_mask_only_if_nonempty_frames_match(tmp_path, ct):
    voxels = ct.label.voxels
    for frames in ([voxels] * 3, [0 * voxels, voxels]):
        save_image(tmp_path / "a.nii", ct.label.replace_voxels(np.stack(frames)))
        assert np.array_equal(read_kidneys(tmp_path / "a.nii", ct.scan).voxels, voxels)
    with pytest.raises(InputError, match="frames differ"):
        read_kidneys(ct.label.replace_voxels(np.stack([voxels, voxels[::-1]])), ct.scan)


@given(st.integers(0, 2**31), st.sampled_from([2, 6]))
def test_rasterize_contours_recovers_mask_from_boundary_pixel_centres(seed, decimal_count):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(40, 31)), 1.5)
    expected = np.pad(field > 0, 1)[..., None] & (np.arange(3) == 1)
    scan = Image(expected, from_matvec(np.diag([-0.7031, 0.8594, 3]), [171.3, -93.17, 20]))
    contours = find_contours(expected[..., 1], 0.999, fully_connected="high")
    contours_mm = [
        scan.grid.to_world(np.insert(np.rint(contour[:-1]), 2, 1, axis=1)).round(decimal_count) for contour in contours
    ]
    assert np.array_equal(rasterize_contours(contours_mm, scan, "test"), expected)
