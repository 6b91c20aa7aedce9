"""Resampling of voxel values between grids."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from renalkit.imaging.geometry import VOXEL_HALF_WIDTH, Grid
from renalkit.imaging.image import Image

PARALLEL_TOLERANCE_VOXELS = 1e-3  # Over the full extent of an axis. Heuristic.
MAX_SCIPY_FRAME_COUNT = 2  # scipy is four times slower than the compiled kernel, but finishes before that has loaded.
BLOCK_SIZE_TOLERANCE_VOXELS = 0.25  # By which an averaged block may exceed the requested spacing. Heuristic.


def resample(image: Image, grid: Grid, outside: float | None = None, *, is_repeated: bool = False) -> np.ndarray:
    """Resample `image` to `grid` by trilinear interpolation, as float32.

    Positions beyond the image get the value `outside`, or the nearest edge value if `outside` is None. A job that
    resamples many volumes sets `is_repeated`, which selects matrix products and the compiled kernel.
    """
    index_map = image.grid.get_index_map_from(grid)[:3]
    index_map[:, :3] *= np.abs(index_map[:, :3]) * grid.shape > PARALLEL_TOLERANCE_VOXELS
    is_nonzero = index_map[:, :3] != 0
    is_parallel = (is_nonzero.sum(axis=0) == 1).all() and (is_nonzero.sum(axis=1) == 1).all()
    if is_repeated and is_parallel and is_nonzero.diagonal().all():
        axes = zip(index_map.diagonal(), index_map[:, 3], grid.shape, image.grid.shape, strict=True)
        matrices = [_make_interpolation_matrix(start + step * np.arange(n), size) for step, start, n, size in axes]
        values = apply_along_axes(np.ascontiguousarray(image.voxels, np.float32), matrices)
    elif is_parallel:
        values = _resample_separable(image.voxels, index_map, grid.shape)
    elif is_repeated or image.frames > MAX_SCIPY_FRAME_COUNT:
        from renalkit.imaging.trilinear import interpolate

        return interpolate(image, grid, outside)
    else:
        values = _resample_oblique(image, grid)
    if outside is not None:
        for positions, size in zip(Grid(grid.shape, index_map).get_coordinates_mm(), image.grid.shape, strict=True):
            if (is_outside := (positions < -VOXEL_HALF_WIDTH) | (positions > size - 1 + VOXEL_HALF_WIDTH)).any():
                np.copyto(values, outside, where=is_outside)
    return values


def sample_points(image: Image, points_mm: np.ndarray, order: int = 1, mode: str = "nearest") -> np.ndarray:
    """Interpolate `image` at `points_mm`, (3, ...). `order` and `mode` are those of `ndimage.map_coordinates`."""
    to_index = np.linalg.inv(image.affine)
    indices = to_index[:3, :3] @ points_mm.reshape(3, -1) + to_index[:3, 3:]
    values = ndimage.map_coordinates(image.voxels, indices, np.float32 if order else None, order, mode)
    return values.reshape(points_mm.shape[1:])


def shrink(image: Image, spacing_mm: ArrayLike) -> Image:
    """Downsample by averaging the largest whole voxel blocks that fit in `spacing_mm`, to prevent aliasing."""
    factors = (np.asarray(spacing_mm) / image.grid.spacing_mm + BLOCK_SIZE_TOLERANCE_VOXELS).astype(int)
    factors, voxels = np.clip(factors, 1, image.grid.shape), image.voxels
    for axis, factor in zip((-3, -2, -1), factors, strict=True):
        if factor > 1:
            axis_first = np.moveaxis(voxels, axis, 0)
            cropped_length = len(axis_first) // factor * factor
            block_values = axis_first[0:cropped_length:factor].astype(np.float32)
            for offset in range(1, factor):
                block_values += axis_first[offset:cropped_length:factor]
            block_values /= factor
            voxels = np.moveaxis(block_values, 0, axis)
    affine = image.affine @ np.diag([*factors, 1.0])
    affine[:3, 3] = image.grid.to_world((factors - 1) / 2)
    return replace(image, voxels=voxels, affine=affine)


def resample_to_label_map(probabilities: dict[int, list[Image]], grid: Grid) -> np.ndarray:
    """Return a uint8 label map on `grid`, with the label of highest resampled probability above 0.5 in each voxel."""
    labels = np.zeros(grid.shape, np.uint8, order="F")
    processed_maps: list[Image] = []
    for label, probability_maps in probabilities.items():
        for probability in probability_maps:
            box = grid.find_covering_box(probability.grid)
            region = grid.crop(box)
            values = resample(probability, region, outside=0)
            is_selected = values > 0.5
            if labels[box][is_selected].any():
                for competing_probability in processed_maps:
                    is_selected &= values > resample(competing_probability, region, outside=0)
            labels[box][is_selected] = label
            processed_maps.append(probability)
    return labels


def _make_interpolation_matrix(positions: np.ndarray, size: int) -> np.ndarray:
    """Return the (len(positions), size) weights that linearly interpolate `size` samples at fractional indices."""
    return np.maximum(1 - np.abs(np.clip(positions, 0, size - 1)[:, None] - np.arange(size)), 0)


def apply_along_axes(values: np.ndarray, matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Apply a (new size, old size) matrix along each of the last three axes, in the order that needs least work."""
    for axis in np.argsort([len(matrix) / matrix.shape[1] for matrix in matrices]) - 3:
        matrix, shape = matrices[axis].astype(np.float32), list(values.shape)
        if axis == -1:
            values = values.reshape(-1, shape[-1]) @ matrix.T
        else:
            values = matrix @ values.reshape(-1, shape[axis], math.prod(shape[axis + 1 :]))
        shape[axis] = len(matrix)
        values = values.reshape(shape)
    return values


def _resample_separable(voxels: np.ndarray, index_map: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resample between grids whose axes are parallel, in any order, by linear interpolation along each axis."""
    source_axes = np.abs(index_map[:, :3]).argmax(axis=0)
    leading_axis_count = voxels.ndim - 3
    voxels = voxels.transpose(*range(leading_axis_count), *(source_axes + leading_axis_count))
    # `take` is fast on a C-ordered array, so transpose to memory order.
    memory_order = np.argsort(-np.abs(voxels.strides), kind="stable")
    values = voxels.transpose(memory_order)
    # Start with the axis that is downsampled most, which minimises the data for the remaining axes.
    for axis in np.argsort(np.divide(shape, voxels.shape[leading_axis_count:])):
        memory_axis = memory_order.tolist().index(axis + leading_axis_count)
        step, start = index_map[source_axes[axis], [axis, 3]]
        positions = np.clip(start + step * np.arange(shape[axis]), 0, values.shape[memory_axis] - 1)
        lower_indices = positions.astype(np.intp)
        lower_values = np.asarray(values.take(lower_indices, memory_axis, mode="clip"), np.float32)
        values = np.asarray(values.take(lower_indices + 1, memory_axis, mode="clip"), np.float32)
        values -= lower_values
        values *= (positions - lower_indices).astype(np.float32).reshape(-1, *[1] * (values.ndim - 1 - memory_axis))
        values += lower_values
    return values.transpose(np.argsort(memory_order))


def _resample_oblique(image: Image, grid: Grid) -> np.ndarray:
    values = np.empty((*image.voxels.shape[:-3], *grid.shape), np.float32)
    index_map = image.grid.get_index_map_from(grid)
    for frame in np.ndindex(values.shape[:-3]):
        source = image.voxels[frame].astype(np.float32, copy=False)
        ndimage.affine_transform(source, index_map, output=values[frame], order=1, mode="nearest")
    return values
