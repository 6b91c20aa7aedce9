"""Physiology and acquisition parameters of a simulated DCE series."""

from dataclasses import dataclass

import numpy as np

from renalkit.imaging.geometry import AXIAL, CORONAL, LEFT, RIGHT, SIDE_NAMES
from renalkit.utils.errors import require, require_between

MAX_DURATION_S = 1200
MAX_FRAME_INTERVAL_S = 60.0  # up to which `gap_growth` increases the interval
LATE_PHASE_START_S = 120  # from the first frame

# Heuristic probabilities of a drawn protocol, not fitted to data.
ADULT_PROBABILITY = 0.65
CYST_PROBABILITY = 0.25  # at `size` 1, to which it is proportional
HYDRONEPHROSIS_PROBABILITY = 0.5
ABSENT_KIDNEY_PROBABILITY = 0.06  # doubled in a wide-range protocol
CORONAL_PROBABILITY = 0.8
BREATH_HOLD_PROBABILITY = 0.1  # in a wide-range protocol


@dataclass(frozen=True)
class KidneyPhysiology:
    filtration_per_min: float = 0.35  # GFR in mL/min per mL of parenchyma; the default is healthy
    rim_mm: float | None = None  # parenchymal thickness around a dilated pelvis; None for a normal kidney
    cysts: int = 0


@dataclass(frozen=True)
class DceProtocol:
    right: KidneyPhysiology | None = KidneyPhysiology()
    left: KidneyPhysiology | None = KidneyPhysiology()
    size: float = 1.0  # linear body scale: 1 is an adult and 0.4 an infant
    dose: float = 0.5  # in units of 0.1 mmol/kg
    breathing_mm: float = 4.0
    pixel_mm: float = 1.8
    slice_mm: float = 3.0
    coronal: bool = True
    frame_step_s: float = 3.3
    late_step_factor: float = 4.0  # on `frame_step_s` after `LATE_PHASE_START_S`
    arrival_s: float = 18.0
    duration_s: float = 300.0
    tr_s: float = 0.0036
    flip_deg: float = 15.0
    field_t: float = 3.0
    noise: float = 0.06  # standard deviation, as a fraction of the unenhanced kidney signal
    variety: float = 1.0  # scale of the random variation in tissue contrast and artefacts: 1 is realistic
    gap_growth: float = 1.0  # ratio of each late frame interval to the previous one
    fat_signal: float = 0.3  # fraction that remains after suppression; negative if fat is out of phase with water
    inflow_share: float = 0.0  # fraction of the blood at the superior edge of the scan that is unsaturated

    def __post_init__(self) -> None:
        require(bool(self.kidneys), "right and left", None, "at least one kidney")
        limits = {
            "size": (0.3, 1.3),
            "dose": (0, 3),
            "breathing_mm": (0, 30),
            "pixel_mm": (0.5, 8),
            "slice_mm": (1, 12),
            "gap_growth": (1, 2),
            "fat_signal": (-1, 1),
            "inflow_share": (0, 1),
            "frame_step_s": (0.5, 30),
            "late_step_factor": (0.1, 100),
            "duration_s": (20, MAX_DURATION_S),
        }
        for name, (low, high) in limits.items():
            require_between(name, getattr(self, name), low, high)

    @property
    def kidneys(self) -> dict[int, KidneyPhysiology]:
        return {side: kidney for side, kidney in ((RIGHT, self.right), (LEFT, self.left)) if kidney}

    @property
    def slice_axis(self) -> int:
        return CORONAL if self.coronal else AXIAL

    def compute_frame_times_s(self) -> np.ndarray:
        times_s = list(np.arange(0, min(LATE_PHASE_START_S, self.duration_s), self.frame_step_s))
        interval_s = self.frame_step_s * self.late_step_factor
        while times_s[-1] + interval_s < self.duration_s:
            times_s.append(times_s[-1] + interval_s)
            interval_s = max(min(interval_s * self.gap_growth, MAX_FRAME_INTERVAL_S), interval_s)
        return np.array(times_s)


def draw_dce_protocol(random: np.random.Generator, *, wide: bool = False, size: float | None = None) -> DceProtocol:
    """Draw a random protocol.

    Args:
        random: Random number generator.
        wide: If True, draw from ranges far wider than clinical practice, for training.
        size: Linear body scale, where 1 is an adult. Drawn at random if None.
    """

    def draw_uniform(realistic_range: tuple[float, float], wide_range: tuple[float, float]) -> float:
        return float(random.uniform(*(wide_range if wide else realistic_range)))

    size = size or random.uniform(*((0.85, 1.1) if random.random() < ADULT_PROBABILITY else (0.4, 0.85)))
    kidneys: dict[str, KidneyPhysiology | None] = {}
    for name in SIDE_NAMES.values():
        rim_mm = float(np.exp(random.uniform(np.log(2.4 if wide else 3), np.log(max(13 * size, 4)))))
        filtration_per_min = draw_uniform((0.08, 0.5), (0.0, 0.6))
        cyst_count = int(random.integers(1, 4)) if random.random() < CYST_PROBABILITY * size else 0
        is_dilated = random.random() < HYDRONEPHROSIS_PROBABILITY
        kidneys[name] = KidneyPhysiology(filtration_per_min, rim_mm if is_dilated else None, cyst_count)
    if random.random() < ABSENT_KIDNEY_PROBABILITY * (2 if wide else 1):
        kidneys[str(random.choice(list(kidneys)))] = None
    durations_s = random.uniform(30, 150), draw_uniform((220, 380), (150, 400)), random.uniform(600, 930)
    duration_s = float(random.choice(durations_s, p=[0.25, 0.65, 0.1] if wide else [0, 0.65, 0.35]))
    coronal, arrival_s = bool(random.random() < CORONAL_PROBABILITY), draw_uniform((14, 30), (7, 35))
    fat_signals = random.uniform(0.1, 0.4), random.uniform(0.6, 1), -random.uniform(0.3, 1)
    is_breath_hold = wide and random.random() < BREATH_HOLD_PROBABILITY
    return DceProtocol(
        right=kidneys["right"],
        left=kidneys["left"],
        size=size,
        dose=float(np.exp(draw_uniform((np.log(0.2), 0), (np.log(0.07), 0.3)))),
        breathing_mm=draw_uniform((0, 10), (0, 24 if random.random() < 0.2 else 12)) * size,
        pixel_mm=draw_uniform((1.25, 2.0), (1.3, 3.0)) * max(size, 0.7),
        slice_mm=draw_uniform((2.5, 3.5), (2.0, 9 if random.random() < 0.15 else 5)) * max(size, 0.8),
        coronal=coronal,
        frame_step_s=draw_uniform((2.5, 4.5), (9, 18) if is_breath_hold else (3, 9)),
        late_step_factor=draw_uniform((3, 4), (2, 4)),
        arrival_s=arrival_s + 15 * is_breath_hold,
        duration_s=max(duration_s, arrival_s + (70 if is_breath_hold else 20)),
        tr_s=draw_uniform((0.003, 0.005), (0.002, 0.006)),
        flip_deg=draw_uniform((12, 22), (8, 30)),
        field_t=float(random.choice([1.5, 3.0])),
        noise=draw_uniform((0.03, 0.12), (0.01, 0.25)),
        variety=draw_uniform((1, 1), (0.5, 2.5)),
        gap_growth=float(random.uniform(1.08, 1.25)) if duration_s > 400 else 1.0,
        fat_signal=float(random.choice(fat_signals, p=[0.45, 0.25, 0.3])),
        inflow_share=draw_uniform((0, 0.04), (0, 0.15)) * (1 if coronal else 3),
    )
