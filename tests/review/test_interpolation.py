import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from renalkit.editing.interpolation import interpolate_edits
from tests.helpers import compute_dice

PIXEL_MM = np.array([1.0, 1.5])


def draw_cone(first_radius_mm, last_radius_mm, centre_mm=(30, 28)):
    u_mm, v_mm = np.indices((60, 40)) * PIXEL_MM[:, None, None]
    radii_mm = np.linspace(first_radius_mm, last_radius_mm, 7)[:, None, None]
    return np.hypot(u_mm - centre_mm[0], v_mm - centre_mm[1]) < radii_mm


@given(st.floats(8, 24), st.floats(8, 24), st.sampled_from([0, 6, 26]))
def test_edits_of_two_slices_interpolate_to_cone(first_radius_mm, last_radius_mm, initial_radius_mm):
    before, expected = draw_cone(initial_radius_mm, initial_radius_mm), draw_cone(first_radius_mm, last_radius_mm)
    after = np.concatenate([expected[:1], before[1:-1], expected[-1:]])
    assert compute_dice(interpolate_edits(before, after, [0, 6], PIXEL_MM), expected) == pytest.approx(1, abs=0.04)


def test_contour_far_from_edits_is_kept():
    before, addition = draw_cone(10, 10), draw_cone(4, 4, (42, 28))
    before[3] = draw_cone(13, 13, (27, 28))[3]
    after = before | addition * np.isin(np.arange(7), [0, 6])[:, None, None]
    result = interpolate_edits(before, after, [0, 6], PIXEL_MM)
    assert np.array_equal(result[:, :30], before[:, :30]) and result[addition].all()
