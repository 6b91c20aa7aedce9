"""A simulated patient: a deformed anatomy with kidney disease. It does not depend on the grid or contrast of a scan.

The random ranges in this module are heuristic, not fitted to data.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from renalkit.imaging.geometry import LEFT, RIGHT, make_rotation_matrix
from renalkit.imaging.random_fields import draw_log_uniform
from renalkit.simulate import cysts, tracts
from renalkit.simulate.anatomy import POINT_VOLUME_ML, Anatomy
from renalkit.simulate.deformation import Deformation, draw_kidney_deformation, draw_waves
from renalkit.simulate.spheres import IN_LIVER, RADIUS, SIDE, TISSUE, make_spheres
from renalkit.simulate.tissues import Tissue

Condition = Literal["healthy", "cystic", "polycystic", "atrophic", "hydronephrotic", "absent"]
Modality = Literal["ct", "mri", "dce"]

UNLIMITED_MM = 1e3
OUTLINE_POINT_COUNT = 400  # points that approximate a kidney's extent
SCALE_RANGES = {"atrophic": (0.55, 0.9), "hydronephrotic": (1, 1.4), "absent": (0.4, 0.4)}
NORMAL_SCALE_RANGE = (0.93, 1.15)
BODY_WALL_MM = 20
MAX_FUSED_GAP_MM = 4
MAX_CHILD_SCALE = 0.85
CHILD_KIDNEY_EXPONENT = -0.17  # of the body scale: a newborn's kidneys are a fifth longer, relative to its trunk
MIN_ENLARGED_SCALE = 1.25
NORMAL_LIVER_ML = 1500
VOLUME_GAIN_FACTOR = 1.12  # by which exophytic cysts enlarge a polycystic kidney beyond its scaled hull
GIANT_CYST_RATES = {"cystic": (0.15, 1.8), "polycystic": (0.3, 2.5)}  # expected counts; half of patients have each
PAEDIATRIC_PROBABILITY = 0.07
ATYPICAL_DISEASE_PROBABILITY = 0.15  # giant cysts are then most of a polycystic kidney's volume
ATROPHIC_CYST_PROBABILITY = 0.3
VISIBLE_URINE_PROBABILITY = {"ct": 0.4, "mri": 0.4, "dce": 1}
BOWEL_LOOP_PROBABILITY = {"ct": 0.55, "mri": 0.3, "dce": 0.3}


@dataclass(frozen=True)
class Kidney:
    """The disease of one kidney. Attributes that are None are drawn at random.

    Attributes:
        condition: The diagnosis.
        volume_ml: The approximate volume of a polycystic kidney.
        rim_mm: The parenchymal thickness of a hydronephrotic kidney.
        cyst_count: The number of simple cysts.
        mass_radius_mm: The radius of a solid tumour, or 0 for none.
        stone_count: The number of stones in the sinus.
    """

    condition: Condition = "healthy"
    volume_ml: float | None = None
    rim_mm: float | None = None
    cyst_count: int | None = None
    mass_radius_mm: float = 0
    stone_count: int = 0


class KidneyShape(NamedTuple):
    """The parameters that remodel the anatomy's kidney. All are floats, so that a kernel can select them by side."""

    scale: float = 1.0  # from anatomy distances to scanner distances
    sinus_fill: float = 0.0  # fraction of the sinus that becomes parenchyma
    erosion_mm: float = 0.0
    roughness_mm: float = 0.0
    thickness_mm: float = UNLIMITED_MM  # of the parenchyma below the hull
    column_depth_mm: float = 0.0  # extra thickness between the pyramids
    is_dilated: float = 0.0  # whether urine fills the space inside the parenchyma
    urine_depth_mm: float = UNLIMITED_MM  # the urinary tract displaces parenchyma deeper than this
    cortex_mm: float = 0.0
    keeps_source_hu: float = 0.0  # a real CT retains a kidney's intensities unless disease has changed its shape


