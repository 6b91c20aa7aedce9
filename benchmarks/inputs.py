"""Input scans for the speed benchmarks."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid

import renalkit
from benchmarks.cohorts import WORK_DIRECTORY
from renalkit.cohort.data_list import Case, read_data_list
from renalkit.cohort.loading import load_case_label, load_case_scan
from renalkit.imaging.geometry import Grid
from renalkit.imaging.image import Image
from renalkit.imaging.io.nifti import write_nifti
from renalkit.imaging.io.sidecar import build_sidecar_content, get_sidecar_path
from renalkit.imaging.outline_extraction import extract_mid_slice_outlines
from renalkit.imaging.resample import resample
from renalkit.imaging.slice_outline import Outlines
from renalkit.simulate.dce.protocol import DceProtocol
from renalkit.utils.atomic_io import write_json


def save_image(path: Path, image: Image) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_nifti(path, image.voxels, image.affine)
    if image.frame_times_s is not None:
        write_json(get_sidecar_path(path), build_sidecar_content(image))
    return path


def write_dynamic_dicom(directory: Path, frame_count: int, shape: tuple[int, int, int]) -> None:
    """Write a series of noise with one file per slice and frame."""
    directory.mkdir(parents=True, exist_ok=True)
    file, random = pydicom.Dataset(), np.random.default_rng(0)
    file.file_meta = pydicom.dataset.FileMetaDataset()
    file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    file.SOPClassUID, file.Modality = MRImageStorage, "MR"
    file.StudyInstanceUID, file.SeriesInstanceUID, file.FrameOfReferenceUID = (generate_uid() for _ in range(3))
    file.ImageOrientationPatient, file.PixelSpacing = [1, 0, 0, 0, 1, 0], [1.5, 1.5]
    for number, (frame, index) in enumerate(np.ndindex(frame_count, shape[2]), 1):
        file.InstanceNumber, file.ImagePositionPatient = number, [0, 0, 3 * index]
        file.AcquisitionTime = "10{:02d}{:02d}".format(*divmod(3 * frame, 60))
        file.set_pixel_data(random.integers(0, 900, shape[:2], np.int16), "MONOCHROME2", 16)
        file.save_as(directory / file.SOPInstanceUID[-14:].replace(".", ""), enforce_file_format=True)


def find_ct_case(case_name: str) -> Case:
    return next(case for case in read_data_list(WORK_DIRECTORY / "ct.csv") if case.name == case_name)


def load_real_ct(case_name: str) -> tuple[Image, Image, Outlines]:
    """Return the scan, the label and the middle-slice outlines of a case in ct.csv."""
    case = find_ct_case(case_name)
    scan = load_case_scan(case, "ct")
    label = load_case_label(case, scan)
    return scan, label, extract_mid_slice_outlines(label)


def ensure_series_files(stem: str, shape: tuple[int, int, int], frame_count: int) -> tuple[Path, Path]:
    """Write a simulated series and its label on a grid of `shape`, unless they exist, and return their paths."""
    paths = WORK_DIRECTORY / "timing" / f"{stem}.nii.gz", WORK_DIRECTORY / "timing" / f"{stem}_label.nii.gz"
    if not paths[1].exists():
        case = renalkit.simulate_dce(
            77, DceProtocol(frame_step_s=220 / frame_count, duration_s=219.9, late_step_factor=1)
        )
        source_grid = case.series.grid
        affine = source_grid.affine @ np.diag([*np.divide(source_grid.shape, shape), 1])
        affine[:3, 3] = source_grid.to_world(np.divide(source_grid.shape, shape) / 2 - 0.5)
        grid = Grid(shape, affine)
        voxels = np.stack(
            [resample(case.series.replace_voxels(frame), grid).astype(np.int16) for frame in case.series.voxels]
        )
        label = sum(
            side * (resample(case.label.replace_voxels(case.label.voxels == side), grid) > 0.5) for side in (1, 2)
        )
        save_image(paths[0], replace(case.series, voxels=voxels, affine=affine))
        save_image(paths[1], replace(case.label, voxels=np.asarray(label, np.uint8), affine=affine))
    return paths


def ensure_typical_series() -> tuple[Path, Path]:
    """Return the paths of a simulated series of typical size and its label, writing them if necessary."""
    return ensure_series_files("dce_usual", (224, 224, 32), 55)
