"""Select the frames of an aligned series in which the kidneys can be measured."""

from dataclasses import dataclass, replace

import numpy as np

from renalkit.imaging.bolus import find_bolus_arrival_s, require_frame_times_s
from renalkit.imaging.geometry import SIDE_NAMES, VOXEL_HALF_WIDTH, find_nonzero_indices
from renalkit.imaging.image import MIN_FRAMES, Image, PatientMotion
from renalkit.utils.errors import InputError

MIN_SCANNED_FRACTION = 0.9  # of each kidney, within a frame's field of view. Heuristic.
KIDNEY_POINT_COUNT = 500


@dataclass(frozen=True, eq=False)
class FrameSelection:
    """The arrays are (frames,). A displacement is the kidneys' mean distance from their aligned position."""

    times_s: np.ndarray
    displacements_mm: np.ndarray
    is_usable: np.ndarray
    arrival_s: float

    def extract_usable_frames(self, series: Image) -> Image:
        """Return the usable frames of `series`, or raise InputError if they are too few."""
        if (is_usable := self.is_usable).all() or series.motion is None:
            return series
        if is_usable.sum() < MIN_FRAMES:
            raise InputError(f"Only {is_usable.sum()} frames could be aligned, and a series needs {MIN_FRAMES}.")
        motion = PatientMotion(series.motion.transforms[is_usable], series.motion.is_registered[is_usable])
        return replace(
            series,
            voxels=series.voxels[is_usable],
            frame_times_s=self.times_s[is_usable],
            motion=motion,
            arrival_s=None,
        )

    def build_notes(self) -> list[str]:
        """Return a note on each of the movement and the frames that are left out, if there are any."""
        notes, frame_numbers = [], np.flatnonzero(~self.is_usable) + 1
        if distance_mm := round(self.displacements_mm.max()):
            notes.append(f"The patient moved by up to {distance_mm} mm, so every frame was aligned to the mask.")
        if len(frame_numbers):
            number_list = ", ".join(map(str, frame_numbers))
            notes.append(f"Frames that are distorted or lack part of a kidney are left out: {number_list}.")
        return notes


def select_frames(series: Image, mask: Image) -> FrameSelection:
    """Select the frames of the aligned `series` that are registered and hold the kidneys in `mask`."""
    assert series.motion is not None
    is_usable, distances_mm = series.motion.is_registered.copy(), []
    for side in SIDE_NAMES:
        if len(indices := find_nonzero_indices(mask.voxels == side)):
            points_mm = mask.grid.to_world(indices[:: len(indices) // KIDNEY_POINT_COUNT + 1])
            is_usable &= compute_scanned_mask(series, points_mm).mean(axis=1) >= MIN_SCANNED_FRACTION
            distances_mm.append(np.linalg.norm(series.motion.move_points(points_mm) - points_mm, axis=2).mean(axis=1))
    times_s, arrival_s = require_frame_times_s(series), find_bolus_arrival_s(series) or 0
    return FrameSelection(times_s, np.mean(distances_mm, axis=0), is_usable, arrival_s)


def compute_scanned_mask(series: Image, points_mm: np.ndarray) -> np.ndarray:
    """Return a (frames, n) mask of the `points_mm` of an aligned series that were within each frame's field of view."""
    assert series.motion is not None
    indices = series.grid.to_index(series.motion.move_points(points_mm))
    shape = np.array(series.grid.shape)
    return np.asarray(((indices >= -VOXEL_HALF_WIDTH) & (indices <= shape - VOXEL_HALF_WIDTH)).all(axis=2))
