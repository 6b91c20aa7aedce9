"""Precomputed representation of one abdomen, from which the subjects of every CT, MRI and DCE simulation are drawn."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from renalkit.imaging.distance import compute_depth_mm
from renalkit.imaging.geometry import LEFT, RIGHT, SIDE_NAMES, Grid, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.resample import resample
from renalkit.simulate.label_bias import measure_label_bias_mm
from renalkit.simulate.tissues import MIN_SOFT_TISSUE_HU, WINDOW_HU, Tissue
from renalkit.utils.jit import compile_inline

SOURCE_HU, BACKGROUND_HU, DEPTH, TISSUE_AND_SIDE = range(4)  # channels of `Anatomy.body`
HULL, LABEL, ENVELOPE, NATIVE_CYST = range(4)  # channels of `Anatomy.kidneys`
SIDE_FACTOR = 64  # the TISSUE_AND_SIDE channel holds tissue + SIDE_FACTOR * side
DISTANCE_STEP_MM = 0.2  # distances are stored as uint8, with 128 for zero
HU_STEP = (WINDOW_HU[1] - WINDOW_HU[0]) / 255
MIN_HU = WINDOW_HU[0]
KIDNEY_SPACING_MM = 1.5
KIDNEY_MARGIN_MM = 22.0
POINT_VOLUME_ML = 0.04  # the hull volume that each of `Anatomy.points` represents

# Heuristic values, not fitted to data.
ENVELOPE_RADIUS_MM = 6.0  # MRI raters include the sinus clefts that a closing of this radius fills
HULL_RADIUS_MM = 18.0  # too large to enter the hilum, so a closing of this radius includes the sinus
PARTIAL_VOLUME_MARGIN_MM = 2.5  # extent of a kidney's partial volume beyond its label
DISTANCE_SIGMA_VOXELS = 0.6
KIDNEY_SEPARATION_MM = 142
MIN_ENHANCED_KIDNEY_HU = 80
SCANNED_ANATOMY_WEIGHTS = {True: 8, False: 2}  # relative to a label map, by whether a CT is simulated
CYST_RANGE_HU = (-15, 45)


class Anatomy(NamedTuple):
    """Quantized fields of one abdomen, on grids aligned with the patient axes. Every attribute is an array.

    Attributes:
        body: uint8, (x, y, z, 4): HU, HU with the kidneys removed, signed depth in soft tissue, and the nearest
            `Tissue` other than fat combined with the side of the nearer kidney.
        body_affine: The affine of `body`.
        kidneys: uint8, (x, y, z, 4): signed distances, negative inside, to the kidneys' hull, label, envelope and
            native cysts.
        kidney_affine: The affine of `kidneys`.
        points: Uniform random points in the hulls, (points, 6): position, distances to the label and the hull, all in
            mm, and side.
        liver_bounds_mm: The bounding box of the liver, (2, 3).
        typical_hu: The median HU of each `Tissue`.
        is_scanned: True if the intensities come from a real CT, False if they are synthesized from a label map.
    """

    body: np.ndarray
    body_affine: np.ndarray
    kidneys: np.ndarray
    kidney_affine: np.ndarray
    points: np.ndarray
    liver_bounds_mm: np.ndarray
    typical_hu: np.ndarray
    is_scanned: np.ndarray

    @property
    def grid(self) -> Grid:
        return Grid(self.body.shape[:3], self.body_affine)

    @property
    def kidney_grid(self) -> Grid:
        return Grid(self.kidneys.shape[:3], self.kidney_affine)

    def get_kidney_points(self) -> dict[int, np.ndarray]:
        """Return the rows of `points` for each side that has a kidney."""
        return {side: points for side in SIDE_NAMES if len(points := self.points[self.points[:, 5] == side])}


@compile_inline
def decode_hu(code: int) -> float:
    return MIN_HU + HU_STEP * code


@compile_inline
def decode_distance_mm(code: int) -> float:
    return DISTANCE_STEP_MM * (code - 128.0)


def compute_renal_bounds_mm(label: Image) -> np.ndarray:
    """Return the bounding box of both kidneys, (2, 3). It extends to the usual position of an absent one."""
    bounds_mm = label.grid.crop(find_bounding_box(label.voxels)).get_bounds_mm()
    bounds_mm[:, 0] += KIDNEY_SEPARATION_MM * np.array([-int(LEFT not in label.voxels), RIGHT not in label.voxels])
    return bounds_mm


def select_anatomy(anatomies: list[Anatomy], is_ct: bool, random: np.random.Generator) -> Anatomy:
    """Draw one of `anatomies`, preferring those with real texture, especially for a simulated CT."""
    weights = np.where([anatomy.is_scanned for anatomy in anatomies], SCANNED_ANATOMY_WEIGHTS[is_ct], 1)
    return anatomies[random.choice(len(anatomies), p=weights / weights.sum())]


def prepare_anatomy(hu: Image, tissues: np.ndarray, label: Image, *, is_scanned: bool) -> Anatomy:
    """Compute and quantize the fields of an `Anatomy`.

    Args:
        hu: CT intensities clipped to `WINDOW_HU`, on a grid aligned with the patient axes.
        tissues: `Tissue` of each voxel of `hu`.
        label: Kidney label, 1 for right and 2 for left, on any grid.
        is_scanned: Whether `hu` comes from a real scan. If True, the label's boundary bias is corrected.
    """
    grid, sides = smooth_kidneys(label)
    label_mm, cysts_mm = compute_signed_distance_mm(sides > 0), np.full(grid.shape, KIDNEY_MARGIN_MM)
    if is_scanned:
        kidney_hu = resample(hu, grid)
        label_mm += measure_label_bias_mm(kidney_hu, label_mm, KIDNEY_SPACING_MM)
        cysts_mm = compute_signed_distance_mm(cysts) if (cysts := _find_cysts(kidney_hu, label_mm)).any() else cysts_mm
    envelope_mm, hull_mm = (_close_surface(label_mm, radius_mm) for radius_mm in (ENVELOPE_RADIUS_MM, HULL_RADIUS_MM))
    kidneys = np.stack([_encode_distance(field) for field in (hull_mm, label_mm, envelope_mm, cysts_mm)], axis=-1)
    centres_x_mm = {side: grid.to_world(np.argwhere(sides == side).mean(0))[0] for side in np.unique(sides)[1:]}

    def find_nearer_side(x_mm: np.ndarray) -> np.ndarray:
        return np.where(x_mm > np.mean(list(centres_x_mm.values())), min(centres_x_mm), max(centres_x_mm))

    random, indices = np.random.default_rng(0), np.argwhere(hull_mm < 0)
    indices = random.choice(indices, round(len(indices) * grid.voxel_volume_ml / POINT_VOLUME_ML))
    points_mm, distances_mm = grid.to_world(indices), [field[tuple(indices.T)] for field in (label_mm, hull_mm)]
    points = np.column_stack([points_mm, *distances_mm, find_nearer_side(points_mm[:, 0])])
    fields = [Image(field_mm, grid.affine) for field_mm in (label_mm, hull_mm)]
    body, typical_hu = _encode_body(hu, tissues, *(resample(field, hu.grid, KIDNEY_MARGIN_MM) for field in fields))
    body[..., TISSUE_AND_SIDE] += SIDE_FACTOR * find_nearer_side(hu.grid.get_coordinates_mm()[0])
    liver = tissues == Tissue.LIVER
    liver_mm = hu.grid.crop(find_bounding_box(liver if liver.any() else ~liver)).get_bounds_mm()
    return Anatomy(body, hu.affine, kidneys, grid.affine, points, liver_mm, typical_hu, np.array(is_scanned))


def compute_signed_distance_mm(mask: np.ndarray) -> np.ndarray:
    """Return the signed distance to the surface of `mask` on the kidney grid, smoothed to remove voxel staircasing."""
    outside_mm, inside_mm = (compute_depth_mm(region, [KIDNEY_SPACING_MM] * 3) for region in (~mask, mask))
    signed_mm = np.where(mask, KIDNEY_SPACING_MM / 2 - inside_mm, outside_mm - KIDNEY_SPACING_MM / 2)
    return ndimage.gaussian_filter(signed_mm.astype(np.float32), DISTANCE_SIGMA_VOXELS)


def smooth_kidneys(label: Image) -> tuple[Grid, np.ndarray]:
    """Resample `label` onto a fine isotropic grid, removing slice staircasing and preserving each kidney's volume."""
    label = label.crop(find_bounding_box(label.voxels, 2)).to_canonical()
    bounds_mm = label.grid.crop(find_bounding_box(label.voxels)).get_bounds_mm()
    grid = Grid.from_bounds(bounds_mm + np.c_[[-KIDNEY_MARGIN_MM, KIDNEY_MARGIN_MM]], KIDNEY_SPACING_MM)
    sigma_voxels = np.maximum(0.4 * label.grid.spacing_mm / KIDNEY_SPACING_MM, 0.5)
    sides = np.zeros(grid.shape, np.uint8)
    for side in SIDE_NAMES:
        mask = label.voxels == side
        if voxel_count := round(mask.sum() * label.grid.voxel_volume_ml / grid.voxel_volume_ml):
            box = grid.find_covering_box(label.grid.crop(find_bounding_box(mask)), 4)
            fraction = ndimage.gaussian_filter(resample(label.replace_voxels(mask), grid.crop(box), 0), sigma_voxels)
            sides[box][fraction >= np.partition(fraction.ravel(), -voxel_count)[-voxel_count]] = side
    return grid, sides


