"""Synthesis of the organs, spine, muscles, bowel, lungs and body wall that a label map lacks.

Positions and sizes are approximate adult values in mm, not fitted to data. They are relative to the anterior edge of
the spine, at the level of the kidneys.
"""

import re

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from renalkit.imaging.geometry import Grid, find_nonzero_indices
from renalkit.imaging.image import Image
from renalkit.imaging.random_fields import draw_random_field, draw_tube_field
from renalkit.imaging.resample import resample
from renalkit.simulate.anatomy import compute_renal_bounds_mm
from renalkit.simulate.tissues import Tissue

CYLINDER_MM = 3000  # a semi-axis that makes an ellipsoid a cylinder within the grid
# (pattern of the structure's name, tissue, centre, semi-axes, maximum deviation of both), in order of precedence.
RETROPERITONEAL_ELLIPSOIDS = [
    ("aorta", Tissue.ARTERY, (-9, 17, 0), (10, 10, CYLINDER_MM), 2),
    ("cava", Tissue.VEIN, (20, 20, 0), (12, 8, CYLINDER_MM), 2),
    *(("autochthon", Tissue.MUSCLE, (x, -54, 0), (30, 20, CYLINDER_MM), 4) for x in (-31, 31)),
    *(("psoas", Tissue.MUSCLE, (x, -8, -120), (18, 20, 165), 4) for x in (-36, 36)),
]
VISCERAL_ELLIPSOIDS = [
    ("gall.?bladder", Tissue.BILE, (65, 62, 28), (14, 22, 16), 5),
    ("spleen", Tissue.SPLEEN, (-100, -12, 70), (30, 50, 52), 9),
    ("liver", Tissue.LIVER, (75, 35, 75), (80, 90, 70), 10),
    ("pancreas", Tissue.PANCREAS, (-25, 42, 35), (55, 12, 15), 4),
    ("stomach", Tissue.BOWEL, (-45, 75, 75), (45, 32, 45), 12),
    ("heart", Tissue.HEART, (-20, 70, 175), (58, 45, 50), 6),
]
PELVIC_ELLIPSOIDS = [
    ("urinary", Tissue.URINE, (0, 62, -265), (40, 38, 32), 16),
    *(("hip_", Tissue.MARROW, (x, -8, -205), (11, 58, 55), 4) for x in (-102, 102)),
    *(("gluteus", Tissue.MUSCLE, (x, -35, -250), (42, 48, 80), 6) for x in (-98, 98)),
]
# A transplanted kidney in the right iliac fossa, which is not one of the two that a model labels.
GRAFT_ELLIPSOIDS = [
    ("graft", Tissue.VEIN, (58, 48, -180), (14, 12, 20), 3),
    ("graft", Tissue.CORTEX, (66, 56, -180), (31, 29, 57), 5),
]
GRAFT_PROBABILITY = 0.2  # for a label map of the upper abdomen
CANAL_RADIUS_MM = 8.0
VERTEBRA_OFFSET_MM = 26.0  # from the centre of the spinal canal to that of the vertebral body
VERTEBRA_PITCH_MM = 34.0
DISC_THICKNESS_MM = 7
AORTA_POSITION_MM = (-9, 17)
KIDNEY_POSITION_MM = (0, -13, -5)  # of the midpoint of both kidneys
HULL_WINDOW_MM = 42  # along z; spans the gaps between ribs and between loops of bowel
HULL_SLICE_STRIDE = 2
HULL_DIRECTIONS = np.array([(np.cos(angle), np.sin(angle)) for angle in np.linspace(0, 2 * np.pi, 32, False)], "f4")


def rasterize_ellipsoid(
    grid: Grid, centre_mm: ArrayLike, radii_mm: ArrayLike, axes: np.ndarray | None = None
) -> np.ndarray:
    """Return the normalized radius of each voxel of `grid`, which is 1 on the surface of an ellipsoid.

    Args:
        grid: The grid of the result.
        centre_mm: World coordinates of the centre, (3,).
        radii_mm: Semi-axis lengths, scalar or (3,).
        axes: Directions of the semi-axes as columns, (3, 3). Defaults to the world axes.
    """
    to_unit_sphere = np.eye(4)
    to_unit_sphere[:3, :3] = ((np.eye(3) if axes is None else axes) / np.asarray(radii_mm)).T
    to_unit_sphere[:3, 3] = -to_unit_sphere[:3, :3] @ np.asarray(centre_mm)
    x, y, z = Grid(grid.shape, to_unit_sphere @ grid.affine).get_coordinates_mm()
    return np.sqrt(x * x + y * y + z * z)


