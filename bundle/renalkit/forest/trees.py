"""A trained forest and its posteriors."""

import functools
from dataclasses import dataclass

import numpy as np

from renalkit.forest.features import FEATURE_LENGTH, FUNCTIONS, compute_response, convert_features_to_voxels
from renalkit.utils.jit import compile_kernel

LEAF = -1  # value of `children` at a leaf node
BATCH_SIZE = 256  # voxels that traverse a tree together, so that their memory latencies overlap; heuristic
MAX_FEATURE_MM = 5000  # exclusive bound on the magnitude of a valid feature's offsets and sizes; heuristic


@dataclass(frozen=True, eq=False)
class Forest:
    """The concatenated nodes of all trees.

    A voxel goes to node `children + 1` if its response exceeds the node's threshold, and to `children` otherwise.
    """

    roots: np.ndarray
    children: np.ndarray
    features_mm: np.ndarray
    thresholds: np.ndarray
    histograms: np.ndarray

    @classmethod
    def join(cls, forests: list["Forest"]) -> "Forest":
        offsets = np.cumsum([0, *(len(forest.children) for forest in forests[:-1])])
        pairs = list(zip(forests, offsets, strict=True))
        children = [np.where(forest.children == LEAF, LEAF, forest.children + offset) for forest, offset in pairs]
        return cls(
            np.concatenate([forest.roots + offset for forest, offset in pairs]).astype(np.int32),
            np.concatenate(children).astype(np.int32),
            np.concatenate([forest.features_mm for forest in forests]),
            np.concatenate([forest.thresholds for forest in forests]),
            np.concatenate([forest.histograms for forest in forests]),
        )

    def predict_posteriors(
        self,
        integrals: np.ndarray,
        voxels: np.ndarray,
        spacing_mm: float,
        tree_indices: np.ndarray | slice = slice(None),
        first_tree_count: int | None = None,
        early_exit_posterior: float = 1.0,
    ) -> np.ndarray:
        """Return each voxel's leaf histogram averaged over trees, (n, classes).

        Args:
            integrals: (channels, x + 1, y + 1, z + 1) summed-volume tables.
            voxels: (n, 3) voxel indices.
            spacing_mm: Isotropic voxel spacing of the patch at scale 1.
            tree_indices: The trees to evaluate.
            first_tree_count: Number of trees evaluated before the early exit test. None evaluates all trees.
            early_exit_posterior: A voxel skips the remaining trees if one class has at least this mean posterior.
        """
        roots = np.ascontiguousarray(self.roots[tree_indices])
        features = convert_features_to_voxels(self.features_mm.astype(np.float32), spacing_mm)
        totals = np.zeros((len(voxels), self.histograms.shape[1]), np.float32)
        voxels = np.ascontiguousarray(voxels, np.int32)
        node_arrays = (self.children, features, self.thresholds, self.histograms.astype(np.float32))
        first_roots = roots[:first_tree_count]
        _accumulate_leaf_histograms(integrals, voxels, first_roots, *node_arrays, totals)
        uncertain = np.flatnonzero(functools.reduce(np.maximum, totals.T) < early_exit_posterior * len(first_roots))
        uncertain_totals, remaining_roots = totals[uncertain], roots[len(first_roots) :]
        _accumulate_leaf_histograms(integrals, voxels[uncertain], remaining_roots, *node_arrays, uncertain_totals)
        totals /= len(first_roots)
        totals[uncertain] = uncertain_totals / len(roots)
        return totals

    def is_valid(self, channel_count: int, class_count: int) -> bool:
        """Return whether the arrays are safe for the traversal kernel, which has no bounds checks."""
        node_count = len(self.children)
        parents = np.flatnonzero(self.children != LEAF)
        shapes = (self.features_mm.shape, self.thresholds.shape, self.histograms.shape)
        return bool(
            shapes == ((node_count, FEATURE_LENGTH), (node_count,), (node_count, class_count))
            and len(self.roots) > 0
            and ((self.roots >= 0) & (self.roots < node_count)).all()
            and ((self.children[parents] > parents) & (self.children[parents] < node_count - 1)).all()
            and (np.abs(self.features_mm) < MAX_FEATURE_MM).all()
            and (self.features_mm[:, [0, 4, 5, 6, 7, 11, 12, 13, 14]] >= 0).all()
            and (self.features_mm[:, [0, 7, 14]] < [channel_count, channel_count, len(FUNCTIONS)]).all()
        )


@compile_kernel
def _accumulate_leaf_histograms(
    integrals: np.ndarray,
    voxels: np.ndarray,
    roots: np.ndarray,
    children: np.ndarray,
    features: np.ndarray,
    thresholds: np.ndarray,
    histograms: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add to `totals` the leaf histogram of each voxel in each tree of `roots`."""
    nodes, active_slots = np.empty(BATCH_SIZE, np.uint32), np.empty(BATCH_SIZE, np.uint32)
    for start in range(0, len(voxels), BATCH_SIZE):
        slot_count = min(BATCH_SIZE, len(voxels) - start)
        for root in roots:
            for slot in range(slot_count):
                nodes[slot], active_slots[slot] = root, slot
            active_count = slot_count if children[root] != LEAF else 0
            while active_count:
                next_active_count = 0
                for position in range(active_count):
                    slot = active_slots[position]
                    node, voxel = nodes[slot], start + slot
                    x, y, z = voxels[voxel, 0], voxels[voxel, 1], voxels[voxel, 2]
                    response = compute_response(integrals, features, node, x, y, z)
                    nodes[slot] = children[node] + (response > thresholds[node])
                    active_slots[next_active_count] = slot
                    next_active_count += children[nodes[slot]] != LEAF
                active_count = next_active_count
            for slot in range(slot_count):
                for label in range(totals.shape[1]):
                    totals[start + slot, label] += histograms[nodes[slot], label]
