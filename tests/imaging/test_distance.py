import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from renalkit.imaging.distance import compute_depth_mm


@given(
    st.lists(st.tuples(st.integers(1, 14), st.floats(0.3, 9)), min_size=2, max_size=3),
    st.floats(0.3, 1),
    st.sampled_from("CF"),
    st.integers(0, 99),
)
def test_compute_depth_matches_scipy_distance_transform(axes, foreground_fraction, memory_order, seed):
    shape, spacing_mm = zip(*axes, strict=True)
    random = np.random.default_rng(seed)
    mask = np.asarray(random.random(shape) < foreground_fraction, order=memory_order)
    mask[tuple(random.integers(shape))] = False
    np.testing.assert_allclose(
        compute_depth_mm(mask, spacing_mm), ndimage.distance_transform_edt(mask, spacing_mm), rtol=1e-12
    )


def test_compute_depth_is_infinite_for_full_mask():
    assert np.isinf(compute_depth_mm(np.ones((2, 3, 4), bool), (1, 1, 1))).all()
