"""Medullary pyramids, the urinary tract and bowel loops, as spheres. Sizes are heuristic, and are for an adult."""

import numpy as np

from renalkit.imaging.geometry import RIGHT
from renalkit.imaging.random_fields import draw_log_uniform, draw_unit_vector
from renalkit.simulate.spheres import make_spheres
from renalkit.simulate.tissues import Tissue

PYRAMID_DEPTH_MM = 10
PYRAMID_CANDIDATE_COUNT = 200
URETER_LENGTH_MM = 130
DILATED_URETER_PROBABILITY = 0.3  # of a hydronephrotic kidney
SPHERE_STEP_FRACTION = 0.55  # distance between consecutive spheres of a tube, relative to their radius
ORAL_CONTRAST_PROBABILITY = 0.55  # of a bowel loop on CT
LUMEN_PROBABILITIES = {Tissue.BOWEL_FLUID: 0.4, Tissue.STOOL: 0.25, Tissue.BOWEL: 0.25, Tissue.AIR: 0.1}


def draw_pyramid_centres_mm(points: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Distribute the pyramids evenly in one kidney, by farthest-point sampling of its rows of `Anatomy.points`."""
    label_mm, hull_mm = points[:, 3], points[:, 4]
    deviations_mm = abs(hull_mm + PYRAMID_DEPTH_MM) + 3 * np.maximum(label_mm + 2, 0) + 4 * random.random(len(points))
    candidates_mm = points[deviations_mm.argsort()[:PYRAMID_CANDIDATE_COUNT], :3]
    selected, min_distance_mm2 = [], np.full(len(candidates_mm), np.inf)
    for _ in range(random.integers(9, 17)):
        selected.append(min_distance_mm2.argmax())
        min_distance_mm2 = np.minimum(min_distance_mm2, np.square(candidates_mm - candidates_mm[selected[-1]]).sum(1))
    return candidates_mm[selected]


def draw_urinary_tract(
    points_mm: np.ndarray, side: int, pyramids_mm: np.ndarray, is_dilated: bool, random: np.random.Generator
) -> np.ndarray:
    """Draw the spheres of the pelvis, the ureter and one calyx towards each pyramid, in anatomy coordinates.

    Args:
        points_mm: Points in the kidney, (n, 3).
        side: `RIGHT` or `LEFT`.
        pyramids_mm: The centres of the pyramids, (pyramids, 3).
        is_dilated: Whether the kidney is hydronephrotic. Its calyces are then the kidney's cavity, and are not drawn.
        random: Random number generator.
    """
    centre_mm, radii_mm, medial_sign = points_mm.mean(axis=0), 2.2 * points_mm.std(axis=0), -1 if side == RIGHT else 1
    hilum_mm = centre_mm + radii_mm * [0.6 * medial_sign, 0.3, -0.08]
    pelvis_mm = radii_mm[0] * (random.uniform(0.3, 0.7) if is_dilated else random.uniform(0.1, 0.25))
    is_ureter_dilated = is_dilated and random.random() < DILATED_URETER_PROBABILITY
    ureter_mm = random.uniform(3.5, 8) if is_ureter_dilated else random.uniform(1.8, 3.2)
    path_mm = hilum_mm + random.normal([12 * medial_sign, 4, 0], [4, 3, 0], (5, 3))
    path_mm[0], path_mm[:, 2] = hilum_mm, hilum_mm[2] - np.linspace(0, URETER_LENGTH_MM, 5)
    spheres = [make_spheres(hilum_mm, pelvis_mm, Tissue.PELVIS)]
    spheres.append(_make_tubes(path_mm[:-1], path_mm[1:], ureter_mm, Tissue.URETER))
    if not is_dilated:
        branches_mm, calyx_mm = centre_mm + (pyramids_mm - centre_mm) * [0.15, 0.15, 0.45], random.uniform(1.5, 3.3)
        spheres.append(_make_tubes(hilum_mm, branches_mm[:4], 1.25 * calyx_mm, Tissue.PELVIS))
        spheres.append(_make_tubes(branches_mm, 0.35 * branches_mm + 0.65 * pyramids_mm, calyx_mm, Tissue.CALYX))
    return np.vstack(spheres)


def draw_stones(points: np.ndarray, count: int, scale: float, random: np.random.Generator) -> np.ndarray:
    """Draw stones in the sinus, in anatomy coordinates.

    Args:
        points: One kidney's rows of `Anatomy.points`.
        count: The number of stones.
        scale: Linear body scale, where 1 is an adult.
        random: Random number generator.
    """
    sinus_mm = points[np.argsort(points[:, 4] - 2 * points[:, 3])[:PYRAMID_CANDIDATE_COUNT], :3]
    return make_spheres(random.choice(sinus_mm, count), scale * random.uniform(1.5, 7, count), Tissue.BONE)


def draw_bowel_loop(kidney_mm: np.ndarray, scale: float, is_ct: bool, random: np.random.Generator) -> np.ndarray:
    """Draw a chain of spheres that is tangent to the anterior, lateral or inferior surface of a kidney.

    Args:
        kidney_mm: Points in the kidney in scanner coordinates, (n, 3).
        scale: Linear body scale, where 1 is an adult.
        is_ct: Whether the loop may contain oral contrast.
        random: Random number generator.
    """
    radius_mm = scale * draw_log_uniform(8, 27, random)
    normal = draw_unit_vector([0.45 * np.sign(kidney_mm[:, 0].mean()), 0.7, -0.25], [0.45, 0.35, 0.5], random)
    start_mm = kidney_mm[(kidney_mm @ normal).argmax()] + normal * (radius_mm + random.uniform(0, 14))
    tangent, chains_mm = draw_unit_vector(np.cross(normal, random.normal(size=3)), 0, random), [start_mm]
    for sign in (1, -1):
        steps = sign * tangent + random.normal(0.1 * normal, 0.3, (random.integers(1, 10), 3)).cumsum(axis=0)
        steps *= SPHERE_STEP_FRACTION * radius_mm / np.linalg.norm(steps, axis=1, keepdims=True)
        chains_mm.append(start_mm + steps.cumsum(axis=0))
    lumen = random.choice(list(LUMEN_PROBABILITIES), p=list(LUMEN_PROBABILITIES.values()))
    lumen = Tissue.ORAL_CONTRAST if is_ct and random.random() < ORAL_CONTRAST_PROBABILITY else lumen
    centres_mm = np.vstack(chains_mm)
    return make_spheres(centres_mm, radius_mm * random.uniform(0.8, 1.1, len(centres_mm)), lumen)


def _make_tubes(starts_mm: np.ndarray, ends_mm: np.ndarray, radius_mm: float, tissue: Tissue) -> np.ndarray:
    sphere_count = 2 + int(np.linalg.norm(ends_mm - starts_mm, axis=1).max() / radius_mm)
    return make_spheres(np.linspace(starts_mm, ends_mm, sphere_count), radius_mm, tissue)
