"""Segment outlined kidneys with a trained forest."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from renalkit.forest.config import ForestConfig
from renalkit.forest.patches import AroundEachKidneyd, Patch
from renalkit.forest.stage_state import StageState
from renalkit.forest.trees import Forest
from renalkit.imaging.geometry import find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.overlap import compute_mask_dice
from renalkit.imaging.slice_outline import Outlines
from renalkit.transforms.base import LazyPreprocessedImage
from renalkit.utils.concurrency import map_in_parallel

# Heuristic margins around the mask.
EXTENSION_MARGIN_VOXELS = 2  # within which probabilities are extended beyond the scan
CROP_MARGIN_VOXELS = 4  # in the returned probability map


@dataclass(frozen=True, eq=False)
class ForestKidney:
    probability: Image
    consensus: float  # Dice of the final mask with the forest's mask before refinement and anchoring
    outline_dice: float  # Dice of the prediction with the outlines, before anchoring


@dataclass(frozen=True, eq=False)
class ForestPredictor:
    """Predictor with one forest per stage.

    `refiner` is a U-Net that maps the channels and the forest's posteriors to refined posteriors.
    """

    recipe: ForestConfig
    forests: list[Forest]
    refiner: Callable[[np.ndarray], np.ndarray] | None = None

    def predict_kidneys(self, image: LazyPreprocessedImage, outlines: Outlines) -> dict[int, ForestKidney]:
        """Return the prediction for each outlined side, on a grid cropped to that kidney."""
        extractor = self.recipe.framing

        def predict_patch(sides: tuple[int, ...]) -> dict[int, ForestKidney]:
            kidneys = self._classify_patch(self.recipe.prepare_patch(image, outlines, sides))
            if isinstance(extractor, AroundEachKidneyd):
                for retry_count in range(1, extractor.most_growths + 1):
                    if not _is_touching_border(kidneys[sides[0]].probability.voxels, extractor.contact_voxels):
                        break
                    zoom = extractor.growth**retry_count
                    kidneys = self._classify_patch(self.recipe.prepare_patch(image, outlines, sides, zoom))
            return {side: _crop_to_mask(kidney) for side, kidney in kidneys.items()}

        predictions = map_in_parallel(predict_patch, extractor.group_sides(list(outlines)) if outlines else [])
        return {side: kidney for kidneys in predictions for side, kidney in kidneys.items()}

    def predict_with_snapped_outlines(
        self, image: LazyPreprocessedImage, outlines: Outlines
    ) -> dict[int, ForestKidney]:
        """Predict again with the outlines snapped to the first prediction, to remove their inward or outward bias."""
        initial, anchoring = self.predict_kidneys(image, outlines), self.recipe.anchoring
        if anchoring is None:
            return initial
        snapped_outlines = {
            side: [anchoring.snap_outline(outline, initial[side].probability) for outline in outlines[side]]
            for side in initial
        }
        final = self.predict_kidneys(image, snapped_outlines)
        return {side: replace(kidney, outline_dice=initial[side].outline_dice) for side, kidney in final.items()}

    def _classify_patch(self, patch: Patch) -> dict[int, ForestKidney]:
        config, state = self.recipe, StageState(patch, self.recipe)
        for stage, forest in zip(config.stages, self.forests, strict=True):
            state.begin_stage(stage)
            state.run_stage(stage, forest, config.framing.spacing_mm)
        assert state.posteriors is not None
        posteriors, forest_weight = state.posteriors, np.float32(config.forest_weight)
        if self.refiner is not None:
            refined = self.refiner(np.stack([*patch.channels, *posteriors[1:]], dtype=np.float32))
            posteriors = forest_weight * posteriors + (1 - forest_weight) * refined
        kidneys = {}
        for class_index, side in enumerate(patch.sides, start=1):
            if side in patch.outlines:
                # The ratio exceeds 0.5 exactly where this class has the highest posterior, which is the paper's rule.
                posterior, max_other = posteriors[class_index], np.delete(posteriors, class_index, axis=0).max(axis=0)
                probability = _extend_beyond_scan(posterior / (posterior + max_other), patch.scanned)
                is_outlined = np.any([outline.get_slice_mask(patch.grid) for outline in patch.outlines[side]], axis=0)
                outline_dice = compute_mask_dice(is_outlined & (probability > 0.5), patch.get_seeds(side))
                if config.anchoring is not None:
                    probability = config.anchoring.constrain_to_outlines(probability, patch, side)
                consensus = compute_mask_dice(probability > 0.5, state.posteriors[class_index] > 0.5)
                kidneys[side] = ForestKidney(Image(probability, patch.grid.affine), consensus, outline_dice)
        return kidneys


def _extend_beyond_scan(probability: np.ndarray, scanned: np.ndarray) -> np.ndarray:
    """Extend `probability` one voxel beyond the scan, so that interpolation does not erode a truncated kidney."""
    if not scanned.all() and (probability > 0.5).any():
        box = find_bounding_box(probability > 0.5, EXTENSION_MARGIN_VOXELS)
        probability[box] = np.where(scanned[box], probability[box], ndimage.maximum_filter(probability[box], 3))
    return probability


def _is_touching_border(probability: np.ndarray, contact_voxels: int) -> bool:
    return any((probability.take([0, -1], axis) > 0.5).sum() > contact_voxels for axis in range(3))


def _crop_to_mask(kidney: ForestKidney) -> ForestKidney:
    if not (mask := kidney.probability.voxels > 0.5).any():
        return kidney
    return replace(kidney, probability=kidney.probability.crop(find_bounding_box(mask, CROP_MARGIN_VOXELS)))
