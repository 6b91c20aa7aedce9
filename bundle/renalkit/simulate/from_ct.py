"""Construction of an anatomy from a real CT with a kidney label and an optional organ label."""

import numpy as np
from scipy import ndimage, signal

from renalkit.imaging.geometry import Grid, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.resample import resample, shrink
from renalkit.simulate.anatomy import Anatomy, compute_renal_bounds_mm, prepare_anatomy
from renalkit.simulate.completion import CANAL_RADIUS_MM, VERTEBRA_OFFSET_MM, draw_spine
from renalkit.simulate.from_labels import resample_tissues
from renalkit.simulate.tissues import MIN_SOFT_TISSUE_HU, WINDOW_HU, Tissue

PIXEL_MM = 1.25
MIN_SLICE_SPACING_MM = 2
CROP_MARGIN_MM = 350  # above and below the kidneys

# Heuristic values, not fitted to data.
MAX_AIR_HU = -121.0  # after smoothing, only air and gas are below this
MIN_MARROW_HU = 150
MIN_BONE_HU = 265
MUSCLE_WALL_MM = 17.0
MUSCLE_CLOSING_RADIUS_PIXELS = 20  # gives the outer surface of the muscles
TEMPLATE_THRESHOLD_HU = 80  # voxels above this contribute to the spinal canal's template match


def build_anatomy_from_ct(scan: Image, label: Image, organs: Image | None, names: dict[int, str]) -> Anatomy:
    """Build an anatomy from a CT.

    Args:
        scan: The CT, in HU.
        label: Its kidney label, 1 for right and 2 for left.
        organs: A label map whose structures override the tissue types that rules assign, or None.
        names: The structure name of each value of `organs`.
    """
    kidney_bounds_mm = compute_renal_bounds_mm(label)
    hu, trunk = _extract_trunk(scan.to_canonical(), kidney_bounds_mm)
    tissues = _classify_tissues(hu, trunk, kidney_bounds_mm.mean(axis=0))
    if organs is not None:
        labelled_tissues = resample_tissues(organs, names, hu.grid)
        # The scan distinguishes gas and cortical bone, which a label map does not.
        is_overridden = (labelled_tissues != Tissue.FAT) & ~np.isin(tissues, [Tissue.AIR, Tissue.BONE])
        tissues[is_overridden] = labelled_tissues[is_overridden]
    # The border is repeated beyond the anatomy, so it must be air even where the field of view cuts the trunk.
    tissues[[0, -1]], tissues[:, [0, -1]] = Tissue.AIR, Tissue.AIR
    return prepare_anatomy(hu, tissues, label, is_scanned=True)


def _extract_trunk(scan: Image, kidney_bounds_mm: np.ndarray) -> tuple[Image, np.ndarray]:
    """Return the windowed slab of `scan` around the kidneys, without the table, and the mask of the trunk."""
    step_mm = np.array([PIXEL_MM, PIXEL_MM, max(scan.grid.spacing_mm[2], MIN_SLICE_SPACING_MM)])
    slab_mm = kidney_bounds_mm + np.outer([-1, 1], [1e4, 1e4, CROP_MARGIN_MM])
    grid = Grid.from_bounds(slab_mm.clip(*scan.grid.get_bounds_mm()), step_mm)
    hu = resample(shrink(scan.replace_voxels(np.clip(scan.voxels, *WINDOW_HU, dtype=np.float32)), step_mm * 0.8), grid)
    in_plane = ndimage.generate_binary_structure(2, 1)[..., None]
    filled = ndimage.binary_fill_holes(ndimage.gaussian_filter(hu, (0.8, 0.8, 0)) > MAX_AIR_HU, in_plane)
    components, _ = ndimage.label(ndimage.binary_opening(filled, in_plane, iterations=4))
    trunk = components == np.bincount(components.ravel())[1:].argmax() + 1
    hu[~ndimage.maximum_filter(trunk, (5, 5, 1))] = WINDOW_HU[0]
    box = find_bounding_box(trunk, (4, 4, 0))
    return Image(hu, grid.affine).crop(box), trunk[box]


