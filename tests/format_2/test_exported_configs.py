"""Configs that release 0.2.0 exported, run with today's package."""

import inspect
import pydoc

import monai.bundle
import numpy as np
import pytest
from monai.bundle import ConfigParser

import renalkit
from tests.helpers import ROOT, load_voxels
from tests.support.bundle_runner import read_csv_rows


@pytest.fixture(autouse=True)
def _share_mlflow_store(tmp_path_factory, monkeypatch):
    """Use one store for the module, because MLflow takes seconds to create each."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path_factory.getbasetemp() / 'format_2.db'}")


def iter_components(entry):
    if isinstance(entry, dict):
        if str(entry.get("_target_")).startswith("renalkit."):
            yield entry
        entry = list(entry.values())
    for child in entry if isinstance(entry, list) else ():
        yield from iter_components(child)


def test_every_target_accepts_its_arguments(stored):
    configs = [ConfigParser.load_config_file(str(path)) for path in (stored / "configs").glob("*.yaml")]
    components = list(iter_components(configs))
    assert len(components) > 100
    for component in components:
        target = pydoc.locate(component["_target_"])
        assert target is not None, component["_target_"]
        inspect.signature(target).bind_partial(**{key: None for key in component if not key.startswith("_")})


def run_stored_config(stored, job, name, directory, cells, **settings):
    (directory / "list.csv").write_text(f"case,{','.join(cells)}\none,{','.join(map(str, cells.values()))}\n")
    monai.bundle.run(
        job,
        config_file=str(stored / "configs" / f"{name}.yaml"),
        meta_file=str(stored / "configs" / "metadata.json"),
        bundle_root=str(ROOT),
        data_list=directory / "list.csv",
        output_dir=directory / "out",
        **settings,
    )


def test_dce_inference_matches_python(stored, tmp_path, files, dce_result):
    run_stored_config(stored, "inference", "inference", tmp_path, {"image": files["dce"]}, device="cpu")
    assert np.array_equal(load_voxels(tmp_path / "out" / "one" / "kidneys.nii.gz"), dce_result.mask.voxels)


def test_abdomen_inference_matches_python(stored, phantoms, tmp_path):
    scan_path = phantoms["P1"]
    run_stored_config(stored, "inference", "inference_abdomen", tmp_path, {"image": scan_path}, device="cpu")
    mask = load_voxels(tmp_path / "out" / "one" / "kidneys.nii.gz")
    assert mask.any() and np.array_equal(mask, renalkit.segment(scan_path).mask.voxels)


def test_forest_inference_gives_same_volume(stored, phantoms, tmp_path):
    cells = {"image": phantoms["P1"], "outline": phantoms["outline"]}
    model_path = stored / "mlflow_model" / "forest.safetensors"
    run_stored_config(stored, "inference", "inference_forest", tmp_path, cells, model=model_path)
    (row,) = read_csv_rows(tmp_path / "out" / "summary.csv")
    assert float(row["total_volume_ml"]) == pytest.approx(316.32, abs=0.5)


def test_misspelt_setting_is_rejected(stored, phantoms, tmp_path):
    with pytest.raises(renalkit.InputError, match="Did you mean --folds"):
        run_stored_config(stored, "inference", "inference", tmp_path, {"image": phantoms["dce"]}, foldss=3)


def test_forest_training_writes_model(stored, phantoms, tmp_path):
    cells = {"image": phantoms["P1"], "label": phantoms["label"]}
    settings = {"patches": 2, "trees": 2, "samples_per_tree": 1000, "refine": False}
    run_stored_config(stored, "training", "train_forest", tmp_path, cells, **settings)
    assert renalkit.open_model(tmp_path / "out" / "forest.safetensors").card.method == "forest"
