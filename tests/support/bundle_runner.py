import csv
import os
import subprocess

import monai.bundle
from mlflow import MlflowClient

from tests.helpers import ROOT
from tests.support.fork_server import get_forking_executable


def get_config_paths(*names):
    return [str(ROOT / "configs" / f"{name}.yaml") for name in names]


def run_bundle(job, *names, **settings):
    """Run `job` from the named configs, in this process."""
    monai.bundle.run(job, config_file=get_config_paths(*names), **settings)


def parse_config(*names, **settings):
    """Return the parser of the named configs after its settings are checked. Nothing is run."""
    workflow = monai.bundle.ConfigWorkflow(
        get_config_paths(*names), run_id="training", workflow_type="train", **settings
    )
    workflow.initialize()
    workflow.parser.get_parsed_content("settings").check(workflow)
    return workflow.parser


def build_command(job, name, *arguments, ranks=1):
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    return [
        get_forking_executable(),
        *(launcher if ranks > 1 else []),
        "-m",
        "monai.bundle",
        "run",
        job,
        "--config_file",
        *get_config_paths(name),
        *map(str, arguments),
    ]


def run_command(*arguments, ranks=1, **options):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        build_command(*arguments, ranks=ranks), capture_output=True, text=True, timeout=400, env=environment, **options
    )


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def list_logged_runs(database):
    client = MlflowClient(f"sqlite:///{database}")
    return client, client.search_runs(
        [client.get_experiment_by_name("renalkit").experiment_id], order_by=["start_time"]
    )
