"""A patch's posteriors between stages, in both training and prediction."""

import numpy as np

from renalkit.forest.config import ForestConfig
from renalkit.forest.features import allocate_integrals, integrate
from renalkit.forest.geodesic import compute_chamfer_distance_mm
from renalkit.forest.growing import Stage
from renalkit.forest.patches import Patch
from renalkit.forest.trees import Forest
from renalkit.imaging.image import Image
from renalkit.imaging.resample import resample


class StageState:
    def __init__(self, patch: Patch, config: ForestConfig) -> None:
        self.patch, self._context = patch, config.resolved_context
        self.posteriors: np.ndarray | None = None
        self.active_mask = patch.scanned
        self._base_channel_count = len(patch.channels)
        context_channel_count = self._context.count_per_kidney * len(patch.sides) if len(config.stages) > 1 else 0
        self._integrals = allocate_integrals(self._base_channel_count + context_channel_count, patch.grid.shape)
        integrate(patch.channels, self._integrals)

    @property
    def integrals(self) -> np.ndarray:
        return self._integrals[: self._base_channel_count] if self.posteriors is None else self._integrals

    def begin_stage(self, stage: Stage) -> None:
        """Compute context channels from the current posteriors, and select the voxels that `stage` will classify."""
        if self.posteriors is None:
            return
        spacing_mm = self.patch.spacing_mm
        signed_mm = [
            compute_chamfer_distance_mm(mask, spacing_mm) - compute_chamfer_distance_mm(~mask, spacing_mm)
            for mask in self.posteriors[1:] > 0.5
        ]
        channels = self._context.compute_channels(self.patch, self.posteriors, signed_mm)
        integrate(channels, self._integrals[self._base_channel_count :])
        near_surface = np.any([np.abs(distance_mm) <= stage.band_mm for distance_mm in signed_mm], axis=0)
        is_uncertain = (self.posteriors[0] > self._context.doubt) & (self.posteriors[0] < 1 - self._context.doubt)
        self.active_mask = (near_surface | is_uncertain) & self.patch.scanned

    def run_stage(
        self, stage: Stage, forest: Forest, spacing_mm: float, tree_indices: np.ndarray | slice = slice(None)
    ) -> None:
        """Update `posteriors` at the voxels in `active_mask`.

        Args:
            stage: Settings of the stage.
            forest: The stage's trained forest.
            spacing_mm: Isotropic voxel spacing of the patch at scale 1.
            tree_indices: The trees to evaluate.
        """
        strided = (slice(None, None, stage.stride),) * 3
        active_mask = self.active_mask[strided]
        if self.posteriors is None:
            posteriors = np.zeros((*active_mask.shape, len(self.patch.sides) + 1), np.float32)
            posteriors[..., 0] = 1
        else:
            posteriors = np.moveaxis(self.posteriors, 0, -1)[strided].copy()
        voxels = np.argwhere(active_mask) * stage.stride
        first_tree_count = stage.first_trees if stage.early_exit else None
        posteriors[active_mask] = forest.predict_posteriors(
            self.integrals, voxels, spacing_mm, tree_indices, first_tree_count, stage.unanimous
        )
        self.posteriors = np.moveaxis(posteriors, -1, 0)
        if stage.stride > 1:
            self.posteriors = resample(Image(self.posteriors, self.patch.grid.crop(strided).affine), self.patch.grid)
