"""The spatial maps and time curves of a DCE series. The random ranges are heuristic, not fitted to data."""

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import AXIAL, Grid
from renalkit.measure.spgr import BLOOD_T1_S, KIDNEY_T1_S, SpgrSequence, interpolate_t1_s
from renalkit.simulate.dce import tracer
from renalkit.simulate.dce.protocol import DceProtocol
from renalkit.simulate.phantom import BACKGROUND_HU, CONTENT, CORTEX, MEDULLA, Phantom
from renalkit.simulate.shading import Contrast, shade_phantom
from renalkit.simulate.subject import Subject
from renalkit.simulate.tissues import URINARY_TRACT, Tissue

T2_STAR_HALF_SIGNAL_MM = 45.0  # concentration at which T2* decay halves the signal; only urine attains it
INFLOW_DECAY_LENGTH_MM = 30.0  # of the unsaturated fraction of inflowing blood
MAX_FRAME_WINDOW_S = 4
TISSUE_LOG_STD = 0.15  # of T1 and proton density, at `variety` 1
# These have no texture or density variation: the true GFR holds only if their signal follows the signal equation.
QUANTITATIVE_TISSUES = [Tissue.ARTERY, Tissue.CORTEX, Tissue.MEDULLA]


def compose_signals(
    phantom: Phantom,
    subject: Subject,
    grid: Grid,
    protocol: DceProtocol,
    blood_mm: np.ndarray,
    renal_mm: dict[tuple[int, Tissue], np.ndarray],
    random: np.random.Generator,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (flat spatial map, signal in each frame) pairs, relative to unenhanced kidney. The baseline is first.

    Args:
        phantom: The rendering of `subject` on `grid`.
        subject: The simulated patient.
        grid: The phantom's grid.
        protocol: Acquisition parameters.
        blood_mm: The arterial blood concentration at `tracer.TIMES_S`, in mM.
        renal_mm: The concentration in the cortex, medulla and urinary tract, by (side, tissue).
        random: Random number generator.
    """
    sequence, log_std = SpgrSequence(protocol.tr_s, protocol.flip_deg), TISSUE_LOG_STD * protocol.variety
    kidney_t1_s, t1_s = interpolate_t1_s(KIDNEY_T1_S, protocol.field_t), _draw_t1_s(protocol, random)
    densities = random.lognormal(0, log_std, len(Tissue))
    densities[[Tissue.AIR, Tissue.FAT]], densities[QUANTITATIVE_TISSUES + URINARY_TRACT] = (0, protocol.fat_signal), 1
    densities /= sequence.compute_signal(1 / kidney_t1_s)
    baselines = (densities * sequence.compute_signal(1 / t1_s)).astype(np.float32)
    is_textured = ~np.isin(list(Tissue), QUANTITATIVE_TISSUES)
    slopes, texture_stds = (baselines * is_textured * gain for gain in (random.uniform(-0.3, 0.5), 0.2 * log_std))
    water, fat = shade_phantom(phantom, subject, grid, Contrast(False, baselines, slopes, texture_stds)).reshape(2, -1)
    layers, times_s = phantom.layers, protocol.compute_frame_times_s()

    def compute_enhancement(tissue: Tissue, concentration_mm: np.ndarray) -> np.ndarray:
        concentration_mm = np.maximum(concentration_mm, 0)
        signal = sequence.compute_signal(1 / t1_s[tissue] + tracer.RELAXIVITY_PER_MM_S * concentration_mm)
        signal /= 1 + (concentration_mm / T2_STAR_HALF_SIGNAL_MM) ** 2
        # A frame averages the signal over its acquisition window.
        window = int(min(protocol.frame_step_s, MAX_FRAME_WINDOW_S) / tracer.TIME_STEP_S)
        enhancement = densities[tissue] * ndimage.uniform_filter1d(signal, window) - baselines[tissue]
        return np.interp(times_s - protocol.arrival_s, tracer.TIMES_S, enhancement, left=0)

    background = 1 - layers[: CONTENT + 1].sum(axis=0) - fat
    aorta, aorta_curve = background * (phantom.tissues == Tissue.ARTERY), compute_enhancement(Tissue.ARTERY, blood_mm)
    inflow_mm = float(grid.get_bounds_mm()[1, AXIAL]) - grid.get_coordinates_mm()[AXIAL]
    inflow = aorta.reshape(grid.shape) * (protocol.inflow_share * np.exp(-inflow_mm / INFLOW_DECAY_LENGTH_MM))
    unsaturated = densities[Tissue.ARTERY] * np.sin(np.radians(protocol.flip_deg)) - baselines[Tissue.ARTERY]
    components = [(water + baselines[Tissue.FAT] * fat, np.ones(len(times_s))), (aorta, aorta_curve)]
    components.append((inflow, unsaturated - aorta_curve))
    texture = np.clip((layers[BACKGROUND_HU] - subject.anatomy.typical_hu[phantom.tissues]) / 100, -0.6, 0.6)
    background *= 1 + random.uniform(0, 1) * texture
    for tissue in filter(lambda tissue: tissue.perfusion, Tissue):
        curve = compute_enhancement(tissue, tracer.simulate_organ_mm(tissue.perfusion, blood_mm, 2 * log_std, random))
        components.append((fat if tissue == Tissue.FAT else background * (phantom.tissues == tissue), curve))
    for (side, tissue), concentration_mm in renal_mm.items():
        components.append((get_renal_fraction(phantom, side, tissue), compute_enhancement(tissue, concentration_mm)))
    return components


def get_renal_fraction(phantom: Phantom, side: int, tissue: Tissue) -> np.ndarray:
    """Return the flat volume fraction of the cortex, the medulla or a part of the urinary tract, on `side`."""
    if tissue in URINARY_TRACT:
        return phantom.layers[CONTENT] * ((phantom.sides == side) & (phantom.contents == tissue))
    return phantom.layers[CORTEX if tissue == Tissue.CORTEX else MEDULLA] * (phantom.sides == side)


def _draw_t1_s(protocol: DceProtocol, random: np.random.Generator) -> np.ndarray:
    t1_s = [tissue.t1_s for tissue in Tissue] * random.lognormal(0, TISSUE_LOG_STD * protocol.variety, len(Tissue))
    kidney_t1_s = interpolate_t1_s(KIDNEY_T1_S, protocol.field_t) * random.lognormal(0, 0.05 * protocol.variety)
    t1_s[[Tissue.CORTEX, Tissue.MEDULLA]] = kidney_t1_s * (1 + random.uniform(0.1, 0.4) * np.array([-0.3, 0.7]))
    t1_s[Tissue.ARTERY], t1_s[URINARY_TRACT] = interpolate_t1_s(BLOOD_T1_S, protocol.field_t), t1_s[Tissue.URINE]
    return t1_s
