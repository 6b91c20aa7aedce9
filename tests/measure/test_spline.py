import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline

from renalkit.measure.spline import interpolate_cubic_spline


@given(st.integers(0, 10**6), st.integers(4, 60))
def test_interpolate_cubic_spline_matches_scipy_on_nonuniform_times(seed, sample_count):
    random = np.random.default_rng(seed)
    times_s, values = np.cumsum(random.uniform(0.5, 60, sample_count)), random.normal(0, 1, sample_count)
    query_times_s = np.r_[times_s, random.uniform(times_s[0], times_s[-1], 50)]
    assert np.allclose(
        interpolate_cubic_spline(times_s, values, query_times_s), CubicSpline(times_s, values)(query_times_s)
    )