def _classify_tissues(hu: Image, trunk: np.ndarray, kidney_centre_mm: np.ndarray) -> np.ndarray:
    """Return the `Tissue` of each voxel, from its intensity and position.

    Soft tissue is muscle in the body wall and beside the spine, and bowel or vein in the cavity that they enclose.
    """
    smoothed_hu = ndimage.gaussian_filter(hu.voxels, (0.8, 0.8, 0))
    soft_tissue = trunk & (smoothed_hu > MIN_SOFT_TISSUE_HU)
    x_mm, y_mm, z_mm = hu.grid.get_coordinates_mm()
    canal_mm = _locate_spinal_canal_mm(hu, trunk, kidney_centre_mm)
    lateral_mm, anterior_mm = x_mm - canal_mm[:, 0], y_mm - canal_mm[:, 1]
    in_wall = (np.hypot(lateral_mm / 62, (anterior_mm - 12) / 44) < 1) | (anterior_mm < 8 - np.abs(lateral_mm) / 12)
    in_wall |= _compute_muscle_depth_mm(soft_tissue & ndimage.minimum_filter(trunk, (9, 9, 1))) < MUSCLE_WALL_MM
    is_thick = ndimage.maximum_filter(ndimage.minimum_filter(soft_tissue, (6, 6, 1)), (8, 8, 1))
    is_air = ~trunk | (ndimage.gaussian_filter(hu.voxels, (1.6, 1.6, 0)) < MAX_AIR_HU - 2)
    choices = [Tissue.AIR, Tissue.FAT, Tissue.MUSCLE, Tissue.BOWEL]
    tissues = np.select([is_air, ~soft_tissue, in_wall, is_thick], choices, Tissue.VEIN).astype(np.uint8)
    tissues[in_wall & (smoothed_hu > MIN_MARROW_HU)] = Tissue.MARROW
    tissues[in_wall & (smoothed_hu > MIN_BONE_HU)] = Tissue.BONE
    spine = draw_spine(lateral_mm, anterior_mm, z_mm - kidney_centre_mm[2])
    return np.where((spine > 0) & soft_tissue, spine, tissues)


def _compute_muscle_depth_mm(soft_tissue: np.ndarray) -> np.ndarray:
    """Return the in-plane depth of each voxel below the outer surface of the muscles."""
    depth_mm, radius = np.zeros(soft_tissue.shape, np.float32), MUSCLE_CLOSING_RADIUS_PIXELS
    for index in range(soft_tissue.shape[2]):
        padded = np.pad(ndimage.binary_opening(soft_tissue[..., index]), radius + 1)
        dilated = ndimage.binary_fill_holes(ndimage.distance_transform_edt(~padded) < radius)
        depth_pixels = ndimage.distance_transform_edt(dilated) - radius
        depth_mm[..., index] = PIXEL_MM * depth_pixels[radius + 1 : -radius - 1, radius + 1 : -radius - 1]
    return depth_mm


def _locate_spinal_canal_mm(hu: Image, trunk: np.ndarray, kidney_centre_mm: np.ndarray) -> np.ndarray:
    """Return the x and y of the spinal canal in each slice, (slices, 2).

    The canal is located by matching a template: a ring of bone with a vertebral body anterior to it.
    """
    x_mm, y_mm = np.meshgrid(*[np.arange(-36, 37) * PIXEL_MM] * 2, indexing="ij")
    radius_mm = np.hypot(x_mm, y_mm)
    regions = radius_mm < CANAL_RADIUS_MM - 1, abs(radius_mm - 13) < 3, np.hypot(x_mm, y_mm - VERTEBRA_OFFSET_MM) < 15
    template = np.tensordot([-1.5, 1, 1], [region / region.sum() for region in regions], 1)
    bone = np.clip(hu.voxels - TEMPLATE_THRESHOLD_HU, 0, None) * trunk
    bone = ndimage.gaussian_filter1d(bone, 15 / hu.grid.spacing_mm[2], axis=2)
    scores = signal.fftconvolve(bone, template[::-1, ::-1, None].astype(np.float32), "same", axes=(0, 1))
    x_mm, y_mm, _ = hu.grid.get_coordinates_mm()
    is_searched = (np.abs(x_mm - kidney_centre_mm[0]) < 45) & (np.abs(y_mm - kidney_centre_mm[1] + 20) < 50)
    peaks = np.where(is_searched, scores, -np.inf).reshape(-1, scores.shape[2]).argmax(axis=0)
    indices = np.stack(np.unravel_index(peaks, scores.shape[:2]), axis=1).astype(np.float32)
    indices = ndimage.median_filter(indices, (int(50 / hu.grid.spacing_mm[2]), 1))
    return ndimage.gaussian_filter1d(indices, 2, axis=0) * PIXEL_MM + hu.affine[:2, 3].astype(np.float32)
