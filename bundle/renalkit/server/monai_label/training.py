"""Train on submitted labels with the bundle's configs, and serve the new model only if it passes evaluation."""

import contextlib
import datetime
import os
import statistics
import sys
import threading
from collections import deque
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import Any

from fastapi import HTTPException
from monailabel.interfaces.datastore import DefaultLabelTag

from renalkit.cohort.data_list import Case, check_subject_spellings, read_data_list
from renalkit.cohort.loading import compute_scan_digest
from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.labels import read_kidneys
from renalkit.measure.volumes import measure_kidney_sizes
from renalkit.pipeline.scan_loading import load_scan
from renalkit.server.monai_label.active_models import ActiveModels
from renalkit.server.monai_label.datastore import StudyDatastore
from renalkit.server.monai_label.model_promotion import (
    REFERENCE_SUBJECT,
    evaluate_promotion,
    group_studies_by_patient,
    select_held_out_patients,
)
from renalkit.server.monai_label.training_job import OVERLAY_NAME, TrainingJob
from renalkit.tables.table import read_table, write_table
from renalkit.utils.atomic_io import write_json
from renalkit.utils.errors import InputError
from renalkit.workflow.cohorts import resolve_data_list
from renalkit.workflow.progress import read_progress_percent
from renalkit.workflow.tracking import get_store_uri

SUBJECTS_NAME = "subjects.csv"  # Optional table in the studies directory, with the columns `case` and `subject`.
REFERENCE_CASE_COUNT = 3  # Simulated cases in the fixed reference set.
REFERENCE_SEED = 7919
MAX_LOG_LINES = 20  # Retained for the status response.
PROGRESS_NAME = "progress.txt"  # File in the run directory to which the subprocess appends its progress.


