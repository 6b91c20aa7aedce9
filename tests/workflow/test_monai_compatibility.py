"""The inference configs accept MONAI transforms, and MONAI's tools accept the bundle."""

import importlib.util
import sys
from unittest import mock

import monai.bundle
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.transforms import Compose

import renalkit
from renalkit import workflow
from renalkit.cascade.torch_modules import predict_probabilities
from tests.helpers import ROOT, compute_dice, compute_side_dices, load_voxels
from tests.support.analytic_phantom import SPACING_MM, write_phantoms
from tests.support.bundle_runner import get_config_paths, read_csv_rows, run_bundle
from tests.support.config_overrides import SCALE_INTENSITY_CONFIG, write_single_case_list

MONAI_LOADER = {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True}


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("phantoms"))


@pytest.fixture(scope="module")
def default_forest_mask(phantoms):
    return renalkit.segment(phantoms["P1"], outline=phantoms["outline"], model="forest").mask.voxels


def infer_mask(config_name, tmp_path, image_path, overrides):
    run_bundle("inference", config_name, **overrides, **write_single_case_list(tmp_path, image_path))
    return load_voxels(tmp_path / "bundle" / "one" / "kidneys.nii.gz")


def test_monai_transforms_run_before_inferer(tmp_path, phantoms):
    transforms = [
        {"_target_": "renalkit.workflow.LoadScand"},
        SCALE_INTENSITY_CONFIG | {"a_min": -125, "b_min": -125, "b_max": 275},
        {"_target_": "Orientationd", "keys": "image", "axcodes": "SLA"},
        {"_target_": "Spacingd", "keys": "image", "pixdim": 2.5},
    ]
    mask = infer_mask("inference_abdomen", tmp_path, phantoms["P1"], {"preprocessing::transforms": transforms})
    assert min(compute_side_dices(mask, load_voxels(phantoms["label"]))) > 0.9


def test_monai_transforms_run_after_inferer(tmp_path, phantoms):
    arguments = {"keys": "pred", "applied_labels": [1, 2], "independent": False}
    overrides = {"postprocessing::transforms": [{"_target_": "KeepLargestConnectedComponentd", **arguments}]}
    mask = infer_mask("inference_abdomen", tmp_path, phantoms["P1"], overrides)
    (row,) = read_csv_rows(tmp_path / "bundle" / "summary.csv")
    assert len(np.unique(mask)) == 2
    assert float(row["total_volume_ml"]) == pytest.approx(np.count_nonzero(mask) * np.prod(SPACING_MM) / 1000, abs=0.1)


@pytest.mark.parametrize("loader", [{"_target_": "renalkit.workflow.LoadScand"}, MONAI_LOADER], ids=["ours", "MONAI"])
def test_inference_rejects_ct_that_preprocessing_rescales(tmp_path, phantoms, loader):
    overrides = {"preprocessing::transforms": [dict(loader), SCALE_INTENSITY_CONFIG | {"a_min": -57}]}
    with pytest.raises(renalkit.InputError, match=r"not in Hounsfield units.*move that transform to the training"):
        infer_mask("inference_abdomen", tmp_path, phantoms["P1"], overrides)


def test_renalkit_transforms_accept_keys_and_run_in_compose(files, dce):
    transforms = [
        workflow.LoadScand("series"),
        workflow.TimeWindowsd([0, 30, 60], keys="series"),
        workflow.WholeScand((16, 24, 8), keys=["series"]),
    ]
    sample = Compose([*transforms, workflow.RandIntensityd(keys="series")])(
        {"series": files["dce"], "image": "untouched"}
    )
    assert (sample["series"].shape, sample["image"]) == ((3, 16, 24, 8), "untouched")
    assert np.allclose(
        sample["series"].pixdim * torch.tensor([16, 24, 8]), np.ptp(dce.series.grid.get_bounds_mm(), axis=0), atol=0.1
    )


def test_inference_uses_crop_shape_from_config(tmp_path, files, dce_result):
    mask = infer_mask("inference", tmp_path, files["dce"], {"inferer::steps::0::shape": [32, 32, 48]})
    assert 0.5 < compute_dice(mask > 0, dce_result.mask.voxels > 0) < 0.98


