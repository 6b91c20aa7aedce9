"""Follow-up scans with known growth, for testing how growth is measured. The random ranges are heuristic."""

from dataclasses import dataclass, replace

import numpy as np

from renalkit.imaging.geometry import SIDE_NAMES, Grid, find_bounding_box, find_nonzero_indices, make_rotation_matrix
from renalkit.imaging.image import Image
from renalkit.imaging.random_fields import draw_random_field, draw_white_noise
from renalkit.imaging.resample import sample_points
from renalkit.simulate.spheres import RADIUS, SIDE, TISSUE
from renalkit.simulate.subject import Subject
from renalkit.simulate.tissues import Tissue

FOCUS_COUNT = 8  # regions of one kidney that grow
FOCUS_WIDTH_RANGE = (0.2, 0.45)  # the SD of a region, relative to the cube root of the kidney's volume
FOCUS_SAMPLE_COUNT = 2000
POSE_SD_DEG = 3.0
POSE_SD_MM = 4.0
BREATH_HOLD_SD_MM = (1.5, 3.0, 8.0)  # of a kidney, relative to the body
CYST_RADIUS_LOG_SD = 0.03
SHADING_LOG_SD = 0.15
SHADING_SCALE_MM = 150.0
NOISE_FRACTION = 0.05  # of the kidneys' mean intensity


@dataclass(frozen=True, eq=False)
class GrowthField:
    """A map from follow-up to baseline coordinates: a change of pose, and Gaussian regions of expansion.

    Attributes:
        pose: The rigid part, (3, 4).
        foci: The centre and SD in mm, and the strain at the centre, of each region, (n, 5).
    """

    pose: np.ndarray
    foci: np.ndarray

    @classmethod
    def draw(cls, label: Image, growth_percent: float, random: np.random.Generator) -> "GrowthField":
        """Draw a field that enlarges each kidney in `label` unevenly, by about `growth_percent`."""
        foci = []
        for side in SIDE_NAMES:
            points_mm = label.grid.to_world(find_nonzero_indices(label.voxels == side))
            size_mm = 10 * np.cbrt(len(points_mm) * label.grid.voxel_volume_ml)
            centres_mm, sample_mm = (random.choice(points_mm, count) for count in (FOCUS_COUNT, FOCUS_SAMPLE_COUNT))
            widths_mm, strains = size_mm * random.uniform(*FOCUS_WIDTH_RANGE, FOCUS_COUNT), random.random(FOCUS_COUNT)
            squares = np.square((sample_mm[:, None] - centres_mm) / widths_mm[:, None]).sum(axis=2)
            divergence = ((3 - squares) * np.exp(-squares / 2) @ strains).mean()
            foci.append(np.column_stack([centres_mm, widths_mm, strains * np.log1p(growth_percent / 100) / divergence]))
        rotation, centre_mm = (
            make_rotation_matrix(random.normal(0, POSE_SD_DEG, 3)),
            np.vstack(foci)[:, :3].mean(axis=0),
        )
        shift_mm = centre_mm - rotation @ centre_mm + random.normal(0, POSE_SD_MM, 3)
        return cls(np.column_stack([rotation, shift_mm]), np.vstack(foci))

    def map_grid(self, grid: Grid) -> np.ndarray:
        """Return the baseline position in mm of each voxel of the follow-up `grid`, (3, x, y, z)."""
        posed = Grid(grid.shape, np.vstack([self.pose, [0, 0, 0, 1]]) @ grid.affine)
        points_mm = posed.get_points_mm()
        mapped_mm = points_mm.copy()
        for *centre_mm, width_mm, strain in self.foci.astype(np.float32):
            offsets_mm = points_mm - np.reshape(centre_mm, (3, 1, 1, 1))
            mapped_mm -= strain * offsets_mm * np.exp(-np.minimum(np.square(offsets_mm).sum(0) / (2 * width_mm**2), 30))
        return mapped_mm


def warp_to_follow_up(
    scan: Image, label: Image, growth_percent: float, random: np.random.Generator, order: int = 1
) -> tuple[Image, Image, float]:
    """Make a follow-up from a copy of a scan, with uneven growth, a new pose, new slice positions, shading and noise.

    Args:
        scan: The baseline MRI.
        label: Its kidneys.
        growth_percent: The approximate gain in volume.
        random: Random number generator.
        order: The order of the spline that interpolates `scan`.

    Returns:
        The follow-up scan, its label, and the exact gain in total volume in percent.
    """
    field, kidneys = GrowthField.draw(label, growth_percent, random), label.replace_voxels(label.voxels > 0)
    points_mm = field.map_grid(scan.grid)
    voxels = sample_points(scan, points_mm, order) * np.exp(
        SHADING_LOG_SD * draw_random_field(scan.grid, SHADING_SCALE_MM, random)
    )
    voxels += draw_white_noise(voxels.shape, random, NOISE_FRACTION * scan.voxels[kidneys.voxels].mean())
    # The gain is integrated on a finer grid, which also covers what the follow-up scan may cut off.
    bounds_mm = label.grid.crop(find_bounding_box(kidneys.voxels)).get_bounds_mm()
    grid = Grid.from_bounds(bounds_mm + np.c_[[-1, 1]] * 10 * POSE_SD_MM, 2.5)
    volume_ml = (
        sample_points(kidneys, field.map_grid(grid), mode="grid-constant").sum(dtype=float) * grid.voxel_volume_ml
    )
    gain_percent = 100 * (volume_ml / kidneys.voxels.sum() / label.grid.voxel_volume_ml - 1)
    return scan.replace_voxels(abs(voxels)), label.replace_voxels(sample_points(label, points_mm, 0)), gain_percent


def draw_breath_hold(subject: Subject, random: np.random.Generator) -> Subject:
    """Return `subject` with each kidney moved relative to the body, and each cyst changed slightly in size."""
    deformation, kidneys = subject.deformation, dict(subject.deformation.kidneys)
    fluid, giants = subject.fluid.copy(), deformation.giant_cysts.copy()
    pyramids = subject.pyramids.copy()
    centres_mm = np.array([bounds_mm.mean(axis=0) for bounds_mm in subject.bounds_mm.values()])
    pyramid_sides = np.array(list(subject.bounds_mm))[
        np.linalg.norm(pyramids[:, None, :3] - centres_mm, axis=2).argmin(axis=1)
    ]
    for side, kidney in kidneys.items():
        shift_mm = random.normal(0, BREATH_HOLD_SD_MM).astype(np.float32)
        kidneys[side] = replace(kidney, shift_mm=kidney.shift_mm + shift_mm[:, None])
        for spheres, sides in ((fluid, fluid[:, SIDE]), (giants, giants[:, SIDE]), (pyramids, pyramid_sides)):
            spheres[sides == side, :3] += deformation.pose @ shift_mm
    is_cyst = fluid[:, TISSUE] == Tissue.CYST
    fluid[is_cyst, RADIUS] *= random.lognormal(0, CYST_RADIUS_LOG_SD, is_cyst.sum())
    return replace(
        subject, deformation=replace(deformation, kidneys=kidneys, giant_cysts=giants), fluid=fluid, pyramids=pyramids
    )
