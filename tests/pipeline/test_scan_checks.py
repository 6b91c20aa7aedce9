"""Tests of the checks on padding, geometry, intensities and patient age that prevent unflagged measurement errors."""

from dataclasses import replace

import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy import ndimage

import renalkit
from renalkit import Image
from renalkit.imaging.geometry import find_nonzero_indices
from renalkit.imaging.image import Acquisition
from renalkit.pipeline.scan_loading import compute_scan_fingerprint, load_scan
from renalkit.simulate.dce.protocol import DceProtocol, KidneyPhysiology
from tests.helpers import PATIENT


def get_padding_region(label, shape_name):
    """Return a padding mask that covers about 25% of the right kidney and none of the left."""
    x_mm, y_mm, z_mm = np.broadcast_arrays(*label.grid.get_coordinates_mm())
    points_mm = label.grid.to_world(find_nonzero_indices(label.voxels == 1))
    centre_mm = points_mm.mean(axis=0)
    if shape_name == "circle":
        distances_mm = np.hypot(x_mm + 80, y_mm - centre_mm[1])
        return distances_mm > np.percentile(distances_mm[label.voxels == 1], 75)
    if shape_name == "corner":
        return (x_mm > centre_mm[0] - 35) & (z_mm < centre_mm[2] - 20)
    heights_mm = x_mm - 0.4 * z_mm
    return heights_mm > np.percentile(heights_mm[label.voxels == 1], 75)


@pytest.mark.parametrize(
    ("shape_name", "fill_value"), [("circle", -2000), ("corner", -1024), ("plane", 0), ("plane", np.nan)]
)
def test_kidney_overlapping_padding_is_flagged_truncated(ct, shape_name, fill_value):
    is_padding = get_padding_region(ct.label, shape_name)
    scan = ct.scan.replace_voxels(np.where(is_padding, np.float32(fill_value), ct.scan.voxels))
    segmented = renalkit.segment(scan, **PATIENT).findings
    measured = renalkit.measure_mask(scan, ct.label.voxels * ~is_padding, **PATIENT).findings
    for report in (segmented, measured):
        assert (report.right.truncated, report.left.truncated) == (True, False)
        assert (report.mayo_class, report.httkv_ml_m) == (None, None)
    assert measured.flags == ["truncated"]


@pytest.mark.parametrize("variant", ["resampled", "noisy", "slab"])
def test_inexact_or_thin_padding_is_truncation(polycystic_mri, variant):
    scan, label = (image.to_canonical() for image in (polycystic_mri[0].scan, polycystic_mri[0].label))
    heights = np.arange(scan.grid.shape[2]) - int(np.percentile(find_nonzero_indices(label.voxels)[:, 2], 75))
    is_padding = (heights > 0) & ((heights < 10) | (variant != "slab"))
    voxels = np.where(is_padding, np.float32(0), scan.voxels)
    if variant == "resampled":
        voxels = ndimage.shift(voxels, (0, 0, 0.3), order=3)
    elif variant == "noisy":
        voxels += np.random.default_rng(0).normal(0, 0.001 * voxels.max(), voxels.shape).astype(np.float32)
    assert "truncated" in renalkit.measure_mask(scan.replace_voxels(voxels), label.voxels * ~is_padding).findings.flags


def test_distant_padding_and_constant_background_are_not_truncation(ct):
    is_padding = np.indices(ct.label.grid.shape)[2] < find_nonzero_indices(ct.label.voxels)[:, 2].min() - 3
    padded = ct.scan.replace_voxels(np.where(is_padding, -1024, ct.scan.voxels))
    phantom = ct.scan.replace_voxels(np.where(ct.label.voxels, 150, -100))
    for scan in (padded, phantom):
        assert "truncated" not in renalkit.measure_mask(scan, ct.label).findings.flags


