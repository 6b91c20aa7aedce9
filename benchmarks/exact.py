"""Reference implementation of the geodesic distance."""

from itertools import product

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse


def compute_dijkstra_distance_mm(
    intensity: np.ndarray, seeds: np.ndarray, spacing_mm: ArrayLike, mm_per_intensity: float
) -> np.ndarray:
    """Compute exact shortest paths with SciPy, on the same 26-neighbour graph as `compute_geodesic_distance_mm`.

    Args:
        intensity: Image of shape (x, y, z).
        seeds: Boolean mask of the source voxels, of shape (x, y, z).
        spacing_mm: Voxel size along each axis, in mm.
        mm_per_intensity: Edge cost per unit of absolute intensity difference, in mm.

    Returns:
        Distance from each voxel to the nearest seed, in mm, of shape (x, y, z).
    """
    node_indices, node_values = np.arange(intensity.size).reshape(intensity.shape), np.asarray(intensity, float).ravel()
    edge_starts, edge_ends, edge_costs_mm = [], [], []
    for offset in list(product((-1, 0, 1), repeat=3))[14:]:
        boxes = [
            tuple(
                slice(max(sign * shift, 0), size + min(sign * shift, 0))
                for shift, size in zip(offset, intensity.shape, strict=True)
            )
            for sign in (-1, 1)
        ]
        start_nodes, end_nodes = (node_indices[box].ravel() for box in boxes)
        edge_starts.append(start_nodes)
        edge_ends.append(end_nodes)
        edge_costs_mm.append(
            np.linalg.norm(np.multiply(offset, spacing_mm))
            + mm_per_intensity * np.abs(node_values[start_nodes] - node_values[end_nodes])
        )
    graph = sparse.csr_matrix(
        (np.concatenate(edge_costs_mm), (np.concatenate(edge_starts), np.concatenate(edge_ends))), (intensity.size,) * 2
    )
    return sparse.csgraph.dijkstra(graph, directed=False, indices=np.flatnonzero(seeds), min_only=True).reshape(
        intensity.shape
    )
