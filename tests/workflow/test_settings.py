"""Every config uses its settings, and a run rejects unknown ones."""

import json
import re

import pytest
from monai.bundle import ConfigParser, ConfigWorkflow

from renalkit import InputError
from renalkit.workflow import Settings
from tests.helpers import ROOT
from tests.support.bundle_runner import get_config_paths

# The entries in which the configs of one job may differ between models.
MODEL_SPECIFIC_NAMES = {
    "output_dir",
    "model",
    "localiser_model",
    "outlines",
    "simulate",
    "opened",
    "preprocessing",
    "inferer",
}


def check_settings(config_paths, job="inference", **overrides):
    workflow = ConfigWorkflow(config_paths, str(ROOT / "configs" / "metadata.json"), False, run_id=job, **overrides)
    workflow.parser.parse()
    Settings().check(workflow)


def write_config(path, config):
    path.write_text(json.dumps(config))
    return str(path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"foldss": 3}, "Did you mean --folds"),
        ({"haematocrt": 0.4}, "Did you mean --haematocrit"),
        ({"inferrer": "$1"}, "Did you mean --inferer"),
        ({"seed": 0}, "no setting --seed"),
        # With this name, the run has every name of inference_forest.yaml.
        ({"localiser_model": "localiser.onnx"}, "no setting --localiser_model"),
    ],
)
def test_check_rejects_unreferenced_override(overrides, message):
    with pytest.raises(InputError, match=message):
        check_settings(get_config_paths("inference"), **overrides)


def test_check_accepts_option_referenced_entry_and_additional_job():
    overrides = {"haematocrit": 0.4, "case_count": 3, "simulated_cases": "@case_count", "export": "$print(1)"}
    check_settings(get_config_paths("inference"), **overrides)


@pytest.mark.parametrize("order", [sorted, reversed])
def test_check_is_independent_of_entry_order(tmp_path, order):
    config = ConfigParser.load_config_files(get_config_paths("inference"))
    path = write_config(tmp_path / "base.json", {name: config[name] for name in order(config) if name != "finalize"})
    (tmp_path / "invalid.yaml").write_text("settings: {_target_: renalkit.workflow.Settings")
    # The overlay leaves simulate and simulated_cases unreferenced.
    overlay_path = write_config(tmp_path / "overlay.json", {"cohort": [], "simulate": "ct"})
    check_settings([path, overlay_path])
    with pytest.raises(InputError, match="Did you mean --simulate\\?"):
        check_settings([path, overlay_path, write_config(tmp_path / "misspelt.json", {"simulat": "ct"})])


def test_check_accepts_unreferenced_default_that_only_its_config_declares():
    check_settings(get_config_paths("evaluate_abdomen"), "evaluation", **{"preprocessing::transforms": []})


@pytest.mark.parametrize("stem", ["inference", "evaluate"])
def test_configs_of_one_job_share_every_other_entry(stem):
    """MONAI cannot include one config in another, as docs/architecture.md explains, so the copies must stay equal."""
    configs = [
        ConfigParser.load_config_files(path) for path in get_config_paths(stem, f"{stem}_abdomen", f"{stem}_forest")
    ]
    for config in configs:
        del config["evaluator"]["name"]
    first, *others = ({name: config[name] for name in config.keys() - MODEL_SPECIFIC_NAMES} for config in configs)
    assert others == [first, first]


def test_monai_file_macro_needs_working_directory_and_rejects_nested_override(tmp_path, monkeypatch):
    """If MONAI lifts these limits, the inference and evaluation configs can share a file."""
    write_config(tmp_path / "common.json", {"inferer": {"overlap": 1}})
    path = write_config(tmp_path / "job.json", {"inferer": "%common.json::inferer"})
    metadata_path = str(ROOT / "configs" / "metadata.json")
    with pytest.raises(FileNotFoundError, match=r"common\.json"):
        ConfigWorkflow(path, metadata_path).initialize()
    monkeypatch.chdir(tmp_path)
    ConfigWorkflow(path, metadata_path).initialize()
    with pytest.raises(ValueError, match="overlap"):
        ConfigWorkflow(path, metadata_path, **{"inferer::overlap": 2})


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_config_has_no_unused_settings_and_early_stopping_is_reachable(path):
    file_config = ConfigParser.load_config_file(str(path))
    base_paths = (
        [] if "settings" in file_config else get_config_paths("train_forest" if "forest" in path.stem else "train")
    )
    config = ConfigParser.load_config_files([*base_paths, str(path)])
    used_keys = [
        name for name in config if re.search(rf"@{name}\b", str(config)) or (base_paths and config[name] is None)
    ]
    assert config.keys() - used_keys <= {
        "run",
        "cross_validation",
        "initialize",
        "finalize",
        *(["stage"] if base_paths else []),
    }
    assert (config.get("patience_epochs") or 0) < config.get("epochs", config.get("refiner_steps", 100) / 50)
