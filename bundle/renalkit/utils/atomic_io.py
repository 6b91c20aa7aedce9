"""Atomic file writes that never overwrite inputs."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from renalkit.utils.errors import InputError
from renalkit.utils.temporary_directories import create_temporary_directory

PathLike = str | os.PathLike[str]
STAGING_PREFIX = ".partial-"
LOCK_RETRY_DELAYS_S = (0.05, 0.2, 0.5)  # On Windows, virus scanners and indexers briefly lock new files.


@contextmanager
def write_directory_atomically(
    output_directory: PathLike,
    *,
    inputs: Iterable[PathLike] = (),
    related_names: Iterable[str] = (),
    first_name: str | None = None,
) -> Iterator[Path]:
    """Yield a staging directory whose files move into `output_directory` only once all of them are on disk.

    If one file cannot be moved, those already moved are rolled back.

    Args:
        output_directory: The destination, which is created if it is missing.
        inputs: Files that must not be replaced or removed.
        related_names: Names of files that form one result. Any that this write does not produce are removed, so that
            two results are never mixed. The last one marks the result as complete, and moves last.
        first_name: Name of a file that moves before all others.
    """
    directory, inputs, related_names = Path(output_directory), list(inputs), list(related_names)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with create_temporary_directory(directory, STAGING_PREFIX, private=False) as staging_directory:
            yield staging_directory
            staged_names = sorted(path.name for path in staging_directory.iterdir())
            for name in staged_names:
                if is_input(path := directory / name, inputs):
                    raise InputError(f"{path} is an input and would be overwritten. Choose another output path.")
                for member in list_files(staging_directory / name):
                    with member.open("rb+") as file:
                        os.fsync(file.fileno())
            unstaged_paths = [directory / name for name in related_names if name not in staged_names]
            names = [path.name for path in unstaged_paths if path.is_file() and not is_input(path, inputs)]
            names = sorted(names + staged_names, key=lambda name: (name != first_name, name in related_names[-1:]))
            _commit_files(names, staging_directory, directory)
    except OSError as error:
        remedy = "Free some space or choose another directory."
        raise InputError(f"{directory}: cannot write here ({error.strerror or error}). {remedy}") from error


def is_input(path: Path, inputs: Iterable[PathLike]) -> bool:
    """Return whether `path` exists and is the same file as one of `inputs`."""
    return path.exists() and any(Path(input_path).exists() and path.samefile(input_path) for input_path in inputs)


def _commit_files(names: Sequence[str], staging_directory: Path, output_directory: Path) -> None:
    """Move each of `names` to `output_directory`, or remove it there if it is not staged. Roll back on failure."""
    backup_directory = staging_directory / ".backup"
    backup_directory.mkdir()
    attempted_names = []
    try:
        for name in names:
            if len(names) > 1:  # A single file is replaced atomically, and needs no backup.
                if (output_directory / name).is_file():
                    shutil.copy2(output_directory / name, backup_directory / name)
                attempted_names.append(name)
            _move_or_remove(staging_directory / name, output_directory / name)
    except BaseException as error:
        failed_name = name if isinstance(error, OSError) else None
        for changed_name in reversed(attempted_names):
            # A directory had no predecessor to restore.
            if changed_name != failed_name and not (output_directory / changed_name).is_dir():
                _move_or_remove(backup_directory / changed_name, output_directory / changed_name)
        if isinstance(error, PermissionError):
            cause = f"it is open in another program or is read-only ({error.strerror}), so nothing was changed"
            remedy = "Close it and run this again, or choose another output directory."
            raise InputError(f"{output_directory / name}: {cause}. {remedy}") from error
        raise


def _move_or_remove(source: Path, destination: Path) -> None:
    """Move `source` to `destination`, or remove `destination` if `source` does not exist."""
    for delay_s in (*LOCK_RETRY_DELAYS_S, None):
        try:
            if source.exists():
                source.replace(destination)
            else:
                destination.unlink(missing_ok=True)
            return
        except PermissionError:
            if delay_s is None:
                raise
            time.sleep(delay_s)


@contextmanager
def write_file_atomically(path: PathLike, *, inputs: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Yield a staging path that replaces `path` on success. `inputs` are files that must not be replaced."""
    with write_directory_atomically(Path(path).parent, inputs=inputs) as staging_directory:
        yield staging_directory / Path(path).name


def write_json(path: PathLike, content: Any) -> None:
    with write_file_atomically(path) as staging_path:
        staging_path.write_text(format_json(content), encoding="utf-8")


def format_json(content: Any) -> str:
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def get_relative_path(path: Path, start: Path) -> str:
    """Return absolute `path` relative to absolute `start`, or unchanged if it is on another Windows drive."""
    return os.path.relpath(path, start) if path.anchor == start.anchor else str(path)


def list_files(path: Path) -> list[Path]:
    """Return all non-hidden files under the directory `path`, sorted, or `[path]` if it is not a directory."""
    if not path.is_dir():
        return [path]
    files = []
    for directory, subdirectories, names in os.walk(path):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        files += [Path(directory, name) for name in names if not name.startswith(".")]
    return sorted(files)


def compute_content_digest(paths: Iterable[PathLike], *settings: object) -> str:
    """Return the SHA-256 hex digest of `settings` and of the contents of the files and directories in `paths`."""
    digest = hashlib.sha256(repr(settings).encode())
    for path in paths:
        for file in list_files(Path(path)):
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()
