"""MLflow's tools accept a logged model."""

import base64
import gzip
import json
import os
import subprocess
import sys
import zipfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import mlflow
import nibabel
import numpy as np
import pandas
import pytest
import yaml
from fastapi.testclient import TestClient
from mlflow.pyfunc import scoring_server
from packaging.utils import parse_wheel_filename
from packaging.version import Version

import renalkit
from renalkit.cli.main import main
from renalkit.model_io.mlflow_flavor import write_mlflow_model
from renalkit.model_io.serialization import read_model_file, write_model_file
from tests.helpers import ROOT
from tests.support.analytic_phantom import write_phantoms
from tests.support.bundle_runner import list_logged_runs, run_bundle
from tests.support.config_overrides import write_single_case_list

# Small models that were trained on the phantom.
MODEL_DIRECTORY = ROOT / "tests" / "format_1" / "models"
FOREST_PATH = MODEL_DIRECTORY / "forest.safetensors"


def log_model(model_path, output_directory):
    output_directory.mkdir(exist_ok=True)
    write_mlflow_model(model_path, output_directory, mlflow.models.Model())
    return output_directory


def read_requirements(model_directory):
    return (model_directory / "requirements.txt").read_text().splitlines()


def post_request(client, **request):
    """Return the predictions for a request. The response must be strict JSON, which has no NaN."""
    response = client.post("/invocations", **request)
    assert response.status_code == 200, response.text
    return json.loads(response.text, parse_constant=pytest.fail)["predictions"]


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    return {name: str(path) for name, path in write_phantoms(tmp_path_factory.mktemp("phantoms")).items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return mlflow.pyfunc.load_model(str(log_model(FOREST_PATH, tmp_path_factory.mktemp("model"))))


@pytest.fixture(scope="module")
def client(model):
    return TestClient(scoring_server.init(model))


@pytest.fixture(scope="module")
def expected(phantoms):
    return renalkit.segment(phantoms["P1"], model=FOREST_PATH)


@pytest.fixture
def _reuse_segmentation(model, expected, monkeypatch):
    """Skip the forest in tests of request formats. The scan and the options are still read and validated."""
    monkeypatch.setattr(type(model.get_raw_model()), "segment", lambda *arguments: expected.segmentation)


def test_trained_model_loads_as_mlflow_model(tmp_path, phantoms, monkeypatch):
    image, outline = phantoms["P1"], phantoms["outline"]
    (tmp_path / "cases.csv").write_text(f"image,label\n{image},{phantoms['label']}\n")
    settings = {"patches": 2, "trees": 2, "samples_per_tree": 1000, "refine": False}
    run_bundle("training", "train_forest", data_list=tmp_path / "cases.csv", output_dir=tmp_path, **settings)
    model_uri = f"runs:/{list_logged_runs(tmp_path / 'mlflow.db')[1][0].info.run_id}/model"
    with pytest.raises(renalkit.InputError, match="Set MLFLOW_TRACKING_URI"):
        renalkit.open_model(model_uri)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    report = renalkit.segment(image, outline=outline, model=tmp_path / "forest.safetensors").report
    volume_ml, logged_model = report["total_volume_ml"], mlflow.pyfunc.load_model(model_uri)
    table = pandas.DataFrame({"image": [image], "outline": [outline], "height_m": [2]})
    (row,) = logged_model.predict(table).to_dict("records")
    assert (row["total_volume_ml"], row["httkv_ml_m"]) == pytest.approx((volume_ml, volume_ml / 2), abs=0.01)
    named_predictions = logged_model.predict({"case": ["one"], **table.to_dict("list")})
    assert named_predictions[["case", "total_volume_ml"]].values.tolist() == [["one", row["total_volume_ml"]]]
    mlflow.register_model(model_uri, "kidneys")
    for uri in (model_uri, "models:/kidneys/1"):
        assert main(["segment", image, "--outline", outline, "--model", uri, "--out", str(tmp_path / "out")]) == 0
        assert json.loads((tmp_path / "out" / "report.json").read_text())["model"] == report["model"]
    run_bundle("inference", "inference_forest", model="models:/kidneys/1", **write_single_case_list(tmp_path, image))
    with pytest.raises(renalkit.InputError, match="no renalkit model there"):
        renalkit.open_model("models:/kidneys/2")


@pytest.mark.parametrize(
    "make_request",
    [
        lambda paths: {"json": {"inputs": paths}},
        lambda paths: {"json": {"inputs": {"image": paths, "age_years": [40, None]}}},
        lambda paths: {"json": {"inputs": [{"image": paths[0], "age_years": 40}, {"image": paths[1]}]}},
        lambda paths: {"json": {"instances": paths}},
        lambda paths: {"json": {"instances": [{"image": path, "height_m": 2, "out": None} for path in paths]}},
        lambda paths: {"json": {"dataframe_records": [{"image": paths[0]}, {"image": paths[1], "typical": True}]}},
        lambda paths: {"json": {"dataframe_split": {"columns": ["image"], "data": [[path] for path in paths]}}},
        lambda paths: {"content": "image,out\n{},\n{},\n".format(*paths), "headers": {"content-type": "text/csv"}},
    ],
    ids=["inputs paths", "inputs columns", "inputs rows", "instances paths", "instances", "records", "split", "csv"],
)
@pytest.mark.usefixtures("_reuse_segmentation")
def test_server_returns_mask_and_reports_missing_file_by_row(client, phantoms, expected, make_request):
    failed_row, row = post_request(client, **make_request(["absent.nii", phantoms["P1"]]))
    assert (failed_row["status"], failed_row["mask"], failed_row["total_volume_ml"]) == ("failed", None, None)
    assert "absent.nii: no such file" in failed_row["error"]
    assert (row["status"], row["error"], row["total_volume_ml"]) == ("ok", None, expected.report["total_volume_ml"])
    mask = nibabel.Nifti1Image.from_bytes(gzip.decompress(base64.b64decode(row["mask"])))
    assert np.array_equal(mask.dataobj, expected.mask.voxels)
    assert np.array_equal(mask.affine, nibabel.load(phantoms["P1"]).affine)


@pytest.mark.parametrize(
    "make_data",
    [
        lambda path: path,
        lambda path: [Path(path)],
        lambda path: pandas.Series([path]),
        lambda path: {"image": path},
        lambda path: {"image": [path], "case": ["one"]},
        lambda path: [{"image": nibabel.load(path)}],
    ],
    ids=["path", "list", "series", "row", "columns", "in-memory image"],
)
@pytest.mark.usefixtures("_reuse_segmentation")
def test_predict_accepts_python_containers(model, phantoms, expected, make_data):
    predictions = model.predict(make_data(phantoms["P1"]))
    assert predictions["total_volume_ml"].tolist() == [expected.report["total_volume_ml"]]
    assert set(model.metadata.get_output_schema().input_names()) <= set(predictions)


def test_predict_reports_invalid_rows_and_writes_valid_row(model, phantoms, tmp_path):
    image = phantoms["P1"]
    rows = [{"case": "no image"}, {"image": image, "height_m": 180}, {"image": image, "out": tmp_path, "case": 7}]
    no_image, invalid_height, valid = model.predict(rows).to_dict("records")
    assert "image is None" in no_image["error"] and "height_m is 180" in invalid_height["error"]
    assert valid["mask"] == (tmp_path / "kidneys.nii.gz").read_bytes()


def test_environment_files_pin_dependencies_and_carry_forest_localiser(tmp_path):
    model_directory = log_model(FOREST_PATH, tmp_path)
    wheel_name, *pins = requirements = read_requirements(model_directory)
    assert parse_wheel_filename(Path(wheel_name).name)[:2] == ("renalkit", Version(renalkit.__version__))
    assert f"onnxruntime=={metadata.version('onnxruntime')}" in pins
    assert not any(pin.startswith(("renalkit", "torch", "monai")) for pin in pins)
    file_names = mlflow.models.Model.load(model_directory).flavors["python_function"]["env"]
    environments = {key: yaml.safe_load((model_directory / name).read_text()) for key, name in file_names.items()}
    assert environments["virtualenv"]["dependencies"] == ["-r requirements.txt"]
    assert {"pip": requirements} in environments["conda"]["dependencies"]
    names = zipfile.ZipFile(model_directory / wheel_name).namelist()
    assert [name for name in names if name.startswith("renalkit/models/")] == ["renalkit/models/ct_localiser.onnx"]
    assert "renalkit_disable_telemetry.pth" in names


def test_environment_has_monai_if_model_replays_monai_transform(tmp_path):
    content = read_model_file(MODEL_DIRECTORY / "model.pt")
    step = {"_target_": "MonaiStep", "name": "monai.transforms.intensity.dictionary.ScaleIntensityd", "settings": {}}
    recipe = content.recipe | {"segmenter": content.recipe["segmenter"] | {"after": [step]}}
    write_model_file(tmp_path / "model.safetensors", replace(content, recipe=recipe))
    requirements = read_requirements(log_model(tmp_path / "model.safetensors", tmp_path / "logged"))
    assert {"torch", "monai"} <= {requirement.partition("==")[0] for requirement in requirements}


def test_wheel_segments_without_installed_renalkit_or_torch(tmp_path, phantoms):
    model_directory = log_model(ROOT / "models" / "abdomen.safetensors", tmp_path / "model")
    zipfile.ZipFile(model_directory / read_requirements(model_directory)[0]).extractall(tmp_path / "site")
    script = """
import sys, mlflow.pyfunc
status = mlflow.pyfunc.load_model("model").predict(sys.argv[1])["status"][0]
print(status, "torch" in sys.modules, sys.modules["renalkit"].__file__)
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    command = [sys.executable, "-c", script, phantoms["P1"]]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output.strip() == f"ok False {tmp_path / 'site' / 'renalkit' / '__init__.py'}"
