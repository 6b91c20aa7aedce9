"""Respiratory motion of one kidney, as an affine transform per frame."""

import numpy as np
from scipy import fft, ndimage

from renalkit.imaging.geometry import AXIAL, Grid
from renalkit.imaging.image import Image
from renalkit.imaging.resample import shrink
from renalkit.imaging.trilinear import interpolate

SPATIAL_AXES = (1, 2, 3)  # of a (frames, x, y, z) array

# Heuristic values.
SAMPLES_ALONG_KIDNEY = 40
MAX_SHIFT_FRACTION = 0.25  # of the region's longest extent
ITERATION_COUNT = 2
MAX_STRAIN_PER_100_MM = 0.5  # per iteration, as a fraction of the respiratory shift
WINDOW_DILATION_VOXELS = 5
WINDOW_SIGMA_VOXELS = 1.5
HIGH_PASS_SIZE = (1, 7, 7, 7)  # in (frames, x, y, z) samples
TEMPLATE_DECAY_FRAMES = 10
TEMPLATE_SIGNAL_DECAY = 5  # per unit of normalised signal difference


def estimate_kidney_motion(region: Image, kidney: np.ndarray) -> np.ndarray:
    """Return the (frames, 4, 4) world transforms from the kidney's median position to its position in each frame.

    Contrast varies too much for a single template, so each frame is registered to a weighted mean of similar frames.
    """
    extent_mm = np.multiply(region.grid.shape, region.grid.spacing_mm)
    spacing_mm = extent_mm.max() / SAMPLES_ALONG_KIDNEY
    coarse, kidney_mask = shrink(region, spacing_mm), shrink(region.replace_voxels(kidney), spacing_mm).voxels > 0
    dilated_mask = ndimage.maximum_filter(kidney_mask, WINDOW_DILATION_VOXELS)
    window = ndimage.gaussian_filter(dilated_mask.astype(np.float32), WINDOW_SIGMA_VOXELS)
    frames = np.sqrt(np.maximum(coarse.voxels, 0, dtype=np.float32))
    edges = frames - ndimage.uniform_filter(frames, HIGH_PASS_SIZE)
    template_weights = _compute_template_weights(frames[:, kidney_mask].mean(axis=1))
    motion, shifts_mm = np.tile(np.eye(4), (region.frames, 1, 1)), np.zeros((region.frames, 3))

    def resample_aligned_frames() -> np.ndarray:
        grids = (Grid(kidney_mask.shape, transform @ coarse.affine) for transform in motion)
        return np.stack(list(map(interpolate, map(coarse.replace_voxels, edges), grids)))

    for iteration in range(ITERATION_COUNT):
        if iteration:
            aligned = coarse.replace_voxels(resample_aligned_frames())
            strain = _estimate_strain(aligned, kidney_mask, template_weights, shifts_mm)
            motion += shifts_mm[:, AXIAL, None, None] * strain
        windowed = (resample_aligned_frames() if iteration else edges) * window
        updates_mm = _estimate_shifts(windowed, template_weights) @ coarse.affine[:3, :3].T
        updates_mm[np.abs(updates_mm).max(axis=1) >= MAX_SHIFT_FRACTION * extent_mm.max()] = 0
        updates_mm -= np.median(shifts_mm + updates_mm, axis=0)
        shifts_mm += updates_mm
        motion[:, :3, 3] += updates_mm
    return motion


def _estimate_shifts(frames: np.ndarray, template_weights: np.ndarray) -> np.ndarray:
    """Return the (frames, 3) shift of each frame from its template, in voxels."""
    shape = [fft.next_fast_len(size, real=True) for size in frames.shape[1:]]
    spectra = np.ascontiguousarray(fft.rfftn(frames, shape, SPATIAL_AXES))
    templates = np.tensordot(template_weights, spectra.view(np.float32), 1).view(np.complex64)
    return _locate_correlation_peaks(fft.irfftn(spectra * templates.conj(), shape, SPATIAL_AXES))


