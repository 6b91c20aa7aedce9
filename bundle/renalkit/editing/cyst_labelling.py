"""Classification of the voxels that a reader adds to a kidney as cyst or tissue, by their intensity."""

from collections.abc import Collection

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.modality import is_ct
from renalkit.imaging.substructures import Part

# Heuristic values.
MIN_REFERENCE_ML = 1.0  # of labelled cysts, for their intensity to be used
FLUID_HU = 10.0  # is used otherwise on CT
FLUID_TO_TISSUE_RATIO = 2.0  # and this on MRI, where cysts are labelled only if fluid is bright
SMOOTHING_SD_MM = 1.0
MAX_SAMPLE_COUNT = 20_000


def label_added_cysts(scan: Image, mask: Image, parts: Image, previous_parts: Image, sides: Collection[int]) -> None:
    """Label as cyst, in `parts`, each added voxel whose intensity is nearer that of the cysts than of the tissue.

    Args:
        scan: A single volume.
        mask: The edited kidney label map.
        parts: Its `Part` labels, which are modified.
        previous_parts: The labels before the edit. A voxel that has none there is added.
        sides: The sides whose cysts are labelled.
    """
    if not (sides and mask.voxels.max()):
        return
    box, grid = find_bounding_box(mask.voxels), scan.grid
    values, previous = scan.voxels[box], previous_parts.voxels[box]
    for side in sides:
        kidney = mask.voxels[box] == side
        if not (is_added := kidney & (previous == 0)).any():
            continue
        tissue, fluid = (values[kidney & (previous == np.uint8(part))] for part in (Part.PARENCHYMA, Part.CYST))
        if not len(tissue):
            continue
        tissue_level = float(np.median(tissue[:: len(tissue) // MAX_SAMPLE_COUNT + 1]))
        if len(fluid) * grid.voxel_volume_ml >= MIN_REFERENCE_ML:
            fluid_level = float(np.median(fluid[:: len(fluid) // MAX_SAMPLE_COUNT + 1]))
        else:
            fluid_level = FLUID_HU if is_ct(scan) else FLUID_TO_TISSUE_RATIO * tissue_level
        added_box = find_bounding_box(is_added, np.ceil(3 * SMOOTHING_SD_MM / grid.spacing_mm))
        smoothed = ndimage.gaussian_filter(values[added_box].astype(np.float32), SMOOTHING_SD_MM / grid.spacing_mm)
        is_fluid = abs(smoothed - fluid_level) < abs(smoothed - tissue_level)
        parts.voxels[box][added_box][is_added[added_box] & is_fluid] = Part.CYST
