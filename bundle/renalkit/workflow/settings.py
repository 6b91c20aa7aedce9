"""Validation and type conversion of a bundle run's settings."""

import copy
import difflib
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import torch
from monai.bundle import ConfigComponent, ConfigParser, ConfigWorkflow
from pydantic import BeforeValidator, Field, ValidationInfo

from renalkit.options.groups import GfrParameters
from renalkit.options.validation import OptionGroup, define_options, has_type
from renalkit.utils.bundle_paths import get_bundle_root
from renalkit.utils.errors import InputError, require


def _parse_path(value: Any, info: ValidationInfo) -> Path:
    # The command line has already parsed a value such as 2024_01 as a number, so the original text is lost.
    allowed = "a path. Start one that looks like a number with ./"
    require(isinstance(value, str | Path), str(info.field_name), value, allowed)
    # MONAI has replaced each "#" in a string with its "::" separator.
    return Path(value.replace("::", "#") if isinstance(value, str) else value).expanduser()


PathSetting = Annotated[Path | None, BeforeValidator(_parse_path)]
Count = Annotated[int | None, Field(ge=1, le=10**6)]


@define_options
class TypedSettings(OptionGroup):
    """The type and limits of each config setting that has any. The configs hold the defaults and the descriptions."""

    data_list: PathSetting = None
    anatomy: PathSetting = None
    curves: PathSetting = None
    dataset_dir: PathSetting = None
    output_dir: PathSetting = None
    cache_dir: PathSetting = None
    model: PathSetting = None
    localiser_model: PathSetting = None
    bundle_root: PathSetting = None
    anchor_to_outline: bool | None = None
    decay_learning_rate: bool | None = None
    compartments: bool | None = None
    geodesic: bool | None = None
    keep_trees: bool | None = None
    mixed_precision: bool | None = None
    refine: bool | None = None
    share_cases: bool | None = None
    seed: Annotated[int | None, Field(ge=0, le=2**31)] = None
    fold: Annotated[int | None, Field(ge=0, le=99)] = None
    folds: Annotated[int | None, Field(ge=2, le=100)] = None
    epochs: Count = None
    localiser_epochs: Count = None
    patience_epochs: Count = None
    val_interval: Count = None
    steps_per_epoch: Count = None
    refiner_steps: Annotated[int | None, Field(ge=1, le=10**7)] = None
    batch_size: Annotated[int | None, Field(ge=1, le=4096)] = None
    workers: Annotated[int | None, Field(ge=0, le=256)] = None
    patches: Annotated[int | None, Field(ge=0, le=10**5)] = None
    simulated_cases: Annotated[int | None, Field(ge=2, le=10**4)] = None
    learning_rate: Annotated[float | None, Field(ge=0, le=1000)] = None
    localiser_fill_mm: Annotated[float | None, Field(ge=0, le=1000)] = None


PATH_SETTINGS = tuple(name for name, setting in TypedSettings.get_fields().items() if has_type(setting, Path))
SETTINGS_ENTRY = {"_target_": "renalkit.workflow.Settings"}  # Identifies a renalkit config.
JOB_NAMES = ("training", "inference", "evaluation", "cross_validation", "run")
# Entries that MONAI or this module reads by name, and that therefore need no reference.
RESERVED_NAMES = (*JOB_NAMES, "initialize", "finalize", "imports", "settings", "device", "save_execute_config")
STAGE_SECTIONS = ("locate", "train")  # Those of the localiser and the segmenter.


