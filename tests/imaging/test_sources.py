"""Tests of reading scans in the layouts that archives, scanners and converters produce."""

import re
import resource
import shutil
import struct
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK

from renalkit import InputError, read_image
from renalkit.imaging.geometry import LPS_TO_RAS
from renalkit.imaging.io import archives
from renalkit.imaging.io.reader import list_associated_files
from renalkit.options.groups import ReadOptions
from renalkit.pipeline.scan_loading import load_scan
from tests.helpers import make_noise_image, write_dicom

SHARED_SERIES_TAGS = {"SeriesInstanceUID": "1.2.3"}


def set_dicom_attributes(paths, **attributes):
    for path in paths:
        dataset = pydicom.dcmread(path)
        dataset.update(attributes)
        dataset.save_as(path)


def list_series_selectors(directory):
    with pytest.raises(InputError, match="--series") as error_info:
        read_image(directory)
    return re.findall(r"\n  (\S+):", str(error_info.value))


def make_ct_image(shape=(7, 6, 12)):
    scan = make_noise_image(shape=shape)
    return scan.replace_voxels(scan.voxels % 400 - 150)


def test_load_scan_selects_ct_phase_by_frame_option(tmp_path):
    phases = [make_ct_image(), make_ct_image().replace_voxels(make_ct_image().voxels + 7)]
    for phase_index, phase in enumerate(phases):
        write_dicom(tmp_path, phase, 36_000 + 45 * phase_index, AcquisitionNumber=phase_index, **SHARED_SERIES_TAGS)
    for scan_kind in ("ct", "dce"):
        with pytest.raises(InputError, match=r"2 phases of a CT. They start at 0, 45 s.*--frame 1 to 2"):
            load_scan(tmp_path, scan_kind)
    assert np.array_equal(load_scan(tmp_path, "ct", ReadOptions(frame="2")).voxels, phases[1].voxels)
    with pytest.raises(InputError, match="has 2 frame"):
        load_scan(tmp_path, "ct", ReadOptions(frame=3))


@pytest.mark.parametrize("offset_slices", [0, 0.5])
@pytest.mark.parametrize("has_acquisition_numbers", [True, False])
def test_read_image_lists_phases_with_different_slices_separately(tmp_path, offset_slices, has_acquisition_numbers):
    first_phase = make_ct_image()
    second_phase = first_phase.crop((slice(None), slice(None), slice(3, None)))
    second_phase.affine[:3, 3] += offset_slices * second_phase.affine[:3, 2]
    for phase_index, phase in enumerate((first_phase, second_phase)):
        write_dicom(
            tmp_path,
            phase,
            60 * phase_index,
            AcquisitionNumber=phase_index * has_acquisition_numbers,
            **SHARED_SERIES_TAGS,
        )
    selectors = list_series_selectors(tmp_path)
    assert [read_image(tmp_path, ReadOptions(series=selector)).grid.shape[2] for selector in selectors] == [12, 9]


def test_read_image_lists_offset_mri_series_separately(tmp_path):
    for series_index in range(3):
        scan = make_ct_image()
        scan.affine[:3, 3] += series_index / 3 * scan.affine[:3, 2]
        write_dicom(tmp_path, scan, Modality="MR", StudyInstanceUID="1.2", SeriesNumber=series_index + 4)
    assert list_series_selectors(tmp_path) == ["4", "5", "6"]


def test_read_image_ignores_error_in_unselected_series(tmp_path):
    write_dicom(tmp_path, make_ct_image())
    write_dicom(tmp_path, make_ct_image(), SeriesNumber=9, PixelSpacing=[1])
    assert read_image(tmp_path, ReadOptions(series="3")).grid.shape == make_ct_image().grid.shape
    for series in (None, "9"):
        with pytest.raises(InputError, match="PixelSpacing"):
            read_image(tmp_path, ReadOptions(series=series))


def test_read_image_merges_contiguous_acquisitions(tmp_path):
    paths = write_dicom(tmp_path, make_ct_image(), AcquisitionNumber=1)
    set_dicom_attributes([paths[0, index] for index in range(6, 12)], AcquisitionNumber=2)
    assert np.array_equal(read_image(tmp_path).voxels, make_ct_image().voxels)


