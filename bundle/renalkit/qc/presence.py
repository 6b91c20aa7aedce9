"""Decide which segmented regions are kidneys, and which are false positives."""

from collections.abc import Mapping

import numpy as np

from renalkit.imaging.image import Image
from renalkit.imaging.resample import shrink
from renalkit.measure.confidence import Confidence

# Minimum confidence, excluding the localiser's factors, for the segmenter to support a region. Real kidneys that the
# localiser half missed scored 0.58 to 0.92.
MIN_SEGMENTER_CONFIDENCE = 0.5
# Minimum Dice with the localiser's region. Such kidneys scored at least 0.54. Bowel or bladder, in real scans cropped
# to the chest or the pelvis, scored at most 0.4.
MIN_LOCALISER_DICE = 0.45
BLOCK_SIZE_MM = 10.0
MAX_NOISE_CORRELATION = 0.3  # between adjacent blocks; it is over 0.65 in real scans, and about 0 in noise


def select_kidneys(
    confidences: Mapping[int, Confidence], min_confidence: float, scan: Image, *, is_outlined: bool
) -> list[int]:
    """Return the sides whose regions stay in the mask.

    The localiser has 5 mm voxels and can miss half of a kidney. A region with high segmenter confidence is therefore
    kept despite the localiser's disagreement, if the localiser found about half of it or there is a contralateral
    kidney.

    Args:
        confidences: The confidence of each region that the segmenter found, by side.
        min_confidence: The model's threshold, at or above which a region is always kept.
        scan: The segmented scan.
        is_outlined: Whether the user outlined the kidneys. If so, all regions are kept unless the scan is pure noise.
    """
    confident_sides = {side for side, confidence in confidences.items() if confidence.value >= min_confidence}
    if is_outlined:
        return list(confidences) if confident_sides or not is_noise(scan) else []
    threshold = max(MIN_SEGMENTER_CONFIDENCE, min_confidence)
    supported_sides = {side for side, confidence in confidences.items() if confidence.segmenter_value >= threshold}
    if len(confident_sides | supported_sides) != 2:
        supported_sides = {side for side in supported_sides if confidences[side].localiser_dice >= MIN_LOCALISER_DICE}
    return [side for side in confidences if side in confident_sides | supported_sides]


def is_noise(scan: Image) -> bool:
    """Return whether the scan, or the last frame of a series, has no spatial structure."""
    blocks = shrink(scan.replace_voxels(scan.voxels[-1]) if scan.frames > 1 else scan, BLOCK_SIZE_MM).voxels
    residuals = np.moveaxis(blocks - blocks.mean(dtype=float), int(np.argmax(blocks.shape)), 0)
    return bool((residuals[1:] * residuals[:-1]).sum() <= MAX_NOISE_CORRELATION * np.square(residuals).sum())