def draw_spine(lateral_mm: np.ndarray, anterior_mm: np.ndarray, height_mm: np.ndarray) -> np.ndarray:
    """Return the `Tissue` of the vertebral bodies, discs and canal, and 0 elsewhere.

    The arguments are broadcastable offsets from the centre of the canal at the level of the kidneys.
    """
    vertebra_radius = np.hypot(lateral_mm / 21, (anterior_mm - VERTEBRA_OFFSET_MM) / 16)
    canal_radius = np.hypot(lateral_mm, anterior_mm * 1.15) / CANAL_RADIUS_MM
    regions = {
        Tissue.CORD: (canal_radius < 0.5) & (height_mm > 0),
        Tissue.SPINAL_FLUID: canal_radius < 1,
        Tissue.DISC: (vertebra_radius < 1) & (height_mm % VERTEBRA_PITCH_MM < DISC_THICKNESS_MM),
        Tissue.MARROW: vertebra_radius < 0.9,
        Tissue.BONE: vertebra_radius < 1,
    }
    return np.select(list(regions.values()), [np.uint8(tissue) for tissue in regions], np.uint8(0))


def complete_body(body: Image, names: str, label: Image, random: np.random.Generator) -> None:
    """Replace unlabelled voxels, in place, with the missing structures and the surrounding air.

    Args:
        body: The `Tissue` of each voxel, with fat for unlabelled ones, on a grid aligned with the patient axes.
        names: The names of the structures that `body` has, as one lower-case string.
        label: The kidney label.
        random: Random number generator.
    """
    tissues, grid = body.voxels, body.grid
    kidneys = resample(label.replace_voxels(label.voxels > 0), grid, outside=0) > 0.3
    is_free = (tissues == Tissue.FAT) & ~ndimage.maximum_filter(kidneys, random.choice([1, 3]))
    origin_mm = _locate_spine_mm(body, label)
    grid = Grid(grid.shape, grid.affine - np.outer([*origin_mm, 0], [0, 0, 0, 1]))
    x_mm, y_mm, z_mm = grid.get_coordinates_mm()
    noise = draw_random_field(grid, 35, random)

    def fill_region(name_pattern: str, tissue: int | np.ndarray, region: np.ndarray) -> None:
        if not re.search(name_pattern, names):
            np.copyto(tissues, np.asarray(tissue, np.uint8), where=region & is_free)
            is_free[...] &= ~region

    def fill_ellipsoids(ellipsoids: list[tuple], allowed: np.ndarray) -> None:
        for pattern, tissue, centre_mm, radii_mm, deviation_mm in ellipsoids:
            centre_mm, radii_mm = np.array([centre_mm, radii_mm]) + random.uniform(-1, 1, (2, 3)) * deviation_mm
            fill_region(pattern, tissue, (rasterize_ellipsoid(grid, centre_mm, radii_mm) < 1 + 0.06 * noise) & allowed)

    if "vertebra" in names:
        _add_discs_and_cortex(tissues)
    spine = draw_spine(x_mm, y_mm + 38, z_mm + random.uniform(0, VERTEBRA_PITCH_MM))
    fill_region("vertebra", spine, spine > 0)
    arch = (np.hypot(x_mm, y_mm + 38) < 13) | ((abs(x_mm) < 4) & (abs(y_mm + 56) < 16))
    fill_region("vertebra", Tissue.MARROW, arch & (z_mm % VERTEBRA_PITCH_MM < 24))
    fill_ellipsoids(RETROPERITONEAL_ELLIPSOIDS, np.array(True))
    footprint = (kidneys | (tissues != Tissue.FAT)).any(axis=2, keepdims=True)
    if "liver" not in names:
        width_mm, depth_mm = random.uniform([112, 78], [140, 98])
        footprint |= np.hypot(x_mm / width_mm, (y_mm + 66 - depth_mm) / depth_mm) < 1
    cavity = _compute_hull_distance_mm(footprint, grid) < 0
    fill_ellipsoids(VISCERAL_ELLIPSOIDS, cavity)
    if "liver" in names and "vertebra" not in names:
        fill_ellipsoids(GRAFT_ELLIPSOIDS * (random.random() < GRAFT_PROBABILITY) + PELVIC_ELLIPSOIDS, np.array(True))
    is_organ = kidneys | (tissues == Tissue.LIVER) | (tissues == Tissue.SPLEEN) | (tissues == Tissue.BOWEL)
    domes_mm = np.where(is_organ, z_mm, -np.inf).max(axis=2, keepdims=True)
    domes_mm = np.maximum(domes_mm, domes_mm.max() - 75)
    in_chest = z_mm > np.maximum(domes_mm, ndimage.gaussian_filter(domes_mm, 8)) + 4
    fill_region("lung", Tissue.AIR, cavity & in_chest)
    is_loop = draw_tube_field(grid, random.uniform(26, 38), random) < random.uniform(0.7, 1.1)
    fill_region("bowel|colon", Tissue.BOWEL, is_loop & cavity & ~in_chest & (y_mm > 35 - 0.5 * abs(x_mm)))
    wall_mm = _compute_hull_distance_mm(kidneys | (tissues != Tissue.FAT), grid) + noise
    is_rib = ((z_mm + 0.45 * y_mm) % 30 < 11) & (z_mm > 0.5 * y_mm - 15) & (abs(wall_mm - 5) < 3)
    fill_region("rib_", Tissue.MARROW, is_rib)
    muscle_mm, fat_mm = random.uniform([7, 5], [13, 24])
    tissues[is_free & (wall_mm > 0) & (wall_mm < muscle_mm)] = Tissue.MUSCLE
    tissues[is_free & (wall_mm > muscle_mm + fat_mm)] = Tissue.AIR


