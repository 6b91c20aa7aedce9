"""Cascade inference: locate the kidneys in a whole scan, then segment each one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from renalkit.cascade.box_refinement import BoxSearch
from renalkit.cascade.config import CascadeConfig
from renalkit.imaging.image import Image
from renalkit.imaging.midline import locate_trunk
from renalkit.imaging.slice_outline import SliceOutline
from renalkit.imaging.substructures import Part
from renalkit.transforms.base import LazyPreprocessedImage


@dataclass(frozen=True, eq=False)
class KidneyPrediction:
    """The segmenter's output for one kidney, on a grid around it.

    Attributes:
        extent: The probability of any kidney part, including the pelvis.
        posteriors: The probability of each part, (x, y, z).
        scanned: A boolean array, (x, y, z), of the voxels that may belong to the mask.
        previous_probability: The probability from the previous pass, which measures sensitivity to the box.
    """

    extent: Image
    posteriors: dict[Part, np.ndarray]
    scanned: np.ndarray
    previous_probability: Image | None = None

    @property
    def inside(self) -> np.ndarray:
        return (self.extent.voxels > 0.5) & self.scanned

    @cached_property
    def probability(self) -> Image:
        """The probability of the kidney mask, which excludes the pelvis."""
        if Part.PELVIS not in self.posteriors:
            return self.extent
        return self.extent.replace_voxels(np.maximum(self.extent.voxels - self.posteriors[Part.PELVIS], 0))

    @property
    def pelvis(self) -> Image:
        return self.extent.replace_voxels(self.extent.voxels - self.probability.voxels)

    def get_part_probability(self, part: Part) -> Image:
        """Return the probability of `part`, conditional on the voxel being in the mask."""
        mask_probability = sum(posterior for key, posterior in self.posteriors.items() if key != Part.PELVIS)
        return self.extent.replace_voxels(self.posteriors[part] / (mask_probability + 1e-20))


class CascadePredictor:
    """Run a cascade on one scan.

    Args:
        config: The cascade's config.
        networks: By stage name, a function from (channels, x, y, z) inputs to (classes, x, y, z) posteriors.
        scan: The scan, in canonical orientation.
    """

    def __init__(
        self, config: CascadeConfig, networks: Mapping[str, Callable[[np.ndarray], np.ndarray]], scan: Image
    ) -> None:
        self._config, self._networks, self._scan = config, networks, scan
        self._preprocessed = {name: LazyPreprocessedImage(stage.before, scan) for name, stage in config.stages.items()}

    @cached_property
    def localiser_posteriors(self) -> Image:
        """The localiser's class probabilities, (classes, x, y, z)."""
        stage = self._config.localiser
        grid = stage.view.make_grid(self._scan.grid.get_bounds_mm(), 0)
        item = stage.prepare_network_input(self._preprocessed["localiser"], grid)
        return Image(self._networks["localiser"](item["image"].voxels), grid.affine)

    def locate(self) -> dict[int, Image]:
        """Return the coarse probability map of each detected kidney, by side."""
        posteriors, grid = self.localiser_posteriors.voxels, self.localiser_posteriors.grid
        posteriors = np.concatenate([posteriors[:1] + posteriors[3:].sum(axis=0), posteriors[1:3]])
        probability_by_side = self._config.finder(posteriors, grid, locate_trunk(self._scan))
        return {side: Image(probability, grid.affine) for side, probability in probability_by_side.items()}

    def segment(
        self, side: int, localiser_probability: Image | None, outlines: Sequence[SliceOutline] = ()
    ) -> KidneyPrediction | None:
        """Segment the outlined kidney or, without outlines, the localised one. Return None if the mask is empty.

        Args:
            side: `RIGHT` or `LEFT`.
            localiser_probability: This side's result from `locate`, or None if it has none.
            outlines: The kidney's outlines.
        """
        search = self._config.search.adapt_to(localiser_probability)
        bounds_mm = search.compute_first_box_mm(localiser_probability, outlines, self._scan.grid)
        return self.segment_from(side, bounds_mm, outlines, search)

    def segment_from(
        self, side: int, bounds_mm: np.ndarray, outlines: Sequence[SliceOutline] = (), search: BoxSearch | None = None
    ) -> KidneyPrediction | None:
        """Segment a kidney from an initial box, refining the box in each pass. Return None if the mask is empty.

        Args:
            side: `RIGHT` or `LEFT`.
            bounds_mm: The initial (2, 3) world box.
            outlines: The kidney's outlines.
            search: The refinement settings. None uses those of the cascade's config.
        """
        search, previous = search or self._config.search, None
        for pass_count in range(1, search.most_passes + 1):
            kidney = self._segment_box(side, bounds_mm, outlines)
            if kidney is None:
                return None
            kidney, previous = replace(kidney, previous_probability=previous), kidney.probability
            next_bounds_mm = search.compute_next_box_mm(kidney.extent, kidney.inside, bounds_mm, pass_count)
            if next_bounds_mm is None:
                break
            bounds_mm = next_bounds_mm
        return kidney

    def _segment_box(
        self, side: int, bounds_mm: np.ndarray, outlines: Sequence[SliceOutline]
    ) -> KidneyPrediction | None:
        stage = self._config.stages["segmenter"]
        grid = stage.view.make_grid(bounds_mm, side)
        item = stage.prepare_network_input(self._preprocessed["segmenter"], grid, outlines)
        posteriors = self._networks["segmenter"](item["image"].voxels)
        scanned = item["scanned"] | (not self._config.search.within_scan)
        posterior_by_part = dict(zip(self._config.parts, posteriors[1:], strict=False))
        if Part.CYST_WALL in posterior_by_part:
            posterior_by_part[Part.CYST] += posterior_by_part.pop(Part.CYST_WALL)
        kidney = KidneyPrediction(Image(1 - posteriors[0], grid.affine), posterior_by_part, scanned)
        if not (mask := kidney.inside).any():
            return None
        extent = kidney.extent.voxels
        outline_mask = item["image"].voxels[-1] > 0.5 if outlines and stage.takes_outlines else np.False_
        extent *= self._config.search.select_kidney_components(extent, posteriors[1], mask, np.asarray(outline_mask))
        return kidney if (kidney.probability.voxels[scanned & mask] > 0.5).any() else None