@pytest.mark.parametrize(
    ("signs", "origin_mm"), [((1, 1, 1), 0), ((-1, -1, 1), 0), ((1, 1, 1), -40.5)], ids=["nibabel", "itk", "centred"]
)
def test_identity_affine_is_flagged_and_unclassified(ct, signs, origin_mm):
    flips = tuple(slice(None, None, sign) for sign in signs)
    scan, label = (image.to_canonical().voxels[flips] for image in (ct.scan, ct.label))
    report = renalkit.measure_mask(
        Image(scan, from_matvec(np.diag(signs) * 1.0, [origin_mm] * 3)), label, **PATIENT
    ).findings
    assert "placeholder_geometry" in report.flags
    assert (report.doubtful, report.mayo_class, report.httkv_ml_m) == (True, None, None)


@pytest.mark.parametrize(
    "convert",
    [
        lambda hu: (np.clip((hu + 160) / 400, 0, 1) * 255).astype(np.uint8),
        lambda hu: (hu - hu.mean()) / hu.std(),
        lambda hu: hu + 1024,
    ],
    ids=["8-bit", "standardised", "offset"],
)
def test_ct_without_hounsfield_units_is_flagged_and_not_classified_as_mri(real_data, convert):
    scan = renalkit.read_image(real_data / "ct_more" / "btcv0029_image.nii.gz")
    report = renalkit.segment(scan.replace_voxels(convert(scan.voxels)), **PATIENT).findings
    assert (report.scan.modality, "unknown_modality" in report.flags, report.mayo_class) == (None, True, None)


def test_supplied_mask_on_offset_ct_keeps_mayo_class_and_header_modality(ct):
    # Without a header, only a bright spine shows that this is not MRI.
    x_mm, y_mm, _ = ct.scan.grid.get_coordinates_mm()
    centre_mm = ct.scan.grid.to_world(np.argwhere(ct.label.voxels)).mean(axis=0)
    is_spine = (np.abs(x_mm - centre_mm[0]) < 16) & (np.abs(y_mm - centre_mm[1]) < 25) & (ct.label.voxels == 0)
    voxels = np.where(is_spine, 400, ct.scan.voxels) + 1024
    for modality in ("CT", None):
        scan = replace(ct.scan, voxels=voxels, acquisition=Acquisition(modality))
        report = renalkit.measure_mask(scan, ct.label, **PATIENT).findings
        assert (report.scan.modality, report.flags, bool(report.mayo_class)) == (modality, [], True)


def test_mri_with_negative_padding_matches_unpadded(polycystic_mri):
    case, expected = polycystic_mri
    voxels = np.pad(
        case.scan.voxels * (300 / case.scan.voxels.max()), ((12, 12), (0, 0), (12, 12)), constant_values=-1024
    )
    scan = Image(voxels, case.scan.affine @ np.array([[1, 0, 0, -12], [0, 1, 0, 0], [0, 0, 1, -12], [0, 0, 0, 1]]))
    report = renalkit.segment(scan).findings
    assert (report.scan.modality, report.flags) == ("MR", [])
    assert report.total_volume_ml == pytest.approx(expected.findings.total_volume_ml, rel=0.02)
    # A stored result identifies its scan by the voxels in the file.
    assert compute_scan_fingerprint(load_scan(scan, "any")) == compute_scan_fingerprint(scan)


def test_child_without_age_is_flagged_and_assumptions_are_marked(tmp_path, dce):
    child = renalkit.simulate_dce(
        6, DceProtocol(right=KidneyPhysiology(0.4), left=KidneyPhysiology(0.4), size=0.55, frame_step_s=5)
    )
    report = renalkit.measure_mask(child.series, child.label, tmp_path).findings
    assert (report.flags, report.assumptions["haematocrit"]) == (["age_unknown"], 0.36)
    assert "Haematocrit 0.36 (assumed)" in (tmp_path / "report.html").read_text()
    report = renalkit.measure_mask(child.series, child.label, haematocrit=0.4).findings
    assert (report.flags, report.assumed) == ([], ["blood_t1_s", "kidney_t1_s"])
    report = renalkit.measure_mask(dce.series, dce.label).findings
    assert (report.flags, report.assumptions["haematocrit"], "haematocrit" in report.assumed) == ([], 0.45, True)
