import os
import re

import mlflow.telemetry
import numpy as np
import pytest
from monai.bundle import ConfigWorkflow
from PIL import Image as PilImage

import renalkit
from renalkit.workflow.settings import Settings
from renalkit.workflow.tracking import Tracker
from tests.helpers import ROOT, compute_side_dices, load_voxels, save_image, simulate_polycystic_t2
from tests.support.bundle_runner import get_config_paths, list_logged_runs, read_csv_rows, run_bundle, run_command

SMALL_FOREST_SETTINGS = {"patches": 6, "trees": 2, "samples_per_tree": 4000}


def test_training_records_config_and_logs_runs(tmp_path, ct_data_list):
    run_bundle(
        "training",
        "train_forest",
        data_list=ct_data_list,
        output_dir=tmp_path,
        refiner_steps=3,
        **SMALL_FOREST_SETTINGS,
        **{"transforms::1::max_mm": 150, "transforms::1::mm_per_hu": 0.2},
    )
    model = renalkit.open_model(tmp_path / "forest.safetensors")
    assert (model.recipe.channels[0].max_mm, model.recipe.resolved_context.mm_per_hu) == (150, 0.2)
    assert (model.card.scan_kind, list(model.networks)) == ("ct", ["refiner"])
    client, (forest_run, refiner_run) = list_logged_runs(tmp_path / "mlflow.db")
    assert (forest_run.data.params["trees"], forest_run.info.status) == ("2", "FINISHED")
    assert {"config.json", "forest.safetensors", "overlays"} <= {
        artifact.path for artifact in client.list_artifacts(forest_run.info.run_id)
    }
    assert {"loss", "validation_dice"} <= refiner_run.data.metrics.keys()
    assert list(tmp_path.glob("checkpoints/refiner_*.pt"))


def test_mri_forest_is_intensity_scale_invariant_and_rejects_ct(tmp_path, ct):
    case = simulate_polycystic_t2(47)
    save_image(tmp_path / "image.nii.gz", case.scan)
    save_image(tmp_path / "label.nii.gz", case.label)
    (tmp_path / "list.csv").write_text("image,label\nimage.nii.gz,label.nii.gz\n")
    run_bundle(
        "training",
        "train_forest",
        data_list=tmp_path / "list.csv",
        output_dir=tmp_path,
        refine="false",
        **SMALL_FOREST_SETTINGS,
    )
    model_path, rescaled_scan = tmp_path / "forest.safetensors", case.scan.replace_voxels(case.scan.voxels * 0.01)
    for outline in (case.outline, None):
        assert (
            min(
                compute_side_dices(
                    renalkit.segment(rescaled_scan, outline=outline, model=model_path).mask.voxels, case.label.voxels
                )
            )
            > 0.85
        )
    with pytest.raises(renalkit.InputError, match="learned from MRI alone"):
        renalkit.segment(ct.scan, model=model_path)


def test_bundle_inference_matches_python_mask(tmp_path, ct_data_list):
    run_bundle("run", "inference_forest", data_list=ct_data_list, output_dir=tmp_path)
    case_directory = ct_data_list.parent / "ct_50_001"
    expected = renalkit.segment_ct(
        case_directory / "image.nii.gz", case_directory / "outline.nii.gz", model="forest"
    ).mask.voxels
    assert expected.any()
    assert np.array_equal(load_voxels(tmp_path / "ct_50_001" / "kidneys.nii.gz"), expected)
    assert [row["status"] for row in read_csv_rows(tmp_path / "summary.csv")] == ["ok", "ok"]


