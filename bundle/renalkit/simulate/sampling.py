"""The scanner's sampling of a phantom, and the voxel order in which it stores a scan."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from renalkit.imaging.geometry import AXIAL, Grid
from renalkit.imaging.image import Image

PHANTOM_BLUR_VOXELS = 0.3  # interpolates smoothly between the phantom's voxels
MIN_WEIGHT = 1e-3


def make_sampling_matrices(source: Grid, shape: ArrayLike, width_mm: ArrayLike, blur_mm: ArrayLike) -> list[np.ndarray]:
    """Return one (target size, source size) matrix per axis, for `apply_along_axes`.

    Args:
        source: The phantom's grid.
        shape: The shape of the scan, which covers the same volume.
        width_mm: The width of the box filter, scalar or per axis.
        blur_mm: The standard deviation of the Gaussian that blurs the box, scalar or per axis.
    """
    matrices, (widths, blurs) = [], (np.divide(value_mm, source.spacing_mm) for value_mm in (width_mm, blur_mm))
    for source_size, size, width, blur in zip(source.shape, np.asarray(shape), widths, blurs, strict=True):
        centres = np.clip((np.arange(size) + 0.5) * source_size / size - 0.5, 0, source_size - 1)
        distances = np.abs(centres[:, None] - np.arange(source_size))
        weights = special.ndtr((max(width, 1) / 2 - distances) / np.hypot(blur, PHANTOM_BLUR_VOXELS))
        weights[weights < MIN_WEIGHT] = 0
        matrices.append(weights / weights.sum(axis=1, keepdims=True))
    return matrices


def to_scanner_order(image: Image, slice_axis: int) -> Image:
    """Reorder a canonical axial or coronal `image` to DICOM's (column, row, slice) axes and directions."""
    image = image.crop(np.s_[::-1, ::-1, :: 1 if slice_axis == AXIAL else -1])
    if slice_axis == AXIAL:
        return image.replace_voxels(np.ascontiguousarray(image.voxels))
    return replace(image, voxels=image.voxels.swapaxes(-1, -2).copy(), affine=image.affine[:, [0, 2, 1, 3]])
