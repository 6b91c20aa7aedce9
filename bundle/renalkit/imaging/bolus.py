"""Detection of the contrast bolus arrival in a dynamic series."""

from dataclasses import astuple, dataclass, replace

import numpy as np

from renalkit.imaging.image import Image
from renalkit.utils.errors import InputError

NEPHROGRAM_S = 45.0  # From bolus arrival until cortex and medulla are both enhanced.
SUSTAINED_QUANTILE = 0.25  # Of the post-arrival signal. Heuristic.
MIN_BASELINE_MARGIN_S = 1  # By which frame 1 must precede the arrival to be the only baseline frame. Heuristic.


@dataclass(frozen=True)
class BolusDetectionConfig:
    """Parameters of bolus detection.

    Each model stores its config, because its channels are sampled relative to the arrival time.
    """

    samples_per_axis: int = 40
    brightest_share: float = 0.01  # The voxels with the largest rise (aorta, cortex and spleen) form the mean curve.
    rise_s: float = 9.0  # Maximum duration of the first-pass rise.
    late_s: float = 90.0  # Time at which a rise has weight 0.5, because contrast agent is injected early in a series.
    halfway_level: float = 0.3  # Fraction of the total rise at which the search for the first peak starts.
    peak_s: float = 20.0  # Duration of that search.
    arrival_level: float = 0.2  # Fraction of the first peak at which the curve defines the arrival time.
    least_enhancement: float = 0.25  # Relative to baseline. Below it, the series is unenhanced.
    lasting_s: float = 60.0  # The enhancement must be sustained for most of this time.
    margins_s: tuple[float, ...] = (4.0, 2.0)  # From baseline to arrival. The first that leaves two frames is used.

    def __post_init__(self) -> None:
        object.__setattr__(self, "margins_s", tuple(self.margins_s))  # A config gives a list, which compares unequal.


DEFAULT_CONFIG = BolusDetectionConfig()


def require_frame_times_s(series: Image) -> np.ndarray:
    """Return the frame times of `series`, or raise InputError if they are unknown."""
    if series.frame_times_s is None:
        raise InputError(
            f"{series.name}: its frame times are unknown: the files give none, give clocks that contradict the frame "
            "order, or give a step that is only the TR or the default of 1. Give them with --frame-times (a step in "
            "seconds, or a text file), or as frame_times_s in a JSON file of the same name. If the frames are phases "
            "or echoes, pick one for `renalkit segment` with --frame."
        )
    return np.asarray(series.frame_times_s, float)


def compute_first_pass_rise(curves: np.ndarray, times_s: np.ndarray, config: BolusDetectionConfig) -> np.ndarray:
    """Return the largest fast, sustained rise of each curve above its earlier maximum.

    This rejects breathing, which is not sustained, and filling of the renal pelvis, which is slow.

    Args:
        curves: Signal curves, shape (frames, ...).
        times_s: Frame times, shape (frames,).
        config: Detection parameters.
    """
    first_frame = 1 if len(times_s) > 5 else 0
    sustained_count = 3 if len(times_s) > 10 else 1
    running_maximum = np.maximum.accumulate(curves[first_frame:], axis=0)
    rise = np.zeros(curves.shape[1:], np.float32)
    for frame in range(first_frame + 1, len(times_s) - sustained_count + 1):
        reference_frame = max(int(np.searchsorted(times_s, times_s[frame] - config.rise_s, "right")) - 1, first_frame)
        step = curves[frame : frame + sustained_count].min(axis=0) - running_maximum[reference_frame - first_frame]
        np.maximum(rise, step / np.float32(1 + ((times_s[frame] - times_s[0]) / config.late_s) ** 2), out=rise)
    return rise


