"""Constrain a probability map to agree with the outlines."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from renalkit.forest.patches import Patch
from renalkit.imaging.image import Image
from renalkit.imaging.resample import resample
from renalkit.imaging.slice_outline import SliceOutline, compute_edge_distance_mm
from renalkit.transforms.serialization import SerializableConfig


@dataclass(frozen=True)
class Anchoring(SerializableConfig, serialized_name="Anchoring"):
    """Override the model on outlined slices, and keep only the components that are connected to an outline."""

    reach_mm: float = 2.5  # the outline's weight falls to 0 at twice this distance from its slice
    slack_mm: float = 2.0  # this near the contour the model's probability is kept, since manual outlines are imprecise

    def constrain_to_outlines(self, probability: np.ndarray, patch: Patch, side: int) -> np.ndarray:
        """Return the (x, y, z) `probability` constrained to the outlines of `side`. The input array is modified."""
        for outline in patch.outlines[side]:
            plane_distance_mm = outline.compute_plane_distance_mm(patch.grid) / patch.scale
            is_near_plane = plane_distance_mm < 2 * self.reach_mm
            signed_mm = outline.compute_signed_distance_mm(patch.grid)[is_near_plane]
            weight = np.clip(np.abs(signed_mm) / self.slack_mm - 1, 0, 1)
            weight *= np.minimum(2 - plane_distance_mm[is_near_plane] / self.reach_mm, 1)
            probability[is_near_plane] += weight * ((signed_mm < 0) - probability[is_near_plane])
        components, component_count = ndimage.label(probability > 0.5)
        is_seeded = np.bincount(components[patch.get_seeds(side)], minlength=component_count + 1) > 0
        is_seeded[0] = True
        return probability * is_seeded[components]

    def snap_outline(self, outline: SliceOutline, probability: Image) -> SliceOutline:
        """Return `outline` moved to the 0.5 contour of `probability`, by at most `slack_mm`."""
        original_mm, pixel_mm = outline.plane.voxels, outline.plane.grid.spacing_mm
        inside = resample(probability, outline.plane.grid, outside=0) > 0.5
        if not inside.any():
            return outline
        signed_mm = compute_edge_distance_mm(inside[..., 0], pixel_mm[:2])[..., None]
        # Limit the shift to half the outline's depth, so that a thin outline keeps its interior.
        max_shift_mm = min(self.slack_mm, -float(original_mm.min()) / 2)
        snapped_mm = np.clip(signed_mm, original_mm - max_shift_mm, original_mm + max_shift_mm)
        return SliceOutline(outline.plane.replace_voxels(snapped_mm.astype(np.float32)))
