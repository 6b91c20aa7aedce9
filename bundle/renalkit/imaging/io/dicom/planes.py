"""Image planes of classic and enhanced DICOM files. No attribute that identifies the patient is read."""

import math
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom.charset import convert_encodings
from pydicom.datadict import dictionary_VM, dictionary_VR
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.errors import BytesLengthException
from pydicom.filereader import data_element_generator
from pydicom.tag import Tag
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, ImplicitVRLittleEndian, MRImageStorage

from renalkit.imaging.geometry import make_affine
from renalkit.utils.errors import InputError, translate_read_errors

GEOMETRY_KEYWORDS = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
# Attributes that determine the position or scale of the voxels, so a malformed value is an error. A malformed value of
# any other attribute is treated as missing.
CRITICAL_KEYWORDS = (*GEOMETRY_KEYWORDS, "RescaleSlope", "RescaleIntercept", "ReferencedSegmentNumber")
# The other attributes that are read, from the top level of a file or from a functional group of an enhanced file.
KEYWORDS_BY_TOPIC = {
    "identifiers": ("SOPClassUID", "StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"),
    "series": ("Modality", "SeriesNumber", "SeriesDescription", "StudyDate"),
    "extent": ("Rows", "Columns", "NumberOfFrames", "SliceThickness", "SpacingBetweenSlices"),
    "pixel format": ("SamplesPerPixel", "BitsAllocated", "BitsStored", "PixelRepresentation"),
    "image type": ("ImageType", "FrameType", "ComplexImageComponent", "ConvolutionKernel", "DiffusionBValue"),
    "sequence": ("RepetitionTime", "FlipAngle", "EchoTime", "EffectiveEchoTime", "MagneticFieldStrength"),
    "preparation": ("ScanningSequence", "SequenceVariant", "InversionTime", "InversionRecovery", "SaturationRecovery"),
    "patient": ("PatientAge", "PatientSize", "PatientWeight", "ContrastBolusAgent", "ContrastBolusVolume"),
    "file time": ("AcquisitionDateTime", "AcquisitionDate", "AcquisitionTime", "TriggerTime"),
    "frame time": ("FrameAcquisitionDateTime", "FrameReferenceDateTime", "TemporalPositionTimeOffset"),
    "counters": ("TemporalPositionIndex", "TemporalPositionIdentifier", "AcquisitionNumber", "InstanceNumber"),
}
KEYWORDS_BY_TAG = {int(Tag(keyword)): keyword for keyword in chain(CRITICAL_KEYWORDS, *KEYWORDS_BY_TOPIC.values())}
NUMERIC_REPRESENTATIONS = ("DS", "IS", "US", "UL", "FD")
FRAME_GROUPS_TAG = Tag("PerFrameFunctionalGroupsSequence")
PIXEL_DATA_TAG = Tag("PixelData")
STORAGE_CLASS_TAG = int(Tag("MediaStorageSOPClassUID"))
TRANSFER_SYNTAX_TAG = int(Tag("TransferSyntaxUID"))
# Private tags of the factors by which Philips scales each series or frame for storage.
PHILIPS_SCALE_TAGS = {"ScaleIntercept": Tag(0x2005100D), "ScaleSlope": Tag(0x2005100E)}
PHILIPS_CREATOR_TAG = Tag(0x20050010)
PHILIPS_FRAME_TAG = Tag(0x2005140F)  # The per-frame sequence that contains them in an enhanced file.
NATIVE_SYNTAXES = (ImplicitVRLittleEndian, ExplicitVRLittleEndian)
DEFERRED_BYTES = 1024  # pydicom defers reading a larger value. Heuristic.
TAGS_TO_READ: list[Any] = [
    *map(Tag, KEYWORDS_BY_TAG),
    Tag("SpecificCharacterSet"),
    Tag("SharedFunctionalGroupsSequence"),
]
TAGS_TO_READ += [FRAME_GROUPS_TAG, PIXEL_DATA_TAG, PHILIPS_CREATOR_TAG, *PHILIPS_SCALE_TAGS.values()]


