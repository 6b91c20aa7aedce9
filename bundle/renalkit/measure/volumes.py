"""Size and position of each kidney in a mask."""

from dataclasses import dataclass

import numpy as np

from renalkit.imaging.geometry import SIDE_NAMES, find_bounding_box, find_nonzero_indices
from renalkit.imaging.image import Image
from renalkit.imaging.padding import measure_padding_contact_mm2

# Heuristic values.
TRUNCATION_AREA_MM2 = 40.0  # of contact with the scan's boundary
LENGTH_ITERATIONS = 4


@dataclass(frozen=True, eq=False)
class KidneySize:
    volume_ml: float
    length_mm: float
    centre_mm: np.ndarray
    truncated: bool
    long_axis: np.ndarray  # unit vector with a non-negative superior component
    width_mm: float  # the largest extent perpendicular to the long axis
    depth_mm: float  # the extent perpendicular to both

    @property
    def ellipsoid_volume_ml(self) -> float:
        return np.pi / 6 * self.length_mm * self.width_mm * self.depth_mm / 1000


def measure_kidney_sizes(mask: Image, scan: Image | None = None) -> dict[int, KidneySize]:
    """Measure each kidney. With `scan` on the mask's grid, a kidney that ends at its padding is also `truncated`."""
    if not mask.voxels.any():
        return {}
    box, grid = find_bounding_box(mask.voxels), mask.grid
    sizes = {}
    for side in SIDE_NAMES:
        indices = find_nonzero_indices(mask.voxels[box] == side) + np.array([axis_slice.start for axis_slice in box])
        if len(indices):
            face_voxel_counts = np.maximum((indices == 0).sum(axis=0), (indices + 1 == grid.shape).sum(axis=0))
            contact_mm2 = (face_voxel_counts * 1000 * grid.voxel_volume_ml / grid.spacing_mm).max()
            truncated = contact_mm2 > TRUNCATION_AREA_MM2 or (scan is not None and is_cut_by_padding(scan, indices))
            points_mm = grid.to_world(indices)
            volume_ml = len(indices) * grid.voxel_volume_ml
            centre_mm = points_mm.mean(axis=0)
            points_mm -= centre_mm
            _, middle_axis, long_axis = np.linalg.eigh(points_mm.T @ points_mm)[1].T
            long_axis *= -1 if long_axis[2] < 0 else 1
            length_mm = float(np.linalg.norm(_find_diameter_mm(points_mm, long_axis)))
            plane = np.stack([middle_axis, np.cross(long_axis, middle_axis)])
            section_mm = points_mm @ plane.T
            x_mm, y_mm = _find_diameter_mm(section_mm, np.array([1.0, 0.0]))
            width_mm = float(np.hypot(x_mm, y_mm))
            depth_mm = float(np.ptp(section_mm @ np.array([-y_mm, x_mm]))) / (width_mm or 1)
            sizes[side] = KidneySize(volume_ml, length_mm, centre_mm, bool(truncated), long_axis, width_mm, depth_mm)
    return sizes


def is_cut_by_padding(scan: Image, indices: np.ndarray) -> bool:
    """Return whether the kidney at voxel `indices`, (n, 3), ends at padding, a mask or the reconstruction circle."""
    start, stop = indices.min(axis=0), indices.max(axis=0) + 1
    kidney = np.zeros(stop - start, bool)
    kidney[tuple((indices - start).T)] = True
    return measure_padding_contact_mm2(scan, kidney, tuple(map(slice, start, stop))) > TRUNCATION_AREA_MM2


def _find_diameter_mm(centred_points_mm: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Return the vector between the farthest two points, searched from `direction`."""
    for _ in range(LENGTH_ITERATIONS):
        projections = centred_points_mm @ direction
        direction = centred_points_mm[projections.argmax()] - centred_points_mm[projections.argmin()]
    return direction
