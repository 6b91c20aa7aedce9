"""Resampling onto the input grids of the localiser and the segmenter, and scaling of their input channels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from renalkit.imaging.geometry import LEFT, Grid, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.resample import resample, shrink
from renalkit.transforms.base import DictTransform, Item
from renalkit.utils.errors import require, require_between

OUTSIDE_SCAN_VALUE = -1e30  # Sentinel for voxels outside the field of view, during resampling.
# Heuristic values, not fitted to data.
MIN_AXIS_VOXELS = 8
MAX_AXIS_VOXELS = 256
POWER_SAMPLE_STRIDE = 3


@dataclass(frozen=True)
class ResampleTransform(DictTransform):
    """Resample onto the item's `grid`, or a grid around its `bounds_mm`, and add the field-of-view mask `scanned`."""

    shape: tuple[int, int, int] = (64, 64, 64)
    keys: str | Sequence[str] = field(default=("image", "label"), kw_only=True)
    # Approximate number of source voxels averaged per output voxel along each axis, so that a large scan is never read
    # in full. None averages all of them.
    voxels_per_mean: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        require(np.shape(self.shape) == (3,), "shape", self.shape, "three voxel counts")
        for size in self.shape:
            require_between("each element of shape", size, MIN_AXIS_VOXELS, MAX_AXIS_VOXELS, is_integer=True)

    def make_grid(self, bounds_mm: np.ndarray, side: int) -> Grid:
        raise NotImplementedError

    def compute_strides(self, scan_grid: Grid, target_grid: Grid) -> list[int]:
        """Return the stride along each axis of `scan_grid` that leaves about `voxels_per_mean` per target voxel."""
        strides = target_grid.spacing_mm / scan_grid.spacing_mm // (self.voxels_per_mean or np.inf)
        return np.maximum(strides, 1).astype(int).tolist()

    def __call__(self, item: Item) -> Item:
        scanned_masks: list[np.ndarray] = []

        def resample_image(image: Image) -> Image:
            bounds_mm = item["bounds_mm"] if "bounds_mm" in item else image.grid.get_bounds_mm()
            grid = item.get("grid") or self.make_grid(bounds_mm, item.get("side", 0))
            if scanned_masks and image.voxels.ndim == 4:
                return replace(image, voxels=_resample_sparse(image, grid, "random" in item), affine=grid.affine)
            values = resample(shrink(image, grid.spacing_mm), grid, OUTSIDE_SCAN_VALUE, is_repeated="random" in item)
            scanned_masks.append((values[0] if values.ndim == 4 else values) > OUTSIDE_SCAN_VALUE / 2)
            np.copyto(values, 0, where=~scanned_masks[-1])
            return replace(image, voxels=values, affine=grid.affine)

        return item | self.map_keys(item, resample_image) | {"scanned": scanned_masks[0]}


@dataclass(frozen=True)
class WholeScand(ResampleTransform, serialized_name="WholeScand"):
    """Resample the whole field of view to `shape`. If `spacing_mm` is set, `shape` is only the training crop size."""

    spacing_mm: float | None = None
    multiple: int = 16  # With `spacing_mm`, the whole scan is padded to a multiple of this many voxels per axis.

    def make_grid(self, bounds_mm: np.ndarray, side: int = 0) -> Grid:
        centre_mm, size_mm = bounds_mm.mean(axis=0).round(2), np.ptp(bounds_mm, axis=0).round(2)
        if self.spacing_mm is None:
            return Grid.from_box(centre_mm, size_mm, self.shape)
        shape = np.maximum(np.ceil(size_mm / self.spacing_mm / self.multiple) * self.multiple, self.shape)
        return Grid.from_box(centre_mm, shape * self.spacing_mm, shape)


@dataclass(frozen=True)
class CropToKidneyd(ResampleTransform, serialized_name="CropToKidneyd"):
    """Resample a kidney's bounding box to `shape`, extended on each side by `margin` * size + `margin_mm`."""

    margin: float = 0.1
    mirror_left: bool = False
    margin_mm: float = 0.0

    def make_grid(self, bounds_mm: np.ndarray, side: int) -> Grid:
        size_mm = np.ptp(bounds_mm, axis=0) * (1 + 2 * self.margin) + 2 * self.margin_mm
        size_mm[0] *= -1 if self.mirror_left and side == LEFT else 1
        return Grid.from_box(bounds_mm.mean(axis=0).round(2), size_mm.round(2), self.shape)


@dataclass(frozen=True)
class ScaleChannelsd(DictTransform, serialized_name="ScaleChannelsd"):
    """Scale the channels jointly to a mean square of 1, so the result is independent of the scanner's intensity units.

    With `first_apart`, the baseline channel is scaled separately, so the result is also independent of the contrast
    dose.
    """

    first_apart: bool = False

    def apply(self, image: Image, item: Item) -> Image:
        channels, stride = image.voxels, POWER_SAMPLE_STRIDE
        sample = channels[:, ::stride, ::stride, ::stride].reshape(len(channels), -1)
        sample = sample[:, sample.any(axis=0)]
        powers = np.mean(np.square(sample, dtype=float), axis=1) if sample.size else np.zeros(len(channels))
        joint_channels = slice(1 if self.first_apart and len(channels) > 1 else 0, None)
        powers[joint_channels] = powers[joint_channels].mean()
        scales = 1 / np.sqrt(np.where(powers > 0, powers, 1))
        return image.replace_voxels(channels * scales.astype(np.float32)[:, None, None, None])


def _resample_sparse(label: Image, grid: Grid, is_repeated: bool) -> np.ndarray:
    """Resample only the region of each channel of `label` that is not zero, which halves the time for a label."""
    values, label = np.zeros((len(label.voxels), *grid.shape), np.float32), shrink(label, grid.spacing_mm)
    for channel, source in zip(values, label.voxels, strict=True):
        if (is_nonzero := source != 0).any():
            region = label.replace_voxels(source).crop(find_bounding_box(is_nonzero, 1))
            box = grid.find_covering_box(region.grid)
            channel[box] = resample(region, grid.crop(box), 0, is_repeated=is_repeated)
    return values
