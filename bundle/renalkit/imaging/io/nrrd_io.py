"""NRRD reading and writing, including 3D Slicer's sequences, MultiVolumes and segmentations.

This uses pynrrd, because ITK cannot read a sequence and takes seconds to import.
"""

import io
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import nrrd
import numpy as np

from renalkit.imaging.frame_times import get_header_times_s, validate_frame_times_s
from renalkit.imaging.geometry import LEFT, LPS_TO_RAS, RIGHT, SIDE_COLOURS, SIDE_NAMES, find_bounding_box, make_affine
from renalkit.imaging.image import Acquisition, Header, Image
from renalkit.utils.errors import InputError

SIGNS_TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las"), (-1, 1, 1)),
    **dict.fromkeys(("left-posterior-superior", "lps"), (-1, -1, 1)),
}
MM_PER_UNIT = {"": 1.0, "mm": 1.0, "cm": 10.0, "m": 1e3, "um": 1e-3, "micron": 1e-3, "microns": 1e-3}
SECONDS_PER_UNIT = {"s": 1.0, "sec": 1.0, "ms": 1e-3, "msec": 1e-3, "min": 60.0}
SNOMED_LATERALITY = {RIGHT: "SCT^24028007^Right", LEFT: "SCT^7771000^Left"}

nrrd.reader.ALLOW_DUPLICATE_FIELD = True  # Slicer's MultiVolumes repeat the "space" field as a custom key.


def read_nrrd_header(path: Path) -> Header:
    header = _read_header(path)
    if path.suffix.lower() != ".nhdr" and {"data file", "datafile"} & set(header):
        remedy = "Change its suffix to .nhdr, or save it as one file."
        raise InputError(f"{path}: it references a detached data file. {remedy}")
    sizes = [int(size) for size in header["sizes"]]
    directions = np.asarray(header.get("space directions", np.full((len(sizes), 3), np.nan)), float)
    mm_per_unit = _get_mm_per_unit(header.get("space units", ()), path)
    directions = directions[:, :3] * mm_per_unit  # ITK writes time as a fourth dimension of space.
    is_spatial = np.isfinite(directions).all(axis=1) & directions.any(axis=1)
    spatial_axes = [axis for axis in range(len(sizes)) if is_spatial[axis]]
    if not spatial_axes:
        kinds = header.get("kinds", ["domain"] * 3)
        spatial_axes = [axis for axis, kind in enumerate(kinds) if kind in ("domain", "space")]
    non_spatial_axes = [axis for axis in range(len(sizes)) if axis not in spatial_axes]
    if len(spatial_axes) != 3 or len(non_spatial_axes) > 1:
        raise InputError(f"{path}: its axes {sizes} must be three spatial axes and at most one other. Export it again.")
    frame_count = sizes[non_spatial_axes[0]] if non_spatial_axes else 1

    affine, signs = None, SIGNS_TO_RAS.get(header.get("space", "").lower().removesuffix("-time").removesuffix("t"))
    spacing_mm = np.linalg.norm(directions[spatial_axes], axis=1)
    if "space directions" not in header and "spacings" in header:
        units = [header["units"][axis] for axis in spatial_axes] if "units" in header else []
        spacing_mm = np.asarray(header["spacings"])[spatial_axes] * _get_mm_per_unit(units, path)
    if signs and "space directions" in header:
        origin_mm = header.get("space origin", np.zeros(3))[:3] * mm_per_unit
        affine = np.diag([*signs, 1]) @ make_affine(directions[spatial_axes].T, origin_mm)

    def load_voxels() -> np.ndarray:
        with path.open("rb") as file:
            voxels = nrrd.read_data(_parse_header(file), file, str(path)).transpose(*non_spatial_axes, *spatial_axes)
        voxels = voxels.astype(voxels.dtype.newbyteorder("="), copy=False)
        return voxels[0] if non_spatial_axes and frame_count == 1 else voxels

    def get_parameter(name: str, factor: float = 1.0) -> float | None:
        text = header.get(f"MultiVolume.DICOM.{name}")
        return float(text) * factor if text else None

    modality = header.get("0008|0060") or None  # ITK copies a DICOM source's attributes, under their tags.
    acquisition = Acquisition(modality, get_parameter("RepetitionTime", 1e-3), get_parameter("FlipAngle"))
    times_s = _parse_frame_times_s(header, non_spatial_axes[0], frame_count, path) if frame_count > 1 else None
    shape, spacing = tuple(sizes[axis] for axis in spatial_axes), tuple(spacing_mm.tolist())
    return Header("NRRD", shape, frame_count, spacing, affine, load_voxels, (path,), times_s, acquisition)


