"""The spoiled gradient-echo signal equation and its inverse."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from renalkit.utils.errors import InputError

FIELDS_T = (1.0, 1.5, 3.0)
BLOOD_T1_S = (1.38, 1.44, 1.63)  # at each of FIELDS_T, as tabulated in dcmri
KIDNEY_T1_S = (1.02, 1.15, 1.54)  # at each of FIELDS_T, as tabulated in dcmri
FIELD_TOLERANCE = 0.06  # relative; scanners report their true field, such as 2.89 T for a nominal 3 T


@dataclass(frozen=True)
class SpgrSequence:
    tr_s: float
    flip_deg: float

    def compute_signal(self, rate_per_s: ArrayLike) -> np.ndarray:
        """Return the steady-state signal, per unit magnetisation, of tissue whose 1/T1 is `rate_per_s`."""
        decay, flip_rad = np.exp(-self.tr_s * np.asarray(rate_per_s)), np.radians(self.flip_deg)
        return np.sin(flip_rad) * (1 - decay) / (1 - np.cos(flip_rad) * decay)

    def compute_max_ratio(self, t1_s: float) -> float:
        """Return the upper bound, over all concentrations, of the ratio of signal to precontrast signal."""
        return float(np.sin(np.radians(self.flip_deg)) / self.compute_signal(1 / t1_s))

    def compute_rate_change_per_s(self, signal_ratio: ArrayLike, t1_s: float) -> np.ndarray:
        """Return the increase in 1/T1 (relaxivity times concentration) that multiplies the signal by `signal_ratio`.

        The result is NaN where `signal_ratio` is not attainable at any concentration.
        """
        flip_rad = np.radians(self.flip_deg)
        saturation = np.asarray(signal_ratio) * (self.compute_signal(1 / t1_s) / np.sin(flip_rad))
        with np.errstate(invalid="ignore", divide="ignore"):
            decay = np.where(saturation < 1, (1 - saturation) / (1 - np.cos(flip_rad) * saturation), np.nan)
            return -np.log(decay) / self.tr_s - 1 / t1_s


def get_blood_t1_table_s(haematocrit: float) -> tuple[float, ...]:
    """Return the T1 of blood at each of `FIELDS_T`.

    At 3 T, 1/T1 = 0.52 x haematocrit + 0.38 per second, as in dcmri, which has no such relation for lower fields.
    """
    return (*BLOOD_T1_S[:2], 1 / (0.52 * haematocrit + 0.38))


def interpolate_t1_s(table_s: tuple[float, ...], field_t: float | None) -> float:
    if field_t is None:
        raise InputError("The field strength is unknown, so T1 is too. Give field_t, or blood_t1_s and kidney_t1_s.")
    if not FIELDS_T[0] * (1 - FIELD_TOLERANCE) <= field_t <= FIELDS_T[-1] * (1 + FIELD_TOLERANCE):
        raise InputError(f"T1 is tabulated from 1 to 3 T, not at {field_t:g} T. Give blood_t1_s and kidney_t1_s.")
    return float(np.interp(field_t, FIELDS_T, table_s))
