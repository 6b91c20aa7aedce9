"""Estimate single-kidney GFR from signal curves, or report why it cannot be estimated."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from renalkit.imaging.bolus import find_curve_arrival_s, select_baseline_frames
from renalkit.measure.aortic_gain import GainEstimate, Priors, estimate_gain, pool_flows_per_s
from renalkit.measure.baseline import repair_curve, require_baseline, require_first_pass
from renalkit.measure.curves import Curves
from renalkit.measure.gfr_parameters import fill_from_acquisition
from renalkit.measure.kinetics import Filtration, FiltrationModel, fit_patlak
from renalkit.measure.spgr import SpgrSequence
from renalkit.options.groups import GfrParameters
from renalkit.utils.errors import InputError

MAX_FILTRATION_PER_MIN = 1.1  # in mL/min per mL of parenchyma: three times that of a healthy kidney
# Fallback for an unknown sequence, used for split function, which depends only weakly on the sequence.
NOMINAL_SEQUENCE: dict[str, Any] = {"tr_s": 0.004, "flip_deg": 20, "field_t": 1.5, "steady_state": True}

# Heuristic thresholds.
MIN_FIT_S = 60.0  # after bolus arrival
FIRST_PASS_S = 30
MAX_FIRST_PASS_INTERVAL_S = 12.0  # longer intervals miss the first pass, which the model requires
MIN_AORTIC_ENHANCEMENT = 0.8  # at the peak, as a fraction of the baseline
MIN_PATLAK_FRAMES = 4
MAX_GAIN = 3.0  # an aortic curve that requires a higher gain, or one below the reciprocal, does not represent blood
SATURATION_FRACTION = 0.97  # maximum corrected peak enhancement, relative to that at which the sequence saturates
MAX_PLASMA_FRACTION = 0.6
MIN_PLASMA_FRACTION = 0.015  # of the kidney with the higher fraction
MAX_RELATIVE_SD = 0.5
MAX_SD_ML_MIN = 8.0  # a fit SD up to this is accepted at any GFR
MAX_RELATIVE_RESIDUAL = 0.5

# Heuristic relative SDs of the GFR, by source of error.
TRUSTED_AORTA_RELATIVE_SD = 0.3  # an uncorrected aortic curve (`trust_aorta`)
COMMON_RELATIVE_SD = 0.15  # haematocrit, T1 and the model, which are common to both kidneys
PER_KIDNEY_RELATIVE_SD = 0.15  # each kidney's volume and T1


@dataclass(frozen=True, eq=False)
class KidneyFunction:
    gfr_ml_min: float
    sd_ml_min: float
    patlak_ml_min: float | None
    t1_s: float
    fit: Filtration


@dataclass(eq=False)
class RenalFunction:
    """GFR results. `kidneys` holds the sides that have an estimate, and `reasons` explains each other side."""

    parameters: GfrParameters
    kidneys: dict[int, KidneyFunction] = field(default_factory=dict)
    reasons: dict[int, str] = field(default_factory=dict)
    curves: Curves | None = None
    arrival_s: float | None = None
    baseline: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))
    # The increase in 1/T1, which is concentration times relaxivity, of arterial plasma and of each kidney.
    plasma_per_s: np.ndarray = field(default_factory=lambda: np.empty(0))
    tissues_per_s: dict[int, np.ndarray] = field(default_factory=dict)
    aortic_gain: float | None = None  # factor applied to the aortic enhancement over baseline
    total_sd_ml_min: float | None = None
    # Each kidney's percentage of the total GFR. It can be available when the GFR is not.
    splits_percent: dict[int, float] = field(default_factory=dict)
    # Slope and intercept of each kidney's Patlak plot. Without a GFR, only their ratios are valid.
    patlak_lines: dict[int, tuple[float, float]] = field(default_factory=dict)

    @property
    def total_ml_min(self) -> float | None:
        return sum(kidney.gfr_ml_min for kidney in self.kidneys.values()) if self.kidneys and not self.reasons else None

    @property
    def patlak_frames(self) -> np.ndarray:
        assert self.curves is not None
        elapsed_s = self.curves.times_s - (self.arrival_s or 0)
        return (elapsed_s >= self.parameters.patlak_start_s) & (elapsed_s <= self.parameters.patlak_end_s)

    def get_assumptions(self) -> dict[str, Any]:
        estimated_values = {
            "bolus_arrival_s": self.arrival_s and round(self.arrival_s, 1),
            "aortic_gain": self.aortic_gain and round(self.aortic_gain, 3),
        }
        if self.curves is not None and len(self.baseline):
            estimated_values["baseline_s"] = round(float(self.curves.times_s[self.baseline[-1]]), 1)
        return asdict(self.parameters) | estimated_values | {"split_function": "each kidney's share of the total GFR"}

    def compute_rate_change_per_s(self, signal: np.ndarray, t1_s: float) -> np.ndarray:
        """Convert `signal`, (frames, ...), to the increase in 1/T1 from the precontrast `t1_s`."""
        assert self.parameters.tr_s and self.parameters.flip_deg
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = signal / signal[self.baseline].mean(axis=0)
        return SpgrSequence(self.parameters.tr_s, self.parameters.flip_deg).compute_rate_change_per_s(ratio, t1_s)


def estimate_gfr(
    curves: Curves, parameters: GfrParameters | None = None, priors: Priors | None = None
) -> RenalFunction:
    """Estimate each kidney's GFR. If the sequence is unknown or unsupported, estimate only split function."""
    parameters, priors = parameters or GfrParameters(), priors or Priors()
    try:
        # A user-specified T1 overrides the measured per-kidney T1.
        input_curves = replace(curves, kidney_t1_s={}) if parameters.kidney_t1_s else curves
        return _fit_renal_function(input_curves, fill_from_acquisition(parameters, curves.acquisition), priors)
    except InputError as error:
        nominal_parameters = fill_from_acquisition(replace(parameters, **NOMINAL_SEQUENCE), curves.acquisition)
        nominal = _fit_renal_function(curves, nominal_parameters, priors)
        result = RenalFunction(parameters, reasons=dict.fromkeys(curves.kidneys, str(error)), curves=curves)
        return replace(result, splits_percent=nominal.splits_percent, patlak_lines=nominal.patlak_lines)


