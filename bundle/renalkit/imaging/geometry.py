"""Voxel grids in patient space.

World coordinates are RAS millimetres: +x is the patient's right, +y anterior, +z superior.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

# Heuristic tolerances, not fitted to data.
LATTICE_TOLERANCE_VOXELS = 0.1  # The difference between two grids that is attributed to rounding.
POSITION_TOLERANCE_MM = 0.02
DIRECTION_COSINE_TOLERANCE = 1e-3
MIN_MIDLINE_DISTANCE_MM = 20.0  # From the other kidney or the midline, for position to determine the side.

RIGHT = 1
LEFT = 2
SIDE_NAMES = {RIGHT: "right", LEFT: "left"}
SIDE_COLOURS = {RIGHT: (255, 140, 0), LEFT: (0, 170, 255)}
PLANE_NAMES = ("sagittal", "coronal", "axial")  # By the world axis along which the slices are stacked.
CORONAL = 1
AXIAL = 2
IN_PLANE_AXES = ([1, 2], [0, 2], [0, 1])  # By the axis that is normal to the plane.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
VOXEL_HALF_WIDTH = 0.501  # Includes a rounding tolerance.

Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Grid:
    """A voxel grid: its `shape`, and the (4, 4) `affine` from voxel indices to RAS millimetres."""

    shape: tuple[int, ...]
    affine: np.ndarray

    @classmethod
    def from_box(cls, centre_mm: ArrayLike, size_mm: ArrayLike, shape: ArrayLike) -> "Grid":
        """Create a grid, aligned with the world axes, that fills a box. A negative `size_mm` mirrors that axis."""
        voxel_counts = np.asarray(shape, int)
        step_mm = np.asarray(size_mm, float) / voxel_counts
        origin_mm = np.asarray(centre_mm) - step_mm * (voxel_counts - 1) / 2
        return cls(tuple(voxel_counts.tolist()), make_affine(np.diag(step_mm), origin_mm))

    @classmethod
    def from_bounds(cls, bounds_mm: ArrayLike, spacing_mm: ArrayLike) -> "Grid":
        """Create a grid, aligned with the world axes, that is centred on the (2, 3) `bounds_mm` and covers them."""
        shape = np.ceil(np.ptp(bounds_mm, axis=0) / spacing_mm)
        return cls.from_box(np.mean(np.asarray(bounds_mm), axis=0), shape * spacing_mm, shape)

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_volume_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    def format_spacing(self) -> str:
        return " x ".join(f"{size:.3g}" for size in self.spacing_mm)

    def to_world(self, indices: ArrayLike) -> np.ndarray:
        return np.asarray(indices) @ self.affine[:3, :3].T + self.affine[:3, 3]

    def to_index(self, points_mm: ArrayLike) -> np.ndarray:
        return (np.asarray(points_mm) - self.affine[:3, 3]) @ np.linalg.inv(self.affine[:3, :3]).T

    def get_corners_mm(self) -> np.ndarray:
        """Return the outer corners of the outermost voxels, shape (8, 3)."""
        return self.to_world(list(product(*[(-0.5, size - 0.5) for size in self.shape])))

    def get_bounds_mm(self) -> np.ndarray:
        """Return the minimum and maximum world coordinates, shape (2, 3)."""
        corners_mm = self.get_corners_mm()
        return np.stack([corners_mm.min(axis=0), corners_mm.max(axis=0)])

    def get_coordinates_mm(self) -> list[np.ndarray]:
        """Return the world x, y and z of every voxel, each broadcastable to `shape`."""
        indices = np.indices(self.shape, np.float32, sparse=True)
        origin = np.zeros((1, 1, 1), np.float32)
        return [
            sum((step * index for step, index in zip(row[:3], indices, strict=True) if step), origin + row[3])
            for row in self.affine[:3].astype(np.float32)
        ]

    def get_points_mm(self) -> np.ndarray:
        """Return the position of every voxel, shape (3, x, y, z)."""
        return np.stack(np.broadcast_arrays(*self.get_coordinates_mm()))

    def crop(self, box: Box) -> "Grid":
        ranges = [range(size)[axis_slice] for size, axis_slice in zip(self.shape, box, strict=True)]
        affine = self.affine @ np.diag([*(axis_range.step for axis_range in ranges), 1])
        affine[:3, 3] = self.to_world([axis_range.start for axis_range in ranges])
        return Grid(tuple(len(axis_range) for axis_range in ranges), affine)

    def find_covering_box(self, other_grid: "Grid", margin_voxels: int = 1) -> Box:
        """Return the box of this grid that `other_grid` overlaps, plus a margin. The box is never empty."""
        corners = self.to_index(other_grid.get_corners_mm()).round(4)
        low = np.clip(np.floor(corners.min(axis=0)).astype(int) - margin_voxels, 0, np.array(self.shape) - 1)
        high = np.clip(np.ceil(corners.max(axis=0)).astype(int) + margin_voxels + 1, low + 1, self.shape)
        return make_box(low, high)

    def get_index_map_from(self, source_grid: "Grid") -> np.ndarray:
        """Return the (4, 4) matrix from voxel indices of `source_grid` to those of this grid."""
        return np.linalg.solve(self.affine, source_grid.affine)


def make_box(start: np.ndarray, stop: np.ndarray) -> Box:
    return tuple(map(slice, start.tolist(), stop.tolist()))


def get_box_start(box: Box) -> np.ndarray:
    return np.array([axis_slice.start for axis_slice in box])


def pad_mask(mask: np.ndarray, box: Box, margin_voxels: int | np.ndarray, grid: Grid) -> tuple[Box, np.ndarray]:
    """Return `box` and the `mask` that fills it, both extended by `margin_voxels` within the bounds of `grid`."""
    start, stop = get_box_start(box), get_box_start(box) + mask.shape
    low, high = np.maximum(start - margin_voxels, 0), np.minimum(stop + margin_voxels, grid.shape)
    return make_box(low, high), np.pad(mask, np.column_stack([start - low, high - stop]))


def find_bounding_box(mask: np.ndarray, margin_voxels: ArrayLike = 0) -> Box:
    """Return the bounding box of the non-zero voxels of a non-empty `mask`, expanded by `margin_voxels`."""
    box = [slice(None)] * mask.ndim
    margins = np.broadcast_to(margin_voxels, mask.ndim)
    # Process the axis with the largest stride first, so that later reductions read little data.
    for axis in np.argsort(-np.abs(mask.strides)):
        other_axes = tuple(other_axis for other_axis in range(mask.ndim) if other_axis != axis)
        # On uint8 data, `max` is about three times as fast as `any`.
        occupied = np.flatnonzero((np.max if mask.dtype == np.uint8 else np.any)(mask[tuple(box)], axis=other_axes))
        start, stop = occupied[0] - margins[axis], occupied[-1] + 1 + margins[axis]
        box[axis] = slice(max(int(start), 0), min(int(stop), mask.shape[axis]))
    return tuple(box)


def find_nonzero_indices(mask: np.ndarray) -> np.ndarray:
    """Return `np.argwhere(mask)`, computed faster for a large, mostly empty `mask`."""
    if not mask.any():
        return np.empty((0, mask.ndim), int)
    box = find_bounding_box(mask)
    return np.argwhere(mask[box]) + get_box_start(box)


def make_rotation_matrix(angles_deg: ArrayLike) -> np.ndarray:
    """Return the (3, 3) matrix of rotations about x, then y, then z."""
    from scipy.spatial.transform import Rotation

    return Rotation.from_euler("xyz", angles_deg, degrees=True).as_matrix()


def make_affine(linear: ArrayLike, translation: ArrayLike) -> np.ndarray:
    """Return the float64 (4, 4) affine of the (3, 3) matrix `linear` followed by the (3,) `translation`."""
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = linear, translation
    return affine


def make_centred_affine(centre_mm: ArrayLike, linear: np.ndarray) -> np.ndarray:
    """Return the (4, 4) world transform that applies the (3, 3) matrix `linear` with `centre_mm` as its fixed point."""
    return make_affine(linear, np.asarray(centre_mm) - linear @ np.asarray(centre_mm))
