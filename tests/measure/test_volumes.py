import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from renalkit import Image, InputError
from renalkit.imaging.geometry import Grid, make_rotation_matrix
from renalkit.measure import mayo
from renalkit.measure.growth import Visit, check_growth_eligibility, fit_registered_growth, fit_volume_growth
from renalkit.measure.volumes import measure_kidney_sizes
from renalkit.options.groups import Patient
from renalkit.simulate.completion import rasterize_ellipsoid


@given(st.tuples(*[st.floats(-60, 60)] * 3))
def test_measure_kidney_sizes_matches_ellipsoid_on_sheared_grid(angles_deg):
    grid = Grid.from_box(np.zeros(3), (140, 150, 135), (70, 100, 54))
    grid.affine[0, 2] = 0.2
    voxels = (rasterize_ellipsoid(grid, np.zeros(3), (22, 28, 55), make_rotation_matrix(angles_deg)) < 1).astype("u1")
    (size,) = measure_kidney_sizes(Image(voxels, grid.affine)).values()
    assert size.volume_ml == pytest.approx(4 / 3 * np.pi * 22 * 28 * 55 / 1000, rel=0.01)
    assert size.length_mm == pytest.approx(110, abs=3)
    assert (size.width_mm, size.depth_mm) == pytest.approx((56, 44), abs=3)
    assert size.ellipsoid_volume_ml == pytest.approx(size.volume_ml, rel=0.08)
    assert not size.truncated


def test_classify_mayo_matches_class_limits_at_age_40():
    assert mayo.compute_lifetime_growth_percent(800, 40) == pytest.approx(4.27, abs=0.005)
    for class_index, limit_ml_m in enumerate([272.1, 489.3, 872.5, 1542.9]):
        assert (mayo.classify_mayo(limit_ml_m - 0.1, 40), mayo.classify_mayo(limit_ml_m + 0.1, 40)) == mayo.CLASSES[
            class_index : class_index + 2
        ]


def make_visit(date, volume_ml, volume_of="whole_kidney", sides=("right", "left"), truncated=False):
    return Visit(date, volume_ml, volume_of, sides, truncated)


def test_fit_volume_growth_uses_compound_rate():
    rate = fit_volume_growth([make_visit("2024-01-01", 1102.5), make_visit("2022-01-01", 1000)])
    assert rate.percent_per_year == pytest.approx(5, abs=0.01)


def test_registered_interval_covers_true_rate_of_noisy_visits():
    random, times_years, sds = np.random.default_rng(0), [0, 0.5, 2], np.array([0.004, 0.01])
    log_changes = np.log(1.05) * np.diff(times_years) + random.normal(0, sds, (1000, 2))
    low, high = np.transpose([fit_registered_growth(times_years, steps, sds)[1] for steps in log_changes])
    assert np.mean((low < 5) & (high > 5)) == pytest.approx(0.95, abs=0.02)


def test_class_margin_and_interval_match_limits_at_age_40():
    assert mayo.compute_boundary_margin_percent(800, 40) == pytest.approx(100 * (872.5 / 800 - 1), abs=0.02)
    assert [mayo.list_classes_in_interval(800, 40, percent) for percent in (6, 10)] == [["1C"], ["1C", "1D"]]


@pytest.mark.parametrize(
    ("earlier_visit", "expected_message"),
    [
        (make_visit("2020-01-01", 900, "parenchyma"), "parenchyma"),
        (make_visit("2020-01-01", 900, sides=("left",)), "same kidneys"),
        (make_visit("2020-01-01", 900, truncated=True), "cuts off"),
        (make_visit("2023-12-20", 900), "under 90 days"),
    ],
)
def test_check_growth_eligibility_rejects_incomparable_visits(earlier_visit, expected_message):
    assert expected_message in check_growth_eligibility([earlier_visit, make_visit("2024-01-01", 1000)])


@pytest.mark.parametrize(
    ("patient_fields", "expected_message"),
    [({"height_m": 178}, "centimetres"), ({"haematocrit": 42}, "fraction"), ({"date": "01/02/2024"}, "year-month-day")],
)
def test_patient_rejects_wrong_units_and_date_format(patient_fields, expected_message):
    with pytest.raises(InputError, match=expected_message):
        Patient(**patient_fields)
