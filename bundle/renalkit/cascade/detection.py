"""Selection of one kidney per side from the localiser's posteriors, and bounding box computation."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import LEFT, MIN_MIDLINE_DISTANCE_MM, RIGHT, Grid
from renalkit.imaging.midline import Trunk
from renalkit.transforms.serialization import SerializableConfig

# Heuristic limits.
MIN_BOX_SIZE_MM = 15.0
MIN_SEPARATION_WIDTHS = 0.5  # in x, between the centres of two kidneys with different predicted classes


@dataclass(frozen=True)
class KidneyDetector(SerializableConfig, serialized_name="KidneyFinder"):
    """Select at most one kidney per side from the connected regions of the localiser's output."""

    least_voxels: int = 12  # smaller regions are discarded
    # A region below this fraction of the largest is discarded, unless its peak probability is at least `sure`.
    debris_share: float = 0.1
    sure: float = 0.9
    # Regions are ranked by the sum of their probabilities raised to this power, because a fatty liver can produce a
    # larger region of lower probability.
    sureness_power: int = 12
    most_regions: int = 6  # only this many top-ranked regions are considered
    # A region is split into two kidneys if each side's class covers more than this fraction of it, and their centres
    # are more than `joined_apart_mm` apart in x.
    joined_share: float = 0.2
    joined_apart_mm: float = 2 * MIN_MIDLINE_DISTANCE_MM

    def __call__(self, posteriors: np.ndarray, grid: Grid, trunk: Trunk) -> dict[int, np.ndarray]:
        """Return the probability map, (x, y, z), of each detected kidney, by side.

        Position overrides the predicted class when assigning sides, because a swap is worse than a miss.

        Args:
            posteriors: The background, right and left probabilities, (3, x, y, z).
            grid: The grid of `posteriors`.
            trunk: The body's position in the scan, which determines the side of a single kidney.
        """
        kidney_probability = 1 - posteriors[0]
        region_labels, region_count = ndimage.label(kidney_probability > 0.5)
        voxel_counts = np.bincount(region_labels.ravel())[1:]
        x_mm = np.broadcast_to(grid.get_coordinates_mm()[0], grid.shape)
        candidates: list[np.ndarray] = []
        is_kidney = region_labels > 0
        region_scores = np.bincount(region_labels[is_kidney], kidney_probability[is_kidney] ** self.sureness_power)[1:]
        for region_index in np.argsort(-region_scores)[: min(region_count, self.most_regions)]:
            region, voxel_count = region_labels == region_index + 1, voxel_counts[region_index]
            is_small = voxel_count < self.debris_share * voxel_counts.max()
            if voxel_count < self.least_voxels or (is_small and kidney_probability[region].max() < self.sure):
                continue
            # Split touching kidneys, as in a horseshoe kidney, by predicted class.
            right = region & (posteriors[RIGHT] > posteriors[LEFT])
            halves = [right, region & ~right]
            has_both_classes = min(half.sum() for half in halves) > self.joined_share * region.sum()
            should_split = has_both_classes and x_mm[halves[0]].mean() - x_mm[halves[1]].mean() > self.joined_apart_mm
            candidates += halves if should_split else [region]
        if not candidates:
            return {}
        best_region, best_side = candidates[0], _get_predicted_side(posteriors, candidates[0])
        best_x_mm = x_mm[best_region]

        def is_opposite(region: np.ndarray) -> bool:
            # Very large kidneys are wider than the distance between their centres, so their classes must also differ.
            min_widths = MIN_SEPARATION_WIDTHS if _get_predicted_side(posteriors, region) != best_side else 1
            return bool(abs(x_mm[region].mean() - best_x_mm.mean()) > np.ptp(best_x_mm) * min_widths)

        contralateral = [region for region in candidates if is_opposite(region)]
        if not contralateral and len(candidates) > 1 and (ndimage.binary_dilation(candidates[1]) & best_region).any():
            contralateral = [candidates[1]]
        if contralateral:
            left, right = sorted([best_region, contralateral[0]], key=lambda region: x_mm[region].mean())
            region_by_side = {RIGHT: right, LEFT: left}
        else:
            length_mm = np.ptp(compute_mask_bounds_mm(best_region, grid), axis=0).max()
            region_by_side = {trunk.infer_side(best_x_mm.mean(), length_mm) or best_side: best_region}
        return {side: kidney_probability * ndimage.binary_dilation(region) for side, region in region_by_side.items()}


def compute_mask_bounds_mm(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the (2, 3) world bounding box of a non-empty `mask`. The box is also tight on an oblique `grid`."""
    # Only the first and last voxels of each row can be extreme in any direction.
    rows = np.argwhere(mask.any(axis=2))
    row_masks = mask[tuple(rows.T)]
    end_indices = (row_masks.argmax(axis=1), mask.shape[2] - 1 - row_masks[:, ::-1].argmax(axis=1))
    points_mm = grid.to_world(np.vstack([np.column_stack([rows, end]) for end in end_indices]))
    half_voxel_mm = np.abs(grid.affine[:3, :3]).sum(axis=1) / 2
    return np.stack([points_mm.min(axis=0) - half_voxel_mm, points_mm.max(axis=0) + half_voxel_mm])


def enforce_min_box_size(bounds_mm: np.ndarray, min_size_mm: float = MIN_BOX_SIZE_MM) -> np.ndarray:
    """Expand the (2, 3) box `bounds_mm` about its centre so that each side is at least `min_size_mm`."""
    return bounds_mm.mean(axis=0) + np.outer([-0.5, 0.5], np.ptp(bounds_mm, axis=0).clip(min_size_mm))


def _get_predicted_side(posteriors: np.ndarray, region: np.ndarray) -> int:
    return RIGHT if posteriors[RIGHT][region].sum() > posteriors[LEFT][region].sum() else LEFT
