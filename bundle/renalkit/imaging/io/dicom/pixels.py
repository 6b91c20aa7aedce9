"""Loading of the pixel data of sorted DICOM planes into one array."""

from collections import defaultdict

import numpy as np
import pydicom
from pydicom.uid import JPEGExtended12Bit

from renalkit.imaging.io.dicom.planes import Plane
from renalkit.utils.errors import translate_read_errors


def load_pixels(stacks: list[list[Plane]]) -> np.ndarray:
    """Load `stacks[slice][frame]` as rescaled (frames, columns, rows, slices) voxels, or 3D if there is one frame."""
    planes_by_file = defaultdict(list)
    for slice_index, stack in enumerate(stacks):
        for frame_index, plane in enumerate(stack):
            planes_by_file[plane.path].append((frame_index, slice_index, plane))
    planes = [plane for stack in stacks for plane in stack]
    needs_rescale = any(_get_rescale_parameters(plane) != (1, 0) for plane in planes)
    dtype = np.float32 if needs_rescale else np.result_type(*{_get_stored_dtype(plane) for plane in planes})
    voxels = np.empty((len(stacks[0]), len(stacks), planes[0]["Rows"], planes[0]["Columns"]), dtype)
    for path, members in planes_by_file.items():
        with translate_read_errors(path, "DICOM"):
            stored_pixels = read_stored_pixels(members[0][2])
            for frame_index, slice_index, plane in members:
                slope, intercept = _get_rescale_parameters(plane)
                pixels = stored_pixels[plane.frame]
                if needs_rescale:
                    pixels = pixels * np.float32(slope) + np.float32(intercept)
                voxels[frame_index, slice_index] = pixels
    voxels = voxels.transpose(0, 3, 2, 1)
    return voxels if len(voxels) > 1 else voxels[0]


def read_stored_pixels(plane: Plane) -> np.ndarray:
    """Return the stored values of all frames in the file of `plane`, as (frames, rows, columns)."""
    shape = (plane["NumberOfFrames"] or 1, plane["Rows"], plane["Columns"])
    if plane.pixel_offset is None or plane["BitsAllocated"] % 8:
        return _decode_pixels(plane).reshape(shape)
    pixels = np.empty(shape, _get_stored_dtype(plane))
    # One system call reads at most 2 GiB, so use a buffered reader, which repeats the call.
    with plane.path.open("rb") as file:
        file.seek(plane.pixel_offset)
        if file.readinto(pixels.data) != pixels.nbytes:
            raise EOFError("it ends before its last pixel")
    if unused_bits := plane["BitsAllocated"] - (plane["BitsStored"] or plane["BitsAllocated"]):
        pixels <<= unused_bits
        pixels >>= unused_bits
    return pixels


def _decode_pixels(plane: Plane) -> np.ndarray:
    dataset = pydicom.dcmread(plane.path, force=True)
    if dataset.file_meta.get("TransferSyntaxUID") != JPEGExtended12Bit or plane["BitsAllocated"] == 8:
        return dataset.pixel_array
    # pydicom decodes 12-bit JPEG only with a plugin under the GPL. GDCM decodes it when it reads the file itself.
    import gdcm

    reader = gdcm.ImageReader()
    reader.SetFileName(str(plane.path))
    if not reader.Read() or not (buffer := reader.GetImage().GetBuffer()):
        raise ValueError("its 12-bit JPEG data cannot be decoded")
    # GDCM's Python binding returns bytes as a string.
    return np.frombuffer(buffer.encode("utf-8", "surrogateescape"), _get_stored_dtype(plane))


def _get_stored_dtype(plane: Plane) -> str:
    return f"<{'i' if plane['PixelRepresentation'] else 'u'}{max(plane['BitsAllocated'] // 8, 1)}"


def _get_rescale_parameters(plane: Plane) -> tuple[float, float]:
    """Return the (slope, intercept) to apply to the stored values of `plane`.

    Philips' private scale takes precedence for MR: it inverts the scanner's per-image scaling, which makes frames
    comparable.
    """
    if plane["Modality"] == "MR" and (scale := plane["ScaleSlope"]):
        return 1 / scale, -(plane["ScaleIntercept"] or 0) / scale
    return plane["RescaleSlope"] or 1, plane["RescaleIntercept"] or 0
