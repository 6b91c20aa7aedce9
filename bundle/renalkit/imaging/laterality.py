"""Assignment of kidney sides from position in the patient."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from renalkit.imaging.geometry import LEFT, MIN_MIDLINE_DISTANCE_MM, RIGHT, SIDE_NAMES
from renalkit.imaging.image import Image
from renalkit.imaging.midline import Trunk, locate_trunk
from renalkit.imaging.segment_names import SegmentCategory
from renalkit.imaging.segments import Segment
from renalkit.utils.errors import InputError

SPHERE_DIAMETER_PER_SD = 4.5  # For a solid sphere, in standard deviations of one coordinate.
# Heuristic thresholds, not fitted to data.
MAX_FRAGMENT_WIDTH_MM = 8.0  # A connected component up to this width is not a kidney.
MIN_KIDNEY_SEPARATION_MM = 60.0  # Between two kidneys' centres in one segment, unless a known midline separates them.
MIN_SEPARATION_FRACTION = 0.55  # Centre distance over mean width. Below it, components overlap as parts of one kidney.
DOMINANT_SIDE_FRACTION = 0.9  # Of a segment's voxels.
MIN_NAMED_SIDE_FRACTION = 0.5  # Of a segment's voxels, on the side in its name.
KIDNEY_LENGTH_PER_WIDTH = 1.7  # An outline shows only the width.


@dataclass(frozen=True, eq=False)
class _Component:
    """One connected component of a segment."""

    segment: Segment
    voxel_count: int
    centre_x_mm: float
    width_mm: float


def assign_sides(
    segments: list[Segment], scan: Image, label_name: str, kidney_values: tuple[int, ...] | None = None
) -> Image:
    """Merge `segments` into one mask, 1 right and 2 left.

    If the assigned sides differ from the label values, the notes of the mask say so.

    Args:
        segments: Kidney segments on the grid of `scan`.
        scan: The scan, which is used to locate the midline.
        label_name: Name of the label, for error messages.
        kidney_values: User-specified label values, the right kidney's first.

    Raises:
        InputError: If the side in a segment's name contradicts its position, or the sides cannot be determined.
    """
    side_map = np.zeros_like(scan.voxels[0] if scan.voxels.ndim == 4 else scan.voxels, np.uint8)
    if not segments:
        return Image(side_map, scan.affine)
    expected_sides = dict(zip(kidney_values or SIDE_NAMES, SIDE_NAMES, strict=False))
    labelled_segments = [_find_components(segment, scan) for segment in segments]
    all_components = [component for _, components in labelled_segments for component in components]
    all_components.sort(key=lambda component: -component.voxel_count)
    largest, trunk = all_components[0], locate_trunk(scan)
    contralateral = next((other for other in all_components[1:] if _are_two_kidneys(largest, other, trunk)), None)
    if contralateral:
        single_side, boundary_x_mm = None, (largest.centre_x_mm + contralateral.centre_x_mm) / 2
    else:
        labelled_side = largest.segment.side or expected_sides.get(largest.segment.value or 0)
        single_side, boundary_x_mm = _infer_single_kidney_side(all_components, trunk, labelled_side, label_name), 0.0
    dominant_sides, differs_from_values = set(), False
    for segment, (component_labels, components) in zip(segments, labelled_segments, strict=True):
        sides = [single_side or (RIGHT if component.centre_x_mm > boundary_x_mm else LEFT) for component in components]
        np.copyto(side_map[segment.box], np.array([0, *sides], np.uint8)[component_labels], where=segment.inside)
        voxel_counts = [component.voxel_count for component in components]
        side_fractions = np.bincount(sides, voxel_counts, LEFT + 1) / sum(voxel_counts)
        dominant_sides.add(int(side_fractions.argmax()) if side_fractions.max() > DOMINANT_SIDE_FRACTION else None)
        if segment.side and side_fractions[segment.side] < MIN_NAMED_SIDE_FRACTION:
            remedy = "Check the names or values, and the scan's orientation."
            raise InputError(f"{label_name}: {segment.title} lies on the other side in {scan.name}. {remedy}")
        if not segment.side:
            expected_side = expected_sides.get(segment.value or 0)
            differs_from_values |= side_fractions[expected_side] < 1 if expected_side else not kidney_values
    are_unnamed = all(segment.category == SegmentCategory.UNNAMED for segment in segments)
    if are_unnamed and not kidney_values and len(segments) == 2 and dominant_sides != set(SIDE_NAMES):
        raise InputError(
            f"{label_name}: its two values do not lie one on each side of the patient. Use 1 for the right kidney "
            "and 2 for the left, or specify which values are kidney, cysts included, with --kidney-values."
        )
    titles = ", ".join(segment.title for segment in segments)
    note = f"The sides in the label were taken from position, not from its values ({titles})."
    return Image(side_map, scan.affine, notes=(note,) if differs_from_values else ())


def _find_components(segment: Segment, scan: Image) -> tuple[np.ndarray, list[_Component]]:
    """Return the component label map of `segment`, numbered from 1, and its components in that order."""
    labels, _ = ndimage.label(segment.inside, np.ones((3, 3, 3)))
    x_mm = scan.grid.crop(segment.box).get_coordinates_mm()[0]
    x_mm, indices = np.broadcast_to(x_mm, labels.shape)[segment.inside].astype(float), labels[segment.inside] - 1
    voxel_counts = np.bincount(indices)
    centres_mm = np.bincount(indices, x_mm) / voxel_counts
    widths_mm = SPHERE_DIAMETER_PER_SD * np.sqrt(np.bincount(indices, (x_mm - centres_mm[indices]) ** 2) / voxel_counts)
    component_values = zip(voxel_counts.tolist(), centres_mm, widths_mm, strict=True)
    return labels, [_Component(segment, *values) for values in component_values]


def _are_two_kidneys(first: _Component, second: _Component, trunk: Trunk) -> bool:
    separation_mm = abs(first.centre_x_mm - second.centre_x_mm)
    if second.width_mm <= MAX_FRAGMENT_WIDTH_MM or separation_mm < MIN_MIDLINE_DISTANCE_MM:
        return False
    if trunk.midline_mm is not None:
        low_mm, high_mm = sorted([first.centre_x_mm - trunk.midline_mm, second.centre_x_mm - trunk.midline_mm])
        if low_mm > MIN_MIDLINE_DISTANCE_MM or high_mm < -MIN_MIDLINE_DISTANCE_MM:
            return False
        if low_mm < -MIN_MIDLINE_DISTANCE_MM and high_mm > MIN_MIDLINE_DISTANCE_MM:
            return True
    are_side_by_side = separation_mm > MIN_SEPARATION_FRACTION * (first.width_mm + second.width_mm) / 2
    return are_side_by_side and (first.segment is not second.segment or separation_mm > MIN_KIDNEY_SEPARATION_MM)


def _infer_single_kidney_side(
    components: list[_Component], trunk: Trunk, labelled_side: int | None, label_name: str
) -> int:
    """Return the side of a single kidney from its position, falling back to `labelled_side`."""
    largest, weights = components[0], [component.voxel_count for component in components]
    centre_mm = float(np.average([component.centre_x_mm for component in components], weights=weights))
    if side := trunk.infer_side(centre_mm, KIDNEY_LENGTH_PER_WIDTH * largest.width_mm):
        return side
    midline_overlap_mm = 0 if trunk.midline_mm is None else largest.width_mm / 2 - abs(centre_mm - trunk.midline_mm)
    if labelled_side and midline_overlap_mm <= 2 * MIN_MIDLINE_DISTANCE_MM:
        return labelled_side
    raise InputError(
        f"{label_name}: {largest.segment.title} marks a shape whose side cannot be determined from its position. "
        "Use 1 for the patient's right kidney and 2 for the left, and divide a horseshoe kidney at its isthmus."
    )
