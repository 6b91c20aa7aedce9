"""Train and evaluate each cross-validation fold sequentially."""

from pathlib import Path
from typing import Any

import ignite.distributed as idist
from monai.bundle import ConfigWorkflow

from renalkit.cohort.data_list import read_data_list
from renalkit.cohort.metrics import METRICS, SCORED_ORGANS, SCORED_PARTS
from renalkit.tables.table import read_table
from renalkit.threads import release_freed_memory
from renalkit.utils.atomic_io import compute_content_digest, write_json
from renalkit.utils.bundle_paths import get_bundle_root
from renalkit.utils.errors import require
from renalkit.utils.text_io import read_json
from renalkit.version import __version__
from renalkit.workflow.case_handlers import SCORES_NAME, report_scores
from renalkit.workflow.cohorts import resolve_data_list
from renalkit.workflow.monai_patches import run_checked
from renalkit.workflow.settings import PATH_SETTINGS, Settings
from renalkit.workflow.tracking import Tracker

SHARED_SETTINGS = ("dataset_dir", "kidney_values", "folds", "share_cases")  # of each fold's training and evaluation
TRAINING_SIMULATION_SEED = 1  # equals `simulation_seed` in the training configs
NUMERIC_COLUMNS = (*METRICS, *SCORED_PARTS, *SCORED_ORGANS, "volume_ml", "label_ml", "confidence")


def run_job(config_file: Path, job: str, **settings: Any) -> Any:
    """Run `job` in this process, as `python -m monai.bundle run JOB` does, and return its result."""
    directory = get_bundle_root() / "configs"
    metadata_path, logging_path = str(directory / "metadata.json"), str(directory / "logging.conf")
    workflow = ConfigWorkflow(str(config_file), metadata_path, logging_path, run_id=job, **settings)
    workflow.initialize()
    return run_checked(workflow)[0]


def cross_validate(settings: Settings, evaluation_config: str, tracker: Tracker, output_dir: Path) -> None:
    """Train and evaluate each fold in `output_dir`/fold_K, then write the pooled scores to `output_dir`.

    A rerun skips the folds that were completed with the same files and settings.

    Args:
        settings: The training settings, applied to every fold.
        evaluation_config: The file name of the evaluation config, resolved against the training config's directory and
            then the bundle's.
        tracker: The MLflow tracker. Each fold's runs are nested in one parent run.
        output_dir: The directory of the results.
    """
    values = settings.values
    require(values["fold"] is None, "fold", values["fold"], "left out: cross-validation runs every fold")
    simulation_arguments = (values["simulate"], values["simulated_cases"], TRAINING_SIMULATION_SEED)
    data_list = resolve_data_list(values["data_list"], output_dir, *simulation_arguments)
    shared_settings = {name: values[name] for name in SHARED_SETTINGS} | {"data_list": data_list}
    evaluation_path = settings.config_directory / evaluation_config
    if not evaluation_path.is_file():
        evaluation_path = get_bundle_root() / "configs" / evaluation_config
    require(evaluation_path.is_file(), "evaluation_config", evaluation_config, f"a file in {settings.config_directory}")
    training_config_path = output_dir / "training_config.json"
    with idist.one_rank_first():
        write_json(training_config_path, settings.config | dict.fromkeys(settings.config.keys() & set(PATH_SETTINGS)))
    paths = {name: values.get(name) for name in PATH_SETTINGS if name in settings.config}
    paths |= {"cache_dir": paths["cache_dir"] or output_dir / "cache"} if "cache_dir" in paths else {}
    job_digest = _compute_job_digest(settings, data_list, evaluation_path)
    rows: list[dict[str, Any]] = []
    with tracker.start_run("cross-validation"):
        for fold in range(values["folds"]):
            print(f"Fold {fold} of 0 to {values['folds'] - 1}")
            fold_directory = output_dir / f"fold_{fold}"
            fold_settings = shared_settings | {"fold": fold, "output_dir": fold_directory, "tracker": tracker}
            marker, scores_path = fold_directory / "finished.json", fold_directory / SCORES_NAME
            if not (marker.is_file() and read_json(marker) == job_digest and scores_path.is_file()):
                marker.unlink(missing_ok=True)
                model = run_job(training_config_path, "training", **(paths | fold_settings))
                release_freed_memory()
                idist.barrier()
                run_job(evaluation_path, "evaluation", **fold_settings, model=model)
                if idist.get_rank() == 0:
                    write_json(marker, job_digest)
            for row in read_table(scores_path, ["case"]) if idist.get_rank() == 0 else []:
                rows.append({**row.cells, **{name: row.get_number(name) for name in NUMERIC_COLUMNS}})
        if idist.get_rank() == 0:
            report_scores(rows, output_dir, tracker)


def _compute_job_digest(settings: Settings, data_list: Path, evaluation_path: Path) -> str:
    """Return a digest of the input files, the settings, the initial model and the renalkit version."""
    cases, initial_model = read_data_list(data_list, settings.values["dataset_dir"]), settings.values["model"]
    files = [data_list, evaluation_path, initial_model]
    for case in cases:
        files += [*case.list_image_files(), *case.list_label_files(), *case.list_outline_files()]
    files = [path for path in files if path and path.exists()]
    config = sorted(settings.get_config_without_paths().items())
    return compute_content_digest(files, config, initial_model, __version__)
