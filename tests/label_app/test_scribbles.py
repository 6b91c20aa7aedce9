"""Strokes, outlines and manual edits, painted with a simulation of Slicer's brush."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from renalkit.editing.scribble_parsing import parse_scribbles
from renalkit.imaging.geometry import find_nonzero_indices
from renalkit.pipeline.model_registry import open_model
from tests.helpers import compute_dice, save_image
from tests.support.label_server import BACKGROUND, FOREGROUND, SEGMENTS, paint_with_brush

scribbles = pytest.importorskip("renalkit.server.monai_label.scribbles")
SEGMENT_VALUES = {name: value for value, name in enumerate(SEGMENTS, start=1)}


@pytest.fixture(scope="module", params=["abdomen", "forest"])
def model(request, ct):
    """Return a bundled model whose segmentation of `ct` without outlines is computed once."""
    bundled_model = open_model(request.param)
    automatic = bundled_model.segment(ct.scan)
    return SimpleNamespace(
        card=bundled_model.card,
        segment=lambda scan, guidance=None: bundled_model.segment(scan, guidance) if guidance else automatic,
    )


@pytest.fixture
def update_mask(model, tmp_path, ct):
    """Return a function that applies scribbles to the right kidney, like Slicer's Update button.

    Its attribute `automatic_mask` is the model's right kidney mask without scribbles.
    """
    session = scribbles.ScribbleHandler()

    def apply_update(segment=False, foreground=False, background=False):
        layers = np.broadcast_arrays(foreground, background, segment, ct.label.voxels)[:3]
        scribble_label = ct.label.replace_voxels(np.select(layers, [FOREGROUND, BACKGROUND, 1]).astype(np.uint8))
        return (
            session.apply_scribbles(
                model, ct.scan, save_image(tmp_path / "s.nii", scribble_label), SEGMENT_VALUES, SEGMENTS[0]
            ).mask.voxels
            == 1
        )

    apply_update.automatic_mask = model.segment(ct.scan).mask.voxels == 1
    return apply_update


@pytest.fixture(scope="module")
def reference_mask(ct):
    return ct.label.voxels == 1


def paint_stroke(ct, mask, height_quantile):
    """Return a 16 mm stroke through the centroid of the slice at `height_quantile` of the z indices of `mask`."""
    mask_indices = find_nonzero_indices(mask)
    centre_mm = ct.scan.grid.to_world(
        mask_indices[mask_indices[:, 2] == int(np.quantile(mask_indices[:, 2], height_quantile))].mean(axis=0)
    )
    return paint_with_brush(ct.scan.grid, centre_mm + np.outer(np.arange(-8, 9), [1, 0, 0]))


def test_foreground_stroke_inside_kidney_removes_no_voxels(ct, update_mask, reference_mask):
    updated_mask = update_mask(update_mask.automatic_mask, paint_stroke(ct, reference_mask, 0.9))
    assert updated_mask[update_mask.automatic_mask].all()
    assert (
        compute_dice(updated_mask, reference_mask) >= compute_dice(update_mask.automatic_mask, reference_mask) - 0.001
    )


def test_foreground_stroke_restores_missing_pole(ct, update_mask, reference_mask):
    slice_index = int(np.quantile(find_nonzero_indices(reference_mask)[:, 2], 0.2))
    truncated_mask = update_mask.automatic_mask & (np.arange(reference_mask.shape[2]) > slice_index)
    assert (
        compute_dice(update_mask(truncated_mask, paint_stroke(ct, reference_mask, 0.08)), reference_mask)
        > compute_dice(update_mask.automatic_mask, reference_mask) - 0.01
    )


def test_background_stroke_removes_leak_and_preserves_kidney(ct, update_mask, reference_mask):
    leak = np.roll(reference_mask, 16, axis=1) & ~ndimage.binary_dilation(reference_mask)
    leak_centre_index = np.unravel_index(
        ndimage.distance_transform_edt(leak, ct.scan.grid.spacing_mm).argmax(), leak.shape
    )
    updated_mask = update_mask(
        update_mask.automatic_mask | leak,
        background=paint_with_brush(ct.scan.grid, ct.scan.grid.to_world([leak_centre_index])),
    )
    assert compute_dice(updated_mask, reference_mask) > compute_dice(update_mask.automatic_mask, reference_mask) - 0.02


def test_update_accepts_wide_brush_outline_and_preserves_manual_edits(ct, update_mask, reference_mask):
    outline_scribble = paint_with_brush(
        ct.scan.grid, ct.scan.grid.to_world(find_nonzero_indices(ct.outline.voxels == 1))
    )
    first_mask = update_mask(foreground=outline_scribble)
    assert compute_dice(first_mask, reference_mask) > 0.92
    erased_slice = np.arange(reference_mask.shape[2]) == int(
        np.quantile(find_nonzero_indices(reference_mask)[:, 2], 0.85)
    )
    assert np.array_equal(update_mask(first_mask & ~erased_slice, outline_scribble), first_mask & ~erased_slice)
    slice_index = int(np.quantile(find_nonzero_indices(reference_mask)[:, 2], 0.2))
    edge = (reference_mask & ~ndimage.binary_erosion(reference_mask, np.ones((3, 3, 1)))) * (
        np.arange(reference_mask.shape[2]) == slice_index
    )
    third_mask = update_mask(
        first_mask & ~erased_slice,
        outline_scribble | paint_with_brush(ct.scan.grid, ct.scan.grid.to_world(find_nonzero_indices(edge))),
    )
    assert (third_mask & erased_slice).sum() < 0.05 * (first_mask & erased_slice).sum()
    assert compute_dice(third_mask & ~erased_slice, reference_mask & ~erased_slice) > 0.92


def test_parse_scribbles_separates_intersecting_outlines(ct, reference_mask):
    centre_index = np.rint(find_nonzero_indices(reference_mask).mean(axis=0)).astype(int)
    edge, (_, y, z) = (
        reference_mask & ~ndimage.binary_erosion(ndimage.binary_closing(reference_mask, iterations=4)),
        np.indices(reference_mask.shape),
    )
    painted_mask = paint_with_brush(
        ct.scan.grid,
        ct.scan.grid.to_world(find_nonzero_indices(edge & ((y == centre_index[1] + 4) | (z == centre_index[2] + 5)))),
        3,
    )
    sections, _ = parse_scribbles(ct.label.replace_voxels(painted_mask), reference_mask)
    assert {1, 2} <= {int(np.abs(section.normal).argmax()) for section in sections}
