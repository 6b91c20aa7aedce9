"""Tracer concentration curves, in mM, sampled at `TIMES_S`. Time 0 is the arrival of the bolus in the aorta."""

import numpy as np
from scipy import signal, special

from renalkit.imaging.bolus import find_curve_arrival_s, select_baseline_frames
from renalkit.measure.curves import Curves
from renalkit.measure.spgr import BLOOD_T1_S, KIDNEY_T1_S, SpgrSequence, interpolate_t1_s
from renalkit.simulate.dce.protocol import MAX_DURATION_S

TIME_STEP_S = 0.25
TIMES_S = np.arange(0, MAX_DURATION_S, TIME_STEP_S)
HAEMATOCRIT = 0.45
RELAXIVITY_PER_MM_S = 4.0
URINE_ENHANCEMENT_THRESHOLD_MM = 0.25  # heuristic limit of visible enhancement, which defines the true transit time
MAX_PLASMA_FRACTION = 0.55  # that of pure blood

CurveSet = tuple[np.ndarray, ...]


def compute_parker_blood_mm(times_s: np.ndarray) -> np.ndarray:
    """Return the population arterial input function of Parker et al. (2006) for 0.1 mmol/kg, in mM."""
    minutes = times_s / 60
    gaussians = ((0.809, 0.17046, 0.0563), (0.330, 0.365, 0.132))
    peaks_mm = sum(
        area / (std * np.sqrt(2 * np.pi)) * np.exp(-((minutes - mean) ** 2) / (2 * std**2))
        for area, mean, std in gaussians
    )
    return peaks_mm + 1.050 * np.exp(-0.1685 * minutes) * special.expit(38.078 * (minutes - 0.483))


def disperse_curve(curve: np.ndarray, transit_s: float, delay_s: float = 0) -> np.ndarray:
    """Return `curve` after a well-mixed compartment with mean transit time `transit_s`, delayed by `delay_s`."""
    decay = np.exp(-TIME_STEP_S / max(transit_s, 1e-3))
    return np.interp(TIMES_S - delay_s, TIMES_S, signal.lfilter([1 - decay], [1, -decay], curve), left=0)


def draw_blood_mm(dose: float, random: np.random.Generator) -> np.ndarray:
    """Draw an arterial blood curve with random circulation and injection rates. `dose` is in units of 0.1 mmol/kg."""
    blood_mm = compute_parker_blood_mm(TIMES_S / random.uniform(0.7, 1.5) + 1) * np.minimum(TIMES_S / 2, 1)
    return dose * random.uniform(0.7, 1.2) * disperse_curve(blood_mm, random.uniform(0.5, 7))


def simulate_organ_mm(
    perfusion: tuple, blood_mm: np.ndarray, log_std: float, random: np.random.Generator
) -> np.ndarray:
    """Simulate the concentration curve of a non-renal tissue.

    Args:
        perfusion: The tissue's `Tissue.perfusion`.
        blood_mm: Arterial blood concentration at `TIMES_S`, in mM.
        log_std: Standard deviation of the logarithm of the random factor on each perfusion parameter.
        random: Random number generator.
    """
    plasma_fraction, transit_s, delay_s, transfer_per_min, interstitium = perfusion * random.lognormal(0, log_std, 5)
    plasma_mm = disperse_curve(blood_mm, transit_s, delay_s) / (1 - HAEMATOCRIT)
    interstitial_mm = disperse_curve(plasma_mm, 60 * interstitium / transfer_per_min) if transfer_per_min else 0
    return min(plasma_fraction, MAX_PLASMA_FRACTION) * plasma_mm + interstitium * interstitial_mm


def simulate_kidney_curves(
    blood_mm: np.ndarray,
    filtration_per_min: float,
    cortex_fraction: float,
    is_obstructed: bool,
    random: np.random.Generator,
) -> CurveSet:
    """Simulate the concentration curves of the cortex and the medulla.

    Plasma is filtered in the cortex, and the filtrate passes through the medulla to the pelvis. Tracer leaves through
    two tubular compartments in series, so the whole kidney does not follow the two-compartment model fitted to it.

    Args:
        blood_mm: Arterial blood concentration at `TIMES_S`, in mM.
        filtration_per_min: GFR divided by the parenchymal volume, in 1/min.
        cortex_fraction: Fraction of the parenchymal volume that is cortex.
        is_obstructed: Whether to draw a prolonged tubular transit time.
        random: Random number generator.
    """
    arterial_mm = blood_mm / (1 - HAEMATOCRIT)
    plasma_fraction = random.uniform(0.1, 0.2) + 0.2 * min(filtration_per_min, 0.4)
    transit_s, delay_s, medulla_plasma_ratio = random.uniform(3, 8), random.uniform(0.3, 2), random.uniform(0.15, 0.6)
    cortical_mm = disperse_curve(arterial_mm, transit_s, delay_s)
    cortex_plasma_fraction = plasma_fraction / (cortex_fraction + medulla_plasma_ratio * (1 - cortex_fraction))
    tubular_s = random.uniform(200, 500) if is_obstructed else random.uniform(120, 260)
    proximal_s = tubular_s * cortex_fraction * random.uniform(0.3, 0.8)
    proximal_mm = disperse_curve(cortical_mm, proximal_s)
    distal_mm = disperse_curve(proximal_mm, tubular_s - proximal_s)
    flow_per_s = filtration_per_min / 60
    # Distal tubules re-enter the cortex, so a fraction of the distal content is cortical.
    distal_content_mm = flow_per_s * (tubular_s - proximal_s) * distal_mm
    distal_cortex_fraction = cortex_fraction * random.uniform(0.3, 0.8)
    cortical_tubules_mm = flow_per_s * proximal_s * proximal_mm + distal_cortex_fraction * distal_content_mm
    cortex_mm = cortex_plasma_fraction * cortical_mm + cortical_tubules_mm / cortex_fraction
    medulla_mm = medulla_plasma_ratio * cortex_plasma_fraction * disperse_curve(cortical_mm, random.uniform(2, 9))
    return cortex_mm, medulla_mm + (1 - distal_cortex_fraction) * distal_content_mm / (1 - cortex_fraction)


