"""Tissue signals of a random CT phase or MR sequence. The random ranges are heuristic, not fitted to data."""

import numpy as np

from renalkit.imaging.random_fields import draw_log_uniform
from renalkit.simulate.shading import Contrast
from renalkit.simulate.tissues import ENHANCEMENT_HU, SEQUENCE_NAMES, UNENHANCED_HU, URINARY_TRACT, WINDOW_HU, Tissue

# Probability of each contrast in training. "random" is not physical, and represents all other sequences.
CONTRAST_PROBABILITIES = {"ct": 0.33, "random": 0.06, "t2_bright_fat": 0.12, "dixon_fat": 0.02}
CONTRAST_PROBABILITIES |= zip(SEQUENCE_NAMES, (0.18, 0.07, 0.05, 0.09, 0.04, 0.04), strict=True)
FAT_SUPPRESSION_PROBABILITIES = {"t2": 0.6, "t2_fast": 0.65, "t1_enhanced": 0.85, "inversion": 0.1}  # otherwise 0.3
OPPOSED_PHASE_PROBABILITIES = {"balanced": 0.8, "t1": 0.4, "t1_enhanced": 0.3, "random": 0.3}  # otherwise 0
BRIGHT_LIVER_VESSEL_PROBABILITY = 0.6  # on T2
EXCRETORY_PROBABILITY = 0.12  # that the urine contains contrast agent, on an enhanced CT
CLIPPED_CT_PROBABILITY = 0.3  # that air is stored at the lower limit of a window
FLUIDS = [Tissue.SPINAL_FLUID, Tissue.BILE, Tissue.BOWEL_FLUID, Tissue.URINE, Tissue.CYST]  # with correlated signals
UNENHANCING_TISSUES = [Tissue.AIR, Tissue.FAT, Tissue.BONE, Tissue.MARROW, Tissue.DISC, Tissue.MUSCLE]


def draw_contrast(random: np.random.Generator, name: str | None = None) -> Contrast:
    """Draw tissue signals for `name`, a key of `CONTRAST_PROBABILITIES`. If `name` is None, it is drawn too."""
    name = name or str(random.choice(list(CONTRAST_PROBABILITIES), p=list(CONTRAST_PROBABILITIES.values())))
    if name == "t2_bright_fat":
        contrast = _draw_mri_contrast(str(random.choice(["t2", "t2_fast"])), random)
        return _add_fat(contrast, contrast.signals[Tissue.CYST] * random.uniform(0.55, 1.15), random)
    if name == "dixon_fat":
        contrast, gain = _draw_mri_contrast("t1", random), np.float32(draw_log_uniform(0.03, 0.25, random))
        return _add_fat(
            Contrast(False, gain * contrast.signals, gain * contrast.slopes, contrast.texture_stds / 3), 0.6, random
        )
    if name != "ct":
        return _draw_mri_contrast(name, random)
    phase_gain = random.choice([1, random.uniform(0.5, 1.4), random.uniform(0, 0.25)], p=[0.42, 0.33, 0.25])
    contrast = draw_ct_contrast(phase_gain, random)
    contrast.signals[Tissue.AIR] = WINDOW_HU[0] if random.random() < CLIPPED_CT_PROBABILITY else Tissue.AIR.hu[0]
    if random.random() < EXCRETORY_PROBABILITY and phase_gain >= 0.5:
        contrast.signals[URINARY_TRACT] = random.uniform(120, 700)
    return contrast


def draw_ct_contrast(phase_gain: float, random: np.random.Generator) -> Contrast:
    """Draw CT intensities. `phase_gain` is 0 for an unenhanced scan and 1 for the source anatomy's enhancement."""
    gains = phase_gain * np.exp(random.normal(0, 0.03 if phase_gain == 1 else 0.22, len(Tissue)))
    gains[UNENHANCING_TISSUES] = 1
    gains[Tissue.BOWEL] = random.uniform(min(phase_gain, 1), 1.2)
    gains[Tissue.MEDULLA] = gains[Tissue.CORTEX] * random.uniform(0.4, 1.4)
    gains[Tissue.TUMOUR] = gains[Tissue.CORTEX] * random.uniform(0.4, 1.9)
    hu = UNENHANCED_HU + ENHANCEMENT_HU * gains + random.normal(0, 5, len(Tissue))
    hu[Tissue.ORAL_CONTRAST] = random.uniform(110, 450)  # from about the kidney's intensity to above the window
    hu[URINARY_TRACT] = hu[Tissue.URINE]
    texture_stds = random.uniform(0, 7, len(Tissue))
    texture_stds[[Tissue.ORAL_CONTRAST, Tissue.STOOL]] = 20
    texture_stds[Tissue.TUMOUR] *= 0.5 + 2.5 * phase_gain
    return Contrast(True, hu.astype("f4"), gains.astype("f4"), texture_stds.astype("f4"))


def _add_fat(contrast: Contrast, fat_signal: float, random: np.random.Generator) -> Contrast:
    """Return `contrast` with unsuppressed fat, some of which is in the marrow."""
    contrast.signals[Tissue.FAT] = fat_signal
    contrast.signals[Tissue.MARROW] += fat_signal * random.uniform(0.05, 0.45)
    return contrast._replace(fat_signal=float(fat_signal))


def _draw_mri_contrast(name: str, random: np.random.Generator) -> Contrast:
    if name == "random":
        signals = random.uniform(0.03, 1, len(Tissue))
    else:
        signals = np.array([tissue.signals[SEQUENCE_NAMES.index(name)] for tissue in Tissue], float)
        log_gains = random.normal(0, random.uniform(0.12, 0.35), len(Tissue))
        log_gains[Tissue.MEDULLA] = log_gains[Tissue.CORTEX] + random.normal(0, 0.13)
        log_gains[FLUIDS] = log_gains[FLUIDS] / 2 + random.normal(0, 0.15)
        # The exponent models echo time: a long one attenuates almost everything except fluid.
        signals = (signals * np.exp(log_gains)) ** random.uniform(0.75, 1.6 if name == "t2" else 1.25)
    signals[Tissue.AIR], signals[URINARY_TRACT] = 0, signals[Tissue.URINE]
    slopes = signals * random.normal(0, 0.35, len(Tissue))
    # The liver's texture is its vessels, whose signal may be far above or below that of the liver.
    slopes[Tissue.LIVER] = np.clip(2 * (signals[Tissue.VEIN] - signals[Tissue.LIVER]), -0.4, 0.6)
    if name.startswith("t2") and random.random() < BRIGHT_LIVER_VESSEL_PROBABILITY:
        slopes[Tissue.LIVER] += random.uniform(0, 0.6)
    texture_stds = signals * random.uniform(0, 0.1, len(Tissue))
    texture_stds[[Tissue.BOWEL, Tissue.BOWEL_FLUID, Tissue.STOOL, Tissue.CYST, Tissue.TUMOUR]] *= [3, 3, 7, 1 / 3, 3]
    # Without suppression, a low flip angle or a long TR still reduces the contrast between fat and other tissues.
    is_suppressed = random.random() < FAT_SUPPRESSION_PROBABILITIES.get(name, 0.3)
    fat_gain = draw_log_uniform(0.04, 0.3, random) if is_suppressed else min(random.uniform(0.45, 1.4), 1)
    fat_gain *= -1 if random.random() < OPPOSED_PHASE_PROBABILITIES.get(name, 0) else 1
    fat_signal = float(fat_gain * signals[Tissue.FAT])
    return Contrast(False, signals.astype("f4"), slopes.astype("f4"), texture_stds.astype("f4"), fat_signal)