def test_paper_forest_cross_validation_scores_only_unseen_scans(tmp_path, ct_data_list):
    run_bundle(
        "cross_validation",
        "train_forest",
        "paper_forest",
        data_list=ct_data_list,
        output_dir=tmp_path,
        folds=2,
        **SMALL_FOREST_SETTINGS,
        **{"whole_volume::spacing_mm": 5},
    )
    assert [row["seen_in_training"] for row in read_csv_rows(tmp_path / "scores.csv")] == ["no"] * 4
    assert float(read_csv_rows(tmp_path / "scores_summary.csv")[0]["mean"]) > 0.6
    assert len(list_logged_runs(tmp_path / "mlflow.db")[1]) == 5
    run_bundle(
        "evaluation",
        "evaluate_forest",
        data_list=ct_data_list,
        output_dir=tmp_path / "all",
        model=tmp_path / "fold_0" / "forest.safetensors",
    )
    kidney_counts = {row["group"]: row["kidneys"] for row in read_csv_rows(tmp_path / "all" / "scores_summary.csv")}
    assert (kidney_counts["all"], kidney_counts["seen in training"]) == ("2", "2")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tress": 3}, "Did you mean --trees"),
        ({"data_list": "absent.csv"}, "absent.csv: no such file"),
        ({"fold": 7}, "fold is 7"),
        ({"refine": "perhaps"}, "yes or no"),
        ({"output_dir": ROOT / "models"}, "holds the shipped models"),
        ({"transforms::2": {"_target_": "Lambdad", "keys": "image", "func": "$abs"}}, "cannot be recorded"),
        ({"transforms::1::max_m": 3}, "Check its spelling"),
        ({"transforms::0::shape": [60, 64, 96]}, "does not fit"),
        ({"transfroms": []}, "Did you mean --transforms"),
        ({"epochs": 3}, "no setting --epochs"),
        ({"output_dir": 202401}, "with ./"),
    ],
)
def test_training_rejects_invalid_settings_before_starting(tmp_path, ct_data_list, settings, message):
    with pytest.raises(renalkit.InputError, match=re.escape(message)):
        run_bundle("training", "train_forest", **({"data_list": ct_data_list, "output_dir": tmp_path} | settings))


def test_bundle_command_accepts_special_paths_and_reports_failed_case(tmp_path, files):
    (tmp_path / "a #1.csv").write_text(f"image,outline\n{files['ct']},{files['outline']}\nabsent.nii,\n")
    process = run_command(
        "inference", "inference_forest", "--data_list", "./a #1.csv", "--output_dir", "./2024_01", cwd=tmp_path
    )
    assert process.returncode == 2
    assert "absent.nii: no such file" in process.stderr
    assert "Traceback" not in process.stderr
    assert [row["status"] for row in read_csv_rows(tmp_path / "2024_01" / "summary.csv")] == ["ok", "failed"]


def test_distributed_inference_processes_all_cases_on_two_ranks(tmp_path, ct_data_list):
    process = run_command(
        "inference",
        "inference_forest",
        "--data_list",
        ct_data_list,
        "--output_dir",
        tmp_path,
        ranks=2,
    )
    assert process.returncode == 0, process.stderr
    assert [row["status"] for row in read_csv_rows(tmp_path / "summary.csv")] == ["ok", "ok"]


@pytest.mark.parametrize("config_name", ["inference", "inference_forest", "evaluate", "evaluate_forest", "train"])
def test_configs_have_standard_monai_properties(tmp_path, dce_data_list, config_name):
    workflow_type = "train" if config_name == "train" else "infer"
    workflow = ConfigWorkflow(
        get_config_paths(config_name), workflow_type=workflow_type, data_list=dce_data_list, output_dir=tmp_path
    )
    workflow.initialize()
    assert workflow.check_properties() == []


@pytest.mark.parametrize("directory_name", ["a #1", "50%20 é?x"])
def test_tracker_creates_store_in_output_directory_with_special_characters(tmp_path, directory_name):
    with Tracker(Settings({}, {}, tmp_path), tmp_path / directory_name).start_run("a"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == [directory_name]
    assert (tmp_path / directory_name / "mlflow.db").is_file()


@pytest.mark.parametrize("upload_case_data", [False, True])
def test_tracker_sends_case_data_to_remote_store_only_on_request(
    tmp_path, monkeypatch, mock_mlflow_client, upload_case_data
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://tracking.invalid")
    values = {"data_list": "/patients/list.csv", "seed": 1}
    tracker = Tracker(Settings(values, values, tmp_path), tmp_path, upload_case_data)
    with tracker.start_run("a"):
        tracker.log_image(PilImage.new("RGB", (2, 2)), "smith")
        tracker.log_artifact(tmp_path / "scores.csv", has_case_names=True)
    client_calls = str(mock_mlflow_client.mock_calls)
    assert [substring in client_calls for substring in ("tracking.invalid", "smith", "scores.csv", "patients")] == [
        True
    ] + [upload_case_data] * 3


def test_mlflow_telemetry_is_disabled():
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    assert mlflow.telemetry.get_telemetry_client() is None
