"""Repair and validate the frames before the bolus.

Every concentration is computed from a ratio to their mean, so one corrupt frame would scale the GFR.
"""

import numpy as np

from renalkit.measure.curves import Curves
from renalkit.utils.errors import InputError

MORE_FRAMES_REMEDY = "Give the frames before it too."
MAD_TO_SD = 1.48  # ratio of the SD to the median absolute deviation of a normal distribution
MAX_BASELINE_RELATIVE_ERROR = 0.04  # standard error of a short baseline; real aortic frames vary by about 10%
MIN_LATE_RATIO = 1.15  # to baseline; contrast agent remains in the blood for hours, and real curves end above 1.6

# Heuristic thresholds.
DROPOUT_FRACTION = 0.3  # of both neighbouring frames
MAX_CORRUPT_FRAME_FRACTION = 0.1  # more indicates baseline subtraction, not dropouts
ISOLATED_PEAK_RATIO = 1.5  # to both neighbours; a spike, not the first pass, if a sustained enhancement as high follows
SPIKE_FRACTION = 0.3  # of the baseline's median
SPIKE_SDS = 4.0
MIN_BASELINE_FRAMES = 2
ARRIVAL_MARGIN_S = 2.0
SHORT_BASELINE_S = 12.0
MAX_BASELINE_RISE_FRACTION = 0.08  # of a short, strictly increasing baseline over its first frame
FIRST_PASS_S = 12.0
LATE_START_S = 45.0  # after bolus arrival
NOISE_FRAME_THRESHOLD = 4  # noise is estimated only if the late window has more frames


def repair_curve(signal: np.ndarray, times_s: np.ndarray, baseline: np.ndarray | None = None) -> np.ndarray:
    """Return `signal` with its corrupt frames interpolated.

    Among the frame indices `baseline`, corrupt frames and spikes are replaced by the mean of the remaining frames.
    """
    is_corrupt = _detect_corrupt_frames(signal)
    repaired = np.interp(times_s, times_s[~is_corrupt], signal[~is_corrupt])
    if baseline is not None:
        # The first frame is rarely in steady state, so it enters the median only if the other frames are too few to
        # reject a spike.
        reference_values = repaired[baseline if len(baseline) > 2 else np.arange(baseline[-1] + 1)]
        baseline_signal = np.median(reference_values)
        median_deviation = np.median(np.abs(reference_values - baseline_signal))
        max_deviation = max(SPIKE_FRACTION * abs(baseline_signal), SPIKE_SDS * MAD_TO_SD * median_deviation)
        is_outlier = is_corrupt[baseline] | (np.abs(repaired[baseline] - baseline_signal) > max_deviation)
        if not is_outlier.all():
            repaired[baseline[is_outlier]] = repaired[baseline[~is_outlier]].mean()
    return repaired


def _detect_corrupt_frames(signal: np.ndarray) -> np.ndarray:
    """Return a boolean mask of dropouts and isolated spikes."""
    padded = np.pad(signal, 1, "reflect")
    neighbour_min, neighbour_max = np.minimum(padded[:-2], padded[2:]), np.maximum(padded[:-2], padded[2:])
    is_corrupt = (signal <= 0) | (signal < DROPOUT_FRACTION * neighbour_min)
    # A low first frame may be the only frame before the bolus.
    is_corrupt[0] = signal[0] <= 0
    later_sustained_max = np.maximum.accumulate(np.minimum(signal, neighbour_max)[::-1])[::-1]
    is_corrupt[1:] |= (np.minimum(signal, later_sustained_max) > ISOLATED_PEAK_RATIO * neighbour_max)[1:]
    return is_corrupt & (is_corrupt.mean() <= MAX_CORRUPT_FRAME_FRACTION)


def require_first_pass(curves: Curves, arrival_s: float) -> None:
    """Raise `InputError` if an aortic frame in the first pass is corrupt, since the peak cannot be interpolated."""
    is_first_pass = (curves.times_s > arrival_s - ARRIVAL_MARGIN_S) & (curves.times_s < arrival_s + FIRST_PASS_S)
    if _detect_corrupt_frames(curves.aorta)[is_first_pass].any():
        raise InputError("A frame of the aortic curve is lost in the first pass, which the model needs.")


def require_baseline(curves: Curves, arrival_s: float, baseline: np.ndarray) -> None:
    """Raise `InputError` unless the frame indices `baseline` are a valid baseline of the repaired `curves`."""
    times_s, baseline_signal = curves.times_s, curves.aorta[baseline].mean()
    late_signal = curves.aorta[(times_s > arrival_s + LATE_START_S) & (times_s < arrival_s + 3 * LATE_START_S)]
    is_late_signal_low = len(late_signal) and np.median(late_signal) < MIN_LATE_RATIO * baseline_signal
    if (times_s < arrival_s - ARRIVAL_MARGIN_S).sum() < MIN_BASELINE_FRAMES or is_late_signal_low:
        cause = "The series starts as the bolus arrives, or after it, so it has no baseline."
        raise InputError(f"{cause} {MORE_FRAMES_REMEDY}")
    if arrival_s - times_s[0] >= SHORT_BASELINE_S:
        return
    if len(late_signal) > NOISE_FRAME_THRESHOLD:
        # A second difference of white noise has six times its variance.
        noise_sd = MAD_TO_SD * np.median(np.abs(np.diff(late_signal, 2))) / 6**0.5
        standard_error = max(noise_sd, curves.aorta[baseline].std()) / len(baseline) ** 0.5
        if standard_error > MAX_BASELINE_RELATIVE_ERROR * baseline_signal:
            raise InputError(f"The series starts too near the bolus for so noisy an aortic curve. {MORE_FRAMES_REMEDY}")
    # A slow bolus has a gradual onset, which may already affect the few frames before its detected arrival.
    early_signal = curves.aorta[: baseline[-1] + 2]
    if (np.diff(early_signal) > 0).all() and baseline_signal > (1 + MAX_BASELINE_RISE_FRACTION) * early_signal[0]:
        raise InputError(f"The aortic curve rises from its first frame, so it has no baseline. {MORE_FRAMES_REMEDY}")
