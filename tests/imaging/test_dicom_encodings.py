"""Tests of DICOM with unordered acquisition times, and non-default character sets, pixel encodings and modalities."""

import json
import shutil
import struct
import subprocess

import highdicom
import numpy as np
import pydicom
import pytest
from pydicom.uid import EnhancedMRImageStorage

import renalkit
from renalkit import InputError
from tests.helpers import make_noise_image, save_image, write_dicom


def edit_files(paths, get_attributes):
    for (frame, slice_index), path in paths.items():
        dataset = pydicom.dcmread(path)
        dataset.update(get_attributes(frame, slice_index))
        dataset.save_as(path)


@pytest.mark.parametrize("keyword", ["TemporalPositionIdentifier", "AcquisitionNumber", "InstanceNumber"])
@pytest.mark.parametrize("seed", range(3))
def test_read_image_ignores_random_acquisition_times_for_frame_order(tmp_path, keyword, seed):
    series, random = make_noise_image(8), np.random.default_rng(seed)

    def get_attributes(frame, slice_index):
        number = frame * 5 + slice_index if keyword == "InstanceNumber" else frame
        return {"AcquisitionTime": f"1000{random.uniform(0, 59):09.6f}", keyword: number + 1}

    edit_files(write_dicom(tmp_path, series), get_attributes)
    image = renalkit.read_image(tmp_path)
    assert np.array_equal(image.voxels, series.voxels)
    assert image.frame_times_s is None


def test_temporal_index_overrides_permuted_acquisition_times(tmp_path):
    series, times_s = make_noise_image(4), [9, 0, 6, 3]
    paths = write_dicom(tmp_path, series)
    edit_files(
        paths, lambda frame, _: {"AcquisitionTime": f"10000{times_s[frame]}", "TemporalPositionIdentifier": frame}
    )
    assert np.array_equal(renalkit.read_image(tmp_path).voxels, series.voxels)
    edit_files(paths, lambda frame, _: {"TriggerTime": 2500 * frame})
    assert renalkit.read_image(tmp_path).frame_times_s.tolist() == [0, 2.5, 5, 7.5]


def test_series_number_overrides_acquisition_times_of_series_per_frame(tmp_path):
    series, times_s = make_noise_image(4), [9, 0, 6, 3]
    paths = write_dicom(tmp_path, series, series_per_frame=True)
    edit_files(paths, lambda frame, _: {"AcquisitionTime": f"10000{times_s[frame]}", "SeriesNumber": 10 + frame})
    image = renalkit.read_image(tmp_path)
    assert (np.array_equal(image.voxels, series.voxels), image.frame_times_s) == (True, None)


@pytest.mark.parametrize(
    ("character_set", "name", "description"),
    [
        (["", "ISO 2022 IR 87"], "Sato^Ken=佐藤^健", "腹部造影"),
        (["", "ISO 2022 IR 149"], "Kim^Min=金^民=김^민", "복부"),
        ("GB18030", "Li^Wei=李^伟", "腹部增强"),
        ("ISO_IR 144", "Иванов^Пётр", "Почки"),
    ],
)
def test_character_set_is_listed_and_exported(tmp_path, ct, character_set, name, description):
    attributes = {"SpecificCharacterSet": character_set, "PatientName": name, "SeriesDescription": description}
    write_dicom(tmp_path / "scan", ct.scan, StudyDescription=description, **attributes)
    with pytest.raises(InputError, match=description):
        renalkit.info(tmp_path / "scan", series="99")
    renalkit.measure_mask(tmp_path / "scan", ct.label.voxels, tmp_path / "out", also="dicom-sr")
    for file_name in ("kidneys.dcm", "measurements.dcm"):
        dataset = pydicom.dcmread(tmp_path / "out" / file_name)
        assert (str(dataset.PatientName), dataset.StudyDescription) == (name, description)


def test_seg_names_renalkit_as_algorithm_only_for_automatic_mask(tmp_path, ct):
    write_dicom(tmp_path / "scan", ct.scan)
    renalkit.measure_mask(tmp_path / "scan", ct.label.voxels, tmp_path / "external", also="dicom-seg")
    renalkit.segment(tmp_path / "scan", tmp_path / "automatic", also="dicom-seg")
    segments = [
        highdicom.seg.segread(tmp_path / name / "kidneys.dcm").SegmentSequence[0] for name in ("external", "automatic")
    ]
    assert [(segment.SegmentAlgorithmType, segment.get("SegmentAlgorithmName")) for segment in segments] == [
        ("MANUAL", None),
        ("AUTOMATIC", "renalkit"),
    ]


