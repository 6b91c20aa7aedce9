import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from renalkit.cascade.detection import compute_mask_bounds_mm
from renalkit.imaging.geometry import Grid, find_bounding_box, make_centred_affine, make_rotation_matrix
from renalkit.imaging.grid_alignment import align_to_grid
from renalkit.imaging.resample import resample
from renalkit.imaging.trilinear import interpolate, warp, warp_bytes
from tests.helpers import AFFINE, make_noise_image, reorder_axes

AXIS_ORDERS = st.permutations([0, 1, 2])
AXIS_FLIPS = st.tuples(*[st.sampled_from([1, -1])] * 3)


@given(AXIS_ORDERS, AXIS_FLIPS)
def test_to_canonical_is_invariant_to_axis_order(order, flips):
    image = make_noise_image(3)
    expected, actual = image.to_canonical(), reorder_axes(image, order, flips).to_canonical()
    assert np.array_equal(expected.voxels, actual.voxels)
    assert np.allclose(expected.affine, actual.affine)


@given(AXIS_ORDERS, AXIS_FLIPS, st.integers(0, 4))
def test_align_to_grid_restores_cropped_and_reordered_label(order, flips, start):
    scan, box = make_noise_image(), (slice(1, 5), slice(0, 6), slice(start, start + 1))
    expected = np.zeros_like(scan.voxels)
    expected[box] = scan.voxels[box]
    assert np.array_equal(align_to_grid(reorder_axes(scan.crop(box), order, flips), scan), expected)


@given(AXIS_ORDERS, AXIS_FLIPS, st.just((0, 0, 0)) | st.tuples(*[st.integers(-40, 40)] * 3), st.sampled_from([1, 2, 3]))
def test_resample_and_interpolate_match_scipy_on_parallel_and_oblique_grids(order, flips, angles_deg, frame_count):
    image = reorder_axes(make_noise_image(frame_count), order, flips)
    grid = Grid(
        (9, 4, 7),
        make_centred_affine(AFFINE[:3, 3] + 2.3, make_rotation_matrix(angles_deg) * [0.83, 1.7, 1.1]) @ AFFINE,
    )
    positions = image.grid.to_index(grid.to_world(np.indices(grid.shape).reshape(3, -1).T))
    volumes = image.voxels.reshape(-1, *image.grid.shape).astype(float)
    expected = np.array([ndimage.map_coordinates(volume, positions.T, order=1, mode="nearest") for volume in volumes])
    for method in (resample, interpolate):
        assert np.allclose(method(image, grid).reshape(frame_count, -1), expected, atol=0.01)
    is_outside = ((positions < -0.501) | (positions > np.subtract(image.grid.shape, 0.499))).any(axis=1)
    assert is_outside.any()
    assert (np.isneginf(resample(image, grid, outside=-np.inf).reshape(frame_count, -1)) == is_outside).all()


@given(st.integers(0, 10**6), st.tuples(*[st.floats(-40, 40)] * 3))
def test_compute_mask_bounds_is_tight_on_oblique_grid(seed, angles_deg):
    mask = np.random.default_rng(seed).random((9, 7, 5)) > 0.9
    mask[4, 3, 2], grid = (
        True,
        Grid(mask.shape, make_centred_affine([0, 0, 0], make_rotation_matrix(angles_deg)) @ AFFINE),
    )
    corners_mm = np.vstack(
        [grid.crop([slice(i, i + 1) for i in index]).get_corners_mm() for index in np.argwhere(mask)]
    )
    assert np.allclose(compute_mask_bounds_mm(mask, grid), [corners_mm.min(axis=0), corners_mm.max(axis=0)])


@given(st.integers(0, 10**6))
def test_find_bounding_box_matches_scipy(seed):
    mask = np.random.default_rng(seed).random((9, 7, 5)) > 0.99
    mask[4, 3, 2] = True
    assert find_bounding_box(mask) == ndimage.find_objects(mask.astype(int))[0]


def test_voxel_volume_is_invariant_to_shear():
    sheared = AFFINE.copy()
    sheared[1, 2] = 1.0
    assert Grid((1, 1, 1), sheared).voxel_volume_ml == pytest.approx(0.009)


@given(st.integers(0, 10**6), st.floats(-3, 3))
def test_warp_matches_scipy(seed, scale):
    random = np.random.default_rng(seed)
    volume, offsets = random.random((7, 6, 9), np.float32), random.standard_normal((3, 7, 6, 9), np.float32)
    expected = ndimage.map_coordinates(volume, np.indices(volume.shape) + scale * offsets, order=1, mode="nearest")
    assert np.allclose(warp(volume, offsets, scale), expected, atol=1e-5)


@given(st.integers(0, 10**6))
def test_warp_bytes_matches_scipy_and_keeps_last_channel_nearest(seed):
    random, shape = np.random.default_rng(seed), (9, 6, 38)
    source = random.integers(0, 256, (8, 7, 11, 4), np.uint8)
    nodes = random.uniform(-1, 11, (3, 4, 3, 11))
    positions = np.stack([ndimage.map_coordinates(axis, np.indices(shape) / 4, order=1) for axis in nodes])
    values = warp_bytes(source, nodes, shape, 4, 256).reshape(*shape, 4)
    for channel in range(3):
        expected = ndimage.map_coordinates(source[..., channel], positions, float, order=1, mode="nearest")
        # Positions are quantized to 1/128 voxel, in which a value can change by 2 along each axis.
        assert np.abs(values[..., channel] - expected).max() < 7.5
        assert abs(np.mean(values[..., channel] - expected)) < 0.3
    nearest = ndimage.map_coordinates(source[..., 3], positions, order=0, mode="nearest")
    assert np.mean(values[..., 3] == nearest) > 0.99


@given(st.integers(0, 10**6), st.booleans())
def test_repeated_resampling_matches_default(seed, is_oblique):
    random, image = np.random.default_rng(seed), make_noise_image(2)
    grid = Grid.from_box(image.grid.get_bounds_mm().mean(axis=0) + random.normal(0, 2, 3), (-14, 13, 17), (9, 8, 7))
    grid.affine[0, 1] = 0.3 * is_oblique
    assert np.allclose(resample(image, grid, -5, is_repeated=True), resample(image, grid, -5), atol=0.01)
