"""Transforms that load a case. Images are stored under `keys` as MetaTensors, for MONAI transforms to process."""

from dataclasses import dataclass

from monai.transforms import Transform

from renalkit.cohort.loading import load_case_label, load_case_outline, load_case_scan
from renalkit.imaging.image import Image
from renalkit.imaging.io.adapters import to_tensor
from renalkit.imaging.modality import attach_modality
from renalkit.imaging.outline_extraction import extract_mid_slice_outlines
from renalkit.pipeline.guidance import Guidance
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.scan_loading import ScanType, load_scan
from renalkit.transforms.base import Item, to_key_list
from renalkit.utils.errors import require


@dataclass
class LoadScand(Transform):
    """Load a scan in any supported format, with the frames of a series as channels.

    A scan of a type that `model` does not accept is rejected. The unmodified scan is stored under `scan` for
    measurement.
    """

    keys: str | list[str] = "image"
    model: Model | None = None

    def __call__(self, item: Item) -> Item:
        scan_type: ScanType = self.model.card.scan_kind if self.model else "any"
        for key in to_key_list(self.keys):
            is_case_image = "case" in item and key == "image"
            scan = load_case_scan(item["case"], scan_type) if is_case_image else load_scan(item[key], scan_type)
            item = {"scan": scan} | item | {key: to_tensor(attach_modality(scan))}
        return item


@dataclass
class LoadLabeld(Transform):
    """Load the case's label, with its values mapped by meaning.

    The unmodified label is stored under `reference` for scoring.
    """

    keys: str | list[str] = "label"

    def __call__(self, item: Item) -> Item:
        label = load_case_label(item["case"], get_source_scan(item))
        return item | {"reference": label} | dict.fromkeys(to_key_list(self.keys), to_tensor(label))


@dataclass
class LoadOutlinesd(Transform):
    """Load the outline in the data list or, if there is none, extract the middle slices of the loaded label.

    The result is None if neither is available.
    """

    keys: str | list[str] = "guidance"
    source: str = "drawn"  # Or "proposed", which ignores both outlines and labels.

    def __post_init__(self) -> None:
        require(self.source in ("drawn", "proposed"), "outlines", self.source, "drawn or proposed")

    def __call__(self, item: Item) -> Item:
        use_drawn_outlines = self.source == "drawn" and "case" in item
        guidance = load_case_outline(item["case"], get_source_scan(item)) if use_drawn_outlines else None
        if use_drawn_outlines and guidance is None and "reference" in item:
            guidance = Guidance(extract_mid_slice_outlines(item["reference"]))
        return item | dict.fromkeys(to_key_list(self.keys), guidance)


def get_source_scan(item: Item) -> Image:
    """Return the scan before preprocessing. It is reloaded if MONAI's LoadImaged loaded the image."""
    return item.get("scan") or load_case_scan(item["case"], "any")
