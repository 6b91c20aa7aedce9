"""Random pose and contrast-phase augmentation for training."""

import numpy as np

from renalkit.imaging.geometry import make_rotation_matrix

SOFT_TISSUE_LEVEL = np.float32(0.4)  # 35 HU in the window of -125 to 275 HU. Contrast agent adds only above it.
PHASE_CHANGE_PROBABILITY = 0.6  # Heuristic.
KIDNEY_GAIN_RANGE = (0.5, 1.3)  # Relative to liver and spleen, which enhance with different timing. Heuristic.


def draw_linear_transform(
    random: np.random.Generator, rotation_deg: float, max_stretch: float, scale_range: tuple[float, float] = (1, 1)
) -> np.ndarray:
    """Draw a random (3, 3) matrix that scales, stretches and rotates.

    Args:
        random: Random number generator.
        rotation_deg: Maximum rotation about each axis, in degrees.
        max_stretch: Maximum relative scale change of each axis.
        scale_range: Minimum and maximum isotropic scale factor.
    """
    scales = random.uniform(*scale_range) * (1 + max_stretch * random.uniform(-1, 1, 3))
    return make_rotation_matrix(random.triangular(-1, 0, 1, 3) * rotation_deg) * scales


def randomize_contrast_phase(
    intensities: np.ndarray, kidney_fraction: np.ndarray, gain_range: tuple[float, float], random: np.random.Generator
) -> np.ndarray:
    """Return `intensities` with the excess over `SOFT_TISSUE_LEVEL` scaled by a random gain.

    Args:
        intensities: Scan normalised to [0, 1].
        kidney_fraction: Kidney fraction of each voxel, broadcastable to `intensities`.
        gain_range: Minimum and maximum gain.
        random: Random number generator.
    """
    gain = np.float32(random.uniform(*gain_range) if random.random() < PHASE_CHANGE_PROBABILITY else 1)
    gains = gain * (1 + np.float32(random.uniform(*KIDNEY_GAIN_RANGE) - 1) * kidney_fraction)
    return np.minimum(intensities + np.maximum(intensities - SOFT_TISSUE_LEVEL, 0) * (gains - 1), 1)