def _locate_spine_mm(body: Image, label: Image) -> np.ndarray:
    """Return the position of the spine's anterior edge, from the aorta if there is one, or else from the kidneys."""
    origin_mm = compute_renal_bounds_mm(label).mean(axis=0) - KIDNEY_POSITION_MM
    if len(aorta_mm := body.grid.to_world(find_nonzero_indices(body.voxels == Tissue.ARTERY))):
        origin_mm[:2] = np.median(aorta_mm[:, :2], axis=0) - AORTA_POSITION_MM
    return origin_mm


def _compute_hull_distance_mm(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the signed in-plane distance to the convex hull of `mask` in each slice, smoothed across slices."""
    x_mm, y_mm, _ = grid.get_coordinates_mm()
    # Only the two ends of each row along y can be vertices of the hull.
    rear_mm, front_mm = np.where(mask, y_mm, np.float32(1e4)).min(1), np.where(mask, y_mm, np.float32(-1e4)).max(1)
    distance_mm = np.full(mask[..., ::HULL_SLICE_STRIDE].shape, -np.inf, np.float32)
    window = int(HULL_WINDOW_MM / grid.spacing_mm[2])
    for cosine, sine in HULL_DIRECTIONS:
        projections_mm = cosine * x_mm[:, 0] + sine * (front_mm if sine > 0 else rear_mm)
        support_mm = np.where(front_mm >= rear_mm, projections_mm, 0).max(axis=0)
        support_mm = ndimage.gaussian_filter1d(ndimage.maximum_filter1d(support_mm, window), window / 3)
        np.maximum(distance_mm, cosine * x_mm + sine * y_mm - support_mm[::HULL_SLICE_STRIDE], out=distance_mm)
    return distance_mm.repeat(HULL_SLICE_STRIDE, axis=2)[..., : mask.shape[2]]


def _add_discs_and_cortex(tissues: np.ndarray) -> None:
    """Add discs between labelled vertebrae, a cortex to each bone, and the cord to the spinal canal, in place."""
    marrow = tissues == Tissue.MARROW
    near_canal = ndimage.maximum_filter(tissues == Tissue.SPINAL_FLUID, (21, 41, 1))
    vertebral_bodies = ndimage.minimum_filter(marrow & near_canal, (5, 5, 1))
    column = ndimage.minimum_filter(ndimage.maximum_filter(vertebral_bodies, (5, 5, 9)), (1, 1, 9))
    tissues[column & (tissues == Tissue.FAT)] = Tissue.DISC
    tissues[marrow & ~ndimage.binary_erosion(marrow)] = Tissue.BONE
    tissues[ndimage.binary_erosion(tissues == Tissue.SPINAL_FLUID, iterations=2)] = Tissue.CORD
