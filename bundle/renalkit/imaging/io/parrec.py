"""Philips PAR/REC reading, using nibabel."""

import warnings
from pathlib import Path

import numpy as np

from renalkit.imaging.frame_times import validate_frame_times_s
from renalkit.imaging.image import Acquisition, Header
from renalkit.imaging.io.acquisition_metadata import describe_preparation
from renalkit.utils.errors import InputError

FRAME_LABEL = "dynamic scan number"


def read_parrec_header(path: Path) -> Header:
    from nibabel import parrec

    # The "fp" scaling gives the scanner's floating-point values, which are comparable between frames.
    with warnings.catch_warnings(action="ignore"):
        image = parrec.load(path, scaling="fp", strict_sort=True, mmap=False)
    header, definitions = image.header, image.header.image_defs
    if other_labels := [label for label in header.get_volume_labels() if label != FRAME_LABEL]:
        remedy = "Convert it with dcm2niix, which writes one file per value."
        raise InputError(f"{path}: its images differ in {other_labels[0]}. {remedy}")
    frame_numbers, begin_times_s = definitions[FRAME_LABEL], definitions["dyn_scan_begin_time"]
    start_times_s = np.array([begin_times_s[frame_numbers == number].min() for number in np.unique(frame_numbers)])
    frame_count = len(start_times_s)

    def load_voxels() -> np.ndarray:
        voxels = image.get_fdata(dtype=np.float32, caching="unchanged")
        return np.moveaxis(voxels, 3, 0) if frame_count > 1 else voxels

    times_s = validate_frame_times_s(start_times_s, frame_count, path) if np.ptp(start_times_s) else None
    tr_s = float(np.ravel(header.general_info["repetition_time"])[0]) / 1000
    preparation = describe_preparation(lambda _: None, float(definitions["Inversion delay"].max()))
    acquisition = Acquisition("MR", tr_s, float(definitions["image_flip_angle"][0]), preparation=preparation)
    shape, spacing_mm = image.shape[:3], header.get_zooms()[:3]
    return Header("PAR/REC", shape, frame_count, spacing_mm, image.affine, load_voxels, (path,), times_s, acquisition)
