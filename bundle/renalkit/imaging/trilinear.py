"""Compiled trilinear interpolation, for jobs that rotate or deform many volumes. Loading takes about 0.5 s."""

import numpy as np

from renalkit.imaging.geometry import VOXEL_HALF_WIDTH, Grid
from renalkit.imaging.image import Image
from renalkit.utils.jit import compile_inline, compile_kernel

WEIGHT_BITS = 7  # of `warp_bytes`, whose products then fit in 16 bits
BYTE_LANES = 0x01010101  # multiplies a byte into all four of an integer


def interpolate(image: Image, grid: Grid, outside: float | None = None) -> np.ndarray:
    """Resample `image` to `grid` as `resample` does.

    This is fastest when the frame axis is last in memory.
    """
    frames_last = np.moveaxis(image.voxels, 0, -1) if image.voxels.ndim == 4 else image.voxels[..., None]
    values = np.empty((*grid.shape, frames_last.shape[-1]), np.float32)
    source, index_map = np.require(frames_last, np.float32, ["C", "W"]), image.grid.get_index_map_from(grid)
    _resample_kernel(source, index_map, np.inf if outside is None else VOXEL_HALF_WIDTH, float(outside or 0), values)
    return np.moveaxis(values, -1, 0) if image.voxels.ndim == 4 else values[..., 0]


def warp(volume: np.ndarray, offsets_voxels: np.ndarray, scale: float) -> np.ndarray:
    """Sample `volume` at each voxel index plus `scale * offsets_voxels`, of shape (3, *volume.shape)."""
    values = np.empty(volume.shape, np.float32)
    _warp_kernel(np.require(volume, np.float32, ["C", "W"]), offsets_voxels, float(scale), values)
    return values


def warp_bytes(source: np.ndarray, nodes: np.ndarray, shape: tuple[int, ...], step: int, limit: int) -> np.ndarray:
    """Resample a four-channel uint8 volume through a smooth deformation, and return its values, (voxels, 4).

    The last channel is a label, and takes the nearest voxel's value.

    Args:
        source: C-ordered uint8 values, (x, y, z, 4).
        nodes: The position in `source` of every `step`-th output voxel along each axis, (3, x, y, z).
        shape: The output shape, which the nodes must extend beyond.
        step: The spacing of the nodes, in output voxels.
        limit: Where the nearest voxel's first channel is at least this, interpolation may be skipped.
    """
    z_weights = np.maximum(1 - abs(np.arange(shape[2])[:, None] / step - np.arange(nodes.shape[3])), 0) * 2**WEIGHT_BITS
    rows = np.tensordot(nodes.astype(np.float32), z_weights.T.astype(np.float32), 1)
    values = np.empty(shape, np.uint32)
    _warp_bytes_kernel(source.view(np.uint32)[..., 0], rows, step, limit, values)
    return values.view(np.uint8).reshape(-1, 4)


@compile_inline
def _find_neighbours(position: float, size: int, stride: int) -> tuple[int, int, np.float32]:
    """Return the flat offsets of the voxels below and above `position`, clamped to `size`, and the upper weight."""
    position = min(max(position, 0.0), size - 1.0)
    low = int(position)
    return low * stride, min(low + 1, size - 1) * stride, np.float32(position - low)


@compile_inline
def _blend(low: np.float32, high: np.float32, weight: np.float32) -> np.float32:
    return low + weight * (high - low)


@compile_inline
def _interpolate_voxel(source: np.ndarray, x: tuple, y: tuple, z: tuple, frame: int) -> np.float32:
    """Interpolate the flat `source` between the results of `_find_neighbours` for each axis."""
    low, high = np.uint64(z[0] + frame), np.uint64(z[1] + frame)  # unsigned indices need no check for a negative value
    a, b, c, d = np.uint64(x[0] + y[0]), np.uint64(x[0] + y[1]), np.uint64(x[1] + y[0]), np.uint64(x[1] + y[1])
    x_low, x_high = _blend(source[a + low], source[a + high], z[2]), _blend(source[c + low], source[c + high], z[2])
    near = _blend(x_low, _blend(source[b + low], source[b + high], z[2]), y[2])
    far = _blend(x_high, _blend(source[d + low], source[d + high], z[2]), y[2])
    return _blend(near, far, x[2])


