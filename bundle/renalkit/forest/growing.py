"""Grow a tree breadth-first, so that each volume is read once per level while it is in cache."""

from dataclasses import dataclass

import numpy as np

from renalkit.forest.features import FEATURE_LENGTH, compute_responses, convert_features_to_voxels, draw_features
from renalkit.forest.trees import LEAF, Forest
from renalkit.transforms.serialization import SerializableConfig
from renalkit.utils.errors import require_between
from renalkit.utils.jit import compile_kernel

FEATURE_STEPS_PER_MM = 8  # the models' float16 storage represents multiples of 1/8 mm exactly up to 256 mm
MIN_RESPONSE_RANGE = 0.05  # in quantisation levels; responses are means of integers, so less is rounding error


@dataclass(frozen=True)
class Stage(SerializableConfig, serialized_name="Stage"):
    """Settings of one forest.

    Each stage after the first also receives the current estimate, and classifies only voxels near its surface.
    """

    trees: int = 12
    samples_per_tree: int = 60_000
    max_depth: int = 18
    min_leaf_samples: int = 10
    features_per_node: int = 100
    thresholds_per_feature: int = 10
    # A node with more samples selects its split from a random subset of about this size. None uses all samples.
    max_split_samples: int | None = None
    max_offset_mm: float = 40.0
    max_box_mm: float = 24.0
    stride: int = 1  # classify every n-th voxel along each axis, and interpolate between them
    band_mm: float = 10.0
    # Skip the remaining trees for a voxel if the first `first_trees` give one class a posterior of `unanimous` or more.
    early_exit: bool = True
    first_trees: int = 3
    unanimous: float = 0.99

    def __post_init__(self) -> None:
        limits = {"trees": 1000, "samples_per_tree": 10**7, "max_depth": 40, "min_leaf_samples": 10**6, "stride": 8}
        for name, maximum in (limits | {"features_per_node": 2000, "thresholds_per_feature": 255}).items():
            require_between(name, getattr(self, name), 1, maximum, is_integer=True)
        for name in ("max_offset_mm", "max_box_mm", "band_mm"):
            require_between(name, getattr(self, name), 0, 256)
        if self.max_split_samples is not None:
            require_between("max_split_samples", self.max_split_samples, 10, 10**7, is_integer=True)


@dataclass(frozen=True, eq=False)
class Samples:
    """Training voxels, sorted by `volume_indices`, which index into `integrals`."""

    integrals: list[np.ndarray]
    volume_indices: np.ndarray
    voxels: np.ndarray
    labels: np.ndarray
    class_count: int

    def compute_responses(
        self, sample_indices: np.ndarray, features: np.ndarray, first_rows: np.ndarray, feature_count: int
    ) -> np.ndarray:
        """Return the (samples, feature_count) responses of consecutive features.

        Args:
            sample_indices: (samples,) ascending indices of the samples to evaluate.
            features: (n, 15) features in voxels.
            first_rows: (samples,) index of each sample's first feature.
            feature_count: Number of features per sample.
        """
        responses = np.empty((len(sample_indices), feature_count), np.float32)
        voxels = self.voxels[sample_indices]
        bounds = np.searchsorted(self.volume_indices[sample_indices], np.arange(len(self.integrals) + 1))
        for integrals, start, stop in zip(self.integrals, bounds[:-1], bounds[1:], strict=True):
            compute_responses(integrals, voxels[start:stop], features, first_rows[start:stop], responses[start:stop])
        return responses


