"""Plausibility checks on the size, shape and position of the kidneys in a mask."""

from renalkit.imaging.geometry import LEFT, MIN_MIDLINE_DISTANCE_MM, RIGHT, SIDE_NAMES
from renalkit.imaging.image import Image
from renalkit.imaging.midline import Trunk
from renalkit.imaging.padding import is_scanned
from renalkit.measure.volumes import KidneySize
from renalkit.qc.flags import Flag

VOLUME_RANGE_ML = (5, 8000)  # from a small infant's kidney to a very large polycystic one
# Minimum volume / length**3, by `volume_of`. It is 0.52 for a sphere, about 0.12 for a kidney and 0.02 for a thin rim.
MIN_COMPACTNESS = {"whole_kidney": 0.035, "parenchyma": 0.012}
# Expected distance between the kidneys' centres, in kidney lengths. The midline is not used, because its estimate is
# wrong in a scan that covers half of the body.
KIDNEY_DISTANCE_LENGTHS = 1.25
ADULT_KIDNEY_DISTANCE_MM = 135.0  # upper limit of that expected distance: the median of real adults

# Heuristic thresholds. Distances are those of the kidneys' centres.
MAX_SIZE_RATIO = 6.0  # of the two volumes
MIN_MIDLINE_DISTANCE_LENGTHS = 0.15  # in kidney lengths, up to `MIN_MIDLINE_DISTANCE_MM`
MIN_LATERAL_SEPARATION_LENGTHS = 0.55  # in lengths of the longer kidney
MAX_AXIAL_SEPARATION_LENGTHS = 0.8  # in lengths of the longer kidney


def check_plausibility(
    sizes: dict[int, KidneySize], volume_of: str, trunk: Trunk, scan: Image, *, is_side_supplied: bool
) -> list[Flag]:
    """Return flags for kidneys that are missing, truncated, or implausible in size, shape or position.

    Args:
        sizes: The measurements of each kidney in the mask, by side.
        volume_of: The structure that the mask covers: "parenchyma" or "whole_kidney".
        trunk: The body's position in the scan.
        scan: The segmented scan.
        is_side_supplied: Whether the user specified the sides, in a mask or an outline.
    """
    if not sizes:
        return [Flag("no_kidneys", "No kidney was found, so there are no numbers. Check that the scan covers them.")]
    flags, midline_mm = [], trunk.midline_mm
    volumes_ml = [size.volume_ml for size in sizes.values()]
    # If the volumes differ too much, either kidney may be the incorrect one, so both are flagged.
    is_asymmetric = min(volumes_ml) * MAX_SIZE_RATIO < max(volumes_ml)
    for side, name in SIDE_NAMES.items():
        size = sizes.get(side)
        if size is None:
            flags += _flag_missing_kidney(side, sizes[RIGHT + LEFT - side], scan)
            continue
        if size.truncated:
            message = f"The scan cuts off the {name} kidney, so its volume is too low. Use a scan that covers it."
            flags.append(Flag("truncated", message, side))
        needs_inferred_side = len(sizes) == 1 and not is_side_supplied and midline_mm is None
        if needs_inferred_side and trunk.infer_side(size.centre_mm[0], size.length_mm) is None:
            cause = f"The scan shows too little of the body to be sure that this is the {name} kidney."
            flags.append(Flag("unsure_side", f"{cause} Check its side.", side))
        is_compact = 1000 * size.volume_ml / max(size.length_mm, 1) ** 3 >= MIN_COMPACTNESS[volume_of]
        if is_asymmetric or not is_compact or not VOLUME_RANGE_ML[0] <= size.volume_ml <= VOLUME_RANGE_ML[1]:
            message = f"The {name} kidney's size or shape is unusual. Check its contour."
            flags.append(Flag("unusual_size", message, side))
        min_offset_mm = min(MIN_MIDLINE_DISTANCE_MM, MIN_MIDLINE_DISTANCE_LENGTHS * size.length_mm)
        if midline_mm is not None and (size.centre_mm[0] - midline_mm) * (1 if side == RIGHT else -1) < min_offset_mm:
            message = f"The {name} kidney lies at or across the midline. Check its side."
            flags.append(Flag("unusual_position", message, side))
    if len(sizes) == 2:
        lateral_mm, _, axial_mm = sizes[RIGHT].centre_mm - sizes[LEFT].centre_mm
        length_mm = max(size.length_mm for size in sizes.values())
        is_too_close = lateral_mm < MIN_LATERAL_SEPARATION_LENGTHS * length_mm
        if is_too_close or abs(axial_mm) > MAX_AXIAL_SEPARATION_LENGTHS * length_mm:
            message = (
                "The kidneys lie unusually, as a horseshoe or a transplant does. The models never trained on those, so "
                "check both contours and their sides."
            )
            flags.append(Flag("unusual_position", message))
    return flags


def _flag_missing_kidney(side: int, contralateral: KidneySize, scan: Image) -> list[Flag]:
    """Return the flags for the missing kidney on `side`, whose expected position is opposite `contralateral`."""
    name, expected_mm = SIDE_NAMES[side], contralateral.centre_mm.copy()
    distance_mm = min(KIDNEY_DISTANCE_LENGTHS * contralateral.length_mm, ADULT_KIDNEY_DISTANCE_MM)
    expected_mm[0] += distance_mm if side == RIGHT else -distance_mm
    finding = f"There is no {name} kidney in the mask."
    if not is_scanned(scan, expected_mm):
        message = f"The scan does not cover the position of the {name} kidney. Use a scan that covers both."
        return [Flag("one_kidney", finding, side), Flag("truncated", message, side)]
    advice = "It may lie beyond the scan's end." if contralateral.truncated else "Check that it is truly absent."
    return [Flag("one_kidney", f"{finding} {advice}", side)]
