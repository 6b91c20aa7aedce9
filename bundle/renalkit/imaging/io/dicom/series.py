"""Assemble DICOM planes into one volume or one dynamic series."""

import warnings
from contextlib import suppress
from pathlib import Path
from string import ascii_letters

import numpy as np
import pydicom

from renalkit.imaging.geometry import LPS_TO_RAS
from renalkit.imaging.image import Acquisition, Header
from renalkit.imaging.io.acquisition_metadata import describe_preparation, parse_patient_attributes
from renalkit.imaging.io.dicom.pixels import load_pixels
from renalkit.imaging.io.dicom.planes import Plane, read_planes
from renalkit.imaging.io.dicom.series_selection import compute_slice_positions_mm, group_by_position, select_series
from renalkit.imaging.io.dicom.spacing import compute_uniform_slices, interpolate_slices
from renalkit.imaging.io.dicom.temporal_order import sort_frames
from renalkit.utils.errors import InputError

GAUSS_PER_TESLA = 10_000
MAX_FIELD_STRENGTH_T = 100  # A larger MagneticFieldStrength is read as gauss. Heuristic.


def read_dicom_header(source: Path, files: list[Path], selector: str | None) -> Header:
    """Select one series from DICOM `files` and return its header.

    Args:
        source: The input path, for error messages.
        files: The DICOM files under `source`.
        selector: A series number or UID with an optional letter suffix, or None if there is only one series.
    """
    planes = [plane for path in files for plane in _read_planes_for_series(selector, path)]
    series = select_series(planes, selector, source)
    first_plane = series.planes[0]
    if "MOSAIC" in (first_plane["ImageType"] or ()):
        raise InputError(f"{source}: these are Siemens mosaics. Convert them with dcm2niix.")
    stacks, frame_times_s = sort_frames(_group_complete_positions(series.planes, source), source)
    affine, notes, fractional_indices = first_plane.get_affine_lps(), series.notes, None
    affine[:3, 3] = stacks[0][0]["ImagePositionPatient"]
    if len(stacks) > 1:
        affine[:3, 2], fractional_indices = compute_uniform_slices([stack[0] for stack in stacks], source)
    if fractional_indices is not None:
        notes += (f"The slice spacing changes, so the scan was resampled to {np.linalg.norm(affine[:3, 2]):.2f} mm.",)
    slice_count = len(stacks if fractional_indices is None else fractional_indices)

    def load_voxels() -> np.ndarray:
        voxels = load_pixels(stacks)
        return voxels if fractional_indices is None else interpolate_slices(voxels, fractional_indices)

    return Header(
        "DICOM",
        (first_plane["Columns"], first_plane["Rows"], slice_count),
        len(stacks[0]),
        tuple(np.linalg.norm(affine[:3, :3], axis=0).tolist()),
        LPS_TO_RAS @ affine,
        load_voxels,
        tuple(dict.fromkeys(stack[0].path for stack in stacks)),
        frame_times_s,
        extract_acquisition(first_plane),
        notes,
        frame_of_reference=first_plane["FrameOfReferenceUID"],
    )


def extract_acquisition(plane: Plane) -> Acquisition:
    tr_s, field_t = plane["RepetitionTime"] and plane["RepetitionTime"] / 1000, plane["MagneticFieldStrength"]
    if field_t and field_t > MAX_FIELD_STRENGTH_T:
        field_t /= GAUSS_PER_TESLA
    preparation = describe_preparation(plane.values.get, plane["InversionTime"])
    agent, patient = plane["ContrastBolusAgent"], parse_patient_attributes(plane.values.get)
    return Acquisition(plane["Modality"], tr_s, plane["FlipAngle"], field_t, agent, preparation, **patient)


def _read_planes_for_series(selector: str | None, path: Path) -> list[Plane]:
    """Return the planes of `path`, ignoring a read error if the file belongs to a series other than `selector`."""
    try:
        return read_planes(path)
    except InputError:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            dataset = pydicom.dcmread(path, force=True, specific_tags=["SeriesNumber", "SeriesInstanceUID"])
            identifiers = (str(dataset.SeriesNumber), dataset.SeriesInstanceUID)
            if selector and selector.rstrip(ascii_letters) not in identifiers:
                return []
        raise


def _group_complete_positions(planes: list[Plane], source: Path) -> list[list[Plane]]:
    """Group `planes` by slice position. Raise InputError unless all positions have the same plane count."""
    stacks = group_by_position(planes)
    expected_count = np.bincount([len(stack) for stack in stacks]).argmax()
    for stack in stacks:
        if (count := len(stack)) != expected_count:
            cause, remedy = ("doubled", "Remove the copy") if count > expected_count else ("missing", "Export it again")
            names = ", ".join(plane.path.name for plane in stack[:2])
            found = f"{count} images at {compute_slice_positions_mm(stack)[0]:.1f} mm ({names})"
            counts = f"{found}, and {expected_count} at other positions"
            raise InputError(f"{source}: a slice is {cause}: {counts}. {remedy}.")
    return stacks
