"""Reduction of a dynamic series to channels: weighted sums over frames, with time relative to the bolus arrival."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np

from renalkit.imaging import bolus
from renalkit.imaging.image import Image
from renalkit.transforms.base import VoxelMapping, VoxelwiseTransform
from renalkit.transforms.serialization import SerializableConfig
from renalkit.utils.errors import InputError, require, require_between

# Heuristic limits of `count`.
MAX_TIME_SAMPLES = 500
MAX_COMPONENTS = 50


class NoContrastError(InputError):
    pass


@dataclass(frozen=True)
class BolusTiming(bolus.BolusDetectionConfig, SerializableConfig, serialized_name="BolusTiming"):
    pass


@dataclass(frozen=True)
class TemporalTransform(VoxelwiseTransform):
    bolus: BolusTiming = field(default_factory=BolusTiming, kw_only=True)

    def compute_weights(self, series: Image) -> np.ndarray:
        """Return the (channels, frames) weights for `series`."""
        raise NotImplementedError

    def fit_mapping(self, scan: Image) -> VoxelMapping:
        return partial(apply_frame_weights, self.compute_weights(scan))

    def count_output_channels(self, input_channel_count: int) -> int:
        return self.count  # type: ignore[attr-defined]


@dataclass(frozen=True)
class TimeWindowsd(TemporalTransform, serialized_name="TimeWindowsd"):
    """Compute the baseline, then the mean enhancement in each window between `edges_s`.

    A series that ends before the last edge is extended with its last frame.
    """

    edges_s: tuple[float, ...] = (0, 8, 16, 28, 45, 70, 110, 170, 300)
    samples_per_window: int = 32

    def __post_init__(self) -> None:
        is_increasing = len(self.edges_s) > 1 and all(np.diff(self.edges_s) > 0)
        require(is_increasing, "edges_s", self.edges_s, "at least two strictly increasing times")

    @property
    def count(self) -> int:
        return len(self.edges_s)

    def compute_weights(self, series: Image) -> np.ndarray:
        times_s, baseline_indices = _align_to_bolus(series, self.bolus)
        baseline_weights = np.isin(np.arange(series.frames), baseline_indices) / len(baseline_indices)
        interpolate = partial(_compute_interpolation_weights, times_s, baseline_indices)
        windows_s = [np.linspace(start, stop, self.samples_per_window) for start, stop in pairwise(self.edges_s)]
        window_weights = [interpolate(window_s).mean(axis=0) - baseline_weights for window_s in windows_s]
        return np.stack([baseline_weights, *window_weights])


@dataclass(frozen=True)
class InterpolatedCurvesd(TemporalTransform, serialized_name="InterpolatedCurvesd"):
    """Interpolate each voxel's time curve at uniformly spaced times. This is the paper's segmenter input."""

    count: int = 50
    duration_s: float = 300.0
    start_s: float = -10.0

    def __post_init__(self) -> None:
        require_between("count", self.count, 2, MAX_TIME_SAMPLES, is_integer=True)

    def compute_weights(self, series: Image) -> np.ndarray:
        sample_times_s = self.start_s + np.linspace(0, self.duration_s, self.count)
        return _compute_interpolation_weights(*_align_to_bolus(series, self.bolus), sample_times_s)


@dataclass(frozen=True)
class PrincipalComponentsd(TemporalTransform, serialized_name="PrincipalComponentsd"):
    """Apply PCA over time, fitted per series on a uniform time axis. This is the paper's localiser input."""

    count: int = 5
    time_axis: InterpolatedCurvesd = field(default_factory=InterpolatedCurvesd)
    samples_per_axis: int = 48

    def __post_init__(self) -> None:
        require_between("count", self.count, 1, MAX_COMPONENTS, is_integer=True)

    def compute_weights(self, series: Image) -> np.ndarray:
        interpolation_weights = replace(self.time_axis, bolus=self.bolus).compute_weights(series)
        box = tuple(slice(None, None, max(size // self.samples_per_axis, 1)) for size in series.grid.shape)
        frame_covariance = np.cov(series.crop(box).voxels.reshape(series.frames, -1))
        covariance = interpolation_weights @ frame_covariance @ interpolation_weights.T
        components = np.linalg.eigh(covariance)[1].T[::-1][: self.count]
        # An eigenvector's sign is arbitrary, so make each one's largest loading positive.
        signs = np.sign(components[np.arange(self.count), np.abs(components).argmax(axis=1)])
        return (signs[:, None] * components) @ interpolation_weights


def apply_frame_weights(weights: np.ndarray, series: Image) -> Image:
    """Apply (channels, frames) `weights` at each voxel, slice by slice to avoid copying the whole series."""
    axis_order = np.argsort(-np.abs(series.voxels.strides[1:]))
    slices = series.voxels.transpose(axis_order[0] + 1, 0, *(axis_order[1:] + 1))
    output = np.empty((len(slices), *slices.shape[2:], len(weights)), np.float32)
    transposed_weights = np.ascontiguousarray(weights.T, np.float32)
    for source_slice, output_slice in zip(slices, output, strict=True):
        frames = np.ascontiguousarray(source_slice, np.float32).reshape(series.frames, -1)
        np.matmul(frames.T, transposed_weights, out=output_slice.reshape(-1, len(weights)))
    return replace(series, voxels=output.transpose(3, *np.argsort(axis_order)), frame_times_s=None)


def _align_to_bolus(series: Image, timing: BolusTiming) -> tuple[np.ndarray, np.ndarray]:
    """Return the frame times in seconds relative to the bolus arrival, and the indices of the baseline frames."""
    times_s, arrival_s = bolus.require_frame_times_s(series), bolus.find_bolus_arrival_s(series, timing)
    if arrival_s is None:
        remedy = "Pass the dynamic contrast-enhanced series."
        raise NoContrastError(f"{series.name}: no contrast agent arrives in this series. {remedy}")
    return times_s - arrival_s, bolus.select_baseline_frames(times_s, arrival_s, timing)


def _compute_interpolation_weights(
    times_s: np.ndarray, baseline_indices: np.ndarray, sample_times_s: np.ndarray
) -> np.ndarray:
    """Return (samples, frames) linear interpolation weights, excluding the frames before steady state."""
    start = baseline_indices[0]
    unit_vectors = np.eye(len(times_s))[:, start:]
    return np.stack([np.interp(sample_times_s, times_s[start:], vector) for vector in unit_vectors], axis=1)
