"""All settings that affect a cascade's masks. A training config declares them, and every front end applies them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

from renalkit.cascade.box_refinement import BoxSearch
from renalkit.cascade.cysts import CystRule
from renalkit.cascade.detection import KidneyDetector
from renalkit.imaging.geometry import Grid
from renalkit.imaging.slice_outline import SliceOutline
from renalkit.imaging.substructures import ABDOMEN_PARTS, ORGANS, Part
from renalkit.transforms import intensity  # noqa: F401 (registers its transforms for deserialization)
from renalkit.transforms.base import DictTransform, Item, LazyPreprocessedImage, apply_transforms
from renalkit.transforms.input_channels import OutlineChanneld
from renalkit.transforms.serialization import SerializableConfig
from renalkit.transforms.spatial import ResampleTransform
from renalkit.transforms.temporal import TemporalTransform
from renalkit.utils.errors import InputError


@dataclass(frozen=True)
class StageConfig(SerializableConfig, serialized_name="StageRecipe"):
    """The preprocessing of one stage.

    Attributes:
        before: The transforms applied on the scan's grid.
        view: The transform that resamples the scan to the network's grid.
        after: The transforms applied on the network's grid.
    """

    before: tuple[DictTransform, ...]
    view: ResampleTransform
    after: tuple[DictTransform, ...] = ()

    @classmethod
    def from_transforms(cls, steps: Sequence[DictTransform]) -> "StageConfig":
        """Split `steps` at their single view transform."""
        view_indices = [index for index, step in enumerate(steps) if isinstance(step, ResampleTransform)]
        if len(view_indices) != 1:
            raise InputError("A stage's transforms must contain exactly one view: WholeScand or CropToKidneyd.")
        return cls(tuple(steps[: view_indices[0]]), steps[view_indices[0]], tuple(steps[view_indices[0] + 1 :]))  # type: ignore[arg-type]

    @property
    def channel_count(self) -> int:
        return reduce(lambda count, step: step.count_output_channels(count), (*self.before, *self.after), 1)

    @property
    def takes_series(self) -> bool:
        return any(isinstance(step, TemporalTransform) for step in self.before)

    @property
    def takes_outlines(self) -> bool:
        return any(isinstance(step, OutlineChanneld) for step in self.after)

    def prepare_network_input(
        self, preprocessed_scan: LazyPreprocessedImage, grid: Grid, outlines: Sequence[SliceOutline] = ()
    ) -> Item:
        """Apply `view` and `after`, and return an item whose `image` has shape (channels, x, y, z) on `grid`.

        Args:
            preprocessed_scan: The scan with the `before` transforms applied.
            grid: The network's grid.
            outlines: The kidney's outlines, for a stage that takes them.
        """
        region = preprocessed_scan.get_region(grid, self.view.compute_strides(preprocessed_scan.grid, grid))
        return apply_transforms((self.view, *self.after), {"image": region, "grid": grid, "sections": outlines})


@dataclass(frozen=True)
class CascadeConfig(SerializableConfig, serialized_name="CascadeRecipe"):
    """The preprocessing and postprocessing of a cascade.

    If `segmenter` is None, the cascade only locates the kidneys. `evidence` maps each feature name to its two limits,
    as defined in `renalkit.measure.confidence`.
    """

    localiser: StageConfig
    segmenter: StageConfig | None = None
    finder: KidneyDetector = field(default_factory=KidneyDetector)
    search: BoxSearch = field(default_factory=BoxSearch)
    cysts: CystRule | None = None  # if set, the segmenter's classes are background, tissue and cyst
    evidence: dict[str, tuple[float, float]] = field(default_factory=dict)
    least_confidence: float = 0.3  # a region below this stays in the mask only if `renalkit.qc.presence` accepts it
    compartments: bool = False  # if true, the segmenter's classes are background, cortex, medulla and pelvis
    lesions: bool = False  # if true, the segmenter's classes are the background and `ABDOMEN_PARTS`
    organs: bool = False  # if true, the localiser's classes continue after the kidneys with `ORGANS`

    def __post_init__(self) -> None:
        if self.segmenter and self.segmenter.takes_series != self.localiser.takes_series:
            raise InputError("Only one of the two stages takes a series. Give both time channels, or neither.")

    @property
    def parts(self) -> tuple[Part, ...]:
        """The segmenter's classes, excluding the background."""
        if self.compartments:
            return Part.CORTEX, Part.MEDULLA, Part.PELVIS
        if self.lesions:
            return ABDOMEN_PARTS
        return (Part.PARENCHYMA, Part.CYST) if self.cysts else (Part.PARENCHYMA,)

    @property
    def class_counts(self) -> dict[str, int]:
        """The number of classes of each stage, including the background."""
        return {"localiser": 3 + self.organs * len(ORGANS), "segmenter": 1 + len(self.parts)}

    @property
    def stages(self) -> dict[str, StageConfig]:
        return {"localiser": self.localiser} | ({"segmenter": self.segmenter} if self.segmenter else {})
