import threading
from contextlib import contextmanager

import pytest
import uvicorn

from renalkit.server.review import app
from tests.history.stub_study import StubStudy


@pytest.fixture
def study(tmp_path, monkeypatch):
    """A study whose rows A and B have the scans 0 and 1, and which has been run once."""
    stub_study = StubStudy(tmp_path / "study", monkeypatch)
    stub_study.run("A,0.nii", "B,1.nii")
    yield stub_study
    stub_study.kill_server()


@pytest.fixture
def start_server(study, monkeypatch, capsys):
    """A context manager that runs `review_results` on a thread, where the stub model applies, and yields its URL."""
    servers, is_started = [], threading.Event()

    def run_server(application, listener):
        servers.append(uvicorn.Server(uvicorn.Config(application, log_level="warning", ws="none")))
        is_started.set()
        servers[-1].run([listener])

    @contextmanager
    def start(port=0):
        is_started.clear()
        (thread := threading.Thread(target=app.review_results, args=(study.out, port))).start()
        assert is_started.wait(30)
        try:
            yield next(word for word in capsys.readouterr().out.split() if word.startswith("http://"))
        finally:
            servers[-1].should_exit = True
            thread.join()

    monkeypatch.setattr(app, "run_server", run_server)
    return start