@dataclass
class Settings:
    """The settings of a run, populated by `check`.

    Attributes:
        values: The top-level scalar settings, converted to their types.
        config: The whole unresolved config, updated with `values`.
        config_directory: The directory of the config file.
    """

    values: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    config_directory: Path = field(default_factory=lambda: get_bundle_root() / "configs")
    _parser: ConfigParser = field(default_factory=ConfigParser)

    def check(self, workflow: ConfigWorkflow) -> None:
        """Reject unknown or invalid settings in `workflow`, and pass the converted values to its parser."""
        self._parser, self.config_directory = workflow.parser, Path(workflow.config_root_path).resolve()
        config = {name: value for name, value in self._parser.config.items() if name != "_meta_"}
        _require_known_settings(config, workflow.run_id, self.config_directory)
        if not isinstance(config.get("tracker", {}), dict):
            del config["tracker"]  # Cross-validation passes its `Tracker` instance to each fold.
        self.values = {
            name: _parse_setting(name, value)
            for name, value in config.items()
            if not isinstance(value, dict | list) and not str(value).startswith(("$", "@"))
        }
        if self.values.get("bundle_root") is None:
            root = self.config_directory.parent
            self.values["bundle_root"] = root if (root / "models").is_dir() else get_bundle_root()
        self._parser.ref_resolver.resolved_content.update(self.values)
        self.config = copy.deepcopy(config) | self.values

    def get_config_without_paths(self) -> dict[str, Any]:
        return {name: value for name, value in self.config.items() if name not in PATH_SETTINGS}

    def find_entry(self, component: object) -> dict[str, Any] | None:
        """Return the config entry that built `component`, with resolved references and a fully qualified `_target_`."""
        resolver, component_class = self._parser.ref_resolver, type(component)
        for name, item in resolver.items.items():
            if isinstance(item, ConfigComponent) and resolver.resolved_content.get(name) is component:
                return {"_target_": f"{component_class.__module__}.{component_class.__name__}", **item.resolve_args()}
        return None


def _require_known_settings(config: dict[str, Any], job: str, config_directory: Path) -> None:
    """Raise `InputError` if `config` lacks `job`, or has an entry that nothing references.

    An overlay may leave entries of the base config unreferenced. Such an entry is accepted if every possible base
    config declares it, or if it has its default value in one of them.
    """
    if job not in config:
        jobs = ", ".join(name for name in JOB_NAMES if name in config)
        raise InputError(f"This config has no job {job!r}. Run one of: {jobs}.")
    if "tracking_uri" in config:
        raise InputError("Every run is logged to MLflow already. Leave --tracking out, and set MLFLOW_TRACKING_URI.")
    # `cohort_results` reads the GFR options from the settings, so a config that has `results` need not list them.
    option_names = GfrParameters.get_fields().keys() if "results" in config else set()
    # An overlay may omit a whole stage, which leaves its trainer unreferenced.
    exempt_names = {job, *RESERVED_NAMES, *option_names, *(f"{stage}::trainer" for stage in STAGE_SECTIONS)}
    entries = {f"{stage}::{name}": value for stage in STAGE_SECTIONS for name, value in config.get(stage, {}).items()}
    config_text = str(config).replace("#", "::")
    unused = {
        name: value
        for name, value in (config | entries).items()
        if not (value is None or name in exempt_names or re.search(rf"[@%]{re.escape(name)}\b", config_text))
    }
    bases = _find_base_configs(config, config_directory) if unused else []
    for name, value in unused.items():
        if (bases and all(name in base for base in bases)) or any(base.get(name) == value for base in bases):
            continue
        known_names = (config.keys() - unused.keys()).union(option_names, *bases) - {name}
        matches = difflib.get_close_matches(name, known_names, 1) if name in config else []
        # An expression whose name resembles no setting is an additional job, for a different run.
        if matches or not str(value).startswith("$"):
            hint = f"Did you mean --{matches[0]}?" if matches else "Nothing in the config uses it."
            raise InputError(f"There is no setting --{name}. {hint}")


def _find_base_configs(config: dict[str, Any], directory: Path) -> list[dict[str, Any]]:
    """Return the renalkit configs in `directory` whose top-level names are all in `config`.

    MONAI retains only the directory of a run's first config file. Merging removes no name, so that file is among these.
    """
    candidates = []
    for path in directory.iterdir():
        with suppress(Exception):  # An unrelated file may be unreadable or invalid.
            if path.suffix.lower()[1:] in ConfigParser.suffixes and SETTINGS_ENTRY["_target_"] in path.read_text():
                candidates.append(ConfigParser.load_config_files(str(path)))
    return [base for base in candidates if base.get("settings") == SETTINGS_ENTRY and base.keys() <= config.keys()]


def _parse_setting(name: str, value: Any) -> Any:
    """Validate `value` and convert it to the type of the setting `name`."""
    if value is None or str(value).lower() in ("null", "none"):
        return None
    if name in TypedSettings.get_fields():
        return getattr(TypedSettings(**{name: value}), name)
    if name == "device":
        require(not str(value).startswith("cuda") or torch.cuda.is_available(), name, value, "cpu: there is no CUDA")
    return {"true": True, "false": False}.get(str(value).lower(), value)
