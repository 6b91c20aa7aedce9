"""Random augmentation transforms for U-Net training.

Besides `image` and `label`, an item holds `bounds_mm`, the (2, 3) world box that the view transform resamples, and
`side` (0 for a whole scan). Each transform draws from the item's `random` generator, so that a run can be resumed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
from monai.transforms import RandomizableTrait

from renalkit.cascade.perturbation import simulate_outlines
from renalkit.imaging.augment import draw_linear_transform, randomize_contrast_phase
from renalkit.imaging.geometry import LEFT, RIGHT, Grid, make_centred_affine
from renalkit.imaging.image import Image
from renalkit.imaging.random_fields import draw_white_noise
from renalkit.imaging.resample import resample
from renalkit.transforms.base import DictTransform, Item

# Heuristic values, not fitted to data.
BOX_SHIFT_DEGREES_OF_FREEDOM = 4  # of Student's t distribution
MAX_BOX_SHIFT_FRACTION = 0.3
TIME_WINDOW_LOG_GAIN_SD = 0.05
NOISE_PROBABILITY = 0.4


@dataclass(frozen=True)
class RandomDictTransform(DictTransform, RandomizableTrait):
    """Base class of random transforms. Subclasses override `compute_updates` or `augment_channels`."""

    def __call__(self, item: Item) -> Item:
        return item | self.compute_updates(item, item.get("random") or np.random.default_rng())

    def compute_updates(self, item: Item, random: np.random.Generator) -> Item:
        """Return the entries to add to or replace in `item`."""
        return self.map_keys(item, lambda data: data.replace_voxels(self.augment_channels(data.voxels, item, random)))

    def augment_channels(self, channels: np.ndarray, item: Item, random: np.random.Generator) -> np.ndarray:
        """Return the augmented `channels`, of shape (channels, x, y, z). The input may be modified in place."""
        raise NotImplementedError


@dataclass(frozen=True)
class RandFieldOfViewd(RandomDictTransform, serialized_name="RandFieldOfViewd"):
    """Crop a random fraction, up to `most`, from each end of the x, y and z axes of a whole scan."""

    most: tuple[float, float, float] = (0.1, 0.15, 0.2)
    keys: str | Sequence[str] = field(default=("image", "label"), kw_only=True)

    def compute_updates(self, item: Item, random: np.random.Generator) -> Item:
        crop_fractions, grids = random.random((2, 3)) ** 2 * self.most, []

        def crop_image(image: Image) -> Image:
            start, stop = (crop_fractions * image.grid.shape).astype(int)
            image = image.crop(tuple(map(slice, start, image.grid.shape - stop)))
            grids.append(image.grid)
            return image

        return self.map_keys(item, crop_image) | {"bounds_mm": grids[0].get_bounds_mm()}


@dataclass(frozen=True)
class RandPatientAffined(RandomDictTransform, serialized_name="RandPatientAffined"):
    """Rotate, scale and mirror the patient by changing only the affine.

    Mirroring swaps the right and left kidneys. Its probability is `mirror_share`.
    """

    rotation_deg: float = 0.0
    scale_range: tuple[float, float] = (1.0, 1.0)
    stretch: float = 0.0
    mirror_share: float = 0.0
    keys: str | Sequence[str] = field(default=("image", "label"), kw_only=True)

    def compute_updates(self, item: Item, random: np.random.Generator) -> Item:
        is_mirrored = random.random() < self.mirror_share
        linear = draw_linear_transform(random, self.rotation_deg, self.stretch, self.scale_range)
        linear[:, 0] *= -1 if is_mirrored else 1
        pose = make_centred_affine(item["bounds_mm"].mean(axis=0), linear)
        transformed = self.map_keys(item, lambda image: replace(image, affine=pose @ image.affine))
        if not item["side"]:
            label = transformed["label"]
            order = [1, 0, *range(2, len(label.voxels))]
            return transformed | {"label": label.replace_voxels(label.voxels[order]) if is_mirrored else label}
        points_mm = item["corners_mm"] @ linear.T + pose[:3, 3]
        bounds_mm = np.stack([points_mm.min(axis=0), points_mm.max(axis=0)])
        side = RIGHT + LEFT - item["side"] if is_mirrored else item["side"]
        return transformed | {"bounds_mm": bounds_mm, "corners_mm": points_mm, "side": side}


@dataclass(frozen=True)
class RandBoxd(RandomDictTransform, serialized_name="RandBoxd"):
    """Simulate localiser error by shifting each face of `bounds_mm` by about `spread` times the box size."""

    spread: float = 0.05

    def compute_updates(self, item: Item, random: np.random.Generator) -> Item:
        shifts = random.standard_t(BOX_SHIFT_DEGREES_OF_FREEDOM, (2, 3)) * self.spread
        relative_shifts = np.clip(shifts, -MAX_BOX_SHIFT_FRACTION, MAX_BOX_SHIFT_FRACTION)
        return {"bounds_mm": item["bounds_mm"] + relative_shifts * np.ptp(item["bounds_mm"], axis=0)}


@dataclass(frozen=True)
class RandCropPositiond(RandomDictTransform, serialized_name="RandCropPositiond"):
    """Collapse `bounds_mm` to a random point, offset from its centre by up to `reach` times the box size.

    A view transform with fixed spacing then crops around that point.
    """

    reach: tuple[float, float, float] = (0.1, 0.1, 0.3)

    def compute_updates(self, item: Item, random: np.random.Generator) -> Item:
        bounds_mm = item["bounds_mm"]
        centre_mm = bounds_mm.mean(axis=0) + random.uniform(-1, 1, 3) * self.reach * np.ptp(bounds_mm, axis=0)
        return {"bounds_mm": np.stack([centre_mm, centre_mm])}


@dataclass(frozen=True)
class RandOutlinesd(RandomDictTransform, serialized_name="RandOutlinesd"):
    """Add simulated imprecise outlines with probability `share`, so one network works with and without outlines.

    Half of the outlines omit the label channel `optional_channel`, as readers differ on whether to include the pelvis.
    """

    share: float = 0.45
    optional_channel: int | None = None
    keys: str | Sequence[str] = field(default="label", kw_only=True)

    def compute_updates(self, item: Item, random: np.random.Generator) -> Item:
        if random.random() >= self.share:
            return {}
        omitted = self.optional_channel if self.optional_channel is not None and random.random() < 0.5 else None

        def merge_channels(label: Image) -> Image:
            channels = [channel for index, channel in enumerate(label.voxels) if index != omitted]
            return label.replace_voxels(reduce(np.add, channels) > 0.5)

        (kidney,) = self.map_keys(item, merge_channels).values()
        return {"sections": simulate_outlines(kidney, item["slice_axis"], random)}


@dataclass(frozen=True)
class RandTimingd(RandomDictTransform, serialized_name="RandTimingd"):
    """Blend each time window with an adjacent one, and truncate the series with probability `short_share`.

    The first channel is the baseline.
    """

    blend: float = 0.5
    short_share: float = 0.15

    def augment_channels(self, channels: np.ndarray, item: Item, random: np.random.Generator) -> np.ndarray:
        channel_count = len(channels)
        # Position 0 is the time before bolus arrival, which has no enhancement.
        is_short = random.random() < self.short_share
        last_position = random.uniform(channel_count / 2, channel_count - 1) if is_short else channel_count - 1
        positions = np.minimum(np.arange(channel_count) + self.blend * random.triangular(-1, 0, 1), last_position)
        weights = np.maximum(1 - np.abs(positions[:, None] - np.arange(channel_count)), 0)
        weights *= random.lognormal(0, TIME_WINDOW_LOG_GAIN_SD, (channel_count, 1))
        weights[0], weights[:, 0], weights[0, 0] = 0, 0, 1
        return np.moveaxis(np.moveaxis(channels, 0, -1) @ weights.T.astype(np.float32), -1, 0)


@dataclass(frozen=True)
class RandSignd(RandomDictTransform, serialized_name="RandSignd"):
    """Negate each channel except the first with probability 0.5.

    The sign of a principal component differs between patients.
    """

    def augment_channels(self, channels: np.ndarray, item: Item, random: np.random.Generator) -> np.ndarray:
        channels[1:] *= random.choice(np.float32([-1, 1]), (len(channels) - 1, 1, 1, 1))  # type: ignore[arg-type]
        return channels


@dataclass(frozen=True)
class RandIntensityd(RandomDictTransform, serialized_name="RandIntensityd"):
    """Apply a random gain, a smooth bias field, noise, and a power law on the first channel.

    `gain`, `bias`, `noise` and `gamma` are the approximate maximum magnitudes of these effects.
    """

    gain: float = 0.2
    bias: float = 0.15
    noise: float = 0.1
    gamma: float = 0.3

    def augment_channels(self, channels: np.ndarray, item: Item, random: np.random.Generator) -> np.ndarray:
        is_scanned = channels[0] != 0
        coarse_gain = np.exp(random.normal(0, self.gain) + random.normal(0, self.bias * random.random(), (3, 3, 3)))
        gain_field = Image(coarse_gain.astype("f4"), Grid.from_box(np.zeros(3), np.full(3, 1.5), (3, 3, 3)).affine)
        augmented = channels * resample(gain_field, Grid.from_box(np.zeros(3), np.ones(3), channels.shape[1:]))
        augmented[0] = np.sign(augmented[0]) * np.abs(augmented[0]) ** np.float32(random.lognormal(0, self.gamma))
        if self.noise and random.random() < NOISE_PROBABILITY:
            noise = np.moveaxis(draw_white_noise((*is_scanned.shape, len(channels)), random), -1, 0)
            augmented += noise * (is_scanned * np.float32(self.noise * random.random()))
        return augmented


@dataclass(frozen=True)
class RandEnhancementd(RandomDictTransform, serialized_name="RandEnhancementd"):
    """Simulate a different contrast phase in the first channel, whose values must range from 0 to 1."""

    gain_range: tuple[float, float] = (0.05, 1.4)

    def augment_channels(self, channels: np.ndarray, item: Item, random: np.random.Generator) -> np.ndarray:
        channels[0] = randomize_contrast_phase(channels[0], item["label"].voxels.sum(axis=0), self.gain_range, random)
        return channels


@dataclass(frozen=True)
class RandGammad(RandomDictTransform, serialized_name="RandGammad"):
    """Raise `channel` to a random power in `power_range`, then multiply it by a random gain in `gain_range`."""

    channel: int = 0
    power_range: tuple[float, float] = (0.8, 1.25)
    gain_range: tuple[float, float] = (0.85, 1.15)

    def augment_channels(self, channels: np.ndarray, item: Item, random: np.random.Generator) -> np.ndarray:
        # NumPy vectorises the logarithm and the exponential, but on many CPUs not the power.
        values, power = channels[self.channel], random.uniform(*self.power_range)
        gain = random.uniform(*self.gain_range)
        if values.any():
            with np.errstate(divide="ignore"):
                np.exp(power * np.log(values) + math.log(gain), out=values)
        return channels


@dataclass(frozen=True)
class RandHideChanneld(RandomDictTransform, serialized_name="RandHideChanneld"):
    """Fill `channel` with `value` with probability `share`, so that the network also learns to work without it."""

    channel: int = -1
    share: float = 0.5
    value: float = 0.5

    def augment_channels(self, channels: np.ndarray, item: Item, random: np.random.Generator) -> np.ndarray:
        if random.random() < self.share:
            channels[self.channel] = self.value
        return channels
