import json

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk

import renalkit
from renalkit import InputError, read_image
from renalkit.imaging.io.nifti import write_nifti
from renalkit.options.groups import ReadOptions
from tests.helpers import AFFINE, make_noise_image, save_image


def write_series_file(path, time_step, time_unit="sec", shape=(7, 6, 5, 5)):
    image = nibabel.Nifti1Image(np.arange(np.prod(shape), dtype=np.int16).reshape(shape), AFFINE)
    image.header["pixdim"][4] = time_step
    image.header.set_xyzt_units("mm", time_unit)
    image.to_filename(path)
    return path


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".nhdr", ".mha", ".mhd"])
def test_read_image_reads_itk_formats_identically(tmp_path, suffix):
    image = make_noise_image()
    sitk.WriteImage(sitk.ReadImage(save_image(tmp_path / "a.nii.gz", image)), tmp_path / f"b{suffix}")
    loaded = read_image(tmp_path / f"b{suffix}")
    assert np.array_equal(loaded.voxels, image.voxels)
    assert np.allclose(loaded.affine, image.affine)


@pytest.mark.parametrize("has_conflicting_affines", [False, True])
def test_read_image_requires_orientation_option_when_sides_are_unknown(tmp_path, has_conflicting_affines):
    image = nibabel.Nifti1Image(make_noise_image().voxels, None)
    if has_conflicting_affines:
        image.set_qform(AFFINE, 1)
        image.set_sform(np.diag([-1, 1, 1, 1]) @ AFFINE, 1)
    image.to_filename(tmp_path / "a.nii")
    with pytest.raises(InputError, match="sides are unknown"):
        read_image(tmp_path / "a.nii")
    assert nibabel.aff2axcodes(read_image(tmp_path / "a.nii", ReadOptions("lps")).affine) == tuple("LPS")


def test_write_nifti_with_shear_is_readable_by_itk(tmp_path):
    sheared = AFFINE.copy()
    sheared[1, 2] = 0.6
    write_nifti(tmp_path / "a.nii.gz", make_noise_image().voxels, sheared)
    assert sitk.ReadImage(tmp_path / "a.nii.gz").GetSize() == (7, 6, 5)
    assert np.allclose(read_image(tmp_path / "a.nii.gz").affine, sheared)


@pytest.mark.parametrize(
    ("time_step", "time_unit", "expected_s"),
    [(3.3, "sec", 3.3), (3300, "msec", 3.3), (0, "sec", None), (4, "msec", None), (1, "unknown", None)],
)
def test_info_uses_header_time_step_only_if_valid(tmp_path, time_step, time_unit, expected_s):
    times_s = renalkit.info(write_series_file(tmp_path / "a.nii", time_step, time_unit))["frame_times_s"]
    assert (times_s and times_s[1]) == expected_s


def test_read_image_reads_time_from_fifth_axis(tmp_path):
    image = read_image(write_series_file(tmp_path / "a.nii", 2, shape=(7, 6, 5, 1, 4)))
    assert np.array_equal(image.voxels[3], np.arange(840).reshape(7, 6, 5, 4)[..., 3])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_info_reads_nonuniform_times_from_windows_encoded_sidecar(tmp_path, encoding):
    (tmp_path / "a.json").write_text(json.dumps({"frame_times_s": [5, 7, 10, 20, 50], "TR_s": "0,004"}), encoding)
    metadata = renalkit.info(write_series_file(tmp_path / "a.nii.gz", 1))
    assert (metadata["frame_times_s"], metadata["tr_s"]) == ([0, 2, 5, 15, 45], 0.004)


@pytest.mark.parametrize("text", ["0,2.5,5,9,20", "0 2,5 5 9 20", "time_s\r\n0\r\n2,5\r\n5\r\n9\r\n20\r\n"])
def test_info_reads_frame_times_from_text_file(tmp_path, text):
    (tmp_path / "t.txt").write_text(text)
    assert renalkit.info(write_series_file(tmp_path / "a.nii", 0), frame_times=str(tmp_path / "t.txt"))[
        "frame_times_s"
    ] == [
        0,
        2.5,
        5,
        9,
        20,
    ]