@dataclass(frozen=True, eq=False)
class Subject:
    """An anatomy with its deformation and its spheres, which are in scanner coordinates.

    Sides refer to the anatomy, and `get_side_in_scan` converts them.

    Attributes:
        anatomy: The source anatomy.
        modality: Selects the labelling convention: MRI raters include the sinus clefts and the capsule.
        scale: Linear body scale, where 1 is the anatomy's size.
        deformation: The map between anatomy and scanner coordinates.
        shapes: The shape of each kidney, by side.
        bounds_mm: The approximate bounding box of each kidney with its giant cysts, (2, 3), by side.
        pyramids: The spheres of the medullary pyramids.
        fluid: The spheres of the cysts, masses, stones and urinary tracts.
        haemorrhage_weights: The weight of blood in the signal of each of `fluid`.
        loops: The spheres of additional bowel loops.
        is_enlarged: Whether cysts have enlarged a kidney enough to change its parenchyma.
        seed: The seed of the remaining random details, which `render_phantom` draws.
    """

    anatomy: Anatomy
    modality: Modality
    scale: float
    deformation: Deformation
    shapes: dict[int, KidneyShape]
    bounds_mm: dict[int, np.ndarray]
    pyramids: np.ndarray
    fluid: np.ndarray
    haemorrhage_weights: np.ndarray
    loops: np.ndarray
    is_enlarged: bool
    seed: int

    def get_side_in_scan(self, side: int) -> int:
        return side if np.linalg.det(self.deformation.pose) > 0 else RIGHT + LEFT - side

    def get_joint_bounds_mm(self) -> np.ndarray:
        """Return the bounding box of both kidneys, (2, 3)."""
        return _compute_bounds_mm(np.vstack(list(self.bounds_mm.values())))

    def get_trunk_bounds_mm(self) -> np.ndarray:
        """Return the approximate bounding box of the anatomy and the enlarged kidneys, (2, 3)."""
        axis_scales, origin_mm = self.deformation.pose.diagonal(), self.deformation.origin_mm.T
        corners_mm = (self.anatomy.grid.get_bounds_mm() - origin_mm) * axis_scales
        return _compute_bounds_mm(np.vstack([corners_mm, self.get_joint_bounds_mm() + np.c_[[-1, 1]] * BODY_WALL_MM]))


