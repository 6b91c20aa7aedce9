"""The map between an anatomy and the scanner: pose, smooth deformation, kidney enlargement and giant cysts.

The random ranges in this module are heuristic, not fitted to data.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from renalkit.imaging.geometry import RIGHT, make_rotation_matrix
from renalkit.simulate.spheres import RADIUS

WAVE_BANDS_MM = ((7.0, 330.0), (2.2, 110.0))  # (amplitude, wavelength) of sinusoids that deform the body and organs
WAVES_PER_BAND = 6
INVERSION_ITERATIONS = 4  # fixed-point iterations that invert the sinusoids
DISPLACED_RADIUS_FRACTION = 0.87  # a giant cyst displaces the tissue within this fraction, and overwrites the rest
# The region of the spine and its muscles, along x and y from the midpoint of the kidneys, that they do not displace.
SPINE_CENTRE_MM = np.array([[0], [-25]], np.float32)
SPINE_RADII_MM = np.array([[55], [62]], np.float32)
MALROTATION_PROBABILITY = 0.15
PTOSIS_PROBABILITY = 0.06
ANTERIOR_SHIFT_PROBABILITY = 0.15  # of a cystic kidney, by posterior cysts


@dataclass(frozen=True, eq=False)
class KidneyDeformation:
    """An affine map that applies in full inside the kidney's enclosing ellipsoid, and decays outside it.

    Attributes:
        centre_mm: The centre of the anatomy's kidney, (3, 1).
        shift_mm: The translation of that centre, (3, 1).
        linear: The linear map about that centre, (3, 3).
        to_unit_sphere: Maps offsets from that centre so that the unit sphere encloses the kidney, (3, 3).
        decay_length_mm: The distance over which the displacement of adjacent tissue decays by a factor of e.
    """

    centre_mm: np.ndarray
    shift_mm: np.ndarray
    linear: np.ndarray
    to_unit_sphere: np.ndarray
    decay_length_mm: float

    def compute_inverse_shift(self, points_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the shift in mm that inverts this map at `points_mm`, (3, n), and its weight, (n,).

        A point outside the ellipsoid takes the shift at the surface, with a weight that decays with distance.
        """
        offsets_mm, inverse = points_mm - self.centre_mm - self.shift_mm, np.linalg.inv(self.linear)
        radius = np.maximum(np.linalg.norm(self.to_unit_sphere @ inverse @ offsets_mm, axis=0), 1)
        weight = np.exp(np.linalg.norm(offsets_mm, axis=0) * (1 / radius - 1) / self.decay_length_mm)
        return (inverse - np.eye(3, dtype=np.float32)) @ (offsets_mm / radius) - self.shift_mm, weight


@dataclass(frozen=True, eq=False)
class Deformation:
    """A map between anatomy and scanner coordinates. Its arrays are float32, which halves the time of the map.

    Attributes:
        origin_mm: The anatomy point at the scanner's origin, (3, 1).
        pose: Maps offsets from `origin_mm` to scanner coordinates, (3, 3). It may be a reflection.
        waves: (waves, 7): wave vector in rad/mm, phase in rad, and displacement in mm.
        kidneys: The deformation of each kidney, by its side in the anatomy.
        giant_cysts: Spheres in scanner coordinates that displace the adjacent tissue.
    """

    origin_mm: np.ndarray
    pose: np.ndarray
    waves: np.ndarray
    kidneys: dict[int, KidneyDeformation]
    giant_cysts: np.ndarray = field(default_factory=lambda: np.empty((0, 6)))

    def add_spheres(self, spheres: np.ndarray) -> "Deformation":
        """Return this map followed by the displacement around each of `spheres`."""
        return replace(self, giant_cysts=np.vstack([self.giant_cysts, spheres]))

    def to_anatomy_mm(self, scanner_points_mm: np.ndarray) -> np.ndarray:
        """Map points, (n, 3), from scanner coordinates to anatomy coordinates."""
        points_mm = np.ascontiguousarray(scanner_points_mm.T, np.float32)
        for cyst in self.giant_cysts[::-1]:
            points_mm = displace_by_cyst(points_mm, cyst, -1)
        points_mm = np.linalg.inv(self.pose) @ (points_mm + self._compute_wave_shift_mm(points_mm)) + self.origin_mm
        shifts = [kidney.compute_inverse_shift(points_mm) for kidney in self.kidneys.values()]
        spine_distance = np.hypot(*((points_mm - self.origin_mm)[:2] - SPINE_CENTRE_MM) / SPINE_RADII_MM)
        rigidity = np.exp(-spine_distance * spine_distance**2)
        total_weight = sum(np.square(weight**2) for _, weight in shifts)
        for shift_mm, weight in shifts:
            # Attenuate the shift inside the contralateral kidney, so that both keep their shape at any separation.
            ipsilateral_weight = np.square(weight**2)
            weight = weight * (1 - rigidity * np.square(1 - ipsilateral_weight**2))
            points_mm += shift_mm * (weight * (1 - (total_weight - ipsilateral_weight) * (1 - ipsilateral_weight**2)))
        return points_mm.T

    def to_scanner_mm(self, side: int, anatomy_points_mm: np.ndarray) -> np.ndarray:
        """Map points in the kidney on `side`, (n, 3), from anatomy coordinates to scanner coordinates."""
        kidney = self.kidneys[side]
        offsets_mm = kidney.linear @ (anatomy_points_mm.T.astype(np.float32) - kidney.centre_mm)
        points_mm = posed_mm = self.pose @ (offsets_mm + kidney.centre_mm + kidney.shift_mm - self.origin_mm)
        for _ in range(INVERSION_ITERATIONS):
            points_mm = posed_mm - self._compute_wave_shift_mm(points_mm)
        for cyst in self.giant_cysts:
            points_mm = displace_by_cyst(points_mm, cyst, 1)
        return points_mm.T

    def _compute_wave_shift_mm(self, points_mm: np.ndarray) -> np.ndarray:
        return self.waves[:, 4:].T @ np.sin(self.waves[:, :3] @ points_mm + self.waves[:, 3:4])


