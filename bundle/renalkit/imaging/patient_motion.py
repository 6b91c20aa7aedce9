"""Rigid motion of the whole patient during a dynamic series."""

import numpy as np
from nibabel.affines import apply_affine
from scipy import fft, ndimage
from scipy.spatial.transform import Rotation

from renalkit.imaging.geometry import make_centred_affine
from renalkit.imaging.image import Image
from renalkit.imaging.resample import shrink

# Heuristic values.
SAMPLES_ALONG_FIELD = 40
MIN_SAMPLES_PER_AXIS = 4
FILTER_SIZE_SAMPLES = 5  # of the high-pass filter and of the local normalisation
SMOOTHING_SIGMA_SAMPLES = 0.7
EDGE_ENERGY_QUANTILE = 0.5  # Weaker edges are not amplified, as they are mostly noise.
POINT_COUNT = 3000  # template voxels with the strongest gradients
TEMPLATE_UPDATE_FRAMES = 3  # between updates
TEMPLATE_UPDATE_WEIGHT = 0.3
SEARCH_RELATIVE_CORRELATION = 0.9  # of the previous frame's, below which larger shifts are searched
MAX_ITERATION_COUNT = 30
CONVERGED_STEP_MM = 0.1
ROBUST_SCALE_MEDIANS = 2  # of the absolute residual, at which a point has half its weight
REFERENCE_CANDIDATE_COUNT = 4
MIN_CORRELATION = 0.35  # with the template, below which a frame is not registered
MIN_RELATIVE_CORRELATION = 0.6  # of the median among `NEIGHBOURHOOD_FRAMES`, for a frame to be registered
NEIGHBOURHOOD_FRAMES = 5


