"""The filled outline of one kidney on one slice."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import IN_PLANE_AXES, Grid, find_bounding_box, get_box_start
from renalkit.imaging.image import Image
from renalkit.imaging.resample import VOXEL_HALF_WIDTH, resample

MARGIN_PER_RADIUS = 1.5  # Padding around an outline's distance map. Heuristic.


def compute_edge_distance_mm(mask: np.ndarray, pixel_mm: np.ndarray) -> np.ndarray:
    """Return the signed distance of each pixel to the edge of the 2D `mask`, negative inside."""
    outside_mm, inside_mm = (ndimage.distance_transform_edt(region, pixel_mm) for region in (~mask, mask))
    half_pixel_mm = pixel_mm.min() / 2
    return np.where(mask, half_pixel_mm - inside_mm, outside_mm - half_pixel_mm)


@dataclass(frozen=True, eq=False)
class SliceOutline:
    """An outline stored as signed distances: `plane.voxels` has shape (u, v, 1), in mm, negative inside."""

    plane: Image

    @classmethod
    def from_slice(cls, mask: np.ndarray, grid: Grid, axis: int, index: int) -> "SliceOutline":
        """Create an outline from a filled 2D mask.

        Args:
            mask: Non-empty boolean mask with the shape of one slice of `grid`.
            grid: The 3D grid that contains the slice.
            axis: Array axis of `grid` that is normal to the slice.
            index: Slice index along `axis`.
        """
        pixel_mm = grid.spacing_mm[IN_PLANE_AXES[axis]]
        box = find_bounding_box(mask)
        radius_mm = max(np.multiply(mask[box].shape, pixel_mm)) / 2
        margin_pixels = np.ceil(MARGIN_PER_RADIUS * radius_mm / pixel_mm).astype(int)
        padded = np.pad(mask[box], [(width, width) for width in margin_pixels])
        signed_distance_mm = compute_edge_distance_mm(padded, pixel_mm).astype(np.float32)
        affine = grid.affine[:, [*IN_PLANE_AXES[axis], axis, 3]].copy()
        affine[:3, 3] = grid.to_world(np.insert(get_box_start(box) - margin_pixels, axis, index))
        return cls(Image(signed_distance_mm[..., None], affine))

    @cached_property
    def points_mm(self) -> np.ndarray:
        """World positions of the interior pixels, shape (n, 3)."""
        return self.plane.grid.to_world(np.argwhere(self.plane.voxels < 0))

    @property
    def normal(self) -> np.ndarray:
        normal = np.cross(self.plane.affine[:3, 0], self.plane.affine[:3, 1])
        return normal / np.linalg.norm(normal)

    def compute_signed_distance_mm(self, grid: Grid) -> np.ndarray:
        """Return the distance from each voxel's projection onto the slice to the outline, negative inside."""
        return resample(self.plane, grid)

    def compute_plane_distance_mm(self, grid: Grid) -> np.ndarray:
        """Return the distance of each voxel of `grid` from the slice plane."""
        normal_projection = np.eye(4)
        normal_projection[0] = np.append(self.normal, -self.normal @ self.plane.affine[:3, 3]).round(9) @ grid.affine
        return np.broadcast_to(np.abs(Grid(grid.shape, normal_projection).get_coordinates_mm()[0]), grid.shape)

    def get_slice_mask(self, grid: Grid) -> np.ndarray:
        """Return the mask of the voxels of `grid` that the slice plane intersects."""
        half_thickness_mm = VOXEL_HALF_WIDTH * np.abs(self.normal @ grid.affine[:3, :3]).max()
        return self.compute_plane_distance_mm(grid) <= half_thickness_mm

    def get_seeds(self, grid: Grid, margin_mm: float = 0) -> np.ndarray:
        """Return the mask of the slice voxels that lie more than `margin_mm` inside the outline.

        For a thin outline, the margin is limited to a third of the maximum depth.
        """
        depth_mm = min(margin_mm, -float(self.plane.voxels.min()) / 3)
        return self.get_slice_mask(grid) & (self.compute_signed_distance_mm(grid) < -depth_mm)

    def transform(self, world_transform: np.ndarray) -> "SliceOutline":
        return SliceOutline(Image(self.plane.voxels, world_transform @ self.plane.affine))


def compute_outlined_fraction(probability: Image, outlines: Sequence[SliceOutline]) -> float:
    """Return the fraction of the area inside `outlines` where `probability` exceeds 0.5."""
    planes = [outline.plane for outline in outlines]
    is_kidney = [resample(probability, plane.grid, outside=0)[plane.voxels < 0] > 0.5 for plane in planes]
    return float(np.concatenate(is_kidney).mean())


Outlines = dict[int, list[SliceOutline]]  # By side.
