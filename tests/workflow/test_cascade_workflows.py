import json

import numpy as np
import onnx
import pytest
import torch

import renalkit
from renalkit.cascade.config import CascadeConfig, StageConfig
from renalkit.cohort.data_list import read_data_list
from renalkit.workflow import (
    ExampleCache,
    InterpolatedCurvesd,
    KeepBest,
    PrincipalComponentsd,
    ResumeTraining,
    TimeWindowsd,
    WholeScand,
    open_networks,
)
from tests.helpers import compute_side_dices, load_voxels, save_image
from tests.support.bundle_runner import list_logged_runs, read_csv_rows, run_bundle, run_command

SHORT_TRAINING_SETTINGS = {"epochs": 1, "localiser_epochs": 1, "steps_per_epoch": 2, "batch_size": 1, "model": "null"}
SMALL_SHAPE_OVERRIDES = {"localiser_transforms::4::shape": [32, 32, 32], "segmenter_transforms::3::shape": [32, 32, 32]}


def test_interrupted_training_resumes_to_same_weights(tmp_path, dce_data_list, monkeypatch):
    settings = (
        {"data_list": dce_data_list, "cache_dir": tmp_path / "cache"}
        | SHORT_TRAINING_SETTINGS
        | SMALL_SHAPE_OVERRIDES
        | {"epochs": 3, "val_interval": 1}
    )
    run_bundle("training", "train", output_dir=tmp_path / "whole", **settings)
    original_seed = ResumeTraining._seed

    def seed_or_raise(self, trainer):
        if trainer.state.iteration == 4:
            raise MemoryError
        original_seed(self, trainer)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(ResumeTraining, "_seed", seed_or_raise)
        run_bundle("training", "train", output_dir=tmp_path / "cut", **settings)
    assert not (tmp_path / "cut" / "model.pt").exists()
    run_bundle("training", "train", output_dir=tmp_path / "cut", **settings)
    uninterrupted_weights, resumed_weights = (
        open_networks(tmp_path / name / "model.pt").state_dict() for name in ("whole", "cut")
    )
    assert all(torch.equal(uninterrupted_weights[name], resumed_weights[name]) for name in uninterrupted_weights)
    client, runs = list_logged_runs(tmp_path / "cut" / "mlflow.db")
    assert [(run.info.run_name, run.info.status) for run in runs[2:]] == [
        ("segmenter", "FAILED"),
        ("cascade training", "FINISHED"),
        ("localiser", "FINISHED"),
        ("segmenter", "FINISHED"),
    ]
    assert [point.step for point in client.get_metric_history(runs[-1].info.run_id, "loss")] == [2, 3]


def test_training_stops_early_and_saves_best_weights(tmp_path, dce_data_list, monkeypatch):
    original_compare, weight_snapshots = KeepBest._compare, []

    def compare_with_decreasing_dice(self, validator, trainer):
        validator.state.metrics["validation_dice"] = 1 / trainer.state.epoch
        weight_snapshots.append(next(trainer.module.parameters()).detach().clone())
        original_compare(self, validator, trainer)

    monkeypatch.setattr(KeepBest, "_compare", compare_with_decreasing_dice)
    run_bundle(
        "training",
        "train",
        data_list=dce_data_list,
        output_dir=tmp_path,
        **(SHORT_TRAINING_SETTINGS | SMALL_SHAPE_OVERRIDES | {"epochs": 9, "val_interval": 1, "patience_epochs": 2}),
    )
    assert len(weight_snapshots) == 1 + 3
    assert torch.equal(next(open_networks(tmp_path / "model.pt").segmenter.parameters()), weight_snapshots[1].cpu())


def test_paper_overlay_is_recorded_in_model(tmp_path, dce_data_list):
    run_bundle(
        "training",
        "train",
        "paper",
        data_list=dce_data_list,
        output_dir=tmp_path,
        **(SHORT_TRAINING_SETTINGS | {"steps_per_epoch": 1}),
    )
    config = renalkit.open_model(tmp_path / "model.pt").recipe
    assert (*config.localiser.before, *config.segmenter.before) == (
        PrincipalComponentsd(5),
        InterpolatedCurvesd(50, 300),
    )
    assert config.segmenter.view.shape == config.localiser.view.shape == (64, 64, 64)


def test_pca_overlay_trains_from_scratch_and_segments_validation_patient(tmp_path, dce_data_list):
    settings = {"epochs": 1, "localiser_epochs": 1, "steps_per_epoch": 60, "batch_size": 2}
    run_bundle(
        "training", "train", "pca", data_list=dce_data_list, output_dir=tmp_path, **(settings | SMALL_SHAPE_OVERRIDES)
    )
    _, (*_, segmenter_run) = list_logged_runs(tmp_path / "mlflow.db")
    assert segmenter_run.data.metrics["validation_dice"] > 0.7


def test_volumes_overlay_trains_model_for_3d_scans_only(tmp_path, ct_data_list, ct, dce):
    run_bundle("training", "train", "volumes", data_list=ct_data_list, output_dir=tmp_path, **SHORT_TRAINING_SETTINGS)
    assert renalkit.segment(ct.scan, model=tmp_path / "model.pt").report["volume_of"] == "whole_kidney"
    with pytest.raises(renalkit.InputError, match="plain 3D scans"):
        renalkit.segment_dce(dce.series, model=tmp_path / "model.pt")


