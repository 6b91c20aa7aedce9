"""Simulated error of a manual outline."""

import numpy as np
from scipy import ndimage

from renalkit.imaging.slice_outline import SliceOutline

# Heuristic values.
CONTOUR_BAND_MM = 2  # base half-width of the band around the contour in which the displacement is normalised
CONTOUR_BAND_DIVISOR = 20  # the half-width also includes the plane's maximum signed distance divided by this
MIN_OUTLINE_PIXELS = 8


def perturb_outline(outline: SliceOutline, error_mm: float, rng: np.random.Generator) -> SliceOutline:
    """Return `outline` displaced by `error_mm`, root mean square, and rasterised again on its own pixels.

    The outline is returned unchanged if at most `MIN_OUTLINE_PIXELS` would remain.
    """
    inside = displace_outline(outline, error_mm, rng).plane.voxels[..., 0] < 0
    return SliceOutline.from_slice(inside, outline.plane.grid, 2, 0) if inside.sum() > MIN_OUTLINE_PIXELS else outline


def displace_outline(
    outline: SliceOutline, error_mm: float, rng: np.random.Generator, sigma_mm: float = 8, bias_sd: float = 0.5
) -> SliceOutline:
    """Add a smooth random field to the signed distances of `outline`.

    Args:
        outline: The exact outline.
        error_mm: Root mean square of the field near the contour.
        rng: Random number generator.
        sigma_mm: Gaussian sigma that smooths the field. The default is heuristic.
        bias_sd: SD of the field's constant component, relative to that of its varying one. The default is heuristic.
    """
    signed_mm, pixel_mm = outline.plane.voxels[..., 0], outline.plane.grid.spacing_mm[:2]
    field = ndimage.gaussian_filter(rng.normal(size=signed_mm.shape), sigma_mm / pixel_mm)
    field = field / field.std() + rng.normal(0, bias_sd)
    field /= np.sqrt(np.mean(field[np.abs(signed_mm) < CONTOUR_BAND_MM + signed_mm.max() / CONTOUR_BAND_DIVISOR] ** 2))
    return SliceOutline(outline.plane.replace_voxels((signed_mm + error_mm * field).astype(np.float32)[..., None]))
