"""The user-facing exception type, with validation and error translation functions."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Invalid user input. The message names the file, the cause and the remedy."""


@contextmanager
def translate_read_errors(name: object, format_name: str) -> Iterator[None]:
    """Convert any exception from parsing a corrupt file, except MemoryError, to an InputError that names the file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        remedy = "If it is empty, truncated or corrupt, copy or export it again."
        raise InputError(f"{name}: cannot be read as {format_name} ({error}). {remedy}") from error


def require(condition: bool, setting: str, value: object, allowed: str) -> None:
    """Raise InputError unless `condition` is true.

    Args:
        condition: Whether `value` is valid.
        setting: Name of the setting, for the message.
        value: The value received.
        allowed: Description of the valid values, which completes "it must be ...".
    """
    if not condition:
        raise InputError(f"{setting} is {value!r}; it must be {allowed}.")


def require_between(setting: str, value: object, minimum: float, maximum: float, *, is_integer: bool = False) -> None:
    """Raise InputError unless `value` is a number from `minimum` to `maximum`.

    Args:
        setting: Name of the setting, for the message.
        value: The value received. A bool is rejected.
        minimum: Inclusive lower limit.
        maximum: Inclusive upper limit.
        is_integer: Whether `value` must be an int.
    """
    allowed_types = int if is_integer else int | float
    is_valid = isinstance(value, allowed_types) and not isinstance(value, bool) and minimum <= value <= maximum  # type: ignore[operator]
    require(is_valid, setting, value, f"a {'whole ' if is_integer else ''}number from {minimum:g} to {maximum:g}")


def escape_unencodable_output() -> None:
    """Make stdout escape characters that its encoding lacks, as stderr does. On Windows, a redirected one is cp1252."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_warning(message: str) -> None:
    """Print a non-fatal message to stderr."""
    print(f"note: {message}", file=sys.stderr)


@contextmanager
def translate_memory_error(name: object) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise InputError(f"{name}: too large for this computer's memory. Crop it to the abdomen.") from error


def check_format(name: object, actual_version: object, supported_version: int) -> None:
    if actual_version != supported_version:
        cause = f"its format is {actual_version!r}; this release reads format {supported_version}"
        raise InputError(f"{name}: {cause}. Upgrade renalkit.")


def find_input_error(error: BaseException | None) -> InputError | None:
    """Return the first InputError in the `__cause__` chain of `error`, or None. MONAI wraps exceptions this way."""
    return error if error is None or isinstance(error, InputError) else find_input_error(error.__cause__)
