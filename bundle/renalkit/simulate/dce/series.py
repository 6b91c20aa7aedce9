"""Simulation of a dynamic contrast-enhanced series with its parenchyma label and true GFR."""

from dataclasses import dataclass

import numpy as np

from renalkit.imaging.geometry import SIDE_NAMES, Grid, make_centred_affine, make_rotation_matrix
from renalkit.imaging.image import Acquisition, Image
from renalkit.imaging.resample import apply_along_axes
from renalkit.imaging.substructures import Part
from renalkit.measure.curves import Curves
from renalkit.simulate.anatomy import Anatomy
from renalkit.simulate.dce import tracer
from renalkit.simulate.dce.acquisition import acquire_series
from renalkit.simulate.dce.protocol import DceProtocol, KidneyPhysiology
from renalkit.simulate.dce.signals import compose_signals, get_renal_fraction
from renalkit.simulate.phantom import CONTENT, CORTEX, KIDNEY, MEDULLA, Phantom, render_phantom
from renalkit.simulate.procedural import generate_procedural_anatomy
from renalkit.simulate.sampling import make_sampling_matrices, to_scanner_order
from renalkit.simulate.subject import Kidney, Subject, draw_subject
from renalkit.simulate.tissues import URINARY_TRACT, Tissue

SUBSLICE_COUNT = 2  # phantom slices per scanner slice, so that thin rims show partial volume
MEASURED_CURVE_DOSE_FACTOR = 4  # scales measured curves, assumed to be at a quarter dose, to a `dose` of 1
RENAL_TISSUES = [Tissue.CORTEX, Tissue.MEDULLA, *URINARY_TRACT]
OBLIQUE_PROBABILITY = 0.5
# (minimum, maximum) field-of-view margin around an adult's kidneys along (x, y, z), by `DceProtocol.coronal`.
MARGINS_MM = {True: ((20, 10, 22), (75, 37, 85)), False: ((25, 25, 10), (70, 75, 30))}
STATIC_TISSUES = range(Tissue.CORD + 1)  # air, the body wall and the spine, which respiration does not move
KIDNEY_MOBILITY = 30  # saturates after blurring, so that a margin around each kidney moves with it


@dataclass(frozen=True, eq=False)
class SimulatedSeries:
    """A series with its ground truth. The dictionaries are keyed by side.

    Attributes:
        series: The frames.
        label: The parenchyma, 1 for right and 2 for left.
        gfr_ml_min: None for a kidney that follows a measured curve.
        groups: "normal" or "hydronephrotic".
        parts: The cortex, medulla and pelvis.
        calyceal_transit_s: Time from bolus arrival to enhancement of the calyces, or None if they never enhance.
        renal_transit_s: The same for the ureter.
        aorta_signal: The noise-free enhancement of the aorta in each frame.
    """

    series: Image
    label: Image
    gfr_ml_min: dict[int, float | None]
    groups: dict[int, str]
    parts: Image
    calyceal_transit_s: dict[int, float | None]
    renal_transit_s: dict[int, float | None]
    aorta_signal: np.ndarray


def simulate_dce(
    seed: int = 0, protocol: DceProtocol | None = None, *, anatomy: Anatomy | None = None, curves: Curves | None = None
) -> SimulatedSeries:
    """Simulate a DCE-MRI series with its labels, GFR and transit times.

    Args:
        seed: Random seed.
        protocol: Physiology and acquisition parameters. Defaults to `DceProtocol()`.
        anatomy: Source anatomy. Defaults to a procedural anatomy.
        curves: Measured aorta and kidney signals that determine the kinetics. Defaults to simulated kinetics.
    """
    protocol, random = protocol or DceProtocol(), np.random.default_rng([seed, 2])
    subject = draw_dce_subject(anatomy or generate_procedural_anatomy(seed), protocol, random)
    margins_mm = protocol.size * random.uniform(*MARGINS_MM[protocol.coronal], (2, 3))
    return simulate_field(subject, subject.get_joint_bounds_mm() + margins_mm * [[-1], [1]], protocol, curves, random)


def draw_dce_subject(anatomy: Anatomy, protocol: DceProtocol, random: np.random.Generator) -> Subject:
    def describe_kidney(kidney: KidneyPhysiology | None) -> Kidney:
        if kidney is None:
            return Kidney("absent")
        return Kidney("hydronephrotic" if kidney.rim_mm else "healthy", None, kidney.rim_mm, kidney.cysts)

    kidneys = describe_kidney(protocol.right), describe_kidney(protocol.left)
    return draw_subject(anatomy, kidneys, "dce", random, scale=protocol.size)


