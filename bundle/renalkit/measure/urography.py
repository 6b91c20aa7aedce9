"""Functional MR urography measurements other than GFR. Times are relative to contrast arrival in the aorta."""

import numpy as np
from scipy import ndimage

from renalkit.imaging.substructures import Part
from renalkit.measure.gfr import RenalFunction, compute_first_pass_interval_s
from renalkit.measure.signal_extraction import KidneySignals
from renalkit.measure.transit import TISSUE_ONLY_S, find_urine_arrival_s, is_unenhanced_at_end

ValueOrReason = float | str  # a value, or the reason why it cannot be measured from the series
MAX_PERFUSION_INTERVAL_S = 5.0  # about the renal plasma transit time, which longer frame intervals do not resolve
# Report fields that cannot be measured without a bolus arrival time.
BOLUS_DEPENDENT_FIELDS = (
    *("cortex_volume_ml", "medulla_volume_ml", "pelvis_volume_ml", "plasma_flow_ml_min", "time_to_peak_s"),
    *("calyceal_transit_s", "renal_transit_s", "patlak_split_percent", "volume_patlak_split_percent"),
)
UNDIVIDED_REASON = "The mask is not divided into cortex, medulla and pelvis."

# Heuristic values.
MIN_PEAK_DECLINE_FRACTION = 0.04  # a curve has peaked once it falls below its maximum by this fraction of its range
PEAK_SIGMA_FRAMES = 0.8
MIN_URETER_REGION_ML = 0.5


def measure_urography(
    signals: dict[int, KidneySignals], function: RenalFunction, elapsed_s: np.ndarray
) -> dict[int, dict[str, ValueOrReason]]:
    """Return the measurements keyed by side, then by report field. `elapsed_s` is the (frames,) times."""
    volumes_ml = {side: kidney.volume_ml for side, kidney in signals.items()}
    slopes = {side: max(line[0], 0) for side, line in function.patlak_lines.items()}
    if len(slopes) < len(signals):
        no_slope_reason = next(iter(function.reasons.values()), "Too few frames lie in the Patlak window.")
    else:
        no_slope_reason = "" if any(slopes.values()) else "Neither kidney's Patlak plot rises."
    volume_weighted_slopes = {side: slope * volumes_ml[side] for side, slope in slopes.items()}
    measurements = {}
    for side, kidney in signals.items():
        calyceal_s, renal_s = _measure_transit_times_s(kidney, function, elapsed_s)
        measurements[side] = {
            "cortex_volume_ml": kidney.part_volumes_ml.get(Part.CORTEX, UNDIVIDED_REASON),
            "medulla_volume_ml": kidney.part_volumes_ml.get(Part.MEDULLA, UNDIVIDED_REASON),
            "pelvis_volume_ml": kidney.part_volumes_ml.get(Part.PELVIS, UNDIVIDED_REASON),
            "plasma_flow_ml_min": _compute_plasma_flow_ml_min(function, side, kidney.volume_ml, elapsed_s),
            "time_to_peak_s": find_time_to_peak_s(kidney.curve, elapsed_s),
            "calyceal_transit_s": calyceal_s,
            "renal_transit_s": renal_s,
            "volume_split_percent": _compute_split_percent(volumes_ml, side),
            "patlak_split_percent": no_slope_reason or _compute_split_percent(slopes, side),
            "volume_patlak_split_percent": no_slope_reason or _compute_split_percent(volume_weighted_slopes, side),
        }
    return measurements


def measure_untimed_urography(volumes_ml: dict[int, float], reason: str) -> dict[int, dict[str, ValueOrReason]]:
    """Return the measurements of a series without a bolus arrival time: the volume split, and `reason` otherwise."""
    reasons = dict.fromkeys(BOLUS_DEPENDENT_FIELDS, reason)
    return {side: reasons | {"volume_split_percent": _compute_split_percent(volumes_ml, side)} for side in volumes_ml}


