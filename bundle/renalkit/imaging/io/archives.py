"""Temporary extraction of zip archives for reading."""

import io
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from renalkit.utils.errors import InputError, translate_read_errors
from renalkit.utils.temporary_directories import create_temporary_directory

EXTRACTION_PREFIX = "renalkit-zip-"
# Heuristic limits.
MAX_MEMBERS = 200_000
MAX_UNCOMPRESSED_BYTES = 16 * 2**30
MAX_CENTRAL_DIRECTORY_BYTES = 40 * 2**20


class _ReadLimitedFile(io.FileIO):
    """A file that rejects any single read larger than `MAX_CENTRAL_DIRECTORY_BYTES`.

    zipfile reads the central directory in one call and parses all of it before the members can be counted.
    """

    def read(self, size: int | None = -1) -> bytes:
        if (size or 0) > MAX_CENTRAL_DIRECTORY_BYTES:
            cause = f"its member list is past the limit of {MAX_CENTRAL_DIRECTORY_BYTES // 2**20} MB"
            raise InputError(f"{self.name}: {cause}. Extract it, and pass the directory of one study.")
        return super().read(size)


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


@contextmanager
def extract_temporarily(path: Path) -> Iterator[Path]:
    """Yield a temporary directory with the contents of the zip archive `path`, or `path` itself if it is not a zip.

    An InputError raised in the context is rewritten to name a member as `study.zip/member`.
    """
    if not is_archive(path):
        yield path
        return
    with create_temporary_directory(Path(tempfile.gettempdir()), EXTRACTION_PREFIX, private=True) as directory:
        with translate_read_errors(path, "a zip"), _ReadLimitedFile(path) as file, zipfile.ZipFile(file) as archive:
            _validate_members(path, archive.infolist(), shutil.disk_usage(directory).free)
            # extractall strips drives and "..", creates no links, and truncates each member at its declared size.
            archive.extractall(directory)
        try:
            yield directory
        except InputError as error:
            raise InputError(str(error).replace(str(directory), str(path))) from error


@contextmanager
def resolve_archive_members(files: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield a readable path for each of `files`, which may all be members of one zip archive."""
    archive = next((parent for parent in files[0].parents if is_archive(parent)), None)
    with extract_temporarily(archive or files[0]) as directory:
        yield [directory / file.relative_to(archive) if archive else file for file in files]


def _validate_members(path: Path, members: list[zipfile.ZipInfo], free_bytes: int) -> None:
    """Raise InputError if `members` are encrypted, exceed the count or size limit, or exceed `free_bytes`."""
    if any(member.flag_bits & 1 for member in members):
        raise InputError(f"{path}: the archive is password-protected. Extract it, and pass the directory.")
    size_bytes = sum(member.file_size for member in members)
    if len(members) > MAX_MEMBERS or size_bytes > MAX_UNCOMPRESSED_BYTES:
        raise InputError(
            f"{path}: its {len(members):,} files of {size_bytes / 2**30:.1f} GB are past the limit of {MAX_MEMBERS:,} "
            f"files and {MAX_UNCOMPRESSED_BYTES // 2**30} GB. Extract it, and pass the directory of one study."
        )
    if size_bytes > free_bytes:
        cause = f"extraction needs {size_bytes:,} bytes, but the temporary directory has {free_bytes:,} bytes free"
        raise InputError(f"{path}: {cause}. Extract it elsewhere, and pass the directory.")
