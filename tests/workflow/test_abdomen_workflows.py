import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from scipy import ndimage

import renalkit
from tests.helpers import compute_side_dices, list_backups, load_voxels, save_image
from tests.support.bundle_runner import get_config_paths, list_logged_runs, read_csv_rows, run_bundle

SHORT_TRAINING_SETTINGS = {"localiser_epochs": 1, "epochs": 1, "batch_size": 1}


@pytest.fixture(scope="module")
def mri_data_list(tmp_path_factory, polycystic_mri):
    """Return a data list whose labels are eroded by 4 mm, unlike the output of any bundled model."""
    directory, (case, _) = tmp_path_factory.mktemp("mri"), polycystic_mri
    interior_mask = ndimage.distance_transform_edt(case.label.voxels, case.label.grid.spacing_mm) > 4.1
    save_image(directory / "image.nii.gz", case.scan)
    save_image(directory / "label.nii.gz", case.label.replace_voxels(case.label.voxels * interior_mask))
    (directory / "cases.csv").write_text("case,image,label\nmri,image.nii.gz,label.nii.gz\n")
    return directory / "cases.csv"


def test_fine_tuning_bundled_model_learns_site_labels(tmp_path, mri_data_list, polycystic_mri):
    (model_path := tmp_path / "abdomen.safetensors").write_bytes(b"an earlier model")
    settings = {"steps_per_epoch": 14, "simulated_share": 0, "learning_rate": 0.0008, **SHORT_TRAINING_SETTINGS}
    # Only the segmenter has anything to learn from eroded labels.
    settings |= {"locate::trainer::epoch_length": 1}
    run_bundle("training", "train_abdomen", data_list=mri_data_list, output_dir=tmp_path, **settings)
    assert list_backups(tmp_path) == [("abdomen.safetensors", b"an earlier model")]
    run_bundle(
        "evaluation", "evaluate_abdomen", data_list=mri_data_list, output_dir=tmp_path / "scores", model=model_path
    )
    rows, runs = read_csv_rows(tmp_path / "scores" / "scores.csv"), list_logged_runs(tmp_path / "mlflow.db")[1]
    assert {row["seen_in_training"] for row in rows} == {"yes"}
    assert [run.info.run_name for run in runs] == ["abdomen training", "localiser", "segmenter"]
    before, after = (runs[0].data.metrics[f"validation_dice_{name}"] for name in ("before", "after"))
    label = load_voxels(mri_data_list.with_name("label.nii.gz"))
    assert before == pytest.approx(np.mean(compute_side_dices(polycystic_mri[1].mask.voxels, label)))
    assert after == pytest.approx(np.mean([float(row["dice"]) for row in rows]), abs=1e-4)
    assert after > before + 0.01


def test_bundle_inference_matches_python_kidneys_and_cysts(tmp_path, mri_data_list):
    run_bundle("inference", "inference_abdomen", data_list=mri_data_list, output_dir=tmp_path, device="cpu")
    expected = renalkit.segment(mri_data_list.with_name("image.nii.gz"))
    assert np.array_equal(load_voxels(tmp_path / "mri" / "kidneys.nii.gz"), expected.mask.voxels)
    assert np.array_equal(load_voxels(tmp_path / "mri" / "parts.nii.gz"), expected.parts.voxels)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA")
def test_gpu_inference_approximates_cpu_mask(tmp_path, mri_data_list, polycystic_mri):
    run_bundle("inference", "inference_abdomen", data_list=mri_data_list, output_dir=tmp_path, device="cuda")
    assert (
        min(compute_side_dices(load_voxels(tmp_path / "mri" / "kidneys.nii.gz"), polycystic_mri[1].mask.voxels)) > 0.99
    )


def test_training_does_not_overwrite_bundled_models(tmp_path, mri_data_list):
    bundle_directory = renalkit.export_bundle(tmp_path / "bundle")
    with pytest.raises(renalkit.InputError, match="shipped models"):
        run_bundle(
            "training",
            "train_abdomen",
            data_list=mri_data_list,
            output_dir=bundle_directory / "models",
            simulated_share=0,
        )


@pytest.mark.parametrize("config_name", ["evaluate", "evaluate_forest", "evaluate_abdomen"])
def test_default_evaluation_seed_differs_from_training_seeds(config_name):
    assert ConfigParser.load_config_files(get_config_paths(config_name))["cohort"]["simulation_seed"] not in (1, 2)
