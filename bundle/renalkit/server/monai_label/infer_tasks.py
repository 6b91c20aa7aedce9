"""The inference tasks of /infer, and the active-learning strategy that selects the next study."""

import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.strategy import Strategy

from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.io.nifti import write_nifti
from renalkit.imaging.io.nrrd_io import write_nrrd
from renalkit.imaging.substructures import Part
from renalkit.options.case import Options
from renalkit.pipeline.api import segment_scan
from renalkit.pipeline.model_registry import open_model
from renalkit.pipeline.report_builder import build_result
from renalkit.pipeline.result import Result
from renalkit.pipeline.scan_loading import load_scan
from renalkit.server.monai_label.active_models import ActiveModels
from renalkit.server.monai_label.datastore import StudyDatastore, get_file_signature
from renalkit.server.monai_label.params import PATIENT_CONFIG, parse_case_options, parse_segment_values
from renalkit.server.monai_label.request_validation import IMAGE_SUFFIXES
from renalkit.server.monai_label.scribbles import ScribbleHandler
from renalkit.utils.bundle_paths import get_bundled_model_path
from renalkit.utils.errors import InputError, require

LABELS = {f"{name} kidney": side for side, name in SIDE_NAMES.items()}
CYST_LABELS = LABELS | {f"{name} kidney cysts": side + len(SIDE_NAMES) for side, name in SIDE_NAMES.items()}
RESULT_DTYPES = ("uint8", "uint16", "int16", "int32", "float32")
# The task that selects a model for each scan. Every other task has the name of the bundled model that it starts with.
AUTOMATIC_TASK = "automatic"
CYSTS_TASK = "cysts"  # The same, with a segment for each kidney's cysts.
SCAN_KIND_NAMES = {"ct": "CT", "mri": "MRI", "volume": "CT or MRI", "dce": "a DCE-MRI series"}
SCORING_TIMEOUT_S = 20.0  # For the unscored studies in one next-sample request. Heuristic.


class SegmentationTask(InferTask):
    def __init__(self, name: str, models: ActiveModels, scribbles: ScribbleHandler) -> None:
        infer_type, description = _describe_task(name)
        super().__init__(infer_type, CYST_LABELS if name == CYSTS_TASK else LABELS, 3, description, PATIENT_CONFIG)
        self._name, self._models, self._scribbles = name, models, scribbles

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: dict[str, Any]) -> tuple[str, dict[str, Any], Result]:
        """Segment the loaded image in `request["scan"]`.

        Returns:
            The path of the mask file, the `params` of the response, and the full result.
        """
        suffix, dtype = request.get("result_extension") or ".nii.gz", request.get("result_dtype") or "uint8"
        require(suffix in (*IMAGE_SUFFIXES, ".seg.nrrd"), "result_extension", suffix, ", ".join(IMAGE_SUFFIXES))
        require(dtype in RESULT_DTYPES, "result_dtype", dtype, ", ".join(RESULT_DTYPES))
        options, scan = parse_case_options(request), request["scan"]
        model = self._models.loaded.get(self._name) or self._models.select_for_scan(scan)
        label_path = request.get("label") if self.type == InferType.SCRIBBLES else None
        if label_path and (segment_values := parse_segment_values(request)):
            selected_name = str(request.get("selected_label_name", ""))
            loaded_scan, label_path = load_scan(scan, model.card.scan_kind), Path(label_path)
            kidney = self._scribbles.apply_scribbles(model, loaded_scan, label_path, segment_values, selected_name)
            result = build_result(kidney, options)
            # Slicer imports the response as the selected segment, and the request covers only that kidney.
            voxels, report = np.minimum(result.mask.voxels, 1), _restrict_to_one_kidney(result.report)
        else:
            result = build_result(segment_scan(scan, "any", options, label_path or None, model), options)
            self._scribbles.cache_segmentation(result.segmentation)
            voxels, report = result.mask.voxels, result.report | {"label_names": self.labels}
            if self._name == CYSTS_TASK and result.parts:
                voxels = voxels + np.uint8(len(SIDE_NAMES)) * (result.parts.voxels == np.uint8(Part.CYST))
        path = Path(tempfile.gettempdir(), f"{uuid.uuid4().hex}{suffix}")
        mask = scan.replace_voxels(voxels.astype(dtype, copy=False))
        if suffix.endswith(".nrrd"):
            write_nrrd(path, mask)
        else:
            write_nifti(path, mask.voxels, mask.affine, mask.viewer_transform)
        return str(path), report, result


def _describe_task(name: str) -> tuple[str, str]:
    """Return a task's type and description. They follow the bundled model, so they are the same on every server."""
    if name == AUTOMATIC_TASK:
        return InferType.SEGMENTATION, "Both kidneys in any CT, MRI or DCE series, with no outline"
    if name == CYSTS_TASK:
        return InferType.SEGMENTATION, "Both kidneys in CT or MRI, with their cysts as segments of their own"
    model = open_model(get_bundled_model_path(name))
    description = f"{model.card.volume_of.replace('_', ' ').capitalize()} in {SCAN_KIND_NAMES[model.card.scan_kind]}"
    if model.takes_outlines:
        return InferType.SCRIBBLES, f"{description}, from outlines and strokes"
    return InferType.SEGMENTATION, description


def _restrict_to_one_kidney(report: dict[str, Any]) -> dict[str, Any]:
    """Return `report` with its totals set to None, and without the flags of the absent kidney."""
    flag_details = [flag for flag in report["flag_details"] if flag["side"] is None or report[flag["side"]]]
    names = "httkv_ml_m", "cystic_index_percent", "cyst_counts_by_diameter_mm"
    null_totals = dict.fromkeys(name for name in report if name in names or name.startswith("total_"))
    return report | null_totals | {"flag_details": flag_details, "flags": [flag["code"] for flag in flag_details]}


class MinConfidenceStrategy(Strategy):
    def __init__(self, models: ActiveModels) -> None:
        super().__init__("The unlabelled study whose automatic mask has the lowest confidence")
        self._models = models
        self._score_cache: dict[str, tuple[Any, float | None]] = {}

    def __call__(self, request: dict[str, Any], datastore: StudyDatastore) -> dict[str, Any] | None:
        datastore.refresh()
        deadline, scores = time.monotonic() + SCORING_TIMEOUT_S, {}
        for study in datastore.get_unlabeled_images():
            path = datastore.get_source_path(study)
            cache_key = (get_file_signature(path), [model.card.digest for model in self._models.loaded.values()])
            if self._score_cache.get(study, (None,))[0] != cache_key and time.monotonic() < deadline:
                self._score_cache[study] = (cache_key, self._compute_confidence(path))
            if (score := self._score_cache.get(study, (None, None))[1]) is not None:
                scores[study] = score
        study = min(scores, key=scores.__getitem__, default="")
        return {"id": study, "confidence": scores[study]} if study else None

    def _compute_confidence(self, path: Path) -> float | None:
        """Return the minimum kidney confidence of the automatic mask, or None if no model accepts the study."""
        try:
            scan = load_scan(path, "any")
            segmentation = segment_scan(scan, "any", Options(), model=self._models.select_for_scan(scan))
        except InputError:
            return None
        # A possibly missed kidney has no confidence entry, so the study gets the minimum score.
        is_possibly_missed = len(segmentation.confidence) < 2 and bool(segmentation.flags)
        return 0.0 if is_possibly_missed else min(segmentation.confidence.values(), default=0.0)