def grow_tree(samples: Samples, stage: Stage, spacing_mm: float, rng: np.random.Generator) -> Forest:
    """Return a forest of one tree, trained on `samples`.

    Args:
        samples: Training voxels and their labels.
        stage: Tree and feature settings.
        spacing_mm: Isotropic voxel spacing of the patches at scale 1.
        rng: Random number generator.
    """
    candidate_count, class_count = stage.features_per_node, samples.class_count
    active_samples = np.arange(len(samples.labels))
    node_indices = np.zeros(len(active_samples), np.int64)
    node_count, next_level_start, levels = 1, 1, []
    for depth in range(stage.max_depth + 1):
        labels = samples.labels[active_samples]
        class_counts = np.bincount(node_indices * class_count + labels, minlength=node_count * class_count)
        class_counts = class_counts.reshape(node_count, class_count)
        node_sizes = class_counts.sum(axis=1)
        children = np.full(node_count, LEAF, np.int32)
        features_mm, thresholds = np.zeros((node_count, FEATURE_LENGTH), np.float16), np.zeros(node_count, np.float32)
        histograms = (class_counts / node_sizes.clip(1)[:, None]).astype(np.float16)
        levels.append((children, features_mm, thresholds, histograms))
        is_splittable = (class_counts.max(axis=1) < node_sizes) & (node_sizes >= 2 * stage.min_leaf_samples)
        if depth == stage.max_depth or not is_splittable.any():
            break

        sampling_probability = np.minimum((stage.max_split_samples or len(labels)) / node_sizes.clip(1), 1)
        is_sampled = rng.random(len(labels)) < (sampling_probability * is_splittable)[node_indices]
        node_ranks = (np.cumsum(is_splittable) - 1)[node_indices[is_sampled]]
        feature_count, channel_count = is_splittable.sum() * candidate_count, len(samples.integrals[0])
        candidates_mm = draw_features(rng, feature_count, channel_count, stage.max_offset_mm, stage.max_box_mm)
        candidates_mm = np.rint(candidates_mm * FEATURE_STEPS_PER_MM) / FEATURE_STEPS_PER_MM
        candidates, first_rows = convert_features_to_voxels(candidates_mm, spacing_mm), node_ranks * candidate_count
        responses = samples.compute_responses(active_samples[is_sampled], candidates, first_rows, candidate_count)
        order = np.argsort(node_ranks, kind="stable")
        bounds = np.searchsorted(node_ranks[order], np.arange(is_splittable.sum() + 1))
        labels = labels[is_sampled]
        best_features, best_thresholds = find_best_splits(
            responses, labels, order, bounds, class_count, stage.thresholds_per_feature, stage.min_leaf_samples
        )

        split_ranks = np.flatnonzero(best_features >= 0)
        if not len(split_ranks):
            break
        split_nodes = np.flatnonzero(is_splittable)[split_ranks]
        features_mm[split_nodes] = candidates_mm[split_ranks * candidate_count + best_features[split_ranks]]
        thresholds[split_nodes] = best_thresholds[split_ranks]
        children[split_nodes] = next_level_start + 2 * np.arange(len(split_nodes))
        is_in_split_node = children[node_indices] != LEAF
        active_samples, node_indices = active_samples[is_in_split_node], node_indices[is_in_split_node]
        features = convert_features_to_voxels(features_mm.astype(np.float32), spacing_mm)
        is_above = samples.compute_responses(active_samples, features, node_indices, 1)[:, 0] > thresholds[node_indices]
        node_indices = children[node_indices].astype(np.int64) - next_level_start + is_above
        node_count = 2 * len(split_nodes)
        next_level_start += node_count
    return Forest(np.zeros(1, np.int32), *(np.concatenate(arrays) for arrays in zip(*levels, strict=True)))


@compile_kernel
def find_best_splits(
    responses: np.ndarray,
    labels: np.ndarray,
    order: np.ndarray,
    bounds: np.ndarray,
    class_count: int,
    threshold_count: int,
    min_leaf_samples: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Find each node's feature and threshold with the highest information gain.

    Args:
        responses: (samples, candidates) feature responses.
        labels: (samples,) class indices.
        order: Sample indices sorted by node.
        bounds: (nodes + 1,) offsets; a node's samples are `order[bounds[node]:bounds[node + 1]]`.
        class_count: Number of classes.
        threshold_count: Thresholds per feature, evenly spaced strictly between its minimum and maximum response.
        min_leaf_samples: Minimum number of samples on each side of a split.

    Returns:
        The (nodes,) candidate indices, -1 where a node has no valid split, and the (nodes,) thresholds.
    """
    candidate_count = responses.shape[1]
    best_features, best_thresholds = np.full(len(bounds) - 1, -1), np.zeros(len(bounds) - 1, np.float32)
    n_log_n = np.zeros((bounds[1:] - bounds[:-1]).max() + 1)
    for sample_count in range(1, len(n_log_n)):
        n_log_n[sample_count] = sample_count * np.log(sample_count)
    min_response, max_response = np.empty(candidate_count, np.float32), np.empty(candidate_count, np.float32)
    histogram = np.empty((candidate_count, threshold_count + 1, class_count), np.int32)
    class_counts, left_counts = np.empty(class_count, np.int64), np.empty(class_count, np.int64)
    for node in range(len(best_features)):
        node_samples = order[bounds[node] : bounds[node + 1]]
        min_response[:], max_response[:], histogram[:], class_counts[:] = np.inf, -np.inf, 0, 0
        for sample in node_samples:
            class_counts[labels[sample]] += 1
            for feature in range(candidate_count):
                min_response[feature] = min(min_response[feature], responses[sample, feature])
                max_response[feature] = max(max_response[feature], responses[sample, feature])
        ranges = max_response - min_response
        bins_per_unit = np.where(ranges > MIN_RESPONSE_RANGE, np.float32(threshold_count + 1) / ranges, np.float32(0))
        for sample in node_samples:
            for feature in range(candidate_count):
                bin_index = int((responses[sample, feature] - min_response[feature]) * bins_per_unit[feature])
                histogram[feature, np.uint32(min(bin_index, threshold_count)), labels[sample]] += 1
        min_entropy = n_log_n[len(node_samples)] - n_log_n[class_counts].sum() - 1e-9
        for feature in range(candidate_count):
            left_counts[:], count = 0, 0
            for threshold_index in range(threshold_count):
                entropy = 0.0
                for label in range(class_count):
                    left_counts[label] += histogram[feature, threshold_index, label]
                    count += histogram[feature, threshold_index, label]
                    entropy -= n_log_n[left_counts[label]] + n_log_n[class_counts[label] - left_counts[label]]
                entropy += n_log_n[count] + n_log_n[len(node_samples) - count]
                if entropy < min_entropy and min(count, len(node_samples) - count) >= min_leaf_samples:
                    min_entropy, best_features[node] = entropy, feature
                    best_thresholds[node] = min_response[feature] + (threshold_index + 1) / bins_per_unit[feature]
    return best_features, best_thresholds