def find_time_to_peak_s(curve: np.ndarray, elapsed_s: np.ndarray) -> ValueOrReason:
    smoothed = ndimage.gaussian_filter1d(curve, PEAK_SIGMA_FRAMES, mode="nearest")
    peak_index = int(np.where(elapsed_s > 0, smoothed, -np.inf).argmax())
    if smoothed[peak_index:].min() > smoothed[peak_index] - MIN_PEAK_DECLINE_FRACTION * np.ptp(smoothed):
        return f"The kidney's signal has not passed its peak when the series ends, {_describe_end(elapsed_s)}."
    return float(elapsed_s[peak_index])


def _describe_end(elapsed_s: np.ndarray) -> str:
    return f"{elapsed_s[-1]:.0f} s after the bolus"


def _compute_split_percent(values: dict[int, float], side: int) -> float:
    return 100 * values[side] / sum(values.values())


def _compute_plasma_flow_ml_min(
    function: RenalFunction, side: int, volume_ml: float, elapsed_s: np.ndarray
) -> ValueOrReason:
    if side not in function.kidneys:
        return function.reasons[side]
    interval_s, max_interval_s = compute_first_pass_interval_s(elapsed_s, 0), MAX_PERFUSION_INTERVAL_S
    if interval_s > max_interval_s:
        return f"Frames are {interval_s:.1f} s apart in the first pass, and plasma flow needs {max_interval_s:g} s."
    return 60 * function.kidneys[side].fit.perfusion_per_s * volume_ml


def _measure_transit_times_s(
    kidney: KidneySignals, function: RenalFunction, elapsed_s: np.ndarray
) -> tuple[ValueOrReason, ValueOrReason]:
    """Return the transit times to the calyces and to the ureter below the lower pole."""
    if not kidney.pelvis_voxels.size:
        return ("No collecting system was found." if kidney.part_volumes_ml else UNDIVIDED_REASON,) * 2
    end_description = _describe_end(elapsed_s)
    if elapsed_s[-1] < TISSUE_ONLY_S:
        return (f"Not measurable: the series ends {end_description}, before any contrast can reach the urine.",) * 2
    curves = [kidney.part_curves.get(part, kidney.curve) for part in (Part.CORTEX, Part.MEDULLA)]
    tissues = np.transpose([*curves, *([function.curves.aorta] if function.curves else [])])

    def measure_arrival_s(
        region_name: str, earliest_s: float, voxels: np.ndarray, *adjacent_regions: np.ndarray
    ) -> ValueOrReason:
        """Return the arrival time, or the reason why there is none.

        Absence suggests obstruction, so it is reported only if `voxels` and all `adjacent_regions` show it.
        """
        kidney_baseline = float(kidney.curve[kidney.baseline].mean())
        if arrival_s := find_urine_arrival_s(voxels, tissues, elapsed_s, kidney.baseline, kidney_baseline, earliest_s):
            return arrival_s
        regions = [region for region in (voxels, *adjacent_regions) if region.size]
        if all(is_unenhanced_at_end(region, tissues, elapsed_s, kidney.baseline, kidney.curve) for region in regions):
            return f"No contrast is seen in the {region_name} by the end, {end_description}."
        return (
            f"Not measurable: the signal at the {region_name} is raised, but too late, faintly or noisily to be timed. "
            f"Look at the frames, which end {end_description}."
        )

    calyceal_s = measure_arrival_s("calyces", 0, kidney.pelvis_voxels, kidney.sinus_voxels)
    if isinstance(calyceal_s, str):
        return calyceal_s, calyceal_s
    # Undilated calyces enhance before the pelvis, but are too thin to be segmented reliably. Their region adjoins the
    # medulla, whose late enhancement resembles urine, so it only refines an arrival that the pelvis has confirmed.
    if kidney.calyx_voxels.size and isinstance(sinus_s := measure_arrival_s("calyces", 0, kidney.calyx_voxels), float):
        calyceal_s = min(calyceal_s, sinus_s)
    if kidney.ureter_voxels.shape[1] * kidney.voxel_ml < MIN_URETER_REGION_ML:
        return calyceal_s, "The scan ends too near the kidney's lower pole to show the ureter."
    return calyceal_s, measure_arrival_s("ureter", calyceal_s, kidney.ureter_voxels)
