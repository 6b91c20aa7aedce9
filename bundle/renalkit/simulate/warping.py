"""Resampling of a subject's anatomy, and of a fixed noise pattern, onto a grid in scanner coordinates."""

from functools import cache

import numpy as np
from scipy import fft, ndimage

from renalkit.imaging.geometry import Grid
from renalkit.imaging.trilinear import warp_bytes
from renalkit.simulate.anatomy import DISTANCE_STEP_MM
from renalkit.simulate.subject import Subject
from renalkit.utils.jit import compile_inline, compile_kernel

NODE_STEP_VOXELS = 4  # the deformation is evaluated at these intervals, and interpolated between them
COARSE, SURFACE, FINE = range(3)  # channels of the noise
NOISE_SIGMAS_MM = (19, 7.8, 2.1)  # of the Gaussian that smooths each channel
NOISE_SPACING_MM = 1.5
NOISE_PERIOD_VOXELS = 128
NOISE_STEP = 1 / 36  # of the uint8 code, in standard deviations
EXACT_MARGIN_MM = 8.0  # farther than this from a kidney's hull, its distances are not interpolated
MIRROR_MARGIN_MM = 8  # above and below the kidneys, which mirror padding does not repeat


def warp_anatomy(subject: Subject, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return `Anatomy.body` and `Anatomy.kidneys` on `grid`, each (voxels, 4)."""
    anatomy, node_counts = subject.anatomy, [(size - 1) // NODE_STEP_VOXELS + 2 for size in grid.shape]
    node_grid = Grid(tuple(node_counts), grid.affine * [*[NODE_STEP_VOXELS] * 3, 1])
    nodes_mm = node_grid.get_points_mm().reshape(3, -1)
    nodes_mm = subject.deformation.to_anatomy_mm(nodes_mm.T).T

    def warp_field(values: np.ndarray, affine: np.ndarray, limit: float) -> np.ndarray:
        nodes = (nodes_mm - affine[:3, 3:]) / affine.diagonal()[:3, None]
        return warp_bytes(values, nodes.reshape(3, *node_counts), grid.shape, NODE_STEP_VOXELS, int(limit))

    kidneys = warp_field(anatomy.kidneys, anatomy.kidney_affine, 128 + EXACT_MARGIN_MM / DISTANCE_STEP_MM)
    # Beyond the ends of the anatomy, mirror the slices that contain no kidney.
    (low_mm, high_mm), z_mm, kidney_z_mm = anatomy.grid.get_bounds_mm()[:, 2], nodes_mm[2], anatomy.points[:, 2]
    for end_mm, sign, slab_mm in ((low_mm, 1, kidney_z_mm.min() - low_mm), (high_mm, -1, high_mm - kidney_z_mm.max())):
        slab_mm, is_beyond = max(slab_mm - MIRROR_MARGIN_MM, 1), sign * (z_mm - end_mm) < 0
        z_mm[is_beyond] = end_mm + sign * (slab_mm - abs(abs(z_mm[is_beyond] - end_mm) % (2 * slab_mm) - slab_mm))
    # A grid that is much coarser than the anatomy gains nothing from interpolation.
    is_coarse = grid.spacing_mm.min() > 1.5 * subject.scale * anatomy.grid.spacing_mm.min()
    return warp_field(anatomy.body, anatomy.body_affine, 0 if is_coarse else 256), kidneys


def sample_noise(grid: Grid, scale: float, random: np.random.Generator) -> np.ndarray:
    """Return three smooth random fields on `grid`, (voxels, 4), coded as uint8. `scale` multiplies their feature size.

    The fields depend on world position and on `random`, so two grids that overlap have the same values there.
    """
    to_pattern = np.diag([*random.choice([-1, 1], 3) * random.uniform(0.75, 1.35, 3) / (scale * NOISE_SPACING_MM), 1])
    to_pattern[:3, 3] = NOISE_PERIOD_VOXELS * (100 + random.random(3))
    noise = np.empty(grid.shape, np.uint32)
    _sample_periodic(_generate_noise_pattern(), to_pattern @ grid.affine, noise)
    return noise.view(np.uint8).reshape(-1, 4)


@compile_inline
def decode_noise(code: int) -> float:
    return NOISE_STEP * (code - 128.0)


@cache
def _generate_noise_pattern() -> np.ndarray:
    pattern, random = np.zeros((*[NOISE_PERIOD_VOXELS] * 3, 4), np.uint8), np.random.default_rng(0)
    for channel, sigma_mm in enumerate(NOISE_SIGMAS_MM):
        spectrum = fft.rfftn(random.standard_normal(pattern.shape[:3], np.float32))
        field = fft.irfftn(ndimage.fourier_gaussian(spectrum, sigma_mm / NOISE_SPACING_MM, NOISE_PERIOD_VOXELS))
        pattern[..., channel] = np.clip(128.5 + (field - field.mean()) / (field.std() * NOISE_STEP), 0, 255)
    return pattern.view(np.uint32)[..., 0]


@compile_kernel
def _sample_periodic(pattern: np.ndarray, index_map: np.ndarray, values: np.ndarray) -> None:
    step_x, step_y, step_z = index_map[:3, 2]
    mask = NOISE_PERIOD_VOXELS - 1
    for i, j in np.ndindex(values.shape[0], values.shape[1]):
        x = index_map[0, 0] * i + index_map[0, 1] * j + index_map[0, 3]
        y = index_map[1, 0] * i + index_map[1, 1] * j + index_map[1, 3]
        z = index_map[2, 0] * i + index_map[2, 1] * j + index_map[2, 3]
        for k in range(values.shape[2]):
            u, v, w = int(x + step_x * k), int(y + step_y * k), int(z + step_z * k)
            values[i, j, k] = pattern[u & mask, v & mask, w & mask]