def compute_first_pass_interval_s(times_s: np.ndarray, arrival_s: float) -> float:
    """Return the longest frame interval within `FIRST_PASS_S` after `arrival_s`."""
    return np.diff(times_s)[(times_s[1:] > arrival_s) & (times_s[:-1] < arrival_s + FIRST_PASS_S)].max()


def _fit_renal_function(curves: Curves, parameters: GfrParameters, priors: Priors) -> RenalFunction:
    result = RenalFunction(parameters, curves=curves)
    try:
        result.curves = curves = _prepare_curves(result, curves)
        max_gain = _compute_max_gain(result, curves)
    except InputError as error:
        result.reasons = dict.fromkeys(curves.kidneys, str(error))
        return result
    t1_by_side_s = {side: curves.kidney_t1_s.get(side) or parameters.kidney_t1_s or 0 for side in curves.kidneys}
    for side, signal in curves.kidneys.items():
        tissue_per_s = result.compute_rate_change_per_s(signal, t1_by_side_s[side])
        if np.isfinite(tissue_per_s[result.weights > 0]).all() and signal.min() > 0:
            result.tissues_per_s[side] = np.nan_to_num(tissue_per_s)
        else:
            result.reasons[side] = (
                "The kidney's signal is not one that this sequence can give. Check TR, flip angle and T1."
            )
    if not (sides := list(result.tissues_per_s)):
        return result

    def fit_at_gain(gain: float) -> list[Filtration]:
        result.plasma_per_s = _compute_plasma_curve_per_s(result, curves, gain)
        tubular_range_s = (parameters.shortest_transit_s, parameters.longest_transit_s)
        model = FiltrationModel(curves.times_s, result.plasma_per_s, tubular_range_s)
        return [model.fit(result.tissues_per_s[side], result.weights) for side in sides]

    volumes_ml = np.array([curves.volumes_ml[side] for side in sides])
    gain_estimate = GainEstimate(1, TRUSTED_AORTA_RELATIVE_SD)
    if not parameters.trust_aorta:
        gain_estimate = estimate_gain(fit_at_gain, volumes_ml, parameters.haematocrit or 0, max_gain, priors)
    result.aortic_gain, fits = gain_estimate.gain, fit_at_gain(gain_estimate.gain)
    if (patlak_frames := result.patlak_frames).sum() >= MIN_PATLAK_FRAMES:
        for side, tissue_per_s in result.tissues_per_s.items():
            result.patlak_lines[side] = fit_patlak(curves.times_s, result.plasma_per_s, tissue_per_s, patlak_frames)
    common_relative_sd = float(np.hypot(gain_estimate.gfr_relative_sd, COMMON_RELATIVE_SD))
    for side, fit, flow_per_s in zip(sides, fits, pool_flows_per_s(fits, volumes_ml, priors), strict=True):
        fit, to_ml_min = replace(fit, flow_per_s=float(flow_per_s)), 60 * curves.volumes_ml[side]
        gfr_ml_min, fit_sd_ml_min = fit.flow_per_s * to_ml_min, fit.flow_sd_per_s * to_ml_min
        if reason := _check_fit(fit.relative_residual, gfr_ml_min, fit_sd_ml_min):
            result.reasons[side] = reason
            continue
        patlak_ml_min = result.patlak_lines[side][0] * to_ml_min if side in result.patlak_lines else None
        sd_ml_min = float(np.hypot(fit_sd_ml_min, np.hypot(common_relative_sd, PER_KIDNEY_RELATIVE_SD) * gfr_ml_min))
        result.kidneys[side] = KidneyFunction(gfr_ml_min, sd_ml_min, patlak_ml_min, t1_by_side_s[side], fit)
    if total_ml_min := result.total_ml_min:
        result.splits_percent = {side: 100 * result.kidneys[side].gfr_ml_min / total_ml_min for side in sides}
        independent_variance = sum(
            kidney.sd_ml_min**2 - (common_relative_sd * kidney.gfr_ml_min) ** 2 for kidney in result.kidneys.values()
        )
        result.total_sd_ml_min = float(np.sqrt(independent_variance + (common_relative_sd * total_ml_min) ** 2))
    if result.kidneys and (reason := _check_aortic_amplitude(result, curves)):
        return replace(result, kidneys={}, reasons=dict.fromkeys(curves.kidneys, reason), total_sd_ml_min=None)
    return result


