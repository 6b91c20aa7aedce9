"""Every setting that affects a forest's masks, as declared by the training config and applied by every front end."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from renalkit.forest.channels import AutoContext, ChannelTransform, GeodesicDistanced
from renalkit.forest.growing import Stage
from renalkit.forest.outline_constraint import Anchoring
from renalkit.forest.patches import DEFAULT_SPAN_HU, Patch, PatchExtractor
from renalkit.imaging.image import Image
from renalkit.imaging.modality import attach_modality
from renalkit.imaging.slice_outline import Outlines
from renalkit.transforms.base import DictTransform, LazyPreprocessedImage, MonaiTransformSpec, apply_transforms
from renalkit.transforms.intensity import ScaleScand
from renalkit.transforms.serialization import SerializableConfig
from renalkit.utils.errors import InputError, require, require_between


@dataclass(frozen=True)
class ForestConfig(SerializableConfig, serialized_name="ForestRecipe"):
    """Preprocessing, stages and postprocessing of a forest model.

    `intensity` maps the scan to [0, 1]. `evidence` has the format that `renalkit.measure.confidence` expects.
    """

    intensity: tuple[DictTransform, ...]
    framing: PatchExtractor
    channels: tuple[ChannelTransform, ...]
    stages: tuple[Stage, ...]
    context: AutoContext = field(default_factory=AutoContext)
    # If None, the outline only seeds the channels, as in the paper.
    anchoring: Anchoring | None = field(default_factory=Anchoring)
    forest_weight: float = 0.3  # weight of the forest in the final posterior when a U-Net refiner follows it
    # Pixel size of proposed outlines, which must enclose more than `proposal_pixels` pixels.
    proposal_pixel_mm: float = 1.5
    proposal_pixels: int = 8
    evidence: dict[str, tuple[float, float]] = field(default_factory=dict)
    least_confidence: float = 0.3  # a region below it stays in the mask only if `renalkit.qc.presence` accepts it

    def __post_init__(self) -> None:
        require(len(self.intensity) > 0, "intensity", [], "a transform that takes the scan to 0 to 1")
        require(len(self.stages) > 0, "stages", [], "at least one forest")
        require_between("forest_weight", self.forest_weight, 0, 1)

    @classmethod
    def from_transforms(cls, transforms: Sequence[Any], stages: Sequence[Stage], **settings: Any) -> "ForestConfig":
        """Build a config from intensity transforms, one `PatchExtractor` and channel transforms, in that order."""
        is_channel = [isinstance(transform, ChannelTransform) for transform in transforms]
        index = next((index for index, step in enumerate(transforms) if isinstance(step, PatchExtractor)), None)
        if index is None or any(is_channel[:index]) or not all(is_channel[index + 1 :]):
            raise InputError(
                "The forest's transforms must be in this order: any intensity transforms, then WholeVolumed or "
                "AroundEachKidneyd, then the channel transforms."
            )
        intensity, channels = tuple(transforms[:index]), tuple(transforms[index + 1 :])
        return cls(intensity, transforms[index], channels, tuple(stages), **settings)

    @property
    def resolved_context(self) -> AutoContext:
        """Return `context`, with the first stage's `mm_per_hu` if it has none."""
        if self.context.mm_per_hu is not None:
            return self.context
        geodesic = next((step for step in self.channels if isinstance(step, GeodesicDistanced)), GeodesicDistanced())
        return replace(self.context, mm_per_hu=geodesic.mm_per_hu)

    @property
    def channel_count(self) -> int:
        return 1 + sum(transform.count_channels(len(self.framing.group_sides([1])[0])) for transform in self.channels)

    def preprocess_scan(self, scan: Image) -> LazyPreprocessedImage:
        return LazyPreprocessedImage(self.intensity, attach_modality(scan.to_canonical()))

    def prepare_patch(
        self, image: LazyPreprocessedImage, outlines: Outlines, sides: tuple[int, ...], zoom: float = 1
    ) -> Patch:
        """Extract a patch and compute its channels.

        Args:
            image: The scan, from `preprocess_scan`.
            outlines: Slice outlines by side.
            sides: The kidneys that the patch contains.
            zoom: Factor on the physical size of a patch that is sized by its outline.
        """
        windows_hu = [step.window_hu for step in self.intensity if isinstance(step, ScaleScand) and step.window_hu]
        monai_settings = [step.settings for step in self.intensity if isinstance(step, MonaiTransformSpec)]
        windows_hu += [(settings["a_min"], settings["a_max"]) for settings in monai_settings if "a_max" in settings]
        span_hu = windows_hu[0][1] - windows_hu[0][0] if windows_hu else DEFAULT_SPAN_HU
        item = {"image": image, "outlines": outlines, "sides": sides, "zoom": zoom, "span_hu": span_hu}
        return apply_transforms((self.framing, *self.channels), item)["image"]
