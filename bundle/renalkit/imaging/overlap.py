"""The Dice coefficient."""

import numpy as np


def compute_dice_from_sizes(intersection_size: float, first_size: float, second_size: float) -> float:
    """Return 2 |A n B| / (|A| + |B|), or 0 if both sets are empty. All three sizes must have the same unit."""
    return float(2 * intersection_size / (first_size + second_size)) if first_size + second_size else 0.0


def compute_mask_dice(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Dice of two boolean masks of the same shape."""
    return compute_dice_from_sizes((first & second).sum(), first.sum(), second.sum())
