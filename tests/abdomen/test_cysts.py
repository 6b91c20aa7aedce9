import numpy as np
import pytest

from renalkit import Image
from renalkit.cascade.cysts import CystRule
from renalkit.imaging.modality import attach_modality

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.normal(0, 1, 10_000)
# Per-voxel cyst probabilities of a kidney with about 40% cyst voxels.
POLYCYSTIC_PROBABILITIES = np.where(RANDOM.random(len(NOISE)) < 0.4, 0.95, 0.05)
# Per-voxel cyst probabilities of a kidney with no cysts.
CYST_FREE_PROBABILITIES = np.full(len(NOISE), 0.002)


def are_cysts_visible(cyst_probabilities, intensities, *, is_ct=False, volume_ml=1000):
    """Apply `CystRule` to a region that is half kidney, with `intensities`, and half background of intensity 10."""
    voxels = np.stack([intensities, np.full_like(intensities, 10)])[..., None]
    region = attach_modality(Image(voxels, np.diag([1, 1, volume_ml / 10, 1])), is_ct)
    return CystRule().are_visible(cyst_probabilities, region, np.indices(voxels.shape)[0] == 0)


@pytest.mark.parametrize(("contrast", "is_ct"), [(1.6, False), (-1.6, True), (-4, False)])
def test_cyst_rule_accepts_high_contrast_cysts(contrast, is_ct):
    assert are_cysts_visible(POLYCYSTIC_PROBABILITIES, 30 + contrast * POLYCYSTIC_PROBABILITIES + NOISE, is_ct=is_ct)


@pytest.mark.parametrize(("contrast", "is_ct"), [(0.3, False), (-0.3, True), (-1.6, False)])
def test_cyst_rule_rejects_low_contrast_and_moderately_dark_mri_cysts(contrast, is_ct):
    assert not are_cysts_visible(
        POLYCYSTIC_PROBABILITIES, 30 + contrast * POLYCYSTIC_PROBABILITIES + NOISE, is_ct=is_ct
    )


def test_cyst_rule_accepts_zero_cysts_only_for_normal_volume_on_ct_or_t2():
    assert are_cysts_visible(CYST_FREE_PROBABILITIES, 45 + NOISE, volume_ml=170)
    assert are_cysts_visible(CYST_FREE_PROBABILITIES, 11 + NOISE, volume_ml=170, is_ct=True)
    assert not are_cysts_visible(CYST_FREE_PROBABILITIES, 11 + NOISE, volume_ml=170)
    assert not are_cysts_visible(CYST_FREE_PROBABILITIES, 45 + NOISE)