def simulate_field(
    subject: Subject, field_mm: np.ndarray, protocol: DceProtocol, curves: Curves | None, random: np.random.Generator
) -> SimulatedSeries:
    """Simulate a series of one field of view. The true GFR is that of the parenchyma inside it.

    Args:
        subject: The result of `draw_dce_subject`.
        field_mm: The bounds of the field of view before any tilt, (2, 3).
        protocol: Physiology and acquisition parameters.
        curves: Measured curves that determine the kinetics, or None.
        random: Random number generator.
    """
    is_slice_axis = np.arange(3) == protocol.slice_axis
    grid = Grid.from_bounds(field_mm, np.where(is_slice_axis, protocol.slice_mm, protocol.pixel_mm))
    fine_shape = np.where(is_slice_axis, SUBSLICE_COUNT, 1) * grid.shape
    fine_grid = Grid.from_box(field_mm.mean(axis=0), grid.spacing_mm * grid.shape, fine_shape)
    tilt_deg = random.uniform(-1, 1, 3) * [8, 2, 2] * (random.random() < OBLIQUE_PROBABILITY)
    tilt = make_centred_affine(field_mm.mean(axis=0), make_rotation_matrix(tilt_deg))
    grid, fine_grid = Grid(grid.shape, tilt @ grid.affine), Grid(fine_grid.shape, tilt @ fine_grid.affine)
    phantom, dose_scale = render_phantom(subject, fine_grid), MEASURED_CURVE_DOSE_FACTOR * protocol.dose
    measured_mm = tracer.convert_measured_curves_mm(curves) if curves else None
    blood_mm = dose_scale * measured_mm[0] if measured_mm else tracer.draw_blood_mm(protocol.dose, random)
    renal_mm: dict[tuple[int, Tissue], np.ndarray] = {}
    gfr_ml_min, groups, calyceal_s, renal_s = {}, {}, {}, {}
    for side in sorted(protocol.kidneys.keys() & subject.shapes.keys()):
        rate_per_min, is_obstructed = protocol.kidneys[side].filtration_per_min, subject.shapes[side].is_dilated > 0
        cortex, medulla = (float(get_renal_fraction(phantom, side, tissue).sum()) for tissue in RENAL_TISSUES[:2])
        cortex_fraction = float(np.clip(cortex / (cortex + medulla + 1e-6), 0.1, 0.9))
        if measured_mm:
            mean_mm = dose_scale * measured_mm[1].get(side, next(iter(measured_mm[1].values())))
            curves_mm = tracer.split_measured_kidney(mean_mm, cortex_fraction, random)
        else:
            curves_mm = tracer.simulate_kidney_curves(blood_mm, rate_per_min, cortex_fraction, is_obstructed, random)
        urine_mm = tracer.simulate_urine_curves(blood_mm, rate_per_min, is_obstructed, random)
        renal_mm |= {(side, tissue): curve for tissue, curve in zip(RENAL_TISSUES, curves_mm + urine_mm, strict=True)}
        gfr_ml_min[side] = None if measured_mm else rate_per_min * (cortex + medulla) * fine_grid.voxel_volume_ml
        groups[side] = "hydronephrotic" if is_obstructed else "normal"
        calyceal_s[side], renal_s[side] = (tracer.compute_transit_time_s(blood_mm, urine) for urine in urine_mm[::2])
    components = compose_signals(phantom, subject, fine_grid, protocol, blood_mm, renal_mm, random)
    is_static = np.isin(list(Tissue), [*STATIC_TISSUES, Tissue.ARTERY])
    mobility = (~is_static).astype(np.float32)[phantom.tissues] + KIDNEY_MOBILITY * phantom.layers[KIDNEY]
    voxels = acquire_series(components, Image(mobility.reshape(fine_shape), fine_grid.affine), grid, protocol, random)
    acquisition = Acquisition("MR", protocol.tr_s, protocol.flip_deg, protocol.field_t)
    series = Image(voxels, grid.affine, protocol.compute_frame_times_s(), acquisition, "the simulated series")
    label, parts = (Image(values, grid.affine) for values in _sample_labels(phantom, fine_grid, grid))
    series, label, parts = (to_scanner_order(image, protocol.slice_axis) for image in (series, label, parts))
    return SimulatedSeries(series, label, gfr_ml_min, groups, parts, calyceal_s, renal_s, components[1][1])


def _sample_labels(phantom: Phantom, fine_grid: Grid, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the side and `Part` labels on the scanner grid."""
    layers, matrices = phantom.layers, make_sampling_matrices(fine_grid, grid.shape, grid.spacing_mm, 0)
    is_pelvis = (phantom.contents == Tissue.CALYX) | (phantom.contents == Tissue.PELVIS)
    fractions = [(layers[CORTEX] + layers[MEDULLA]) * (phantom.sides == side) for side in SIDE_NAMES]
    fractions += [layers[CORTEX] - layers[MEDULLA], layers[CONTENT] * is_pelvis]
    right, left, cortex_excess, pelvis = (apply_along_axes(row.reshape(fine_grid.shape), matrices) for row in fractions)
    label = np.select([right > 0.5, left > 0.5], list(SIDE_NAMES)).astype(np.uint8)
    parts = np.where(label > 0, np.where(cortex_excess > 0, Part.CORTEX, Part.MEDULLA), (pelvis > 0.5) * Part.PELVIS)
    return label, parts.astype(np.uint8)
