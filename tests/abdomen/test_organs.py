"""Organ volumes, masses and orientation checks, with networks that return the simulator's ground truth."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import renalkit
from renalkit.cascade.predict import CascadePredictor
from renalkit.imaging.resample import resample
from renalkit.imaging.substructures import Organ, Part
from renalkit.pipeline.report_builder import build_result
from renalkit.qc.anatomy import check_slice_order
from renalkit.simulate.structural.acquisition import AcquisitionProtocol
from renalkit.simulate.subject import Kidney
from renalkit.transforms.spatial import CropToKidneyd
from tests.helpers import compute_dice, load_voxels


@pytest.fixture(scope="module")
def case():
    """A CT with a left renal mass, whose liver and spleen are ellipsoids inside the field of view."""
    conditions, protocol = (Kidney(), Kidney(mass_radius_mm=18)), AcquisitionProtocol(2, 2.5, 3, 3, 0.5)
    simulated = renalkit.simulate_abdomen(45, "ct", conditions=conditions, protocol=protocol)
    grid, organs = simulated.scan.grid, np.zeros_like(simulated.label.voxels)
    (x_mm, y_mm, z_mm), top_mm = grid.get_coordinates_mm(), grid.get_bounds_mm()[1, 2]
    for organ, (x, y), radius_mm in ((1, (60, 70), 36), (3, (60, 70), 16), (2, (-70, 65), 25)):
        organs[(x_mm - x) ** 2 + (y_mm - y) ** 2 + (z_mm - top_mm + 45) ** 2 < radius_mm**2] = organ
    organs[np.broadcast_to(np.hypot(x_mm, y_mm + 25) < 9, grid.shape)] = Organ.SPINAL_CANAL
    return replace(simulated, organs=simulated.organs.replace_voxels(organs * (simulated.label.voxels == 0)))


def segment_with_ground_truth(monkeypatch, case, linear=(1, 1, 1), box=np.s_[:, :, :]):
    pose = np.diag([*linear, 1])
    scan, label, parts, organs = (
        replace(image, affine=pose @ image.affine).crop(box)
        for image in (case.scan, case.label, case.parts, case.organs)
    )
    grids, make_grid = [], CropToKidneyd.make_grid

    def sample_classes(masks, grid):
        fractions = resample(label.replace_voxels(np.stack(masks)), grid, outside=0)
        return np.concatenate([1 - fractions.sum(axis=0, keepdims=True), fractions])

    def locate(predictor):
        grid = predictor._config.localiser.view.make_grid(scan.grid.get_bounds_mm())
        masks = [label.voxels == side for side in (1, 2)[:: linear[0]]] + [organs.voxels == organ for organ in Organ]
        return renalkit.Image(sample_classes(masks, grid), grid.affine)

    def segment(_):
        side = label.voxels[tuple(np.rint(label.grid.to_index(centres_mm[grids[-1][1]])).astype(int))]
        masks = [(label.voxels == side) & (parts.voxels == part) for part in model.recipe.parts]
        return sample_classes(masks, grids[-1][0])

    def record_grid(view, bounds_mm, side):
        grids.append((make_grid(view, bounds_mm, side), side))
        return grids[-1][0]

    sides = dict(zip((1, 2), (1, 2)[:: linear[0]], strict=True))
    centres_mm = {key: label.grid.to_world(np.argwhere(label.voxels == side)[0]) for key, side in sides.items()}
    monkeypatch.setattr(CascadePredictor, "localiser_posteriors", property(locate))
    monkeypatch.setattr(CropToKidneyd, "make_grid", record_grid)
    monkeypatch.setattr("renalkit.pipeline.cascade_model.map_in_parallel", lambda *arguments: list(map(*arguments)))
    model = renalkit.open_model("abdomen")
    model = replace(model, recipe=replace(model.recipe, organs=True, lesions=True), runners={"segmenter": segment})
    return build_result(model.segment(scan))


def test_organ_and_mass_volumes_reach_report_and_files(monkeypatch, tmp_path, case):
    result, voxel_ml = segment_with_ground_truth(monkeypatch, case), case.scan.grid.voxel_volume_ml
    report, true_ml = result.report, np.bincount(case.organs.voxels.ravel()) * voxel_ml
    assert report["liver_volume_ml"] == pytest.approx(true_ml[1] + true_ml[3], rel=0.05)
    assert report["spleen_volume_ml"] == pytest.approx(true_ml[2], rel=0.08)
    assert report["liver_cyst_volume_ml"] == pytest.approx(true_ml[3], rel=0.15)
    assert report["left"]["mass_volume_ml"] == pytest.approx((case.parts.voxels == Part.MASS).sum() * voxel_ml, rel=0.1)
    assert (report["right"]["mass_volume_ml"], report["flags"]) == (0, ["solid_mass"])
    result.write(tmp_path)
    assert compute_dice(load_voxels(tmp_path / "organs.nii.gz") == 2, case.organs.voxels == 2) > 0.9
    assert (load_voxels(tmp_path / "kidneys.nii.gz")[load_voxels(tmp_path / "parts.nii.gz") == 6] == 2).all()
    assert "Spleen volume" in (tmp_path / "report.html").read_text()


def test_truncated_liver_has_no_volume_and_raises_no_flag(monkeypatch, case):
    stop = ndimage.find_objects(case.organs.voxels)[Organ.SPLEEN - 1][1].stop + 1
    report = segment_with_ground_truth(monkeypatch, case, box=np.s_[:, :stop, :]).report
    assert (report["liver_volume_ml"], report["liver_cyst_volume_ml"], report["flags"]) == (None, None, ["solid_mass"])
    assert report["spleen_volume_ml"] > 0
    assert "The scan cuts off the liver, so it has no volume." in report["notes"]


@pytest.mark.parametrize(
    ("linear", "finding"),
    [((-1, 1, 1), "liver lies on the left"), ((1, -1, 1), "spine lies in front"), ((-1, 1, -1), "below the kidneys")],
)
def test_flipped_header_raises_anatomy_mismatch(monkeypatch, case, linear, finding):
    details = segment_with_ground_truth(monkeypatch, case, linear).report["flag_details"]
    assert [finding in flag["message"] for flag in details if flag["code"] == "anatomy_mismatch"] == [True]


def test_slices_out_of_order_raise_anatomy_mismatch(case):
    count, random = case.scan.grid.shape[2], np.random.default_rng(0)
    windowed = case.scan.replace_voxels(case.scan.voxels * random.uniform(0.5, 2, count))
    assert not check_slice_order(case.scan, case.label) + check_slice_order(windowed, case.label)
    for order in (np.r_[0:count:2, 1:count:2], np.r_[0:count, 0:count], random.permutation(count)):
        scan, label = (image.replace_voxels(image.voxels[..., order]) for image in (case.scan, case.label))
        assert [flag.code for flag in check_slice_order(scan, label)] == ["anatomy_mismatch"]
    report = renalkit.measure_mask(scan, label, age_years=40, height_m=1.8, typical=True).report
    assert "anatomy_mismatch" in report["flags"]
