"""Sizes and positions of renal, hepatic and other cysts, and of masses. The random ranges are heuristic."""

import numpy as np

from renalkit.imaging.random_fields import draw_log_uniform, draw_unit_vector
from renalkit.simulate.anatomy import DEPTH, DISTANCE_STEP_MM, SIDE_FACTOR, TISSUE_AND_SIDE, Anatomy
from renalkit.simulate.deformation import DISPLACED_RADIUS_FRACTION, Deformation, displace_by_cyst
from renalkit.simulate.spheres import IN_LIVER, RADIUS, SIDE, TISSUE, make_spheres
from renalkit.simulate.tissues import Tissue

MAX_CYST_COUNT = 4000  # in one organ
MAX_GIANT_CYST_COUNT = 5  # on one kidney
CENTRE_CANDIDATE_COUNT = 6
CENTRE_JITTER_MM = 1.5  # separates cysts that select the same candidate point
EXTRARENAL_CYST_PROBABILITY = 0.06  # of a giant cyst of another organ, per kidney
MIN_EXPANSION_DEPTH_MM = 15
LIVER_PROBE_COUNT = 8000
LIVER_PROBE_MARGIN_MM = 30  # covers the liver's displacement by an enlarged kidney


def draw_cyst_radii_mm(
    volume_ml: float, median_mm: float, log_std: float, max_radius_mm: float, random: np.random.Generator
) -> np.ndarray:
    """Draw the radii of spheres.

    Args:
        volume_ml: The upper limit of their total volume.
        median_mm: The median of their log-normal distribution, which is raised if `MAX_CYST_COUNT` would be too few.
        log_std: The standard deviation of the logarithm of the radius.
        max_radius_mm: The limit of the radius.
        random: Random number generator.
    """
    radii_mm = np.clip(random.lognormal(np.log(median_mm), log_std, MAX_CYST_COUNT), 2, max_radius_mm)
    cumulative_ml = np.cumsum(4 / 3 * np.pi * radii_mm**3) / 1000
    volume_factor = max(volume_ml / cumulative_ml[-1], 1)
    return np.cbrt(volume_factor) * radii_mm[volume_factor * cumulative_ml < volume_ml]


def place_cysts(
    points_mm: np.ndarray, depths_mm: np.ndarray, radii_mm: np.ndarray, depth_ratio: float, random: np.random.Generator
) -> np.ndarray:
    """Return cyst spheres whose centres are drawn from the points inside an organ.

    Args:
        points_mm: Candidate centres in random order, (n, 3).
        depths_mm: The depth of each candidate in the organ, negative outside it.
        radii_mm: The radius of each cyst.
        depth_ratio: Each centre is deeper than this multiple of its radius, if any of its candidates is.
        random: Random number generator.
    """
    if not len(inside := np.flatnonzero(depths_mm > 0)):
        return np.empty((0, 6))
    # A cyst's position does not depend on the number of cysts or of inside points, so it persists as a kidney grows.
    draws = random.random((len(radii_mm), 3 + CENTRE_CANDIDATE_COUNT))
    candidates = inside[np.searchsorted(inside, draws[:, 3:] * len(points_mm)) % len(inside)]
    is_deep = depths_mm[candidates] > depth_ratio * radii_mm[:, None]
    centres_mm = points_mm[candidates[np.arange(len(candidates)), is_deep.argmax(axis=1)]]
    return make_spheres(centres_mm + (2 * draws[:, :3] - 1) * CENTRE_JITTER_MM, radii_mm, Tissue.CYST)


def draw_liver_cysts(
    anatomy: Anatomy, deformation: Deformation, volume_fraction: float, random: np.random.Generator
) -> np.ndarray:
    """Draw cysts in the deformed liver, in scanner coordinates.

    Args:
        anatomy: Source anatomy.
        deformation: The subject's deformation.
        volume_fraction: The total volume of the cysts, which overlap, relative to that of the liver.
        random: Random number generator.
    """
    points_mm, depths_mm, liver_ml = _probe_liver(anatomy, deformation, random)
    radii_mm = draw_cyst_radii_mm(volume_fraction * liver_ml, draw_log_uniform(2, 10, random), 0.6, 40, random)
    cysts = place_cysts(points_mm, depths_mm, radii_mm, 0.5, random)
    cysts[:, SIDE] = IN_LIVER
    return cysts


def draw_liver_expansions(
    anatomy: Anatomy, deformation: Deformation, volume_ml: float, random: np.random.Generator
) -> np.ndarray:
    """Draw spheres of new liver tissue, which enlarge the liver by displacing what surrounds their centres.

    Args:
        anatomy: Source anatomy.
        deformation: The subject's deformation.
        volume_ml: The total gain in volume.
        random: Random number generator.
    """
    points_mm, depths_mm, _ = _probe_liver(anatomy, deformation, random)
    radii_mm = np.cbrt(volume_ml * random.dirichlet([2, 2]) * 750 / np.pi) / DISPLACED_RADIUS_FRACTION
    spheres = place_cysts(points_mm, depths_mm - MIN_EXPANSION_DEPTH_MM, radii_mm, 0, random)
    spheres[:, TISSUE] = Tissue.LIVER
    for cyst in spheres[:1]:
        spheres[1:, :3] = displace_by_cyst(spheres[1:, :3].T, cyst, 1).T
    return spheres


