import numpy as np
import pytest
from scipy import ndimage

from renalkit.imaging.morphology import close_and_fill_mask, close_mask


def test_close_mask_matches_scipy_on_anisotropic_voxels():
    mask = np.random.default_rng(0).random((15, 11, 8)) > 0.97
    expected = ndimage.binary_closing(np.pad(mask, 3), np.ones((7, 5, 3)))[3:-3, 3:-3, 3:-3]
    assert np.array_equal(close_mask(mask, (1, 1.5, 3), 3), expected)


@pytest.mark.parametrize(("gap_mm", "is_filled"), [(4, True), (12, False)])
def test_close_and_fill_mask_fills_ring_only_if_dilation_seals_its_gap(gap_mm, is_filled):
    x_mm, y_mm = np.meshgrid(np.arange(-30, 31), np.arange(-30, 31, 0.5), indexing="ij")
    radius_mm = np.hypot(x_mm, y_mm)
    ring = (np.abs(radius_mm - 20) <= 1) & ~((x_mm > 0) & (np.abs(y_mm) < gap_mm / 2))
    closed = close_and_fill_mask(ring, (1, 0.5), 4)
    assert closed[ring].all()
    assert not closed[radius_mm > 22].any()
    assert (closed[radius_mm < 15] == is_filled).all()
