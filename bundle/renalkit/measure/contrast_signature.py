"""A summary of a scan's contrast around the kidneys, which tells scans of one sequence from those of another."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import find_bounding_box
from renalkit.imaging.image import Image

SAMPLE_STEP_MM = 4.0
SHELL_SAMPLES = 3  # the thickness of the tissue around the kidneys that is sampled
KIDNEY_PERCENTILES = (10, 50, 90)
SHELL_PERCENTILES = (10, 50)  # a higher one depends on the contents of the bowel
MAX_DISTANCE = 0.3  # one volunteer's rescans differ by under 0.1, and their three sequences by over 0.5


def compute_contrast_signature(scan: Image, mask: Image) -> list[float]:
    """Return intensity percentiles of the kidneys and then of the tissue around them, scaled to a largest value of 1.

    Args:
        scan: A single volume.
        mask: Its non-empty kidney label map.
    """
    spacing_mm = scan.grid.spacing_mm
    strides = np.maximum(np.rint(SAMPLE_STEP_MM / spacing_mm), 1).astype(int)
    box = find_bounding_box(mask.voxels, strides * SHELL_SAMPLES)
    values, labels = (image.crop(box).to_canonical() for image in (scan, mask))
    samples = tuple(slice(None, None, max(round(SAMPLE_STEP_MM / step_mm), 1)) for step_mm in values.grid.spacing_mm)
    is_kidney = labels.voxels[samples] > 0
    is_shell = ndimage.binary_dilation(is_kidney, iterations=SHELL_SAMPLES) & ~is_kidney
    kidney, shell = (values.voxels[samples][region] if region.any() else 0 for region in (is_kidney, is_shell))
    levels = np.r_[np.percentile(kidney, KIDNEY_PERCENTILES), np.percentile(shell, SHELL_PERCENTILES)]
    return (levels / (abs(levels).max() or 1)).round(3).tolist()


def is_same_contrast(first: Sequence[float] | None, second: Sequence[float] | None) -> bool:
    """Return whether two signatures could be of one sequence. A missing one matches any."""
    return first is None or second is None or float(abs(np.subtract(first, second)).max()) <= MAX_DISTANCE