def build_dataset(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset


def build_enhanced_header(tmp_path, frames, shape):
    """Return an Enhanced MR dataset without pixels. Each of `frames` is a slice index and a complex component."""
    dataset = pydicom.dcmread(write_dicom(tmp_path / "classic", make_noise_image())[0, 0], stop_before_pixels=True)
    dataset.update({"SOPClassUID": EnhancedMRImageStorage, "Modality": "MR", "RescaleIntercept": 0})
    dataset.update({"NumberOfFrames": len(frames), "Rows": shape[0], "Columns": shape[1]})
    dataset.PerFrameFunctionalGroupsSequence = [
        build_dataset(
            PlanePositionSequence=[build_dataset(ImagePositionPatient=[0, 0, 3 * index])],
            MRImageFrameTypeSequence=[
                build_dataset(FrameType=["ORIGINAL", "PRIMARY", "T1", "NONE"], ComplexImageComponent=component)
            ],
        )
        for index, component in frames
    ]
    return dataset


def test_read_image_selects_magnitude_frames_of_enhanced_mr(tmp_path):
    frames = [(index, component) for component in ("PHASE", "MAGNITUDE") for index in range(5)]
    dataset, pixels = build_enhanced_header(tmp_path, frames, (6, 7)), np.arange(420, dtype="<i2").reshape(10, 6, 7)
    dataset.add_new("PixelData", "OW", pixels.tobytes())
    dataset.save_as(tmp_path / "enhanced.dcm", enforce_file_format=True)
    assert np.array_equal(renalkit.read_image(tmp_path / "enhanced.dcm").voxels, pixels[5:].T)


def test_read_image_supports_file_over_2_gib(tmp_path):
    # Only the four magnitude frames are loaded, which keeps the test's memory small.
    frames = [(index, "PHASE") for index in range(1021)] + [(index, "MAGNITUDE") for index in range(4)]
    path, size_bytes = tmp_path / "large.dcm", 1025 * 2 * 1024**2
    build_enhanced_header(tmp_path, frames, (1024, 1024)).save_as(path, enforce_file_format=True)
    # Write a sparse file: only the last pixel is written.
    with path.open("r+b") as file:
        file.seek(0, 2)
        file.write(struct.pack("<HH2sHI", 0x7FE0, 0x0010, b"OW", 0, size_bytes))
        file.seek(size_bytes - 2, 1)
        file.write(struct.pack("<h", 1234))
    voxels = renalkit.read_image(path).voxels
    assert (voxels.shape, voxels[-1, -1, -1]) == ((1024, 1024, 4), 1234)


@pytest.mark.skipif(not shutil.which("dcmcjpeg"), reason="dcmtk is not installed")
def test_12_bit_jpeg_matches_dcmtk(tmp_path, ct):
    scan = ct.scan.crop((slice(None), slice(None), slice(20, 24)))
    scan = scan.replace_voxels(np.maximum(scan.voxels, -1024))
    paths = write_dicom(tmp_path / "scan", scan, PixelRepresentation=0, BitsStored=12, HighBit=11)
    (tmp_path / "decoded").mkdir()
    for path in paths.values():
        subprocess.run(["dcmcjpeg", "--encode-extended", "--quality", "100", path, path], check=True)
        subprocess.run(["dcmdjpeg", path, tmp_path / "decoded" / path.name], check=True)
    voxels = renalkit.read_image(tmp_path / "scan").voxels
    assert voxels == pytest.approx(renalkit.read_image(tmp_path / "decoded").voxels, abs=1)
    assert np.abs(voxels - scan.voxels).mean() < 2


@pytest.mark.parametrize("modality", ["PT", "NM", "US"])
def test_segment_rejects_unsupported_modality(tmp_path, modality):
    write_dicom(tmp_path / "dicom", make_noise_image(), Modality=modality)
    save_image(tmp_path / "a.nii", make_noise_image())
    (tmp_path / "a.json").write_text(json.dumps({"Modality": modality}))
    for path in (tmp_path / "dicom", tmp_path / "a.nii"):
        with pytest.raises(InputError, match=f"its modality is '{modality}'"):
            renalkit.segment(path)