@pytest.mark.parametrize(("expected_type", "other_types"), [("W", ["F", "IP", "OP"]), ("WATER", ["FAT"]), ("M", ["P"])])
@pytest.mark.parametrize("series_per_frame", [False, True])
def test_read_image_selects_water_and_magnitude_by_default(tmp_path, expected_type, other_types, series_per_frame):
    series = make_noise_image(4)
    for image_type in (expected_type, *other_types):
        image = series if image_type == expected_type else series.replace_voxels(series.voxels // 2)
        paths = write_dicom(tmp_path, image, ImageType=["DERIVED", "PRIMARY", image_type], StudyInstanceUID="1.2")
        for (frame, _), path in paths.items():
            set_dicom_attributes([path], SeriesInstanceUID=f"1.2.{3 + frame * series_per_frame}")
    loaded = read_image(tmp_path)
    assert np.array_equal(loaded.voxels, series.voxels)
    assert f"{expected_type} was read" in loaded.notes[0]


def test_read_image_lists_echoes_and_selects_by_suffix(tmp_path):
    series = make_noise_image(3)
    for echo_ms, divisor in ((1.2, 1), (2.4, 2)):
        write_dicom(tmp_path, series.replace_voxels(series.voxels // divisor), EchoTime=echo_ms, **SHARED_SERIES_TAGS)
    assert list_series_selectors(tmp_path) == ["3a", "3b"]
    assert np.array_equal(read_image(tmp_path, ReadOptions(series="3b")).voxels, series.voxels // 2)


def test_read_image_lists_outputs_and_selector_per_series(tmp_path):
    write_dicom(tmp_path, make_ct_image())
    write_dicom(tmp_path, make_noise_image(4))
    write_dicom(tmp_path, make_noise_image(4, (7, 6, 1)), SeriesNumber=9)
    with pytest.raises(InputError) as error_info:
        read_image(tmp_path)
    for expected_text in (
        "12 slices: volumes\n",
        "by 4 frames: volumes and GFR",
        "9: MR, 1 slices by 4 frames: nothing",
    ):
        assert expected_text in str(error_info.value)
    slice_counts = [
        read_image(tmp_path, ReadOptions(series=selector)).grid.shape[2] for selector in list_series_selectors(tmp_path)
    ]
    assert sorted(slice_counts) == [1, 5, 12]


@pytest.mark.parametrize("inconsistent_tags", [{"ImageType": ["DERIVED", "SECONDARY"]}, {"PixelSpacing": [9, 9]}])
def test_read_image_skips_image_inconsistent_with_series(tmp_path, inconsistent_tags):
    paths = write_dicom(tmp_path, make_ct_image(), ImageType=["ORIGINAL", "PRIMARY"])
    set_dicom_attributes([shutil.copy(paths[0, 4], tmp_path / "picture")], **inconsistent_tags)
    loaded = read_image(tmp_path)
    assert np.array_equal(loaded.voxels, make_ct_image().voxels)
    assert "picture" in loaded.notes[0]


@pytest.mark.parametrize(
    ("deleted_indices", "has_thick_slices", "is_readable"),
    [
        ([13, 15, 17, 19], True, True),
        ([13, 15, 17, 19], False, False),
        ([5], True, False),
        ([11, 13, 15, 17, 19], True, False),
        ([19], True, False),
    ],
)
def test_read_image_resamples_variable_spacing_and_rejects_missing_slice(
    tmp_path, deleted_indices, has_thick_slices, is_readable
):
    scan = make_noise_image(shape=(7, 6, 21))
    ramp = scan.replace_voxels(scan.voxels[..., :1] + 10 * np.arange(21))
    paths = write_dicom(tmp_path, ramp)
    set_dicom_attributes([paths[0, index] for index in range(13, 21) if has_thick_slices], SliceThickness=19.8)
    for index in deleted_indices:
        paths[0, index].unlink()
    if not is_readable:
        with pytest.raises(InputError, match="slice is missing"):
            read_image(tmp_path)
        return
    image = read_image(tmp_path)
    assert np.allclose(image.voxels, ramp.voxels, atol=0.01)
    assert np.allclose(image.affine, ramp.affine)
    assert "resampled" in image.notes[0]


@pytest.mark.parametrize(
    ("keyword", "valid_value", "malformed_value"),
    [
        ("AcquisitionDate", "20200202", "00000000"),
        ("StudyDate", "20200202", "XXXXXXXX"),
        ("PatientWeight", "71.125", "n/a   "),
        ("EchoTime", "1.2345", "1,2345"),
        ("SeriesNumber", "987654", "abcdef"),
        ("TriggerTime", "123456", "12\\456"),
    ],
)
def test_read_image_ignores_malformed_optional_tag(tmp_path, keyword, valid_value, malformed_value):
    series = make_noise_image(4)
    for path in write_dicom(tmp_path, series, **{keyword: valid_value}).values():
        prefix, _, suffix = path.read_bytes().partition(f"{len(valid_value):c}\0{valid_value}".encode())
        path.write_bytes(prefix + f"{len(valid_value):c}\0{malformed_value}".encode() + suffix)
    assert np.allclose(read_image(tmp_path).frame_times_s, series.frame_times_s)


def test_read_image_rejects_malformed_rescale_intercept(tmp_path):
    path = write_dicom(tmp_path, make_ct_image())[0, 3]
    path.write_bytes(path.read_bytes().replace(b"-1024.0", b"-1024,0"))
    with pytest.raises(InputError, match=f"{path.name}.*RescaleIntercept"):
        read_image(tmp_path)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"PatientSize": 1.72, "PatientWeight": 70, "StudyDate": "20240315"}, (1.72, 70, "2024-03-15")),
        ({"PatientSize": 172, "PatientWeight": 0, "StudyDate": "19000101"}, (1.72, None, None)),
    ],
)
def test_read_image_reads_patient_tags_and_ignores_placeholders(tmp_path, tags, expected):
    write_dicom(tmp_path, make_ct_image(), **tags)
    acquisition = read_image(tmp_path).acquisition
    assert (acquisition.height_m, acquisition.weight_kg, acquisition.date) == expected


