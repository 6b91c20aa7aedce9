"""Symmetric deformable registration of one kidney between two scans, and its change in volume.

A point x of a space midway between the scans lies at c1 + x - u(x) in the first and at c2 + x + u(x) in the second,
where c is the centroid of the kidney's mask and u is a cubic B-spline. Swapping the scans therefore only negates u.
Gauss-Newton steps minimise a robust difference of the locally normalised intensities, plus a bending penalty.

`python -m benchmarks.growth_accuracy peer` compares this with ITK's B-spline registration.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy import linalg, ndimage

from renalkit.imaging.geometry import Grid, find_bounding_box, find_nonzero_indices, make_affine
from renalkit.imaging.image import Image
from renalkit.imaging.resample import apply_along_axes, sample_points, shrink


class _Level(NamedTuple):
    voxel_factor: float  # relative to the finest spacing
    interval_count: int  # of the spline, along an axis of average length
    bending_weight: float  # relative to the mean curvature of the data term
    iteration_count: int


# These were set on warped copies and simulated pairs with other seeds than the benchmark's.
LEVELS = (_Level(3, 1, 1.0, 12), _Level(2, 3, 0.1, 8), _Level(1, 5, 0.03, 4))
MAX_VOXEL_COUNT = 120_000  # of the finest grid, so that the time does not depend on the kidney's size
MIN_SPACING_MM = 1.5
REGION_MARGIN_VOXELS = 2  # around the masks; other organs slide past the kidney
WINDOW_SD_MM = 5.0  # in which intensities are normalised; with 12 mm, a blurrier scan appears 0.5% smaller
VARIANCE_FLOOR_FRACTION = 0.1  # of the kidney's variance; limits the amplification of noise inside a large cyst
OUTLIER_SD = 2.0  # the residual at which a voxel's weight is halved
MIN_RESIDUAL_SD = 0.001
SMOOTHING_SD_VOXELS = 0.6
SOURCE_MARGIN_MM = 30.0
DAMPING = 1e-3  # relative to the mean curvature of the data term
MIN_VARIANCE = 1e-12
# The error model, which was set on the same pairs and on one real volunteer's rescans.
SURFACE_ERROR_MM = 0.7  # at a correlation of 0
REGION_ERROR_FRACTION = 0.03
MIN_LOG_CHANGE_SD = 0.002


@dataclass(frozen=True, eq=False)
class KidneyRegistration:
    """The correspondence of one kidney in two scans, sampled on a grid in the midway space.

    Attributes:
        points_mm: The position of each voxel in the first and in the second scan, (2, 3, x, y, z).
        volumes_ml: The volume that each voxel covers in each scan, (2, x, y, z).
        weights: The fraction of each voxel that is integrated over, (x, y, z).
        correlation: Of the registered intensities, from -1 to 1.
        strain: The RMS distortion of the kidney's shape, apart from rotation and uniform scaling.
    """

    points_mm: np.ndarray
    volumes_ml: np.ndarray
    weights: np.ndarray
    correlation: float
    strain: float

    @property
    def kidney_volumes_ml(self) -> np.ndarray:
        """The volume of the same tissue in each scan, (2,)."""
        return (self.volumes_ml * self.weights).sum(axis=(1, 2, 3), dtype=float)

    def fit_rigid_map(self) -> np.ndarray:
        """Return the (4, 4) rotation and translation that best map the kidney from the first scan to the second."""
        first_mm, second_mm = self.points_mm[:, :, self.weights >= self.weights.max() / 2].astype(float)
        first_centre_mm, second_centre_mm = first_mm.mean(axis=1), second_mm.mean(axis=1)
        rotation, _ = linalg.orthogonal_procrustes(first_mm.T - first_centre_mm, second_mm.T - second_centre_mm)
        return make_affine(rotation.T, second_centre_mm - first_centre_mm @ rotation)


def register_kidney(
    scans: tuple[Image, Image], masks: tuple[Image, Image], mask_weights: tuple[float, float] = (1, 1)
) -> KidneyRegistration:
    """Register one kidney, and integrate its change in volume.

    Args:
        scans: Two volumes with the same contrast.
        masks: The kidney's non-empty boolean mask in each scan.
        mask_weights: The weight of each mask in the region that is registered and integrated over.
    """
    masks = tuple(mask.crop(find_bounding_box(mask.voxels, 1)) for mask in masks)  # type: ignore[assignment]
    points_mm = [mask.grid.to_world(find_nonzero_indices(mask.voxels)) for mask in masks]
    centres_mm = np.array([points.mean(axis=0) for points in points_mm])
    offsets_mm = np.vstack([points - centre for points, centre in zip(points_mm, centres_mm, strict=True)])
    bounds_mm = np.stack([offsets_mm.min(axis=0), offsets_mm.max(axis=0)])
    bounds_mm += np.c_[[-1, 1]] * np.max([mask.grid.spacing_mm for mask in masks])
    finest_mm = max(np.cbrt(np.ptp(bounds_mm, axis=0).prod() / MAX_VOXEL_COUNT), MIN_SPACING_MM)
    bounds_mm += np.c_[[-1, 1]] * REGION_MARGIN_VOXELS * finest_mm
    regions = [_crop_around(scan, mask) for scan, mask in zip(scans, masks, strict=True)]
    spline, coefficients = None, np.zeros((3, 4, 4, 4), np.float32)
    for level in LEVELS:
        previous, spline = spline, _Spline(bounds_mm, level.voxel_factor * finest_mm, level.interval_count)
        coefficients = spline.convert(previous, coefficients)
        sources = [_prepare_source(region, level.voxel_factor * finest_mm) for region in regions]
        fractions = _sample_masks(masks, spline.map_points(coefficients, centres_mm), mask_weights)
        region = ndimage.distance_transform_edt(fractions.max(axis=0) < 0.5) <= REGION_MARGIN_VOXELS
        for _ in range(level.iteration_count):
            fit = _compare_images(sources, spline.map_points(coefficients, centres_mm), region, spline)
            coefficients = coefficients + spline.solve_step(fit, coefficients, level.bending_weight)
    assert spline is not None
    mapped_mm, gradient = spline.map_points(coefficients, centres_mm), spline.differentiate(coefficients)
    volumes_ml = np.stack([_compute_determinants(np.eye(3, dtype=np.float32) + sign * gradient) for sign in (-1, 1)])
    weights = np.average(_sample_masks(masks, mapped_mm, mask_weights), axis=0, weights=mask_weights)
    shear = gradient + gradient.swapaxes(-1, -2)
    shear -= np.trace(shear, axis1=-2, axis2=-1)[..., None, None] * np.eye(3, dtype=np.float32) / 3
    strain = np.sqrt(np.vdot(weights, np.square(shear).sum(axis=(-2, -1))) / (weights.sum() + MIN_VARIANCE))
    volumes_ml *= spline.grid.voxel_volume_ml
    return KidneyRegistration(mapped_mm, volumes_ml, weights, fit.correlation, float(strain))


def estimate_log_change_sd(registrations: Sequence[KidneyRegistration]) -> float:
    """Return the SD of the logarithm of the change in the kidneys' total volume.

    Errors in the position of the surface grow with the mismatch of the images, and are shared by both kidneys. Growth
    is uneven, so the result also depends on the region that the masks enclose.
    """
    volumes_ml = np.array([registration.kidney_volumes_ml for registration in registrations])
    radii_mm = np.cbrt(750 / np.pi * volumes_ml.mean(axis=1))
    errors_mm = SURFACE_ERROR_MM * np.sqrt([max(1 - registration.correlation, 0) for registration in registrations])
    surface_sd = np.average(3 * errors_mm / np.maximum(radii_mm, 1), weights=volumes_ml.mean(axis=1))
    log_change = np.diff(np.log(volumes_ml.sum(axis=0)))[0]
    return float(np.linalg.norm([surface_sd, REGION_ERROR_FRACTION * log_change, MIN_LOG_CHANGE_SD]))


class _Fit(NamedTuple):
    residuals: np.ndarray  # second minus first, (x, y, z)
    gradients: np.ndarray  # of the residual with respect to u, per mm, (3, x, y, z)
    weights: np.ndarray
    correlation: float


class _Spline:
    """A cubic B-spline over `bounds_mm`, evaluated on a grid of `spacing_mm`. Coefficients are (3, i, j, k), in mm."""

    def __init__(self, bounds_mm: np.ndarray, spacing_mm: float, interval_count: int) -> None:
        self.grid, self._bounds_mm = Grid.from_bounds(bounds_mm, spacing_mm), bounds_mm
        size_mm = np.ptp(bounds_mm, axis=0)
        self._interval_counts = np.maximum(np.rint(interval_count * size_mm / np.cbrt(size_mm.prod())), 1).astype(int)
        self._axes_mm = [axis_mm.ravel() for axis_mm in self.grid.get_coordinates_mm()]
        self._bases = self._evaluate_bases(self._axes_mm)
        self._slopes = [np.gradient(basis, spacing_mm, axis=0) for basis in self._bases]
        self._shape = tuple(basis.shape[1] for basis in self._bases)
        self._products = [(basis[:, :, None] * basis[:, None]).reshape(len(basis), -1).T for basis in self._bases]
        self._bending = self._build_bending_matrix()
        self.windows = [
            np.exp(-0.5 * np.minimum(np.square((axis_mm[:, None] - axis_mm) / WINDOW_SD_MM), 25))
            for axis_mm in self._axes_mm
        ]

    def convert(self, other: "_Spline | None", coefficients: np.ndarray) -> np.ndarray:
        """Return the coefficients of this spline that best reproduce the field of `other`, or zeros for None."""
        if other is None:
            return np.zeros((3, *self._shape), np.float32)
        pairs = zip(self._bases, other._evaluate_bases(self._axes_mm), strict=True)
        return apply_along_axes(coefficients, [np.linalg.pinv(basis) @ source for basis, source in pairs])

    def map_points(self, coefficients: np.ndarray, centres_mm: np.ndarray) -> np.ndarray:
        """Return the position of each voxel in both scans, (2, 3, x, y, z)."""
        points_mm = self.grid.get_points_mm()
        shift_mm = apply_along_axes(coefficients, self._bases)
        return (
            np.stack([points_mm - shift_mm, points_mm + shift_mm])
            + centres_mm.astype(np.float32)[..., None, None, None]
        )

    def differentiate(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the Jacobian matrix of the field, (x, y, z, component, axis)."""
        columns = [apply_along_axes(coefficients, self._select_slope(axis)) for axis in range(3)]
        return np.moveaxis(np.stack(columns, axis=1), (0, 1), (-2, -1))

    def solve_step(self, fit: _Fit, coefficients: np.ndarray, bending_weight: float) -> np.ndarray:
        """Return the Gauss-Newton step from `coefficients`."""
        count, weighted = int(np.prod(self._shape)), fit.gradients * fit.weights
        hessian = np.empty((3, count, 3, count), np.float32)
        for row, column in combinations_with_replacement(range(3), 2):
            block = apply_along_axes(weighted[row] * fit.gradients[column], self._products)
            block = block.reshape(np.repeat(self._shape, 2)).transpose(0, 2, 4, 1, 3, 5).reshape(count, count)
            hessian[row, :, column] = hessian[column, :, row] = block
        scale = np.einsum("ijij->", hessian) / (3 * count) + np.float32(MIN_VARIANCE)
        penalty = scale * np.float32(bending_weight) * self._bending
        slope = apply_along_axes(weighted * fit.residuals, [basis.T for basis in self._bases]).reshape(3, count)
        slope += coefficients.reshape(3, count) @ penalty
        for component in range(3):
            hessian[component, :, component] += penalty + scale * np.float32(DAMPING) * np.eye(count, dtype=np.float32)
        factor = linalg.cho_factor(hessian.reshape(3 * count, -1).T, overwrite_a=True, check_finite=False)
        return -linalg.cho_solve(factor, slope.ravel(), check_finite=False).reshape(coefficients.shape)

    def _select_slope(self, axis: int) -> list[np.ndarray]:
        return [self._slopes[axis] if index == axis else basis for index, basis in enumerate(self._bases)]

    def _evaluate_bases(self, axes_mm: list[np.ndarray]) -> list[np.ndarray]:
        bases = []
        for axis_mm, (low_mm, high_mm), count in zip(axes_mm, self._bounds_mm.T, self._interval_counts, strict=True):
            distance = abs((axis_mm[:, None] - low_mm) * count / (high_mm - low_mm) - np.arange(-1, count + 2))
            bases.append((np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3).astype("f4") / 6)
        return bases

    def _build_bending_matrix(self) -> np.ndarray:
        """Return the quadratic form of the squared second differences, which is zero for an affine field."""
        terms = []
        for axes in combinations_with_replacement(range(3), 2):
            differences = [np.diff(np.eye(size), axes.count(axis), axis=0) for axis, size in enumerate(self._shape)]
            terms.append(len(set(axes)) * reduce(np.kron, [(matrix.T @ matrix).astype("f4") for matrix in differences]))
        return reduce(np.add, terms)


