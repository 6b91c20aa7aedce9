"""The two-compartment filtration model and the Rutland-Patlak plot, on concentration curves."""

from dataclasses import dataclass

import numpy as np

from renalkit.measure.spline import interpolate_cubic_spline
from renalkit.utils.jit import compile_kernel

MAD_TO_SD = 1.4826  # ratio of the SD to the median absolute deviation of a normal distribution

# Heuristic values.
FINE_STEP_S = 0.5  # sampling interval of the interpolated arterial curve
END_PADDING_S = 3
COARSE_DELAYS_S = np.array([-1.2, 0.0, 1.0, 2.2, 3.7, 5.5])
COARSE_TRANSITS_S = np.geomspace(1.5, 24, 12)  # of plasma
TUBULAR_TRANSIT_COUNT = 5
FINE_HALF_WIDTH_SDS = 2.5  # likelihood-weighted SDs of the coarse grid's values
MIN_DELAY_HALF_WIDTH_S = 0.6
FINE_DELAY_COUNT = 7
MIN_LOG_TRANSIT_HALF_WIDTH = 0.15
FINE_TRANSIT_COUNT = 11
REWEIGHTING_ITERATIONS = 2
HUBER_LIMIT_SDS = 1.5  # larger residuals, such as from a deep breath, are down-weighted
INDEPENDENT_RESIDUAL_COUNT = 20  # effective number in a curve, since adjacent residuals are correlated
MODEL_RELATIVE_ERROR = 0.003  # floor on the residual, so that even a noise-free curve averages adjacent grid points


@dataclass(frozen=True, eq=False)
class Filtration:
    """A model fit. `flow_per_s` is filtrate flow per unit tissue volume; `plasma_fraction` is a volume fraction."""

    flow_per_s: float
    flow_sd_per_s: float
    plasma_fraction: float
    fitted: np.ndarray
    basis: np.ndarray  # (2, frames) curves of the two compartments, for unit plasma fraction and unit flow
    relative_residual: float
    perfusion_per_s: float  # plasma flow per unit tissue volume: plasma fraction / plasma transit time


class FiltrationModel:
    """Two-compartment filtration model, fitted by grid search over the delay and transit times.

    The model is linear once those are fixed. Averaging the grid's fits by likelihood, instead of selecting the best,
    prevents extreme estimates from noisy curves and provides the uncertainty. A second, finer grid spans the
    high-likelihood region of the first.
    """

    def __init__(self, times_s: np.ndarray, arterial: np.ndarray, tubular_range_s: tuple[float, float]) -> None:
        self._times_s, self._tubular_s = times_s, np.geomspace(*tubular_range_s, TUBULAR_TRANSIT_COUNT)
        fine_s = np.arange(times_s[0], times_s[-1] + END_PADDING_S, FINE_STEP_S)
        self._arterial = interpolate_cubic_spline(times_s, arterial, np.minimum(fine_s, times_s[-1]))
        self._coarse_grid = _ParameterGrid(times_s, self._arterial, COARSE_DELAYS_S, COARSE_TRANSITS_S, self._tubular_s)

    def fit(self, tissue: np.ndarray, weights: np.ndarray) -> Filtration:
        """Fit the (frames,) concentration curve `tissue`, with (frames,) least-squares `weights`."""
        _, robust_weights, likelihood = self._coarse_grid.fit(tissue, weights, weights)

        def make_fine_axis(values: np.ndarray, min_half_width: float, count: int) -> np.ndarray:
            mean = likelihood @ values
            half_width = max(FINE_HALF_WIDTH_SDS * np.sqrt(likelihood @ (values - mean) ** 2), min_half_width)
            return np.linspace(max(mean - half_width, values.min()), min(mean + half_width, values.max()), count)

        delays_s = make_fine_axis(self._coarse_grid.delays_s, MIN_DELAY_HALF_WIDTH_S, FINE_DELAY_COUNT)
        log_plasma = make_fine_axis(np.log(self._coarse_grid.plasma_s), MIN_LOG_TRANSIT_HALF_WIDTH, FINE_TRANSIT_COUNT)
        fine_grid = _ParameterGrid(self._times_s, self._arterial, delays_s, np.exp(log_plasma), self._tubular_s)
        return fine_grid.fit(tissue, weights, robust_weights)[0]


