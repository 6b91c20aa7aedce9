"""Temporary files of a terminated or killed process are removed, at exit or by a later run."""

import os
import shutil
import signal
import subprocess
import sys
from subprocess import PIPE

import pytest

import renalkit
from renalkit.utils.atomic_io import write_json
from tests.helpers import make_noise_image, write_dicom

# Blocks until stdin is closed, while the members of a zip archive are extracted on disk.
BLOCKING_READER_SCRIPT = """
import sys, renalkit.imaging.io.dicom.series as series
from renalkit.cli.main import main
def load_pixels(stacks, load=series.load_pixels):
    print("reading", flush=True)
    sys.stdin.read()
    return load(stacks)
series.load_pixels = load_pixels
sys.exit(main(sys.argv[1:]))
"""
BLOCKING_WRITER_SCRIPT = """
import sys, time
from renalkit.utils.atomic_io import write_file_atomically
with write_file_atomically(sys.argv[1]) as path:
    path.write_text("partial")
    print("writing", flush=True)
    time.sleep(60)
"""


@pytest.fixture
def archive(tmp_path):
    write_dicom(tmp_path / "scan", make_noise_image())
    (tmp_path / "cases.csv").write_text("image\nscan.zip\n")
    return shutil.make_archive(tmp_path / "scan", "zip", tmp_path / "scan")


def interrupt_reader(tmp_path, arguments, signal_number):
    """Send `signal_number` to a command while it reads an archive. Return its exit status and temporary directory."""
    (directory := tmp_path / "tmp").mkdir()
    command = [sys.executable, "-c", BLOCKING_READER_SCRIPT, *arguments]
    environment = os.environ | {"TMPDIR": str(directory)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdin=PIPE, stdout=PIPE) as process:
        assert process.stdout.readline() == b"reading\n"
        assert any(path.is_file() for path in directory.rglob("*"))
        process.send_signal(signal_number)
    return process.returncode, directory


@pytest.mark.parametrize("arguments", [["segment", "scan.zip"], ["cohort", "cases.csv"]], ids=["segment", "cohort"])
def test_sigterm_removes_extracted_dicom_files(tmp_path, archive, arguments):
    status, directory = interrupt_reader(tmp_path, [*arguments, "--out", "out"], signal.SIGTERM)
    assert (status, list(directory.iterdir())) == (128 + signal.SIGTERM, [])


def test_next_extraction_removes_files_of_killed_process(tmp_path, archive, monkeypatch):
    _, directory = interrupt_reader(tmp_path, ["segment", "scan.zip", "--out", "out"], signal.SIGKILL)
    monkeypatch.setattr("tempfile.tempdir", str(directory))
    renalkit.read_image(archive)
    assert list(directory.iterdir()) == []


def test_write_removes_staging_directory_of_killed_process_only(tmp_path):
    (tmp_path / ".partial-download").mkdir()
    command = [sys.executable, "-c", BLOCKING_WRITER_SCRIPT, tmp_path / "first.txt"]
    with subprocess.Popen(command, stdout=PIPE) as process:
        try:
            assert process.stdout.readline() == b"writing\n"
            write_json(tmp_path / "second.json", {})
            assert len(list(tmp_path.glob(".partial-*/first.txt"))) == 1
        finally:
            process.kill()
    write_json(tmp_path / "second.json", {})
    assert sorted(path.name for path in tmp_path.iterdir()) == [".partial-download", "second.json"]
