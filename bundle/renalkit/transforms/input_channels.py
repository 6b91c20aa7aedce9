"""Input channels of a network for CT and MRI of any contrast, with optional outlines. Applied after resampling."""

from dataclasses import dataclass

import numpy as np

from renalkit.imaging.image import Image
from renalkit.imaging.modality import is_ct
from renalkit.transforms.base import DictTransform, Item

CT, MRI, SCANNED, OUTLINE = range(4)  # Channel indices. SCANNED is the field-of-view mask.
OUTLINE_CUTOFF_VOXELS = 1.5  # An outline's weight falls to zero at this distance from its plane. Heuristic.
OUTLINE_MARGIN_VOXELS = 2  # The region that is updated around the plane must cover OUTLINE_CUTOFF_VOXELS.


@dataclass(frozen=True)
class AnyContrastd(DictTransform, serialized_name="AnyContrastd"):
    """Build three channels: CT intensity, MRI intensity and the field-of-view mask. A scan fills one of the first two.

    CT input is in [0, 1] and is multiplied by 2. MRI becomes min(sqrt(signal / mean), `brightest`), with the mean taken
    over the scanned voxels, so the result is independent of the scanner's units.
    """

    brightest: float = 4.0

    def count_output_channels(self, input_channel_count: int) -> int:
        return 3

    def apply(self, image: Image, item: Item) -> Image:
        values, scanned = image.voxels[0], item["scanned"]
        channels = np.zeros((3, *values.shape), np.float32)
        channels[SCANNED] = scanned
        if is_ct(image):
            np.multiply(values, 2, out=channels[CT])
        elif scanned.any():
            # A standardised or phase-sensitive image has a negative minimum.
            signal = (values - min(values.min(), 0)) * scanned
            mean_signal = max(float(signal.sum()) / int(scanned.sum()), 1e-30)
            signal /= np.float32(mean_signal)
            np.minimum(np.sqrt(signal, out=signal), self.brightest, out=channels[MRI])
        return image.replace_voxels(channels)


@dataclass(frozen=True)
class OutlineChanneld(DictTransform, serialized_name="OutlineChanneld"):
    """Append a channel that encodes the item's `sections`: 1 inside and -1 outside each outline, on its slice.

    The value changes linearly within `slack_mm` on either side of the outline.
    """

    slack_mm: float = 4.0

    def count_output_channels(self, input_channel_count: int) -> int:
        return input_channel_count + 1

    def apply(self, image: Image, item: Item) -> Image:
        grid, channel = image.grid, np.zeros(image.grid.shape, np.float32)
        for section in item.get("sections", ()):
            voxel_mm = np.abs(section.normal @ grid.affine[:3, :3]).max()
            box = grid.find_covering_box(section.plane.grid, OUTLINE_MARGIN_VOXELS)
            weight = np.clip(
                OUTLINE_CUTOFF_VOXELS - section.compute_plane_distance_mm(grid)[box] / np.float32(voxel_mm), 0, 1
            )
            outline_values = np.clip(section.compute_signed_distance_mm(grid.crop(box)) / -self.slack_mm, -1, 1)
            channel[box] += weight * (outline_values - channel[box])
        return image.replace_voxels(np.concatenate([image.voxels, channel[None]]))
