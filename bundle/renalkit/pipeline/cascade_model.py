"""`Model` implementation for the cascade, for dynamic series and single volumes."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from renalkit.cascade.config import CascadeConfig
from renalkit.cascade.cysts import CystRule
from renalkit.cascade.organs import extract_organs, label_organs
from renalkit.cascade.predict import CascadePredictor, KidneyPrediction
from renalkit.imaging.geometry import LEFT, RIGHT, SIDE_NAMES
from renalkit.imaging.image import Image
from renalkit.imaging.modality import attach_modality, is_ct
from renalkit.imaging.resample import resample
from renalkit.imaging.substructures import STORED_PARTS, Part
from renalkit.measure.confidence import Confidence, ConfidenceFeatures, compute_confidence, compute_resampled_dice
from renalkit.model_io.serialization import ModelFile
from renalkit.pipeline.guidance import Guidance
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.segmentation import Segmentation
from renalkit.pipeline.series_alignment import align_series
from renalkit.qc.anatomy import check_orientation
from renalkit.qc.flags import Flag
from renalkit.qc.presence import select_kidneys
from renalkit.transforms.temporal import NoContrastError
from renalkit.utils.concurrency import map_in_parallel
from renalkit.utils.errors import InputError


@dataclass(frozen=True, eq=False)
class CascadeModel(Model):
    kind = "cascade"
    recipe: CascadeConfig

    @classmethod
    def from_file(cls, model_file: ModelFile) -> Self:
        model = super().from_file(model_file)
        if all(network.graph and network.session for network in model.networks.values()):
            return model
        # A format 1 model.pt contains no ONNX graphs, so its networks run in PyTorch.
        from renalkit.cascade.torch_modules import build_torch_modules, predict_probabilities

        modules = build_torch_modules(model.networks).named_children()
        return replace(model, runners={name: partial(predict_probabilities, module) for name, module in modules})

    @property
    def takes_outlines(self) -> bool:
        return bool(self.recipe.segmenter and self.recipe.segmenter.takes_outlines)

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(part for part in self.recipe.parts if part in STORED_PARTS) if len(self.recipe.parts) > 1 else ()

    def locate(self, scan: Image) -> dict[int, Image]:
        return self._create_predictor(attach_modality(scan.to_canonical())).locate()

    def segment(self, scan: Image, guidance: Guidance | None = None) -> Segmentation:
        if self.recipe.segmenter is None:
            raise InputError(
                f"{self.card.file}: this model has no segmenter stage. Pass it as --localiser for a forest."
            )
        scan = align_series(scan)
        canonical_scan, outlines = attach_modality(scan.to_canonical()), guidance.outlines if guidance else {}
        try:
            predictor = self._create_predictor(canonical_scan)
        except NoContrastError:
            flag = Flag("no_contrast", "No contrast agent arrives in this series. Give the dynamic run itself.")
            return replace(Segmentation.from_probabilities(scan, {}, {}, self.card, ()), flags=(flag,))
        localisations = predictor.locate() if guidance is None or guidance.located is None else guidance.located

        def segment_kidney(side: int) -> tuple[KidneyPrediction | None, Confidence]:
            side_outlines, localisation = outlines.get(side, ()), localisations.get(side)
            if (kidney := predictor.segment(side, localisation, side_outlines)) is None:
                return None, Confidence()
            probability, previous = kidney.probability, kidney.previous_probability
            model_features = {"steadiness": compute_resampled_dice(probability, previous) if previous else None}
            features = ConfidenceFeatures(
                canonical_scan, probability, localisation, side_outlines, kidney.scanned, model_features
            )
            return kidney, compute_confidence(features, self.recipe.evidence)

        sides = list(outlines or localisations)
        results = dict(zip(sides, map_in_parallel(segment_kidney, sides), strict=True))
        kidneys = {side: kidney for side, (kidney, _) in results.items() if kidney is not None}
        # An outlined side with no prediction is flagged. A localiser false positive is not.
        confidence_values = {side: results[side][1].value for side in sides if side in kidneys or outlines}
        probabilities = {side: kidney.probability for side, kidney in kidneys.items()}
        confidences, min_confidence = {side: results[side][1] for side in kidneys}, self.recipe.least_confidence
        kept_sides = select_kidneys(confidences, min_confidence, canonical_scan, is_outlined=bool(outlines))
        segmentation = Segmentation.from_probabilities(scan, probabilities, confidence_values, self.card, kept_sides)
        if self.takes_outlines:
            segmentation = segmentation.attach_guidance(guidance, probabilities)
        elif len(kidneys) == 1:
            message = "Only one kidney was found. One that barely enhances can be missed, so check the other side."
            missed_kidney_flag = Flag("possibly_missed", message, RIGHT + LEFT - next(iter(kidneys)))
            segmentation = replace(segmentation, flags=(*segmentation.flags, missed_kidney_flag))
        if self.recipe.organs and not (guidance and guidance.located is not None):
            organs = extract_organs(predictor.localiser_posteriors)
            flags = check_orientation(
                organs, {side: localisations[side] for side in kept_sides if side in localisations}
            )
            segmentation = replace(
                segmentation, organs=label_organs(organs, segmentation.mask), flags=(*flags, *segmentation.flags)
            )
        if self.recipe.compartments:
            return _attach_compartments(segmentation, kidneys)
        if self.recipe.cysts:
            segmentation = replace(segmentation, has_lesion_labels=self.recipe.lesions)
            return _attach_cysts(segmentation, kidneys, self.recipe.cysts, is_ct(canonical_scan))
        return segmentation

    def _create_predictor(self, canonical_scan: Image) -> CascadePredictor:
        runners = {name: self.get_runner(name) for name in self.recipe.stages}
        return CascadePredictor(self.recipe, runners, canonical_scan)


def _attach_cysts(
    segmentation: Segmentation, kidneys: dict[int, KidneyPrediction], rule: CystRule, is_ct_scan: bool
) -> Segmentation:
    """Return `segmentation` with cyst and parenchyma labels, and a note for each kidney whose cysts are not visible."""
    mask, scan, notes = segmentation.mask, attach_modality(segmentation.scan, is_ct_scan), list(segmentation.notes)
    parts, sides = np.zeros(mask.grid.shape, np.uint8, order="F"), []
    for side, kidney in kidneys.items():
        box = mask.grid.find_covering_box(kidney.extent.grid)
        if not (kidney_mask := mask.voxels[box] == side).any():
            continue
        cyst_probability = resample(kidney.get_part_probability(Part.CYST), mask.grid.crop(box))[kidney_mask]
        if rule.are_visible(cyst_probability, scan.crop(box), kidney_mask):
            sides.append(side)
            parts[box][kidney_mask] = np.where(rule.threshold_cysts(cyst_probability), Part.CYST, Part.PARENCHYMA)
        else:
            notes.append(f"This scan's contrast does not show the {SIDE_NAMES[side]} kidney's cysts.")
            parts[box][kidney_mask] = Part.PARENCHYMA
        if Part.MASS in kidney.posteriors:
            mass, grid = (
                rule.select_masses(kidney.extent.replace_voxels(kidney.posteriors[Part.MASS])),
                mask.grid.crop(box),
            )
            if mass:
                parts[box][kidney_mask & (resample(mass, grid, outside=0) > 0.5)] = Part.MASS
            parts[box][(resample(kidney.pelvis, grid, outside=0) > 0.5) & (mask.voxels[box] == 0)] = Part.PELVIS
    return replace(segmentation, parts=mask.replace_voxels(parts), cyst_labelled_sides=tuple(sides), notes=tuple(notes))


def _attach_compartments(segmentation: Segmentation, kidneys: dict[int, KidneyPrediction]) -> Segmentation:
    """Return `segmentation` with cortex, medulla and pelvis labels."""
    mask, parts = segmentation.mask, np.zeros_like(segmentation.mask.voxels)
    for side, kidney in kidneys.items():
        box = mask.grid.find_covering_box(kidney.extent.grid)
        side_labels, grid = mask.voxels[box], mask.grid.crop(box)
        if (kidney_mask := side_labels == side).any():
            is_medulla = resample(kidney.get_part_probability(Part.MEDULLA), grid)[kidney_mask] > 0.5
            parts[box][kidney_mask] = np.where(is_medulla, Part.MEDULLA, Part.CORTEX)
            parts[box][(resample(kidney.pelvis, grid, outside=0) > 0.5) & (side_labels == 0)] = Part.PELVIS
    return replace(segmentation, parts=mask.replace_voxels(parts))