def displace_by_cyst(points_mm: np.ndarray, cyst: np.ndarray, sign: float) -> np.ndarray:
    """Displace `points_mm`, (3, n), radially from the centre of the sphere `cyst`, preserving tissue volume.

    A distance r maps to r', where r'^3 = r^3 + sign * (DISPLACED_RADIUS_FRACTION * radius)^3. A `sign` of -1 inverts
    the displacement.
    """
    centre_mm = cyst[:3, None].astype(np.float32)
    distances_mm = np.linalg.norm(points_mm - centre_mm, axis=0) + 0.01
    relative_radius = float(DISPLACED_RADIUS_FRACTION * cyst[RADIUS]) / distances_mm
    return centre_mm + (points_mm - centre_mm) * np.cbrt(np.maximum(1 + sign * relative_radius * relative_radius**2, 0))


def draw_waves(body_scale: float, random: np.random.Generator) -> np.ndarray:
    bands = []
    for amplitude_mm, wavelength_mm in body_scale * np.array(WAVE_BANDS_MM):
        wave_vectors = random.normal(0, 2 * np.pi / wavelength_mm / 3**0.5, (WAVES_PER_BAND, 3))
        shifts_mm = random.normal(0, amplitude_mm * random.uniform(0.1, 0.7), (WAVES_PER_BAND, 3))
        bands.append(np.column_stack([wave_vectors, random.uniform(0, 2 * np.pi, WAVES_PER_BAND), shifts_mm]))
    return np.vstack(bands, dtype=np.float32)


def draw_kidney_deformation(
    points_mm: np.ndarray, side: int, scale: float, has_cysts: bool, random: np.random.Generator
) -> KidneyDeformation:
    """Draw the position, rotation and proportions of a kidney.

    Args:
        points_mm: Points in the anatomy's kidney, (n, 3).
        side: `RIGHT` or `LEFT`.
        scale: The linear scale factor relative to the anatomy's kidney.
        has_cysts: Whether posterior cysts may displace the kidney anteriorly.
        random: Random number generator.
    """
    centre_mm = points_mm.mean(axis=0)
    variances, axes = np.linalg.eigh(np.cov(points_mm.T))
    to_unit_sphere = (axes / np.sqrt(variances)).T
    to_unit_sphere /= np.linalg.norm(to_unit_sphere @ (points_mm - centre_mm).T, axis=0).max()
    # The map is interpolated between nodes, which lie farther beyond the surface of a shrunken kidney.
    to_unit_sphere *= min(scale, 1) ** 0.5
    # The longest principal axis, which is last, scales less than the other two.
    log_stretch = random.normal(0, 0.06, 3)
    axis_scales = scale ** np.array([1.08, 1.04, 0.88]) * np.exp(log_stretch - log_stretch.mean())
    rotation_deg = random.normal(0, 7, 3) * (2.5 if random.random() < MALROTATION_PROBABILITY else 1)
    linear = make_rotation_matrix(rotation_deg) @ (axes * axis_scales) @ axes.T
    # The spine and posterior wall are rigid, so the kidney expands laterally, anteriorly and inferiorly.
    direction = random.normal([0.55 if side == RIGHT else -0.55, 0.7, -0.25], 0.12)
    shift_mm = max(scale - 1, 0) * 2.2 * points_mm.std(axis=0) * direction + random.normal(0, [2, 3, 6])
    if random.random() < PTOSIS_PROBABILITY:
        shift_mm += random.uniform(0.3, 1) * np.array([0, 25, -55])
    if has_cysts and random.random() < ANTERIOR_SHIFT_PROBABILITY:
        shift_mm += random.uniform(0.3, 1) * np.array([-20 * direction[0], 42, 0])
    surface_shift_mm = 50 * (np.radians(np.linalg.norm(rotation_deg)) + max(1 - scale, 0))
    decay_length_mm = max(25 * scale, 1.1 * np.linalg.norm(shift_mm) + 1.3 * surface_shift_mm)
    arrays = centre_mm[:, None], shift_mm[:, None], linear, to_unit_sphere
    centre_mm, shift_mm, linear, to_unit_sphere = (array.astype(np.float32) for array in arrays)
    return KidneyDeformation(centre_mm, shift_mm, linear, to_unit_sphere, float(decay_length_mm))
