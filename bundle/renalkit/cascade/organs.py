"""Conversion of the localiser's organ probabilities to a label map."""

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.resample import resample
from renalkit.imaging.substructures import ORGANS, Organ

# Heuristic values.
MIN_COMPONENT_FRACTION = 0.1  # of the largest; a slab can cut one organ into several pieces
MIN_VOXEL_COUNT = 8
MIN_CYST_PROBABILITY = 0.25


def extract_organs(posteriors: Image) -> dict[Organ, Image]:
    """Return the cropped probability map of each organ that the localiser found. The liver's includes its cysts.

    Args:
        posteriors: The probabilities of the background, both kidneys and `ORGANS`, (classes, x, y, z).
    """
    probabilities = dict(zip(ORGANS, posteriors.voxels[3:], strict=True))
    cysts = probabilities.pop(Organ.LIVER_CYST)
    probabilities[Organ.LIVER] = probabilities[Organ.LIVER] + cysts
    organs = {}
    for organ, probability in probabilities.items():
        components, _ = ndimage.label(probability > 0.5)
        voxel_counts = np.bincount(components.ravel()) * (np.arange(components.max() + 1) > 0)
        is_retained = voxel_counts >= max(MIN_COMPONENT_FRACTION * voxel_counts.max(), MIN_VOXEL_COUNT)
        if is_retained.any():
            box = find_bounding_box(mask := is_retained[components], 2)
            region = posteriors.crop(box)
            organs[organ] = region.replace_voxels(probability[box] * ndimage.maximum_filter(mask[box], 3))
            if organ == Organ.LIVER:
                organs[Organ.LIVER_CYST] = region.replace_voxels(cysts[box] / np.maximum(probability[box], 0.1))
    return organs


def label_organs(organs: dict[Organ, Image], kidneys: Image) -> Image:
    """Return the liver, its cysts and the spleen as `Organ` values on the grid of `kidneys`, which take precedence."""
    labels = np.zeros(kidneys.grid.shape, np.uint8, order="F")
    for organ in (organ for organ in (Organ.LIVER, Organ.SPLEEN) if organ in organs):
        box = kidneys.grid.find_covering_box(organs[organ].grid)
        grid = kidneys.grid.crop(box)
        mask = (resample(organs[organ], grid, outside=0) > 0.5) & (kidneys.voxels[box] == 0)
        np.copyto(labels[box], np.uint8(organ), where=mask)
        if organ == Organ.LIVER and organs[Organ.LIVER_CYST].voxels.max() > MIN_CYST_PROBABILITY and mask.any():
            probability = resample(organs[Organ.LIVER_CYST], grid)[mask]
            # Small cysts never fill a voxel of the localiser, so choose the threshold that preserves their volume.
            threshold = np.clip(np.quantile(probability, 1 - min(probability.mean(), 1)), MIN_CYST_PROBABILITY, 0.5)
            labels[box][mask] = np.where(probability > threshold, Organ.LIVER_CYST, Organ.LIVER)
    return kidneys.replace_voxels(labels)
