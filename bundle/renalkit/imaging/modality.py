"""Classification of a scan as CT or MRI."""

from dataclasses import replace

import numpy as np

from renalkit.imaging.image import Image

FAT_RANGE_HU = (-200, -30)  # Any CT of the trunk, windowed or not, contains fat or air, and soft tissue.
AIR_RANGE_HU = (-1050, -950)
MIN_SOFT_TISSUE_HU = 20
# As wide as the range of fat, and rare in CT. Interpolating an MRI with its negative padding fills both equally.
TRANSITION_RANGE_HU = (-600, -430)
MIN_VOXEL_FRACTION = 0.005  # For a tissue class to be present. Heuristic.
MAX_MEDIAN_TISSUE_HU = 400  # MRI, and CT without its rescale intercept, lie far above it. Heuristic.


def is_hounsfield(scan: Image) -> bool:
    """Return whether `scan` is a single volume whose intensities are consistent with Hounsfield units."""
    if scan.frames > 1 or scan.acquisition.modality not in (None, "CT"):
        return False
    sample = sample_voxels(scan)
    ranges_hu = (FAT_RANGE_HU, AIR_RANGE_HU, TRANSITION_RANGE_HU)
    fat, air, transition = (sample[(sample > low) & (sample < high)] for low, high in ranges_hu)
    # Padding has one value, and measured air has noise.
    air_count = len(air) - np.unique(air, return_counts=True)[1].max(initial=0)
    tissue, min_count = sample[sample > MIN_SOFT_TISSUE_HU], MIN_VOXEL_FRACTION * sample.size
    has_fat_or_air = max(len(fat), air_count) - len(transition) > min_count
    return bool(has_fat_or_air and len(tissue) > min_count and np.median(tissue) < MAX_MEDIAN_TISSUE_HU)


def is_ct(image: Image) -> bool:
    return image.acquisition.modality == "CT" if image.acquisition.modality else is_hounsfield(image)


def attach_modality(image: Image, ct: bool | None = None) -> Image:
    """Return `image` with its modality set explicitly, so that it remains known after intensity scaling."""
    modality = "CT" if (is_ct(image) if ct is None else ct) else "MR"
    return replace(image, acquisition=replace(image.acquisition, modality=modality))


def sample_voxels(scan: Image, samples_per_axis: int = 48) -> np.ndarray:
    """Return the voxels in canonical orientation, subsampled to about `samples_per_axis` along each axis."""
    return scan.to_canonical().subsample(samples_per_axis).voxels
