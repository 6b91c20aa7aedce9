"""Models that release 0.1.0 trained. The expected values are that release's outputs."""

import json
from pathlib import Path

import monai.bundle
import numpy as np
import pytest

import renalkit
from renalkit.server.monai_label.training_job import TrainingJob
from tests.support.analytic_phantom import write_phantoms
from tests.support.bundle_runner import get_config_paths

MODEL_DIRECTORY = Path(__file__).parent / "models"
SHORT_TRAINING = {"epochs": 1, "localiser_epochs": 1, "steps_per_epoch": 1, "batch_size": 1}


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("phantoms"))


def test_cascade_gives_same_volumes(phantoms):
    report = renalkit.segment(phantoms["dce"], model=MODEL_DIRECTORY / "model.pt").report
    assert (report["right"]["volume_ml"], report["left"]["volume_ml"]) == pytest.approx((170.8, 141.92), abs=0.1)
    assert report["model"]["trained_on"] == "simulation"


def test_forest_with_localiser_gives_same_volume(phantoms):
    models = {"model": MODEL_DIRECTORY / "forest.safetensors", "localiser": MODEL_DIRECTORY / "ct_localiser.onnx"}
    # In release 0.1.0, the surface depended slightly on how tightly the outline was drawn.
    assert renalkit.segment(phantoms["P1"], **models).report["total_volume_ml"] == pytest.approx(313.68, rel=0.01)


def test_cascade_fine_tunes_with_server_overlay(phantoms, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    model = renalkit.open_model(MODEL_DIRECTORY / "model.pt")
    (tmp_path / "list.csv").write_text(f"case,image,label\none,{phantoms['dce']},{phantoms['label']}\n")
    (tmp_path / "overlay.json").write_text(json.dumps(TrainingJob(model.card).overlay))
    files = [*get_config_paths("train"), str(tmp_path / "overlay.json")]
    settings = {"model": model.card.path, "data_list": tmp_path / "list.csv", "output_dir": tmp_path}
    monai.bundle.run("training", config_file=files, learning_rate=0, **settings, **SHORT_TRAINING)
    trained = renalkit.open_model(tmp_path / "model.pt")
    assert trained.recipe == model.recipe
    assert np.array_equal(*(candidate.networks["segmenter"].weights["head.0.weight"] for candidate in (trained, model)))
