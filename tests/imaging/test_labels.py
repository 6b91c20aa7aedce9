from dataclasses import replace

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from renalkit import InputError, read_image
from renalkit.imaging.io.dicom.segmentation import write_segmentation
from renalkit.imaging.io.nrrd_io import write_slicer_segmentation
from renalkit.imaging.labels import read_kidneys
from renalkit.options.groups import ReadOptions
from tests.helpers import reorder_axes, save_image, write_dicom


def translate_image(image, shift_mm):
    affine = image.affine.copy()
    affine[0, 3] += shift_mm
    return replace(image, affine=affine, name="the label")


@pytest.mark.parametrize("label_values", [[0, 1.0, 2.0], [0, 255, 255], [0, 1, 1], [0, 2, 1], [0, 7, 3]])
def test_read_kidneys_assigns_sides_by_position_and_notes_remapping(ct, label_values):
    label = read_kidneys(ct.label.replace_voxels(np.array(label_values)[ct.label.voxels]), ct.scan)
    assert np.array_equal(label.voxels, ct.label.voxels)
    assert bool(label.notes) == (label_values != [0, 1, 2])


def test_read_kidneys_assigns_side_of_single_kidney_by_midline(ct):
    assert read_kidneys((ct.label.voxels == 2).astype(np.uint8), ct.scan).voxels.max() == 2


def test_read_kidneys_requires_kidney_values_for_multi_organ_label(ct):
    voxels = np.array([0, 4, 3], np.uint8)[ct.label.voxels]
    voxels[:3, :3, :3] = 1
    with pytest.raises(InputError, match="--kidney-values"):
        read_kidneys(voxels, ct.scan)
    assert np.array_equal(read_kidneys(voxels, ct.scan, ReadOptions(kidney_values=(4, 3))).voxels, ct.label.voxels)


def test_read_kidneys_accepts_affine_rounding_and_rejects_shift(ct):
    assert np.array_equal(read_kidneys(translate_image(ct.label, 0.004), ct.scan).voxels, ct.label.voxels)
    with pytest.raises(InputError, match=r"the label is not on the grid of the simulated CT.*20\.0 mm off"):
        read_kidneys(translate_image(ct.label, 20), ct.scan)


def test_slicer_segmentation_aligns_with_nifti_in_itk(tmp_path, ct):
    mask = reorder_axes(ct.label, (2, 0, 1), (1, -1, 1))
    write_slicer_segmentation(tmp_path / "a.seg.nrrd", mask)
    segmentation, nifti = (
        sitk.ReadImage(tmp_path / "a.seg.nrrd"),
        sitk.ReadImage(save_image(tmp_path / "a.nii", ct.label)),
    )
    assert np.array_equal(
        sitk.GetArrayFromImage(sitk.Resample(segmentation, nifti, sitk.Transform(), sitk.sitkNearestNeighbor)).T,
        ct.label.voxels,
    )
    assert segmentation.GetMetaData("Segment1_Name") == "left kidney"
    assert np.array_equal(read_kidneys(tmp_path / "a.seg.nrrd", ct.scan).voxels, ct.label.voxels)


def test_read_kidneys_rejects_segment_names_that_contradict_position(tmp_path, ct):
    write_slicer_segmentation(
        tmp_path / "a.seg.nrrd", ct.label.replace_voxels(np.array([0, 2, 1], np.uint8)[ct.label.voxels])
    )
    with pytest.raises(InputError, match="lies on the other side"):
        read_kidneys(tmp_path / "a.seg.nrrd", ct.scan)


def test_dicom_seg_aligns_with_source_images(tmp_path, ct):
    paths = write_dicom(tmp_path / "ct", ct.scan)
    scan = read_image(tmp_path / "ct")
    write_segmentation(tmp_path / "seg.dcm", replace(ct.label, affine=scan.affine), scan.files, "SEMIAUTOMATIC")
    assert np.array_equal(read_kidneys(tmp_path / "seg.dcm", scan).voxels, ct.label.voxels)

    # Independent check with pydicom: match each SEG frame to its source slice by ImagePositionPatient.
    dataset = pydicom.dcmread(tmp_path / "seg.dcm")
    sources = [pydicom.dcmread(paths[0, index], stop_before_pixels=True) for index in range(len(paths))]
    reconstructed = np.zeros_like(ct.label.voxels)
    for groups, pixels in zip(dataset.PerFrameFunctionalGroupsSequence, dataset.pixel_array, strict=True):
        position = groups.PlanePositionSequence[0].ImagePositionPatient
        (index,) = [index for index, source in enumerate(sources) if np.allclose(source.ImagePositionPatient, position)]
        assert (
            groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
            == sources[index].SOPInstanceUID
        )
        reconstructed[..., index][pixels.T > 0] = groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber
    assert np.array_equal(reconstructed, ct.label.voxels)
    left_kidney_code = (
        highdicom.seg.segread(tmp_path / "seg.dcm").get_segment_description(2).SegmentedPropertyTypeCodeSequence[0]
    )
    assert (left_kidney_code.CodeValue, left_kidney_code.SegmentedPropertyTypeModifierCodeSequence[0].CodeValue) == (
        "64033007",
        "7771000",
    )
