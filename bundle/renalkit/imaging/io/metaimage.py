"""MetaImage reading, using ITK."""

import re
from pathlib import Path

import numpy as np

from renalkit.imaging.geometry import LPS_TO_RAS, make_affine
from renalkit.imaging.image import Header
from renalkit.utils.errors import InputError

# MetaImage's three names for the direction matrix. Without one, ITK would assume LPS.
DIRECTION_FIELD_PATTERN = re.compile(rb"^[ \t]*(TransformMatrix|Orientation|Rotation)[ \t]*[=:]", re.MULTILINE)
MAX_HEADER_BYTES = 2**20  # Heuristic.


def read_metaimage_header(path: Path) -> Header:
    import itk

    reader = itk.MetaImageIO.New()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    dimension_count, channel_count = reader.GetNumberOfDimensions(), reader.GetNumberOfComponents()
    if dimension_count != 3 and (dimension_count, channel_count) != (4, 1):
        cause = f"it has {dimension_count} axes and {channel_count} channel(s)"
        raise InputError(f"{path}: {cause}. Pass 3D, or 3D plus time.")
    shape = tuple(reader.GetDimensions(axis) for axis in range(3))
    frame_count = reader.GetDimensions(3) if dimension_count == 4 else channel_count

    def load_voxels() -> np.ndarray:
        # ITK's Python bindings support few pixel types for a series, and float can represent any scan.
        if dimension_count == 4:
            voxels = itk.array_from_image(itk.imread(str(path), itk.F, imageio=reader)).transpose(0, 3, 2, 1)
            return voxels if frame_count > 1 else voxels[0]
        if channel_count == 1:
            return itk.array_from_image(itk.imread(str(path), imageio=reader)).T
        vector_reader = itk.ImageFileReader[itk.VectorImage[itk.F, 3]].New(FileName=str(path), ImageIO=reader)
        vector_reader.Update()
        return itk.array_from_image(vector_reader.GetOutput()).T

    spacing_mm = tuple(reader.GetSpacing(axis) for axis in range(3))
    directions = np.column_stack([list(reader.GetDirection(axis))[:3] for axis in range(3)])
    affine = make_affine(directions * spacing_mm, [reader.GetOrigin(axis) for axis in range(3)])
    with path.open("rb") as file:
        header_bytes = file.read(MAX_HEADER_BYTES).partition(b"ElementDataFile")[0]
    ras_affine = LPS_TO_RAS @ affine if DIRECTION_FIELD_PATTERN.search(header_bytes) else None
    return Header("MetaImage", shape, frame_count, spacing_mm, ras_affine, load_voxels, (path,))