def convert_measured_curves_mm(curves: Curves) -> tuple[np.ndarray, dict[int, np.ndarray]] | None:
    """Convert a measured renogram to concentrations at `TIMES_S`.

    Returns:
        The blood curve and the kidney curves by side, in mM. None if the bolus arrival, TR or flip angle is unknown,
        or if any concentration is not finite.
    """
    acquisition = curves.acquisition
    arrival_s = find_curve_arrival_s(curves.times_s, curves.aorta)
    if arrival_s is None or acquisition.tr_s is None or acquisition.flip_deg is None:
        return None
    sequence = SpgrSequence(acquisition.tr_s, acquisition.flip_deg)
    baseline_frames = select_baseline_frames(curves.times_s, arrival_s)

    def convert_signal(values: np.ndarray, t1_table_s: tuple[float, ...]) -> np.ndarray:
        t1_s = interpolate_t1_s(t1_table_s, acquisition.field_t)
        rate_change_per_s = sequence.compute_rate_change_per_s(values / values[baseline_frames].mean(), t1_s)
        return np.interp(TIMES_S + arrival_s - 2, curves.times_s, rate_change_per_s) / RELAXIVITY_PER_MM_S

    blood_mm = convert_signal(curves.aorta, BLOOD_T1_S)
    kidneys_mm = {side: convert_signal(values, KIDNEY_T1_S) for side, values in curves.kidneys.items()}
    return (blood_mm, kidneys_mm) if np.isfinite([blood_mm, *kidneys_mm.values()]).all() else None


def split_measured_kidney(mean_mm: np.ndarray, cortex_fraction: float, random: np.random.Generator) -> CurveSet:
    """Split `mean_mm` into a leading cortex curve and a lagging medulla curve with that volume-weighted mean."""
    medulla_mm = disperse_curve(mean_mm, random.uniform(8, 60), random.uniform(0, 8)) * random.uniform(0.75, 1.25)
    medulla_offset_mm = (medulla_mm - mean_mm) * min(1, 1.2 * cortex_fraction / (1 - cortex_fraction))
    cortex_mm = mean_mm - medulla_offset_mm * (1 - cortex_fraction) / cortex_fraction
    return cortex_mm, mean_mm + medulla_offset_mm


def simulate_urine_curves(
    blood_mm: np.ndarray, filtration_per_min: float, is_obstructed: bool, random: np.random.Generator
) -> CurveSet:
    """Simulate the concentration curves of the calyces, the pelvis and the ureter.

    Args:
        blood_mm: Arterial blood concentration at `TIMES_S`, in mM.
        filtration_per_min: GFR divided by the parenchymal volume, in 1/min.
        is_obstructed: Whether the collecting system is dilated, which dilutes and delays the tracer.
        random: Random number generator.
    """
    ranges_s = ([90, 100, 30], [300, 500, 220]) if is_obstructed else ([70, 20, 5], [170, 70, 35])
    delay_s, mixing_s, pelvis_delay_s = random.uniform(*ranges_s)
    concentration_factor = 60 * filtration_per_min * random.lognormal(0, 0.5)
    calyces_mm = concentration_factor * disperse_curve(blood_mm, mixing_s, delay_s)
    pelvis_mm = disperse_curve(calyces_mm, pelvis_delay_s / 2, pelvis_delay_s)
    return calyces_mm, pelvis_mm, disperse_curve(pelvis_mm, 2, random.uniform(4, 20))


def compute_transit_time_s(blood_mm: np.ndarray, urine_mm: np.ndarray) -> float | None:
    """Return the time from `blood_mm` exceeding 20% of its peak to `urine_mm` exceeding the enhancement threshold.

    Return None if `urine_mm` never exceeds `URINE_ENHANCEMENT_THRESHOLD_MM`.
    """
    if urine_mm.max() <= URINE_ENHANCEMENT_THRESHOLD_MM:
        return None
    onset_index = (urine_mm > URINE_ENHANCEMENT_THRESHOLD_MM).argmax()
    return float(TIMES_S[onset_index] - TIMES_S[(blood_mm > blood_mm.max() / 5).argmax()])
