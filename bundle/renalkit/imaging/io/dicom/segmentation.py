"""DICOM SEG reading, as planes in patient space, and writing, with references to the source images."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydicom
from pydicom.uid import generate_uid

from renalkit.imaging.geometry import LEFT, LPS_TO_RAS, RIGHT, SIDE_COLOURS, SIDE_NAMES
from renalkit.imaging.image import Image
from renalkit.imaging.io.dicom.pixels import read_stored_pixels
from renalkit.imaging.io.dicom.planes import read_planes
from renalkit.utils.errors import InputError, translate_read_errors
from renalkit.version import __version__

# Type 2 attributes that highdicom copies from the source, and that anonymisers delete instead of emptying.
PATIENT_KEYWORDS = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex")
COPIED_KEYWORDS = (*PATIENT_KEYWORDS, "AccessionNumber", "StudyID", "StudyDate", "StudyTime", "SliceThickness")
SHARED_GROUP_KEYWORDS = ("PixelMeasuresSequence", "PlaneOrientationSequence")  # These are identical in all frames.
UTF_8_CHARACTER_SET = "ISO_IR 192"
SEGMENTATION_SERIES_NUMBER = 900

AlgorithmType = Literal["AUTOMATIC", "SEMIAUTOMATIC", "MANUAL"]


def read_segments(path: Path) -> list[tuple[int, str, str, list[Image]]]:
    """Return (number, name, code meaning, planes) for each segment. Each plane is a one-slice boolean Image."""
    planes = read_planes(path)
    if not planes or planes[0]["Modality"] != "SEG":
        remedy = "Pass a DICOM SEG or RTSTRUCT, or a NIfTI or NRRD label."
        raise InputError(f"{path}: this DICOM file is not a segmentation. {remedy}")
    segments = []
    with translate_read_errors(path, "DICOM SEG"):
        dataset, pixels = pydicom.dcmread(path, stop_before_pixels=True, force=True), read_stored_pixels(planes[0])
        is_label_map = dataset.SegmentationType == "LABELMAP"
        threshold = dataset.get("MaximumFractionalValue", 1) / 2
        for segment in dataset.SegmentSequence:
            number, images = segment.SegmentNumber, []
            codes = [*segment.get("SegmentedPropertyTypeCodeSequence", []), *segment.get("AnatomicRegionSequence", [])]
            meanings = [item.value for code in codes for item in code.iterall() if item.keyword == "CodeMeaning"]
            for plane in planes:
                if is_label_map or plane["ReferencedSegmentNumber"] == number:
                    mask = pixels[plane.frame] == number if is_label_map else pixels[plane.frame] > threshold
                    affine, uid = LPS_TO_RAS @ plane.get_affine_lps(), plane["FrameOfReferenceUID"]
                    images.append(Image(mask.T[..., None], affine, name=str(path), frame_of_reference=uid))
            if number > 0:
                segments.append((int(number), str(segment.get("SegmentLabel", "")), " ".join(meanings), images))
    return segments


def write_segmentation(path: Path, mask: Image, source_files: list[Path], algorithm_type: AlgorithmType) -> None:
    """Write a DICOM SEG with a segment for each kidney in `mask`.

    Args:
        path: The output file.
        mask: 1 right and 2 left, on the grid that `source_files` were read onto.
        source_files: The DICOM files of the scan's first frame.
        algorithm_type: "MANUAL" for a mask that renalkit did not generate. It is the only type that names no algorithm.
    """
    import highdicom
    from pydicom.sr.codedict import codes

    sides = [side for side in SIDE_NAMES if (mask.voxels == side).any()]
    planes = [plane for file in source_files for plane in read_planes(file)]
    origins_mm = [(LPS_TO_RAS @ plane.get_affine_lps())[:3, 3] for plane in planes]
    slice_indices = np.rint([mask.grid.to_index(origin_mm)[2] for origin_mm in origins_mm]).astype(int)
    # An enhanced file may contain every time point; the mask references one image per slice.
    referenced_indices = np.unique(slice_indices, return_index=True)[1]
    if len(referenced_indices) < mask.grid.shape[2]:
        raise InputError("The scan's slice spacing changes, so the mask is not on its slices. Use seg.nrrd.")
    pixels = np.zeros((len(planes), mask.grid.shape[1], mask.grid.shape[0]), np.uint8)
    segment_numbers = np.zeros(3, np.uint8)
    segment_numbers[sides] = range(1, len(sides) + 1)
    pixels[referenced_indices] = segment_numbers[mask.voxels.T[slice_indices[referenced_indices]]]

    algorithm = highdicom.AlgorithmIdentificationSequence("renalkit", codes.DCM.ArtificialIntelligence, __version__)
    descriptions = []
    for side in sides:
        description = highdicom.seg.SegmentDescription(
            segment_number=int(segment_numbers[side]),
            segment_label=f"{SIDE_NAMES[side]} kidney",
            segmented_property_category=codes.SCT.AnatomicalStructure,
            segmented_property_type=codes.SCT.Kidney,
            algorithm_type=algorithm_type,
            algorithm_identification=None if algorithm_type == "MANUAL" else algorithm,
            display_color=highdicom.color.CIELabColor.from_rgb(*SIDE_COLOURS[side]),
        )
        laterality = highdicom.sr.CodedConcept.from_code({RIGHT: codes.SCT.Right, LEFT: codes.SCT.Left}[side])
        description.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [laterality]
        descriptions.append(description)
    with suppress_dicom_warnings(source_files[0], "the source of a DICOM SEG"):
        attributes = build_series_attributes(SEGMENTATION_SERIES_NUMBER, "Kidneys")
        sources = read_source_headers(source_files)
        segmentation = highdicom.seg.Segmentation(sources, pixels, "BINARY", descriptions, **attributes)
    save_dataset(path, segmentation)


def build_series_attributes(series_number: int, description: str) -> dict[str, Any]:
    """Return highdicom's keyword arguments for a new single-instance series created by renalkit."""
    import highdicom

    return {
        "series_instance_uid": highdicom.UID(),
        "series_number": series_number,
        "series_description": f"{description} (research use only)",
        "sop_instance_uid": highdicom.UID(),
        "instance_number": 1,
        "manufacturer": "renalkit",
        "manufacturer_model_name": "renalkit",
        "software_versions": __version__,
        "device_serial_number": "none",
        "specific_character_set": UTF_8_CHARACTER_SET,
    }