def test_ct_localiser_overlay_writes_onnx_model(tmp_path, ct_data_list, ct):
    run_bundle(
        "training", "train", "ct_localiser", data_list=ct_data_list, output_dir=tmp_path, **SHORT_TRAINING_SETTINGS
    )
    path = tmp_path / "ct_localiser.onnx"
    onnx.checker.check_model(path)
    assert renalkit.open_model(path).recipe.localiser.view.spacing_mm == 5
    assert renalkit.segment_ct(ct.scan, ct.outline, localiser=path).report["method"] == "forest"
    with pytest.raises(renalkit.InputError, match="as --localiser"):
        renalkit.segment_ct(ct.scan, model=path)


def test_distributed_training_gives_equal_weights_on_two_ranks(tmp_path, dce_data_list):
    save_expression = (
        "$torch.save(dict(@networks.named_parameters()), @output_dir / f'rank_{torch.distributed.get_rank()}.pt')"
    )
    overlay = {"finalize": [save_expression, {"_target_": "renalkit.workflow.stop_ranks"}], "device": "cpu"}
    (tmp_path / "args.json").write_text(json.dumps(SHORT_TRAINING_SETTINGS | SMALL_SHAPE_OVERRIDES | overlay))
    process = run_command(
        "training",
        "train",
        "--data_list",
        dce_data_list,
        "--output_dir",
        tmp_path,
        "--args_file",
        tmp_path / "args.json",
        ranks=2,
    )
    assert process.returncode == 0, process.stderr
    rank_0_weights, rank_1_weights = (torch.load(tmp_path / f"rank_{rank}.pt") for rank in (0, 1))
    saved_weights = open_networks(tmp_path / "model.pt").state_dict()
    assert rank_0_weights and all(
        torch.equal(rank_0_weights[name], weights[name])
        for name in rank_0_weights
        for weights in (rank_1_weights, saved_weights)
    )
    assert len(list_logged_runs(tmp_path / "mlflow.db")[1]) == 3


def test_example_cache_is_invalidated_by_file_or_transform_change(tmp_path, dce):
    (tmp_path / "list.csv").write_text("image,label\nimage.nii.gz,label.nii.gz\n")
    save_image(tmp_path / "image.nii.gz", dce.series)

    def list_cached_samples(label, edges_s):
        save_image(tmp_path / "label.nii.gz", dce.label.replace_voxels(label))
        config = CascadeConfig(StageConfig((TimeWindowsd(edges_s),), WholeScand()))
        cache = ExampleCache(read_data_list(tmp_path / "list.csv"), config, tmp_path / "cache", None, 5, 0)
        return list(cache.list_samples("localiser", held_out=False))

    both_kidneys, right_kidney = dce.label.voxels, dce.label.voxels * (dce.label.voxels == 1)
    assert list_cached_samples(both_kidneys, [0, 30]) == list_cached_samples(both_kidneys, [0, 30])
    assert (
        list_cached_samples(right_kidney, [0, 30])
        != list_cached_samples(both_kidneys, [0, 30])
        != list_cached_samples(both_kidneys, [0, 40])
    )


def test_bundle_matches_python_and_scores_groups_separately(tmp_path, files):
    (tmp_path / "list.csv").write_text(
        f"image,label,right_group,left_group\n{files['dce']},{files['dce_label']},normal,hydronephrotic\n"
    )
    run_bundle("inference", "inference", data_list=tmp_path / "list.csv", output_dir=tmp_path, device="cpu")
    expected = renalkit.segment_dce(files["dce"])
    assert np.array_equal(load_voxels(tmp_path / "dce" / "kidneys.nii.gz"), expected.mask.voxels)
    assert float(read_csv_rows(tmp_path / "summary.csv")[0]["total_gfr_ml_min"]) == pytest.approx(
        expected.report["total_gfr_ml_min"], abs=0.01
    )
    run_bundle("evaluation", "evaluate", data_list=tmp_path / "list.csv", output_dir=tmp_path, device="cpu")
    mean_dice_by_group = {
        row["group"]: float(row["mean"])
        for row in read_csv_rows(tmp_path / "scores_summary.csv")
        if row["metric"] == "dice"
    }
    assert [mean_dice_by_group["normal"], mean_dice_by_group["hydronephrotic"]] == pytest.approx(
        compute_side_dices(expected.mask.voxels, load_voxels(files["dce_label"])), abs=1e-5
    )


def test_inference_accepts_gfr_option_that_config_does_not_list(tmp_path, files):
    (tmp_path / "list.csv").write_text(f"case,image\none,{files['dce']}\n")
    run_bundle("inference", "inference", data_list=tmp_path / "list.csv", output_dir=tmp_path, trust_aorta="yes")
    assumptions = json.loads((tmp_path / "one" / "report.json").read_text())["assumptions"]
    assert (assumptions["trust_aorta"], assumptions["aortic_gain"]) == (True, 1)