def estimate_patient_motion(series: Image) -> tuple[np.ndarray, np.ndarray]:
    """Register each frame rigidly to a reference frame, which is the most stable of the first few.

    Edges are normalised locally, so that enhancement barely changes them. Robust weights make the fit follow the body
    wall and the spine, and not the organs that move with breathing.

    Returns:
        The (frames, 4, 4) world transforms from the reference position to each frame's, and a (frames,) mask of the
        frames that match the others once they are aligned.
    """
    extent_mm = np.multiply(series.grid.shape, series.grid.spacing_mm)
    spacing_mm = np.minimum(extent_mm.max() / SAMPLES_ALONG_FIELD, extent_mm / MIN_SAMPLES_PER_AXIS)
    edges = _extract_edges(shrink(series.subsample(2 * SAMPLES_ALONG_FIELD), spacing_mm))
    candidates = edges.voxels[: REFERENCE_CANDIDATE_COUNT + 1]
    motion = _register_frames(edges, int((candidates[1:] * candidates[:-1]).sum(axis=(1, 2, 3)).argmax()))
    # A baseline may be blank or mostly noise.
    return (
        motion
        if motion[1].mean() > 1 / 2
        else max(motion, _register_frames(edges, series.frames // 2), key=lambda entry: entry[1].sum())
    )


def _register_frames(edges: Image, reference_frame: int) -> tuple[np.ndarray, np.ndarray]:
    transforms, correlations = np.tile(np.eye(4), (edges.frames, 1, 1)), np.full(edges.frames, np.nan)
    for frames in (range(reference_frame + 1, edges.frames), range(reference_frame - 1, -1, -1)):
        template, previous_frame = _Template(edges.replace_voxels(edges.voxels[reference_frame])), reference_frame
        for step, frame in enumerate(frames):
            moving, initial = edges.replace_voxels(edges.voxels[frame]), transforms[previous_frame]
            fit = template.refine_transform(moving, initial)
            if is_correlation_lower := not fit[1] > SEARCH_RELATIVE_CORRELATION * correlations[previous_frame]:
                shifted_fit = template.refine_transform(moving, template.search_shift(moving, initial))
                fit = max(fit, shifted_fit, key=lambda entry: entry[1])
            transforms[frame], correlations[frame] = fit
            if correlations[frame] >= MIN_CORRELATION:
                previous_frame = frame
                if is_correlation_lower or step % TEMPLATE_UPDATE_FRAMES == 0:
                    template = template.blend_frame(moving, transforms[frame])
    correlations[reference_frame] = np.nanmax(correlations)
    # Unenhanced frames correlate less than enhanced ones, so each is compared only with its neighbours.
    neighbour_correlations = ndimage.median_filter(correlations, NEIGHBOURHOOD_FRAMES, mode="mirror")
    return transforms, correlations >= np.maximum(MIN_RELATIVE_CORRELATION * neighbour_correlations, MIN_CORRELATION)


def _extract_edges(series: Image) -> Image:
    size = (1, *[FILTER_SIZE_SAMPLES] * 3)
    edges = np.sqrt(np.maximum(series.voxels, 0, dtype=np.float32))
    edges = ndimage.gaussian_filter(edges, (0, *[SMOOTHING_SIGMA_SAMPLES] * 3), radius=1)
    edges -= ndimage.uniform_filter(edges, size)
    energy = np.maximum(ndimage.uniform_filter(edges**2, size), 0)
    floor = np.quantile(energy[len(energy) // 2], EDGE_ENERGY_QUANTILE)
    return series.replace_voxels(edges / np.sqrt(energy + floor + np.float32(1e-20)))


class _Template:
    """A running mean of aligned edge images, with the points at which frames are fitted to it."""

    def __init__(self, edges: Image) -> None:
        self._edges = edges
        gradients = np.reshape(np.gradient(edges.voxels), (3, -1))
        # The filters reach beyond the field near its border, so the edges there do not move with the patient.
        margins = np.minimum(FILTER_SIZE_SAMPLES // 2, np.floor_divide(edges.grid.shape, 4))
        is_interior = np.pad(np.ones(edges.grid.shape - 2 * margins, bool), margins[:, None].repeat(2, 1))
        strengths = np.square(gradients).sum(axis=0) * is_interior.ravel()
        selected = np.argpartition(-strengths, (count := min(POINT_COUNT, is_interior.sum())) - 1)[:count]
        points_mm = edges.grid.to_world(np.transpose(np.unravel_index(selected, edges.grid.shape)))
        self._points_mm, self._centre_mm, self._values = points_mm, points_mm.mean(0), edges.voxels.ravel()[selected]
        self._radius_mm = np.linalg.norm(points_mm - self._centre_mm, axis=1).mean()
        gradients = gradients[:, selected].T @ np.linalg.inv(edges.affine[:3, :3])
        self._jacobian = np.hstack([np.cross(points_mm - self._centre_mm, gradients), gradients])

    def blend_frame(self, moving: Image, transform: np.ndarray) -> "_Template":
        index_map, voxels = np.linalg.inv(moving.affine) @ transform @ moving.affine, self._edges.voxels
        difference = np.nan_to_num(ndimage.affine_transform(moving.voxels, index_map, order=1, cval=np.nan) - voxels)
        return _Template(self._edges.replace_voxels(voxels + TEMPLATE_UPDATE_WEIGHT * difference))

    def search_shift(self, moving: Image, initial: np.ndarray) -> np.ndarray:
        """Return `initial` with the whole-voxel translation at which `moving` correlates best with the template."""
        shape = [fft.next_fast_len(size + size // 3, real=True) for size in moving.grid.shape]
        correlation = fft.irfftn(fft.rfftn(moving.voxels, shape) * fft.rfftn(self._edges.voxels, shape).conj(), shape)
        half_shape, shifted = np.floor_divide(shape, 2), initial.copy()
        shift_voxels = (np.unravel_index(correlation.argmax(), shape) + half_shape) % shape - half_shape
        shifted[:3, 3] = moving.affine[:3, :3] @ shift_voxels + self._centre_mm - initial[:3, :3] @ self._centre_mm
        return shifted

    def refine_transform(self, moving: Image, transform: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the fitted transform and its correlation, by robust inverse-compositional Gauss-Newton steps."""
        correlation = 0.0
        for _ in range(MAX_ITERATION_COUNT):
            indices = apply_affine(np.linalg.inv(moving.affine) @ transform, self._points_mm)
            samples = ndimage.map_coordinates(moving.voxels, indices.T, order=1, cval=np.nan)
            is_inside = np.isfinite(samples)
            samples, targets, jacobian = samples[is_inside], self._values[is_inside], self._jacobian[is_inside]
            if not (samples.any() and targets.any()):
                return transform, 0.0
            correlation = float(samples @ targets / np.linalg.norm(samples) / np.linalg.norm(targets))
            residuals = samples - targets
            weighted = jacobian.T / (1 + (residuals / (ROBUST_SCALE_MEDIANS * np.median(abs(residuals)) + 1e-6)) ** 2)
            rotation_rad, shift_mm = np.split(-np.linalg.lstsq(weighted @ jacobian, weighted @ residuals)[0], 2)
            update = make_centred_affine(self._centre_mm, Rotation.from_rotvec(rotation_rad).as_matrix())
            update[:3, 3] += shift_mm
            transform = transform @ update
            if np.linalg.norm(shift_mm) + self._radius_mm * np.linalg.norm(rotation_rad) < CONVERGED_STEP_MM:
                break
        return transform, correlation
