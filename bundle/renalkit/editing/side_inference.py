"""The rule that decides which kidney a drawing edits, for both servers."""

from contextlib import suppress

import numpy as np

from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.image import Image
from renalkit.imaging.laterality import assign_sides
from renalkit.imaging.segments import split_label_map
from renalkit.utils.errors import InputError

NO_SIDE_VALUE = 255  # `assign_sides` falls back on a label's value only if that is 1 or 2.


def infer_side(
    drawing: Image, scan: Image, selected_side: int | None, nearby_labels: np.ndarray | int = 0, *, is_outline: bool
) -> int:
    """Return the side (1 right, 2 left) of the kidney that `drawing` edits.

    A stroke edits a nearby kidney, even where that crosses the midline. An outline, or a stroke with no kidney nearby,
    has the side of its position in the body, by the same rule as a label file. If the position is ambiguous, a nearby
    kidney decides, and then `selected_side`.

    Args:
        drawing: Boolean image of the drawn voxels, on a crop of the grid of `scan`.
        scan: Scan that was drawn on.
        selected_side: Side selected by the user, or None.
        nearby_labels: Side labels of the current mask around the drawing, or 0 if they are not known.
        is_outline: Whether the drawing defines a whole kidney, so that its position overrides `nearby_labels`.

    Raises:
        InputError: If the drawing has separate parts on both sides, contradicts `selected_side`, or has no known side.
    """
    sides = _list_sides(nearby_labels)
    if is_outline or not sides or (len(sides) > 1 and not selected_side):
        position_sides = []
        with suppress(InputError):
            position_sides = _assign_sides_by_position(drawing, scan, NO_SIDE_VALUE)
        if len(position_sides) > 1:
            raise InputError("The drawing is not on one kidney. Clear it, select a kidney, and draw on that one.")
        sides = position_sides or sides
    if selected_side and not sides:
        # This raises InputError if the drawing extends far to both sides of the midline.
        sides = _assign_sides_by_position(drawing, scan, selected_side) or [selected_side]
    if selected_side and selected_side not in sides:
        raise InputError(
            f"The {SIDE_NAMES[selected_side]} kidney is selected, but the drawing is on the patient's "
            f"{SIDE_NAMES[sides[0]]}. Select the other kidney."
        )
    if not selected_side and len(sides) != 1:
        raise InputError("The side cannot be inferred from the position of the drawing. Choose the right or the left.")
    return selected_side or sides[0]


def _assign_sides_by_position(drawing: Image, scan: Image, label_value: int) -> list[int]:
    segments = split_label_map(drawing.replace_voxels(drawing.voxels * np.uint8(label_value)), scan)
    return _list_sides(assign_sides(segments, scan, "the drawing").voxels[scan.grid.find_covering_box(drawing.grid)])


def _list_sides(labels: np.ndarray | int) -> list[int]:
    return [side for side in SIDE_NAMES if np.any(labels == side)]
