"""Behaviour required on Windows and macOS, tested by simulating the platform differences."""

import errno
import mimetypes
import os
import stat
import subprocess
import sys
from pathlib import Path, PureWindowsPath

import pytest
from fastapi.testclient import TestClient

import renalkit
from renalkit import InputError
from renalkit.server.review.app import create_app
from renalkit.server.review.cohort_session import CohortSession
from renalkit.utils import atomic_io
from tests.helpers import ROOT, select_right_kidney


def lock_file(monkeypatch, locked_path, failure_count=float("inf")):
    """Make replacing or deleting `locked_path` fail, as it does on Windows while another program has it open."""
    monkeypatch.setattr(atomic_io, "LOCK_RETRY_DELAYS_S", [0] * len(atomic_io.LOCK_RETRY_DELAYS_S))
    attempts = []

    def wrap_operation(operation):
        def run_operation(*paths, **keywords):
            if Path(paths[-1]) == locked_path and len(attempts) < failure_count:
                attempts.append(paths)
                raise PermissionError(errno.EACCES, "Access is denied")
            return operation(*paths, **keywords)

        return run_operation

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, wrap_operation(getattr(os, name)))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and "earlier" not in path.parts}


@pytest.mark.parametrize("name", ["kidneys.nii.gz", "parts.nii.gz", "report.html", "report.json"])
def test_locked_file_leaves_previous_result_unchanged(tmp_path, monkeypatch, ct, ct_result, name):
    ct_result.write(tmp_path)
    expected = read_files(tmp_path)
    lock_file(monkeypatch, tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: it is open in another program"):
        renalkit.measure_mask(ct.scan, select_right_kidney(ct.label), tmp_path, also="seg.nrrd")
    assert read_files(tmp_path) == expected


def test_write_json_retries_temporarily_locked_file(tmp_path, monkeypatch):
    lock_file(monkeypatch, tmp_path / "a.json", failure_count=2)
    atomic_io.write_json(tmp_path / "a.json", [])
    assert (tmp_path / "a.json").read_text() == "[]\n"


def test_staging_directory_has_default_permissions(tmp_path):
    """On Windows, mode 0o700 sets an owner-only ACL, which the files keep when they are moved out."""
    (tmp_path / "reference").mkdir()
    with atomic_io.write_directory_atomically(tmp_path) as staging_directory:
        assert stat.S_IMODE(staging_directory.stat().st_mode) == stat.S_IMODE((tmp_path / "reference").stat().st_mode)


def test_review_scripts_have_javascript_type_despite_registry(tmp_path, monkeypatch, ct_result):
    mimetypes.init()
    for suffix in (".js", ".css"):
        monkeypatch.setitem(mimetypes.types_map, suffix, "text/plain")
    ct_result.write(tmp_path)
    client = TestClient(create_app(cohort_session := CohortSession(tmp_path)))
    media_types = [client.get(f"/static/review.{suffix}").headers["content-type"] for suffix in ("js", "css")]
    cohort_session.close()
    assert media_types == ["text/javascript; charset=utf-8", "text/css; charset=utf-8"]


def test_command_prints_any_path_to_cp1252_stdout(tmp_path, files):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONWARNDEFAULTENCODING": "1"}
    command = [sys.executable, "-W", "error::EncodingWarning:renalkit", "-m", "renalkit", "segment", files["ct"]]
    output = subprocess.check_output([*command, "--out", "почка"], cwd=tmp_path, env=environment)
    assert "почка".encode("cp1252", "backslashreplace") in output


def test_configs_are_ascii():
    """MONAI opens config files in the system's default encoding."""
    assert [path.name for path in (ROOT / "configs").iterdir() if not path.read_bytes().isascii()] == []


def test_get_relative_path_returns_absolute_path_across_drives():
    assert (
        atomic_io.get_relative_path(PureWindowsPath("E:/scans/a.nii"), PureWindowsPath("C:/lists")) == r"E:\scans\a.nii"
    )
