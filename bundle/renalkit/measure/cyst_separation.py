"""Separation of touching cysts, at the septa and the constrictions between them."""

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import Grid, find_bounding_box
from renalkit.imaging.image import Image
from renalkit.imaging.resample import resample, shrink

FACE_AREA_FACTOR = 2 / 3  # the area of a curved surface, relative to that of its voxel faces
# These were set on simulated patients with other seeds than the benchmark's.
MIN_SPACING_MM = 1.5
MAX_VOXEL_COUNT = 150_000  # of cyst on the working grid, which bounds the time
SEPTUM_WIDTH_VOXELS = 3
SEPTUM_DEPTH = 0.15  # of the intensity difference between fluid and tissue
EDGE_HEIGHT = 0.45  # in the same unit, between adjacent cysts with different contents
MAX_NOISE_SD = 0.08  # in the same unit; more noise, as on most CT, would pass for septa
DENOISING_SD_VOXELS = (0.4, 1.5)  # at that noise, and at most
SMOOTHING_SD_VOXELS = 0.7
MIN_SADDLE_RATIO = 0.9  # of the neck between two regions to the smaller one's radius, for them to be one cyst
# These were set by eye on three real patients, whose large cysts were split where alternate slices differ in signal.
MIN_CONTACT_RATIO = 0.9  # of the face between two regions to the smaller one's cross-section
SEPTUM_PENALTY = 3.5  # on that ratio, per unit of septum depth
MERGE_ROUND_COUNT = 3


def separate_cysts(scan: Image, is_cyst: np.ndarray, tissue_intensity: float) -> np.ndarray:
    """Return a positive integer for each cyst, and 0 elsewhere. The values are not consecutive.

    Args:
        scan: A crop of a volume around one kidney.
        is_cyst: The non-empty boolean mask of its cysts, (x, y, z).
        tissue_intensity: The typical intensity of the kidney's other tissue.
    """
    from skimage.segmentation import watershed

    spacing_mm = max(np.cbrt(1000 * is_cyst.sum() * scan.grid.voxel_volume_ml / MAX_VOXEL_COUNT), MIN_SPACING_MM)
    source_grid = scan.grid.crop(find_bounding_box(is_cyst, 1))
    shape = np.maximum(np.rint(source_grid.spacing_mm * source_grid.shape / spacing_mm), 1).astype(int)
    steps = np.divide(source_grid.shape, shape)
    affine = source_grid.affine @ np.diag([*steps, 1])
    affine[:3, 3] = source_grid.to_world((steps - 1) / 2)
    grid = Grid(tuple(shape.tolist()), affine)
    inside = resample(shrink(scan.replace_voxels(is_cyst), spacing_mm), grid) > 0.5
    contrast = float(np.median(scan.voxels[is_cyst])) - tissue_intensity
    fluid = (resample(shrink(scan, spacing_mm), grid) - np.float32(tissue_intensity)) / np.float32(contrast or 1)
    fluid = _reduce_noise(fluid, inside)
    closed = ndimage.grey_closing(fluid, SEPTUM_WIDTH_VOXELS)
    lumen = inside & (closed - fluid < SEPTUM_DEPTH) & (ndimage.grey_dilation(fluid, 3) - fluid < EDGE_HEIGHT)
    depth = ndimage.gaussian_filter(ndimage.distance_transform_edt(lumen).astype(np.float32), SMOOTHING_SD_VOXELS)
    peaks, _ = ndimage.label((depth == ndimage.maximum_filter(depth, 3)) & inside, np.ones((3, 3, 3)))
    regions = _merge_regions(watershed(-depth, peaks, mask=inside), depth)
    for _ in range(MERGE_ROUND_COUNT):
        regions = _merge_fragments(regions, closed - fluid)
    # Each voxel takes a region that its nearest working voxel is in or beside. The rest are specks of their own.
    regions = np.where(regions > 0, regions, ndimage.grey_dilation(regions, 3))
    indices = np.rint(grid.to_index(scan.grid.to_world(np.argwhere(is_cyst)))).astype(int).clip(0, shape - 1)
    labels = np.zeros(is_cyst.shape, np.int32)
    labels[is_cyst] = regions[tuple(indices.T)]
    specks, _ = ndimage.label(is_cyst & (labels == 0))
    return np.where(specks > 0, specks + regions.max(), labels)


