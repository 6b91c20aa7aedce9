"""The MONAI Label app."""

import re
import tempfile
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from monailabel.interfaces.app import MONAILabelApp

from renalkit.options.case import Options
from renalkit.pipeline.api import segment_scan
from renalkit.pipeline.report_builder import build_result
from renalkit.pipeline.scan_loading import load_scan
from renalkit.server.monai_label.active_models import ActiveModels
from renalkit.server.monai_label.datastore import StudyDatastore, delete_uploads_on_error
from renalkit.server.monai_label.infer_tasks import (
    AUTOMATIC_TASK,
    CYSTS_TASK,
    LABELS,
    MinConfidenceStrategy,
    SegmentationTask,
)
from renalkit.server.monai_label.params import parse_case_options
from renalkit.server.monai_label.results import ResultStore
from renalkit.server.monai_label.scribbles import ScribbleHandler
from renalkit.server.monai_label.training import TrainingManager
from renalkit.server.monai_label.training_job import TrainingJob
from renalkit.simulate.dce.protocol import DceProtocol
from renalkit.simulate.dce.series import simulate_dce
from renalkit.simulate.structural.scans import simulate_ct
from renalkit.version import __version__


class RenalkitApp(MONAILabelApp):
    def __init__(self, studies_dir: Path, output_dir: Path, model_paths: dict[str, str | None]) -> None:
        self._models = ActiveModels(output_dir, model_paths)
        self.results = ResultStore(output_dir / "results")
        self._study_datastore = StudyDatastore(studies_dir, output_dir, self.results)
        description = "Kidneys in CT, MRI and DCE-MRI. For research, not diagnosis. Numbers and flags are at /results/."
        super().__init__(str(output_dir), str(studies_dir), {}, "renalkit", description, __version__, list(LABELS))
        self.training = TrainingManager(self._study_datastore, self._models, output_dir)

    def init_datastore(self) -> StudyDatastore:
        return self._study_datastore

    def init_infers(self) -> dict[str, Any]:
        scribbles = ScribbleHandler()
        # Slicer runs the first segmentation task on every study that it opens, and offers the first scribbles task.
        names = [AUTOMATIC_TASK, *self._models.loaded, CYSTS_TASK]
        return {name: SegmentationTask(name, self._models, scribbles) for name in names}

    def init_strategies(self) -> dict[str, Any]:
        return {"least_certain": MinConfidenceStrategy(self._models)}

    def on_init_complete(self) -> None:
        """Do nothing. The base implementation starts a timer thread that prevents the process from exiting."""

    def warm_up(self) -> None:
        """Compile and load every kernel before the first request."""
        ct_scan = simulate_ct(spacing_mm=4).scan
        protocol = DceProtocol(pixel_mm=4, slice_mm=6, frame_step_s=6, duration_s=120)
        for model in self._models.loaded.values():
            scan = simulate_dce(0, protocol).series if model.card.scan_kind == "dce" else ct_scan
            build_result(segment_scan(scan, "any", Options(), model=model))

    def info(self) -> dict[str, Any]:
        trainers, digests = {}, {name: model.card.digest for name, model in self._models.loaded.items()}
        for name, model in self._models.loaded.items():
            settings = TrainingJob(model.card).default_settings
            trainers[name] = {"description": f"Train the {name} on submitted labels", "config": settings}
        return super().info() | {"trainers": trainers, "served": digests, "train_stats": self.training.get_stats()}

    def infer(self, request: dict[str, Any], datastore: Any = None) -> dict[str, Any]:
        """Run the task `request["model"]`, and return the path of the mask file and the report.

        `request["image"]` is either a validated study id or the path of a file that the server wrote.
        """
        image, name, study, studies = request["image"], request["model"], None, self._study_datastore
        with delete_uploads_on_error(image, request.get("label")):
            if name not in self._infers:
                raise HTTPException(404, f"There is no model {name!r}. Choose one of: {', '.join(self._infers)}.")
            if Path(image).parent == Path(tempfile.gettempdir()):
                scan = load_scan(image, "any")
            elif "session" in request:
                scan = studies.get_scan(Path(image))
            else:
                study = studies.resolve_study_id(image, request)
                scan = studies.get_scan(studies.get_source_path(study))
            mask_path, report, result = self._infers[name](request | {"scan": scan})
        if study:
            self.results.options[study] = parse_case_options(request)
            # A scribbles result contains one kidney, so writing it would remove the other from the study's page.
            if "label_names" in report:
                self.results.write_in_background(study, result)
        return {"file": mask_path, "params": report}

    def next_sample(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["strategy"] not in self._strategies:
            raise HTTPException(404, f"There is no strategy {request['strategy']!r}. Use least_certain.")
        sample = super().next_sample(request)
        self._study_datastore.record_study_alias(sample.get("id", ""), request)
        return sample

    def remove_paths(self, message: str) -> str:
        """Return `message` with the upload and studies directories removed from its paths."""
        message = re.sub(rf"{re.escape(tempfile.gettempdir())}[/\\][^\s:]+", "the upload", message)
        return message.replace(f"{self._study_datastore.directory}/", "")
