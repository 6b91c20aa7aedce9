"""Random augmentation of a labelled scan: pose, contrast phase and outline error."""

from dataclasses import dataclass, replace

import numpy as np

from renalkit.forest.patches import DEFAULT_SPAN_HU
from renalkit.imaging.augment import draw_linear_transform, randomize_contrast_phase
from renalkit.imaging.geometry import SIDE_NAMES, make_centred_affine
from renalkit.imaging.image import Image
from renalkit.imaging.outline_extraction import extract_slice_outline
from renalkit.imaging.outline_perturbation import perturb_outline
from renalkit.imaging.slice_outline import Outlines, SliceOutline
from renalkit.utils.errors import require_between

# Heuristic limits of each kidney's additional outlines.
FURTHER_OUTLINE_POSITION_RANGE = (0.1, 0.9)  # fraction of the kidney's extent
MAX_FURTHER_OUTLINES = 3


@dataclass(frozen=True, eq=False)
class Example:
    """A training example.

    Attributes:
        scan: Intensities in [0, 1].
        kidneys: Each kidney's volume fraction per voxel, by side, on the grid of `scan`.
        outlines: Slice outlines by side.
        subject: Subject identifier.
        group: Sampling group, used to balance the augmented copies.
    """

    scan: Image
    kidneys: dict[int, Image]
    outlines: Outlines
    subject: str
    group: str | None = None


@dataclass(frozen=True)
class Variation:
    """Random augmentation of an `Example`."""

    rotation_deg: float = 15.0
    stretch: float = 0.15
    enhancement_range: tuple[float, float] = (0.1, 1.5)
    noise_hu: float = 12.0
    shift_hu: float = 6.0
    off_centre: float = 0.15  # maximum offset of the outlined slice from the kidney's centre, relative to its extent
    sloppiness_mm: float = 2.0  # maximum root-mean-square displacement of an outline
    # Probabilities of a coronal outline, a sagittal outline, and additional outlines.
    coronal_share: float = 0.25
    sagittal_share: float = 0.05
    further_outline_share: float = 0.15

    def __post_init__(self) -> None:
        for name in ("stretch", "off_centre", "coronal_share", "sagittal_share", "further_outline_share"):
            require_between(name, getattr(self, name), 0, 0.5)

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        centre_mm = example.scan.grid.get_corners_mm().mean(axis=0)
        pose = make_centred_affine(centre_mm, draw_linear_transform(rng, self.rotation_deg, self.stretch))
        affine = pose @ example.scan.affine
        outlines = {
            side: [outline.transform(pose) for outline in self._simulate_outlines(example.kidneys[side], rng)]
            for side in SIDE_NAMES
            if side in example.outlines
        }
        kidneys = {side: replace(kidney, affine=affine) for side, kidney in example.kidneys.items()}
        return Example(Image(self._augment_intensities(example, rng), affine), kidneys, outlines, example.subject)

    def _augment_intensities(self, example: Example, rng: np.random.Generator) -> np.ndarray:
        """Return the scan's voxels with a random contrast phase, uniform noise and intensity shift, in [0, 1]."""
        voxels = example.scan.voxels
        kidney_fraction = np.sum([kidney.voxels for kidney in example.kidneys.values()], axis=0)
        noise_width_hu = np.float32(rng.uniform(0, self.noise_hu) * np.sqrt(12))
        noise_hu = noise_width_hu * (rng.random(voxels.shape, np.float32) - 0.5)
        offset = (noise_hu + np.float32(rng.normal(0, self.shift_hu))) / np.float32(DEFAULT_SPAN_HU)
        return np.clip(randomize_contrast_phase(voxels, kidney_fraction, self.enhancement_range, rng) + offset, 0, 1)

    def _simulate_outlines(self, kidney: Image, rng: np.random.Generator) -> list[SliceOutline]:
        """Return perturbed outlines of `kidney` on randomly selected slices."""
        mask = kidney.replace_voxels(kidney.voxels > 0.5)
        axis_probabilities = [self.sagittal_share, self.coronal_share, 1 - self.sagittal_share - self.coronal_share]
        slice_specs = [(rng.choice(3, p=axis_probabilities), 0.5 + self.off_centre * rng.triangular(-1, 0, 1))]
        if rng.random() < self.further_outline_share:
            for _ in range(rng.integers(1, MAX_FURTHER_OUTLINES + 1)):
                slice_specs.append((rng.choice(3, p=axis_probabilities), rng.uniform(*FURTHER_OUTLINE_POSITION_RANGE)))
        outlines = [extract_slice_outline(mask, axis, position) for axis, position in slice_specs]
        return [perturb_outline(outline, self.sloppiness_mm * rng.random() ** 2, rng) for outline in outlines]
