"""A kidney mask and the metadata of its origin."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from renalkit.editing.cyst_labelling import label_added_cysts
from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.image import Image
from renalkit.imaging.resample import resample_to_label_map
from renalkit.imaging.substructures import fit_parts_to_mask
from renalkit.measure.confidence import LOW_CONFIDENCE_THRESHOLD
from renalkit.measure.cyst_instances import CystMap, find_cysts
from renalkit.model_io.serialization import ModelCard
from renalkit.pipeline.guidance import Guidance, select_next_outline
from renalkit.qc.flags import Flag
from renalkit.report.schema import Review
from renalkit.utils.errors import require


def require_volume_of(volume_of: object) -> None:
    require(volume_of in ("parenchyma", "whole_kidney"), "volume_of", volume_of, "parenchyma or whole_kidney")


@dataclass(frozen=True, eq=False)
class Segmentation:
    """Segmentation of one scan. `mask` holds each voxel's side label, and `parts` its substructure label."""

    scan: Image
    mask: Image
    volume_of: str
    card: ModelCard | None = None  # None for an external mask.
    confidence: dict[int, float] = field(default_factory=dict)
    flags: tuple[Flag, ...] = ()
    notes: tuple[str, ...] = ()
    outlined: bool = False
    inputs: tuple[Path, ...] = ()  # Input files other than the scan. They must never be overwritten.
    next_outlines: dict[int, dict[str, float] | None] = field(default_factory=dict)  # See `select_next_outline`.
    parts: Image | None = None  # The `Part` label of each voxel, on the scan's grid.
    organs: Image | None = None  # The `Organ` label of each voxel, on the scan's grid.
    cyst_labelled_sides: tuple[int, ...] = ()  # Sides whose cysts are labelled in `parts`.
    has_lesion_labels: bool = False  # Whether `parts` of a single volume marks any solid mass and the pelvis.
    aorta: Image | None = None  # User-supplied mask of the aortic lumen, on the scan's grid.
    corrected: bool = False  # Whether a mask with no `card` is model output that was corrected in a review.
    review: Review | None = None  # From the history of a stored mask.

    @property
    def review_state(self) -> str:
        return self.review.state if self.review else "to review"

    @cached_property
    def cysts(self) -> CystMap | None:
        """The separate cysts of the kidneys whose cysts are labelled, or None if there is no such kidney."""
        if not (self.parts and self.cyst_labelled_sides) or self.scan.frames > 1:
            return None
        return find_cysts(self.scan, self.mask, self.parts, self.cyst_labelled_sides)

    @classmethod
    def from_probabilities(
        cls,
        scan: Image,
        probabilities: dict[int, Image],
        confidence: dict[int, float],
        card: ModelCard,
        kept_sides: Collection[int],
    ) -> "Segmentation":
        """Build a segmentation on the grid of `scan`, and flag discarded and low-confidence kidneys.

        Args:
            scan: Scan that defines the output grid.
            probabilities: Kidney probability maps, keyed by side.
            confidence: Confidence values, keyed by side.
            card: Card of the model that predicted `probabilities`.
            kept_sides: Sides to include in the mask.
        """
        kept_probabilities = {side: [probabilities[side]] for side in kept_sides}
        flags = []
        for side, side_confidence in confidence.items():
            name = SIDE_NAMES[side]
            if side not in kept_probabilities:
                cause = f"What was found on the {name} does not look like a kidney, and was left out."
                flags.append(Flag("low_confidence", f"{cause} Look at that side.", side))
            elif side_confidence < LOW_CONFIDENCE_THRESHOLD:
                cause = f"The {name} kidney's confidence is only {side_confidence:.2f}."
                flags.append(Flag("low_confidence", f"{cause} Check its contour.", side))
        mask = Image(resample_to_label_map(kept_probabilities, scan.grid), scan.affine, name="the mask")
        return cls(scan, mask, card.volume_of, card, confidence, tuple(flags))

    def attach_guidance(self, guidance: Guidance | None, probabilities: dict[int, Image]) -> "Segmentation":
        """Return a copy with the guidance's notes and files and the suggested next outlines.

        Applies only to models that accept outlines.
        """
        outlined, guidance = guidance is not None, guidance or Guidance({})
        needs_outline = not outlined and (self.flags or len(probabilities) < 2)
        flags = (*self.flags, Flag.make_needs_outline()) if needs_outline else self.flags
        next_outlines = {
            side: select_next_outline(self.scan, probability, guidance.outlines.get(side, []))
            for side, probability in probabilities.items()
        }
        guided = replace(self, outlined=outlined, inputs=guidance.files, next_outlines=next_outlines)
        return replace(guided, flags=flags, notes=(*guidance.notes, *self.notes))

    def replace_mask(self, voxels: np.ndarray, note: str | None) -> "Segmentation":
        """Return a copy with the edited mask `voxels`, the parts refitted to it, and `note` appended."""
        mask = self.mask.replace_voxels(voxels)
        parts = self.parts and fit_parts_to_mask(self.parts.voxels, mask)
        edited = replace(self, mask=mask, parts=parts, notes=(*self.notes, *([note] if note else [])))
        return edited.label_added_cysts(self.parts)

    def label_added_cysts(self, previous_parts: Image | None) -> "Segmentation":
        """Label as cyst, in place, the fluid that the mask has gained since `previous_parts`. Return `self`."""
        if self.parts and previous_parts and self.scan.frames == 1:
            label_added_cysts(self.scan, self.mask, self.parts, previous_parts, self.cyst_labelled_sides)
        return self
