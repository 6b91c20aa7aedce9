import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from renalkit.editing.cyst_labelling import label_added_cysts
from renalkit.imaging.substructures import Part, fit_parts_to_mask
from renalkit.measure.cyst_instances import count_by_diameter, find_cysts
from tests.helpers import compute_dice, reorder_axes
from tests.support.cystic_phantom import CYSTS_MM, render_kidney

ORDERED_CYSTS_MM = np.array(sorted(CYSTS_MM, key=lambda cyst: -cyst[3]), float)


@settings(max_examples=8)
@given(st.tuples(*[st.floats(-25, 25)] * 3))
def test_find_cysts_measures_each_sphere(angles_deg):
    scan, mask, parts = render_kidney(angles_deg=angles_deg)
    cyst_map = find_cysts(scan, mask, parts, [1])
    assert np.array_equal(cyst_map.labels.voxels > 0, parts.voxels == Part.CYST)
    assert [cyst.diameter_mm for cyst in cyst_map.cysts] == pytest.approx(2 * ORDERED_CYSTS_MM[:, 3], abs=1)
    assert [cyst.is_exophytic for cyst in cyst_map.cysts] == [True] + [False] * 5
    assert count_by_diameter(cyst_map.cysts) == {"0-5": 0, "5-10": 1, "10-20": 1, "20-40": 4, "40+": 0}
    # The third largest cyst lies wholly inside the kidney, and the largest mostly outside it.
    assert cyst_map.cysts[2].surface_cm2 == pytest.approx(4 * np.pi * 1.2**2, rel=0.08)
    assert cyst_map.cysts[0].surface_cm2 < 0.5 * 4 * np.pi * 1.6**2


def test_cyst_rows_have_patient_coordinates_in_any_axis_order():
    images = render_kidney()
    rows = find_cysts(*images, [1]).list_rows()
    assert find_cysts(*(reorder_axes(image, (2, 0, 1), (-1, 1, -1)) for image in images), [1]).list_rows() == rows
    centres_mm = [[row[f"{axis}_mm"] for axis in ("right", "anterior", "superior")] for row in rows]
    assert np.allclose(centres_mm, ORDERED_CYSTS_MM[:, :3], atol=1)


def test_added_voxels_become_cyst_or_tissue_by_intensity():
    scan, mask, true_parts = render_kidney()
    previous = true_parts.replace_voxels(true_parts.voxels.copy())
    previous.voxels[..., :25] = 0
    parts = fit_parts_to_mask(previous.voxels, mask)
    label_added_cysts(scan, mask, parts, previous, [1])
    assert np.array_equal(parts.voxels[..., 25:], true_parts.voxels[..., 25:])
    assert compute_dice(*(image.voxels[..., :25] == Part.CYST for image in (parts, true_parts))) > 0.9
