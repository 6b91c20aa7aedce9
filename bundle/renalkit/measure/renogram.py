"""Compute signal curves, GFR and a GFR map from a dynamic series and its mask."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage

from renalkit.imaging.bolus import find_bolus_arrival_s, require_frame_times_s
from renalkit.imaging.geometry import SIDE_NAMES, find_nonzero_indices
from renalkit.imaging.image import Image
from renalkit.imaging.substructures import assign_pelves
from renalkit.imaging.trilinear import interpolate
from renalkit.measure.aorta import REGION_REMEDY, find_aorta, require_aortic_region
from renalkit.measure.curves import Curves
from renalkit.measure.frame_selection import FrameSelection, compute_scanned_mask, select_frames
from renalkit.measure.gfr import RenalFunction, estimate_gfr
from renalkit.measure.signal_extraction import KidneySignals, sample_kidney
from renalkit.measure.urography import ValueOrReason, measure_untimed_urography, measure_urography
from renalkit.measure.volumes import measure_kidney_sizes
from renalkit.options.groups import GfrParameters
from renalkit.utils.concurrency import map_in_parallel
from renalkit.utils.errors import InputError

FLOW_MAP_SIGMA_VOXELS = 0.7  # heuristic


@dataclass(frozen=True, eq=False)
class Renogram:
    function: RenalFunction
    # GFR in mL/min per mL of tissue, on the series' grid. Each kidney's region integrates to its GFR, or is NaN.
    gfr_map: Image | None = None
    aorta_mm: np.ndarray | None = None
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # raw signal, keyed by the columns of curves.csv
    # Keyed by side, then by report field: the value, or the reason why it is missing.
    urography: dict[int, dict[str, ValueOrReason]] = field(default_factory=dict)
    frame_selection: FrameSelection | None = None


def load_kernels() -> None:
    """Initialise numba, which loads on the first call of a kernel."""
    voxel = Image(np.zeros((1, 1, 1), np.float32), np.eye(4))
    interpolate(voxel, voxel.grid)


def measure_function(
    series: Image,
    mask: Image,
    parameters: GfrParameters,
    aorta: Image | None = None,
    parts: Image | None = None,
    *,
    correct_motion: bool = True,
) -> Renogram:
    """Measure GFR and the urography values of a dynamic series.

    Args:
        series: (frames, x, y, z) raw signal.
        mask: Kidney mask on the series' grid, whose values are the sides.
        parameters: Parameters of the GFR estimate.
        aorta: Mask of the aortic lumen on the series' grid. None detects the lumen.
        parts: Cortex, medulla and pelvis labels on the series' grid, if available.
        correct_motion: Whether to correct respiratory motion.
    """
    gfr_map = mask.replace_voxels(np.zeros_like(mask.voxels, np.float32))
    series, mask, map_view = series.to_canonical(), mask.to_canonical(), gfr_map.to_canonical().voxels
    sides = [side for side in SIDE_NAMES if (mask.voxels == side).any()]

    def make_failed_result(reason: str) -> RenalFunction:
        return RenalFunction(parameters, reasons=dict.fromkeys(sides, reason.removeprefix(f"{series.name}: ")))

    selection = select_frames(series, mask) if series.motion else None
    try:
        series = selection.extract_usable_frames(series) if selection else series
        times_s, arrival_s = require_frame_times_s(series), find_bolus_arrival_s(series)
        if arrival_s is None:
            raise InputError("No contrast agent arrives in this series.")
    except InputError as error:
        function = make_failed_result(str(error))
        volumes_ml = {side: size.volume_ml for side, size in measure_kidney_sizes(mask).items()}
        return Renogram(
            function,
            urography=measure_untimed_urography(volumes_ml, function.reasons[sides[0]]),
            frame_selection=selection,
        )
    part_labels = parts.to_canonical().voxels if parts else np.zeros_like(mask.voxels)
    sides_with_pelves = assign_pelves(mask, part_labels)

    def sample_side(side: int) -> KidneySignals:
        return sample_kidney(series, arrival_s, side, mask.voxels, sides_with_pelves, part_labels, correct_motion)

    with ThreadPoolExecutor(1) as pool:
        if aorta is None:
            lumen_future = pool.submit(find_aorta, series, mask, arrival_s)
        else:
            lumen_future = pool.submit(find_nonzero_indices, aorta.to_canonical().voxels)
        signals = dict(zip(sides, map_in_parallel(sample_side, sides), strict=True))
    columns, aorta_mm = {"time_s": times_s}, None
    mean_curves = {side: kidney.curve for side, kidney in signals.items()}
    try:
        lumen = lumen_future.result()
        if series.motion:
            is_scanned = compute_scanned_mask(series, mask.grid.to_world(lumen)).all(axis=0)
            if not is_scanned.any():
                raise InputError("The patient's movement took the aortic region out of the field of view.")
            lumen = lumen[is_scanned]
        aorta_mm = mask.grid.to_world(lumen)
        columns["aorta"] = aortic_curve = series.voxels[(slice(None), *lumen.T)].mean(axis=1, dtype=float)
        if aorta is not None:
            if sides_with_pelves[tuple(lumen.T)].any():
                raise InputError(f"The aortic region takes in part of a kidney. {REGION_REMEDY}")
            require_aortic_region(series, mask, arrival_s, lumen, aortic_curve)
        volumes_ml = {side: kidney.volume_ml for side, kidney in signals.items()}
        function = estimate_gfr(Curves(times_s, aortic_curve, mean_curves, volumes_ml, series.acquisition), parameters)
    except InputError as error:
        function = make_failed_result(str(error))
    columns |= {f"{SIDE_NAMES[side]}_kidney": curve for side, curve in mean_curves.items()}
    for side, kidney in signals.items():
        columns |= {f"{SIDE_NAMES[side]}_{part.name.lower()}": curve for part, curve in kidney.part_curves.items()}
        flows = _compute_flow_map(function, side, kidney) if side in function.kidneys else np.nan
        map_view[kidney.box][kidney.inside] = flows
    urography = measure_urography(signals, function, times_s - (function.arrival_s or arrival_s))
    return Renogram(function, gfr_map if function.kidneys else None, aorta_mm, columns, urography, selection)


def _compute_flow_map(function: RenalFunction, side: int, signals: KidneySignals) -> np.ndarray:
    """Return each kidney voxel's filtration in mL/min per mL.

    Each voxel is fitted with the whole kidney's delay and transit times, because one voxel is too noisy to estimate
    them.
    """
    fit, fit_frames = function.kidneys[side].fit, function.weights > 0
    signal, mask, tissue_per_s = signals.voxels, signals.inside, function.tissues_per_s[side]
    assert function.curves is not None
    mean_curve = function.curves.kidneys[side]
    # Use the whole kidney's signal scaling, because one voxel's baseline is too noisy to invert the signal equation.
    enhancement = mean_curve - mean_curve[function.baseline].mean()
    rate_per_signal = np.divide(tissue_per_s, enhancement, out=np.zeros(len(enhancement)), where=enhancement != 0)
    sqrt_weights = np.sqrt(function.weights[fit_frames])
    pseudo_inverse = np.linalg.pinv(fit.basis[:, fit_frames].T * sqrt_weights[:, None])
    flow_coefficients = (pseudo_inverse[1] * sqrt_weights * rate_per_signal[fit_frames]).astype(np.float32)
    flows = np.zeros(mask.shape, np.float32)
    flows[mask] = flow_coefficients @ (signal[fit_frames] - signal[function.baseline].mean(axis=0))
    smoothed_mask = np.maximum(ndimage.gaussian_filter(mask.astype(np.float32), FLOW_MAP_SIGMA_VOXELS), 1e-6)
    flows = np.maximum(ndimage.gaussian_filter(flows, FLOW_MAP_SIGMA_VOXELS), 0)[mask] / smoothed_mask[mask]
    return flows * np.float32(60 * fit.flow_per_s / max(flows.mean(), 1e-30))