def read_nrrd_segments(path: Path) -> list[tuple[int, str, str, int]]:
    """Return (label value, name, code meaning, layer) for each segment of a .seg.nrrd. A plain NRRD has none."""
    header = _read_header(path)
    segments = []
    for prefix in [key.removesuffix("Name") for key in header if re.fullmatch(r"Segment\d+_Name", key)]:
        # Before Slicer 4.11, each segment has a separate layer and the label value 1.
        layer = header.get(f"{prefix}Layer", prefix.removeprefix("Segment").rstrip("_"))
        # A terminology entry lists context, category, type and type modifier, then the fields of the anatomic region.
        match = re.search(r"TerminologyEntry:([^|]*)", header.get(f"{prefix}Tags", ""))
        code_meaning = " ".join(code.rpartition("^")[2] for code in match[1].split("~")[2:4]) if match else ""
        segments.append((int(header.get(f"{prefix}LabelValue", 1)), header[f"{prefix}Name"], code_meaning, int(layer)))
    return segments


def write_nrrd(path: Path, image: Image, custom_fields: dict[str, str] | None = None) -> None:
    """Write a 3D image as a gzip-compressed NRRD, with `custom_fields` as key/value pairs in the header."""
    affine = LPS_TO_RAS @ (image.affine if image.viewer_transform is None else image.viewer_transform @ image.affine)
    header: dict[str, Any] = {"space": "left-posterior-superior", "kinds": ["domain"] * 3}
    header |= {"space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
    nrrd.write(buffer := io.BytesIO(), image.voxels, header | (custom_fields or {}), compression_level=1)
    # Removing pynrrd's timestamp comment makes the output deterministic.
    path.write_bytes(re.sub(rb"(?m)^# on .*\(GMT\)\.\n", b"", buffer.getvalue(), count=1))


def write_slicer_segmentation(path: Path, mask: Image) -> None:
    """Write `mask` (1 right, 2 left) as a 3D Slicer .seg.nrrd, with one segment per non-empty kidney."""
    fields = {
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for segment_index, side in enumerate(side for side in SIDE_NAMES if (mask.voxels == side).any()):
        terminology = (
            "Segmentation category and type - 3D Slicer General Anatomy list~SCT^123037004^Anatomical Structure"
            f"~SCT^64033007^Kidney~{SNOMED_LATERALITY[side]}~Anatomic codes - DICOM master list~^^~^^"
        )
        box = find_bounding_box(mask.voxels == side)
        segment = {
            "ID": f"{SIDE_NAMES[side]}_kidney",
            "Name": f"{SIDE_NAMES[side]} kidney",
            "Color": " ".join(f"{level / 255:.4f}" for level in SIDE_COLOURS[side]),
            "Layer": "0",
            "LabelValue": str(side),
            "Extent": " ".join(f"{axis_slice.start} {axis_slice.stop - 1}" for axis_slice in box),
            "Tags": f"TerminologyEntry:{terminology}|",
        }
        fields |= {f"Segment{segment_index}_{key}": value for key, value in segment.items()}
    write_nrrd(path, mask, fields)


def _get_mm_per_unit(units: Sequence[str], path: Path) -> np.ndarray:
    """Return the millimetres per unit of the three spatial axes, or [1.0] if `units` is empty."""
    factors = []
    for unit in units[:3]:
        symbol = re.sub(r"met(er|re)s?$", "m", unit.strip().lower())
        symbol = re.sub("^micro(?=m)|^[µμ]", "u", symbol).replace("milli", "m").replace("centi", "c")
        if symbol not in MM_PER_UNIT:
            raise InputError(f"{path}: unknown length unit {unit!r}. Save it in millimetres.")
        factors.append(MM_PER_UNIT[symbol])
    return np.array(factors or [1.0])


def _parse_header(file: BinaryIO) -> dict[str, Any]:
    """Parse the header, leaving `file` positioned at the voxel data.

    Lines are decoded here, because pynrrd drops non-ASCII bytes and Slicer writes segment names in UTF-8.
    """
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return nrrd.read_header(line.decode("utf-8", "replace") for line in file)


def _read_header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return _parse_header(file)


def _parse_frame_times_s(header: dict[str, Any], axis: int, frame_count: int, path: Path) -> np.ndarray | None:
    if "MultiVolume.FrameLabels" in header:
        values = header["MultiVolume.FrameLabels"].split(",")
        unit = header.get("MultiVolume.FrameIdentifyingDICOMTagUnits")
        if "time" not in header.get("MultiVolume.FrameIdentifyingDICOMTagName", "time").lower():
            return None
    else:
        values = [unquote(value) for value in header.get(f"axis {axis} index values", "").split()]
        label, unit = (header.get(key, [""] * 4)[axis] for key in ("labels", "units"))
        # A Slicer index labelled "time" defaults to seconds. An index labelled "frame" is only a counter.
        unit = unit or ("s" if label.lower() == "time" else None)
        if label.lower() == "frame":
            return None
    if unit not in SECONDS_PER_UNIT:
        return None
    if not values:
        return get_header_times_s(header.get("spacings", [0] * 4)[axis], SECONDS_PER_UNIT[unit], frame_count)
    times = np.array(values, float)
    # The default index of a new Slicer sequence is 0, 1, 2, ... with the unit "s", which is not a real timing.
    if np.array_equal(times, np.arange(frame_count)):
        return None
    return validate_frame_times_s(times * SECONDS_PER_UNIT[unit], frame_count, path)
