"""Conversion of cyst probabilities to a cyst mask."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from renalkit.imaging.image import Image
from renalkit.imaging.modality import is_ct
from renalkit.transforms.serialization import SerializableConfig

DARK_TISSUE_QUANTILE = 0.25  # of the intensities in the region around a kidney; heuristic


@dataclass(frozen=True)
class CystRule(SerializableConfig, serialized_name="CystRule"):
    """Criteria for whether a kidney's cysts are visible, and the threshold that segments them.

    `cyst_probability` holds P(cyst | kidney) for each voxel of one kidney, with shape (voxels,).
    """

    # Cysts are not visible in this contrast if the mean uncertainty, min(p, 1 - p), exceeds this. Its range is 0 to
    # 0.5. Many small, clearly visible cysts give up to 0.24 through partial volume.
    most_doubt: float = 0.28
    # Minimum probability threshold. Small cysts never fill a voxel, so the threshold is lowered from 0.5 to preserve
    # the expected cyst volume.
    lowest_threshold: float = 0.38
    # Minimum absolute correlation between cyst probability and intensity. Confident but spurious predictions do not
    # follow the intensity. Below this value, simulated cyst volumes often had errors over 40%.
    least_correlation: float = 0.45
    # The same limit for MRI with dark cysts. On T1, cyst walls and the medulla are also dark, and volumes were accurate
    # only above this value.
    least_dark_mri_correlation: float = 0.75
    # A kidney below both this volume and this cyst fraction is normal, and has too few cysts for a correlation.
    largest_normal_ml: float = 300.0
    most_normal_cyst_share: float = 0.035
    # On MRI, a normal result requires a kidney this many times as bright as the surrounding dark tissue, as on T2.
    least_normal_brightness: float = 2.0
    min_mass_ml: float = 1.0  # a smaller region of mass is left as parenchyma or cyst

    def are_visible(self, cyst_probability: np.ndarray, region: Image, kidney_mask: np.ndarray) -> bool:
        """Return whether the scan's contrast supports a cyst measurement.

        Args:
            cyst_probability: P(cyst | kidney) for each voxel of `kidney_mask`, (voxels,).
            region: A crop of the scan around the kidney.
            kidney_mask: The kidney's boolean mask, (x, y, z), on the grid of `region`.
        """
        intensities, is_ct_scan = region.voxels[kidney_mask], is_ct(region)
        if np.minimum(cyst_probability, 1 - cyst_probability).mean() > self.most_doubt:
            return False
        volume_ml = len(cyst_probability) * region.grid.voxel_volume_ml
        if volume_ml < self.largest_normal_ml and cyst_probability.mean() < self.most_normal_cyst_share:
            if is_ct_scan:
                return True
            dark_intensity = np.quantile(region.voxels, DARK_TISSUE_QUANTILE)
            return bool(np.median(intensities) > self.least_normal_brightness * dark_intensity)
        covariance = np.cov(cyst_probability, intensities, bias=True)
        limit = self.least_correlation if is_ct_scan or covariance[0, 1] > 0 else self.least_dark_mri_correlation
        return bool(covariance[0, 1] ** 2 > limit**2 * covariance[0, 0] * covariance[1, 1])

    def select_masses(self, probability: Image) -> Image | None:
        """Return the mass `probability` without its regions under `min_mass_ml`, or None if it has no others."""
        if probability.voxels.max() <= 0.5:
            return None
        components, _ = ndimage.label(probability.voxels > 0.5)
        is_small = np.bincount(components.ravel()) * probability.grid.voxel_volume_ml < self.min_mass_ml
        is_small[0] = False
        return None if is_small[1:].all() else probability.replace_voxels(probability.voxels * ~is_small[components])

    def threshold_cysts(self, cyst_probability: np.ndarray) -> np.ndarray:
        """Return the cyst mask, (voxels,), at the threshold that best preserves the expected cyst volume."""
        threshold = np.quantile(cyst_probability, 1 - cyst_probability.mean())
        return cyst_probability > np.clip(threshold, self.lowest_threshold, 0.5)
