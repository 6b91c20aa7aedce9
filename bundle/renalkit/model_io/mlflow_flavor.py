"""Storage of a renalkit model file in an MLflow model."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import mlflow
from mlflow.models import Model as MlflowModel
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Schema

from renalkit.model_io.mlflow_environment import CONDA_ENV_NAME, PYTHON_ENV_NAME, write_environment
from renalkit.options.case import OPTION_FIELDS
from renalkit.utils.errors import InputError
from renalkit.version import __version__

FLAVOR_NAME = "renalkit"
LOADER_MODULE = "renalkit.cohort.pyfunc"  # MLflow calls its `_load_pyfunc`.
LIST_COLUMN = 0  # MLflow converts a plain list of paths to a table with this one column.
# These accept any type: MLflow would refuse a whole batch for an integer in a double column, or for an empty column.
OPTIONAL_INPUTS = ("case", "subject", "out", "outline", "localiser", *OPTION_FIELDS)
# The outputs that callers can rely on for any scan. The other columns of a cohort's summary accompany them.
OUTPUTS_BY_TYPE = {
    "string": ("case", "status", "error", "doubtful", "flags"),
    "double": ("right_volume_ml", "left_volume_ml", "total_volume_ml", "confidence"),
    "binary": ("mask",),
}


def write_mlflow_model(model_path: Path, output_directory: Path, mlflow_model: MlflowModel) -> None:
    """Copy `model_path` into `output_directory`, and write the MLmodel file and the environment files there."""
    shutil.copyfile(model_path, output_directory / model_path.name)
    write_environment(model_path, output_directory)
    inputs = [ColSpec("string", name, required=False) for name in (LIST_COLUMN, "image")]
    inputs += [ColSpec(AnyType(), name, required=False) for name in OPTIONAL_INPUTS]
    outputs = [ColSpec(dtype, name, required=False) for dtype, names in OUTPUTS_BY_TYPE.items() for name in names]
    mlflow_model.signature = ModelSignature(Schema(inputs), Schema(outputs))
    mlflow_model.add_flavor(FLAVOR_NAME, data=model_path.name, renalkit_version=__version__)
    environment_files = {"conda_env": CONDA_ENV_NAME, "python_env": PYTHON_ENV_NAME}
    mlflow.pyfunc.add_to_model(mlflow_model, LOADER_MODULE, model_path.name, **environment_files)
    mlflow_model.save(output_directory / "MLmodel")


def download_model(model_uri: str) -> Path:
    """Download the model file at a runs:/ or models:/ URI and return its path. It is deleted at process exit."""
    remedy = "Set MLFLOW_TRACKING_URI to the store that contains it, such as sqlite:///runs/abdomen/mlflow.db."
    # Without a tracking URI, MLflow would create an empty store in the working directory.
    if not (os.environ.get("MLFLOW_TRACKING_URI") or mlflow.is_tracking_uri_set() or Path("mlflow.db").is_file()):
        raise InputError(f"{model_uri}: no MLflow tracking store is configured. {remedy}")
    download_directory = tempfile.mkdtemp(prefix="renalkit-")
    atexit.register(shutil.rmtree, download_directory, ignore_errors=True)
    try:
        path = Path(mlflow.artifacts.download_artifacts(model_uri, dst_path=download_directory))
        return path if path.is_file() else path / Path(MlflowModel.load(path).flavors[FLAVOR_NAME]["data"]).name
    except (mlflow.MlflowException, OSError, KeyError) as error:
        raise InputError(f"{model_uri}: there is no renalkit model there ({error}). {remedy}") from error
