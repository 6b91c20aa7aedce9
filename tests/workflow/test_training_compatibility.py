"""The training configs accept MONAI networks and transforms."""

import json
import shutil

import monai.bundle
import numpy as np
import pytest
from monai.bundle import ConfigParser

import renalkit
from renalkit import workflow
from renalkit.cascade.torch_modules import predict_probabilities
from renalkit.cli.main import main
from renalkit.server.monai_label.training_job import TrainingJob
from renalkit.transforms.base import LazyPreprocessedImage
from tests.helpers import compute_side_dices, load_voxels
from tests.support.bundle_runner import get_config_paths, run_bundle
from tests.support.config_overrides import SCALE_INTENSITY_CONFIG, write_single_case_list

SHORT_TRAINING_SETTINGS = {"epochs": 1, "localiser_epochs": 1, "steps_per_epoch": 1, "batch_size": 1}
SMALL_SHAPE_OVERRIDES = {"localiser_transforms::4::shape": [32, 32, 32], "segmenter_transforms::3::shape": [32, 32, 32]}
NETWORK_ARGUMENTS = {
    "SegResNet": {"init_filters": 8, "blocks_down": [1, 1], "blocks_up": [1]},
    "DynUNet": {"kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2, 2], "filters": [4, 8, 8]},
    "UNet": {"channels": [4, 8, 8], "strides": [2, 2], "num_res_units": 1},
}


def make_network_config(name, stage, class_count):
    channel_arguments = {"in_channels": f"$@recipe.{stage}.channel_count", "out_channels": class_count}
    return {"_target_": name, "spatial_dims": 3, **channel_arguments, **NETWORK_ARGUMENTS[name]}


@pytest.mark.parametrize(
    ("localiser_class", "segmenter_class"), [("SegResNet", "DynUNet"), ("DynUNet", "UNet"), ("UNet", "SegResNet")]
)
def test_monai_networks_train_save_and_segment(tmp_path, dce_data_list, localiser_class, segmenter_class):
    networks = {
        "localiser_network": make_network_config(localiser_class, "localiser", 3),
        "segmenter_network": make_network_config(segmenter_class, "segmenter", 2),
    }
    run_bundle(
        "training",
        "train",
        data_list=dce_data_list,
        output_dir=tmp_path,
        **SHORT_TRAINING_SETTINGS,
        **SMALL_SHAPE_OVERRIDES,
        **networks,
    )
    model_path, image_path = tmp_path / "model.pt", next(dce_data_list.parent.glob("*/image.nii.gz"))
    model, modules = renalkit.open_model(model_path), workflow.open_networks(model_path)
    for (name, module), expected_class in zip(
        modules.named_children(), (localiser_class, segmenter_class), strict=True
    ):
        channels = np.random.default_rng(0).random((model.recipe.stages[name].channel_count, 16, 32, 48), np.float32)
        assert type(module).__name__ == expected_class
        assert np.allclose(model.networks[name](channels), predict_probabilities(module, channels), atol=1e-4)
    assert main(["segment", str(image_path), "--model", str(model_path), "--out", str(tmp_path / "command")]) == 0
    run_bundle("inference", "inference", model=model_path, **write_single_case_list(tmp_path, image_path))
    assert np.array_equal(
        *(load_voxels(tmp_path / subdirectory / "kidneys.nii.gz") for subdirectory in ("command", "bundle/one"))
    )
    # The server fine-tunes the model with an overlay built from the model card in its file.
    (tmp_path / "overlay.json").write_text(json.dumps(TrainingJob(model.card).overlay))
    fine_tuning_settings = {
        "data_list": dce_data_list,
        "output_dir": tmp_path / "further",
        "cache_dir": tmp_path / "cache",
        "model": model_path,
    }
    monai.bundle.run(
        "training",
        config_file=[*get_config_paths("train"), str(tmp_path / "overlay.json")],
        **fine_tuning_settings,
        **SHORT_TRAINING_SETTINGS,
    )
    assert renalkit.open_model(tmp_path / "further" / "model.pt").recipe == model.recipe


def test_compose_with_monai_transforms_is_recorded_and_replayed(tmp_path, ct_data_list, ct):
    def make_compose_config(view):
        noise = {"_target_": "RandGaussianNoised", "keys": "image", "prob": 1}
        view = {"_target_": f"renalkit.workflow.{view}", "shape": [32, 32, 32]}
        return {"_target_": "Compose", "transforms": [dict(SCALE_INTENSITY_CONFIG), view, noise]}

    overrides = {
        "localiser_transforms": make_compose_config("WholeScand"),
        "segmenter_transforms": make_compose_config("CropToKidneyd"),
    }
    run_bundle(
        "training",
        "train",
        "volumes",
        data_list=ct_data_list,
        output_dir=tmp_path,
        a_min=-125,
        **overrides,
        **SHORT_TRAINING_SETTINGS,
    )
    stage = renalkit.open_model(tmp_path / "model.pt").recipe.segmenter
    scan = ct.scan.to_canonical()
    assert np.allclose(
        LazyPreprocessedImage(stage.before, scan).get_region(scan.grid).voxels[0],
        np.clip((scan.voxels + 125) / 400, 0, 1),
        atol=1e-6,
    )
    assert renalkit.segment(ct.scan, model=tmp_path / "model.pt").report["method"] == "cascade"
    duplicate_scaling_overrides = {
        "preprocessing::transforms": [{"_target_": "renalkit.workflow.LoadScand"}, dict(SCALE_INTENSITY_CONFIG)],
        "a_min": -125,
    }
    with pytest.raises(renalkit.InputError, match="replays its own ScaleIntensityRanged"):
        run_bundle(
            "inference",
            "inference",
            model=tmp_path / "model.pt",
            data_list=ct_data_list,
            output_dir=tmp_path,
            **duplicate_scaling_overrides,
        )


def test_monai_intensity_transform_replaces_forest_default(tmp_path, ct_data_list, ct):
    small_forest_settings = {"patches": 6, "trees": 2, "samples_per_tree": 4000, "refine": False}
    run_bundle(
        "training",
        "train_forest",
        data_list=ct_data_list,
        output_dir=tmp_path,
        intensity=[dict(SCALE_INTENSITY_CONFIG)],
        a_min=-125,
        **small_forest_settings,
    )
    mask = renalkit.segment_ct(ct.scan, ct.outline, model=tmp_path / "forest.safetensors").mask
    assert min(compute_side_dices(mask.voxels, ct.label.voxels)) > 0.8


@pytest.mark.parametrize(
    ("name", "overrides", "get_values"),
    [
        ("train", {"detector::least_voxels": 7}, lambda config: [config.finder.least_voxels]),
        ("train_abdomen", {"detector::least_voxels": 7}, lambda config: [config.finder.least_voxels]),
        (
            "train_forest",
            {"forest_weight": 0.5, "context::core_mm": 2},
            lambda config: [config.forest_weight, config.context.core_mm],
        ),
    ],
)
def test_training_config_passes_declared_settings_to_model(name, overrides, get_values):
    parser = ConfigParser(ConfigParser.load_config_files(get_config_paths(name)))
    parser.update(overrides)
    assert get_values(parser.get_parsed_content("recipe")) == list(overrides.values())


def test_monai_bundle_load_builds_custom_networks_of_bundle(tmp_path, dce_data_list):
    overrides = {"segmenter_network": make_network_config("SegResNet", "segmenter", 2)}
    run_bundle(
        "training",
        "train",
        data_list=dce_data_list,
        output_dir=tmp_path,
        **SHORT_TRAINING_SETTINGS,
        **SMALL_SHAPE_OVERRIDES,
        **overrides,
    )
    shutil.copy(tmp_path / "model.pt", renalkit.export_bundle(tmp_path / "mine") / "models")
    assert type(monai.bundle.load("mine", bundle_dir=tmp_path, device="cpu").segmenter).__name__ == "SegResNet"


def make_pre_view_overrides(name, **settings):
    """Return config overrides that insert the transform `name` before the segmenter's view transform."""
    view = {"_target_": "renalkit.workflow.CropToKidneyd", "shape": [32, 32, 32]}
    time_windows = {"_target_": "renalkit.workflow.TimeWindowsd"}
    return {"segmenter_transforms": [time_windows, {"_target_": name, "keys": ["image", "label"], **settings}, view]}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (make_pre_view_overrides("RandFlipd"), "would undo RandFlipd"),
        (make_pre_view_overrides("CropForegroundd", source_key="label"), "no use of the label"),
        (
            make_pre_view_overrides("RandSpatialCropSamplesd", roi_size=[9] * 3, num_samples=2),
            "several examples",
        ),
        ({"loss": {"_target_": "DiceCELoss", "to_onehot_y": True}}, "loss does not fit"),
        ({"network_def": make_network_config("SegResNet", "segmenter", 2)}, "segmenter_network instead"),
        ({"segmenter_network": {"_target_": "UNet"}}, "spatial_dims"),
        (
            {"segmenter_network": make_network_config("DynUNet", "segmenter", 2) | {"deep_supervision": True}},
            "segmenter's network gives",
        ),
        ({"preprocessing": {"_target_": "Compose"}}, "no setting --preprocessing"),
        ({"train::preprocessing": {"_target_": "Compose"}}, "no setting --train::preprocessing"),
        ({"tracking": "mlflow"}, "Leave --tracking out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_training_rejects_unsupported_override_with_cause(tmp_path, dce_data_list, overrides, message):
    settings = SHORT_TRAINING_SETTINGS | {"cache_dir": str(dce_data_list.parent / "cache")} | overrides
    with pytest.raises(renalkit.InputError, match=message):
        run_bundle("training", "train", data_list=str(dce_data_list), output_dir=str(tmp_path), **settings)


def test_forest_fine_tuning_applies_top_level_settings(tmp_path, ct_data_list):
    settings = {"trees": 1, "samples_per_tree": 2000, "least_confidence": 0.9, "anchor_to_outline": False}
    run_bundle(
        "training",
        "train_forest",
        data_list=ct_data_list,
        output_dir=tmp_path,
        model="shipped",
        patches=4,
        refine=False,
        **settings,
    )
    model = renalkit.open_model(tmp_path / "forest.safetensors")
    assert {len(forest.roots) for forest in model.forests} == {1}
    assert (model.recipe.least_confidence, model.recipe.anchoring) == (0.9, None)
