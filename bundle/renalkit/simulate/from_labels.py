"""Construction of an anatomy from a label map of named structures, without a scan."""

import re

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import Grid, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.random_fields import draw_random_field, draw_tube_field
from renalkit.simulate.anatomy import Anatomy, compute_renal_bounds_mm, prepare_anatomy
from renalkit.simulate.completion import complete_body
from renalkit.simulate.tissues import ENHANCEMENT_HU, UNENHANCED_HU, WINDOW_HU, Tissue

# Tissue type by regular expression on the structure's name. The first match applies; the default is muscle.
TISSUE_BY_NAME_PATTERN = {
    "background|kidney": Tissue.FAT,
    "lung|trachea": Tissue.AIR,
    "vertebra|rib_|hip_|sacrum|femur|humerus|scapula|sternum|clavicula|skull": Tissue.MARROW,
    "spinal_cord": Tissue.SPINAL_FLUID,
    "liver": Tissue.LIVER,
    "spleen": Tissue.SPLEEN,
    "pancreas|adrenal": Tissue.PANCREAS,
    "aorta": Tissue.ARTERY,
    "artery|heart|trunk|atrial": Tissue.HEART,
    "vein|vena|cava": Tissue.VEIN,
    "gall.?bladder": Tissue.BILE,
    "bladder": Tissue.URINE,
    "colon|bowel|duodenum|stomach|esophagus": Tissue.BOWEL,
    "cartilage": Tissue.DISC,
}
SPACING_MM = 2.0
PROCEDURAL_SPACING_MM = 3.0  # suffices for smooth synthesized organs, and takes a third of the time
CROP_MARGINS_MM = (-280, 230)  # below and above the kidneys, to include the pelvis and the chest
PROCEDURAL_MARGINS_MM = (-170, 170)
TRUNK_MARGINS_MM = ((-115, -85), (115, 200))  # of the working grid around the kidneys, along x and y

# Heuristic values, not fitted to data.
VESSEL_FIELD_SCALE_MM = 22
VESSEL_THRESHOLD = 0.14
VESSEL_ENHANCEMENT_HU = 70
TEXTURE_STD_HU = 6
TEXTURE_SCALE_MM = 4


def resample_tissues(structures: Image, names: dict[int, str], grid: Grid) -> np.ndarray:
    """Return the `Tissue` of each voxel of `grid`. Voxels with no value in `names` are fat."""
    lookup = np.full(max([int(structures.voxels.max()), *names]) + 1, Tissue.FAT, np.uint8)
    for value, name in names.items():
        matches = (tissue for pattern, tissue in TISSUE_BY_NAME_PATTERN.items() if re.search(pattern, name.lower()))
        lookup[value] = next(matches, Tissue.MUSCLE)
    tissues, index_map = lookup[structures.voxels.astype(np.intp)], structures.grid.get_index_map_from(grid)
    return ndimage.affine_transform(tissues, index_map, 0, grid.shape, order=0, mode="grid-constant", cval=Tissue.FAT)


def build_anatomy_from_labels(structures: Image, names: dict[int, str], label: Image, seed: int = 0) -> Anatomy:
    """Build an anatomy from a label map, and supply the structures that it lacks.

    Args:
        structures: The label map. It may be empty.
        names: The structure name of each value of `structures`.
        label: The kidney label, 1 for right and 2 for left.
        seed: The random seed of the supplied structures and the texture.
    """
    bounds_mm = compute_renal_bounds_mm(label)
    bounds_mm += np.column_stack([TRUNK_MARGINS_MM, CROP_MARGINS_MM if names else PROCEDURAL_MARGINS_MM])
    joined_names = " ".join(names.values()).lower()
    if "vertebra" in joined_names:  # A labelled skeleton cannot be continued.
        bounds_mm[:, 2] = bounds_mm[:, 2].clip(*structures.grid.get_bounds_mm()[:, 2] + [1, -1])
    spacing_mm = SPACING_MM if names else PROCEDURAL_SPACING_MM
    grid, random = Grid.from_bounds(bounds_mm, spacing_mm), np.random.default_rng([seed, 4])
    tissues = resample_tissues(structures, names, grid) if names else np.full(grid.shape, Tissue.FAT, np.uint8)
    complete_body(Image(tissues, grid.affine), joined_names, label, random)
    box = find_bounding_box(tissues, (3, 3, 0))
    tissues, grid = tissues[box], grid.crop(box)
    hu = np.clip(UNENHANCED_HU + ENHANCEMENT_HU, *WINDOW_HU)[tissues]
    hu += TEXTURE_STD_HU * draw_random_field(grid, TEXTURE_SCALE_MM, random) * (tissues != Tissue.AIR)
    is_vessel = draw_tube_field(grid, VESSEL_FIELD_SCALE_MM, random) < VESSEL_THRESHOLD
    hu[is_vessel & ((tissues == Tissue.LIVER) | (tissues == Tissue.FAT))] += VESSEL_ENHANCEMENT_HU
    return prepare_anatomy(Image(ndimage.gaussian_filter(hu, 0.6), grid.affine), tissues, label, is_scanned=False)
