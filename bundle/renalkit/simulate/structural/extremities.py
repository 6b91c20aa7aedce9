"""Heads and legs, which contain no abdominal organ. Sizes are approximate adult values in mm."""

import numpy as np

from renalkit.imaging.geometry import Grid
from renalkit.imaging.random_fields import draw_random_field
from renalkit.simulate.completion import CYLINDER_MM, rasterize_ellipsoid
from renalkit.simulate.shading import Contrast
from renalkit.simulate.tissues import Tissue

# (tissue, centre, semi-axes, amplitude of the folds relative to the semi-axes), outermost first. An ellipsoid that is
# off the midline is repeated on the other side.
HEAD_ELLIPSOIDS = [
    (Tissue.FAT, (0, -10, -130), (62, 62, 130), 0.02),
    (Tissue.FAT, (0, 35, -60), (68, 66, 75), 0.02),
    (Tissue.MUSCLE, (0, 10, -100), (54, 72, 100), 0.25),
    (Tissue.FAT, (0, 0, 15), (80, 100, 78), 0),
    (Tissue.BONE, (0, 0, 15), (75, 95, 73), 0),
    (Tissue.SPINAL_FLUID, (0, 0, 15), (69, 89, 67), 0),
    (Tissue.SPLEEN, (27, 0, 15), (40, 84, 63), 0.07),  # grey matter resembles the spleen in most sequences
    (Tissue.CORD, (27, 0, 15), (29, 66, 46), 0.25),
    (Tissue.SPINAL_FLUID, (12, -4, 16), (8, 36, 13), 0.1),
    (Tissue.SPLEEN, (0, -45, -42), (48, 32, 24), 0.05),
    (Tissue.CORD, (0, -14, -90), (8, 8, 85), 0),
    (Tissue.SPINAL_FLUID, (32, 76, -28), (12, 12, 12), 0),
    (Tissue.AIR, (18, 66, -62), (13, 20, 17), 0.2),
]
LEG_ELLIPSOIDS = [
    (Tissue.FAT, (88, 0, 150), (88, 90, 520), 0.01),
    (Tissue.MUSCLE, (88, 0, 150), (70, 72, 480), 0.09),
    (Tissue.BONE, (95, 15, 0), (15, 15, CYLINDER_MM), 0),
    (Tissue.MARROW, (95, 15, -200), (36, 30, 45), 0.05),
    (Tissue.FAT, (95, 15, 0), (8, 8, CYLINDER_MM), 0),
    (Tissue.VEIN, (62, 10, 0), (5, 5, CYLINDER_MM), 0),
]
HEAD_PROBABILITY = 0.7
FOLD_SCALE_MM = 11


def shade_extremity(grid: Grid, contrast: Contrast, random: np.random.Generator) -> np.ndarray:
    """Return the water signal and fat fraction of a head or of both legs, (2, x, y, z), as `shade_phantom` does."""
    tissues, scale = np.zeros(grid.shape, np.uint8), random.uniform(0.6, 1.1) * random.uniform(0.93, 1.07, 3)
    folds = draw_random_field(grid, FOLD_SCALE_MM, random)
    ellipsoids = HEAD_ELLIPSOIDS if random.random() < HEAD_PROBABILITY else LEG_ELLIPSOIDS
    for tissue, centre_mm, adult_radii_mm, amplitude in ellipsoids:
        radii_mm = scale * adult_radii_mm * random.uniform(0.97, 1.03, 3)
        for sign in (1, -1) if centre_mm[0] else (1,):
            radius = rasterize_ellipsoid(grid, scale * centre_mm * [sign, 1, 1], radii_mm)
            tissues[radius < 1 - amplitude * abs(folds)] = tissue
    signals = contrast.signals.copy()
    signals[Tissue.SPLEEN] = signals[Tissue.CORD] * 1.1 if contrast.is_ct else signals[Tissue.SPLEEN]
    fat = (tissues == Tissue.FAT) & (not contrast.is_ct)
    return np.stack([signals[tissues] * ~fat, fat], dtype=np.float32)
