"""Fuzz tests: reading a corrupted file either succeeds or raises InputError."""

import json
import shutil
import warnings
from contextlib import suppress

import numpy as np
import openpyxl
import pytest

from renalkit import InputError, read_image
from renalkit.cohort.data_list import read_data_list
from renalkit.imaging.io.dicom.segmentation import write_segmentation
from renalkit.imaging.io.nrrd_io import write_slicer_segmentation
from renalkit.imaging.labels import read_kidneys
from tests.helpers import make_noise_image, save_image, write_dicom
from tests.imaging.test_contours import build_kidney_structures, extract_contours_lps, write_structures

# Number of corrupted variants read per file format.
ITERATION_COUNT = 150
SCAN = make_noise_image(shape=(60, 12, 4))
LABEL = SCAN.replace_voxels(np.zeros(SCAN.grid.shape, np.uint8))
LABEL.voxels[2:8, 2:8, 1:3], LABEL.voxels[50:56, 2:8, 1:3] = 1, 2
DATA_LIST_ROWS = [["image", "date", "age", "height (cm)", "frame"], ["a.nii", "15.03.2024", 40, 172.5, 2]]


def write_scan_file(file_format, directory):
    """Write a scan, and return the path to corrupt and the path to pass to the reader."""
    if file_format in ("DICOM", "zip"):
        path = write_dicom(
            directory / "a", make_noise_image(3, (7, 6, 3)), PatientAge="040Y", AcquisitionDate="20240315"
        )[0, 0]
        return (
            (path, directory / "a")
            if file_format == "DICOM"
            else [directory / shutil.make_archive(directory / "a", "zip", directory / "a")] * 2
        )
    save_image(directory / "a.nii", make_noise_image(3))
    (directory / "a.json").write_text(json.dumps({"frame_times_s": [0, 3, 6], "TR_s": 0.004, "PatientSize": 1.7}))
    return directory / ("a.json" if file_format == "sidecar" else "a.nii"), directory / "a.nii"


def write_label_file(file_format, directory):
    path = directory / {"NRRD": "a.seg.nrrd", "curve": "a left kidney.mrk.json"}.get(file_format, "a.dcm")
    if file_format == "NRRD":
        write_slicer_segmentation(path, LABEL)
    elif file_format == "SEG":
        write_segmentation(path, LABEL, list(write_dicom(directory / "scan", SCAN).values()), "AUTOMATIC")
    elif file_format == "RTSTRUCT":
        write_structures(path, build_kidney_structures(LABEL))
    else:
        points = [{"position": point} for point in extract_contours_lps(LABEL, 2, 1)[0][::5].round(1).tolist()]
        path.write_text(json.dumps({"markups": [{"type": "ClosedCurve", "controlPoints": points}]}))
    return path, path


def write_data_list_file(file_format, directory):
    path = directory / f"a.{file_format}"
    if file_format == "xlsx":
        workbook = openpyxl.Workbook()
        for row in DATA_LIST_ROWS:
            workbook.active.append(row)
        workbook.save(path)
    elif file_format == "json":
        path.write_text(json.dumps({"labels": {"1": "kidney"}, "training": [dict(zip(*DATA_LIST_ROWS, strict=True))]}))
    else:
        path.write_text("\n".join(",".join(map(str, row)) for row in DATA_LIST_ROWS))
    return path, path


def corrupt_bytes(content, random):
    content = bytearray(content)
    for index in random.integers(len(content), size=random.integers(1, 4)):
        content[index] = random.choice([random.integers(256), *b"0009-.e\\ "])
    return content[: random.integers(len(content))] if random.random() < 0.1 else content


@pytest.mark.parametrize(
    ("file_format", "write_file", "read_file"),
    [
        *((file_format, write_scan_file, read_image) for file_format in ("DICOM", "zip", "NIfTI", "sidecar")),
        *(
            (file_format, write_label_file, lambda path: read_kidneys(path, SCAN))
            for file_format in ("NRRD", "SEG", "RTSTRUCT", "curve")
        ),
        *((file_format, write_data_list_file, read_data_list) for file_format in ("csv", "json", "xlsx")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_reader_returns_or_raises_input_error_on_corrupted_file(tmp_path, file_format, write_file, read_file):
    path, input_path = write_file(file_format, tmp_path)
    original_bytes, random, success_count = path.read_bytes(), np.random.default_rng(0), 0
    read_file(input_path)
    for _ in range(ITERATION_COUNT):
        path.write_bytes(corrupt_bytes(original_bytes, random))
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            read_file(input_path)
            success_count += 1
    assert success_count < ITERATION_COUNT
