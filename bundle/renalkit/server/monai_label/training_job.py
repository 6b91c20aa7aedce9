"""Bundle configs and arguments to fine-tune a served model, derived from its model card."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from renalkit.model_io.serialization import ModelCard
from renalkit.utils.bundle_paths import get_bundle_root
from renalkit.utils.errors import InputError, require_between
from renalkit.workflow.config_conversion import to_bundle_config

# Maximum of each setting that a request may override, provided that the model's config defines it.
MAX_SETTING_VALUES = {
    "epochs": 1000,
    "localiser_epochs": 1000,
    "steps_per_epoch": 1000,
    "patches": 400,
    "trees": 64,
    "samples_per_tree": 10**6,
}
IGNORED_PARAMS = {"client_id"}  # Accepted in a request, but not training settings.
# Suffixes of the config keys that a model file may override.
OVERLAY_KEY_SUFFIXES = ("_transforms", "_network", "detector", "search", "evidence", "_fill_mm", "keep_trees", "refine")
OVERLAY_NAME = "overlay.json"  # File in the run directory that stores those overrides.


@dataclass(frozen=True)
class TrainingJob:
    card: ModelCard

    @property
    def config_paths(self) -> list[Path]:
        return [get_bundle_root() / "configs" / Path(name).name for name in self.card.configs]

    @property
    def merged_config(self) -> dict[str, Any]:
        return ConfigParser.load_config_files(self.config_paths) if self.config_paths else {}

    @property
    def default_settings(self) -> dict[str, int]:
        return {name: value for name, value in self.merged_config.items() if name in MAX_SETTING_VALUES}

    @property
    def overlay(self) -> dict[str, Any]:
        overlay = {name: value for name, value in self.card.overlay.items() if name.endswith(OVERLAY_KEY_SUFFIXES)}
        return to_bundle_config(overlay)

    def parse_settings(self, params: dict[str, Any]) -> dict[str, int]:
        """Return the default settings overridden by `params`. Raise InputError for an unknown key or invalid value."""
        if not (defaults := self.default_settings):
            raise InputError(f"{self.card.file}: the model card lists no training config.")
        for name in params.keys() - defaults.keys() - IGNORED_PARAMS:
            raise InputError(f"Training setting {name[:40]!r} is not allowed in a request. Use: {', '.join(defaults)}.")
        settings = {name: params.get(name, default) for name, default in defaults.items()}
        for name, value in settings.items():
            require_between(name, value, 1, MAX_SETTING_VALUES[name], is_integer=True)
        return settings

    def get_output_model_path(self, run_dir: Path) -> Path:
        return run_dir / self.merged_config["output"]["name"]

    def build_run_arguments(self, run_dir: Path, data_list: Path, settings: dict[str, int]) -> list[dict[str, Any]]:
        """Return the arguments of three bundle runs: training, then evaluation of the current and the new model.

        Args:
            run_dir: Output directory of training. The evaluations write to its subdirectories `current` and `new`.
            data_list: CSV file of the training and test cases.
            settings: Config overrides, as returned by `parse_settings`.
        """
        evaluation_config = self.config_paths[0].with_name(self.merged_config["cross_validation"]["evaluation_config"])

        def build_arguments(run_id: str, configs: list[Path], model: Path | None, output_dir: Path) -> dict[str, Any]:
            paths = {"data_list": str(data_list), "model": str(model), "output_dir": str(output_dir)}
            return {"run_id": run_id, "config_file": [*map(str, configs)], **paths}

        training = build_arguments("training", [*self.config_paths, run_dir / OVERLAY_NAME], self.card.path, run_dir)
        return [
            training | settings | {"volume_of": self.card.volume_of},
            build_arguments("evaluation", [evaluation_config], self.card.path, run_dir / "current"),
            build_arguments("evaluation", [evaluation_config], self.get_output_model_path(run_dir), run_dir / "new"),
        ]