def _prepare_curves(result: RenalFunction, curves: Curves) -> Curves:
    """Return the repaired curves, and set the arrival time, baseline and fit weights of `result`."""
    times_s, parameters = curves.times_s, result.parameters
    # Apply a running median, so that a spike in the baseline is not detected as the bolus.
    padded = np.pad(repair_curve(curves.aorta, times_s), 1, "edge")
    arrival_s = find_curve_arrival_s(times_s, np.median([padded[:-2], padded[1:-1], padded[2:]], axis=0))
    if arrival_s is None:
        raise InputError("The aortic curve shows no bolus after a baseline.")
    if times_s[-1] - arrival_s < MIN_FIT_S:
        raise InputError(f"The series ends {times_s[-1] - arrival_s:.0f} s after the bolus; GFR needs {MIN_FIT_S:g} s.")
    if (interval_s := compute_first_pass_interval_s(times_s, arrival_s)) > MAX_FIRST_PASS_INTERVAL_S:
        raise InputError(
            f"Frames are {interval_s:.0f} s apart in the first pass; GFR needs at most {MAX_FIRST_PASS_INTERVAL_S:g} s."
        )
    result.arrival_s, result.baseline = arrival_s, select_baseline_frames(times_s, arrival_s)
    if parameters.baseline_s is not None:
        if parameters.baseline_s >= arrival_s:
            raise InputError(f"baseline_s reaches past the bolus, which arrives at {arrival_s:.0f} s.")
        result.baseline = np.flatnonzero(times_s <= parameters.baseline_s)
    require_first_pass(curves, arrival_s)
    kidneys = {side: repair_curve(signal, times_s, result.baseline) for side, signal in curves.kidneys.items()}
    curves = replace(curves, aorta=repair_curve(curves.aorta, times_s, result.baseline), kidneys=kidneys)
    require_baseline(curves, arrival_s, result.baseline)
    baseline_signal = curves.aorta[result.baseline].mean()
    if baseline_signal <= 0 or curves.aorta.max() < (1 + MIN_AORTIC_ENHANCEMENT) * baseline_signal:
        raise InputError(
            "The aorta barely enhances, or the baseline was subtracted. Give raw signal, or an aortic mask."
        )
    is_after_baseline = times_s > times_s[result.baseline[-1]]
    result.weights = np.gradient(times_s) * (is_after_baseline & (times_s <= arrival_s + parameters.fit_s))
    return curves


