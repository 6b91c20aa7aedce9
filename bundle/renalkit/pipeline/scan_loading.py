"""Scan loading and scan type validation."""

import hashlib
from dataclasses import replace
from typing import Literal

import numpy as np

from renalkit.imaging.bolus import attach_bolus_arrival, require_frame_times_s
from renalkit.imaging.frame_times import parse_frame_times_s
from renalkit.imaging.image import MIN_FRAMES, MIN_SLICES, Image
from renalkit.imaging.io.adapters import as_image
from renalkit.imaging.io.reader import read_image, select_frame
from renalkit.imaging.modality import is_ct, is_hounsfield, sample_voxels
from renalkit.imaging.padding import remove_negative_padding
from renalkit.options.groups import ReadOptions
from renalkit.utils.atomic_io import PathLike
from renalkit.utils.errors import InputError

ScanType = Literal["ct", "mri", "volume", "dce", "any"]
MODALITIES = ("CT", "MR")
MAX_LISTED_FRAMES = 8  # Heuristic. An error message lists the frame times up to this count.
FINGERPRINT_SAMPLES_PER_AXIS = 24  # Heuristic.
FINGERPRINT_LENGTH = 16


def load_scan(source: PathLike | Image, scan_type: ScanType, options: ReadOptions | None = None) -> Image:
    options, source = options or ReadOptions(), as_image(source)
    if isinstance(source, np.ndarray):
        raise InputError("An array has no orientation or voxel size. Wrap it as renalkit.Image(array, affine).")
    scan = select_frame(source, options.frame) if isinstance(source, Image) else read_image(source, options)
    if scan.voxels.ndim == 4 and scan.frames == 1:
        scan = scan.replace_voxels(scan.voxels[0])
    if scan.motion and len(scan.motion.transforms) != scan.frames:  # The caller selected frames of a result's scan.
        scan = replace(scan, motion=None, source_fingerprint=None)
    frame_times = scan.frame_times_s if options.frame_times is None else options.frame_times
    if isinstance(source, Image) and scan.frames > 1 and frame_times is not None:
        scan = replace(scan, frame_times_s=parse_frame_times_s(frame_times, scan.frames))
    if scan.acquisition.modality not in (None, *MODALITIES):
        raise InputError(
            f"{scan.name}: its modality is {scan.acquisition.modality!r}, and only CT and MR can be measured. Give the "
            "study's CT or MR series, or correct the Modality attribute if it is wrong."
        )
    scan = scan.replace_non_finite()
    if (unpadded := remove_negative_padding(scan)) is not scan:
        notes = (*scan.notes, "Negative padding was set to 0.")
        scan = replace(unpadded, notes=notes, source_fingerprint=compute_scan_fingerprint(scan))
    return require_scan_type(scan, scan_type)


def require_scan_type(scan: Image, scan_type: ScanType) -> Image:
    """Return `scan`, with its bolus arrival attached for "dce". Raise InputError if it is not of `scan_type`."""
    if scan_type != "any":
        _check_layout(scan, dynamic=scan_type == "dce")
    if scan_type == "dce":
        require_frame_times_s(scan)
    needs_hounsfield = scan_type == "ct" or (scan_type in ("mri", "volume") and scan.acquisition.modality == "CT")
    if needs_hounsfield and not is_hounsfield(scan):
        raise InputError(
            f"{scan.name}: its values ({scan.voxels.min():g} to {scan.voxels.max():g}) are not Hounsfield units. Give "
            "the CT with its rescale slope and intercept applied. For MRI use `renalkit segment`."
        )
    if scan_type == "mri" and is_hounsfield(scan):
        remedy = "Use another model, or omit --model."
        raise InputError(f"{scan.name}: it is a CT, and this model learned from MRI alone. {remedy}")
    return attach_bolus_arrival(scan) if scan_type == "dce" else scan


def _check_layout(scan: Image, *, dynamic: bool) -> None:
    if min(scan.grid.shape) < MIN_SLICES:
        remedy = "Give a scan through the whole kidneys. If this is one file of a DICOM series, give its directory."
        raise InputError(f"{scan.name}: it has {min(scan.grid.shape)} slice(s). {remedy}")
    frame_hint = f"For the volumes in one of them, use `renalkit segment` with --frame 1 to {scan.frames}."
    if scan.frames > 1 and scan.frame_times_s is not None and scan.frames <= MAX_LISTED_FRAMES:
        frame_hint = f"They start at {', '.join(f'{time_s:.0f}' for time_s in scan.frame_times_s)} s. {frame_hint}"
    if scan.frames > 1 and is_ct(scan.replace_voxels(scan.voxels[0])):
        raise InputError(f"{scan.name}: it holds {scan.frames} phases of a CT. {frame_hint}")
    if dynamic and scan.frames < MIN_FRAMES:
        remedy = "For a CT or a plain MRI, use `renalkit segment`." if scan.frames == 1 else frame_hint
        raise InputError(f"{scan.name}: it has {scan.frames} frame(s), and this model needs a dynamic series. {remedy}")
    if not dynamic and scan.frames > 1:
        series_hint = " For a dynamic series use `renalkit segment-dce`." if scan.frames >= MIN_FRAMES else ""
        raise InputError(f"{scan.name}: it has {scan.frames} frames, not one. {frame_hint}{series_hint}")


def compute_scan_fingerprint(scan: Image) -> str:
    """Return a hash that identifies `scan` and is invariant to compression, format conversion and renaming."""
    if scan.source_fingerprint:
        return scan.source_fingerprint
    sample = sample_voxels(scan, FINGERPRINT_SAMPLES_PER_AXIS).astype(np.float32)
    shape = scan.to_canonical().voxels.shape
    return hashlib.sha256(repr(shape).encode() + sample.tobytes()).hexdigest()[:FINGERPRINT_LENGTH]
