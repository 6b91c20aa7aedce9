"""Reading of .xlsx sheets as the text cells that a CSV export would contain."""

import datetime
import re
import warnings
import zipfile
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from renalkit.utils.errors import InputError, print_warning, translate_read_errors

XLSX_SUFFIXES = (".xlsx", ".xlsm")
MAX_UNCOMPRESSED_BYTES = 256 * 2**20
MAX_COLUMN_COUNT = 1000
MAX_SHEET_ROW_COUNT = 2**20  # Including blank rows.
SLASHED_DATE_PATTERN = re.compile(r"\d\d?/\d\d?/\d{2,4}")
MERGED_RANGE_PATTERN = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
# A formula cell with no cached value in sheet XML. Type "str" is excluded, because it denotes an empty text result.
UNCALCULATED_FORMULA_PATTERN = re.compile(
    rb'<c r="([A-Z]+\d+)"(?![^<>]*t="str")[^<>]*><f[^<>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)
UNCALCULATED_PLACEHOLDER = "a formula with no saved value"

Line = tuple[int, list[str]]  # A line number and its cells.
Lines = list[Line]


def read_sheets(path: Path, max_line_count: int) -> list[Lines]:
    """Return each visible sheet, truncated after `max_line_count` non-blank rows."""
    import openpyxl

    with translate_read_errors(path, "a workbook"), warnings.catch_warnings(action="ignore"):
        with zipfile.ZipFile(path) as archive:
            size_bytes = sum(member.file_size for member in archive.infolist())
        if size_bytes > MAX_UNCOMPRESSED_BYTES:
            raise InputError(f"{path}: it unpacks to over {MAX_UNCOMPRESSED_BYTES // 2**20} MB. Save one sheet as CSV.")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            return [_read_sheet(sheet, path, max_line_count) for sheet in sheets]


def _read_sheet(sheet: Any, path: Path, max_line_count: int) -> Lines:
    sheet.reset_dimensions()  # Some programs write incorrect sheet dimensions.
    cells, line_count = {}, 0
    for row_number, row in enumerate(islice(sheet.iter_rows(values_only=True), MAX_SHEET_ROW_COUNT), start=1):
        cells[row_number] = list(row[:MAX_COLUMN_COUNT])
        line_count += any(_format_cell(value, False) for value in cells[row_number])
        if line_count == max_line_count:
            break
    with sheet._get_source() as source:  # Read-only mode limits memory use, but hides merged cells and formulas.
        _fill_implicit_cells(cells, source.read(), path)
    # Given dates in another locale's order, a spreadsheet leaves some as text and swaps day and month in the rest.
    is_text_date = SLASHED_DATE_PATTERN.fullmatch
    mixed_columns = {index for row in cells.values() for index, cell in enumerate(row) if is_text_date(str(cell))}
    return [
        (row_number, [_format_cell(cell, index in mixed_columns) for index, cell in enumerate(row)])
        for row_number, row in cells.items()
    ]


def _fill_implicit_cells(cells: dict[int, list[Any]], xml: bytes, path: Path) -> None:
    """Fill, in place, merged cells and uncalculated formulas, which a spreadsheet displays but stores as empty."""
    from openpyxl.utils import range_boundaries

    def set_cell(row_number: int, column: int, value: Any) -> None:
        if row_number in cells and column <= MAX_COLUMN_COUNT:
            cells[row_number] += [None] * (column - len(cells[row_number]))
            cells[row_number][column - 1] = value

    for cell_reference in (uncalculated_references := UNCALCULATED_FORMULA_PATTERN.findall(xml)):
        column, row_number, *_ = range_boundaries(cell_reference.decode())
        set_cell(row_number, column, UNCALCULATED_PLACEHOLDER)
    if uncalculated_references:
        remedy = "Open the file in a spreadsheet, and save it."
        print_warning(f"{path}: {uncalculated_references[0].decode()} is {UNCALCULATED_PLACEHOLDER}. {remedy}")
    for cell_reference in MERGED_RANGE_PATTERN.findall(xml):
        column, top_row, _, bottom_row = range_boundaries(cell_reference.decode())
        if len(cells.get(top_row, ())) >= column:
            for row_number in range(top_row + 1, min(bottom_row, len(cells)) + 1):
                set_cell(row_number, column, cells[top_row][column - 1])


def _format_cell(value: Any, may_be_swapped: bool) -> str:
    if isinstance(value, datetime.datetime):
        swapped_suffix = f" or {value:%Y-%d-%m}" if may_be_swapped and value.month != value.day <= 12 else ""
        return f"{value:%Y-%m-%d}{swapped_suffix}"
    if isinstance(value, float):
        # A fourth decimal digit prevents 1.234 from being parsed as 1234.
        return str(int(value)) if value.is_integer() else re.sub(r"(\.\d{3})$", r"\g<1>0", repr(value))
    return "" if value is None else str(value).strip()
