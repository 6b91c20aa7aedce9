"""Tests that default or inconsistent header values are rejected or reported as unknown."""

import json

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk

import renalkit
from renalkit import InputError
from tests.helpers import AFFINE, make_noise_image


def write_series(path, step_s, sidecar=None):
    image = nibabel.Nifti1Image(np.moveaxis(make_noise_image(4).voxels, 0, -1), AFFINE)
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = step_s
    nibabel.save(image, path)
    if sidecar:
        path.with_suffix(".json").write_text(json.dumps(sidecar))
    return path


def test_default_time_step_of_itk_is_unknown(tmp_path):
    volumes = [sitk.GetImageFromArray(frame.T) for frame in make_noise_image(4).voxels]
    sitk.WriteImage(sitk.JoinSeries(volumes), tmp_path / "a.nii")
    assert renalkit.info(tmp_path / "a.nii")["frame_times_s"] is None
    with pytest.raises(InputError, match="--frame-times"):
        renalkit.segment(tmp_path / "a.nii")
    assert renalkit.info(tmp_path / "a.nii", frame_times=1)["frame_times_s"] == [0, 1, 2, 3]


def test_default_time_step_of_nibabel_image_is_unknown(tmp_path):
    image = nibabel.load(write_series(tmp_path / "a.nii", 1))
    with pytest.raises(InputError, match="--frame-times"):
        renalkit.segment(nibabel.Nifti1Image(image.get_fdata(), image.affine, image.header))


def test_default_index_of_slicer_sequence_is_unknown(tmp_path):
    header = {"space": "RAS", "space directions": np.vstack([[np.nan] * 3, AFFINE[:3, :3].T])}
    header |= {"labels": ["time", "", "", ""], "axis 0 index values": "0 1 2 3"}
    nrrd.write(str(tmp_path / "a.seq.nrrd"), make_noise_image(4).voxels, header)
    assert renalkit.info(tmp_path / "a.seq.nrrd")["frame_times_s"] is None


@pytest.mark.parametrize(
    ("header_step_s", "sidecar", "expected_step_s"),
    [
        (0.15, {"RepetitionTime": 0.15, "ScanningSequence": "GR"}, None),
        (3.7, {"RepetitionTime": 0.0037}, None),
        (0.15, {"RepetitionTime": 0.15, "RepetitionTimeExcitation": 0.15}, None),
        (2.5, {"RepetitionTime": 0.0037}, 2.5),
        (0, {"RepetitionTime": 2.5, "RepetitionTimeExcitation": 0.0037}, 2.5),
        (0.5, {"RepetitionTime": 0.5, "ScanningSequence": "EP"}, 0.5),
    ],
)
def test_repetition_time_is_frame_step_only_if_sidecar_implies_it(tmp_path, header_step_s, sidecar, expected_step_s):
    times_s = renalkit.info(write_series(tmp_path / "a.nii", header_step_s, sidecar))["frame_times_s"]
    assert (times_s and times_s[1]) == expected_step_s


def write_with_sform(path, sform, qform_code=1):
    image = nibabel.Nifti1Image(make_noise_image().voxels, None)
    image.set_qform(AFFINE, qform_code)
    image.header.set_sform(sform, 2)
    nibabel.save(nibabel.Nifti1Image(image.dataobj, None, image.header), path)
    return path


@pytest.mark.parametrize("qform_code", [0, 1])
def test_scaled_sform_is_rejected_with_both_spacings(tmp_path, qform_code):
    path = write_with_sform(tmp_path / "a.nii", np.diag([0.8, 0.8, 0.8, 1]) @ AFFINE, qform_code)
    with pytest.raises(InputError, match=r"1\.2 x 1\.6 x 2\.4 by its sform, but 1\.5 x 2 x 3 by its pixdim"):
        renalkit.read_image(path)
    assert renalkit.info(path, orientation="LPS")["spacing_mm"] == [1.5, 2, 3]


def test_sheared_sform_with_perpendicular_pixdim_is_read(tmp_path):
    sheared = AFFINE.copy()
    sheared[1, 2] = 1.5
    assert renalkit.read_image(write_with_sform(tmp_path / "a.nii", sheared)).affine == pytest.approx(sheared)


@pytest.mark.parametrize(
    ("field", "is_oriented"),
    [
        ("CenterOfRotation = 0 0 0", False),
        ("Comment = no TransformMatrix", False),
        ("Rotation = 1 0 0 0 1 0 0 0 1", True),
    ],
)
def test_metaimage_orientation_requires_direction_field(tmp_path, field, is_oriented):
    lines = ["ObjectType = Image", "NDims = 3", field, "ElementSpacing = 1 2 3", "DimSize = 3 4 5"]
    lines += ["ElementType = MET_UCHAR", "ElementDataFile = LOCAL", ""]
    (tmp_path / "a.mha").write_bytes("\n".join(lines).encode() + bytes(60))
    assert renalkit.info(tmp_path / "a.mha")["orientation"] == ("LPS" if is_oriented else None)
