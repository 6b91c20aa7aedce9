"""Shape-based interpolation of a reader's edits across the slices between them."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy import ndimage

MARGIN_MM = 4.0  # around the interpolated edit, within which a slice takes the interpolated contour. Heuristic.


def interpolate_edits(
    before: np.ndarray, after: np.ndarray, indices: Sequence[int], pixel_mm: np.ndarray
) -> np.ndarray:
    """Return `after`, with the edits on the slices `indices` carried across the slices between them.

    The contour of a slice changes only near those edits, so the rest of it is kept.

    Args:
        before: A boolean mask before the edits, (slices, u, v).
        after: The mask after them.
        indices: The edited slices, in ascending order.
        pixel_mm: The spacing along u and v.
    """
    result = after.copy()
    for first, last in pairwise(indices):
        ends = [first, last]
        shapes = after[ends], after[ends] & ~before[ends], before[ends] & ~after[ends]
        distances_mm = np.stack([_compute_signed_distances_mm(pair, pixel_mm) for pair in shapes], axis=-1)
        for index in range(first + 1, last):
            fraction = (index - first) / (last - first)
            contour_mm, added_mm, removed_mm = np.moveaxis(
                np.tensordot([1 - fraction, fraction], distances_mm, 1), -1, 0
            )
            result[index] |= (contour_mm < 0) & (added_mm < MARGIN_MM)
            result[index] &= (contour_mm < 0) | (removed_mm >= MARGIN_MM)
    return result


def _compute_signed_distances_mm(pair: np.ndarray, pixel_mm: np.ndarray) -> np.ndarray:
    """Return the distance to each of two masks' contours, negative inside. A shape tapers towards an empty mask."""
    distances_mm = np.full(pair.shape, 1e6)
    for mask, distance_mm in zip(np.pad(pair, ((0, 0), (1, 1), (1, 1))), distances_mm, strict=True):
        if mask.any():
            outer_mm, inner_mm = (ndimage.distance_transform_edt(region, pixel_mm) for region in (~mask, mask))
            distance_mm[...] = (outer_mm - inner_mm)[1:-1, 1:-1]
    for index in (0, 1):
        if pair[index].any() and not pair[1 - index].any():
            distances_mm[1 - index] = distances_mm[index] - distances_mm[index].min()
    return distances_mm
