"""The model wrapper that `mlflow.pyfunc.load_model` returns for a logged model."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from pandas.api.types import is_scalar

from renalkit.cohort.failures import format_failure
from renalkit.cohort.summary import build_summary_row
from renalkit.imaging.io.nifti import write_nifti
from renalkit.model_io.mlflow_flavor import LIST_COLUMN
from renalkit.pipeline.api import segment
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.model_registry import open_model
from renalkit.utils.errors import require


@dataclass(frozen=True)
class PyfuncModel:
    model: Model

    def predict(self, data: Any) -> pandas.DataFrame:
        """Return one summary row per row of `data`, whose columns are the keywords of `renalkit.segment`.

        A single scan or a list of scans is treated as the column `image`. Output files are written for each row that
        has an `out` value. The column `mask` holds the bytes of kidneys.nii.gz. A row that fails has the status
        "failed" and an `error`, and does not affect the others.
        """
        rows = [self._predict_row(**record) for record in _to_records(data)]
        masks = pandas.Series([row.pop("mask", None) for row in rows], dtype=object)
        # A nullable dtype's missing values are served as null, whereas NaN is not valid JSON.
        return pandas.DataFrame(rows).convert_dtypes(convert_integer=False).assign(mask=masks)

    def get_raw_model(self) -> Model:
        return self.model

    def _predict_row(self, image: Any = None, case: Any = None, subject: Any = None, **keywords: Any) -> dict[str, Any]:
        try:
            require(image is not None, "image", image, "the path of a scan")
            result = segment(image, model=self.model, **keywords)
            scan, mask = result.segmentation.scan, result.mask
            with tempfile.TemporaryDirectory() as directory:
                write_nifti(path := Path(directory, "mask.nii.gz"), mask.voxels, mask.affine, scan.viewer_transform)
                row = build_summary_row(scan.name, result.findings, keywords.get("out")) | {"mask": path.read_bytes()}
        except Exception as error:
            row = build_summary_row(str(image), None, None) | {"error": format_failure(error)}
        return row | {"case": row["case"] if case is None else str(case), "subject": subject}


def _to_records(data: Any) -> list[dict[str, Any]]:
    """Return the cells that have a value, for each row of a table, a dict of columns, a list or a single scan.

    MLflow passes a JSON request as numpy arrays, and may pack a dict of columns into a table of one row.
    """
    data = data.to_dict("records") if isinstance(data, pandas.DataFrame) else _to_builtin(data)
    if isinstance(data, list):
        return [record for row in data for record in _to_records(row)]
    cells = data if isinstance(data, dict) else {"image": data}
    cells = {"image" if name == LIST_COLUMN else name: _to_builtin(value) for name, value in cells.items()}
    if isinstance(cells.get("image"), list):
        return _to_records(pandas.DataFrame(cells))
    return [{name: value for name, value in cells.items() if not (is_scalar(value) and pandas.isna(value))}]


def _to_builtin(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic | pandas.Series) and value.ndim < 2 else value


def _load_pyfunc(path: str) -> PyfuncModel:
    return PyfuncModel(open_model(path))
