"""Iterative refinement of a kidney's bounding box, and selection of its connected components."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from renalkit.cascade.detection import MIN_BOX_SIZE_MM, compute_mask_bounds_mm, enforce_min_box_size
from renalkit.imaging.geometry import Grid
from renalkit.imaging.image import Image
from renalkit.imaging.slice_outline import SliceOutline, compute_outlined_fraction
from renalkit.transforms.serialization import SerializableConfig


@dataclass(frozen=True)
class BoxSearch(SerializableConfig, serialized_name="BoxSearch"):
    """Settings for re-segmenting a kidney in a refined box, until the box fits as closely as the training boxes.

    Boxes are (2, 3) arrays of the minimum and maximum world coordinates, in mm.
    """

    least_passes: int = 1
    most_passes: int = 5
    # Margin on each side of the first box, as a fraction of its size. Without it, a network that relies on the box
    # would reproduce the localiser's omissions.
    first_margin: float = 0.0
    later_margin: float = 0.0  # the same for subsequent boxes
    tolerance: float = 0.06  # a box fits if each face is within this fraction of the box size of the mask's bounds
    # Whether the box is fitted only to the mask inside the scan. If false, probabilities outside the scan also count,
    # and growth is relative to the size of the box instead of the mask.
    within_scan: bool = False
    contact_share: float = 0.01  # a kidney that covers more than this fraction of a face of the view extends beyond it
    growth: float = 0.25  # expansion of the box at such a face, as a fraction of its size
    bridge_probability: float = 0.5  # components are merged if voxels above this probability connect them
    diagonal: bool = True  # whether voxels that share only an edge or a corner are connected, as in a thin rim
    thin_weight: float = 1.0  # of a cyst or thin-wall voxel in a component's size, relative to a solid tissue voxel
    least_piece_share: float = 0.1  # components smaller than this fraction of the largest are removed
    outline_located_share: float = 0.3  # the localiser's box is used if its mask covers more of the outline than this
    outline_reach: float = 0.7  # otherwise, the first box extends this fraction of the outline's width to each side
    least_box_mm: float = MIN_BOX_SIZE_MM
    # Localised kidneys below this volume use `to_single_pass`. The localiser may miss a whole lobe of a polycystic
    # kidney, but its boxes of smaller kidneys are accurate.
    brief_below_ml: float = 0.0
    brief_tolerance: float = 0.12  # the `tolerance` used by `to_single_pass`

    def to_single_pass(self) -> "BoxSearch":
        """Return a search whose first box uses `later_margin`, and is accepted if it fits within `brief_tolerance`."""
        return replace(self, least_passes=1, first_margin=self.later_margin, tolerance=self.brief_tolerance)

    def adapt_to(self, localiser_probability: Image | None) -> "BoxSearch":
        """Return the single-pass search if the localised volume is below `brief_below_ml`, and otherwise this one."""
        if localiser_probability is None:
            return self
        volume_ml = (localiser_probability.voxels > 0.5).sum() * localiser_probability.grid.voxel_volume_ml
        return self.to_single_pass() if volume_ml < self.brief_below_ml else self

    def compute_first_box_mm(
        self, localiser_probability: Image | None, outlines: Sequence[SliceOutline], scan_grid: Grid
    ) -> np.ndarray:
        """Return the (2, 3) world box for the first pass.

        Args:
            localiser_probability: The localiser's probability map for this kidney, or None if it found none.
            outlines: The kidney's outlines. At least one is required if `localiser_probability` is None.
            scan_grid: The grid of the scan.
        """
        points_mm = [outline.points_mm for outline in outlines]
        if localiser_probability is not None and (
            not outlines or compute_outlined_fraction(localiser_probability, outlines) > self.outline_located_share
        ):
            points_mm.append(compute_mask_bounds_mm(localiser_probability.voxels > 0.5, localiser_probability.grid))
        else:
            for outline in outlines:
                reach_mm = self.outline_reach * np.ptp(outline.points_mm, axis=0).max()
                points_mm.append(outline.points_mm.mean(axis=0) + np.outer([-reach_mm, reach_mm], outline.normal))
        box_mm = np.stack([np.vstack(points_mm).min(axis=0), np.vstack(points_mm).max(axis=0)])
        if self.within_scan:
            box_mm = np.clip(box_mm, *scan_grid.get_bounds_mm())
        box_mm = enforce_min_box_size(box_mm, self.least_box_mm)
        return box_mm + self.first_margin * np.outer([-1, 1], np.ptp(box_mm, axis=0))

    def compute_next_box_mm(
        self, probability: Image, mask: np.ndarray, bounds_mm: np.ndarray, pass_count: int
    ) -> np.ndarray | None:
        """Return the (2, 3) world box for the next pass, or None if `bounds_mm` fits and `least_passes` is reached.

        Args:
            probability: The kidney's probability map from the current pass.
            mask: The kidney's boolean mask, (x, y, z), on the grid of `probability`.
            bounds_mm: The (2, 3) world box of the current pass.
            pass_count: The number of completed passes.
        """
        grid, occupancy = probability.grid, mask if self.within_scan else probability.voxels
        mask_bounds_mm = compute_mask_bounds_mm(mask, grid)
        contact_fractions = np.array([[occupancy.take(end, axis).mean() for axis in range(3)] for end in (0, -1)])
        contact_fractions[:, 0] = contact_fractions[:: int(np.sign(grid.affine[0, 0])), 0]
        is_face_truncated = contact_fractions > self.contact_share
        is_fitted = (np.abs(mask_bounds_mm - bounds_mm) <= self.tolerance * np.ptp(bounds_mm, axis=0)).all()
        if is_fitted and not is_face_truncated.any() and pass_count >= self.least_passes:
            return None
        size_mm = np.ptp(mask_bounds_mm if self.within_scan else bounds_mm, axis=0)
        margins_mm = (self.later_margin + is_face_truncated * self.growth) * np.outer([-1, 1], size_mm)
        return enforce_min_box_size(mask_bounds_mm + margins_mm, self.least_box_mm)

    def select_kidney_components(
        self, probability: np.ndarray, tissue_probability: np.ndarray, mask: np.ndarray, outline_mask: np.ndarray
    ) -> np.ndarray:
        """Return a boolean array, (x, y, z), that is false in the connected components to remove.

        Args:
            probability: The kidney probability, (x, y, z).
            tissue_probability: The probability of solid tissue, (x, y, z).
            mask: The kidney's boolean mask, (x, y, z).
            outline_mask: The outlined voxels, broadcastable to (x, y, z). A component that contains any of them is kept
                regardless of its size.
        """
        connectivity = ndimage.generate_binary_structure(3, 3 if self.diagonal else 1)
        component_labels, component_count = ndimage.label(probability > self.bridge_probability, connectivity)
        weights = None
        if component_count > 1 and self.thin_weight != 1:
            # Rank components by solid tissue. A cyst that touches none belongs to another organ, at any size.
            weights = np.where(ndimage.minimum_filter(tissue_probability > 0.5, 3)[mask], 1, self.thin_weight)
        component_sizes = np.bincount(component_labels[mask], weights, component_count + 1)
        is_retained = component_sizes >= self.least_piece_share * component_sizes.max()
        is_retained[component_labels[mask & outline_mask]] = is_retained[0] = True
        return is_retained[component_labels]