class TrainingManager:
    """Runs one training task at a time in a subprocess, and tracks its status."""

    def __init__(self, datastore: StudyDatastore, models: ActiveModels, output_dir: Path) -> None:
        self._datastore, self._models, self._output_dir = datastore, models, output_dir
        self.task: dict[str, Any] | None = None
        self._log_lines: deque[str] = deque(maxlen=MAX_LOG_LINES)
        self._process: Popen | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def get_status(self) -> dict[str, Any] | None:
        return self.task and self.task | {"details": list(self._log_lines)}

    def get_stats(self) -> dict[str, Any]:
        """Return the statistics in the format of Slicer's progress and accuracy bars."""
        if self.task is None:
            return {}
        progress_path = self._output_dir / "training" / self.task["id"] / PROGRESS_NAME
        percent = 100 if self.task["status"] == "DONE" else read_progress_percent(progress_path)
        best_dice = self.task.get("result", {}).get("new_dice", 0)
        return {self.task["request"]["model"]: {"epoch": percent, "total_epochs": 100, "best_metric": best_dice}}

    def start_training(self, model_name: str, params: dict[str, Any]) -> dict[str, Any] | None:
        """Start training `model_name` in the background with the settings in `params`, and return the status."""
        if model_name not in (models := self._models.loaded):
            raise HTTPException(404, f"There is no model {model_name!r} to train. Choose one of: {', '.join(models)}.")
        settings = TrainingJob(models[model_name].card).parse_settings(params)
        rows, start_time = self._build_labelled_rows(model_name), datetime.datetime.now()
        run_dir = self._output_dir / "training" / f"{model_name}_{start_time:%Y%m%d_%H%M%S_%f}"
        run_dir.mkdir(parents=True)
        (run_dir / PROGRESS_NAME).write_text("1\n", "ascii")
        request = {"model": model_name} | settings
        self.task = {"id": run_dir.name, "status": "RUNNING", "request": request, "start_ts": f"{start_time:%F %T}"}
        training_count = sum(not row["split"] for row in rows)
        self._log_lines = deque([f"Training the {model_name} on {training_count} studies."], MAX_LOG_LINES)
        arguments = self.task, model_name, settings, rows, run_dir
        self._thread = threading.Thread(target=self._train_and_evaluate, args=arguments, daemon=True)
        self._thread.start()
        return self.get_status()

    def stop_training(self) -> dict[str, Any] | None:
        """Kill the training process, if any, wait for its thread to exit, and return the status."""
        with self._lock:
            if self.task and self.task["status"] == "RUNNING":
                self.task["status"] = "STOPPED"
                if self._process is not None:
                    self._process.kill()
        if self._thread is not None:
            self._thread.join()
        return self.get_status()

    def _build_labelled_rows(self, model_name: str) -> list[dict[str, Any]]:
        """Return a data-list row for each usable labelled study, with `split` set to "test" for held-out patients."""
        self._datastore.refresh()
        card, rows, kidneys = self._models.loaded[model_name].card, {}, {}
        for study in self._datastore.get_labeled_images():
            image_path = self._datastore.get_source_path(study)
            label_path = self._datastore.get_label_uri(study, DefaultLabelTag.FINAL)
            # Skip studies whose scan kind this model does not accept.
            with contextlib.suppress(InputError):
                sizes = measure_kidney_sizes(read_kidneys(label_path, load_scan(image_path, card.scan_kind)))
                kidneys[study] = {SIDE_NAMES[side]: vars(size) for side, size in sizes.items()}
                rows[study] = {"case": study, "image": image_path, "label": label_path}
        if len(rows) < 2:
            raise InputError(f"The {model_name} needs at least 2 labelled studies; there are {len(rows)}.")
        subjects_path = self._datastore.directory / SUBJECTS_NAME
        subject_rows = read_table(subjects_path, ["case", "subject"]) if subjects_path.is_file() else []
        subjects = {row.cells["case"]: row.cells["subject"] for row in subject_rows if row.get_text("subject")}
        check_subject_spellings(subjects_path, subjects.values())
        patients = group_studies_by_patient(kidneys, subjects)
        digests = {study: compute_scan_digest(Case(study, study, row["image"])) for study, row in rows.items()}
        trained_studies = {study for study, digest in digests.items() if digest in card.training_digests}
        held_out_patients = select_held_out_patients(patients, trained_studies)
        return [
            row | {"subject": f"of {patients[study]}", "split": "test" * (patients[study] in held_out_patients)}
            for study, row in rows.items()
        ]

    def _build_reference_rows(self, scan_kind: str) -> list[dict[str, Any]]:
        """Return test rows of simulated cases, independent of the user's labels, to detect forgetting."""
        scan_kind = "mri" if scan_kind == "volume" else scan_kind
        data_list = resolve_data_list(None, self._output_dir, scan_kind, REFERENCE_CASE_COUNT, REFERENCE_SEED)
        return [
            {"case": case.name, "subject": REFERENCE_SUBJECT, "image": case.image, "label": case.label, "split": "test"}
            for case in read_data_list(data_list)
        ]

    def _train_and_evaluate(
        self, task: dict[str, Any], model_name: str, settings: dict[str, int], rows: list[dict[str, Any]], run_dir: Path
    ) -> None:
        """Train, evaluate the current and new models, promote the new one if it passes, and update `task`."""
        job, data_list = TrainingJob(self._models.loaded[model_name].card), run_dir / "cases.csv"
        try:
            write_table(data_list, list(rows[0]), [*rows, *self._build_reference_rows(job.card.scan_kind)])
            write_json(run_dir / OVERLAY_NAME, job.overlay)
            write_json(run_dir / "jobs.json", job.build_run_arguments(run_dir, data_list, settings))
            self._run_jobs(task, run_dir / "jobs.json")
            scores = {name: _read_scores(run_dir / name / "scores.csv") for name in ("current", "new")}
            is_promoted, reason = evaluate_promotion(scores["current"], scores["new"])
            result = {"served": is_promoted, "why": reason}
            for name, score_rows in scores.items():
                patient_dice = [row["dice"] for row in score_rows if row["subject"] != REFERENCE_SUBJECT]
                result[f"{name}_dice"] = statistics.fmean(patient_dice or [0])
            with self._lock:
                if task["status"] == "RUNNING":
                    if is_promoted:
                        self._models.promote(model_name, job.get_output_model_path(run_dir))
                    task |= {"status": "DONE", "result": result}
                    outcome = "now served" if is_promoted else "not served"
                    self._log_lines.append(f"The new {model_name} is {outcome}: {reason}.")
        except Exception as error:
            if task["status"] == "RUNNING":
                self._log_lines.append(str(error))
                task["status"] = "ERROR"
        task["end_ts"] = f"{datetime.datetime.now():%F %T}"

    def _run_jobs(self, task: dict[str, Any], jobs_path: Path) -> None:
        """Run the bundle jobs in `jobs_path` in a subprocess, and retain the last lines of its output."""
        progress_path = jobs_path.with_name(PROGRESS_NAME)
        command = [sys.executable, "-m", "renalkit.workflow.run_jobs", str(jobs_path), str(progress_path)]
        store_uri, work_dir = get_store_uri(self._output_dir), self._output_dir / "training"
        environment = {"MLFLOW_TRACKING_URI": store_uri, **os.environ, "PYTHONIOENCODING": "utf-8"}
        with self._lock:
            if task["status"] != "RUNNING":
                raise InputError("Training was stopped.")
            self._process = Popen(
                command, cwd=work_dir, env=environment, stdout=PIPE, stderr=STDOUT, encoding="utf-8", errors="replace"
            )
        with self._process as process:
            for line in filter(None, map(str.strip, process.stdout or ())):
                self._log_lines.append(line)
        if process.returncode:
            raise InputError(f"Training or scoring failed, with exit status {process.returncode}.")


def _read_scores(path: Path) -> list[dict[str, Any]]:
    return [{**row.cells, "dice": row.require_number("dice")} for row in read_table(path, ["dice"])]
