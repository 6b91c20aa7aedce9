"""Logging of runs to MLflow."""

import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ignite.distributed as idist
import mlflow.telemetry
import sqlalchemy
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelOutput, Metric, Param
from mlflow.models import Model as MlflowModel
from PIL import Image as PillowImage

from renalkit.cohort.data_list import Case
from renalkit.cohort.loading import compute_scan_digest
from renalkit.model_io.mlflow_flavor import write_mlflow_model
from renalkit.utils.atomic_io import compute_content_digest
from renalkit.utils.errors import InputError
from renalkit.version import __version__
from renalkit.workflow.settings import Settings

EXPERIMENT_NAME = "renalkit"
ROLE_TAG = "mlflow.data.context"

# If renalkit is not installed, its .pth file has not run, and `import monai` has created MLflow's telemetry client.
mlflow.telemetry.set_telemetry_client()


def get_store_uri(directory: Path) -> str:
    return sqlalchemy.URL.create("sqlite", database=str(directory / "mlflow.db")).render_as_string()


class Tracker:
    """Log to MLFLOW_TRACKING_URI or, if it is unset, to `output_dir`/mlflow.db. Only rank 0 logs.

    Images, paths and case names are sent to a remote store only if `share_cases` is true.
    """

    def __init__(self, settings: Settings, output_dir: Path, share_cases: bool = False) -> None:
        self._settings, self._output_dir = settings, Path(output_dir).resolve()
        self._uri = os.environ.get("MLFLOW_TRACKING_URI") or get_store_uri(self._output_dir)
        self._is_local = self._uri.startswith("sqlite:")
        self._logs_case_data = self._is_local or share_cases
        self._client: Any = None
        self._active_run_ids: list[str] = []

    @contextmanager
    def start_run(self, name: str, params: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Start a run called `name`, nested in any active run, and log the settings and the additional `params`."""
        if idist.get_rank() > 0:
            yield
            return
        tags = {"renalkit.version": __version__}
        tags |= {"mlflow.parentRunId": self._active_run_ids[-1]} if self._active_run_ids else {}
        experiment_id, status = self._get_or_create_experiment(), "FAILED"
        run_id = self._client.create_run(experiment_id, tags=tags, run_name=name).info.run_id
        self._active_run_ids.append(run_id)
        try:
            config = self._settings.config if self._logs_case_data else self._settings.get_config_without_paths()
            values = {key: value for key, value in self._settings.values.items() if key in config} | dict(params or {})
            self._client.log_batch(run_id, params=[Param(key, str(value)) for key, value in values.items()])
            self._client.log_text(run_id, json.dumps(config, indent=1, default=str), "config.json")
            yield
            status = "FINISHED"
        finally:
            self._client.set_terminated(self._active_run_ids.pop(), status)

    def log_metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        if self._active_run_ids:
            metrics = [Metric(key, value, int(time.time() * 1000), step) for key, value in values.items()]
            self._client.log_batch(self._active_run_ids[-1], metrics)

    def log_datasets(self, cases_by_role: Mapping[str, list[Case]]) -> None:
        """Log each non-empty list of cases as an MLflow dataset, with a digest of its scans and its case count."""
        for role, cases in cases_by_role.items():
            if cases and self._active_run_ids:
                digest = compute_content_digest([], sorted(map(compute_scan_digest, cases)))[:12]
                source = {"uri": str(cases[0].image.parent) if self._logs_case_data else ""}
                profile = json.dumps({"cases": len(cases), "subjects": len({case.subject for case in cases})})
                dataset = Dataset(role, digest, "local", json.dumps(source), profile=profile)
                self._client.log_inputs(self._active_run_ids[-1], [DatasetInput(dataset, [InputTag(ROLE_TAG, role)])])

    def log_artifact(self, path: Path, *, has_case_names: bool = False) -> None:
        if self._active_run_ids and (self._logs_case_data or not has_case_names):
            self._client.log_artifact(self._active_run_ids[-1], str(path))

    def log_model(self, path: Path) -> None:
        """Log the model file at `path` both as an artifact and as an MLflow model named `model`."""
        self.log_artifact(path)
        run_id, client = self._active_run_ids[-1], self._client
        logged = client.create_logged_model(self._get_or_create_experiment(), "model", run_id)
        model = MlflowModel(logged.artifact_location, run_id, model_uuid=logged.model_id, model_id=logged.model_id)
        with tempfile.TemporaryDirectory() as temporary_directory:
            write_mlflow_model(path, Path(temporary_directory), model)
            client.log_model_artifacts(logged.model_id, temporary_directory)
        client.finalize_logged_model(logged.model_id, "READY")
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
        store = f", with MLFLOW_TRACKING_URI={self._uri}" if self._is_local else ""
        print(f"In MLflow it is runs:/{run_id}/model{store}")

    def log_image(self, image: PillowImage.Image, name: str) -> None:
        if self._active_run_ids and self._logs_case_data:
            self._client.log_image(self._active_run_ids[-1], image, f"overlays/{name}.png")

    def _get_or_create_experiment(self) -> str:
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        try:
            self._output_dir.mkdir(parents=True, exist_ok=True)
            self._client = self._client or MlflowClient(self._uri)
            if experiment := self._client.get_experiment_by_name(EXPERIMENT_NAME):
                return experiment.experiment_id
            artifact_location = (self._output_dir / "mlflow_artifacts").as_uri() if self._is_local else None
            return self._client.create_experiment(EXPERIMENT_NAME, artifact_location)
        except (OSError, mlflow.MlflowException) as error:
            remedy = "Check --output_dir, and correct or unset MLFLOW_TRACKING_URI."
            raise InputError(f"MLflow's store cannot be opened ({error}). {remedy}") from error