def _compute_determinants(matrices: np.ndarray) -> np.ndarray:
    """Equal `np.linalg.det` for (..., 3, 3), which takes a tenth of the whole registration's time."""
    return (np.cross(matrices[..., 0], matrices[..., 1]) * matrices[..., 2]).sum(axis=-1)


def _crop_around(scan: Image, mask: Image) -> Image:
    bounds_mm = mask.grid.get_bounds_mm() + np.c_[[-1, 1]] * SOURCE_MARGIN_MM
    return scan.crop(scan.grid.find_covering_box(Grid.from_bounds(bounds_mm, SOURCE_MARGIN_MM / 4)))


def _prepare_source(region: Image, spacing_mm: float) -> Image:
    """Smooth `region` for sampling at `spacing_mm`, and refine thick slices so that linear interpolation is smooth."""
    region, matrices = shrink(region, spacing_mm * 0.75), []
    factors = np.ceil(region.grid.spacing_mm / spacing_mm).astype(int)
    for size, step_mm, factor in zip(region.grid.shape, region.grid.spacing_mm, factors, strict=True):
        distance = np.arange((size - 1) * factor + 1)[:, None] / factor - np.arange(size)
        weights = np.exp(
            -0.5 * np.minimum(np.square(distance / SMOOTHING_SD_VOXELS / max(spacing_mm / step_mm, 1)), 30)
        )
        matrices.append(weights / weights.sum(axis=1, keepdims=True))
    voxels = apply_along_axes(np.ascontiguousarray(region.voxels, np.float32), matrices)
    return Image(voxels, region.affine @ np.diag([*(1 / factors), 1]))


