"""Temporary directories that are removed even if their process is killed."""

import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from renalkit.utils.termination import unwind_on_termination

REMOTE_EXPIRY_S = 24 * 3600  # Processes on other hosts cannot be queried, and no directory is in use for a day.
HOST_ID = f"{zlib.crc32(socket.gethostname().encode()):08x}"
OWNER_PATTERN = re.compile(r"(?P<host_id>[0-9a-f]{8})-(?P<pid>\d{1,10})-[0-9a-f]{8}")  # Ends with a random token.


@contextmanager
def create_temporary_directory(parent: Path, prefix: str, *, private: bool) -> Iterator[Path]:
    """Yield a new directory, after removing those that killed processes left in `parent`.

    Args:
        parent: Existing directory in which to create it.
        prefix: Start of its name. The rest identifies the owning host and process.
        private: Whether to restrict it to the current user. On Windows, a file keeps that restriction when it is moved
            out, so a staging directory for results must not be private.
    """
    for directory in parent.glob(f"{prefix}*"):
        with suppress(OSError):  # Another process may remove it first, and another user's cannot be removed.
            if _is_abandoned(directory, directory.name.removeprefix(prefix)):
                shutil.rmtree(directory)
    directory = parent / f"{prefix}{HOST_ID}-{os.getpid()}-{secrets.token_hex(4)}"
    with unwind_on_termination():
        directory.mkdir(0o700 if private else 0o777)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def _is_abandoned(directory: Path, suffix: str) -> bool:
    if not (owner := OWNER_PATTERN.fullmatch(suffix)):
        return False
    if owner["host_id"] != HOST_ID:
        return time.time() - directory.stat().st_mtime > REMOTE_EXPIRY_S
    if int(owner["pid"]) == os.getpid():
        return False
    import psutil

    return not psutil.pid_exists(int(owner["pid"]))
