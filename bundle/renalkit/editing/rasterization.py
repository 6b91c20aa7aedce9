"""Rasterization of a pointer path onto one slice of a grid."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.draw import polygon2mask

from renalkit.imaging.geometry import Box, Grid
from renalkit.utils.errors import InputError

PATH_STEP_PIXELS = 0.25  # Maximum sampling interval along a path. Heuristic.
# Paths are snapped to this many steps per pixel. Otherwise an affine's rounding error, about 1e-6 mm in NIfTI, decides
# whether a pixel centre on a polygon's edge is inside. A power of two keeps the edge test exact.
SUBPIXEL_STEP_COUNT = 256


@dataclass(frozen=True, eq=False)
class SliceAnnotation:
    """A boolean mask `inside`, of shape (u, v), on slice `index` along `axis`."""

    axis: int
    index: int
    inside: np.ndarray

    @classmethod
    def from_stroke(cls, grid: Grid, axis: int, path_mm: np.ndarray, radius_mm: float) -> "SliceAnnotation":
        """Rasterize a brush stroke: the pixels that the path crosses or whose centres are within `radius_mm` of it.

        Args:
            grid: Grid of the scan.
            axis: Array axis normal to the slice.
            path_mm: World coordinates of the path, (n, 3). The first point selects the slice.
            radius_mm: Brush radius.

        Raises:
            InputError: If the stroke covers no pixel of the slice.
        """
        index, path, shape = _project_to_slice(grid, axis, path_mm)
        step_counts = (np.abs(np.diff(path, axis=0)).max(axis=1) / PATH_STEP_PIXELS).astype(int)
        segments = map(np.linspace, path[:-1], path[1:], 2 + step_counts)
        path, pixel_mm = np.vstack([path[:1], *segments]), np.delete(grid.spacing_mm, axis)
        pixels = np.indices(shape).reshape(2, -1).T
        margin = radius_mm / pixel_mm + 1
        pixels = pixels[((pixels >= path.min(axis=0) - margin) & (pixels <= path.max(axis=0) + margin)).all(axis=1)]
        distances_mm = KDTree(path * pixel_mm).query(pixels * pixel_mm, distance_upper_bound=radius_mm)[0]
        path_pixels, mask = np.rint(path).astype(int), np.zeros(shape, bool)
        mask[tuple(pixels[np.isfinite(distances_mm)].T)] = True
        mask[tuple(path_pixels[((path_pixels >= 0) & (path_pixels < shape)).all(axis=1)].T)] = True
        if not mask.any():
            raise InputError("The stroke is outside the scan.")
        return cls(axis, index, mask)

    @classmethod
    def from_polygon(cls, grid: Grid, axis: int, path_mm: np.ndarray) -> "SliceAnnotation":
        """Rasterize the interior of the polygon formed by joining the ends of a path.

        Args:
            grid: Grid of the scan.
            axis: Array axis normal to the slice.
            path_mm: World coordinates of the vertices, (n, 3). The first vertex selects the slice.

        Raises:
            InputError: If the polygon encloses no pixel.
        """
        index, path, shape = _project_to_slice(grid, axis, path_mm)
        mask = ndimage.binary_opening(ndimage.binary_fill_holes(polygon2mask(shape, path)))
        if not mask.any():
            raise InputError("The outline encloses no pixels. Draw a closed outline around the kidney.")
        return cls(axis, index, mask)

    @classmethod
    def from_literal_polygon(cls, grid: Grid, axis: int, path_mm: np.ndarray) -> "SliceAnnotation":
        """Rasterize exactly the pixels whose centres lie in a polygon. The arguments are those of `from_polygon`."""
        index, path, shape = _project_to_slice(grid, axis, path_mm)
        if len(path) < 3 or not (mask := polygon2mask(shape, path)).any():
            raise InputError("The polygon encloses no pixels. Click at least three corners.")
        return cls(axis, index, mask)

    def get_indices(self) -> np.ndarray:
        """Return the voxel indices of the annotated pixels, (n, 3)."""
        return np.insert(np.argwhere(self.inside), self.axis, self.index, axis=1)

    def get_box(self, grid: Grid, margin_mm: float) -> Box:
        """Return the bounding box of the annotation, expanded by `margin_mm` and clipped to `grid`."""
        indices, margin = self.get_indices(), np.ceil(margin_mm / grid.spacing_mm).astype(int)
        low = np.maximum(indices.min(axis=0) - margin, 0)
        high = np.minimum(indices.max(axis=0) + margin + 1, grid.shape)
        return tuple(map(slice, low.tolist(), high.tolist()))

    def to_voxels(self, box: Box) -> np.ndarray:
        """Return the annotation as a 3D boolean mask over `box`, which must contain it."""
        mask = np.zeros([axis_slice.stop - axis_slice.start for axis_slice in box], bool)
        mask[tuple((self.get_indices() - [axis_slice.start for axis_slice in box]).T)] = True
        return mask


def _project_to_slice(grid: Grid, axis: int, path_mm: np.ndarray) -> tuple[int, np.ndarray, tuple[int, ...]]:
    """Return the slice index of the first point, the path in pixel coordinates (n, 2), and the slice shape."""
    indices, shape = grid.to_index(path_mm), np.delete(grid.shape, axis)
    index = int(np.clip(np.floor(indices[0, axis] + 0.501), 0, grid.shape[axis] - 1))
    path = np.clip(np.delete(indices, axis, axis=1), -shape, 2 * shape)
    return index, np.rint(path * SUBPIXEL_STEP_COUNT) / SUBPIXEL_STEP_COUNT, tuple(shape.tolist())