def _sample_masks(masks: tuple[Image, Image], points_mm: np.ndarray, weights: tuple[float, float]) -> np.ndarray:
    sampled = [sample_points(mask, points, mode="grid-constant") for mask, points in zip(masks, points_mm, strict=True)]
    return np.stack([fractions * bool(weight) for fractions, weight in zip(sampled, weights, strict=True)])


def _compare_images(sources: list[Image], points_mm: np.ndarray, region: np.ndarray, spline: _Spline) -> _Fit:
    """Warp and normalise both images, and return their difference within the boolean `region`."""
    support, inside = ndimage.binary_dilation(region), region.astype(np.float32)
    images = np.zeros((2, *region.shape), np.float32)
    for image, source, points in zip(images, sources, points_mm, strict=True):
        values = sample_points(source, points[:, support])
        image[support] = (values - values.mean()) / np.sqrt(values.var() + MIN_VARIANCE)
    window_sums = apply_along_axes(inside, spline.windows) + np.float32(MIN_VARIANCE)
    images -= apply_along_axes(images * inside, spline.windows) / window_sums
    variances = apply_along_axes(np.square(images) * inside, spline.windows) / window_sums
    images /= np.sqrt(
        variances + VARIANCE_FLOOR_FRACTION * variances[:, region].mean(axis=1)[:, None, None, None] + MIN_VARIANCE
    )
    total, residuals = images[0] + images[1], (images[1] - images[0]) * inside
    # A difference in resolution moves a curved edge, which would pass for growth. It is proportional to the curvature.
    curvatures = np.stack([ndimage.correlate1d(total, [1, -2, 1], axis)[region] for axis in range(3)], axis=1)
    blur = np.linalg.lstsq(curvatures.T @ curvatures, curvatures.T @ residuals[region], rcond=None)[0]
    residuals[region] -= curvatures @ blur
    residual_sd = 1.48 * float(np.median(abs(residuals[region]))) + MIN_RESIDUAL_SD
    weights = inside / (1 + np.square(residuals / np.float32(OUTLIER_SD * residual_sd)))
    gradients = np.stack(np.gradient(total, np.float32(spline.grid.spacing_mm[0])))
    sums, differences = (np.square(values[region]).sum() for values in (total, residuals))
    return _Fit(residuals, gradients, weights, float((sums - differences) / (sums + differences + MIN_VARIANCE)))