def test_inferer_runs_network_passed_as_argument(files):
    network, image = workflow.open_networks(), workflow.LoadScand()({"image": files["dce"]})["image"][None]
    inferer = workflow.ModelInferer(renalkit.open_model("cascade"))
    baseline_voxel_count = np.count_nonzero(inferer(image, network))
    network.segmenter.head[-1].bias.data[1] -= 1
    assert 0.5 * baseline_voxel_count < np.count_nonzero(inferer(image, network)) < 0.99 * baseline_voxel_count


@pytest.mark.parametrize("override", [{"inferer::steps::0::mm_per_hu": 20}, {"inferer::forest_weight": 1}])
def test_forest_inference_applies_declared_override(tmp_path, phantoms, default_forest_mask, override):
    (tmp_path / "one.csv").write_text(f"case,image,outline\none,{phantoms['P1']},{phantoms['outline']}\n")
    run_bundle("inference", "inference_forest", data_list=tmp_path / "one.csv", output_dir=tmp_path, **override)
    mask = load_voxels(tmp_path / "one" / "kidneys.nii.gz")
    assert mask.any() and not np.array_equal(mask, default_forest_mask)


@pytest.mark.parametrize("load_options", [{}, {"workflow_type": "inference"}, {"model": "blank"}])
def test_monai_bundle_load_returns_trained_network(tmp_path, load_options):
    renalkit.export_bundle(tmp_path / "mine")
    if "model" in load_options:
        parser = ConfigParser(ConfigParser.load_config_files(get_config_paths("train")) | {"compartments": True})
        load_options = {"model": parser.get_parsed_content("network_def")}
    network = monai.bundle.load("mine", bundle_dir=tmp_path, device="cpu", **load_options).eval()
    crop = np.random.default_rng(0).random((9, 32, 32, 32), np.float32)
    assert np.allclose(
        predict_probabilities(network, crop), renalkit.open_model("cascade").networks["segmenter"](crop), atol=1e-4
    )


def test_monai_verify_and_export_accept_bundle(tmp_path):
    common_arguments = {
        "net_id": "network_def",
        "config_file": get_config_paths("inference")[0],
        "meta_file": str(ROOT / "configs" / "metadata.json"),
    }
    monai.bundle.verify_net_in_out(**common_arguments, device="cpu")
    monai.bundle.ckpt_export(
        **common_arguments,
        filepath=str(tmp_path / "model.ts"),
        ckpt_file=str(ROOT / "models" / "model.pt"),
        key_in_ckpt="model",
    )
    crop, exported_network = torch.randn(1, 9, 32, 32, 32), torch.jit.load(tmp_path / "model.ts", "cpu").eval()
    assert torch.allclose(exported_network(crop), workflow.open_networks()(crop), atol=1e-4)


def test_monai_label_bundle_infer_task_runs_bundle(tmp_path, files, dce_result, monkeypatch):
    pytest.importorskip("monailabel")
    # The task's module imports these packages for pathology and debug images; the task itself uses neither feature.
    for name in ("shapely", "shapely.geometry", "torchvision", "torchvision.utils"):
        if name.partition(".")[0] in sys.modules or importlib.util.find_spec(name.partition(".")[0]) is None:
            monkeypatch.setitem(sys.modules, name, mock.MagicMock())
    from monailabel.tasks.infer.bundle import BundleInferTask

    task = BundleInferTask(str(renalkit.export_bundle(tmp_path / "mine")), {})
    path, params = task({"image": str(files["dce"]), "device": "cpu"})
    output_mask = renalkit.read_image(path)
    assert params["label_names"] == {"right kidney": 1, "left kidney": 2}
    assert np.array_equal(output_mask.voxels, dce_result.mask.voxels)
    assert np.allclose(output_mask.affine, dce_result.mask.affine, atol=1e-3)


def test_monai_loader_preserves_frame_times(tmp_path, files, dce_result):
    mask = infer_mask("inference", tmp_path, files["dce"], {"preprocessing::transforms": [dict(MONAI_LOADER)]})
    assert compute_dice(mask > 0, dce_result.mask.voxels > 0) > 0.999


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"inferer": {"_target_": "SimpleInferer"}}, "ModelInferer"),
        ({"postprocessing": {"_target_": "AsDiscreted", "keys": "pred"}}, "holds labels already"),
    ],
)
def test_inference_rejects_unsupported_override_with_cause(tmp_path, phantoms, overrides, message):
    with pytest.raises(renalkit.InputError, match=message):
        infer_mask("inference", tmp_path, phantoms["dce"], overrides)
