"""The tissue types of a simulated abdomen, with their properties on CT, structural MRI and DCE-MRI."""

from enum import IntEnum
from typing import Self

import numpy as np

SEQUENCE_NAMES = ("t2", "t2_fast", "balanced", "t1", "t1_enhanced", "inversion")  # the order of `Tissue.signals`
WINDOW_HU = (-125.0, 275.0)  # the range in which an anatomy stores CT intensities
MIN_SOFT_TISSUE_HU = -30.0  # above this, a voxel contains more soft tissue than fat


class Tissue(IntEnum):
    """A tissue type. Its properties are nominal values that were not fitted to data, and each simulation perturbs them.

    Attributes:
        hu: The unenhanced CT intensity and the portal-venous enhancement, in HU.
        signals: The MR signal for each of `SEQUENCE_NAMES`, in arbitrary units, without fat suppression.
        t1_s: The pre-contrast T1.
        perfusion: The plasma volume fraction, plasma transit time in s, delay in s, transfer rate into the interstitium
            in 1/min, and interstitial volume fraction. Empty if the tissue does not enhance or has a separate model.
    """

    hu: tuple[float, ...]
    signals: tuple[float, ...]
    t1_s: float
    perfusion: tuple[float, ...]

    def __new__(cls, hu: tuple, signals: tuple, t1_s: float, perfusion: tuple = ()) -> Self:
        member = int.__new__(cls, len(cls.__members__))
        member._value_ = int(member)
        member.hu, member.signals, member.t1_s, member.perfusion = hu, signals, t1_s, perfusion
        return member

    AIR = (-1000, 0), (0, 0, 0, 0, 0, 0), 1
    FAT = (-100, 0), (0.7, 0.9, 0.9, 1.0, 0.7, 1.0), 0.38, (0.005, 15, 6, 0.015, 0.05)
    MUSCLE = (45, 12), (0.1, 0.2, 0.17, 0.33, 0.3, 0.12), 1.2, (0.015, 15, 6, 0.05, 0.12)
    BONE = (275, 0), (0.04, 0.08, 0.06, 0.12, 0.1, 0.05), 3
    MARROW = (180, 10), (0.14, 0.25, 0.17, 0.33, 0.25, 0.15), 0.9, (0.04, 15, 4, 0.1, 0.1)
    DISC = (85, 0), (0.35, 0.5, 0.35, 0.3, 0.25, 0.08), 1.1
    SPINAL_FLUID = (15, 0), (0.85, 1.1, 0.9, 0.15, 0.12, 0.2), 3.5
    CORD = (35, 5), (0.25, 0.45, 0.3, 0.35, 0.3, 0.15), 1
    LIVER = (55, 55), (0.14, 0.3, 0.27, 0.48, 0.6, 0.33), 0.75, (0.22, 22, 12, 0.1, 0.08)
    SPLEEN = (45, 75), (0.3, 0.65, 0.42, 0.36, 0.7, 0.06), 1.25, (0.27, 9, 2, 0.15, 0.08)
    PANCREAS = (40, 50), (0.18, 0.35, 0.3, 0.48, 0.6, 0.3), 0.72, (0.18, 7, 2, 0.4, 0.15)
    ARTERY = (40, 130), (0.08, 0.2, 0.75, 0.3, 0.95, 0.1), 1.6
    VEIN = (40, 95), (0.15, 0.35, 0.65, 0.28, 0.75, 0.08), 1.55, (0.5, 10, 9, 0, 1)
    BILE = (12, 0), (0.85, 1.1, 0.85, 0.25, 0.18, 0.18), 2
    BOWEL = (35, 50), (0.2, 0.4, 0.3, 0.36, 0.5, 0.14), 1.1, (0.1, 9, 3, 0.3, 0.2)
    BOWEL_FLUID = (15, 0), (0.7, 1.0, 0.8, 0.2, 0.18, 0.16), 2.5
    ORAL_CONTRAST = (280, 0), (0.7, 1.0, 0.8, 0.2, 0.18, 0.16), 2.5
    STOOL = (0, 0), (0.12, 0.22, 0.15, 0.28, 0.25, 0.2), 1
    CORTEX = (33, 140), (0.33, 0.75, 0.48, 0.38, 0.85, 0.15), 1.1
    MEDULLA = (30, 105), (0.35, 0.8, 0.52, 0.3, 0.6, 0.04), 1.4
    CYST = (10, 2), (0.95, 1.2, 0.95, 0.17, 0.14, 0.2), 2.8
    HAEMORRHAGE = (60, 0), (0.25, 0.4, 0.45, 0.65, 0.5, 0.55), 0.7
    CYST_WALL = (28, 30), (0.14, 0.3, 0.22, 0.33, 0.45, 0.1), 1.2
    # Urine. The last three differ from the first only in when the contrast agent reaches them.
    URINE = (8, 0), (0.9, 1.1, 0.95, 0.15, 0.2, 0.2), 3
    CALYX = URINE
    PELVIS = URINE
    URETER = URINE
    HEART = (40, 130), (0.1, 0.25, 0.75, 0.3, 0.95, 0.1), 1.6, (0.55, 2, 0, 0, 1)  # and every artery but the aorta
    TUMOUR = (36, 65), (0.27, 0.58, 0.42, 0.32, 0.58, 0.1), 1.3


TISSUE_COUNT = len(Tissue)
URINARY_TRACT = [Tissue.CALYX, Tissue.PELVIS, Tissue.URETER]
UNENHANCED_HU, ENHANCEMENT_HU = np.array([tissue.hu for tissue in Tissue], np.float32).T
