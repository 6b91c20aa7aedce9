"""CT and MRI training samples for the localiser and the segmenter, each from a newly drawn subject and acquisition.

A sample holds an `image`, a `label`, and the `grid` that the view transform resamples them onto. The probabilities are
heuristic, not fitted to data.
"""

from dataclasses import replace

import numpy as np

from renalkit.cascade.perturbation import jitter_box
from renalkit.imaging.geometry import AXIAL, CORONAL, Grid, make_centred_affine, make_rotation_matrix
from renalkit.imaging.image import Image
from renalkit.imaging.modality import attach_modality
from renalkit.imaging.random_fields import draw_log_uniform
from renalkit.imaging.substructures import ORGANS
from renalkit.simulate.anatomy import Anatomy, select_anatomy
from renalkit.simulate.ground_truth import compute_organ_fractions, compute_part_fractions
from renalkit.simulate.phantom import KIDNEY, render_phantom
from renalkit.simulate.shading import Contrast, shade_phantom
from renalkit.simulate.structural import acquisition
from renalkit.simulate.structural.acquisition import AcquisitionProtocol
from renalkit.simulate.structural.contrast import draw_contrast
from renalkit.simulate.structural.extremities import shade_extremity
from renalkit.simulate.subject import MAX_CHILD_SCALE, UNLIMITED_MM, Condition, Kidney, Subject, draw_subject
from renalkit.transforms.base import Item
from renalkit.transforms.spatial import CropToKidneyd, WholeScand

# Disease is oversampled because it varies more.
CONDITION_PROBABILITIES: dict[tuple[Condition, Condition], float] = {
    ("healthy", "healthy"): 0.3,
    ("cystic", "cystic"): 0.1,
    ("polycystic", "polycystic"): 0.38,
    ("atrophic", "atrophic"): 0.025,
    ("healthy", "atrophic"): 0.035,
    ("healthy", "absent"): 0.04,
    ("healthy", "hydronephrotic"): 0.06,
    ("hydronephrotic", "hydronephrotic"): 0.02,
    ("polycystic", "absent"): 0.02,
    ("polycystic", "cystic"): 0.02,
}
MASS_PROBABILITIES = {"healthy": 0.15, "cystic": 0.15, "polycystic": 0.01}  # per kidney; otherwise 0
MASS_RADIUS_RANGE_MM = (8, 48)
STONE_PROBABILITY = 0.05
POLYCYSTIC_LIVER_PROBABILITY = 0.2  # of a polycystic patient
LIVER_GAIN_RANGE_ML = (300, 5000)
INFANT_PROBABILITY = 0.05
INFANT_SCALE_RANGE = (0.36, 0.6)
OVERSAMPLING_FACTOR = 1.2  # of the localiser's phantom relative to its view, so that the scan has partial volume
MAX_PHANTOM_SLICE_MM = 3
PHANTOM_PIXEL_FRACTION = 0.9
MIN_FIELD_VOXELS = 6
MIRROR_PROBABILITY = 0.25
DEGRADATION_PROBABILITY = 0.06
LOCALISER_TRUNCATION_PROBABILITY = 0.25
SEGMENTER_TRUNCATION_PROBABILITY = 0.13
SLICE_AXIS_TRUNCATION_PROBABILITY = 0.8
LIMITED_STACK_PROBABILITY = 0.7  # that each end of the slice stack lies near the kidneys
OFF_TARGET_PROBABILITY = 0.12  # that a localiser sample is centred on the chest or the pelvis
FALSE_POSITIVE_PROBABILITY = 0.03  # that a segmenter sample is centred on an adjacent organ
BREATH_HOLD_PROBABILITY = 0.25
OBLIQUE_PROBABILITY = 0.2
EXTREMITY_PROBABILITY = 0.03
MISORIENTATION_PROBABILITY = 0.13  # that the header of a localiser sample has the wrong directions
TRANSPOSITION_PROBABILITY = 0.35  # that its axes are then also in the wrong order
SURFACE_COIL_PROBABILITY = 0.4
METAL_PROBABILITY = 0.03
GREY_LEVEL_PROBABILITY = 0.08  # that a CT is not in Hounsfield units, so that the networks receive it as MRI


