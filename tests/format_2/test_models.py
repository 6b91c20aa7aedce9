"""Models that release 0.2.0 stored. The expected values are that release's outputs."""

import json

import mlflow
import numpy as np
import pytest
from fastapi.testclient import TestClient
from mlflow.pyfunc import scoring_server

import renalkit
from renalkit import workflow
from renalkit.cascade.torch_modules import predict_probabilities
from renalkit.transforms.serialization import deserialize_config, serialize_config

FOREST_VOLUMES_ML = (172.16, 144.16)


@pytest.mark.parametrize("name", ["abdomen", "cascade", "forest", "localiser"])
def test_shipped_model_config_round_trips(stored, name):
    renalkit.open_model(name)  # Imports the classes that this model type uses.
    serialized = json.loads((stored / "model_configs" / f"{name}.json").read_text())
    expected = serialized | ({"lesions": False, "organs": False} if "localiser" in serialized else {})
    if serialized.get("cysts"):
        expected["cysts"] = serialized["cysts"] | {"min_mass_ml": 1.0}
    assert serialize_config(deserialize_config(serialized)) == expected


@pytest.mark.parametrize(
    ("stage", "expected"), [("localiser", [0.364451, 0.313012, 0.322536]), ("segmenter", [0.406350, 0.593650])]
)
def test_cascade_gives_same_probabilities_in_onnx_and_torch(stored, stage, expected):
    channels = np.random.default_rng(0).random((1, 16, 16, 16), np.float32)
    onnx_output = renalkit.open_model(stored / "cascade.pt").networks[stage](channels)
    torch_output = predict_probabilities(getattr(workflow.open_networks(stored / "cascade.pt"), stage), channels)
    assert onnx_output[:, 3, 5, 7] == pytest.approx(expected, abs=1e-4)
    assert torch_output[:, 3, 5, 7] == pytest.approx(expected, abs=1e-4)


def test_forest_gives_same_volumes(stored, phantoms):
    model_path = stored / "mlflow_model" / "forest.safetensors"
    report = renalkit.segment(phantoms["P1"], outline=phantoms["outline"], model=model_path).report
    assert (report["right"]["volume_ml"], report["left"]["volume_ml"]) == pytest.approx(FOREST_VOLUMES_ML, abs=0.3)


def test_logged_mlflow_model_predicts_same_volumes(stored, phantoms):
    inputs = {"image": [str(phantoms["P1"])], "outline": [str(phantoms["outline"])]}
    (row,) = mlflow.pyfunc.load_model(str(stored / "mlflow_model")).predict(inputs).to_dict("records")
    assert (row["right_volume_ml"], row["left_volume_ml"]) == pytest.approx(FOREST_VOLUMES_ML, abs=0.3)


@pytest.mark.parametrize("request_key", ["inputs", "instances"])
def test_logged_mlflow_model_serves_same_volumes(stored, phantoms, request_key):
    client = TestClient(scoring_server.init(mlflow.pyfunc.load_model(str(stored / "mlflow_model"))))
    rows = [{"image": str(phantoms["P1"]), "outline": str(phantoms["outline"])}]
    (row,) = client.post("/invocations", json={request_key: rows}).json()["predictions"]
    assert (row["right_volume_ml"], row["left_volume_ml"]) == pytest.approx(FOREST_VOLUMES_ML, abs=0.3)
