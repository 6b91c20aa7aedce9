"""Confidence of a segmented kidney, from the model's probabilities and from plausibility features."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from renalkit.imaging.bolus import find_bolus_arrival_s, select_baseline_frames
from renalkit.imaging.geometry import find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.modality import is_ct
from renalkit.imaging.morphology import extract_surface
from renalkit.imaging.overlap import compute_dice_from_sizes
from renalkit.imaging.resample import resample, shrink
from renalkit.imaging.slice_outline import SliceOutline, compute_outlined_fraction

LOCALISER_EVIDENCE = frozenset({"located_dice", "located_share", "unlocated", "outline_located"})
MIN_POLE_VOLUME_RATIO = 4.5  # volume / outline area^1.5; about 2 for a middle slice and over 5 near a pole
EDGE_MARGIN_VOXELS = 4  # contains every voxel that a feature reads

# Heuristic values.
LOW_CONFIDENCE_THRESHOLD = 0.85
HIGH_PROBABILITY = 0.8  # a voxel above it is certainly kidney, and one above its complement possibly kidney
POLE_FRACTION = 0.2  # an outline with less of its mask on one side is at a pole
SURFACE_STRIDE = 3
EDGE_OFFSETS_VOXELS = (1.5, -2)  # of the inner and outer intensity samples, along the inward normal
EDGE_NOISE_RATIO = 4
RING_FILTER_VOXELS = 7
BONE_MIN_HU = 250
BONE_MARGIN_HU = 50  # above the mask's median
AIR_MAX_HU = -500
MIN_CURVE_SAMPLES_PER_AXIS = 16
ENHANCEMENT_WINDOW_S = 120  # after bolus arrival
JITTER_START_S = 15  # after bolus arrival
REFERENCE_ENHANCEMENT_QUANTILE = 0.98  # represents the most enhancing tissue


@dataclass(frozen=True, eq=False)
class ConfidenceFeatures:
    """Confidence features of one kidney that a model segmented in a canonical scan.

    Each public method returns one feature, or None where it does not apply. `model_features` holds the features that
    the model computed itself.
    """

    scan: Image
    probability: Image
    located: Image | None = None  # the localiser's probability map for this side, or None if it detected no kidney
    sections: Sequence[SliceOutline] = ()
    scanned: np.ndarray | None = None
    model_features: Mapping[str, float | None] = field(default_factory=dict)

    def compute_decisiveness(self) -> float:
        """Return the fraction of possible kidney voxels that are certainly kidney.

        A diffuse surface or an uncertain lobe reduces it.
        """
        probability = self.probability.voxels if self.scanned is None else self.probability.voxels[self.scanned]
        return int((probability > HIGH_PROBABILITY).sum()) / max(int((probability > 1 - HIGH_PROBABILITY).sum()), 1)

    def compute_mri_decisiveness(self) -> float | None:
        return None if is_ct(self.scan) else self.compute_decisiveness()

    @cached_property
    def localiser_dice(self) -> float:
        return compute_resampled_dice(self.probability, self.located) if self.located else 0

    def compute_mean_localiser_probability(self) -> float:
        """Return the localiser's mean probability over the mask."""
        return float(resample(self.located, self.probability.grid, outside=0)[self._mask].mean()) if self.located else 0

    def compute_unlocated_fraction(self) -> float | None:
        """Return the fraction of the mask that is more than one localiser voxel from the localiser's kidney.

        Including an adjacent organ increases it.
        """
        if self.located is None:
            return None
        mask = self._mask if self.scanned is None else self._mask & self.scanned
        coarse = resample(self.probability.replace_voxels(mask.astype(np.float32)), self.located.grid, outside=0) > 0.5
        return int((coarse & ~ndimage.binary_dilation(self.located.voxels > 0.5)).sum()) / max(int(coarse.sum()), 1)

    def compute_outline_filled_fraction(self) -> float | None:
        """Return the fraction of the outlined area that is segmented as kidney."""
        return compute_outlined_fraction(self.probability, self.sections) if self.sections else None

    def compute_outline_located_fraction(self) -> float | None:
        """Return the fraction of the outlined area that the localiser, which uses no outlines, labels as kidney."""
        # The localiser can miss a truncated kidney, which is already flagged as truncated.
        if not self.sections or (self.located is None and self._is_truncated()):
            return None
        return compute_outlined_fraction(self.located, self.sections) if self.located else 0

    def _is_truncated(self) -> bool:
        indices = self.scan.grid.to_index(self._mask_points_mm)
        return bool(((indices < 0) | (indices > np.subtract(self.scan.grid.shape, 1))).any())

    def detect_polar_outline(self) -> float | None:
        """Return 1 if the only outline is at one end of a small mask.

        The outline is then at a pole, and the kidney is much larger than the mask.
        """
        if len(self.sections) != 1:
            return None
        outline, mask_points_mm = self.sections[0], self._mask_points_mm
        positive_side_fraction = np.mean((mask_points_mm - outline.points_mm[0]) @ outline.normal > 0)
        area_mm2 = len(outline.points_mm) * outline.plane.grid.spacing_mm[:2].prod()
        volume_mm3 = len(mask_points_mm) * 1000 * self.probability.grid.voxel_volume_ml
        is_at_end = min(positive_side_fraction, 1 - positive_side_fraction) < POLE_FRACTION
        return float(is_at_end and volume_mm3 < MIN_POLE_VOLUME_RATIO * area_mm2**1.5)

    def compute_edge_support(self) -> float | None:
        """Return the fraction of the surface across which a single-frame scan's contrast exceeds its noise."""
        if self.scan.frames > 1:
            return None
        box = find_bounding_box(self._mask, EDGE_MARGIN_VOXELS)
        intensities, mask = self._intensities[box], self._mask[box]
        points = np.argwhere(extract_surface(mask))[::SURFACE_STRIDE]
        blurred, max_index = ndimage.uniform_filter(self.probability.voxels[box], 3), np.subtract(mask.shape, 1)
        steps = np.eye(3, dtype=int)
        after = np.column_stack([blurred[tuple(np.minimum(points + step, max_index).T)] for step in steps])
        normals = after - np.column_stack([blurred[tuple(np.maximum(points - step, 0).T)] for step in steps])
        normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-9
        smoothed_intensities = ndimage.uniform_filter(intensities, 2)
        inner_intensities, outer_intensities = (
            ndimage.map_coordinates(smoothed_intensities, (points + step * normals).T, order=1, mode="nearest")
            for step in EDGE_OFFSETS_VOXELS
        )
        noise = np.median(np.abs(intensities - ndimage.uniform_filter(intensities, 3))[mask])
        return float(np.mean(np.abs(inner_intensities - outer_intensities) > EDGE_NOISE_RATIO * noise))

    def compute_bone_enclosure(self) -> float | None:
        """Return the bone fraction of the ring around a CT mask, which is high for a brain. Air has weight 0.5."""
        if not is_ct(self.scan):
            return None
        box = find_bounding_box(self._mask, EDGE_MARGIN_VOXELS)
        hu, mask = self._intensities[box], self._mask[box]
        ring = ndimage.maximum_filter(mask, RING_FILTER_VOXELS) & ~mask
        bone, air = hu[ring] > max(BONE_MIN_HU, np.median(hu[mask]) + BONE_MARGIN_HU), hu[ring] < AIR_MAX_HU
        return float(bone.mean() + air.mean() / 2) if ring.any() else 0.0

    def get_relative_enhancement(self) -> float | None:
        """Return the mask's enhancement after the bolus, relative to that of the most enhancing tissue."""
        return self._enhancement_and_jitter[0]

    def get_relative_jitter(self) -> float | None:
        """Return the frame-to-frame variation from noise and motion after the first pass, relative to enhancement."""
        return self._enhancement_and_jitter[1]

    @cached_property
    def _mask(self) -> np.ndarray:
        return self.probability.voxels > 0.5

    @cached_property
    def _mask_points_mm(self) -> np.ndarray:
        return self.probability.grid.to_world(np.argwhere(self._mask))

    @cached_property
    def _intensities(self) -> np.ndarray:
        grid = self.probability.grid
        return resample(shrink(self.scan.crop(self.scan.grid.find_covering_box(grid)), grid.spacing_mm), grid)

    @cached_property
    def _enhancement_and_jitter(self) -> tuple[float | None, float | None]:
        series, times_s = self.scan, self.scan.frame_times_s
        if times_s is None or (arrival_s := find_bolus_arrival_s(series)) is None:
            return None, None
        kidney = self.probability.crop(find_bounding_box(self._mask))
        region = series.crop(series.grid.find_covering_box(kidney.grid))
        strides = [max(size // MIN_CURVE_SAMPLES_PER_AXIS, 1) for size in region.grid.shape]
        region = region.crop(tuple(slice(None, None, stride) for stride in strides))
        inside = resample(kidney, region.grid, outside=0) > 0.5
        is_post_bolus = (times_s > arrival_s) & (times_s < arrival_s + ENHANCEMENT_WINDOW_S)
        if not inside.any() or not is_post_bolus.any():
            return 0.0, 0.0
        curves = region.voxels.astype(np.float32)
        baseline = curves[select_baseline_frames(times_s, arrival_s)].mean(axis=0)
        enhancement = curves[is_post_bolus].mean(axis=0) - baseline
        kidney_enhancement = max(float(enhancement[inside].mean()), 1e-30)
        reference_enhancement = max(float(np.quantile(enhancement, REFERENCE_ENHANCEMENT_QUANTILE)), kidney_enhancement)
        second_differences = np.abs(np.diff(curves[times_s > arrival_s + JITTER_START_S][:, inside], 2, axis=0))
        jitter = float(second_differences.mean()) / 2 if second_differences.size else 0.0
        return kidney_enhancement / reference_enhancement, jitter / kidney_enhancement


# Feature functions, keyed by the names that configs and model files use.
EVIDENCE_FUNCTIONS: dict[str, Callable[[ConfidenceFeatures], float | None]] = {
    "decisiveness": ConfidenceFeatures.compute_decisiveness,
    "mri_decisiveness": ConfidenceFeatures.compute_mri_decisiveness,
    "located_dice": lambda features: features.localiser_dice,
    "located_share": ConfidenceFeatures.compute_mean_localiser_probability,
    "unlocated": ConfidenceFeatures.compute_unlocated_fraction,
    "outline_filled": ConfidenceFeatures.compute_outline_filled_fraction,
    "outline_located": ConfidenceFeatures.compute_outline_located_fraction,
    "stops_short": ConfidenceFeatures.detect_polar_outline,
    "edge_support": ConfidenceFeatures.compute_edge_support,
    "walled_in": ConfidenceFeatures.compute_bone_enclosure,
    "enhancement": ConfidenceFeatures.get_relative_enhancement,
    "jitter": ConfidenceFeatures.get_relative_jitter,
}


class Confidence(NamedTuple):
    """`value` is the reported confidence; `segmenter_value` is the same without the localiser's factors."""

    value: float = 0.0
    segmenter_value: float = 0.0
    localiser_dice: float = 0.0


def compute_confidence(features: ConfidenceFeatures, evidence: Mapping[str, Sequence[float]]) -> Confidence:
    """Return the model's expected Dice multiplied by a factor for each feature in `evidence`.

    The expected Dice is that of the thresholded mask, assuming calibrated probabilities. `evidence` maps a feature's
    name to two limits. The factor is 0 at the first and increases linearly to 1 at the second.
    """
    probability = features.probability.voxels
    probability = probability if features.scanned is None else probability[features.scanned]
    mask = probability > 0.5
    value = segmenter_value = compute_dice_from_sizes(probability[mask].sum(), probability.sum(), mask.sum())
    for name, (zero_limit, full_limit) in evidence.items() if value else ():
        score = features.model_features[name] if name in features.model_features else EVIDENCE_FUNCTIONS[name](features)
        if score is not None:
            factor = float(np.clip((score - zero_limit) / (full_limit - zero_limit), 0, 1))
            value *= factor
            segmenter_value *= 1 if name in LOCALISER_EVIDENCE else factor
    return Confidence(value, segmenter_value, features.localiser_dice)


def compute_resampled_dice(first: Image, second: Image) -> float:
    """Return the Dice of two probability maps thresholded at 0.5, which may be on different grids."""
    first_mask, second_mask = first.voxels > 0.5, resample(second, first.grid, outside=0) > 0.5
    second_voxel_count = (second.voxels > 0.5).sum() * second.grid.voxel_volume_ml / first.grid.voxel_volume_ml
    return min(compute_dice_from_sizes((first_mask & second_mask).sum(), first_mask.sum(), second_voxel_count), 1.0)
