import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from renalkit.measure.cyst_instances import find_cysts
from renalkit.measure.cyst_tracking import track_cysts
from renalkit.measure.patient_matching import is_same_kidney_shape
from renalkit.measure.registration import estimate_log_change_sd, register_kidney
from tests.helpers import reorder_axes
from tests.support.cystic_phantom import CYSTS_MM, GRID, render_kidney


def register(first, second, **options):
    return register_kidney((first[0], second[0]), (first[1], second[1]), **options)


def get_log_change(registration):
    return np.diff(np.log(registration.kidney_volumes_ml))[0]


@settings(max_examples=5)
@given(st.floats(1, 1.05), st.tuples(*[st.floats(-10, 10)] * 3), st.tuples(*[st.floats(-8, 8)] * 3))
def test_registration_recovers_known_growth(scale, angles_deg, shift_mm):
    registration = register(render_kidney(), render_kidney(CYSTS_MM, scale, angles_deg, shift_mm, seed=1))
    assert get_log_change(registration) == pytest.approx(3 * np.log(scale), abs=0.005)
    assert abs(get_log_change(registration) - 3 * np.log(scale)) < 2 * estimate_log_change_sd([registration]) < 0.02
    assert is_same_kidney_shape(registration.correlation, registration.strain, 300, get_log_change(registration), 1)


def test_swapping_visits_negates_change_in_any_axis_order():
    first, second = render_kidney(), render_kidney(CYSTS_MM, 1.03, (5, -4, 8), (3, 0, -6), seed=1)
    forward = get_log_change(register(first, second))
    assert get_log_change(register(second, first)) == pytest.approx(-forward, abs=1e-5)
    reordered = [reorder_axes(image, (2, 0, 1), (1, -1, 1)) for image in second]
    assert get_log_change(register(first, reordered)) == pytest.approx(forward, abs=1e-3)


def test_registration_ignores_missing_pole_of_one_mask():
    first, second = render_kidney(), render_kidney(CYSTS_MM, 1.02, seed=1)
    second[1].voxels[..., 35:] = 0
    assert second[1].voxels.sum() < 0.97 * first[1].voxels.sum()
    assert get_log_change(register(first, second)) == pytest.approx(3 * np.log(1.02), abs=0.005)


def test_change_is_integrated_over_edited_mask():
    """Only the exophytic cyst grows, and a reader has removed it from the first mask."""
    first, second = render_kidney(), render_kidney([*CYSTS_MM[:-1], (37, 0, -30, 18)], seed=1)
    unedited_change = get_log_change(register(first, second))
    first[1].voxels[GRID.get_coordinates_mm()[0].ravel() > 18, :, :22] = 0
    registration = register(first, second, mask_weights=(1, 0))
    assert registration.kidney_volumes_ml[0] == pytest.approx(first[1].voxels.sum() * GRID.voxel_volume_ml, rel=0.01)
    assert abs(get_log_change(registration)) < unedited_change / 3


def test_kidney_with_other_cysts_is_not_matched():
    mirrored_mm = [(-x, -y, -z, radius) for x, y, z, radius in CYSTS_MM]
    registration = register(render_kidney(), render_kidney(mirrored_mm, seed=1))
    assert not is_same_kidney_shape(registration.correlation, registration.strain, 300, get_log_change(registration), 1)


@pytest.mark.parametrize(
    ("later_cysts_mm", "expected_statuses"),
    [
        (CYSTS_MM, ["stable"] * 4),
        ([*CYSTS_MM[:2], *CYSTS_MM[3:]], ["collapsed", *["stable"] * 3]),
        ([*CYSTS_MM, (-20, 12, -6, 11)], ["new", *["stable"] * 4]),
        ([*CYSTS_MM[:2], (0, -8, -10, 15), *CYSTS_MM[3:]], ["grew", *["stable"] * 3]),
    ],
)
def test_track_cysts_finds_changed_cyst(later_cysts_mm, expected_statuses):
    first, second = render_kidney(), render_kidney(later_cysts_mm, 1.01, (3, 0, 4), seed=1)
    labels = tuple(find_cysts(*images, [1]).labels for images in (first, second))
    tracked = track_cysts(register(first, second), (first[0], second[0]), labels)
    assert sorted(cyst.status for cyst in tracked) == expected_statuses


def test_cyst_that_one_mask_misses_is_stable():
    first, second = render_kidney(), render_kidney(seed=1)
    earlier, later = (find_cysts(*images, [1]).labels for images in (first, second))
    later.voxels[later.voxels == 2] = 0
    tracked = track_cysts(register(first, second), (first[0], second[0]), (earlier, later))
    assert [cyst.status for cyst in tracked] == ["stable"] * 4
