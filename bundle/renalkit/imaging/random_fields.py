"""Fast generation of smooth random fields on grids aligned with the world axes."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from renalkit.imaging.geometry import Grid
from renalkit.imaging.resample import apply_along_axes

KERNEL_WIDTH_SAMPLES = 0.85  # heuristic distance at which the Gaussian smoothing kernel falls to 1/e
MIN_KERNEL_WEIGHT = 1e-4  # smaller weights are zeroed: they would be denormal in float32, which is very slow
NORMAL_QUANTILES = special.ndtri((np.arange(2**16) + 0.5) / 2**16).astype(np.float32)


def draw_white_noise(shape: Sequence[int], random: np.random.Generator, std: float = 1) -> np.ndarray:
    """Draw float32 Gaussian noise by inverse transform sampling, which is four times as fast as NumPy's method."""
    size = math.prod(shape)
    noise = NORMAL_QUANTILES.take(random.bit_generator.random_raw(size // 4 + 1).view(np.uint16)[:size], mode="wrap")
    return np.multiply(noise, np.float32(std), out=noise).reshape(shape)


def draw_random_field(grid: Grid, scale_mm: ArrayLike, random: np.random.Generator) -> np.ndarray:
    """Draw smooth Gaussian noise of unit variance on `grid`, with a feature size of about `scale_mm`."""
    matrices = []
    for size, step in zip(grid.shape, np.minimum(grid.spacing_mm / scale_mm, 1), strict=True):
        positions = 1 + random.random() + step * np.arange(size)
        weights = np.exp(-(((positions[:, None] - np.arange(int(positions[-1]) + 3)) / KERNEL_WIDTH_SAMPLES) ** 2))
        matrices.append(weights * (weights > MIN_KERNEL_WEIGHT) / np.linalg.norm(weights, axis=1, keepdims=True))
    return apply_along_axes(draw_white_noise([matrix.shape[1] for matrix in matrices], random), matrices)


def draw_tube_field(grid: Grid, scale_mm: float, random: np.random.Generator) -> np.ndarray:
    """Draw the magnitude of two random fields. Their common zeros are curves, so a threshold gives winding tubes."""
    return np.sqrt(draw_random_field(grid, scale_mm, random) ** 2 + draw_random_field(grid, scale_mm, random) ** 2)


def draw_unit_vector(mean: ArrayLike, std: ArrayLike, random: np.random.Generator) -> np.ndarray:
    vector = mean + std * random.standard_normal(3)  # type: ignore[operator]
    return vector / np.linalg.norm(vector)


def draw_log_uniform(low: float, high: float, random: np.random.Generator) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))