def test_read_image_treats_zip_and_dicomdir_as_directory(tmp_path):
    paths = write_dicom(tmp_path / "disc" / "ct", make_ct_image())
    (tmp_path / "disc" / "DICOMDIR").write_bytes(b"")
    for source in (tmp_path / "disc" / "DICOMDIR", shutil.make_archive(tmp_path / "ct", "zip", tmp_path / "disc")):
        assert np.array_equal(read_image(source).voxels, make_ct_image().voxels)
    assert list_associated_files(tmp_path / "disc" / "DICOMDIR") == [tmp_path / "disc"]
    with pytest.raises(InputError, match="give its directory"):
        load_scan(paths[0, 0], "ct")
    paths[0, 1].write_bytes(paths[0, 1].read_bytes()[:-20])
    with pytest.raises(InputError, match=f"cut.zip/ct/{paths[0, 1].name}"):
        read_image(shutil.make_archive(tmp_path / "cut", "zip", tmp_path / "disc"))


def test_zip_extraction_stays_inside_temporary_directory_and_cleans_up(tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("../beside", "../../above", str(tmp_path / "absolute")):
            archive.writestr(name, "text")
    with pytest.raises(InputError, match="no image found"):
        read_image(tmp_path / "a.zip")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.zip", "scratch"]


@pytest.mark.parametrize("limit_name", ["MAX_MEMBERS", "MAX_UNCOMPRESSED_BYTES"])
def test_read_image_rejects_zip_over_limit_before_extraction(tmp_path, monkeypatch, limit_name):
    write_dicom(tmp_path / "ct", make_ct_image())
    path = shutil.make_archive(tmp_path / "ct", "zip", tmp_path / "ct")
    monkeypatch.setattr(archives, limit_name, 5)
    monkeypatch.delattr(zipfile.ZipFile, "extractall")
    with pytest.raises(InputError, match="past the limit"):
        read_image(path)


def write_directory_only_zip(path, member_count, size_bytes):
    """Write a ZIP with only a central directory: `member_count` entries that declare `size_bytes` uncompressed."""
    entry = struct.pack("<4s6H3L5H2L", b"PK\1\2", 20, 20, 0, 8, 0, 33, 0, 1, size_bytes, 1, 0, 0, 0, 0, 0, 0) + b"a"
    end_record = struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 2**16 - 1, 2**16 - 1, len(entry) * member_count, 0, 0)
    path.write_bytes(entry * member_count + end_record)
    return path