def simulate_localiser_sample(anatomies: list[Anatomy], view: WholeScand, random: np.random.Generator) -> Item:
    """Simulate a whole-scan sample whose label channels are those of `compute_organ_fractions`."""
    assert view.spacing_mm is not None
    subject, contrast, protocol = _draw_examination(anatomies, random)
    bounds_mm, size_mm = subject.get_joint_bounds_mm(), np.multiply(view.shape, view.spacing_mm)
    field_mm = _draw_field_of_view_mm(bounds_mm, protocol, LOCALISER_TRUNCATION_PROBABILITY, random)
    trunk_mm = subject.get_trunk_bounds_mm() + random.uniform(-10, [60, 60, 70]) * np.c_[[-1, 1]]
    centre_mm = bounds_mm.mean(axis=0) + random.normal([0, 12, 25], [20, 25, 45])
    if random.random() < OFF_TARGET_PROBABILITY:
        sign, gap_mm = random.choice([-1, 1]), random.uniform(-30, 70) * subject.scale
        field_mm[:, AXIAL] = np.sort([bounds_mm[int(sign > 0), AXIAL] + sign * gap_mm, sign * UNLIMITED_MM])
        centre_mm[AXIAL] = bounds_mm[int(sign > 0), AXIAL] + sign * (gap_mm + random.uniform(50, 160))
        trunk_mm[:, AXIAL] = np.sort([0, sign * max(sign * trunk_mm[int(sign > 0), AXIAL], abs(centre_mm[AXIAL]))])
    is_extremity = random.random() < EXTREMITY_PROBABILITY
    if is_extremity:
        centre_mm, field_mm = random.normal(0, 20, 3), random.uniform(70, 170, (2, 3)) * np.c_[[-1, 1]]
    full_grid = Grid.from_box(centre_mm, size_mm, np.multiply(view.shape, OVERSAMPLING_FACTOR))
    grid = _crop_to_field(full_grid, field_mm if is_extremity else field_mm.clip(*trunk_mm))
    if is_extremity:
        signals, fractions = shade_extremity(grid, contrast, random), np.zeros((2 + len(ORGANS), *grid.shape), "f4")
    else:
        signals, fractions = _render_subject(subject, contrast, protocol, grid, 0, random)
    scan = _acquire_with_faults(Image(signals, grid.affine), contrast, protocol, 0.85 * view.spacing_mm, random)
    label = Image(fractions, grid.affine)
    if random.random() < MISORIENTATION_PROBABILITY:
        order = random.permutation(3) if random.random() < TRANSPOSITION_PROBABILITY else np.arange(3)
        linear = np.diag(random.choice([-1, 1], 3))[order]
        if linear[:, 0].sum() < 0:  # Sides follow the header, and quality control then finds the contradiction.
            fractions[:2] = fractions[1::-1].copy()
        pose = make_centred_affine(centre_mm, linear)
        scan, label = (replace(image, affine=pose @ image.affine) for image in (scan, label))
    return _make_sample(scan, label, Grid.from_box(centre_mm, size_mm, view.shape), protocol, random)


