"""Selection of the cases that a workflow processes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ignite.distributed as idist

from renalkit.cohort.data_list import Case, read_data_list
from renalkit.cohort.folds import evaluation_cases
from renalkit.cohort.results import CohortResults
from renalkit.cohort.synthetic_dataset import LIST_NAME, write_abdomen_cohort, write_ct_cohort, write_dce_cohort
from renalkit.options.case import Options
from renalkit.options.groups import GfrParameters
from renalkit.pipeline.model_base import Model
from renalkit.utils.errors import InputError, require
from renalkit.workflow.settings import Settings

SIMULATED_KIDNEY_RANGE_ML = (200, 2500)
SIMULATED_COHORT_WRITERS: dict[str, Callable[..., Path]] = {
    "ct": partial(write_ct_cohort, kidney_ml=SIMULATED_KIDNEY_RANGE_ML, normal_probability=0.5),
    "dce": write_dce_cohort,
    "mri": partial(write_abdomen_cohort, kidney_ml=SIMULATED_KIDNEY_RANGE_ML),
}


def open_cohort(
    data_list: Path | None,
    dataset_dir: Path | None,
    kidney_values: Any,
    output_dir: Path,
    simulate: str,
    simulated_cases: int,
    simulation_seed: int,
) -> list[Case]:
    """Return the cases of `data_list` or, if it is None, of a simulated cohort cached under `output_dir`.

    Args:
        data_list: A CSV or Decathlon JSON file.
        dataset_dir: The base directory of relative paths in `data_list`. None uses the directory of that file.
        kidney_values: The label values of the right and left kidneys, if the labels contain other organs.
        output_dir: The parent directory of the simulated cohort.
        simulate: The type of scan to simulate: "ct", "dce" or "mri".
        simulated_cases: The number of cases to simulate.
        simulation_seed: The seed of the simulation. The shipped models were trained on seeds 1 and 2, so an evaluation
            cohort needs a different one.
    """
    if data_list is None and dataset_dir is not None:
        raise InputError(f"{dataset_dir}: give --data_list too. `renalkit data-list` creates one from a directory.")
    data_list_path = resolve_data_list(data_list, output_dir, simulate, simulated_cases, simulation_seed)
    return read_data_list(data_list_path, dataset_dir, kidney_values)


def resolve_data_list(data_list: Path | None, output_dir: Path, simulate: str, case_count: int, seed: int) -> Path:
    """Return `data_list` or, if it is None, the data list of a simulated cohort, which is generated if absent.

    Args:
        data_list: A CSV or Decathlon JSON file.
        output_dir: The parent directory of the simulated cohort.
        simulate: The type of scan to simulate: "ct", "dce" or "mri".
        case_count: The number of cases to simulate.
        seed: The seed of the simulation.
    """
    if data_list is not None:
        return data_list
    require(simulate in SIMULATED_COHORT_WRITERS, "simulate", simulate, "ct, dce or mri")
    cohort_directory = Path(output_dir, f"simulated_{simulate}_{seed}_{case_count}")
    with idist.one_rank_first():
        if not (cohort_directory / LIST_NAME).is_file():
            print(f"No --data_list was given, so {case_count} simulated cases are used.")
            SIMULATED_COHORT_WRITERS[simulate](cohort_directory, case_count, seed)
    return cohort_directory / LIST_NAME


def fold_or_all(cases: list[Case], fold: int | None, folds: int) -> list[Case]:
    """Return the evaluation cases of `fold`, or all `cases` if `fold` is None."""
    return cases if fold is None else evaluation_cases(cases, fold, folds)


def cohort_results(
    output_dir: Path, model: Model, settings: Settings, data_list: Path | None, **options: Any
) -> CohortResults:
    """Return the result store of an inference run.

    A rerun skips a case only if the model and the config's processing settings are also unchanged.

    Args:
        output_dir: The directory of the results.
        model: The model that segments the cases.
        settings: The run's settings.
        data_list: The run's data list, or None for a simulated cohort.
        **options: Overrides of the default `Options`. GFR options may also be among the `settings`.
    """
    ignored_names = ("fold", "folds", "share_cases", "device")
    config = {name: value for name, value in settings.get_config_without_paths().items() if name not in ignored_names}
    case_options = Options().merge(**{name: settings.values.get(name) for name in GfrParameters.get_fields()} | options)
    return CohortResults(output_dir, [*model.digests, repr(config)], case_options, data_list)