@compile_kernel
def _resample_kernel(
    volume: np.ndarray, index_map: np.ndarray, margin: float, outside: float, values: np.ndarray
) -> None:
    (width, height, depth, frame_count), source = volume.shape, volume.ravel()
    step_x, step_y, step_z = index_map[:3, 2]
    for i, j in np.ndindex(values.shape[:2]):
        row_x = index_map[0, 0] * i + index_map[0, 1] * j + index_map[0, 3]
        row_y = index_map[1, 0] * i + index_map[1, 1] * j + index_map[1, 3]
        row_z = index_map[2, 0] * i + index_map[2, 1] * j + index_map[2, 3]
        for k in range(values.shape[2]):
            u, v, w = row_x + step_x * k, row_y + step_y * k, row_z + step_z * k
            if max(-u, -v, -w, u - width + 1, v - height + 1, w - depth + 1) > margin:
                for frame in range(frame_count):
                    values[i, j, k, frame] = outside
                continue
            x = _find_neighbours(u, width, height * depth * frame_count)
            y, z = _find_neighbours(v, height, depth * frame_count), _find_neighbours(w, depth, frame_count)
            for frame in range(frame_count):
                values[i, j, k, frame] = _interpolate_voxel(source, x, y, z, frame)


@compile_kernel
def _warp_kernel(volume: np.ndarray, offsets_voxels: np.ndarray, scale: float, values: np.ndarray) -> None:
    (width, height, depth), source = volume.shape, volume.ravel()
    for i, j in np.ndindex(width, height):
        for k in range(depth):
            x = _find_neighbours(i + scale * offsets_voxels[0, i, j, k], width, height * depth)
            y = _find_neighbours(j + scale * offsets_voxels[1, i, j, k], height, depth)
            z = _find_neighbours(k + scale * offsets_voxels[2, i, j, k], depth, 1)
            values[i, j, k] = _interpolate_voxel(source, x, y, z, 0)


@compile_inline
def _blend_bytes(low: int, high: int, weight: int) -> np.uint8:
    weight = np.int64(weight) & 2**WEIGHT_BITS - 1  # type: ignore[assignment]
    total = np.int64(low) * (2**WEIGHT_BITS - weight) + np.int64(high) * weight
    return np.uint8((total + 2**WEIGHT_BITS // 2) >> WEIGHT_BITS)


@compile_kernel
def _warp_bytes_kernel(volume: np.ndarray, rows: np.ndarray, step: int, limit: int, values: np.ndarray) -> None:
    """Process each row in passes, so that the compiler can vectorise all but the two that gather from `volume`."""
    source, length, strides = volume.ravel(), values.shape[2], (volume.shape[1] * volume.shape[2], volume.shape[2], 1)
    lowest, nearest, blended = np.empty(length, np.uint32), np.empty(length, np.uint32), np.empty(length, np.uint32)
    weights, corners = np.empty((3, length), np.uint32), np.empty((8, length), np.uint32)
    weight_bytes, corner_bytes, blended_bytes = weights.view(np.uint8), corners.view(np.uint8), blended.view(np.uint8)
    for i, j in np.ndindex(values.shape[:2]):
        a, b, u, v = i // step, j // step, np.float32(i % step / step), np.float32(j % step / step)
        lowest[:], nearest[:] = 0, 0
        for axis in range(3):
            max_position, stride = np.float32(((volume.shape[axis] - 1) << WEIGHT_BITS) - 1), np.int32(strides[axis])
            for k in range(length):
                near = _blend(rows[axis, a, b, k], rows[axis, a, b + 1, k], v)
                far = _blend(rows[axis, a + 1, b, k], rows[axis, a + 1, b + 1, k], v)
                position = np.int32(min(max(_blend(near, far, u), np.float32(0)), max_position))
                lowest[k] += (position >> WEIGHT_BITS) * stride
                nearest[k] += (position + 2**WEIGHT_BITS // 2 >> WEIGHT_BITS) * stride
                weights[axis, k] = (position & 2**WEIGHT_BITS - 1) * BYTE_LANES
        start, stop = length, 0
        for k in range(length):
            values[i, j, k] = source[nearest[k]]
            if values[i, j, k] & 255 < limit:
                start, stop = min(start, k), k + 1
        span, byte_span = range(np.uint32(start), np.uint32(stop)), range(np.uint32(4 * start), np.uint32(4 * stop))
        for pair in range(4):
            offset = np.uint32(pair // 2 * strides[0] + pair % 2 * strides[1])
            for k in span:
                corners[pair, k] = source[lowest[k] + offset]
                corners[pair + 4, k] = source[lowest[k] + offset + np.uint32(1)]
        for k in byte_span:
            x, y, z = weight_bytes[0, k], weight_bytes[1, k], weight_bytes[2, k]
            low = _blend_bytes(corner_bytes[0, k], corner_bytes[4, k], z)
            near_byte = _blend_bytes(low, _blend_bytes(corner_bytes[1, k], corner_bytes[5, k], z), y)
            low = _blend_bytes(corner_bytes[2, k], corner_bytes[6, k], z)
            far_byte = _blend_bytes(low, _blend_bytes(corner_bytes[3, k], corner_bytes[7, k], z), y)
            blended_bytes[k] = _blend_bytes(near_byte, far_byte, x)
        for k in span:
            values[i, j, k] = blended[k] & 0xFFFFFF | values[i, j, k] & 0xFF000000