def find_curve_arrival_s(
    times_s: np.ndarray, curve: np.ndarray, config: BolusDetectionConfig = DEFAULT_CONFIG
) -> float | None:
    """Return the time at which `curve` crosses the arrival level of its first rise, or None if it does not rise."""
    # The first frame often differs from steady state, so use it only if there is no other baseline frame.
    first_frame = 1 if len(curve) > 4 and curve[1] - curve[0] < config.arrival_level * np.ptp(curve) else 0
    peak_frame = first_frame + int(curve[first_frame:].argmax())
    minimum = float(curve[first_frame : peak_frame + 1].min())
    if curve[peak_frame] - minimum <= config.least_enhancement * abs(minimum):
        return None
    rise_frame = first_frame + int(curve[first_frame : peak_frame + 1].argmin())
    rise_frame += int(np.argmax(curve[rise_frame:] >= minimum + config.halfway_level * (curve[peak_frame] - minimum)))
    first_peak_signal = curve[(times_s >= times_s[rise_frame]) & (times_s <= times_s[rise_frame] + config.peak_s)].max()
    before_rise = curve[first_frame:rise_frame]
    is_baseline = before_rise <= minimum + config.arrival_level * (first_peak_signal - minimum)
    baseline = float(np.median(before_rise[is_baseline]))
    threshold = baseline + config.arrival_level * (first_peak_signal - baseline)
    frame = first_frame + int(np.flatnonzero(before_rise <= threshold)[-1])
    return float(np.interp(threshold, curve[frame : frame + 2], times_s[frame : frame + 2]))


def find_bolus_arrival_s(series: Image, config: BolusDetectionConfig = DEFAULT_CONFIG) -> float | None:
    """Return the bolus arrival time of `series`, or None if there is no sustained enhancement."""
    times_s = require_frame_times_s(series)
    if series.arrival_s is not None and astuple(config) == astuple(DEFAULT_CONFIG):
        return series.arrival_s
    curves = series.to_canonical().subsample(config.samples_per_axis).voxels
    curves = curves.reshape(series.frames, -1).astype(np.float32)
    rise = compute_first_pass_rise(curves, times_s, config)
    curve = curves[:, rise >= np.quantile(rise, 1 - config.brightest_share)].mean(axis=1, dtype=float)
    if (arrival_s := find_curve_arrival_s(times_s, curve, config)) is None:
        return None
    # Breathing can cause an equally steep rise, but does not sustain it for most of `config.lasting_s`.
    baseline, post_arrival_curve = np.median(curve[times_s <= arrival_s]), curve[times_s > arrival_s]
    frame_count = max(np.count_nonzero(times_s[-len(post_arrival_curve) :] < arrival_s + config.lasting_s), 1)
    sustained_signal = np.quantile(post_arrival_curve[:frame_count], SUSTAINED_QUANTILE)
    return arrival_s if sustained_signal - baseline > config.least_enhancement * abs(baseline) else None


def attach_bolus_arrival(scan: Image) -> Image:
    """Return `scan` with `arrival_s` recomputed and cached, or unchanged if it is not a timed series."""
    is_timed_series = scan.frames > 1 and scan.frame_times_s is not None
    return replace(scan, arrival_s=find_bolus_arrival_s(replace(scan, arrival_s=None))) if is_timed_series else scan


def select_baseline_frames(
    times_s: np.ndarray, arrival_s: float, config: BolusDetectionConfig = DEFAULT_CONFIG
) -> np.ndarray:
    """Return the indices of the pre-bolus frames, excluding frame 0 unless it is the only one."""
    for margin_s in config.margins_s:
        if len(baseline_frames := np.flatnonzero(times_s < arrival_s - margin_s)) > 1:
            return baseline_frames[1:]
    return np.array([1 if times_s[1] < arrival_s - MIN_BASELINE_MARGIN_S else 0])


def select_nephrogram_frame(scan: Image) -> Image:
    """Return the frame nearest to `NEPHROGRAM_S` after the bolus, or `scan` itself if it has one frame."""
    if scan.frames == 1:
        return scan
    index = scan.frames // 3
    if scan.frame_times_s is not None and (arrival_s := find_bolus_arrival_s(scan)) is not None:
        index = int(np.abs(scan.frame_times_s - arrival_s - NEPHROGRAM_S).argmin())
    return Image(scan.voxels[index], scan.affine, name=scan.name)
