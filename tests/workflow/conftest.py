import shutil
from pathlib import Path
from unittest import mock

import pytest
from mlflow import MlflowClient

from renalkit.cohort.synthetic_dataset import write_ct_cohort, write_dce_cohort
from renalkit.simulate.dce.protocol import DceProtocol


@pytest.fixture(autouse=True)
def _unset_tracking_uri(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture(scope="session")
def ct_data_list(tmp_path_factory):
    return write_ct_cohort(tmp_path_factory.mktemp("ct"), 2, 50, spacing_mm=2.5)


@pytest.fixture(scope="session")
def dce_data_list(tmp_path_factory):
    return write_dce_cohort(
        tmp_path_factory.mktemp("dce"),
        2,
        50,
        protocol=DceProtocol(pixel_mm=3, slice_mm=5, frame_step_s=6, duration_s=140),
    )


@pytest.fixture
def mock_mlflow_client():
    with mock.patch("renalkit.workflow.tracking.MlflowClient") as client:
        yield client


@pytest.fixture(scope="session")
def empty_mlflow_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture(autouse=True)
def _copy_migrated_database(monkeypatch, empty_mlflow_database):
    """Start each new store from a copy, because MLflow's schema migrations take seconds.

    The tests that run a job in a subprocess still create their stores from nothing.
    """

    def create_client(uri):
        path = Path(uri.removeprefix("sqlite:///"))
        if uri.startswith("sqlite:///") and path.parent.is_dir() and not path.exists():
            shutil.copy(empty_mlflow_database, path)
        return MlflowClient(uri)

    monkeypatch.setattr("renalkit.workflow.tracking.MlflowClient", create_client)
