"""Cubic spline interpolation, equal to scipy's `CubicSpline`.

Importing `scipy.interpolate` takes 0.3 s of CPU time, which would add a fifth to the 1.4 s that a new process takes to
fit one renogram. Each evaluation also takes 0.16 ms here, and 0.27 ms in scipy.
"""

import numpy as np
from scipy.linalg import solve_banded


def interpolate_cubic_spline(times_s: np.ndarray, values: np.ndarray, query_times_s: np.ndarray) -> np.ndarray:
    """Evaluate the not-a-knot spline through four or more points at `query_times_s`, within the span of `times_s`.

    The knot slopes s make the second derivative continuous. With steps h and chord slopes m,
    h[i] s[i-1] + 2 (h[i-1] + h[i]) s[i] + h[i-1] s[i+1] = 3 (h[i] m[i-1] + h[i-1] m[i]).
    The first two intervals form one cubic, as do the last two.
    """
    steps_s = np.diff(times_s)
    chord_slopes, step_sums_s = np.diff(values) / steps_s, steps_s[:-1] + steps_s[1:]

    def compute_boundary_term(outer: int, inner: int) -> float:
        outer_s, inner_s = steps_s[outer], steps_s[inner]
        numerator = (3 * outer_s + 2 * inner_s) * inner_s * chord_slopes[outer] + outer_s**2 * chord_slopes[inner]
        return numerator / (outer_s + inner_s)

    upper_diagonal = np.r_[0, step_sums_s[0], steps_s[:-1]]
    diagonal = np.r_[steps_s[1], 2 * step_sums_s, steps_s[-2]]
    lower_diagonal = np.r_[steps_s[1:], step_sums_s[-1], 0]
    interior_terms = 3 * (steps_s[1:] * chord_slopes[:-1] + steps_s[:-1] * chord_slopes[1:])
    right_hand_side = np.r_[compute_boundary_term(0, 1), interior_terms, compute_boundary_term(-1, -2)]
    slopes = solve_banded((1, 1), [upper_diagonal, diagonal, lower_diagonal], right_hand_side)
    interval = np.clip(np.searchsorted(times_s, query_times_s) - 1, 0, len(steps_s) - 1)
    offset_s, chord_slope = query_times_s - times_s[interval], chord_slopes[interval]
    fraction = offset_s / steps_s[interval]
    cubic_term = (1 - fraction) * (slopes[interval] - chord_slope) - fraction * (slopes[interval + 1] - chord_slope)
    return values[interval] + offset_s * (chord_slope + (1 - fraction) * cubic_term)