def save_dataset(path: Path, dataset: pydicom.Dataset) -> None:
    """Write `dataset` to `path`, encoding it in memory first so that an encoding error leaves no file."""
    with suppress_dicom_warnings(path, "DICOM"):
        dataset.save_as(encoded := io.BytesIO())
    path.write_bytes(encoded.getvalue())


def read_source_headers(files: list[Path]) -> list[pydicom.FileDataset]:
    """Read the headers of `files`, adding attributes that highdicom requires and scanners or anonymisers omit."""
    sources = [pydicom.dcmread(file, stop_before_pixels=True, force=True) for file in files]
    for source in sources:
        # Decode the text first, so that it can be copied into a file of another character set.
        source.decode()
        source.SpecificCharacterSet = UTF_8_CHARACTER_SET
        for keyword in COPIED_KEYWORDS:
            source.setdefault(keyword, None)
        if not source.get("FrameOfReferenceUID"):
            source.FrameOfReferenceUID = generate_uid(entropy_srcs=[source.SeriesInstanceUID])
        if frames := source.get("PerFrameFunctionalGroupsSequence"):
            shared = source.get("SharedFunctionalGroupsSequence") or [pydicom.Dataset()]
            for keyword in SHARED_GROUP_KEYWORDS:
                if keyword not in shared[0]:
                    shared[0][keyword] = frames[0][keyword]
            source.SharedFunctionalGroupsSequence = shared
    return sources


@contextmanager
def suppress_dicom_warnings(path: Path, file_type: str) -> Iterator[None]:
    """Translate errors to InputError, and suppress warnings: highdicom's would put the patient's name in logs."""
    with translate_read_errors(path, file_type), warnings.catch_warnings(action="ignore"):
        yield