def draw_subject(
    anatomy: Anatomy,
    kidneys: tuple[Kidney, Kidney],
    modality: Modality,
    random: np.random.Generator,
    *,
    scale: float | None = None,
    is_mirrored: bool = False,
    liver_gain_ml: float = 0,
) -> Subject:
    """Draw a patient from an anatomy.

    Args:
        anatomy: Source anatomy.
        kidneys: The disease of the anatomy's right and left kidneys.
        modality: The modality that the patient is scanned with.
        random: Random number generator.
        scale: Linear body scale, where 1 is the anatomy's size. Drawn if None.
        is_mirrored: Whether to reflect the anatomy from left to right.
        liver_gain_ml: The volume by which cysts have enlarged a polycystic liver.
    """
    scale = scale or random.uniform(*((0.5, 0.9) if random.random() < PAEDIATRIC_PROBABILITY else (0.88, 1.15)))
    log_stretch = random.normal(0, 0.06, 3)
    axis_scales = scale * np.exp(log_stretch - log_stretch.mean()) * [-1 if is_mirrored else 1, 1, 1]
    pose = (make_rotation_matrix(random.normal(0, [7, 5, 7])) * axis_scales).astype(np.float32)
    points, diseases = anatomy.get_kidney_points(), dict(zip((RIGHT, LEFT), kidneys, strict=True))
    outline_mm = {side: rows[rows[:, 3] < 0][:OUTLINE_POINT_COUNT, :3] for side, rows in points.items()}
    typical_ml = draw_log_uniform(215, 560 if random.random() < ATYPICAL_DISEASE_PROBABILITY else 4000, random)
    origin_mm = anatomy.kidney_grid.get_bounds_mm().mean(axis=0, dtype=np.float32)[:, None]
    deformation, shapes = Deformation(origin_mm, pose, draw_waves(scale, random), {}), {}
    is_fused = len(points) == 2 and points[RIGHT][:, 0].min() - points[LEFT][:, 0].max() < MAX_FUSED_GAP_MM
    for side, rows in points.items():
        kidney, hull_ml = diseases[side], len(rows) * POINT_VOLUME_ML
        kidney_scale = random.uniform(*SCALE_RANGES.get(kidney.condition, NORMAL_SCALE_RANGE))
        kidney_scale *= min(scale / MAX_CHILD_SCALE, 1) ** CHILD_KIDNEY_EXPONENT
        if kidney.condition == "polycystic":
            volume_ml = kidney.volume_ml / scale**3 if kidney.volume_ml else typical_ml * random.lognormal(0, 0.2)
            kidney_scale = float(np.clip(np.cbrt(volume_ml / VOLUME_GAIN_FACTOR / hull_ml), 0.9, 3.2))
        has_cysts = kidney.condition in GIANT_CYST_RATES
        kidney_map = draw_kidney_deformation(outline_mm[side], side, kidney_scale, has_cysts, random)
        if is_fused:  # The halves of a horseshoe kidney cannot move or grow apart.
            kidney_scale, kidney_map = (
                1,
                replace(kidney_map, shift_mm=np.zeros((3, 1), "f4"), linear=np.eye(3, dtype="f4")),
            )
        deformation.kidneys[side] = kidney_map
        shapes[side] = _draw_shape(kidney, scale, kidney_scale, modality, bool(anatomy.is_scanned), random)
    rate_index = random.integers(2)
    rates = {side: GIANT_CYST_RATES.get(diseases[side].condition, (0, 0))[rate_index] for side in points}
    # Smaller giant cysts keep a kidney near its requested volume.
    giant_scale = min(scale, *(np.cbrt(kidney.volume_ml or np.inf) / 30 for kidney in kidneys))
    if liver_gain_ml:
        deformation = deformation.add_spheres(cysts.draw_liver_expansions(anatomy, deformation, liver_gain_ml, random))
    kidney_mm = {side: deformation.to_scanner_mm(side, outline_mm[side]) for side in points}
    giants = cysts.draw_giant_cysts(kidney_mm, rates, giant_scale, random)
    if (is_extrarenal := giants[:, SIDE] == 0).any():
        giants[is_extrarenal & (cysts.compute_liver_depths_mm(anatomy, deformation, giants[:, :3]) > 0), SIDE] = (
            IN_LIVER
        )
    deformation = deformation.add_spheres(giants)
    for side in (side for side in points if diseases[side].mass_radius_mm):
        surface_mm = deformation.to_scanner_mm(side, outline_mm[side])
        deformation = deformation.add_spheres(cysts.draw_mass(surface_mm, side, diseases[side].mass_radius_mm, random))
    size_distribution = draw_log_uniform(2, 7, random), random.uniform(0.35, 0.7), random.uniform(0.55, 1.25)
    pyramids, loops, bounds_mm = [np.empty((0, 6))], [np.empty((0, 6))], {}
    fluid = [deformation.giant_cysts[deformation.giant_cysts[:, TISSUE] != Tissue.LIVER]]
    has_loops = random.random() < BOWEL_LOOP_PROBABILITY[modality]
    for side, rows in points.items():
        kidney, shape, surface_mm = diseases[side], shapes[side], deformation.to_scanner_mm(side, outline_mm[side])
        giants = deformation.giant_cysts[deformation.giant_cysts[:, SIDE] == side]
        spheres = np.vstack([giants, make_spheres(surface_mm, 2 * shape.scale, 0)])
        bounds_mm[side] = _compute_bounds_mm(spheres[:, :3], spheres[:, RADIUS, None])
        for _ in range(random.integers(1, 5) if has_loops else 0):
            loops.append(tracts.draw_bowel_loop(surface_mm, scale, modality == "ct", random))
        if kidney.condition == "absent":
            continue
        centres_mm, is_dilated = tracts.draw_pyramid_centres_mm(rows, random), bool(shape.is_dilated)
        radii_mm = (25 if is_dilated else random.uniform(10, 24)) * random.uniform(0.85, 1.15, len(centres_mm))
        pyramids.append(make_spheres(deformation.to_scanner_mm(side, centres_mm), scale * radii_mm, Tissue.MEDULLA))
        spheres = _draw_renal_cysts(rows, kidney, shape, scale, size_distribution, random)
        if is_dilated or random.random() < VISIBLE_URINE_PROBABILITY[modality]:
            tract = tracts.draw_urinary_tract(outline_mm[side], side, centres_mm, is_dilated, random)
            tract[:, RADIUS] *= shape.scale if is_dilated else max(scale, 0.6)
            spheres = np.vstack([spheres, tract])
        if kidney.stone_count:
            spheres = np.vstack([spheres, tracts.draw_stones(rows, kidney.stone_count, scale, random)])
        spheres[:, :3], spheres[:, SIDE] = deformation.to_scanner_mm(side, spheres[:, :3]), side
        fluid.append(spheres)
    is_polycystic = any(kidney.condition == "polycystic" for kidney in kidneys)
    if random.random() < (0.65 if is_polycystic else 0.1) or liver_gain_ml:
        liver_fraction = draw_log_uniform(0.004, 1 if is_polycystic else 0.05, random)
        liver_fraction += np.log1p(liver_gain_ml / NORMAL_LIVER_ML)  # overlapping spheres then cover the gain
        fluid.append(cysts.draw_liver_cysts(anatomy, deformation, liver_fraction, random))
    is_enlarged = is_polycystic and max(shape.scale for shape in shapes.values()) > MIN_ENLARGED_SCALE * scale
    spheres = np.vstack(fluid)
    structures = np.vstack(pyramids), spheres, cysts.draw_haemorrhage_weights(spheres, random), np.vstack(loops)
    seed = int(random.integers(2**31))
    return Subject(anatomy, modality, scale, deformation, shapes, bounds_mm, *structures, is_enlarged, seed)


