"""Acquisition model of a DCE series: partial volume, bias field, respiratory motion, streaks and noise.

The random ranges are heuristic, not fitted to data.
"""

import numpy as np

from renalkit.imaging.geometry import AXIAL, Grid
from renalkit.imaging.image import Image
from renalkit.imaging.random_fields import draw_random_field, draw_white_noise
from renalkit.imaging.resample import apply_along_axes
from renalkit.imaging.trilinear import warp
from renalkit.simulate.dce.protocol import DceProtocol
from renalkit.simulate.sampling import make_sampling_matrices

KIDNEY_BASELINE_LEVEL = 200  # nominal stored intensity of unenhanced kidney
BIAS_LOG_STD = 0.12  # at `variety` 1
BIAS_SCALE_MM = 170
FIRST_FRAME_GAIN_PROBABILITY = 0.5
GLOBAL_MOTION_PROBABILITY = 0.3  # that respiration also moves the body wall, spine and aorta
MOBILITY_BLUR_MM = 5
MOTION_NOISE_STD = 0.08  # spatial variation of the displacement, in mm per mm of breathing
MOTION_NOISE_SCALE_MM = 120
STREAK_PATTERN_COUNT = 4
STREAK_PROFILE_LENGTH = 512
STREAK_PROBABILITY = 0.4  # that a sample of a streak profile is nonzero


def acquire_series(
    components: list[tuple[np.ndarray, np.ndarray]],
    mobility: Image,
    grid: Grid,
    protocol: DceProtocol,
    random: np.random.Generator,
) -> np.ndarray:
    """Return the int16 frames of a series, (frames, x, y, z).

    Args:
        components: Pairs of a spatial map on the phantom's grid and its signal in each frame, relative to unenhanced
            kidney. Their products are summed.
        mobility: Weights on the phantom's grid: 1 for organs that follow the diaphragm, and 0 for static tissue.
        grid: The scanner grid, which covers the same volume as the phantom's.
        protocol: Acquisition parameters.
        random: Random number generator.
    """
    variety, times_s, source = protocol.variety, protocol.compute_frame_times_s(), mobility.grid
    blur_voxels = np.where(np.arange(3) == protocol.slice_axis, 0.1, random.uniform(0, 0.3 + 0.15 * variety))
    matrices = make_sampling_matrices(source, grid.shape, grid.spacing_mm, blur_voxels * grid.spacing_mm)
    components = [(weights, curve) for weights, curve in components if weights.any()]
    maps = np.stack([apply_along_axes(weights.reshape(source.shape), matrices) for weights, _ in components])
    maps *= np.exp(BIAS_LOG_STD * variety * draw_random_field(grid, BIAS_SCALE_MM * protocol.size, random))
    maps[1:] *= 1 + 0.03 * variety * draw_random_field(grid, 14, random)
    curves = np.array([curve for _, curve in components], np.float32).T
    streak_levels = random.uniform(0, 0.025 * variety) * (1 + 0.3 * curves[:, 1:].max(axis=1, initial=0))
    streak_weights = streak_levels[:, None] * random.normal(size=(len(times_s), STREAK_PATTERN_COUNT))
    maps = np.concatenate([maps, _draw_streak_patterns(grid, protocol.slice_axis, random)])
    frames = np.tensordot(np.hstack([curves, streak_weights], dtype=np.float32), maps, 1)
    frames[0] *= random.uniform(0.8, 1.4) if random.random() < FIRST_FRAME_GAIN_PROBABILITY else 1
    weights = apply_along_axes(mobility.voxels, make_sampling_matrices(source, grid.shape, 0, MOBILITY_BLUR_MM))
    weights = np.maximum(np.minimum(weights, 1), random.random() < GLOBAL_MOTION_PROBABILITY)
    field_voxels = _draw_breathing_field(grid, weights, protocol.size, random)
    voxels = np.empty(frames.shape, np.int16)
    for index, shift_mm in enumerate(_draw_breathing_mm(times_s, protocol.breathing_mm, random)):
        frame = warp(frames[index], field_voxels, -shift_mm) + draw_white_noise(grid.shape, random, protocol.noise)
        # The magnitude of a complex signal has a noise floor in regions without signal.
        frame = np.sqrt(frame * frame + np.float32(protocol.noise**2))
        voxels[index] = np.minimum(frame * KIDNEY_BASELINE_LEVEL, 32_767)
    return voxels


def _draw_breathing_mm(times_s: np.ndarray, amplitude_mm: float, random: np.random.Generator) -> np.ndarray:
    """Draw the inferior displacement of the kidneys from their median position at each of `times_s`."""
    phase = np.pi * times_s / random.uniform(2.5, 6) + np.cumsum(random.normal(0, 0.4, len(times_s)))
    inspiration = np.sin(phase) ** random.choice([2, 4]) * random.uniform(0.75, 1, len(times_s))
    return amplitude_mm * (inspiration - np.median(inspiration))


def _draw_breathing_field(grid: Grid, mobility: np.ndarray, scale: float, random: np.random.Generator) -> np.ndarray:
    """Draw the displacement in voxels per mm of breathing, (3, x, y, z).

    Organs move inferiorly and anteriorly, with the largest displacement near the diaphragm, so the kidneys also shorten
    and tilt.
    """
    height = (grid.get_coordinates_mm()[AXIAL] - float(grid.get_bounds_mm()[:, AXIAL].mean())) / (100 * scale)
    lateral, anterior = random.normal(0, 0.07), random.uniform(0, 0.5) - random.uniform(0, 0.35) * height
    means = lateral, anterior, -np.maximum(1 + random.uniform(0, 0.45) * height, 0.2)
    noise = [draw_random_field(grid, MOTION_NOISE_SCALE_MM * scale, random) for _ in means]
    fields = [mean + MOTION_NOISE_STD * variation for mean, variation in zip(means, noise, strict=True)]
    return np.tensordot(np.linalg.inv(grid.affine[:3, :3]).astype("f4"), np.stack(fields, dtype="f4") * mobility, 1)


def _draw_streak_patterns(grid: Grid, slice_axis: int, random: np.random.Generator) -> np.ndarray:
    """Draw in-plane patterns that imitate radial undersampling, (patterns, x, y, z)."""
    patterns, indices = [], np.indices(grid.shape, np.float32, sparse=True)
    for angle in random.uniform(0, np.pi, STREAK_PATTERN_COUNT):
        steps = np.insert([np.cos(angle), np.sin(angle)], slice_axis, 0.3) * random.uniform(0.3, 0.8)
        profile = random.standard_normal(STREAK_PROFILE_LENGTH, np.float32)
        profile *= random.random(STREAK_PROFILE_LENGTH) < STREAK_PROBABILITY
        positions = sum(float(step) * index for step, index in zip(steps, indices, strict=True))
        patterns.append(profile[np.asarray(positions, np.int32) & (STREAK_PROFILE_LENGTH - 1)])
    return np.stack(patterns)