def _compute_max_gain(result: RenalFunction, curves: Curves) -> float:
    parameters = result.parameters
    assert parameters.tr_s and parameters.flip_deg and parameters.blood_t1_s
    peak_ratio = curves.aorta[result.weights > 0].max() / curves.aorta[result.baseline].mean()
    saturation_ratio = SpgrSequence(parameters.tr_s, parameters.flip_deg).compute_max_ratio(parameters.blood_t1_s)
    if (saturation_ratio - 1) / (peak_ratio - 1) <= (1 if parameters.trust_aorta else 1 / MAX_GAIN):
        raise InputError(
            "The aortic signal rises further than this sequence allows. Check TR, flip angle and blood T1."
        )
    return SATURATION_FRACTION * (saturation_ratio - 1) / (peak_ratio - 1)


def _compute_plasma_curve_per_s(result: RenalFunction, curves: Curves, gain: float) -> np.ndarray:
    parameters, baseline_signal = result.parameters, curves.aorta[result.baseline].mean()
    assert parameters.blood_t1_s is not None and parameters.haematocrit is not None
    corrected_signal = np.maximum(baseline_signal + gain * (curves.aorta - baseline_signal), 0)
    blood_per_s = result.compute_rate_change_per_s(corrected_signal, parameters.blood_t1_s)
    blood_per_s[: result.baseline[-1] + 1] = 0
    return np.nan_to_num(blood_per_s) / (1 - parameters.haematocrit)


def _check_fit(relative_residual: float, gfr_ml_min: float, sd_ml_min: float) -> str | None:
    """Return the reason why a kidney's fit is rejected, or None."""
    if relative_residual > MAX_RELATIVE_RESIDUAL:
        return f"Fit rejected: relative residual {relative_residual:.2f} exceeds {MAX_RELATIVE_RESIDUAL:g}."
    if sd_ml_min > (max_sd_ml_min := max(MAX_RELATIVE_SD * gfr_ml_min, MAX_SD_ML_MIN)):
        return f"Fit rejected: GFR standard deviation {sd_ml_min:.1f} mL/min exceeds {max_sd_ml_min:.1f} mL/min."
    return None


def _check_aortic_amplitude(result: RenalFunction, curves: Curves) -> str | None:
    """Return the reason why the aortic curve's amplitude is implausible, or None.

    An incorrect amplitude scales both kidneys equally, and also affects the fitted parameters other than GFR.
    """
    plasma_fraction = max(kidney.fit.plasma_fraction for kidney in result.kidneys.values())
    filtration_per_min = max(kidney.gfr_ml_min / curves.volumes_ml[side] for side, kidney in result.kidneys.items())
    gain = result.aortic_gain or 1
    if gain > MAX_GAIN or plasma_fraction > MAX_PLASMA_FRACTION or filtration_per_min > MAX_FILTRATION_PER_MIN:
        return "The aortic curve is too low for the kidneys' enhancement, as inflow or partial volume make it."
    if gain < 1 / MAX_GAIN or plasma_fraction < MIN_PLASMA_FRACTION:
        return "The aortic curve is too high for the kidneys' enhancement. Check its baseline, TR and flip angle."
    return None
