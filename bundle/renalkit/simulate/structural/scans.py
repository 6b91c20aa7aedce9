"""Simulation of a complete CT or MRI scan with ground-truth kidney and cyst labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import AXIAL, SIDE_NAMES, Grid
from renalkit.imaging.image import Image
from renalkit.imaging.resample import resample, sample_points
from renalkit.imaging.substructures import Organ, Part
from renalkit.simulate.anatomy import Anatomy
from renalkit.simulate.ground_truth import compute_organ_fractions
from renalkit.simulate.phantom import CONTENT, CYST, KIDNEY, render_phantom
from renalkit.simulate.procedural import generate_procedural_anatomy
from renalkit.simulate.sampling import to_scanner_order
from renalkit.simulate.shading import Contrast, shade_phantom
from renalkit.simulate.structural import acquisition
from renalkit.simulate.structural.acquisition import AcquisitionProtocol
from renalkit.simulate.structural.contrast import CONTRAST_PROBABILITIES, draw_contrast, draw_ct_contrast
from renalkit.simulate.structural.follow_up import GrowthField, draw_breath_hold
from renalkit.simulate.subject import Condition, Kidney, Subject, draw_subject
from renalkit.simulate.tissues import TISSUE_COUNT, Tissue
from renalkit.utils.errors import require, require_between

KIDNEY_ML_RANGE = (150, 3000)
MAX_LIVER_GAIN_ML = 8000
MAX_GROWTH_PERCENT = 30
FOLLOW_UP_MARGIN_MM = 12  # added to the field of view
PHANTOM_SPACING_MM = 1.5
TRUNK_MARGIN_MM = 15
MRI_INTENSITY_SCALE = 1000  # applied before rounding to int16
# Field-of-view margin around the kidneys along (x, y, z), for sagittal, coronal and axial slices.
MARGINS_MM = np.array([(30, 90, 70), (70, 18, 70), (70, 90, 35)])


@dataclass(frozen=True, eq=False)
class SimulatedScan:
    scan: Image
    label: Image
    parts: Image
    outline: Image
    organs: Image
    cyst_ml: dict[int, float]  # by side, measured on the phantom, which has a finer grid than the scan
    cysts: Image  # a value for each renal cyst, on the phantom's grid
    kidney_ml: float  # the total, measured on the phantom


def simulate_abdomen(
    seed: int = 0,
    contrast: str = "t2",
    *,
    conditions: Sequence[Condition | Kidney] = ("healthy", "healthy"),
    kidney_ml: float | None = None,
    anatomy: Anatomy | None = None,
    protocol: AcquisitionProtocol | None = None,
    liver_gain_ml: float = 0,
    growth_percent: float | None = None,
) -> SimulatedScan:
    """Simulate an abdominal MRI or CT with its labels, outlines and cyst volumes.

    Args:
        seed: Random seed.
        contrast: A key of `CONTRAST_PROBABILITIES`, such as "t2", "t1" or "ct".
        conditions: Conditions of the right and left kidneys. Ignored if `kidney_ml` is set.
        kidney_ml: Approximate volume of each kidney, from 150 to 3000 mL. If set, both kidneys are polycystic.
        anatomy: Source anatomy. Defaults to a procedural anatomy.
        protocol: Slice axis and resolution. Drawn at random if None.
        liver_gain_ml: The volume by which cysts have enlarged the liver, up to 8000 mL.
        growth_percent: If set, the scan is this patient's follow-up in another pose and breath-hold, after uneven
            growth of about this much, from 0 to 30.
    """
    require(contrast in CONTRAST_PROBABILITIES, "contrast", contrast, f"one of {', '.join(CONTRAST_PROBABILITIES)}")
    random, scanner_random = np.random.default_rng([seed, 3]).spawn(2)
    kidneys, modality = _describe_kidneys(conditions, kidney_ml, random), "ct" if contrast == "ct" else "mri"
    require_between("liver_gain_ml", liver_gain_ml, 0, MAX_LIVER_GAIN_ML)
    anatomy = anatomy or generate_procedural_anatomy(seed)
    subject = draw_subject(anatomy, kidneys, modality, random, liver_gain_ml=liver_gain_ml)  # type: ignore[arg-type]
    protocol = protocol or acquisition.draw_protocol(contrast == "ct", scanner_random)
    tissue_contrast = draw_contrast(scanner_random, contrast)
    bounds_mm = subject.get_joint_bounds_mm() + np.c_[[-1, 1]] * MARGINS_MM[protocol.axis]
    grid = Grid.from_bounds(bounds_mm, PHANTOM_SPACING_MM)
    if growth_percent is None:
        return _simulate_scan(subject, grid, tissue_contrast, protocol, PHANTOM_SPACING_MM, scanner_random)
    require_between("growth_percent", growth_percent, 0, MAX_GROWTH_PERCENT)
    random = np.random.default_rng([seed, 4, round(1000 * growth_percent)])
    grid = Grid.from_bounds(bounds_mm + np.c_[[-1, 1]] * FOLLOW_UP_MARGIN_MM, PHANTOM_SPACING_MM)
    subject = draw_breath_hold(subject, random)
    return _simulate_scan(subject, grid, tissue_contrast, protocol, PHANTOM_SPACING_MM, random, growth_percent)


def simulate_ct(
    seed: int = 0, *, kidney_ml: float | None = None, anatomy: Anatomy | None = None, spacing_mm: float = 1.5
) -> SimulatedScan:
    """Simulate an adult's axial CT in the nephrographic phase, which covers the width of the trunk.

    Args:
        seed: Random seed.
        kidney_ml: Approximate volume of each kidney, from 150 to 3000 mL. If set, both kidneys are polycystic.
        anatomy: Source anatomy. Defaults to a procedural anatomy.
        spacing_mm: In-plane spacing, from 0.5 to 6 mm. The slice spacing is twice this value.
    """
    require_between("spacing_mm", spacing_mm, 0.5, 6)
    random = np.random.default_rng([seed, 1])
    kidneys = _describe_kidneys(("healthy", "healthy"), kidney_ml, random)
    subject = draw_subject(anatomy or generate_procedural_anatomy(seed), kidneys, "ct", random, scale=1)
    bounds_mm = subject.get_joint_bounds_mm() + np.c_[[-1, 1]] * MARGINS_MM[AXIAL, AXIAL]
    bounds_mm[:, :2] = (subject.get_trunk_bounds_mm() + np.c_[[-1, 1]] * TRUNK_MARGIN_MM)[:, :2]
    scan_grid = Grid.from_bounds(bounds_mm, spacing_mm * np.array([1, 1, 2]))
    size_mm = scan_grid.spacing_mm * scan_grid.shape
    grid = Grid.from_box(bounds_mm.mean(axis=0), size_mm, np.rint(size_mm / max(spacing_mm, PHANTOM_SPACING_MM)))
    protocol = AcquisitionProtocol(AXIAL, spacing_mm, 2 * spacing_mm, 2 * spacing_mm, 0.3 * spacing_mm)
    contrast = draw_ct_contrast(1, random)
    contrast.signals[Tissue.MEDULLA] = contrast.signals[Tissue.CORTEX]
    case = _simulate_scan(subject, grid, contrast, protocol, 0, random)
    images = replace(case.scan, name="the simulated CT"), case.label, case.parts, case.outline, case.organs
    scan, label, parts, outline, organs = (to_scanner_order(image, AXIAL) for image in images)
    return replace(case, scan=scan, label=label, parts=parts, outline=outline, organs=organs)


def draw_mid_slice_outlines(kidneys: np.ndarray) -> np.ndarray:
    """Return a label array with each kidney's unfilled contour on its middle slice along the last axis."""
    outlines = np.zeros_like(kidneys)
    for side in np.unique(kidneys[kidneys > 0]):
        slice_indices = np.flatnonzero((kidneys == side).any(axis=(0, 1)))
        middle_index = slice_indices[len(slice_indices) // 2]
        filled = ndimage.binary_fill_holes(kidneys[..., middle_index] == side)
        outlines[..., middle_index][filled & ~ndimage.binary_erosion(filled)] = side
    return outlines


def _describe_kidneys(
    conditions: Sequence[Condition | Kidney], kidney_ml: float | None, random: np.random.Generator
) -> tuple[Kidney, Kidney]:
    if kidney_ml is None:
        right, left = (entry if isinstance(entry, Kidney) else Kidney(entry) for entry in conditions)
        is_known = {right.condition, left.condition} <= set(get_args(Condition))
        require(is_known, "conditions", conditions, f"among {get_args(Condition)}")
        return right, left
    require_between("kidney_ml", kidney_ml, *KIDNEY_ML_RANGE)
    asymmetry = random.uniform(-0.15, 0.15)
    return Kidney("polycystic", kidney_ml * (1 + asymmetry)), Kidney("polycystic", kidney_ml * (1 - asymmetry))


def _simulate_scan(
    subject: Subject,
    grid: Grid,
    contrast: Contrast,
    protocol: AcquisitionProtocol,
    min_spacing_mm: float,
    random: np.random.Generator,
    growth_percent: float | None = None,
) -> SimulatedScan:
    phantom = render_phantom(subject, grid)
    signals = shade_phantom(phantom, subject, grid, contrast)
    liver, spleen, liver_cysts = compute_organ_fractions(phantom, subject)[2:5]
    mass = phantom.layers[CONTENT] * (phantom.contents == Tissue.TUMOUR)
    cyst_values = (phantom.contents >= TISSUE_COUNT) * (phantom.layers[CYST] > 0.5) * phantom.contents
    rows = *phantom.layers[KIDNEY : CYST + 1], mass, liver, spleen, liver_cysts, phantom.sides, cyst_values
    volumes = [row.reshape(grid.shape) for row in rows]
    if growth_percent is not None:
        label_image = Image(volumes[-2] * (volumes[0] > 0.5), grid.affine)
        points_mm = GrowthField.draw(label_image, growth_percent, random).map_grid(grid)
        signals = np.stack([sample_points(Image(channel, grid.affine), points_mm) for channel in signals])
        volumes = [sample_points(Image(row, grid.affine), points_mm, int(row.dtype.kind == "f")) for row in volumes]
    kidney, cyst, mass, liver, spleen, liver_cysts, sides, cyst_values = volumes
    kidney_ml = float(kidney.sum(dtype=float)) * grid.voxel_volume_ml
    scan = acquisition.acquire_scan(Image(signals, grid.affine), contrast, protocol, min_spacing_mm, random)
    voxels = np.rint(scan.voxels * (1 if contrast.is_ct else MRI_INTENSITY_SCALE)).astype(np.int16)
    scan = replace(scan, voxels=voxels, name="the simulated scan")
    if not contrast.is_ct:
        acquisition.apply_rater_convention(kidney, grid, protocol)

    def sample_mask(fraction: np.ndarray) -> np.ndarray:
        return resample(Image(fraction, grid.affine), scan.grid) > 0.5

    label = np.select([sample_mask(kidney * (sides == side)) for side in SIDE_NAMES], list(SIDE_NAMES))
    parts = np.select([label == 0, sample_mask(mass), sample_mask(cyst)], [0, Part.MASS, Part.CYST], Part.PARENCHYMA)
    organ_masks = [sample_mask(fraction) & (label == 0) for fraction in (liver_cysts, liver + liver_cysts, spleen)]
    organs = np.select(organ_masks, [Organ.LIVER_CYST, Organ.LIVER, Organ.SPLEEN])
    outline = np.moveaxis(draw_mid_slice_outlines(np.moveaxis(label, protocol.axis, -1)), -1, protocol.axis)
    cyst_ml = {side: float(cyst[sides == side].sum()) * grid.voxel_volume_ml for side in SIDE_NAMES}
    label_image, parts_image, outline_image, organ_image = (
        scan.replace_voxels(values.astype(np.uint8)) for values in (label, parts, outline, organs)
    )
    cysts = Image(cyst_values, grid.affine)
    return SimulatedScan(scan, label_image, parts_image, outline_image, organ_image, cyst_ml, cysts, kidney_ml)
