"""Input channels of the forest in addition to the scan. Every channel is in [0, 1] on the patch's grid."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from renalkit.forest.geodesic import DEFAULT_TOLERANCE, compute_geodesic_distance_mm
from renalkit.forest.patches import Patch
from renalkit.transforms.base import DictTransform, Item
from renalkit.transforms.serialization import SerializableConfig
from renalkit.utils.errors import require_between


@dataclass(frozen=True)
class ChannelTransform(DictTransform):
    """Base class of transforms that append channels to a `Patch`."""

    def count_channels(self, kidney_count: int) -> int:
        return 2 * kidney_count

    def compute_channels(self, patch: Patch) -> list[np.ndarray]:
        raise NotImplementedError

    def apply(self, patch: Patch, item: Item) -> Patch:
        return replace(patch, channels=[*patch.channels, *self.compute_channels(patch)])


@dataclass(frozen=True)
class GeodesicDistanced(ChannelTransform, serialized_name="GeodesicDistanced"):
    """Add each kidney's intensity-weighted geodesic distance from its outline, divided by `max_mm`.

    The distance of an absent kidney is `max_mm` at every voxel.
    """

    mm_per_hu: float = 0.5
    max_mm: float = 200.0
    # Minimum depth of the seeds inside the outline, so that an oversized outline does not seed the surrounding fat.
    seed_margin_mm: float = 0.0
    tolerance: float = DEFAULT_TOLERANCE

    def __post_init__(self) -> None:
        require_between("mm_per_hu", self.mm_per_hu, 0, 100)
        require_between("max_mm", self.max_mm, 1, 1e5)
        require_between("seed_margin_mm", self.seed_margin_mm, 0, 20)

    def count_channels(self, kidney_count: int) -> int:
        return kidney_count

    def compute_channels(self, patch: Patch) -> list[np.ndarray]:
        intensities, mm_per_intensity = patch.channels[0], self.mm_per_hu * patch.span_hu
        distances_mm = [
            compute_geodesic_distance_mm(intensities, seeds, patch.spacing_mm, mm_per_intensity, self.tolerance)
            for seeds in (patch.get_seeds(side, self.seed_margin_mm) for side in patch.sides)
        ]
        return [np.minimum(distance_mm / np.float32(self.max_mm), 1) for distance_mm in distances_mm]


@dataclass(frozen=True)
class OutlineGeometryd(ChannelTransform, serialized_name="OutlineGeometryd"):
    """Add position channels.

    They are the distance from the nearest outlined slice, the signed in-plane distance from its outline, and the
    coordinates along the patient's axes.
    """

    reach_mm: float = 32.0  # in-plane distance at which the signed distance channel saturates
    height_reaches: float = 3.0  # the distance from the outlined slice saturates at this multiple of `reach_mm`

    def count_channels(self, kidney_count: int) -> int:
        return 2 * kidney_count + 3

    def compute_channels(self, patch: Patch) -> list[np.ndarray]:
        channels = []
        for side in patch.sides:
            height_mm = np.full(patch.grid.shape, np.inf, np.float32)
            signed_mm = height_mm.copy()
            for outline in patch.outlines.get(side, []):
                plane_distance_mm = outline.compute_plane_distance_mm(patch.grid)
                is_nearest = plane_distance_mm < height_mm
                np.copyto(signed_mm, outline.compute_signed_distance_mm(patch.grid), where=is_nearest)
                np.minimum(height_mm, plane_distance_mm, out=height_mm)
            saturation_mm = np.float32(self.reach_mm * patch.scale)
            channels.append(np.minimum(height_mm / (self.height_reaches * saturation_mm), 1))
            channels.append(_rescale_to_unit_range(signed_mm / saturation_mm))
        axes = [np.linspace(0, 1, size, dtype=np.float32) for size in patch.grid.shape]
        return [*channels, *np.meshgrid(*axes, indexing="ij")]


@dataclass(frozen=True)
class OutlineAppearanced(ChannelTransform, serialized_name="OutlineAppearanced"):
    """Add intensity channels.

    They are the intensity relative to the median inside the outline, and its likelihood inside the outline against the
    surrounding ring.
    """

    ring_mm: float = 16.0
    gap_mm: float = 2.0  # the ring starts this distance outside the outline, and the interior half of it inside
    least_level: float = 0.2  # lower bound of the normalising intensity; it limits the contrast gain for a dark kidney
    bins: int = 64
    blur_bins: float = 1.5
    # Intensities with a lower relative frequency than this, both inside and in the ring, are assigned to the ring.
    rare_share: float = 2e-3

    def compute_channels(self, patch: Patch) -> list[np.ndarray]:
        channels, intensities = [], patch.channels[0]
        for side in patch.sides:
            inside, ring = patch.get_seeds(side, self.gap_mm / 2), np.zeros(patch.grid.shape, bool)
            for outline in patch.outlines.get(side, []):
                signed_mm = outline.compute_signed_distance_mm(patch.grid) / patch.scale
                ring |= outline.get_slice_mask(patch.grid) & (signed_mm > self.gap_mm) & (signed_mm < self.ring_mm)
            median = np.float32(np.median(intensities[inside]) if inside.any() else 0.5)
            channels.append(_rescale_to_unit_range((intensities - median) / max(median, self.least_level)))
            channels.append(_compute_intensity_likelihood(intensities, inside, ring, self))
        return channels


@dataclass(frozen=True)
class AutoContext(SerializableConfig, serialized_name="AutoContext"):
    """Channels that a later stage derives from the current estimate.

    Per kidney, they are the posterior, the signed distance to the surface, the geodesic distance from the core, and the
    likelihood of the intensity in the core.
    """

    mm_per_hu: float | None = None  # None uses the first stage's value
    max_mm: float = 80.0
    surface_reach_mm: float = 24.0
    # The core consists of voxels deeper than `core_mm` with a posterior above `core_posterior`.
    core_mm: float = 3.0
    core_posterior: float = 0.7
    # Inner and outer distance from the surface of the ring whose intensities are compared with the core's.
    ring_mm: tuple[float, float] = (2.0, 12.0)
    bins: int = 64
    blur_bins: float = 1.5
    rare_share: float = 2e-3
    doubt: float = 0.15  # posteriors in (`doubt`, 1 - `doubt`) are reclassified at any distance from the surface
    count_per_kidney = 4

    def compute_channels(self, patch: Patch, posteriors: np.ndarray, signed_mm: list[np.ndarray]) -> list[np.ndarray]:
        """Return `count_per_kidney` channels for each kidney.

        Args:
            patch: The patch being classified.
            posteriors: (classes, x, y, z) posteriors of the previous stage; class 0 is background.
            signed_mm: Each kidney's (x, y, z) signed distance to its surface, negative inside.
        """
        channels, intensities, mm_per_intensity = [], patch.channels[0], (self.mm_per_hu or 0) * patch.span_hu
        for posterior, surface_mm in zip(posteriors[1:], signed_mm, strict=True):
            core = (surface_mm < -self.core_mm) & (posterior > self.core_posterior)
            ring = (surface_mm > self.ring_mm[0]) & (surface_mm < self.ring_mm[1])
            geodesic_mm = compute_geodesic_distance_mm(intensities, core, patch.spacing_mm, mm_per_intensity, np.inf)
            channels += [posterior, _rescale_to_unit_range(surface_mm / self.surface_reach_mm)]
            channels.append(np.minimum(geodesic_mm / self.max_mm, 1))
            channels.append(_compute_intensity_likelihood(intensities, core, ring, self))
        return channels


def _rescale_to_unit_range(values: np.ndarray) -> np.ndarray:
    """Clip `values` to [-1, 1] and map that range to [0, 1]."""
    return (np.clip(values, -1, 1) + 1) / 2


def _compute_intensity_likelihood(
    intensities: np.ndarray, inside: np.ndarray, ring: np.ndarray, config: OutlineAppearanced | AutoContext
) -> np.ndarray:
    """Return, per voxel, the frequency of its intensity in `inside` relative to that in `inside` and `ring`."""
    bin_indices = (intensities * (config.bins - 1)).astype(np.uint8)
    histograms = [np.bincount(bin_indices[mask], minlength=config.bins) / max(mask.sum(), 1) for mask in (inside, ring)]
    inside_histogram, ring_histogram = ndimage.gaussian_filter1d(histograms, config.blur_bins)
    return (inside_histogram / (inside_histogram + ring_histogram + config.rare_share)).astype(np.float32)[bin_indices]