@pytest.mark.parametrize(("member_count", "size_bytes"), [(2_000_000, 1), (200_001, 1), (5, 2**32 - 2)])
def test_info_rejects_oversized_zip_within_memory_and_cpu_limits(tmp_path, member_count, size_bytes):
    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (600 * 2**20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    command = [
        sys.executable,
        "-m",
        "renalkit",
        "info",
        write_directory_only_zip(tmp_path / "a.zip", member_count, size_bytes),
    ]
    process = subprocess.run(
        command, capture_output=True, text=True, preexec_fn=set_resource_limits, env={"OMP_NUM_THREADS": "1"}
    )
    assert (process.returncode, "past the limit" in process.stderr) == (2, True)


@pytest.mark.parametrize(("unit", "mm_per_unit"), [("cm", 10), ("m", 1000), ("Millimeters", 1), ("microns", 1e-3)])
def test_read_image_converts_nrrd_space_units_to_mm(tmp_path, unit, mm_per_unit):
    scan = make_noise_image()
    affine_lps = (LPS_TO_RAS @ scan.affine)[:3] / mm_per_unit
    header = {
        "space": "LPS",
        "space directions": affine_lps[:, :3].T,
        "space origin": affine_lps[:, 3],
        "space units": [unit] * 3,
    }
    nrrd.write(str(tmp_path / "a.nrrd"), scan.voxels, header)
    assert np.allclose(read_image(tmp_path / "a.nrrd").affine, scan.affine)
    nrrd.write(str(tmp_path / "a.nrrd"), scan.voxels, header | {"space units": ["cubit"] * 3})
    with pytest.raises(InputError, match="cubit"):
        read_image(tmp_path / "a.nrrd")


@pytest.mark.parametrize("file_name", ["a.hdr", "a.img", "a.img.gz"])
def test_read_image_reads_nifti_pair_from_either_file(tmp_path, file_name):
    scan = make_noise_image()
    nibabel.save(nibabel.Nifti1Pair(scan.voxels.astype(np.int16), scan.affine), tmp_path / file_name)
    loaded = read_image(tmp_path / file_name)
    assert np.array_equal(loaded.voxels, scan.voxels)
    assert np.allclose(loaded.affine, scan.affine)
    assert len(list_associated_files(tmp_path / file_name)) == 2


def test_read_image_requires_orientation_for_analyze(tmp_path):
    scan = make_noise_image()
    nibabel.save(nibabel.Spm2AnalyzeImage(scan.voxels.astype(np.int16), scan.affine), tmp_path / "a.img")
    with pytest.raises(InputError, match="--orientation"):
        read_image(tmp_path / "a.hdr")
    assert np.array_equal(read_image(tmp_path / "a.hdr", ReadOptions("LAS")).voxels, scan.voxels)


@pytest.mark.parametrize("file_name", ["a.mha", "a.mhd", "a.nrrd"])
@pytest.mark.parametrize("join_frames", [SimpleITK.JoinSeries, SimpleITK.Compose])
def test_read_image_reads_series_written_by_itk(tmp_path, file_name, join_frames):
    series = replace(make_noise_image(3), affine=LPS_TO_RAS)
    frames = [SimpleITK.GetImageFromArray(frame.T.astype(np.int16)) for frame in series.voxels]
    SimpleITK.WriteImage(join_frames(frames), tmp_path / file_name)
    loaded = read_image(tmp_path / file_name, ReadOptions("LPS"))
    assert np.array_equal(loaded.voxels, series.voxels)
    assert np.allclose(loaded.affine, series.affine)


def test_read_image_matches_nibabel_on_parrec_and_reads_frame_times():
    path = Path(nibabel.__file__).parent / "tests" / "data" / "phantom_EPI_asc_CLEAR_2_1.PAR"
    expected, loaded = nibabel.parrec.load(path, scaling="fp"), read_image(path.with_suffix(".REC"))
    assert np.allclose(np.moveaxis(loaded.voxels, 0, -1), expected.get_fdata())
    assert np.allclose(loaded.affine, expected.affine)
    assert loaded.frame_times_s.tolist() == [0, 2, 4]