@dataclass(frozen=True, eq=False, slots=True)
class Plane:
    """One 2D image of a DICOM file, with its zero-based frame index and its attribute values by keyword."""

    path: Path
    frame: int
    values: dict[str, Any]
    pixel_offset: int | None  # In bytes, of uncompressed little-endian pixel data. None if the pixels need decoding.

    def __getitem__(self, keyword: str) -> Any:
        return self.values.get(keyword)

    def get_affine_lps(self) -> np.ndarray:
        """Return the (4, 4) affine from (column, row, 0) to LPS mm. Its third axis is the normal, one slice long."""
        row_direction, column_direction = np.reshape(self["ImageOrientationPatient"], (2, 3))
        row_spacing_mm, column_spacing_mm = self["PixelSpacing"]
        thickness_mm = abs(self["SpacingBetweenSlices"] or self["SliceThickness"] or 1)
        normal = np.cross(row_direction, column_direction) * thickness_mm
        steps_mm = np.column_stack([row_direction * column_spacing_mm, column_direction * row_spacing_mm, normal])
        return make_affine(steps_mm, self["ImagePositionPatient"])


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        prefix = file.read(132)
    # Some archives drop the preamble, and start with the first element of group 2 or 8.
    return prefix[128:] == b"DICM" or (prefix[:2] in (b"\x02\x00", b"\x08\x00") and prefix[3:4] == b"\x00")


def read_planes(path: Path) -> list[Plane]:
    """Return the planes of a file that have a patient position. Reports and screen captures, for example, have none."""
    with translate_read_errors(path, "DICOM"):
        dataset = _read_classic_dataset(path)
        is_classic = dataset is not None
        dataset = dataset or pydicom.dcmread(path, defer_size=DEFERRED_BYTES, force=True, specific_tags=TAGS_TO_READ)
        values = _extract_values(dataset)
        pixel_element = dataset.get_item(PIXEL_DATA_TAG, keep_deferred=True)
        if pixel_element is None:
            storage_class = dataset.file_meta.get("MediaStorageSOPClassUID")
            if storage_class and ("CT Image" in storage_class.name or "MR Image" in storage_class.name):
                raise EOFError("it has no pixels")
            return []
        is_native = is_classic or dataset.file_meta.get("TransferSyntaxUID", ImplicitVRLittleEndian) in NATIVE_SYNTAXES
        pixel_offset = pixel_element.value_tell if is_native and isinstance(pixel_element, RawDataElement) else None
        frames = [values]
        if FRAME_GROUPS_TAG in dataset:
            for groups in dataset.get("SharedFunctionalGroupsSequence", []):
                values |= _extract_group_values(groups)
            frames = [values | _extract_group_values(groups) for groups in dataset[FRAME_GROUPS_TAG].value]
        elif (values.get("NumberOfFrames") or 1) > 1 and values.get("Modality") in ("CT", "MR"):
            raise InputError(f"{path}: it has several frames but no position for each. Export it as single images.")
    return [
        Plane(path, index, frame, pixel_offset)
        for index, frame in enumerate(frames)
        if all(keyword in frame for keyword in GEOMETRY_KEYWORDS) and frame.get("SamplesPerPixel", 1) == 1
    ]


def _read_classic_dataset(path: Path) -> pydicom.Dataset | None:
    """Read `TAGS_TO_READ` from a valid, uncompressed, classic CT or MR file. Return None for any other file.

    This is a fast path: `dcmread` spends half of its time on setup.
    """
    with suppress(Exception), path.open("rb") as file:
        if file.read(132)[128:] != b"DICM":
            return None
        meta_elements = data_element_generator(file, False, True, lambda tag, *_: tag >> 16 != 2)
        uids = {int(element.tag): (element.value or b"").rstrip(b"\0").decode("latin-1") for element in meta_elements}
        if uids[STORAGE_CLASS_TAG] in (CTImageStorage, MRImageStorage) and uids[TRANSFER_SYNTAX_TAG] in NATIVE_SYNTAXES:
            is_implicit = uids[TRANSFER_SYNTAX_TAG] == ImplicitVRLittleEndian
            elements = data_element_generator(file, is_implicit, True, None, DEFERRED_BYTES, specific_tags=TAGS_TO_READ)
            dataset = pydicom.Dataset({element.tag: element for element in elements})
            return dataset if PIXEL_DATA_TAG in dataset and FRAME_GROUPS_TAG not in dataset else None
    return None


