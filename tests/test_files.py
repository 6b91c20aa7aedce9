import errno

import pytest

from renalkit import InputError
from renalkit.utils.atomic_io import write_directory_atomically, write_file_atomically


def test_write_directory_atomically_preserves_previous_result_on_full_disk(tmp_path):
    (tmp_path / "report.json").write_text("earlier")
    with (
        pytest.raises(InputError, match="No space"),
        write_directory_atomically(tmp_path, related_names=["report.json"]) as staging_directory,
    ):
        (staging_directory / "report.json").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("report.json", "earlier")]


def test_write_file_atomically_does_not_overwrite_input(tmp_path):
    input_path = tmp_path / "kidneys.nii.gz"
    input_path.write_text("input")
    with (
        pytest.raises(InputError, match="is an input"),
        write_file_atomically(input_path, inputs=[input_path]) as staging_path,
    ):
        staging_path.write_text("output")
    assert input_path.read_text() == "input"


def test_write_directory_atomically_removes_stale_related_files(tmp_path):
    for name in ("map", "report", "notes"):
        (tmp_path / name).write_text("earlier")
    with write_directory_atomically(tmp_path, related_names=["map", "report"]) as staging_directory:
        (staging_directory / "report").write_text("new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"report": "new", "notes": "earlier"}
