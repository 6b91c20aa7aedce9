"""Kidney masks, volumes and GFR from CT, MRI and DCE-MRI."""

import importlib
import os
from typing import Any

from renalkit.utils.errors import InputError
from renalkit.version import __version__

# MLflow and ONNX Runtime read these when they are imported. renalkit_disable_telemetry.pth sets them at interpreter
# start-up, for programs that import those libraries first. This covers a source tree that is not installed.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", ORT_DISABLE_TELEMETRY="1")

# Defining module of each export. Modules are imported on first use, so that a job loads only what it needs.
_EXPORT_MODULES = {
    "Image": "imaging.image",
    "read_image": "imaging.io.reader",
    "Result": "pipeline.result",
    "Report": "report.schema",
    "open_model": "pipeline.model_registry",
    "info": "pipeline.image_info",
    "segment_ct": "cohort.single_case",
    "segment_dce": "cohort.single_case",
    "segment": "cohort.single_case",
    "measure_mask": "cohort.single_case",
    "gfr": "pipeline.curve_tables",
    "simulate_ct": "simulate.structural.scans",
    "simulate_abdomen": "simulate.structural.scans",
    "simulate_dce": "simulate.dce.series",
    "make_data_list": "cohort.discovery",
    "run_cohort": "cohort.runner",
    "review_results": "server.review.app",
    "compare": "cohort.comparison",
    "export_bundle": "utils.bundle_paths",
}
__all__ = ["InputError", "__version__", *_EXPORT_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'renalkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"renalkit.{_EXPORT_MODULES[name]}"), name)