def simulate_segmenter_sample(anatomies: list[Anatomy], view: CropToKidneyd, random: np.random.Generator) -> Item:
    """Simulate a sample around one kidney, whose label channels are those of `compute_part_fractions`."""
    subject, contrast, protocol = _draw_examination(anatomies, random)
    anatomy_side = int(random.choice(list(subject.shapes)))
    side, bounds_mm = subject.get_side_in_scan(anatomy_side), subject.bounds_mm[anatomy_side]
    if subject.shapes[anatomy_side].erosion_mm == UNLIMITED_MM:
        # The box of an absent kidney has the size of a false positive of the localiser.
        bounds_mm = bounds_mm.mean(axis=0) + (bounds_mm - bounds_mm.mean(axis=0)) * random.uniform(1.2, 2.6)
    field_mm = _draw_field_of_view_mm(bounds_mm, protocol, SEGMENTER_TRUNCATION_PROBABILITY, random)
    bounds_mm = jitter_box(np.clip(bounds_mm, *field_mm), random)
    if random.random() < FALSE_POSITIVE_PROBABILITY:
        bounds_mm, field_mm = bounds_mm + random.normal([0, 30, 0], 55), np.outer([-1, 1], [UNLIMITED_MM] * 3)
    grid = replace(view, mirror_left=False).make_grid(bounds_mm, side)
    # Detail that the scanner would average away is not rendered.
    slice_mm = min(protocol.thickness_mm / 2, MAX_PHANTOM_SLICE_MM)
    resolution_mm = np.where(np.arange(3) == protocol.axis, slice_mm, PHANTOM_PIXEL_FRACTION * protocol.pixel_mm)
    size_mm = grid.spacing_mm * grid.shape
    shape = np.minimum(np.maximum(np.ceil(size_mm / resolution_mm), MIN_FIELD_VOXELS), grid.shape)
    grid = _crop_to_field(Grid.from_box(grid.get_bounds_mm().mean(axis=0), size_mm, shape), field_mm)
    signals, fractions = _render_subject(subject, contrast, protocol, grid, side, random)
    scan = _acquire_with_faults(Image(signals, grid.affine), contrast, protocol, grid.spacing_mm, random)
    return _make_sample(scan, Image(fractions, grid.affine), view.make_grid(bounds_mm, side), protocol, random)


def _draw_examination(
    anatomies: list[Anatomy], random: np.random.Generator
) -> tuple[Subject, Contrast, AcquisitionProtocol]:
    contrast, pairs = draw_contrast(random), list(CONDITION_PROBABILITIES)
    conditions = random.permutation(random.choice(pairs, p=list(CONDITION_PROBABILITIES.values()))).tolist()
    scale = random.uniform(*INFANT_SCALE_RANGE) if random.random() < INFANT_PROBABILITY else None
    right, left = (_draw_kidney(condition, scale or 1, random) for condition in conditions)
    has_polycystic_liver = "polycystic" in conditions and not scale and random.random() < POLYCYSTIC_LIVER_PROBABILITY
    subject = draw_subject(
        select_anatomy(anatomies, contrast.is_ct, random),
        (right, left),
        "ct" if contrast.is_ct else "mri",
        random,
        scale=scale,
        is_mirrored=random.random() < MIRROR_PROBABILITY,
        liver_gain_ml=has_polycystic_liver * draw_log_uniform(*LIVER_GAIN_RANGE_ML, random),
    )
    protocol = acquisition.draw_protocol(contrast.is_ct, random)
    factor = min(subject.scale / MAX_CHILD_SCALE, 1) ** 0.6  # Children are scanned with smaller voxels.
    sizes_mm = {name: factor * value for name, value in vars(protocol).items() if name != "axis"}
    return subject, contrast, replace(protocol, **sizes_mm)


def _draw_kidney(condition: Condition, scale: float, random: np.random.Generator) -> Kidney:
    has_mass, has_stones = random.random(2) < (MASS_PROBABILITIES.get(condition, 0), STONE_PROBABILITY)
    radius_mm, stone_count = scale * draw_log_uniform(*MASS_RADIUS_RANGE_MM, random), int(random.integers(1, 4))
    return Kidney(condition, mass_radius_mm=has_mass * radius_mm, stone_count=has_stones * stone_count)


