"""Remove a patient's rigid motion from a dynamic series, before it is segmented or measured."""

from dataclasses import replace

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from renalkit.imaging.bolus import NEPHROGRAM_S, attach_bolus_arrival, find_bolus_arrival_s
from renalkit.imaging.geometry import Grid, find_nonzero_indices
from renalkit.imaging.image import MIN_SLICES, Image, PatientMotion
from renalkit.imaging.patient_motion import estimate_patient_motion
from renalkit.imaging.resample import sample_points
from renalkit.pipeline.scan_loading import compute_scan_fingerprint

# Displacement along (x, y, z) that breathing alone may give a frame. Heuristic.
FRAME_TOLERANCE_MM = np.array([2.0, 3.0, 6.0])
# Limit on the running median of the displacement, without the translation along y and z that breathing gives.
SUSTAINED_TOLERANCE_MM = 0.8
SUSTAINED_FRAME_COUNT = 9
FIRST_PASS_DELAY_S = 5.0  # From the bolus arrival to the frame whose position is kept. Heuristic.
MIN_ENHANCEMENT_GAIN = 1.05  # within a mask, for it to belong to another position than the first pass's. Heuristic.
PREVIEW_SAMPLES_PER_AXIS = 40
MASK_POINT_COUNT = 2000


def align_series(scan: Image, mask: Image | None = None) -> Image:
    """Return `scan` with its `motion`, and with every frame resampled to one position if the patient moved.

    That is the position that fits `mask`, which is by default the one at the first pass of the bolus. A scan that is
    aligned already, or is no timed series, is returned unchanged.
    """
    if scan.frames == 1 or scan.frame_times_s is None or scan.motion or min(scan.grid.shape) < MIN_SLICES:
        return scan
    transforms, is_registered = estimate_patient_motion(scan.to_canonical())
    positions_mm = _track_field_points(scan, transforms)
    if _is_stationary(positions_mm[is_registered]):
        return replace(scan, motion=PatientMotion(np.tile(np.eye(4), (scan.frames, 1, 1)), is_registered))
    preview = _resample_frames(scan.subsample(PREVIEW_SAMPLES_PER_AXIS), transforms)
    arrival_s = find_bolus_arrival_s(preview) or 0
    offsets_s = abs(scan.frame_times_s - arrival_s - FIRST_PASS_DELAY_S)
    frame = int(np.where(is_registered, offsets_s, np.inf).argmin())
    if mask is not None and mask.voxels.any():
        enhancements = _measure_mask_enhancements(preview, arrival_s, transforms, mask) * is_registered
        if enhancements.max() > MIN_ENHANCEMENT_GAIN * abs(enhancements[frame]):
            frame = int(enhancements.argmax())
    # The median of the frames in that position has no offset from breathing.
    is_near = (abs(positions_mm - positions_mm[frame]).mean(axis=1) < FRAME_TOLERANCE_MM).all(axis=1)
    position = np.median(transforms[is_near & is_registered], axis=0)
    motion = PatientMotion(transforms @ np.linalg.inv(position), is_registered)
    aligned = _resample_frames(scan, motion.transforms)
    return attach_bolus_arrival(replace(aligned, motion=motion, source_fingerprint=compute_scan_fingerprint(scan)))


def _track_field_points(series: Image, transforms: np.ndarray) -> np.ndarray:
    """Return the (frames, 8, 3) positions in mm of the corners of the field's middle third."""
    points_mm = series.grid.to_world((np.indices((2, 2, 2)).reshape(3, -1).T + 1) / 3 * series.grid.shape)
    return np.array([apply_affine(transform, points_mm) for transform in transforms])


def _is_stationary(positions_mm: np.ndarray) -> bool:
    if not len(positions_mm):
        return True
    displacements_mm = positions_mm - np.median(positions_mm, axis=0)
    residuals_mm = displacements_mm - displacements_mm.mean(axis=1, keepdims=True) * [0, 1, 1]
    sustained_mm = np.linalg.norm(ndimage.median_filter(residuals_mm, (SUSTAINED_FRAME_COUNT, 1, 1)), axis=2).mean(1)
    is_breathing = (abs(displacements_mm).mean(axis=1) < FRAME_TOLERANCE_MM).all()
    return bool(is_breathing and sustained_mm.max() < SUSTAINED_TOLERANCE_MM)


def _measure_mask_enhancements(aligned: Image, arrival_s: float, transforms: np.ndarray, mask: Image) -> np.ndarray:
    """Return the (frames,) mean enhancement within `mask`, if it was drawn in each frame's position."""
    assert aligned.frame_times_s is not None
    start, stop = np.searchsorted(aligned.frame_times_s, [arrival_s, arrival_s + 2 * NEPHROGRAM_S], "right")
    enhancement = aligned.voxels[start - 1 : stop].mean(axis=0) - aligned.voxels[: max(start, 1)].mean(axis=0)
    indices = find_nonzero_indices(mask.voxels)
    points_mm = mask.grid.to_world(indices[:: len(indices) // MASK_POINT_COUNT + 1])
    candidates_mm = np.array([apply_affine(np.linalg.inv(transform), points_mm) for transform in transforms])
    return sample_points(Image(enhancement, aligned.affine), np.moveaxis(candidates_mm, -1, 0), 1, "nearest").mean(1)


def _resample_frames(series: Image, transforms: np.ndarray) -> Image:
    """Undo each frame's transform. What has left the field of view takes the nearest voxel's value."""
    from renalkit.imaging.trilinear import interpolate  # Loading numba is slow, and most scans do not need it.

    voxels = np.empty_like(series.voxels)
    for frame, transform in enumerate(transforms):
        values = interpolate(
            Image(series.voxels[frame], series.affine), Grid(series.grid.shape, transform @ series.affine)
        )
        voxels[frame] = values if voxels.dtype.kind == "f" else np.rint(values)
    return replace(series, voxels=voxels, arrival_s=None)
