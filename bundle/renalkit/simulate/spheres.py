"""Spheres, which model cysts, medullary pyramids, the urinary tract and bowel loops.

A set of spheres is an array (spheres, 6): the centre and radius in mm, the `Tissue`, and the organ that contains it: a
kidney's side, `IN_LIVER` or 0.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from renalkit.imaging.geometry import Grid
from renalkit.utils.jit import compile_kernel

RADIUS, TISSUE, SIDE = range(3, 6)  # column indices
IN_LIVER = -1
FILL_DISTANCE_MM = 50.0  # stored for voxels that are near no sphere
EXACT_MARGIN_MM = 4.0  # distances are exact up to this far outside a sphere
AXIS_SCALE_LOG_STD = 0.09  # makes each sphere a slightly different ellipsoid


class Packing(NamedTuple):
    """For each voxel, the index of the nearest sphere, and the signed distances to the two nearest sphere surfaces.

    Overlapping spheres therefore meet in a nearly planar boundary.
    """

    indices: np.ndarray
    nearest_mm: np.ndarray
    second_nearest_mm: np.ndarray


def make_spheres(centres_mm: ArrayLike, radii_mm: ArrayLike, tissue: int, side: int = 0) -> np.ndarray:
    """Return spheres with `centres_mm`, (spheres, 3), and `radii_mm`, which is a scalar or (spheres,)."""
    spheres = np.empty((np.size(centres_mm) // 3, 6))
    spheres[:, :3], spheres[:, RADIUS], spheres[:, TISSUE:] = np.reshape(centres_mm, (-1, 3)), radii_mm, (tissue, side)
    return spheres


def pack_spheres(grid: Grid, spheres: np.ndarray, random: np.random.Generator) -> Packing:
    """Assign each voxel of `grid` to its nearest sphere. The returned arrays are flat, in C order."""
    distances_mm = np.full((2, *grid.shape), FILL_DISTANCE_MM, np.float32)
    indices = np.zeros(grid.shape, np.int32)
    steps_mm = grid.spacing_mm * np.exp(random.normal(0, AXIS_SCALE_LOG_STD, (len(spheres), 3)))
    ellipsoids = np.column_stack([grid.to_index(spheres[:, :3]), steps_mm, spheres[:, RADIUS]])
    _rasterize_ellipsoids(ellipsoids.astype(np.float32), indices, *distances_mm)
    return Packing(indices.ravel(), *distances_mm.reshape(2, -1))


@compile_kernel
def _rasterize_ellipsoids(
    ellipsoids: np.ndarray, indices: np.ndarray, nearest_mm: np.ndarray, second_nearest_mm: np.ndarray
) -> None:
    for index in range(len(ellipsoids)):
        x, y, z, step_x, step_y, step_z, radius_mm = ellipsoids[index]
        extent_mm = radius_mm + EXACT_MARGIN_MM
        for i in range(max(int(x - extent_mm / step_x), 0), min(int(x + extent_mm / step_x) + 1, indices.shape[0])):
            for j in range(max(int(y - extent_mm / step_y), 0), min(int(y + extent_mm / step_y) + 1, indices.shape[1])):
                xy_distance_mm2 = np.float32(((i - x) * step_x) ** 2 + ((j - y) * step_y) ** 2)
                half_chord = np.sqrt(max(extent_mm**2 - xy_distance_mm2, 0)) / step_z
                start, stop = max(int(z - half_chord + 1), 0), max(min(int(z + half_chord + 1), indices.shape[2]), 0)
                # Unsigned indices and the absence of branches let the compiler vectorise this loop.
                for k in range(np.uint32(start), np.uint32(stop)):
                    offset_mm = (np.float32(k) - z) * step_z
                    distance_mm = np.sqrt(xy_distance_mm2 + offset_mm * offset_mm) - radius_mm
                    previous_mm = nearest_mm[i, j, k]
                    second_nearest_mm[i, j, k] = min(second_nearest_mm[i, j, k], max(distance_mm, previous_mm))
                    indices[i, j, k] = index if distance_mm < previous_mm else indices[i, j, k]
                    nearest_mm[i, j, k] = min(distance_mm, previous_mm)
