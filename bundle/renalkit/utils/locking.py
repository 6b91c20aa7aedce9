"""Locks that exclude other threads and processes, and that the operating system releases if their holder is killed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from renalkit.utils.errors import InputError

POLL_INTERVAL_S = 0.005  # Heuristic. It bounds the delay after a release.


@contextmanager
def hold_lock(path: Path, busy_message: str | None = None) -> Iterator[None]:
    """Hold the lock file `path`, creating its directory. If it is held, wait, or raise InputError(`busy_message`)."""
    lock = FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0 if busy_message else -1, poll_interval=POLL_INTERVAL_S)
    except Timeout as error:
        raise InputError(busy_message) from error
    except OSError as error:
        remedy = "Free some space or choose another directory."
        raise InputError(f"{path.parent}: cannot write here ({error.strerror or error}). {remedy}") from error
    try:
        yield
    finally:
        lock.release()
