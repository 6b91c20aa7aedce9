"""Add rigid motion of the whole patient to a series."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from renalkit.imaging.geometry import make_centred_affine, make_rotation_matrix
from renalkit.imaging.image import Image
from renalkit.imaging.trilinear import interpolate


def move_patient(series: Image, shift_mm: ArrayLike, rotation_deg: ArrayLike, fractions: np.ndarray) -> Image:
    """Return `series` with the patient moved. What enters the field of view repeats its edge.

    Args:
        series: A series at rest.
        shift_mm: (3,) translation in RAS.
        rotation_deg: (3,) rotation about the centre of the field.
        fractions: (frames,) fraction of that motion in each frame.
    """
    voxels, centre_mm = series.voxels.astype(np.float32), series.grid.get_bounds_mm().mean(axis=0)
    for frame in np.flatnonzero(fractions):
        transform = make_centred_affine(centre_mm, make_rotation_matrix(np.multiply(rotation_deg, fractions[frame])))
        transform[:3, 3] += np.multiply(shift_mm, fractions[frame])
        voxels[frame] = interpolate(Image(voxels[frame], transform @ series.affine), series.grid)
    return replace(series, voxels=voxels, arrival_s=None, motion=None)
