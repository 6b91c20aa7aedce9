"""The error message of a run in which some cases failed."""

import re

from renalkit.utils.errors import InputError, find_input_error

MAX_LISTED_FAILURES = 20  # Fits one terminal screen.
# The parts of an error message that vary between cases with the same cause: a leading location, and numbers.
CASE_SPECIFIC_PATTERN = re.compile(r"^.*?: |\d+")


def require_no_failures(failures: dict[str, str], case_count: int) -> None:
    """Raise InputError if `failures`, which maps case names to error messages, is not empty."""
    if failures:
        heading = f"{len(failures)} of {case_count} cases failed; the others are finished."
        raise InputError(heading + format_failure_list(failures))


def format_failure_list(failures: dict[str, str]) -> str:
    """Return a line for each case or, for over `MAX_LISTED_FAILURES` cases, for each of the most frequent causes."""
    groups: dict[str, list[str]] = {}
    for name, error in failures.items():
        key = CASE_SPECIFIC_PATTERN.sub("", error) if len(failures) > MAX_LISTED_FAILURES else name
        groups.setdefault(key, []).append(name)
    listed_groups = sorted(groups.values(), key=len, reverse=True)[:MAX_LISTED_FAILURES]
    lines = [
        f"{name}: {failures[name]}" + (f" ({len(others)} more cases have this error.)" if others else "")
        for name, *others in listed_groups
    ]
    if unlisted_count := len(failures) - sum(map(len, listed_groups)):
        lines.append(f"{unlisted_count} more cases have other errors.")
    return "".join(f"\n- {line}" for line in lines)


def format_failure(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "It is too large for this computer's memory. Crop it to the abdomen."
    cause = error.__cause__ or error
    return str(find_input_error(error) or f"unexpected {type(cause).__name__}: {cause}")
