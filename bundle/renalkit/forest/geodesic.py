"""Intensity-weighted geodesic distance."""

import numpy as np
from numpy.typing import ArrayLike

from renalkit.utils.jit import compile_inline, compile_kernel

UNREACHED_MM = np.float32(1e30)
DEFAULT_TOLERANCE = 0.005  # heuristic
MAX_PASSES = 400  # heuristic


def compute_geodesic_distance_mm(
    intensity: np.ndarray,
    seeds: np.ndarray,
    spacing_mm: ArrayLike,
    mm_per_intensity: float,
    tolerance: float = DEFAULT_TOLERANCE,
) -> np.ndarray:
    """Return the minimum path cost from any seed to each voxel, on the 26-connected 3D grid.

    A step costs its length in mm plus `mm_per_intensity` times the absolute intensity change along it.

    Args:
        intensity: (x, y, z) image.
        seeds: (x, y, z) boolean mask of the voxels at distance 0.
        spacing_mm: Voxel spacing.
        mm_per_intensity: Cost of a unit intensity change, in mm.
        tolerance: Relative reduction of the summed distances per pass at which to stop. 0 gives the exact result.
    """
    # A one-voxel border removes the need for bounds checks in the kernel.
    weighted_intensity = np.zeros(np.add(intensity.shape, 2), np.float32)
    cost_mm = np.full(weighted_intensity.shape, UNREACHED_MM)
    interior = (slice(1, -1),) * 3
    np.multiply(intensity, np.float32(mm_per_intensity), out=weighted_intensity[interior], casting="unsafe")
    np.copyto(cost_mm[interior], 0, where=seeds)
    steps_mm = np.moveaxis(np.indices((2, 2, 2)), 0, -1) * np.asarray(spacing_mm, float)
    _sweep_distances(weighted_intensity, cost_mm, np.linalg.norm(steps_mm, axis=-1).astype(np.float32), tolerance)
    return cost_mm[interior]


def compute_chamfer_distance_mm(seeds: np.ndarray, spacing_mm: ArrayLike) -> np.ndarray:
    """Return the unweighted 26-connected distance to `seeds`: up to 13% above Euclidean, and much faster."""
    uniform_intensity = np.broadcast_to(np.float32(0), seeds.shape)
    return compute_geodesic_distance_mm(uniform_intensity, seeds, spacing_mm, 0, tolerance=np.inf)


@compile_inline
def _relax_row(
    costs: np.ndarray, values: np.ndarray, adjacent_costs: np.ndarray, adjacent_values: np.ndarray, step_mm: np.ndarray
) -> None:
    """Reduce a row's `costs` by the paths through each voxel's three neighbours in an adjacent row.

    `values` are weighted intensities. All rows except `costs` are padded by one voxel.
    """
    straight_mm, diagonal_mm = step_mm[0], step_mm[1]
    for k in range(len(costs)):
        value = values[k + 1]
        previous_cost = adjacent_costs[k] + abs(value - adjacent_values[k])
        next_cost = adjacent_costs[k + 2] + abs(value - adjacent_values[k + 2])
        straight_cost = adjacent_costs[k + 1] + abs(value - adjacent_values[k + 1]) + straight_mm
        costs[k] = min(costs[k], min(min(previous_cost, next_cost) + diagonal_mm, straight_cost))


@compile_kernel
def _sweep_distances(intensity: np.ndarray, distance: np.ndarray, step_mm: np.ndarray, tolerance: float) -> None:
    """Update the padded `distance` array in place by raster passes until it converges."""
    plane_count, row_count, row_length = distance.shape[0] - 2, distance.shape[1] - 2, distance.shape[2] - 2
    costs = np.empty(row_length, np.float32)
    row_step_mm = step_mm[0, 0, 1]
    row_sums = np.full((plane_count + 2, row_count + 2), np.inf)
    converged_passes = 0
    for pass_index in range(MAX_PASSES):
        # The passes start from each of the four edges in turn, so that paths can turn in any direction.
        plane_step = 1 - 2 * (pass_index % 2)
        row_step = plane_step * (1 - 2 * (pass_index // 2 % 2))
        reduction, total = 0.0, 0.0
        for plane in range(plane_count):
            i = plane + 1 if plane_step > 0 else plane_count - plane
            for row in range(row_count):
                j = row + 1 if row_step > 0 else row_count - row
                values, row_distance, previous_i = intensity[i, j], distance[i, j], i - plane_step
                for k in range(row_length):
                    costs[k] = row_distance[k + 1]
                _relax_row(costs, values, distance[previous_i, j - 1], intensity[previous_i, j - 1], step_mm[1, 1])
                _relax_row(costs, values, distance[previous_i, j], intensity[previous_i, j], step_mm[1, 0])
                _relax_row(costs, values, distance[previous_i, j + 1], intensity[previous_i, j + 1], step_mm[1, 1])
                _relax_row(costs, values, distance[i, j - row_step], intensity[i, j - row_step], step_mm[0, 1])
                changed = False
                for k in range(row_length):
                    changed |= costs[k] < row_distance[k + 1]
                if changed or pass_index == 0:
                    forward_cost, backward_cost, row_sum = UNREACHED_MM, UNREACHED_MM, 0.0
                    # Both directions use one loop because each has a serial dependency that prevents vectorisation.
                    for k in range(row_length):
                        forward_step = abs(values[k + 1] - values[k]) + row_step_mm
                        forward_cost = min(costs[k], forward_cost + forward_step)
                        costs[k] = forward_cost
                        reverse_k = row_length - 1 - k
                        backward_step = abs(values[reverse_k + 1] - values[reverse_k + 2]) + row_step_mm
                        backward_cost = min(costs[reverse_k], backward_cost + backward_step)
                        costs[reverse_k] = backward_cost
                    for k in range(row_length):
                        row_distance[k + 1] = costs[k]
                        row_sum += costs[k]
                    reduction += row_sums[i, j] - row_sum
                    row_sums[i, j] = row_sum
                total += row_sums[i, j]
        converged_passes = 0 if reduction > tolerance * total else converged_passes + 1
        # One converged pass meets a positive tolerance; an exact result requires one from each of the four edges.
        if pass_index >= 3 and converged_passes >= (1 if tolerance > 0 else 4):
            return