def _draw_field_of_view_mm(
    bounds_mm: np.ndarray, protocol: AcquisitionProtocol, truncation_probability: float, random: np.random.Generator
) -> np.ndarray:
    """Draw the field of view, (2, 3). The slice stack usually ends near the kidneys' `bounds_mm`, or cuts into them."""
    margins_mm, is_limited = np.full((2, 3), UNLIMITED_MM), random.random(2) < LIMITED_STACK_PROBABILITY
    max_margin_mm = 45 if protocol.axis == CORONAL else 120
    margins_mm[is_limited, protocol.axis] = random.uniform(-3, max_margin_mm, is_limited.sum())
    if random.random() < truncation_probability:
        axis = protocol.axis if random.random() < SLICE_AXIS_TRUNCATION_PROBABILITY else int(random.choice([0, AXIAL]))
        margins_mm[random.integers(2), axis] = -random.uniform(0.03, 0.65) * np.ptp(bounds_mm[:, axis])
    return bounds_mm + margins_mm * [[-1], [1]]


def _crop_to_field(grid: Grid, field_mm: np.ndarray) -> Grid:
    low, high = np.rint(grid.to_index(field_mm)).astype(int)
    low = np.clip(low, 0, np.array(grid.shape) - MIN_FIELD_VOXELS)
    return grid.crop(tuple(map(slice, low.tolist(), np.maximum(high + 1, low + MIN_FIELD_VOXELS).tolist())))


def _render_subject(
    subject: Subject,
    contrast: Contrast,
    protocol: AcquisitionProtocol,
    grid: Grid,
    side: int,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the signals on `grid`, and the fractions of the parts on `side` or, if it is 0, of the organs."""
    phantom = render_phantom(subject, grid)
    signals = shade_phantom(phantom, subject, grid, contrast)
    if not contrast.is_ct:
        acquisition.apply_rater_convention(phantom.layers[KIDNEY].reshape(grid.shape), grid, protocol)
    fractions = compute_part_fractions(phantom, side) if side else compute_organ_fractions(phantom, subject)
    fractions = fractions.reshape(-1, *grid.shape)
    if not contrast.is_ct and protocol.axis != AXIAL and random.random() < BREATH_HOLD_PROBABILITY:
        acquisition.apply_breath_holds([*signals, *fractions], grid, protocol, random)
    if not contrast.is_ct and random.random() < SURFACE_COIL_PROBABILITY:
        acquisition.apply_surface_coils(signals, grid, subject.scale, random)
    return signals, fractions


def _acquire_with_faults(
    signals: Image,
    contrast: Contrast,
    protocol: AcquisitionProtocol,
    min_spacing_mm: float | np.ndarray,
    random: np.random.Generator,
) -> Image:
    scan = acquisition.acquire_scan(signals, contrast, protocol, min_spacing_mm, random)
    if random.random() < METAL_PROBABILITY:
        scan = acquisition.add_metal(scan, contrast.is_ct, random)
    if random.random() < DEGRADATION_PROBABILITY:
        scan = acquisition.degrade_scan(scan, contrast.is_ct, random)
    if contrast.is_ct and random.random() < GREY_LEVEL_PROBABILITY:
        return attach_modality(acquisition.convert_to_grey_levels(scan, random), False)
    return attach_modality(scan, contrast.is_ct)


def _make_sample(
    scan: Image, label: Image, grid: Grid, protocol: AcquisitionProtocol, random: np.random.Generator
) -> Item:
    # Network views follow the patient axes, so rotating the view models an oblique scan.
    if random.random() < OBLIQUE_PROBABILITY:
        rotation = make_rotation_matrix(random.normal(0, [9, 3, 3]))
        grid = Grid(grid.shape, make_centred_affine(grid.get_bounds_mm().mean(axis=0), rotation) @ grid.affine)
    return {"image": scan.replace_voxels(scan.voxels[None]), "label": label, "grid": grid, "slice_axis": protocol.axis}