def _compute_bounds_mm(centres_mm: np.ndarray, radii_mm: np.ndarray | float = 0) -> np.ndarray:
    return np.stack([(centres_mm - radii_mm).min(axis=0), (centres_mm + radii_mm).max(axis=0)])


def _draw_shape(
    kidney: Kidney, scale: float, kidney_scale: float, modality: Modality, is_scanned: bool, random: np.random.Generator
) -> KidneyShape:
    shape = KidneyShape(scale * kidney_scale, cortex_mm=scale * random.uniform(3, 6.5))
    is_child = scale < MAX_CHILD_SCALE
    match kidney.condition, modality:
        case "absent", _:
            return shape._replace(erosion_mm=UNLIMITED_MM)
        case "atrophic", _:
            return shape._replace(roughness_mm=random.uniform(0, 0.8), thickness_mm=random.uniform(3.5, 14))
        case "polycystic", _:
            severity = float(np.clip(kidney_scale - 1, 0, 1))
            fill, erosion_mm = severity**0.5 * random.uniform(0.3, 1), severity * random.uniform(0, 4)
            return shape._replace(sinus_fill=fill, erosion_mm=erosion_mm, roughness_mm=random.uniform(0, 1.5))
        case "hydronephrotic", _:
            rim_mm, column_mm = float(kidney.rim_mm or draw_log_uniform(3, 13, random)), scale * random.uniform(0, 9)
            shape = shape._replace(is_dilated=1.0, urine_depth_mm=0.0, cortex_mm=min(shape.cortex_mm, rim_mm / 2))
            return shape._replace(thickness_mm=rim_mm, column_depth_mm=column_mm)
        case _, "dce":
            # Some source labels include the sinus, which is not parenchyma.
            thickness_mm, urine_depth_mm = scale * random.uniform(17, 25), shape.cortex_mm + 5 * scale
            return shape._replace(thickness_mm=thickness_mm, urine_depth_mm=urine_depth_mm)
        case _, "mri":
            # Young kidneys have a smaller sinus than the source anatomies.
            return shape._replace(sinus_fill=max(random.uniform(-0.6, 0.7), 0.0), roughness_mm=random.uniform(0, 0.4))
        case _ if is_child:
            # A child's kidney has little sinus fat, and may retain its foetal lobulation.
            return shape._replace(sinus_fill=random.uniform(0, 0.7), roughness_mm=random.uniform(0, 0.6))
    return shape._replace(keeps_source_hu=float(is_scanned))


def _draw_renal_cysts(
    points: np.ndarray,
    kidney: Kidney,
    shape: KidneyShape,
    body_scale: float,
    size_distribution: tuple[float, float, float],
    random: np.random.Generator,
) -> np.ndarray:
    """Draw cysts with centres in anatomy coordinates, and radii in scanner coordinates."""
    label_mm, hull_mm, scale = points[:, 3], points[:, 4], shape.scale / body_scale
    depths_mm = -shape.scale * (label_mm + shape.sinus_fill * (hull_mm - label_mm)) - shape.erosion_mm
    is_cystic = kidney.condition == "atrophic" and random.random() < ATROPHIC_CYST_PROBABILITY
    count = random.integers(1, 12) if is_cystic or kidney.condition in GIANT_CYST_RATES else 0
    radii_mm = random.lognormal(np.log(5), 0.55, count if kidney.cyst_count is None else kidney.cyst_count)
    spheres = cysts.place_cysts(points[:, :3], depths_mm, radii_mm.clip(2, 17) * body_scale * min(scale, 1), 0, random)
    if kidney.condition != "polycystic":
        return spheres
    median_mm, log_std, burden = size_distribution
    # All of the volume gain is cyst. Random spheres overlap: covering a fraction f takes -log(1 - f) times the volume.
    point_count = (depths_mm > 0).sum()
    native_fraction = (label_mm < 0).sum() / (point_count * scale**3 * VOLUME_GAIN_FACTOR + 1)
    cyst_fraction = np.clip(burden * (1 - native_fraction), 0.1, 0.95)
    volume_ml = -np.log(1 - cyst_fraction) * point_count * POINT_VOLUME_ML * shape.scale**3
    # The number of draws depends on the volume. A separate generator keeps the rest of the subject independent of it.
    (random,) = random.spawn(1)
    radii_mm = cysts.draw_cyst_radii_mm(volume_ml, median_mm * scale**0.5, log_std, 17 * scale, random)
    return np.vstack([spheres, cysts.place_cysts(points[:, :3], depths_mm, radii_mm, random.uniform(0, 0.6), random)])
