"""Reading and writing of tables in spreadsheet export formats."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from renalkit.tables.column_aliases import find_similar_columns, resolve_column_names
from renalkit.tables.date_parsing import DateOrder, infer_date_orders, parse_date
from renalkit.tables.number_parsing import find_unambiguous_decimal_mark, infer_decimal_mark, parse_number
from renalkit.tables.xlsx import XLSX_SUFFIXES, Line, Lines, read_sheets
from renalkit.utils.atomic_io import PathLike, write_file_atomically
from renalkit.utils.errors import InputError, print_warning, translate_read_errors
from renalkit.utils.text_io import check_text_file, read_text

MAX_TITLE_ROWS = 20  # Non-blank rows that are searched for the header row. Heuristic.
MAX_ROW_COUNT = 100_000
NEGATIVE_NUMBER_PATTERN = re.compile(r"-\d+([.,]\d+)?([eE][+-]?\d+)?")
MISSING_VALUES = {"", "na", "n/a", "#n/a", "nan", "none", "null", "-"}


@dataclass(frozen=True, eq=False)
class Table:
    """Table-wide context for parsing a cell: unit factors, decimal marks and date orders."""

    name: str
    rows: list[dict[str, str]] = field(default_factory=list)
    factors: Mapping[str, float] = field(default_factory=dict)  # From each heading's unit to the canonical unit.
    has_semicolon_delimiter: bool = False  # Spreadsheets use it in locales where the comma is the decimal mark.
    _decimal_marks: dict[str, str | None] = field(default_factory=dict)
    _date_orders: dict[str, Collection[DateOrder]] = field(default_factory=dict)

    def get_decimal_mark(self, column: str) -> str | None:
        if column not in self._decimal_marks:
            cells, location = [row.get(column, "") for row in self.rows], f"{self.name}, column {column}"
            self._decimal_marks[column] = infer_decimal_mark(cells, self._default_decimal_mark, location)
        return self._decimal_marks[column]

    def get_date_orders(self, column: str) -> Collection[DateOrder]:
        if column not in self._date_orders:
            self._date_orders[column] = infer_date_orders({row.get(column, "") for row in self.rows})
        return self._date_orders[column]

    @cached_property
    def _default_decimal_mark(self) -> str | None:
        mark = find_unambiguous_decimal_mark(cell for row in self.rows for cell in row.values())
        return mark or ("," if self.has_semicolon_delimiter else None)


@dataclass(frozen=True)
class Row:
    """Cells by normalised column name, with their source location for error messages."""

    cells: Mapping[str, str]
    location: str
    table: Table = field(default_factory=lambda: Table(""))

    def get_text(self, column: str) -> str | None:
        return self.cells.get(column) or None

    def get_number(self, column: str) -> float | None:
        """Return the value of `column` in its canonical unit, or None if it is missing."""
        if (text := self.cells.get(column, "")).lower() in MISSING_VALUES:
            return None
        value = parse_number(text, f"{self.location}, column {column}", self.table.get_decimal_mark(column))
        return value * self.table.factors.get(column, 1)

    def get_date(self, column: str) -> str | None:
        """Return the date in `column` as YYYY-MM-DD, or None if it is missing."""
        if (text := self.cells.get(column, "")).lower() in MISSING_VALUES:
            return None
        return parse_date(text, self.table.get_date_orders(column)).isoformat()

    def get_fraction(self, column: str) -> float | None:
        """Return the value of `column` as a fraction: 0.42, 42 and 42% all give 0.42."""
        value = replace(self, cells={column: self.cells.get(column, "").removesuffix("%").strip()}).get_number(column)
        return value / 100 if value and value > 1 else value

    def require_number(self, column: str) -> float:
        if (value := self.get_number(column)) is None:
            raise InputError(f"{self.location}: {column} is empty. Fill it in.")
        return value


def check_row_count(path: PathLike, row_count: int) -> None:
    if row_count > MAX_ROW_COUNT:
        raise InputError(f"{path}: it has over {MAX_ROW_COUNT:,} rows or cases, which is the limit. Split it.")


def read_table(
    path: PathLike, required: Sequence[str], optional: Sequence[str] = (), strict: Sequence[str] = ()
) -> list[Row]:
    """Return the rows below the first line that contains every `required` column, trying each delimiter or sheet.

    Parsing stops as soon as the table exceeds `MAX_ROW_COUNT`.

    Args:
        path: A CSV or XLSX file.
        required: Columns that the header row must contain.
        optional: Other recognised columns. A heading that only resembles one of them causes a warning.
        strict: Columns for which such a heading raises InputError instead.
    """
    known_columns = [*required, *optional]
    for all_lines, delimiter in _iter_table_candidates(Path(path)):
        lines = ((line_number, cells) for line_number, cells in all_lines if any(cells))
        for _, headings in islice(lines, MAX_TITLE_ROWS):
            resolved_columns = resolve_column_names(headings, known_columns)
            columns = [column for column, _ in resolved_columns]
            if set(required) <= set(columns):
                check_columns(path, columns, known_columns, strict)
                table = Table(str(path), factors=dict(resolved_columns), has_semicolon_delimiter=delimiter == ";")
                data_lines = list(islice(lines, MAX_ROW_COUNT + 1))
                check_row_count(path, len(data_lines))
                return _build_rows(table, columns, [line for line in data_lines if line[1] != headings], not delimiter)
    raise InputError(f"{path}: no header row has the columns {', '.join(required)}. Add one above the data.")


def check_columns(
    path: PathLike, columns: Sequence[str], known_columns: Sequence[str], strict: Sequence[str] = ()
) -> None:
    """Reject duplicate columns, and report unknown columns that resemble a missing known column.

    Args:
        path: The source file, for messages.
        columns: Normalised column names in the file.
        known_columns: All recognised column names.
        strict: Known columns for which a similar name raises InputError instead of printing a warning.
    """
    if duplicates := sorted({column for column in columns if column and columns.count(column) > 1}):
        raise InputError(f"{path}: the column {duplicates[0]} appears twice. Remove or rename one.")
    for column, suggestion in find_similar_columns(columns, known_columns).items():
        if suggestion in strict:
            raise InputError(f"{path}: the column {column} is not understood. Rename it to {suggestion}, or remove it.")
        print_warning(f"{path}: the column {column} is not used. If it is the {suggestion}, rename it to {suggestion}.")


def write_table(path: PathLike, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    with write_file_atomically(path) as staging_path, staging_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_format_cell(row.get(column)) for column in columns] for row in rows)


def unescape_cell(text: str) -> str:
    """Remove the leading apostrophe that prevents a spreadsheet from evaluating `text` as a formula."""
    return re.sub(r"^'(?=[=+\-@])", "", text)


def _iter_table_candidates(path: Path) -> Iterator[tuple[Iterable[Line], str]]:
    """Yield (lines, delimiter) for each CSV delimiter, or for each sheet with an empty delimiter."""
    if path.suffix.lower() in XLSX_SUFFIXES:
        yield from ((lines, "") for lines in read_sheets(check_text_file(path), MAX_TITLE_ROWS + MAX_ROW_COUNT + 1))
        return
    stream = io.StringIO(read_text(path), newline="")
    for delimiter in ",;\t|":
        stream.seek(0)
        yield _iter_csv_lines(stream, delimiter, path), delimiter


def _iter_csv_lines(stream: io.StringIO, delimiter: str, path: Path) -> Iterator[Line]:
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    with translate_read_errors(path, "CSV"):
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]


def _build_rows(table: Table, columns: list[str], lines: Lines, is_sheet: bool) -> list[Row]:
    rows = []
    for line_number, cells in lines:
        location = f"{table.name}, line {line_number}"
        # In a workbook, cells to the right of the table contain notes.
        if any(cells[len(columns) :]) and not is_sheet:
            raise InputError(f"{location}: more cells than columns. Quote any value that holds a comma.")
        if any(cells[: len(columns)]):
            table.rows.append(dict(zip(columns, cells, strict=False)))
            rows.append(Row(table.rows[-1], location, table))
    return rows


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}" if math.isfinite(value) else ""
    # A leading apostrophe stops a spreadsheet from running text as a formula.
    is_formula = isinstance(value, str) and value.lstrip().startswith(tuple("=+-@"))
    return f"'{value}" if is_formula and not NEGATIVE_NUMBER_PATTERN.fullmatch(value) else value
