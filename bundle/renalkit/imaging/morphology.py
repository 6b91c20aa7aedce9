"""Morphological operations on masks, with sizes in millimetres."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from renalkit.imaging.geometry import make_box


def close_mask(mask: np.ndarray, spacing_mm: ArrayLike, radius_mm: float) -> np.ndarray:
    """Return the morphological closing of `mask` with a cube of half-width `radius_mm`."""
    radius_voxels = np.rint(radius_mm / np.asarray(spacing_mm)).astype(int)
    padded = np.pad(mask, [(width, width) for width in radius_voxels])
    closed = ndimage.minimum_filter(ndimage.maximum_filter(padded, 2 * radius_voxels + 1), 2 * radius_voxels + 1)
    return closed[make_box(radius_voxels, radius_voxels + mask.shape)]


def close_and_fill_mask(mask: np.ndarray, spacing_mm: ArrayLike, radius_mm: float) -> np.ndarray:
    """Return the closing of `mask` with a ball of `radius_mm`, including each cavity that the dilation seals.

    `mask` must be non-empty, with a margin of over `radius_mm` on every side.
    """
    dilated = ndimage.binary_fill_holes(dilate_mask(mask, spacing_mm, radius_mm))
    return ndimage.distance_transform_edt(dilated, spacing_mm) > radius_mm


def dilate_mask(mask: np.ndarray, spacing_mm: ArrayLike, radius_mm: float) -> np.ndarray:
    """Return the dilation of the non-empty `mask` with a ball of `radius_mm`."""
    return ndimage.distance_transform_edt(~mask, spacing_mm) <= radius_mm


def extract_surface(mask: np.ndarray) -> np.ndarray:
    return mask & ~ndimage.binary_erosion(mask)
