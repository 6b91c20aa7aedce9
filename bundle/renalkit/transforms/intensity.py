"""Intensity scaling of a single CT or MRI volume."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from renalkit.imaging.image import Image
from renalkit.imaging.modality import is_ct, sample_voxels
from renalkit.transforms.base import VoxelMapping, VoxelwiseTransform
from renalkit.utils.errors import require, require_between


@dataclass(frozen=True)
class ScaleScand(VoxelwiseTransform, serialized_name="ScaleScand"):
    """Scale intensities to [0, 1].

    CT is mapped linearly from `window_hu`. MRI is divided by its `mri_percentile` percentile and clipped to 1, and the
    square root is taken. If a modality's parameter is None, its intensities are unchanged.
    """

    window_hu: tuple[float, float] | None = None
    mri_percentile: float | None = None

    def __post_init__(self) -> None:
        if self.window_hu is not None:
            is_ordered = np.shape(self.window_hu) == (2,) and self.window_hu[0] < self.window_hu[1]
            require(is_ordered, "window_hu", self.window_hu, "[lowest, highest]")
        if self.mri_percentile is not None:
            require_between("mri_percentile", self.mri_percentile, 50, 100)

    def fit_mapping(self, scan: Image) -> VoxelMapping:
        if is_ct(scan):
            return partial(_scale_region, self.window_hu, False)
        if self.mri_percentile is None:
            return partial(_scale_region, None, False)
        sample = sample_voxels(scan)
        lower_bound = min(float(sample.min()), 0)  # A standardised or phase-sensitive image has a negative minimum.
        upper_bound = max(float(np.percentile(sample, self.mri_percentile)), lower_bound + 1e-30)
        return partial(_scale_region, (lower_bound, upper_bound), True)


def _scale_region(window: tuple[float, float] | None, apply_sqrt: bool, region: Image) -> Image:
    if window is None:
        return region.replace_voxels(region.voxels.astype(np.float32, copy=False))
    voxels = np.clip(region.voxels, *np.array(window, np.float32), dtype=np.float32)
    voxels -= window[0]
    voxels /= window[1] - window[0]
    return region.replace_voxels(np.sqrt(voxels, out=voxels) if apply_sqrt else voxels)
