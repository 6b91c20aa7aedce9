"""Estimate the amplitude error of the aortic curve from the kidneys' curves.

Inflow, partial volume and an incorrect flip angle or T1 all multiply the aortic enhancement by a gain, and therefore
scale both kidneys' GFR equally. The kidneys are fitted at several gains. Each gain is then weighted by its prior
probability and by that of the resulting blood volume and filtration rate.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from renalkit.measure.kinetics import Filtration

# Heuristic values.
FITTED_GAINS = np.array([0.12, 0.22, 0.36, 0.55, 0.78, 1.0, 1.3, 1.9, 3.2, 7.0])
INTERPOLATED_GAIN_COUNT = 121
MAX_GAIN_FRACTION = 0.95  # gains this close to the maximum gain are not fitted
LOG_OFFSET = 1e-3  # keeps the logarithms of filtration (per minute), blood fraction and relative residual finite


@dataclass(frozen=True)
class Priors:
    """Student's t priors on logarithms, whose heavy tails penalise an atypical kidney only weakly.

    They were set using 78 real renograms of elderly patients and their isotope GFRs.
    """

    gain_spread: float = 0.55  # most aortic curves are within a factor of 1.7 of the true amplitude; a few are outliers
    gain_degrees_of_freedom: int = 2
    # An incorrect gain also distorts the curve's shape, so below this relative residual `gain_spread` is reduced in
    # proportion to the residual. Most real curves have about twice this residual.
    close_fit_residual: float = 0.05
    blood_fraction: float = 0.33  # of parenchymal volume; unlike filtration, it varies little with age or function
    blood_spread: float = 0.5
    # In mL/min per mL of both kidneys. The prior is flat over this range, so that a healthy child's estimate is not
    # biased towards values of the elderly.
    filtration_range_per_min: tuple[float, float] = (0.2, 0.65)
    filtration_spread: float = 0.55
    degrees_of_freedom: int = 8
    pair_spread: float = 0.3  # typical difference between the two kidneys' filtration per mL, relative to their mean


@dataclass(frozen=True, eq=False)
class GainEstimate:
    gain: float
    gfr_relative_sd: float  # root-mean-square relative error of the GFR due to the uncertainty of the gain


def estimate_gain(
    fit_at_gain: Callable[[float], list[Filtration]],
    volumes_ml: np.ndarray,
    haematocrit: float,
    max_gain: float,
    priors: Priors,
) -> GainEstimate:
    """Estimate the gain of the aortic enhancement as the posterior mean of its logarithm.

    Args:
        fit_at_gain: Fits each kidney with the aortic enhancement multiplied by the gain passed to it.
        volumes_ml: (kidneys,) parenchymal volumes, in the order of the fits.
        haematocrit: Volume fraction of red cells in blood.
        max_gain: Upper bound of the gain.
        priors: Prior distributions.
    """
    gains = FITTED_GAINS[MAX_GAIN_FRACTION * max_gain > FITTED_GAINS]
    if max_gain < FITTED_GAINS[-1]:
        gains = np.append(gains, max_gain)
    log_measurements = []
    for fits in map(fit_at_gain, gains):
        filtration_per_min = 60 * np.average([fit.flow_per_s for fit in fits], weights=volumes_ml)
        plasma_fractions = np.array([fit.plasma_fraction for fit in fits])
        # Weight by plasma volume, because a poorly perfused kidney carries little information about the aorta.
        blood_fraction = np.average(plasma_fractions, weights=volumes_ml * plasma_fractions + 1e-12) / (1 - haematocrit)
        residual = np.mean([fit.relative_residual for fit in fits])
        log_measurements.append(np.log(np.array([filtration_per_min, blood_fraction, residual]) + LOG_OFFSET))
    log_gains = np.linspace(np.log(FITTED_GAINS[0]), -np.log(FITTED_GAINS[0]), INTERPOLATED_GAIN_COUNT)
    log_gains = log_gains[log_gains <= np.log(gains[-1])]
    log_filtration, log_blood_fraction, log_residual = (
        np.interp(log_gains, np.log(gains), column) for column in np.transpose(log_measurements)
    )
    spread = priors.gain_spread * min(np.exp(np.interp(0, log_gains, log_residual)) / priors.close_fit_residual, 1)
    blood_deviations = log_blood_fraction - np.log(priors.blood_fraction)
    filtration_deviations = log_filtration - log_filtration.clip(*np.log(priors.filtration_range_per_min))
    log_posterior = (
        _compute_student_log_density(log_gains / spread, priors.gain_degrees_of_freedom)
        + _compute_student_log_density(blood_deviations / priors.blood_spread, priors.degrees_of_freedom)
        + _compute_student_log_density(filtration_deviations / priors.filtration_spread, priors.degrees_of_freedom)
    )
    posterior = np.exp(log_posterior - log_posterior.max())
    mean_log_gain = np.average(log_gains, weights=posterior)
    relative_errors = np.expm1(log_filtration - np.interp(mean_log_gain, log_gains, log_filtration))
    return GainEstimate(float(np.exp(mean_log_gain)), float(np.sqrt(np.average(relative_errors**2, weights=posterior))))


def pool_flows_per_s(fits: list[Filtration], volumes_ml: np.ndarray, priors: Priors) -> np.ndarray:
    """Shrink the kidneys' flows towards their mean according to their noise. The total GFR is preserved."""
    flows_per_s, sds_per_s = np.array([(fit.flow_per_s, fit.flow_sd_per_s) for fit in fits]).T
    mean_flow_per_s, noise_variance = np.average(flows_per_s, weights=volumes_ml), np.square(sds_per_s).sum()
    total_variance = noise_variance + (priors.pair_spread * mean_flow_per_s) ** 2 + 1e-300
    return flows_per_s + (mean_flow_per_s - flows_per_s) * noise_variance / total_variance


def _compute_student_log_density(deviations: np.ndarray, degrees_of_freedom: int) -> np.ndarray:
    """Return the log density of Student's t distribution, up to a constant."""
    return -(degrees_of_freedom + 1) / 2 * np.log1p(deviations**2 / degrees_of_freedom)
