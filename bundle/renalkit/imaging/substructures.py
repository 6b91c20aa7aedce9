"""Kidney substructures, which are labelled independently of side."""

from enum import IntEnum

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import SIDE_NAMES, find_bounding_box, find_nonzero_indices
from renalkit.imaging.image import Image

# Distance from labelled cortex or medulla beyond which a voxel remains undivided parenchyma, in mm. Heuristic.
MAX_PROPAGATION_DISTANCE_MM = 10.0


class Part(IntEnum):
    """Label values in parts.nii.gz."""

    CORTEX = 1
    MEDULLA = 2
    PELVIS = 3
    CYST = 4
    # Parenchyma that is not divided into cortex and medulla.
    PARENCHYMA = 5
    MASS = 6
    # The outer layer of a cyst, which separates it from adjacent ones. Only networks label it: a file has CYST there.
    CYST_WALL = 7


class Organ(IntEnum):
    """Label values in organs.nii.gz. The last two are landmarks for quality control, and are not written."""

    LIVER = 1
    SPLEEN = 2
    LIVER_CYST = 3
    SPINAL_CANAL = 4
    AORTA = 5


# The order of the classes that the abdomen model's segmenter labels, and that its localiser labels after the kidneys.
ABDOMEN_PARTS = (Part.PARENCHYMA, Part.CYST, Part.PELVIS, Part.MASS, Part.CYST_WALL)
ORGANS = tuple(Organ)
STORED_PARTS = tuple(part for part in Part if part != Part.CYST_WALL)
ORGAN_NAMES_FILE = "organs.json"  # beside an organ label map; maps its values to structure names


def fit_parts_to_mask(parts: np.ndarray, mask: Image) -> Image:
    """Return the substructure map `parts`, updated to match an edited `mask`.

    The pelvis lies outside the mask and is preserved. Added voxels get the label of the nearest cortex or medulla
    voxel, or parenchyma if there is none within `MAX_PROPAGATION_DISTANCE_MM`.
    """
    updated_parts = np.zeros_like(mask.voxels, np.uint8)
    if (foreground := mask.voxels | parts).any():
        box = find_bounding_box(foreground)
        is_kidney, previous_parts = mask.voxels[box] > 0, parts[box]
        is_pelvis, is_cortex_or_medulla = (
            previous_parts == np.uint8(Part.PELVIS),
            (previous_parts == np.uint8(Part.CORTEX)) | (previous_parts == np.uint8(Part.MEDULLA)),
        )
        kidney_parts = np.where(is_pelvis | (previous_parts == 0), np.uint8(Part.PARENCHYMA), previous_parts)
        if is_cortex_or_medulla.any() and (is_added := is_kidney & (kidney_parts == Part.PARENCHYMA)).any():
            distance_mm, nearest_indices = ndimage.distance_transform_edt(
                ~is_cortex_or_medulla, mask.grid.spacing_mm, return_indices=True
            )
            is_added &= distance_mm < MAX_PROPAGATION_DISTANCE_MM
            kidney_parts[is_added] = previous_parts[tuple(nearest_indices[:, is_added])]
        updated_parts[box] = np.where(is_kidney, kidney_parts, is_pelvis * np.uint8(Part.PELVIS))
    return mask.replace_voxels(updated_parts)


def assign_pelves(mask: Image, parts: np.ndarray) -> np.ndarray:
    """Return the labels of `mask`, with each pelvis voxel assigned to the nearer kidney within one kidney length."""
    sides, pelvis_indices = mask.voxels.copy("K"), find_nonzero_indices(parts == np.uint8(Part.PELVIS))
    pelvis_mm, min_relative_distance = mask.grid.to_world(pelvis_indices), np.ones(len(pelvis_indices))
    for side in SIDE_NAMES if len(pelvis_indices) else ():
        if len(kidney_mm := mask.grid.to_world(find_nonzero_indices(mask.voxels == side))):
            relative_distance = np.linalg.norm(pelvis_mm - kidney_mm.mean(axis=0), axis=1) / (
                np.ptp(kidney_mm, axis=0).max() + 1
            )
            sides[tuple(pelvis_indices[relative_distance < min_relative_distance].T)] = side
            min_relative_distance = np.minimum(min_relative_distance, relative_distance)
    return sides
