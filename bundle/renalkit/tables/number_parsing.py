"""Parsing of user-written numbers. Whether 1,234 has a decimal or a grouping comma is inferred per column."""

import math
import re
from collections.abc import Iterable
from itertools import filterfalse

from renalkit.utils.errors import InputError

AMBIGUOUS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # The separator may be a decimal or a grouping mark.
GROUPED_PATTERN = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<group>[.,' \u00a0\u202f])\d{3}((?P=group)\d{3})*((?!(?P=group))[.,]\d+)?"
)
DECIMAL_PATTERN = re.compile(r"[+-]?\d*([.,])\d+([eE][+-]?\d+)?")
OPPOSITE_MARKS = {".": ",", ",": "."}
MAX_COLUMN_VALUE_RATIO = 20  # Heuristic. A misread separator changes a value by a factor of 1000.


def parse_number(text: str, location: str, decimal_mark: str | None = None) -> float:
    """Parse `text` as a finite number. `location` prefixes the error message.

    If `decimal_mark` is None, a single comma or point is the decimal mark.
    """
    normalized = text.replace("\N{MINUS SIGN}", "-")
    grouped_match, ambiguous_match = GROUPED_PATTERN.fullmatch(normalized), AMBIGUOUS_PATTERN.fullmatch(normalized)
    if grouped_match and (not ambiguous_match or decimal_mark not in (None, ambiguous_match[1])):
        normalized = normalized.replace(grouped_match["group"], "")
    try:
        value = float(normalized.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or "_" in text:
        remedy = "Write digits and a decimal mark only, as in 1234.5."
        raise InputError(f"{location}: {text[:40]!r} is not a number. {remedy}")
    return value


def find_unambiguous_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of unambiguous cells such as 0,5 or 1,234.5, or None unless there is exactly one."""
    marks: set[str] = set()
    for cell in filterfalse(AMBIGUOUS_PATTERN.fullmatch, cells):
        if match := DECIMAL_PATTERN.fullmatch(cell):
            marks.add(match[1])
        elif (match := GROUPED_PATTERN.fullmatch(cell)) and match["group"] in OPPOSITE_MARKS:
            marks.add(OPPOSITE_MARKS[match["group"]])
    return marks.pop() if len(marks) == 1 else None


def infer_decimal_mark(cells: list[str], table_mark: str | None, location: str) -> str | None:
    """Return the decimal mark of a column, or None if none of its `cells` is ambiguous.

    `table_mark` is the decimal mark inferred from the whole table. `location` prefixes the error message.
    """
    ambiguous_matches = [match for cell in cells if (match := AMBIGUOUS_PATTERN.fullmatch(cell))]
    if not ambiguous_matches:
        return None
    if mark := find_unambiguous_decimal_mark(cells):
        return mark
    text, separator = ambiguous_matches[0].group(0, 1)
    decimals = [abs(float(match[0].replace(",", "."))) for match in ambiguous_matches]
    if integers := [value for cell in cells if cell.isdecimal() and (value := int(cell))]:
        decimal_limit, integer_limit = MAX_COLUMN_VALUE_RATIO * max(decimals), MAX_COLUMN_VALUE_RATIO * max(integers)
        if decimal_limit < max(integers) and 1000 * min(decimals) < integer_limit:
            return OPPOSITE_MARKS[separator]
        if decimal_limit > min(integers):
            return separator
    if separator == "." or table_mark:
        return table_mark or separator
    candidates = f"{text.replace(',', '')} or {decimals[0]:g}"
    raise InputError(f"{location}: {text} could be {candidates}. Write it as one of those.")
