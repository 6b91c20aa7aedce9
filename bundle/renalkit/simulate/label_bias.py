"""Measurement of the systematic boundary offset of a CT's kidney label.

Raters differ by up to 2 mm in the position of the boundary. A network trained on uncorrected labels learns to identify
each source anatomy, and applies an arbitrary rater's offset to new scans.
"""

import numpy as np
from scipy import ndimage

# Heuristic values, not fitted to data.
PROFILE_HALF_LENGTH_MM = 4.0
PROFILE_STEP_MM = 0.25
MAX_FAT_HU = -50.0  # at the outer end of a valid profile
MIN_KIDNEY_HU = 20.0  # at its inner end
MAX_NORMAL_Z = 0.5  # thick slices blur boundaries along z
MIN_PROFILE_COUNT = 100  # with fewer, the bias is reported as 0
NORMAL_SIGMA_VOXELS = 1.5


def measure_label_bias_mm(hu: np.ndarray, label_mm: np.ndarray, spacing_mm: float) -> float:
    """Return how far the label surface lies outside the half-intensity boundary between kidney and fat, in mm.

    The result is the interquartile mean over the surface points where kidney borders fat.

    Args:
        hu: CT intensities, (x, y, z).
        label_mm: Signed distance to the label surface, negative inside, on the same grid.
        spacing_mm: Isotropic voxel spacing.
    """
    surface = np.nonzero(np.abs(label_mm) < spacing_mm / 2)
    gradient = np.gradient(ndimage.gaussian_filter(label_mm, NORMAL_SIGMA_VOXELS))
    normals = np.array([derivative[surface] for derivative in gradient])
    normals /= np.linalg.norm(normals, axis=0) + 1e-9
    profile_mm = np.arange(-PROFILE_HALF_LENGTH_MM, PROFILE_HALF_LENGTH_MM + PROFILE_STEP_MM, PROFILE_STEP_MM)
    indices = np.array(surface)[:, None] + normals[:, None] * (profile_mm[:, None] - label_mm[surface]) / spacing_mm
    profiles = ndimage.map_coordinates(hu, indices, np.float32, order=1, mode="nearest")
    is_valid = (profiles[0] > MIN_KIDNEY_HU) & (profiles[-1] < MAX_FAT_HU) & (np.abs(normals[2]) < MAX_NORMAL_Z)
    if is_valid.sum() < MIN_PROFILE_COUNT:
        return 0.0
    profiles = profiles[:, is_valid]
    crossing_indices = (profiles < (profiles[0] + profiles[-1]) / 2).argmax(axis=0) - 0.5
    # The sampling interval exceeds the differences between raters, so use the interquartile mean, not the median.
    interquartile_indices = np.sort(crossing_indices)[len(crossing_indices) // 4 : -len(crossing_indices) // 4]
    return float(PROFILE_HALF_LENGTH_MM - PROFILE_STEP_MM * interquartile_indices.mean())
