"""Detect the arrival of contrast agent in urine."""

import numpy as np

# Heuristic values.
TISSUE_ONLY_S = 55.0  # until this time after the bolus, urine has no contrast and all enhancement is blood or tissue
BRIGHT_BASELINE_FRACTION = 0.75  # threshold of urine's excess signal, relative to the kidney's baseline
BRIGHT_SDS = 4.0  # lower bound of that threshold, in the voxel's noise SDs
PEAK_RATIO = 2.0  # minimum sustained peak, relative to that threshold
SUSTAINED_FRAME_COUNT = 3
ARRIVAL_QUANTILE = 0.05  # of the enhancing voxels' arrival times
MIN_ENHANCED_VOXELS = 4  # fewer are treated as noise
NNLS_ITERATIONS = 30
BRIGHT_ENHANCEMENT_FRACTION = 0.5  # at a low dose, urine is visible at this fraction of peak parenchymal enhancement
MAX_BRIGHT_FRACTION = 0.01  # respiration moves enhanced parenchyma into up to this fraction of a region's voxels


def find_urine_arrival_s(
    voxels: np.ndarray,
    tissues: np.ndarray,
    elapsed_s: np.ndarray,
    baseline: np.ndarray,
    kidney_baseline: float,
    earliest_s: float = 0,
) -> float | None:
    """Return the time after the bolus at which contrast arrives in urine, or None if it is not detected.

    Each voxel's tissue composition is fitted on the early frames. Later signal that it does not explain is urine.

    Args:
        voxels: (frames, voxels) signal of the region that may contain urine.
        tissues: (frames, n) curves of the tissues that may occupy part of a voxel.
        elapsed_s: (frames,) times relative to bolus arrival.
        baseline: Indices of the frames before the bolus.
        kidney_baseline: Signal of the unenhanced kidney.
        earliest_s: Lower bound of the result.
    """
    excess, noise_sds = _compute_excess_signal(voxels, tissues, elapsed_s, baseline)
    relative_excess = excess / np.maximum(BRIGHT_BASELINE_FRACTION * kidney_baseline, BRIGHT_SDS * noise_sds)
    padded = np.pad(relative_excess, ((0, SUSTAINED_FRAME_COUNT - 1), (0, 0)), "edge")
    sustained_excess = np.lib.stride_tricks.sliding_window_view(padded, SUSTAINED_FRAME_COUNT, axis=0).min(axis=-1)
    # Enhancement in the last frame alone could be respiratory motion.
    sustained_excess[(elapsed_s < max(TISSUE_ONLY_S, earliest_s)) | (elapsed_s == elapsed_s[-1])] = 0
    enhanced_voxels = np.flatnonzero(sustained_excess.max(axis=0) > PEAK_RATIO)
    if len(enhanced_voxels) < MIN_ENHANCED_VOXELS:
        return None
    arrival_frames = (sustained_excess[:, enhanced_voxels] > 1).argmax(axis=0)
    before = relative_excess[arrival_frames - 1, enhanced_voxels]
    after = relative_excess[arrival_frames, enhanced_voxels]
    # Linear interpolation puts an abrupt arrival just after the previous frame, but it can be anywhere in the interval.
    interval_fractions = (1 + np.clip((1 - before) / np.maximum(after - before, 1e-6), 0, 1)) / 2
    start_s, stop_s = elapsed_s[arrival_frames - 1], elapsed_s[arrival_frames]
    arrival_times_s = np.sort(start_s + interval_fractions * (stop_s - start_s))
    rank = max(int(ARRIVAL_QUANTILE * len(arrival_times_s)), MIN_ENHANCED_VOXELS // 2)
    return max(float(arrival_times_s[rank]), earliest_s)


def is_unenhanced_at_end(
    voxels: np.ndarray, tissues: np.ndarray, elapsed_s: np.ndarray, baseline: np.ndarray, kidney_curve: np.ndarray
) -> bool:
    """Return whether the series positively shows no contrast in urine, which an undetected arrival does not imply.

    Args:
        voxels: (frames, voxels) signal of the region that may contain urine.
        tissues: (frames, n) curves of the tissues that may occupy part of a voxel.
        elapsed_s: (frames,) times relative to bolus arrival.
        baseline: Indices of the frames before the bolus.
        kidney_curve: (frames,) parenchymal signal, whose enhancement scales with the dose.
    """
    excess, noise_sds = _compute_excess_signal(voxels, tissues, elapsed_s, baseline)
    kidney_baseline = kidney_curve[baseline].mean()
    peak_enhancement = kidney_curve.max() - kidney_baseline
    threshold = min(BRIGHT_BASELINE_FRACTION * kidney_baseline, BRIGHT_ENHANCEMENT_FRACTION * peak_enhancement)
    is_bright = excess > np.maximum(threshold, BRIGHT_SDS * noise_sds)
    # Noise that could hide contrast raises the quantile. Urine may also have drained, or be bright from a test dose.
    return bool(
        np.count_nonzero(is_bright[-1]) < max(MIN_ENHANCED_VOXELS, MAX_BRIGHT_FRACTION * voxels.shape[1])
        and np.quantile(excess[-1], 1 - ARRIVAL_QUANTILE) < threshold
        and np.median(excess[elapsed_s >= TISSUE_ONLY_S], axis=1).max() < threshold
        and np.median(voxels[baseline]) < PEAK_RATIO * kidney_baseline
    )


def _compute_excess_signal(
    voxels: np.ndarray, tissues: np.ndarray, elapsed_s: np.ndarray, baseline: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (frames, voxels) signal that `tissues` do not explain, and each voxel's SD of it in early frames."""
    is_tissue_only = (elapsed_s < TISSUE_ONLY_S) & (np.arange(len(elapsed_s)) >= baseline[0])
    enhancements, basis = (curves - curves[baseline].mean(axis=0) for curves in (voxels, tissues.astype(np.float32)))
    coefficients = _solve_nonnegative_least_squares(basis[is_tissue_only], enhancements[is_tissue_only])
    excess = enhancements - basis @ coefficients
    return excess, excess[is_tissue_only].std(axis=0)


def _solve_nonnegative_least_squares(basis_curves: np.ndarray, enhancements: np.ndarray) -> np.ndarray:
    """Return the (n, voxels) non-negative least-squares coefficients of all voxels, by coordinate descent."""
    gram_matrix, right_hand_side = basis_curves.T @ basis_curves, basis_curves.T @ enhancements
    coefficients = np.zeros_like(right_hand_side)
    for row in list(range(len(coefficients))) * NNLS_ITERATIONS:
        step = (right_hand_side[row] - gram_matrix[row] @ coefficients) / (gram_matrix[row, row] + 1e-30)
        coefficients[row] = np.maximum(coefficients[row] + step, 0)
    return coefficients