def _encode_body(hu: Image, tissues: np.ndarray, label_mm: np.ndarray, hull_mm: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return `Anatomy.body` without the sides, and `Anatomy.typical_hu`."""
    renal_bed = (label_mm < PARTIAL_VOLUME_MARGIN_MM) | (hull_mm < 0)
    soft_tissue = (tissues != Tissue.FAT) & ~renal_bed
    distance_mm, indices = ndimage.distance_transform_edt(~soft_tissue, hu.grid.spacing_mm, return_indices=True)
    nearest_tissues, sample = tissues[tuple(indices)], np.s_[::2, ::2, ::2]
    nearest_tissues[~soft_tissue & (nearest_tissues == Tissue.AIR)] = Tissue.MUSCLE
    sampled_tissues = np.select([label_mm[sample] < -1, renal_bed[sample]], [Tissue.CORTEX, -1], tissues[sample])
    sampled_hu = [hu.voxels[sample][sampled_tissues == tissue] for tissue in Tissue]
    typical_hu = np.array([np.median(values) if len(values) else 0 for values in sampled_hu], np.float32)
    # Extend organs that abut the kidney up to its surface.
    near_organ = (distance_mm < PARTIAL_VOLUME_MARGIN_MM + 0.5) & (hull_mm > 0) & (hu.voxels > MIN_SOFT_TISSUE_HU)
    background_hu = np.where(renal_bed, typical_hu[Tissue.FAT], hu.voxels)
    background_hu[near_organ] = hu.voxels[tuple(indices[:, near_organ])]
    depth = _encode_distance(compute_depth_mm(soft_tissue, hu.grid.spacing_mm) - distance_mm)
    intensities = [np.rint((values - MIN_HU) / HU_STEP).clip(0, 255) for values in (hu.voxels, background_hu)]
    body = np.stack([*intensities, depth, nearest_tissues], axis=-1, dtype=np.uint8, casting="unsafe")
    return np.ascontiguousarray(body), typical_hu


def _close_surface(signed_mm: np.ndarray, radius_mm: float) -> np.ndarray:
    """Return the signed distance to the morphological closing of the region where `signed_mm` is negative."""
    depth_mm = compute_depth_mm(signed_mm < radius_mm, [KIDNEY_SPACING_MM] * 3).astype(np.float32)
    # Half a voxel covers the quantization of the depth, so that the closing does not move a convex surface.
    closed_mm = np.where(depth_mm > 0, radius_mm + KIDNEY_SPACING_MM / 2 - depth_mm, signed_mm)
    return np.minimum(closed_mm, signed_mm)


def _find_cysts(hu: np.ndarray, label_mm: np.ndarray) -> np.ndarray:
    """Return the rounded regions of water density in an enhanced kidney, which source labels do not mark separately."""
    smoothed_hu, is_enhanced = ndimage.gaussian_filter(hu, 0.8), np.median(hu[label_mm < -1]) > MIN_ENHANCED_KIDNEY_HU
    fluid = (CYST_RANGE_HU[0] < smoothed_hu) & (smoothed_hu < CYST_RANGE_HU[1]) & (label_mm < 0) & is_enhanced
    return ndimage.binary_dilation(ndimage.binary_erosion(fluid, iterations=3), iterations=6, mask=fluid)


def _encode_distance(distance_mm: np.ndarray) -> np.ndarray:
    return np.rint(distance_mm / DISTANCE_STEP_MM + 128).clip(0, 255).astype(np.uint8, order="C")
