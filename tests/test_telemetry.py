"""No entry point sends telemetry or queues it on disk."""

import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.request

import matplotlib
import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")


class Sandbox:
    """An empty home directory, and an environment without the variables that make MLflow detect a test or CI."""

    def __init__(self, directory):
        self.directory, self.home, self.trace_path = directory, directory / "home", directory / "trace.txt"
        self.home.mkdir()
        inherited_variables = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        self.environment = inherited_variables | {"HOME": str(self.home), "MPLCONFIGDIR": matplotlib.get_cachedir()}

    def start_python(self, *arguments):
        """Start Python under strace, which also traces native code.

        strace makes every `connect` call fail, so even a failing test sends no data.
        """
        strace_options = ["-f", "--seccomp-bpf", "-o", self.trace_path, "-e", "trace=connect,sendto,sendmsg,sendmmsg"]
        command = ["strace", *strace_options, "-e", "inject=connect:error=ENETUNREACH", sys.executable, *arguments]
        return subprocess.Popen(
            command, cwd=self.directory, env=self.environment, stdout=subprocess.PIPE, text=True, start_new_session=True
        )

    def run_python(self, *arguments):
        with self.start_python(*arguments) as process:
            process.communicate()
        assert process.returncode == 0

    def list_leaks(self):
        destinations = [line for line in self.trace_path.read_text().splitlines() if "sa_family=AF_INET" in line]
        return [*destinations, *(path for path in self.home.rglob("*") if path.is_file())]


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)


def test_sandbox_detects_connection_and_file(sandbox):
    source = (
        "import pathlib, socket; socket.socket().connect_ex(('127.0.0.1', 9)); (pathlib.Path.home() / 'id').touch()"
    )
    sandbox.run_python("-c", source)
    assert len(sandbox.list_leaks()) == 2


def test_segment_command_has_no_telemetry(sandbox, files):
    sandbox.run_python("-m", "renalkit", "segment", files["ct"], "--out", "result")
    assert sandbox.list_leaks() == []


def test_bundle_inference_has_no_telemetry(sandbox, files):
    (sandbox.directory / "cases.csv").write_text(f"image\n{files['ct']}\n")
    config = ROOT / "configs" / "inference_abdomen.yaml"
    sandbox.run_python("-m", "monai.bundle", "run", "inference", "--config_file", config, "--data_list", "cases.csv")
    assert sandbox.list_leaks() == []


def test_libraries_imported_before_renalkit_have_no_telemetry(sandbox):
    sandbox.run_python("-c", "import mlflow, onnxruntime, renalkit; renalkit.open_model('abdomen')")
    assert sandbox.list_leaks() == []


@pytest.mark.parametrize(
    ("arguments", "route"), [(["review", "study"], "/worklist"), (["serve", "--studies", "study"], "/info/")]
)
def test_server_has_no_telemetry(sandbox, ct_result, arguments, route):
    ct_result.write(sandbox.directory / "study")
    with sandbox.start_python("-m", "renalkit", *arguments, "--port", "0") as process:
        try:
            url = next(match[0] for line in process.stdout if (match := re.search(r"http://\S+", line)))
            with urllib.request.urlopen(url + route) as response:
                assert response.status == 200
        finally:
            os.killpg(process.pid, signal.SIGTERM)
    assert sandbox.list_leaks() == []
