"""The rule that gives a drawing its side in both servers. The patient's right is at positive x."""

import numpy as np
import pytest

from renalkit import Image, InputError
from renalkit.editing.side_inference import infer_side
from renalkit.imaging.geometry import LEFT, RIGHT
from tests.helpers import reorder_axes

MIDLINE_MM = 70.0
RIGHT_RANGE_MM = (50, 100)
LEFT_RANGE_MM = (-100, -50)
CENTRAL_RANGE_MM = (-10, 14)


@pytest.fixture(params=[((0, 1, 2), (1, 1, 1)), ((2, 0, 1), (-1, 1, -1))], ids=["canonical", "reoriented"])
def infer_drawn_side(request):
    """Return a function that draws bars over `x_ranges_mm`, relative to a trunk's midline, and infers their side."""
    affine, x_mm = np.diag([4.0, 5, 6, 1]), np.arange(100) * 4.0 - 198
    affine[0, 3] = x_mm[0] + MIDLINE_MM
    body = np.full((100, 40, 12), -1000, np.int16)
    body[np.abs(x_mm) < 160, 5:35] = 40
    scan = reorder_axes(Image(body, affine), *request.param)

    def infer(x_ranges_mm, selected_side=None, nearby_sides=(), is_outline=False):
        voxels = np.zeros(body.shape, bool)
        for low_mm, high_mm in x_ranges_mm:
            voxels[(x_mm >= low_mm) & (x_mm <= high_mm), 15:22, 4] = True
        drawing = reorder_axes(Image(voxels, affine).crop(np.s_[10:95, 12:25, 2:7]), *request.param)
        return infer_side(drawing, scan, selected_side, np.array([0, *nearby_sides]), is_outline=is_outline)

    return infer


@pytest.mark.parametrize(
    ("x_ranges_mm", "options", "expected_side"),
    [
        ([RIGHT_RANGE_MM], {}, RIGHT),
        ([LEFT_RANGE_MM], {"selected_side": LEFT}, LEFT),
        # A polycystic kidney may cross the midline, so a stroke follows it. An outline does not.
        ([LEFT_RANGE_MM], {"nearby_sides": [RIGHT]}, RIGHT),
        ([LEFT_RANGE_MM], {"nearby_sides": [RIGHT], "is_outline": True}, LEFT),
        ([LEFT_RANGE_MM], {"nearby_sides": [RIGHT, LEFT]}, LEFT),
        ([(-100, 100)], {"nearby_sides": [RIGHT, LEFT], "selected_side": RIGHT}, RIGHT),
        ([CENTRAL_RANGE_MM], {"nearby_sides": [LEFT], "is_outline": True}, LEFT),
        ([CENTRAL_RANGE_MM], {"selected_side": LEFT}, LEFT),
        ([], {"selected_side": LEFT}, LEFT),
    ],
)
def test_infer_side_follows_nearby_kidney_position_and_selection(infer_drawn_side, x_ranges_mm, options, expected_side):
    assert infer_drawn_side(x_ranges_mm, **options) == expected_side


@pytest.mark.parametrize(
    ("x_ranges_mm", "options", "message"),
    [
        ([LEFT_RANGE_MM], {"selected_side": RIGHT}, "on the patient's left"),
        ([RIGHT_RANGE_MM], {"selected_side": LEFT, "nearby_sides": [LEFT], "is_outline": True}, "patient's right"),
        ([CENTRAL_RANGE_MM], {"selected_side": RIGHT, "nearby_sides": [LEFT]}, "on the patient's left"),
        ([LEFT_RANGE_MM, RIGHT_RANGE_MM], {"selected_side": RIGHT}, "not on one kidney"),
        ([(-100, 100)], {"selected_side": RIGHT}, "horseshoe"),
        ([CENTRAL_RANGE_MM], {}, "Choose the right or the left"),
        ([CENTRAL_RANGE_MM], {"nearby_sides": [RIGHT, LEFT]}, "Choose the right or the left"),
        ([], {}, "Choose the right or the left"),
    ],
)
def test_infer_side_rejects_contradictory_or_ambiguous_drawing(infer_drawn_side, x_ranges_mm, options, message):
    with pytest.raises(InputError, match=message):
        infer_drawn_side(x_ranges_mm, **options)
