import numpy as np
import pytest

from renalkit import Image, InputError
from renalkit.imaging.outline_extraction import extract_drawn_outlines
from renalkit.imaging.outline_perturbation import perturb_outline


def make_ellipse_outline(axis=2, hollow=False, gap_mm=0):
    u, v = np.indices((70, 70)) - 35.0
    radius = np.hypot(u / 25, v / 18)
    is_marked = (radius < 1) & (radius > 0.92 * hollow - 0.01) & ~((u > 0) & (np.abs(v) < gap_mm / 2))
    voxels = np.zeros((70, 70, 70), np.uint8)
    np.moveaxis(voxels, axis, 0)[12] = is_marked
    return Image(voxels, np.eye(4))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("outline_options", [{}, {"hollow": True}, {"hollow": True, "gap_mm": 5}])
def test_extract_drawn_outlines_fills_solid_hollow_and_nearly_closed_ellipses(axis, outline_options):
    (section,) = extract_drawn_outlines(make_ellipse_outline(axis, **outline_options))[1]
    assert len(section.points_mm) == pytest.approx(np.pi * 25 * 18, rel=0.02)
    assert np.allclose(section.points_mm[:, axis], 12)


def test_extract_drawn_outlines_reports_slice_with_wide_gap():
    with pytest.raises(InputError, match="axial slice 12"):
        extract_drawn_outlines(make_ellipse_outline(hollow=True, gap_mm=16))


def test_extract_drawn_outlines_rejects_empty_outline_and_full_mask():
    with pytest.raises(InputError, match="empty"):
        extract_drawn_outlines(Image(np.zeros((4, 4, 4), np.uint8), np.eye(4)))
    with pytest.raises(InputError, match="whole mask"):
        extract_drawn_outlines(Image(np.ones((40, 40, 40), np.uint8), np.eye(4)))


@pytest.mark.parametrize("error_mm", [0, 1.5, 3])
def test_perturb_outline_displaces_contour_by_requested_error(error_mm):
    (outline,) = extract_drawn_outlines(make_ellipse_outline())[1]
    perturbed = perturb_outline(outline, error_mm, np.random.default_rng(0))
    distances_mm = perturbed.compute_signed_distance_mm(outline.plane.grid) - outline.plane.voxels
    assert np.sqrt(np.mean(distances_mm[np.abs(outline.plane.voxels) < 1] ** 2)) == pytest.approx(error_mm, abs=0.5)
