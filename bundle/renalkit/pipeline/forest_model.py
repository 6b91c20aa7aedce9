"""`Model` implementation for the forest, with user-drawn or localiser-proposed outlines."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np

from renalkit.forest.config import ForestConfig
from renalkit.forest.predict import ForestPredictor
from renalkit.forest.trees import Forest
from renalkit.imaging.geometry import AXIAL, CORONAL, Grid, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.modality import attach_modality
from renalkit.imaging.outline_extraction import extract_slice_outline
from renalkit.imaging.resample import resample
from renalkit.imaging.slice_outline import Outlines
from renalkit.measure.confidence import Confidence, ConfidenceFeatures, compute_confidence
from renalkit.model_io.serialization import ModelFile
from renalkit.pipeline.guidance import Guidance
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.segmentation import Segmentation
from renalkit.qc.presence import select_kidneys
from renalkit.utils.concurrency import map_in_parallel
from renalkit.utils.errors import InputError

ARRAY_NAMES = [field.name for field in fields(Forest)]


def serialize_forests(forests: list[Forest]) -> dict[str, np.ndarray]:
    return {f"{stage}.{name}": getattr(forest, name) for stage, forest in enumerate(forests) for name in ARRAY_NAMES}


@dataclass(frozen=True, eq=False)
class ForestModel(Model):
    kind = "forest"
    needs_localiser = True
    recipe: ForestConfig

    @classmethod
    def from_file(cls, model_file: ModelFile) -> Self:
        model = super().from_file(model_file)
        config, kidney_count = model.recipe, len(model.recipe.framing.group_sides([1])[0])
        are_networks_valid = all(network.session for network in model.networks.values())
        for stage, forest in enumerate(model.forests):
            channel_count = config.channel_count + (stage > 0) * config.context.count_per_kidney * kidney_count
            if not (forest.is_valid(channel_count, kidney_count + 1) and are_networks_valid):
                raise InputError(f"{model.card.file}: its trees do not fit its config. Copy or train it again.")
        return model

    @cached_property
    def forests(self) -> list[Forest]:
        stages = range(len(self.recipe.stages))
        return [Forest(*(self.arrays[f"{stage}.{name}"] for name in ARRAY_NAMES)) for stage in stages]

    @property
    def takes_outlines(self) -> bool:
        return True

    @property
    def predictor(self) -> ForestPredictor:
        refiner = self.get_runner("refiner") if "refiner" in self.networks else None
        return ForestPredictor(self.recipe, self.forests, refiner)

    def segment(self, scan: Image, guidance: Guidance | None = None) -> Segmentation:
        assert self.localiser is not None
        canonical_scan = attach_modality(scan.to_canonical())
        regions, localisations = self.recipe.preprocess_scan(canonical_scan), self.localiser().locate(canonical_scan)
        if guidance is not None:
            outlines = guidance.outlines
            kidneys = self.predictor.predict_with_snapped_outlines(regions, outlines)
        else:
            # The localiser output is too coarse to extract outlines from, so a first forest pass refines it.
            kidneys = self.predictor.predict_kidneys(regions, self._extract_central_outlines(localisations, CORONAL))
            outlines = self._extract_central_outlines({side: kidneys[side].probability for side in kidneys}, AXIAL)
            kidneys = self.predictor.predict_kidneys(regions, outlines)

        def score_kidney(side: int) -> Confidence:
            kidney, localisation = kidneys[side], localisations.get(side)
            model_features: dict[str, float | None] = {
                "consensus": kidney.consensus,
                "outline_dice": kidney.outline_dice,
            }
            # A drawn outline is compared with the localiser output. A proposed outline is derived from that output,
            # so the mask is compared instead.
            model_features["located_dice" if guidance else "outline_located"] = None
            features = ConfidenceFeatures(
                canonical_scan, kidney.probability, localisation, outlines[side], model_features=model_features
            )
            return compute_confidence(features, self.recipe.evidence)

        probabilities = {side: kidney.probability for side, kidney in kidneys.items()}
        confidences = dict(zip(kidneys, map_in_parallel(score_kidney, kidneys), strict=True))
        min_confidence = self.recipe.least_confidence
        kept_sides = select_kidneys(confidences, min_confidence, canonical_scan, is_outlined=bool(guidance))
        confidence_values = {side: confidence.value for side, confidence in confidences.items()}
        segmentation = Segmentation.from_probabilities(scan, probabilities, confidence_values, self.card, kept_sides)
        notes = () if guidance else ("No outline was given, so the localiser proposed them.",)
        return replace(segmentation, notes=notes).attach_guidance(guidance, probabilities)

    def _extract_central_outlines(self, probabilities: dict[int, Image], axis: int) -> Outlines:
        """Return each side's outline on its central slice along `axis`, omitting outlines with too few points."""
        outlines, pixel_mm = {}, self.recipe.proposal_pixel_mm
        for side, probability in probabilities.items():
            if (probability.voxels > 0.5).any():
                bounds_mm = probability.grid.crop(find_bounding_box(probability.voxels > 0.5, 1)).get_bounds_mm()
                shape = np.ceil(np.ptp(bounds_mm, axis=0) / pixel_mm)
                grid = Grid.from_box(bounds_mm.mean(axis=0), shape * pixel_mm, shape)
                mask = resample(probability, grid, outside=0) > 0.5
                outline = extract_slice_outline(Image(mask, grid.affine), axis) if mask.any() else None
                if outline and len(outline.points_mm) > self.recipe.proposal_pixels:
                    outlines[side] = [outline]
        return outlines
