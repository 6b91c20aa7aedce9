"""Box features on integral volumes.

A feature is a row of 15 numbers: the channel, offset (3) and size (3) of each of two boxes, then the index of the
function that combines their means. Models store lengths in mm; kernels take the box corners in voxels.
"""

import numpy as np

from renalkit.utils.jit import compile_inline, compile_kernel

FUNCTIONS = ("a", "a - b", "|a - b|", "a + b", "min(a, b)", "max(a, b)")  # of the box means a and b
FEATURE_LENGTH = 15
LEVELS = 4095  # the quantised value of 1; sums are modulo 2^32, so a box of up to 2^20 voxels is exact
MAX_BOX_VOXELS = 100  # edge length, excluding the centre voxel, that keeps a box under 2^20 voxels
SAME_CHANNEL_PROBABILITY = 0.75  # that the second box is forced to use the first box's channel; heuristic


def draw_features(
    rng: np.random.Generator, feature_count: int, channel_count: int, max_offset_mm: float, max_size_mm: float
) -> np.ndarray:
    """Draw random features, favouring small offsets and small boxes.

    Args:
        rng: Random number generator.
        feature_count: Number of features.
        channel_count: Number of channels to select from.
        max_offset_mm: Maximum offset of a box's centre along each axis.
        max_size_mm: Maximum edge length of a box.

    Returns:
        (feature_count, 15) features with lengths in mm.
    """
    random_values = rng.random((feature_count, 2, 10), np.float32)
    boxes = np.empty((feature_count, 2, 7), np.float32)
    boxes[..., 0] = np.floor(random_values[..., 0] * channel_count)
    np.copyto(boxes[:, 1, 0], boxes[:, 0, 0], where=random_values[:, 1, 9] < SAME_CHANNEL_PROBABILITY)
    boxes[..., 1:4] = (2 * random_values[..., 1:4] - 1) * (max_offset_mm * random_values[..., 7:8] ** 3)
    boxes[..., 4:7] = random_values[..., 4:7] * (max_size_mm * random_values[..., 8:9] ** 2)
    return np.column_stack([boxes.reshape(feature_count, 14), np.floor(random_values[:, 0, 9] * len(FUNCTIONS))])


@compile_kernel
def convert_features_to_voxels(features_mm: np.ndarray, spacing_mm: float) -> np.ndarray:
    """Return the features with each box as start and exclusive stop offsets in voxels.

    Box sizes are odd, so that each box is centred on a voxel.
    """
    features = np.empty(features_mm.shape, np.int16)
    for row in range(len(features)):
        for column in (0, 7, 14):
            features[row, column] = features_mm[row, column]
        for column in (1, 2, 3, 8, 9, 10):
            centre = round(features_mm[row, column] / spacing_mm)
            half_size = min(round(features_mm[row, column + 3] / spacing_mm / 2), MAX_BOX_VOXELS // 2)
            features[row, column], features[row, column + 3] = centre - half_size, centre + half_size + 1
    return features


def allocate_integrals(channel_count: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros((channel_count, *np.add(shape, 1)), np.uint32)


def integrate(channels: list[np.ndarray], integrals: np.ndarray) -> None:
    """Write each channel's summed-volume table into `integrals`, which comes from `allocate_integrals`."""
    for channel, integral in zip(channels, integrals, strict=False):
        _integrate_channel(np.ascontiguousarray(channel, np.float32), integral)


@compile_kernel
def _integrate_channel(channel: np.ndarray, integral: np.ndarray) -> None:
    for i in range(channel.shape[0]):
        for j in range(channel.shape[1]):
            row, values = integral[i + 1, j + 1], channel[i, j]
            running_sum = 0
            for k in range(len(values)):
                running_sum += int(values[k] * LEVELS + 0.5)
                row[k + 1] = running_sum
            previous_plane, previous_row, diagonal = integral[i, j + 1], integral[i + 1, j], integral[i, j]
            for k in range(len(row)):
                row[k] += previous_plane[k] + previous_row[k] - diagonal[k]


@compile_inline
def _clamp_span(start: int, stop: int, size: int) -> tuple[np.uint64, np.uint64]:
    """Clamp a box's range so that a box outside the volume covers the border voxels.

    The indices are unsigned, so that numba omits its check for negative indices.
    """
    return np.uint64(min(max(start, 0), size - 2)), np.uint64(min(max(stop, 1), size - 1))


@compile_inline
def _compute_box_mean(
    integrals: np.ndarray, features: np.ndarray, row: int, column: int, x: int, y: int, z: int
) -> np.float32:
    channel = np.uint64(features[row, column])
    x0, x1 = _clamp_span(x + features[row, column + 1], x + features[row, column + 4], integrals.shape[1])
    y0, y1 = _clamp_span(y + features[row, column + 2], y + features[row, column + 5], integrals.shape[2])
    z0, z1 = _clamp_span(z + features[row, column + 3], z + features[row, column + 6], integrals.shape[3])
    upper_sum = integrals[channel, x1, y1, z1] - integrals[channel, x1, y1, z0]
    upper_sum += integrals[channel, x1, y0, z0] - integrals[channel, x1, y0, z1]
    lower_sum = integrals[channel, x0, y1, z1] - integrals[channel, x0, y1, z0]
    lower_sum += integrals[channel, x0, y0, z0] - integrals[channel, x0, y0, z1]
    return np.float32(np.uint32(upper_sum - lower_sum)) / np.float32(np.uint32((x1 - x0) * (y1 - y0) * (z1 - z0)))


@compile_inline
def compute_response(integrals: np.ndarray, features: np.ndarray, row: int, x: int, y: int, z: int) -> np.float32:
    """Return the response of one feature at one voxel, in units of 1/LEVELS of a channel's range.

    Args:
        integrals: (channels, x + 1, y + 1, z + 1) summed-volume tables.
        features: (n, 15) features from `convert_features_to_voxels`.
        row: Index into `features`.
        x: Voxel index along axis 0.
        y: Voxel index along axis 1.
        z: Voxel index along axis 2.
    """
    a = _compute_box_mean(integrals, features, row, 0, x, y, z)
    b = _compute_box_mean(integrals, features, row, 7, x, y, z)
    # Computing all six functions and indexing is faster than an unpredictable branch.
    return (a, a - b, abs(a - b), a + b, min(a, b), max(a, b))[features[row, 14]]


@compile_kernel
def compute_responses(
    integrals: np.ndarray, voxels: np.ndarray, features: np.ndarray, first_rows: np.ndarray, responses: np.ndarray
) -> None:
    """Evaluate a range of consecutive features at each voxel.

    Args:
        integrals: (channels, x + 1, y + 1, z + 1) summed-volume tables.
        voxels: (samples, 3) voxel indices.
        features: (n, 15) features from `convert_features_to_voxels`.
        first_rows: (samples,) index of each voxel's first feature.
        responses: (samples, candidates) output array.
    """
    for sample in range(len(voxels)):
        x, y, z = voxels[sample, 0], voxels[sample, 1], voxels[sample, 2]
        for candidate in range(responses.shape[1]):
            row = np.uint64(first_rows[sample] + candidate)
            responses[sample, candidate] = compute_response(integrals, features, row, x, y, z)
