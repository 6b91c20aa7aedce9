"""Conversion between Image and the image types of nibabel, SimpleITK and MONAI."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.spatialimages import SpatialImage

from renalkit.imaging.geometry import LPS_TO_RAS, make_affine
from renalkit.imaging.image import Image
from renalkit.imaging.io.nifti import from_nibabel
from renalkit.utils.errors import InputError

METADATA_KEY = "renalkit"  # In `MetaTensor.meta`, for the fields of an Image other than its voxels and affine.


def as_image(source: Any) -> Any:
    """Convert a nibabel image, SimpleITK image or tensor to an Image. Return any other value unchanged."""
    if isinstance(source, SpatialImage):
        return from_nibabel(source)
    if is_tensor(source):
        image = from_tensor(source if _is_channel_first(source) else source.movedim(-1, 0))
    elif "SimpleITK" in sys.modules and isinstance(source, sys.modules["SimpleITK"].Image):
        image = _from_simple_itk(source)
    else:
        return source
    # MONAI and SimpleITK assign an identity affine, up to sign, to an array without geometry.
    if np.array_equal(np.abs(image.affine), np.eye(4)):
        remedy = "Load it from its file."
        raise InputError(f"{image.name} has no voxel size or orientation, so its sides are unknown. {remedy}")
    return image


def is_tensor(value: Any) -> bool:
    """Return whether `value` is a torch tensor, without importing torch."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_tensor(image: Image) -> Any:
    """Return `image` as a (channels or frames, x, y, z) MetaTensor, sharing the voxel memory where torch allows it."""
    import torch
    from monai.data import MetaTensor

    voxels = image.voxels if image.voxels.ndim == 4 else image.voxels[None]
    voxels = voxels if voxels.flags.writeable and min(voxels.strides) >= 0 else voxels.copy()
    meta = {
        "affine": torch.tensor(image.affine),
        "original_affine": image.affine,
        "original_channel_dim": 0,
        "spatial_shape": np.array(image.grid.shape),
        "filename_or_obj": Path(image.name).name,
        METADATA_KEY: extract_metadata(image),
    }
    return MetaTensor(torch.from_numpy(voxels), meta=meta)


def extract_metadata(image: Image) -> Image:
    """Return a copy of `image` with an empty voxel array."""
    return image.replace_voxels(np.empty((0, 0, 0)))


def from_tensor(tensor: Any) -> Image:
    """Convert a tensor to an Image with a RAS affine, restoring any fields stored under `METADATA_KEY`."""
    meta, affine = getattr(tensor, "meta", {}), np.asarray(getattr(tensor, "affine", np.eye(4)), float)
    voxels, affine = tensor.detach().cpu().numpy(), LPS_TO_RAS @ affine if meta.get("space") == "LPS" else affine
    template = meta.get(METADATA_KEY) or Image(voxels, affine, name=str(meta.get("filename_or_obj", "the tensor")))
    return replace(template, voxels=voxels, affine=affine)


def _is_channel_first(tensor: Any) -> bool:
    """Return False if the frame axis is last, as it is after LoadImage and before EnsureChannelFirst."""
    spatial_shape = tuple(getattr(tensor, "meta", {}).get("spatial_shape", ()))
    return tensor.ndim != 4 or tuple(tensor.shape[:3]) != spatial_shape or tuple(tensor.shape[1:]) == spatial_shape


def _from_simple_itk(source: Any) -> Image:
    name, dimension_count = "the SimpleITK image", source.GetDimension()
    if dimension_count not in (3, 4) or source.GetNumberOfComponentsPerPixel() > 1:
        raise InputError(f"{name} is not a scalar 3D volume, or 3D plus time. Pass its file path instead.")
    voxels = sys.modules["SimpleITK"].GetArrayFromImage(source).T
    steps_mm = np.reshape(source.GetDirection(), (dimension_count, dimension_count)) * source.GetSpacing()
    affine = LPS_TO_RAS @ make_affine(steps_mm[:3, :3], source.GetOrigin()[:3])
    return Image(np.moveaxis(voxels, 3, 0) if dimension_count == 4 else voxels, affine, name=name)
