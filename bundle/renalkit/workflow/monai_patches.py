"""Patches that integrate `python -m monai.bundle run` with renalkit.

MONAI silently accepts unknown settings, and gives a config no access to its parser or to the errors of its run. The
command also cannot select a subclass of `ConfigWorkflow`. This module therefore wraps `ConfigWorkflow.run`, only for
configs that declare renalkit's `Settings`. It also wraps `ConfigWorkflow._get_property`, because `monai.bundle.load`
does not pass the bundle directory to a config.
"""

import re
import sys
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

from renalkit.utils.bundle_paths import get_bundle_root
from renalkit.utils.errors import InputError, escape_unencodable_output, find_input_error
from renalkit.workflow.settings import SETTINGS_ENTRY

JSON_NETWORK_ENTRY = {"_target_": "renalkit.workflow.open_networks", "root": "@bundle_root"}  # Marks our JSON configs.
_monai_run = ConfigWorkflow.run
_monai_get_property = ConfigWorkflow._get_property


class InputErrorExit(InputError, SystemExit):
    """An `InputError` that, if uncaught, exits with status 2 and no traceback."""


def run_checked(workflow: ConfigWorkflow) -> Any:
    """Validate the settings of `workflow`, then run it."""
    escape_unencodable_output()
    workflow.parser.get_parsed_content("settings").check(workflow)
    return _monai_run(workflow)


def _run_workflow(workflow: ConfigWorkflow) -> Any:
    if workflow.parser.config.get("settings") != SETTINGS_ENTRY:
        return _monai_run(workflow)
    try:
        return run_checked(workflow)
    except Exception as error:
        input_error = find_input_error(error) or _find_argument_error(error.__cause__)
        if input_error is None:
            raise
        print(f"error: {input_error}", file=sys.stderr)
        exit_error = InputErrorExit(str(input_error))
        exit_error.code = 2
        raise exit_error from input_error


def _get_workflow_property(workflow: ConfigWorkflow, name: str, property: dict[str, Any]) -> Any:
    config, root = workflow.parser.config, Path(workflow.config_root_path).resolve().parent
    lacks_root = config.get("network_def") == JSON_NETWORK_ENTRY and config.get("bundle_root") is None
    if lacks_root and (root / "models").is_dir():
        workflow.parser["bundle_root"] = str(root)
        workflow.parser.parse(reset=True)
    return _monai_get_property(workflow, name, property)


def _find_argument_error(error: BaseException | None) -> InputError | None:
    """Return an `InputError` if `error` or one of its causes reports an unexpected or missing argument."""
    if isinstance(error, TypeError) and re.search("unexpected keyword argument|required positional arg", str(error)):
        return InputError(f"{error}. Check its spelling in the config.")
    return error and _find_argument_error(error.__cause__)  # type: ignore[return-value]


def parsed_config(name: str, root: Path | None) -> ConfigParser:
    """Return a parser for the bundle's YAML config `name`, for MONAI tools that find only JSON configs."""
    parser = ConfigParser()
    parser.read_config(Path(root or get_bundle_root()) / "configs" / name)
    parser["bundle_root"] = root
    return parser


ConfigWorkflow.run, ConfigWorkflow._get_property = _run_workflow, _get_workflow_property
