"""A procedural anatomy: two ellipsoidal kidneys, around which every other structure is synthesized."""

from functools import lru_cache

import numpy as np

from renalkit.imaging.geometry import LEFT, RIGHT, Grid, make_rotation_matrix
from renalkit.imaging.image import Image
from renalkit.imaging.random_fields import draw_random_field
from renalkit.simulate.anatomy import Anatomy
from renalkit.simulate.completion import AORTA_POSITION_MM, CYLINDER_MM, rasterize_ellipsoid
from renalkit.simulate.from_labels import build_anatomy_from_labels

GRID = Grid.from_bounds([(-130, -65, -100), (130, 40, 90)], 2)
HORSESHOE_GRID = Grid.from_bounds([(-130, -65, -130), (130, 80, 90)], 2)
AORTA_GRID = Grid.from_bounds([(-30, 0, -400), (10, 40, 200)], 2)
# (mean, maximum deviation) of the right kidney's geometry. These are approximate adult values, not fitted to data.
KIDNEY_GEOMETRY = (
    ((71, -13, -13), (6, 7, 15)),  # centre in mm
    ((32, 26.5, 58.5), (3, 3, 6)),  # semi-axes in mm
    ((14, -13, -30), (10, 9, 15)),  # rotation in degrees
    ((0.65, 0.36, 0.42), 0.06),  # semi-axes of the sinus, relative to the kidney's
)
LEFT_KIDNEY_ELEVATION_MM = 16
# A horseshoe kidney's lower poles converge, and join in front of the aorta. Its hila face forwards.
HORSESHOE_GEOMETRY = (((60, 4, -30), 7), ((29, 26, 62), (3, 3, 7)), ((-10, 22, -65), 9), ((0.6, 0.36, 0.45), 0.06))
ISTHMUS_GEOMETRY = (((0, 38, -62), (8, 3, 6)), ((56, 12, 19), (4, 4, 6)))  # centre and semi-axes in mm
ISTHMUS_CURVATURE_PER_MM = 0.006  # its ends lie behind and above its middle


@lru_cache(maxsize=4)
def generate_procedural_anatomy(seed: int) -> Anatomy:
    label = _draw_kidneys(GRID, KIDNEY_GEOMETRY, np.random.default_rng([seed, 5]))
    return build_anatomy_from_labels(label, {}, label, seed)


def generate_horseshoe_anatomy(seed: int) -> Anatomy:
    random = np.random.default_rng([seed, 6])
    label = _draw_kidneys(HORSESHOE_GRID, HORSESHOE_GEOMETRY, random)
    centre_mm, radii_mm = (mean + random.uniform(-1, 1, 3) * deviation for mean, deviation in ISTHMUS_GEOMETRY)
    x_mm, y_mm, z_mm = (
        axis_mm - mean_mm for axis_mm, mean_mm in zip(HORSESHOE_GRID.get_coordinates_mm(), centre_mm, strict=True)
    )
    bend_mm = ISTHMUS_CURVATURE_PER_MM * x_mm**2
    radius = np.hypot(np.hypot(x_mm / radii_mm[0], (y_mm + bend_mm) / radii_mm[1]), (z_mm - bend_mm / 2) / radii_mm[2])
    np.copyto(label.voxels, np.where(x_mm + centre_mm[0] > 0, RIGHT, LEFT).astype(np.uint8), where=radius < 1)
    # The aorta fixes the position of the spine, which the displaced kidneys would not.
    aorta = rasterize_ellipsoid(AORTA_GRID, (*AORTA_POSITION_MM, 0), (9, 9, CYLINDER_MM)) < 1
    return build_anatomy_from_labels(Image(aorta.astype(np.uint8), AORTA_GRID.affine), {1: "aorta"}, label, seed)


def _draw_kidneys(grid: Grid, geometry: tuple, random: np.random.Generator) -> Image:
    label, noise = Image(np.zeros(grid.shape, np.uint8), grid.affine), draw_random_field(grid, 30, random)
    for side, sign in ((RIGHT, 1), (LEFT, -1)):
        values = [mean + random.uniform(-1, 1, 3) * deviation for mean, deviation in geometry]
        centre_mm, radii_mm, rotation_deg, sinus_radii = values
        centre_mm = centre_mm * [sign, 1, 1] + [0, 0, LEFT_KIDNEY_ELEVATION_MM * (side == LEFT)]
        axes = make_rotation_matrix(rotation_deg * [1, sign, sign])
        sinus_centre_mm = centre_mm - 0.55 * sign * radii_mm[0] * axes[:, 0]
        sinus = rasterize_ellipsoid(grid, sinus_centre_mm, radii_mm * sinus_radii, axes)
        kidney = rasterize_ellipsoid(grid, centre_mm, radii_mm, axes)
        label.voxels[(kidney + 0.025 * noise < 1) & (sinus + 0.1 * noise > 1)] = side
    return label
