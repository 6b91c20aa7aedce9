import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.sparse import coo_array, csgraph
from scipy.spatial import KDTree

from renalkit import read_image
from renalkit.forest.geodesic import compute_geodesic_distance_mm
from renalkit.imaging.geometry import find_bounding_box


def compute_dijkstra_distance_mm(intensity, seeds, spacing_mm, mm_per_intensity):
    """Return the exact distance by SciPy's Dijkstra, on the graph of all voxel pairs that share a corner."""
    voxels, values = np.argwhere(np.ones(seeds.shape)), intensity.astype(float).ravel()
    starts, ends = KDTree(voxels).query_pairs(1, p=np.inf, output_type="ndarray").T
    lengths_mm = np.linalg.norm((voxels[starts] - voxels[ends]) * spacing_mm, axis=1)
    costs_mm = lengths_mm + mm_per_intensity * np.abs(values[starts] - values[ends])
    graph = coo_array((costs_mm, (starts, ends)), (seeds.size, seeds.size))
    return csgraph.dijkstra(graph, directed=False, indices=np.flatnonzero(seeds), min_only=True).reshape(seeds.shape)


@given(st.integers(0, 10**6), st.tuples(*[st.floats(0.5, 5)] * 3), st.tuples(*[st.integers(1, 8)] * 3))
@example(58, (2.0, 1.0, 1.0), (6, 5, 4))
def test_geodesic_distance_matches_dijkstra_at_zero_tolerance(seed, spacing_mm, shape):
    random = np.random.default_rng(seed)
    intensity, seeds = random.uniform(0, 100, shape), random.random(shape) > 0.98
    seeds.flat[0] = True
    assert np.allclose(
        compute_geodesic_distance_mm(intensity, seeds, spacing_mm, 0.5, 0),
        compute_dijkstra_distance_mm(intensity, seeds, spacing_mm, 0.5),
        rtol=1e-4,
        atol=1e-3,
    )


def test_geodesic_distance_is_in_millimetres():
    seeds = np.zeros((5, 4, 3), bool)
    seeds[0, 0, 0] = True
    distance_mm = compute_geodesic_distance_mm(np.zeros(seeds.shape), seeds, (1, 2, 5), 1)
    assert [distance_mm[4, 0, 0], distance_mm[0, 3, 0], distance_mm[0, 0, 2]] == pytest.approx([4, 6, 10])


def test_geodesic_distance_is_within_two_percent_of_dijkstra_on_real_ct(real_data):
    label = read_image(real_data / "ct" / "btcv0040_label.nii.gz")
    box = tuple(
        slice(axis_slice.start, axis_slice.stop, step)
        for axis_slice, step in zip(find_bounding_box(label.voxels == 1, (20, 20, 5)), (2, 2, 1), strict=True)
    )
    scan = read_image(real_data / "ct" / "btcv0040_image.nii.gz").crop(box)
    seeds = label.voxels[box] == 1
    seeds[..., np.arange(seeds.shape[2]) != seeds.shape[2] // 2] = False
    arguments = (scan.voxels, seeds, scan.grid.spacing_mm, 0.5)
    approximate_mm, exact_mm = compute_geodesic_distance_mm(*arguments), compute_dijkstra_distance_mm(*arguments)
    assert np.mean(np.abs(approximate_mm[~seeds] / exact_mm[~seeds] - 1)) < 0.02
