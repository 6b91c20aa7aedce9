"""DCE training samples, each from a newly drawn subject and protocol. The probabilities are heuristic."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from renalkit.imaging.bolus import find_curve_arrival_s
from renalkit.measure.curves import Curves
from renalkit.simulate.anatomy import Anatomy, select_anatomy
from renalkit.simulate.dce.protocol import draw_dce_protocol
from renalkit.simulate.dce.series import MARGINS_MM, SimulatedSeries, draw_dce_subject, simulate_field

MEASURED_CURVES_PROBABILITY = 0.3
WIDE_PROTOCOL_PROBABILITY = 0.6
LOCALISER_SPACING_MM = 3.6  # about the localiser's voxel size for an adult, so finer detail would be averaged away
SEGMENTER_MARGIN_FRACTION = 0.2  # of the kidney's longest side; covers the view's margin and rotation
ARRIVAL_ERROR_S = (0.5, 1.0)  # mean and standard deviation of the detected bolus arrival, relative to the aorta's


def simulate_training_series(
    anatomies: list[Anatomy], curves: Sequence[Curves], is_whole_scan: bool, random: np.random.Generator
) -> tuple[SimulatedSeries, int]:
    """Simulate only the field of view and the resolution that one stage needs.

    Args:
        anatomies: The source anatomies.
        curves: Measured curves, which some series follow.
        is_whole_scan: True for a coarse series of both kidneys, False for a full-resolution series around one.
        random: Random number generator.

    Returns:
        The series, with its bolus arrival attached, and the side that it is centred on or 0.
    """
    anatomy = select_anatomy(anatomies, False, random)
    protocol = draw_dce_protocol(random, wide=random.random() < WIDE_PROTOCOL_PROBABILITY)
    if not protocol.kidneys.keys() & anatomy.get_kidney_points().keys():
        protocol = replace(protocol, right=protocol.left, left=protocol.right)
    subject, side = draw_dce_subject(anatomy, protocol, random), 0
    if is_whole_scan:
        margins_mm = protocol.size * random.uniform(*MARGINS_MM[protocol.coronal], (2, 3)) * random.uniform(1, 1.8, 3)
        bounds_mm, spacing_mm = subject.get_joint_bounds_mm(), LOCALISER_SPACING_MM * protocol.size
        pixel_mm, slice_mm = max(protocol.pixel_mm, spacing_mm), max(protocol.slice_mm, spacing_mm)
        noise = protocol.noise * protocol.pixel_mm / pixel_mm
        protocol = replace(protocol, pixel_mm=pixel_mm, slice_mm=slice_mm, noise=noise)
    else:
        side = int(random.choice(sorted(protocol.kidneys.keys() & subject.shapes.keys())))
        bounds_mm = subject.bounds_mm[side]
        margins_mm = SEGMENTER_MARGIN_FRACTION * np.ptp(bounds_mm, axis=0).max() * random.uniform(0.5, 1.2, (2, 3))
    is_measured = len(curves) and random.random() < MEASURED_CURVES_PROBABILITY
    measured_curves = curves[int(random.integers(len(curves)))] if is_measured else None
    case = simulate_field(subject, bounds_mm + margins_mm * [[-1], [1]], protocol, measured_curves, random)
    # A cropped series may not contain the aorta, so its arrival time cannot be detected from the image.
    arrival_s = find_curve_arrival_s(protocol.compute_frame_times_s(), case.aorta_signal) or protocol.arrival_s
    return replace(case, series=replace(case.series, arrival_s=arrival_s + random.normal(*ARRIVAL_ERROR_S))), side
