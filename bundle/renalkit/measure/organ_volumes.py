"""Volumes of the liver, its cysts and the spleen."""

import numpy as np

from renalkit.imaging.geometry import find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.padding import measure_padding_contact_mm2
from renalkit.imaging.substructures import Organ

MAX_CONTACT_MM2 = 400.0  # with the scan's boundary; a dome cut off over this area loses under 2 mL
# The labels that make up each organ, and those of each report field that needs the whole organ.
FIELDS_BY_ORGAN: dict[str, dict[str, tuple[Organ, ...]]] = {
    "liver": {"liver_volume_ml": (Organ.LIVER, Organ.LIVER_CYST), "liver_cyst_volume_ml": (Organ.LIVER_CYST,)},
    "spleen": {"spleen_volume_ml": (Organ.SPLEEN,)},
}


def measure_organs(organs: Image, scan: Image) -> tuple[dict[str, float], list[str]]:
    """Return the volumes by report field, and the reason for each organ that has none.

    Args:
        organs: `Organ` labels, on the grid of `scan`.
        scan: A single volume.
    """
    volumes_ml: dict[str, float] = {}
    reasons, grid = [], organs.grid
    box = find_bounding_box(organs.voxels) if organs.voxels.any() else np.s_[:1, :1, :1]
    for name, fields in FIELDS_BY_ORGAN.items():
        masks = {field: np.isin(organs.voxels[box], np.array(values, "u1")) for field, values in fields.items()}
        if not (mask := masks[f"{name}_volume_ml"]).any():
            reasons.append(f"No {name} was found, so it has no volume.")
            continue
        face_areas_mm2 = [
            mask.take(end, axis).sum() * grid.spacing_mm.prod() / grid.spacing_mm[axis]
            for axis, extent in enumerate(box)
            for end, is_face in ((0, extent.start == 0), (-1, extent.stop == grid.shape[axis]))
            if is_face
        ]
        if max([*face_areas_mm2, measure_padding_contact_mm2(scan, mask, box)]) > MAX_CONTACT_MM2:
            reasons.append(f"The scan cuts off the {name}, so it has no volume.")
        else:
            volumes_ml |= {field: np.count_nonzero(part) * grid.voxel_volume_ml for field, part in masks.items()}
    return volumes_ml, reasons
