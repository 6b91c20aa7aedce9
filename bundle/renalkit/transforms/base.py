"""Dictionary transforms that run with or without MONAI."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from renalkit.imaging.geometry import Grid
from renalkit.imaging.image import Image
from renalkit.imaging.io.adapters import from_tensor, is_tensor, to_tensor
from renalkit.transforms.serialization import SerializableConfig, resolve_external_class
from renalkit.utils.errors import InputError

Item = dict[str, Any]
VoxelMapping = Callable[[Image], Image]


@dataclass(frozen=True)
class DictTransform(SerializableConfig):
    """Base class that transforms each of `keys` present in an item, preserving its type (MetaTensor or Image)."""

    keys: str | Sequence[str] = field(default="image", kw_only=True)

    def __call__(self, item: Item) -> Item:
        return item | self.map_keys(item, lambda value: self.apply(value, item))

    def apply(self, image: Any, item: Item) -> Any:
        raise NotImplementedError

    def count_output_channels(self, input_channel_count: int) -> int:
        return input_channel_count

    def map_keys(self, item: Item, function: Callable[[Any], Any]) -> Item:
        """Return `function` applied to each of `keys` present in `item`. A tensor is converted to an Image and back."""
        values = {key: item[key] for key in to_key_list(self.keys) if key in item}
        if not values:
            name = type(self).__name__
            raise InputError(f"{name}: none of the keys {self.keys!r} is in the item. Add `image` to keys.")
        return {
            key: to_tensor(function(from_tensor(value))) if is_tensor(value) else function(value)
            for key, value in values.items()
        }


@dataclass(frozen=True)
class VoxelwiseTransform(DictTransform):
    """Base class of transforms that are fitted to a whole scan and can then be applied to any region of it."""

    def fit_mapping(self, scan: Image) -> VoxelMapping:
        raise NotImplementedError

    def apply(self, image: Image, item: Item) -> Image:
        return self.fit_mapping(image)(image)


@dataclass(frozen=True)
class MonaiTransformSpec(DictTransform, serialized_name="MonaiStep"):
    """A deterministic MONAI dictionary transform, specified by its qualified name. Calling it imports MONAI."""

    name: str
    settings: dict[str, Any]

    def __call__(self, item: Item) -> Item:
        if (transform_class := resolve_external_class(self.name)) is None:
            raise InputError(f"The model uses the transform {self.name!r}, which renalkit does not support.")
        transform = transform_class(**self.settings)
        transform.allow_missing_keys = True  # There is no label at inference.
        return apply_tensor_transform(transform, item)


def to_key_list(keys: str | Sequence[str]) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys)


def apply_tensor_transform(transform: Callable[[Item], Item], item: Item) -> Item:
    """Apply a MetaTensor `transform` to `item`, converting its Images to tensors and back."""
    image_keys = [key for key, value in item.items() if isinstance(value, Image)]
    transformed = transform(item | {key: to_tensor(item[key]) for key in image_keys})
    if not isinstance(transformed, dict):
        name = type(transform).__name__
        raise InputError(f"{name} returns several examples, but a stage accepts one. Remove the transform.")
    return transformed | {key: from_tensor(transformed[key]) for key in image_keys}


def apply_transforms(transforms: Iterable[Callable[[Item], Item]], item: Item) -> Item:
    for transform in transforms:
        item = transform(item)
    return item


class LazyPreprocessedImage:
    """A transformed canonical scan. A final `VoxelwiseTransform` is applied only to the requested regions."""

    def __init__(self, transforms: Sequence[DictTransform], scan: Image) -> None:
        deferred = transforms[-1] if transforms and isinstance(transforms[-1], VoxelwiseTransform) else None
        self._image = apply_transforms(transforms[:-1] if deferred else transforms, {"image": scan})["image"]
        self._mapping = deferred.fit_mapping(self._image) if deferred else lambda region: region

    @property
    def grid(self) -> Grid:
        return self._image.grid

    def get_region(self, extent: Grid, strides: Sequence[int] = (1, 1, 1)) -> Image:
        """Return the (channels, x, y, z) region that covers `extent`, subsampled by `strides` along each axis."""
        slices = self.grid.find_covering_box(extent)
        box = tuple(slice(axis.start, axis.stop, stride) for axis, stride in zip(slices, strides, strict=True))
        region = self._mapping(self._image.crop(box))
        return region if np.ndim(region.voxels) == 4 else region.replace_voxels(region.voxels[None])
