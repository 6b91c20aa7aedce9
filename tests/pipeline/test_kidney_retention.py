"""Tests that quality control flags, and does not remove, a kidney on which localiser and segmenter disagree."""

from dataclasses import replace

import numpy as np
import pytest

import renalkit
from renalkit.imaging.geometry import find_bounding_box
from renalkit.pipeline.guidance import load_guidance
from tests.helpers import compute_side_dices


def degrade_localiser(model, side):
    """Return `model` with a localiser that detects only the superior quarter of the kidney on `side`."""

    def run_localiser(channels):
        posteriors = model.networks["localiser"](channels)
        is_missed = np.indices(posteriors.shape[1:])[2] < np.percentile(np.nonzero(posteriors[side] > 0.5)[2], 75)
        posteriors[0] += posteriors[side] * is_missed
        posteriors[side] *= ~is_missed
        return posteriors

    return replace(model, runners={"localiser": run_localiser})


def test_segment_retains_real_kidney_half_missed_by_localiser(real_data):
    scan, label = (
        renalkit.read_image(real_data / "adpkd_axial" / f"goel3_{suffix}.nii.gz") for suffix in ("image", "label")
    )
    result = renalkit.segment(scan)
    assert min(compute_side_dices(result.mask.voxels, label.voxels)) > 0.9
    assert "low_confidence" in result.findings.flags


def test_segment_retains_dce_kidney_mostly_missed_by_localiser_and_withholds_split(dce):
    result = renalkit.segment(dce.series, model=degrade_localiser(renalkit.open_model("cascade"), 1))
    assert min(compute_side_dices(result.mask.voxels, dce.label.voxels)) > 0.8
    assert result.findings.right.confidence < 0.3
    assert (result.findings.left.split_percent, result.findings.left.volume_split_percent) == (None, None)


def test_segment_retains_outlined_dce_kidney_without_localiser(dce):
    is_right = dce.label.voxels == 1
    outline = is_right * (np.arange(is_right.shape[2]) == is_right.sum(axis=(0, 1)).argmax())
    guidance = replace(load_guidance(outline.astype(np.uint8), dce.series), located={})
    segmentation = renalkit.open_model("cascade").segment(dce.series, guidance)
    assert compute_side_dices(segmentation.mask.voxels, dce.label.voxels)[0] > 0.85


@pytest.mark.parametrize("model_name", ["abdomen", "forest"])
def test_segment_retains_outlined_kidney_at_any_confidence(ct, model_name):
    model = renalkit.open_model(model_name)
    strict_model = replace(model, recipe=replace(model.recipe, least_confidence=1))
    assert (
        min(
            compute_side_dices(
                renalkit.segment(ct.scan, outline=ct.outline, model=strict_model).mask.voxels, ct.label.voxels
            )
        )
        > 0.85
    )


@pytest.mark.parametrize(
    ("case", "region"),
    [
        ("anatomy/s0327", "chest"),
        ("anatomy/s0327", "pelvis"),
        ("ct/btcv0024", "pelvis"),
        ("ct_more/btcv0035", "pelvis"),
        ("mr_coronal/S01V02_mprage", "pelvis"),
        ("mr_t2/chaos36", "pelvis"),
    ],
)
def test_segment_flags_real_scan_without_kidneys(real_data, case, region):
    scan, label = (
        renalkit.read_image(real_data / f"{case}_{suffix}.nii.gz").to_canonical() for suffix in ("image", "label")
    )
    kidney_slices, margin_slices = find_bounding_box(label.voxels)[2], int(np.ceil(10 / scan.grid.spacing_mm[2]))
    slices = (
        slice(kidney_slices.stop + margin_slices, None)
        if region == "chest"
        else slice(kidney_slices.start - margin_slices)
    )
    assert "no_kidneys" in renalkit.segment(scan.crop((slice(None), slice(None), slices))).findings.flags