def _extract_values(dataset: pydicom.Dataset) -> dict[str, Any]:
    values, character_set = {}, _to_builtin(dataset.get("SpecificCharacterSet"))
    for tag, element in dataset.items():
        if keyword := KEYWORDS_BY_TAG.get(int(tag)):
            if isinstance(element, RawDataElement):
                value = _decode_element(int(tag), element.VR, element.value, element.is_little_endian, character_set)
            else:
                value = _validate_value(int(tag), _to_builtin(element.value))
            if value is not None:
                values[keyword] = value
    return values | _extract_philips_scale(dataset)


def _extract_philips_scale(dataset: pydicom.Dataset) -> dict[str, float]:
    if PHILIPS_SCALE_TAGS["ScaleSlope"] not in dataset:
        return {}
    if PHILIPS_CREATOR_TAG in dataset and "philips" not in str(dataset[PHILIPS_CREATOR_TAG].value).lower():
        return {}
    scale = {}
    for name, tag in PHILIPS_SCALE_TAGS.items():
        if tag in dataset and (value := dataset[tag].value) is not None:
            # An archive without these private tags in its dictionary stores each value as four raw bytes.
            scale[name] = float(np.frombuffer(value, "<f4")[0] if isinstance(value, bytes) else value)
    return scale


def _extract_group_values(groups: pydicom.Dataset) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for tag in list(groups.keys()):
        if (not tag.is_private or tag == PHILIPS_FRAME_TAG) and groups[tag].VR == "SQ" and groups[tag].value:
            values |= _extract_philips_scale(groups[tag][0]) if tag.is_private else _extract_values(groups[tag][0])
    return values


@lru_cache(maxsize=4096)
def _decode_element(tag: int, vr: str | None, raw_bytes: bytes | None, little_endian: bool, character_set: Any) -> Any:
    """Decode and validate a raw element. Cached, because most values repeat and decoding dominates pydicom's time."""
    if not raw_bytes:
        return None
    element = RawDataElement(Tag(tag), vr, len(raw_bytes), raw_bytes, 0, vr is None, little_endian)
    # pydicom's warning about a non-conformant value would quote that value.
    with warnings.catch_warnings(action="ignore"):
        try:
            encodings = convert_encodings(character_set and list(np.atleast_1d(character_set)))
            value = _to_builtin(convert_raw_data_element(element, encoding=encodings).value)
        except (ValueError, OverflowError, BytesLengthException):
            value = raw_bytes
    return _validate_value(tag, value)


def _validate_value(tag: int, value: Any) -> Any:
    """Return `value` if it matches the tag's VR and multiplicity, or else None.

    Raises:
        ValueError: If the value of one of `CRITICAL_KEYWORDS` is malformed.
    """
    items, multiplicity = value if isinstance(value, tuple) else (value,), dictionary_VM(tag)
    if dictionary_VR(tag) in NUMERIC_REPRESENTATIONS:
        is_valid = all(isinstance(item, int | float) and math.isfinite(item) for item in items)
    else:
        is_valid = all(isinstance(item, str | None) for item in items)
    is_valid &= not multiplicity.isdigit() or len(items) == int(multiplicity)
    if not is_valid and value is not None and KEYWORDS_BY_TAG[tag] in CRITICAL_KEYWORDS:
        raise ValueError(f"its {KEYWORDS_BY_TAG[tag]} is {value!r}")
    return value if is_valid else None


def _to_builtin(value: Any) -> Any:
    if isinstance(value, list | pydicom.multival.MultiValue):
        return tuple(_to_builtin(item) for item in value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    return str(value) if value else None