def draw_mass(kidney_mm: np.ndarray, side: int, radius_mm: float, random: np.random.Generator) -> np.ndarray:
    """Draw a solid tumour, which may be endophytic or exophytic.

    Args:
        kidney_mm: Points in the kidney in scanner coordinates, (n, 3).
        side: The kidney's side in the anatomy.
        radius_mm: The tumour's radius.
        random: Random number generator.
    """
    direction = draw_unit_vector([0.4 * np.sign(kidney_mm[:, 0].mean()), 0, 0], 1, random)
    centre_mm = kidney_mm[(kidney_mm @ direction).argmax()] + direction * random.uniform(-16, 0.3 * radius_mm)
    return make_spheres(centre_mm, radius_mm, Tissue.TUMOUR, side)


def compute_liver_depths_mm(anatomy: Anatomy, deformation: Deformation, points_mm: np.ndarray) -> np.ndarray:
    """Return the depth in the liver of each of `points_mm`, (n, 3), in scanner coordinates. It is positive inside."""
    indices = np.rint(anatomy.grid.to_index(deformation.to_anatomy_mm(points_mm))).astype(int)
    codes = anatomy.body.reshape(-1, 4)[np.ravel_multi_index(tuple(indices.T), anatomy.grid.shape, mode="clip")]
    return (codes[:, TISSUE_AND_SIDE] % SIDE_FACTOR == Tissue.LIVER) * DISTANCE_STEP_MM * (codes[:, DEPTH] - 128.0)


def _probe_liver(
    anatomy: Anatomy, deformation: Deformation, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return random points in scanner coordinates, their depth in the liver, and the liver's volume in mL."""
    corners_mm = (anatomy.liver_bounds_mm - deformation.origin_mm.T) @ deformation.pose.T
    expansions = deformation.giant_cysts[deformation.giant_cysts[:, TISSUE] == Tissue.LIVER]
    margin_mm = LIVER_PROBE_MARGIN_MM + expansions[:, RADIUS].sum() / 4
    low_mm, size_mm = corners_mm.min(0) - margin_mm, np.ptp(corners_mm, 0) + 2 * margin_mm
    points_mm = low_mm + size_mm * random.random((LIVER_PROBE_COUNT, 3))
    depths_mm = compute_liver_depths_mm(anatomy, deformation, points_mm)
    return points_mm, depths_mm, (depths_mm > 0).mean() * size_mm.prod() / 1000


def draw_giant_cysts(
    points_mm: dict[int, np.ndarray], expected_counts: dict[int, float], scale: float, random: np.random.Generator
) -> np.ndarray:
    """Draw cysts that are large enough to displace adjacent tissue. Most are exophytic renal cysts.

    Args:
        points_mm: Points in each kidney in scanner coordinates, (n, 3), by side.
        expected_counts: The expected number of renal cysts, by side.
        scale: The linear scale factor of the radii.
        random: Random number generator.
    """
    cysts, large_probability = [np.empty((0, 6))], random.choice([0.2, 0.85])
    for side, kidney_mm in points_mm.items():
        offsets_mm = kidney_mm - kidney_mm.mean(axis=0)
        is_medial = np.sign(kidney_mm[:, 0].mean()) * offsets_mm[:, 0] < -0.5 * offsets_mm[:, 0].std()
        for _ in range(min(random.poisson(expected_counts[side]), MAX_GIANT_CYST_COUNT)):
            is_large, direction = random.random() < large_probability, draw_unit_vector(0, [1, 1, 0.7], random)
            radius_mm = scale * (random.uniform(28, 68) if is_large else draw_log_uniform(12, 32, random))
            surface_mm = kidney_mm[np.where(is_medial, -np.inf, offsets_mm @ direction).argmax()]
            centre_mm = surface_mm + direction * random.uniform(-8, 0.35 * radius_mm)
            cysts.append(make_spheres(centre_mm, radius_mm, Tissue.CYST, side))
        if random.random() < EXTRARENAL_CYST_PROBABILITY:
            radius_mm = scale * random.uniform(20, 90)
            direction = draw_unit_vector([0, 1, 0.2], [0.35, 0.1, 0.6], random)
            offset_mm = (0.9 * radius_mm + random.uniform(4, 30)) * direction
            cysts.append(make_spheres(kidney_mm[(offsets_mm @ direction).argmax()] + offset_mm, radius_mm, Tissue.CYST))
    spheres = np.vstack(cysts)
    for index, cyst in enumerate(spheres):
        # A cyst displaces the earlier ones by half as much as solid tissue, so that they remain in contact.
        spheres[:index, :3] = displace_by_cyst(spheres[:index, :3].T, cyst, 0.5).T
    return spheres


def draw_haemorrhage_weights(cysts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Draw the signal of each cyst on a scale from 0, simple fluid, to 1, haemorrhage. Large cysts are simpler."""
    is_complex = random.random(len(cysts)) < draw_log_uniform(0.03, 0.45, random) / (1 + (cysts[:, RADIUS] / 20) ** 2)
    return np.where(is_complex, random.uniform(0.3, 1.15, len(cysts)), random.uniform(-0.07, 0.12, len(cysts)))
