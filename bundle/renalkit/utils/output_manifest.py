"""Manifest of the files that renalkit wrote in a directory, which protects all other files from loss.

A file that renalkit did not write, or that was modified since, is backed up under `earlier/` before it is replaced.
"""

import datetime
import getpass
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from renalkit.utils import atomic_io
from renalkit.utils.atomic_io import PathLike
from renalkit.utils.errors import InputError, check_format, print_warning, translate_read_errors
from renalkit.utils.text_io import read_json

MANIFEST_FILENAME = "renalkit_history.json"
BACKUP_DIRECTORY_NAME = "earlier"
FORMAT_VERSION = 1


def compute_file_digest(path: Path) -> str:
    return atomic_io.compute_content_digest([path])[:16]


class OutputManifest:
    """The manifest of one output directory.

    Attributes:
        directory: The output directory.
        digests: The most recent digests of each written file, by file name.
        backups: One record per backup copy.
        metadata: Caller-defined JSON values.
    """

    def __init__(self, output_directory: PathLike) -> None:
        self.directory = Path(output_directory)
        path = self.directory / MANIFEST_FILENAME
        with translate_read_errors(path, "a renalkit output manifest"):
            manifest_json: Any = read_json(path) if path.is_file() else {"format_version": FORMAT_VERSION}
            check_format(path, manifest_json["format_version"], FORMAT_VERSION)
            self.digests: dict[str, list[str]] = dict(manifest_json.get("written", {}))
            self.backups: list[dict[str, str]] = list(manifest_json.get("kept", []))
            self.metadata: dict[str, Any] = dict(manifest_json.get("facts", {}))
        self._backup_directory: Path | None = None

    def has_changed(self, name: str) -> bool:
        """Return whether the file `name` exists and matches none of its recorded digests."""
        path = self.directory / name
        return path.is_file() and compute_file_digest(path) not in self.digests.get(name, ())

    def record(self, path: Path) -> None:
        # Retain the previous digest, in case the process is killed before the new file is moved to its destination.
        self.digests[path.name] = [*self.digests.get(path.name, [])[-1:], compute_file_digest(path)]

    def back_up_and_save(self, source: Path, reason: str) -> None:
        with self.write_atomically():
            self.back_up(source, reason)

    def back_up(self, source: Path, reason: str) -> Path:
        """Copy `source` under `earlier/` unless an identical backup exists, and return the path of the backup."""
        digest = compute_file_digest(source)
        for path in (self.directory / entry["file"] for entry in self.backups if entry["digest"] == digest):
            if path.is_file() and compute_file_digest(path) == digest:
                return path
        now = datetime.datetime.now().astimezone()
        if self._backup_directory is None:
            self._backup_directory = self.directory / BACKUP_DIRECTORY_NAME / f"{now:%Y-%m-%d_%H%M%S_%f}"
        path = self._backup_directory / source.name
        with atomic_io.write_file_atomically(path) as staging_path:
            shutil.copy2(source, staging_path)
        modification_time = datetime.datetime.fromtimestamp(source.stat().st_mtime).astimezone()
        saved, kept = (time.isoformat(timespec="seconds") for time in (modification_time, now))
        entry = {"file": path.relative_to(self.directory).as_posix(), "digest": digest, "why": reason}
        self.backups.append(entry | {"saved": saved, "kept": kept, "by": get_user_name()})
        return path

    @contextmanager
    def write_atomically(
        self,
        *,
        inputs: Iterable[PathLike] = (),
        related_names: Collection[str] = (),
        always_back_up: Collection[str] = (),
    ) -> Iterator[Path]:
        """Yield a staging directory as `write_directory_atomically` does, with backups and a manifest update.

        Args:
            inputs: Files that must not be replaced or removed.
            related_names: Names of files that form one result. Any that this write does not produce are removed, and
                the last one moves last.
            always_back_up: Names of files that are backed up even if unmodified since renalkit wrote them.
        """
        inputs = list(inputs)
        with atomic_io.write_directory_atomically(
            self.directory, inputs=inputs, related_names=related_names, first_name=MANIFEST_FILENAME
        ) as staging_directory:
            yield staging_directory
            staged_paths = {path.name: path for path in staging_directory.iterdir() if path.is_file()}
            for name in sorted({*staged_paths, *related_names}):
                if (path := self.directory / name).is_dir():
                    remedy = "Choose another output directory."
                    raise InputError(f"{path} is a directory, but an output file has that name. {remedy}")
                if not path.is_file() or atomic_io.is_input(path, inputs):
                    continue
                if name in staged_paths and compute_file_digest(staged_paths[name]) == compute_file_digest(path):
                    continue
                if (is_modified := self.has_changed(name)) or name in always_back_up:
                    reason = "it was not as renalkit wrote it" if is_modified else "it was replaced"
                    print_warning(f"{path} is replaced. The earlier one is kept as {self.back_up(path, reason)}.")
            for path in staged_paths.values():
                self.record(path)
            records = {"written": self.digests, "kept": self.backups, "facts": self.metadata}
            text = atomic_io.format_json({"format_version": FORMAT_VERSION, **records})
            (staging_directory / MANIFEST_FILENAME).write_text(text, encoding="utf-8")


def get_user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "unknown"
