"""An analytic polycystic kidney on T2, whose cysts are given spheres."""

import numpy as np
from scipy import ndimage

from renalkit import Image
from renalkit.imaging.geometry import Grid, make_rotation_matrix
from renalkit.imaging.substructures import Part

RADII_MM = np.array([38, 32, 55])
# (x, y, z, radius) in mm. The first two touch, and the last has its centre outside the kidney.
CYSTS_MM = [(-8, 0, 22, 14), (15, 3, 24, 11), (0, -8, -10, 12), (-12, 12, -30, 7), (14, 10, -4, 4), (36, 0, -30, 16)]
GRID = Grid.from_box((8, 1, -2), (140, 110, 160), (70, 44, 50))


def render_kidney(cysts_mm=CYSTS_MM, scale=1.0, angles_deg=(0, 0, 0), shift_mm=(0, 0, 0), seed=0):
    """Return the scan, mask and parts of a right kidney that is scaled, rotated and shifted, in that order."""
    points_mm = np.stack(np.broadcast_arrays(*GRID.get_coordinates_mm()), axis=-1)
    points_mm = (points_mm - shift_mm) @ make_rotation_matrix(angles_deg) / scale
    distances_mm = np.sort([np.linalg.norm(points_mm - cyst[:3], axis=-1) - cyst[3] for cyst in cysts_mm], axis=0)
    surface_mm = np.minimum((np.linalg.norm(points_mm / RADII_MM, axis=-1) - 1) * RADII_MM.mean(), distances_mm[0])
    kidney, fluid = (np.clip(0.5 - signed_mm / 3, 0, 1) for signed_mm in (surface_mm, distances_mm[0]))
    septa = np.clip(1 - (distances_mm[1] - distances_mm[0]) / 4, 0, 1)
    voxels = ndimage.gaussian_filter(100 + 200 * kidney + 600 * fluid * (1 - 0.6 * septa), 0.4)
    voxels = voxels * np.exp(points_mm[..., 0] / 900 * seed) + np.random.default_rng(seed).normal(0, 10, GRID.shape)
    parts = np.select([fluid > 0.5, kidney > 0.5], [Part.CYST, Part.PARENCHYMA]).astype(np.uint8)
    return [Image(values, GRID.affine) for values in (voxels.astype(np.float32), (parts > 0).astype(np.uint8), parts)]
