"""Localisation of the patient's midline, or of the one flank that a scan shows."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from renalkit.imaging.geometry import LEFT, MIN_MIDLINE_DISTANCE_MM, RIGHT
from renalkit.imaging.image import Image

AIR_HU = -1000.0
MAX_FLANK_DISTANCE_LENGTHS = 1.5  # A kidney lies about one length from its flank, and over two from the other.
# Heuristic values, not fitted to data.
WHOLE_TRUNK_MM = 250.0  # Body width above which the whole trunk is in view, even if its flanks are clipped.
MIN_AIR_FRACTION = 0.06  # Of the field of view's width, beyond a flank, for that flank to be visible.
BODY_THRESHOLD_FRACTION = 0.08  # Of the intensity range from the 1st to the 99th percentile.
SAMPLE_COUNTS = (96, 32, 24)  # Along the x, y and z world axes.
FRAME_SAMPLE_COUNT = 4


@dataclass(frozen=True)
class Trunk:
    midline_mm: float | None = None  # World x, or None if the scan may show only one side of the body.
    flanks_mm: tuple[tuple[int, float], ...] = ()  # Side and world x of the skin, for each flank in view.

    def infer_side(self, x_mm: float, kidney_length_mm: float) -> int | None:
        """Return the side of a kidney centred at `x_mm`, or None if the position is ambiguous."""
        if self.midline_mm is None:
            max_distance_mm = MAX_FLANK_DISTANCE_LENGTHS * kidney_length_mm
            return next((side for side, skin_mm in self.flanks_mm if abs(skin_mm - x_mm) < max_distance_mm), None)
        if abs(x_mm - self.midline_mm) < MIN_MIDLINE_DISTANCE_MM:
            return None
        return RIGHT if x_mm > self.midline_mm else LEFT


def locate_trunk(scan: Image) -> Trunk:
    """Estimate the midline and the visible flanks from the thresholded body."""
    scan = scan.to_canonical()
    subsampled = scan.subsample(SAMPLE_COUNTS)
    frame_stride = max(scan.frames // FRAME_SAMPLE_COUNT, 1)
    voxels = subsampled.voxels[::frame_stride].mean(axis=0) if scan.frames > 1 else subsampled.voxels
    voxels = np.maximum(np.nan_to_num(voxels), AIR_HU)
    low, high = np.percentile(voxels, [1, 99])
    body_mask = voxels > low + BODY_THRESHOLD_FRACTION * (high - low)
    if not body_mask.any():
        return Trunk()
    x_mm = np.broadcast_to(subsampled.grid.get_coordinates_mm()[0], body_mask.shape)[body_mask]
    skin_bounds_mm, field_bounds_mm = np.percentile(x_mm, [1, 99]), scan.grid.get_bounds_mm()[:, 0]
    is_flank_visible = np.abs(skin_bounds_mm - field_bounds_mm) > MIN_AIR_FRACTION * np.ptp(field_bounds_mm)
    flanks_mm = tuple(compress(zip((LEFT, RIGHT), skin_bounds_mm.tolist(), strict=True), is_flank_visible))
    is_whole_trunk = is_flank_visible.all() or np.ptp(skin_bounds_mm) > WHOLE_TRUNK_MM
    return Trunk(float(np.median(x_mm)) if is_whole_trunk else None, flanks_mm)