@pytest.mark.parametrize(
    ("frame_times", "expected_message"),
    [("0 1 2", "3 frame times for 5"), ("0 2 1 3 4", "do not rise"), ("3300", "milliseconds")],
)
def test_info_rejects_invalid_frame_times(tmp_path, frame_times, expected_message):
    with pytest.raises(InputError, match=expected_message):
        renalkit.info(write_series_file(tmp_path / "a.nii", 0), frame_times=frame_times)


def test_read_image_reads_slicer_sequence_with_leading_time_axis(tmp_path):
    series = make_noise_image(5)
    header = {
        "space": "right-anterior-superior",
        "space directions": np.vstack([[np.nan] * 3, AFFINE[:3, :3].T]),
        "space origin": AFFINE[:3, 3],
        "kinds": ["list", "domain", "domain", "domain"],
        "labels": ["time", "", "", ""],
        "axis 0 index values": "0 2 4 9 30",
    }
    nrrd.write(str(tmp_path / "a.seq.nrrd"), series.voxels, header)
    loaded = read_image(tmp_path / "a.seq.nrrd")
    assert np.array_equal(loaded.voxels, series.voxels)
    assert loaded.frame_times_s.tolist() == [0, 2, 4, 9, 30]


def test_read_image_sorts_frame_files_numerically(tmp_path):
    series = make_noise_image(11)
    for frame_index, frame in enumerate(series.voxels):
        write_nifti(tmp_path / f"frame{frame_index}.nii.gz", frame, series.affine)
    assert np.array_equal(read_image(tmp_path, ReadOptions(frame_times=2)).voxels, series.voxels)


@pytest.mark.parametrize("retained_fraction", [0, 0.2, 0.9])
@pytest.mark.parametrize("file_name", ["a.nii", "a.nii.gz", "a.nrrd"])
def test_read_image_reports_truncated_file(tmp_path, file_name, retained_fraction):
    sitk.WriteImage(sitk.GetImageFromArray(make_noise_image(shape=(20, 20, 20)).voxels), tmp_path / file_name)
    content = (tmp_path / file_name).read_bytes()
    (tmp_path / file_name).write_bytes(content[: int(retained_fraction * len(content))])
    with pytest.raises(InputError, match=file_name):
        read_image(tmp_path / file_name)


@pytest.mark.parametrize(
    ("shape", "exceeds_limit"), [((30_000,) * 3, True), ((512, 512, 2000), False), ((256, 256, 96, 300), False)]
)
def test_read_image_checks_size_limit_from_header(tmp_path, shape, exceeds_limit):
    header = nibabel.Nifti1Image(np.zeros((1, 1, 1), np.int16), np.eye(4)).header
    header.set_data_shape(shape)
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(InputError, match="past the limit" if exceeds_limit else "more than the file can hold"):
        read_image(tmp_path / "a.nii")


@pytest.mark.parametrize(
    ("directory", "shape", "frame_count", "step_s"),
    [
        ("ge_renal_dce", [512, 512, 1], 20, 1.47),
        ("ct_series", [512, 512, 24], 1, None),
        ("siemens_folder_per_frame", [3], 3, 2.9875),
        ("dcm2niix_4d", [3], 3, 2.9875),
        ("slicer_multivolume", [9, 12, 1], 60, 4.27),
    ],
)
def test_read_image_recovers_shape_and_timing_of_scanner_exports(real_data, directory, shape, frame_count, step_s):
    image = read_image(real_data / "scanner_exports" / directory)
    assert (list(image.grid.shape[-len(shape) :]), image.frames) == (shape, frame_count)
    if step_s:
        assert np.diff(image.frame_times_s).mean() == pytest.approx(step_s, abs=0.02)
    else:
        assert image.grid.spacing_mm[2] == pytest.approx(2)


def test_enhanced_dicom_matches_its_nifti(real_data):
    directory = real_data / "scanner_exports" / "siemens_enhanced"
    dicom, nifti = read_image(directory).to_canonical(), read_image(next(directory.rglob("*.nii*"))).to_canonical()
    assert np.array_equal(dicom.voxels, nifti.voxels)
    assert np.allclose(dicom.affine, nifti.affine, atol=0.01)


def test_read_image_rejects_two_images_per_time_point(real_data):
    with pytest.raises(InputError, match="not a plain dynamic series"):
        read_image(real_data / "scanner_exports" / "philips_two_per_time")