def _locate_correlation_peaks(correlations: np.ndarray) -> np.ndarray:
    """Return the (frames, 3) position of each cyclic correlation's maximum, refined by parabolic interpolation."""
    frame_indices, shape = np.arange(len(correlations)), np.array(correlations.shape[1:])
    peaks = np.transpose(np.unravel_index(correlations.reshape(len(frame_indices), -1).argmax(axis=1), shape.tolist()))
    before, peak_values, after = (
        np.column_stack([correlations[(frame_indices, *((peaks + step) % shape).T)] for step in steps])
        for steps in np.multiply.outer([-1, 0, 1], np.eye(3, dtype=int))
    )
    subvoxel_offsets = (after - before) / (2 * (2 * peak_values - before - after) + 1e-30)
    return (peaks + shape // 2) % shape - shape // 2 + subvoxel_offsets


def _estimate_strain(
    aligned: Image, kidney_mask: np.ndarray, template_weights: np.ndarray, shifts_mm: np.ndarray
) -> np.ndarray:
    """Return the kidney's tilt and compression per mm of superior shift, as a 4 x 4 map from position to displacement.

    Respiratory cycles are similar, so one map applies to all frames. To first order, a frame displaced by d differs
    from its template by -d . gradient, which is solved by least squares.
    """
    indices = np.argwhere(ndimage.binary_dilation(kidney_mask))
    indices = indices[((indices > 0) & (indices < np.array(kidney_mask.shape) - 1)).all(axis=1)]
    if not len(indices):
        return np.zeros((4, 4))

    def sample_intensities(step: np.ndarray | int = 0) -> np.ndarray:
        return aligned.voxels[(slice(None), *(indices + step).T)]

    differences = [sample_intensities(step) - sample_intensities(-step) for step in np.eye(3, dtype=int)]
    gradients = np.stack(differences, axis=-1) / 2
    gradients = (gradients + np.tensordot(template_weights, gradients, 1)) / 2
    gradients = gradients @ np.linalg.inv(aligned.affine[:3, :3]).astype(np.float32)
    gradients *= (shifts_mm - template_weights @ shifts_mm)[:, AXIAL, None, None].astype(np.float32)
    centre_mm = (points_mm := aligned.grid.to_world(indices)).mean(axis=0)
    coordinates = np.column_stack([(points_mm - centre_mm) / 100, np.ones(len(indices))])
    products = gradients.transpose(1, 2, 0) @ gradients.transpose(1, 0, 2)
    normal_matrix = np.einsum("vab,vi,vj->aibj", products, coordinates, coordinates, optimize=True).reshape(12, 12)
    residuals = template_weights @ sample_intensities() - sample_intensities()
    right_hand_side = np.einsum("fva,fv->av", gradients, residuals) @ coordinates
    solution = np.linalg.lstsq(normal_matrix, right_hand_side.ravel(), 1e-6)[0].reshape(3, 4)
    per_100_mm, offset = np.split(solution.clip(-MAX_STRAIN_PER_100_MM, MAX_STRAIN_PER_100_MM), [3], axis=1)
    return np.vstack([np.hstack([per_100_mm / 100, offset - per_100_mm @ centre_mm[:, None] / 100]), np.zeros(4)])


def _compute_template_weights(mean_signal: np.ndarray) -> np.ndarray:
    """Return (frames, frames) weights that favour other frames that are close in time and in enhancement."""
    frame_indices = np.arange(len(mean_signal))
    signal_range = max(np.ptp(mean_signal), mean_signal.mean() / 2) + 1e-30
    signal_distances = TEMPLATE_SIGNAL_DECAY * np.abs(mean_signal[:, None] - mean_signal) / signal_range
    weights = np.exp(-np.abs(frame_indices[:, None] - frame_indices) / TEMPLATE_DECAY_FRAMES - signal_distances)
    np.fill_diagonal(weights, 0)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