def _reduce_noise(fluid: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Smooth `fluid` as much as the noise within the boolean mask `inside` requires."""
    pairs = [np.delete(inside, 0, axis) & np.delete(inside, -1, axis) for axis in range(3)]
    differences = [abs(np.diff(fluid, axis=axis)[is_pair]) for axis, is_pair in enumerate(pairs) if is_pair.any()]
    # The lower quartile excludes the septa. For white noise it is 0.45 standard deviations.
    noise_sd = max((np.quantile(values, 0.25) / 0.45 for values in differences), default=0)
    sd_voxels = min(DENOISING_SD_VOXELS[0] * (noise_sd / MAX_NOISE_SD) ** (2 / 3), DENOISING_SD_VOXELS[1])
    return ndimage.gaussian_filter(fluid, sd_voxels) if noise_sd > MAX_NOISE_SD else fluid


def _merge_regions(regions: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Merge the adjacent `regions` between which `depth` falls little below the lower of their maxima."""
    count, (first, second, saddles) = int(regions.max()) + 1, _list_faces(regions, depth, np.minimum)
    maxima = np.zeros(count, np.float32)
    np.maximum.at(maxima, regions.ravel(), depth.ravel())
    order = np.flatnonzero(saddles >= MIN_SADDLE_RATIO * np.minimum(maxima[first], maxima[second]))
    order = order[np.argsort(-saddles[order])]
    parents = np.arange(count)
    for index in order[np.sort(np.unique(first[order] * np.int64(count) + second[order], return_index=True)[1])]:
        lower, higher = sorted((parents[first[index]], parents[second[index]]), key=maxima.__getitem__)
        if saddles[index] >= MIN_SADDLE_RATIO * maxima[lower]:
            parents[parents == lower] = higher
    return parents[regions]


def _merge_fragments(regions: np.ndarray, septum_depth: np.ndarray) -> np.ndarray:
    """Merge each region into a larger one, if they share a face that is too wide for two cysts and shows no septum."""
    count, (first, second, depths) = int(regions.max()) + 1, _list_faces(regions, septum_depth, np.maximum)
    sizes = np.bincount(regions.ravel())
    ranks = sizes.argsort(kind="stable").argsort()
    smaller, larger = np.where(ranks[first] < ranks[second], (first, second), (second, first))
    pairs, pair_indices, face_counts = np.unique(smaller * np.int64(count) + larger, False, True, True)
    smaller, larger = np.divmod(pairs, count)
    cross_sections = np.pi * (sizes[smaller] * 3 / (4 * np.pi)) ** (2 / 3)
    scores = FACE_AREA_FACTOR * face_counts / cross_sections
    scores -= SEPTUM_PENALTY * np.bincount(pair_indices, depths, len(pairs)) / face_counts
    parents = np.arange(count)
    for index in np.argsort(scores)[len(scores) - np.count_nonzero(scores > MIN_CONTACT_RATIO) :]:
        parents[smaller[index]] = larger[index]
    while not np.array_equal(parents, grandparents := parents[parents]):
        parents = grandparents
    return parents[regions]


def _list_faces(regions: np.ndarray, values: np.ndarray, combine: np.ufunc) -> tuple[np.ndarray, ...]:
    """Return both regions and the combination of both `values`, for each voxel face between two regions."""
    faces = []
    for axis in range(3):
        labels, moved = np.moveaxis(regions, axis, 0), np.moveaxis(values, axis, 0)
        is_face = (labels[1:] != labels[:-1]) & (labels[1:] > 0) & (labels[:-1] > 0)
        faces.append((labels[1:][is_face], labels[:-1][is_face], combine(moved[1:][is_face], moved[:-1][is_face])))
    return tuple(map(np.concatenate, zip(*faces, strict=True)))