class _ParameterGrid:
    """The plasma and tubular curves of every combination of delay and transit times."""

    def __init__(
        self,
        times_s: np.ndarray,
        arterial: np.ndarray,
        delays_s: np.ndarray,
        plasma_s: np.ndarray,
        tubular_s: np.ndarray,
    ) -> None:
        responses = _convolve_exponential(arterial, np.concatenate([plasma_s, tubular_s]), FINE_STEP_S)
        position = np.clip((times_s - times_s[0] - delays_s[:, None]) / FINE_STEP_S, 0, len(arterial) - 1.001)
        lower_index = position.astype(int)
        lower, upper = responses[:, lower_index], responses[:, lower_index + 1]
        sampled = lower + (position - lower_index) * (upper - lower)
        plasma, tubular_response = sampled[: len(plasma_s), None], sampled[None, len(plasma_s) :]
        plasma_transit_s, tubular_transit_s = plasma_s[:, None, None, None], tubular_s[None, :, None, None]
        # The response of two compartments in series is a weighted difference of their individual responses.
        weighted_difference = tubular_transit_s * tubular_response - plasma_transit_s * plasma
        tubular = tubular_transit_s * weighted_difference / (tubular_transit_s - plasma_transit_s)
        self._plasma = np.broadcast_to(plasma, tubular.shape).reshape(-1, len(times_s))
        self._tubular = tubular.reshape(-1, len(times_s))
        self.plasma_s, _, self.delays_s = map(np.ravel, np.meshgrid(plasma_s, tubular_s, delays_s, indexing="ij"))
        self._products = np.stack([self._plasma**2, self._plasma * self._tubular, self._tubular**2])

    def fit(
        self, tissue: np.ndarray, weights: np.ndarray, robust_weights: np.ndarray
    ) -> tuple[Filtration, np.ndarray, np.ndarray]:
        """Return the fit, the weights with outliers down-weighted, and the likelihood of each grid point."""
        for _ in range(REWEIGHTING_ITERATIONS):
            # Weighted inner products of the plasma (p), tubular (t) and tissue (y) curves.
            pp, pt, tt = self._products @ robust_weights
            py, ty = self._plasma @ (robust_weights * tissue), self._tubular @ (robust_weights * tissue)
            yy = robust_weights @ tissue**2
            determinant = np.maximum(pp * tt - pt**2, 1e-300)
            flow = np.clip((pp * ty - pt * py) / determinant, 0, np.maximum(ty, 0) / tt)
            plasma_fraction = np.maximum((py - flow * pt) / pp, 0)
            cross_term = 2 * (plasma_fraction * py + flow * ty)
            squared_error = yy - cross_term + plasma_fraction**2 * pp + 2 * plasma_fraction * flow * pt + flow**2 * tt
            squared_error = np.maximum(squared_error, 0) + MODEL_RELATIVE_ERROR**2 * yy + 1e-300
            likelihood = (squared_error.min() / squared_error) ** (INDEPENDENT_RESIDUAL_COUNT / 2)
            likelihood /= likelihood.sum()
            fitted = (likelihood * plasma_fraction) @ self._plasma + (likelihood * flow) @ self._tubular
            residuals = np.abs(tissue - fitted)
            huber_limit = HUBER_LIMIT_SDS * MAD_TO_SD * np.median(residuals[weights > 0]) + 1e-300
            robust_weights = weights * huber_limit / np.maximum(residuals, huber_limit)
        mean_flow = likelihood @ flow
        variances = (flow - mean_flow) ** 2 + squared_error / INDEPENDENT_RESIDUAL_COUNT * pp / determinant
        fit = Filtration(
            float(mean_flow),
            float(np.sqrt(likelihood @ variances)),
            float(likelihood @ plasma_fraction),
            fitted,
            np.stack([likelihood @ self._plasma, likelihood @ self._tubular]),
            float(np.sqrt(weights @ residuals**2 / (weights @ tissue**2 + 1e-300))),
            float(likelihood @ (plasma_fraction / self.plasma_s)),
        )
        return fit, robust_weights, likelihood


def fit_patlak(
    times_s: np.ndarray, plasma: np.ndarray, tissue: np.ndarray, frame_mask: np.ndarray
) -> tuple[float, float]:
    """Fit the Patlak model, which assumes no outflow.

    Args:
        times_s: (frames,) frame times.
        plasma: (frames,) arterial plasma concentration.
        tissue: (frames,) tissue concentration, in the unit of `plasma`.
        frame_mask: (frames,) boolean mask of the frames to fit.

    Returns:
        The flow per unit tissue volume in 1/s, and the plasma volume fraction.
    """
    design_matrix = np.column_stack([integrate_curve(times_s, plasma), plasma])
    flow_per_s, plasma_fraction = np.linalg.lstsq(design_matrix[frame_mask], tissue[frame_mask])[0]
    return float(flow_per_s), float(plasma_fraction)


def integrate_curve(times_s: np.ndarray, curve: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(np.diff(times_s) * (curve[1:] + curve[:-1]) / 2)])


@compile_kernel
def _convolve_exponential(curve: np.ndarray, transits_s: np.ndarray, step_s: float) -> np.ndarray:
    """Return the (transits, samples) responses of well-mixed compartments to `curve`.

    The result is exact if `curve` is linear between samples.
    """
    responses = np.zeros((len(transits_s), len(curve)))
    for row, transit_s in enumerate(transits_s):
        decay = np.exp(-step_s / transit_s)
        ramp_gain = 1 - (1 - decay) * transit_s / step_s
        for index in range(1, len(curve)):
            ramp_response = ramp_gain * (curve[index] - curve[index - 1])
            responses[row, index] = decay * responses[row, index - 1] + (1 - decay) * curve[index - 1] + ramp_response
    return responses
