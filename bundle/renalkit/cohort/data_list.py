"""Data lists: CSV, .xlsx, or Decathlon-style JSON."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import compress, count
from pathlib import Path
from typing import Any

from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.io.reader import get_volume_suffix, list_associated_files
from renalkit.imaging.segment_names import select_kidney_values
from renalkit.options.groups import Patient, ReadOptions, parse_kidney_values
from renalkit.options.validation import parse_option
from renalkit.tables.column_aliases import resolve_column_names
from renalkit.tables.table import Row, Table, check_columns, check_row_count, read_table, unescape_cell
from renalkit.utils.atomic_io import PathLike
from renalkit.utils.errors import InputError, require
from renalkit.utils.text_io import read_json

SPLITS = ("training", "validation", "test")
PATH_COLUMNS = ("label", "outline", "parts", "organs", "mask")
OPTIONAL_COLUMNS = (
    *("case", "subject", *PATH_COLUMNS, "split", "right_group", "left_group", "simulated"),
    *Patient.get_fields(),
    *ReadOptions.get_fields(),
)
KNOWN_COLUMNS = ("image", *OPTIONAL_COLUMNS)


@dataclass(frozen=True)
class Case:
    name: str
    subject: str
    image: Path
    label: Path | None = None
    outline: Path | None = None
    organs: Path | None = None
    parts: Path | None = None
    split: str | None = None
    groups: dict[int, str] = field(default_factory=dict)
    simulated: bool = False
    patient: Patient = field(default_factory=Patient)
    options: ReadOptions = field(default_factory=ReadOptions)
    error: str | None = None  # Validation error of this row, deferred so that only this case fails.
    mask: Path | None = None  # Existing mask, which a cohort run measures instead of segmenting the scan.
    extra_cells: dict[str, str] = field(default_factory=dict)  # Cells of user-defined columns.

    def list_image_files(self) -> list[Path]:
        frame_times = self.options.frame_times
        return [*list_associated_files(self.image), *([frame_times] if isinstance(frame_times, Path) else [])]

    def list_label_files(self) -> list[Path]:
        """Return the files of the kidney, parts and organs labels."""
        return [file for path in (self.label, self.parts, self.organs) if path for file in list_associated_files(path)]

    def list_outline_files(self) -> list[Path]:
        return list_associated_files(self.outline) if self.outline else []

    def require_valid(self) -> None:
        if self.error:
            raise InputError(self.error)


def read_data_list(path: PathLike, dataset_dir: PathLike | None = None, kidney_values: Any = None) -> list[Case]:
    """Read a data list. Relative paths are resolved against `dataset_dir`, by default the list's directory."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path}: this is a directory. Make a data list from it with `renalkit data-list`.")
    rows = read_json_rows(path) if path.suffix.lower() == ".json" else read_table(path, ["image"], OPTIONAL_COLUMNS)
    if not rows:
        raise InputError(f"{path}: it lists 0 cases. Add a row for each scan.")
    base_directory = path.parent if dataset_dir is None else Path(dataset_dir)
    cases = [parse_case(row, base_directory, parse_kidney_values(kidney_values)) for row in rows]
    # The case name is the default subject name, so dated rows with no subject cell are checked too.
    is_visit = [bool(row.get_text("subject") or row.get_text("date")) for row in rows]
    check_subject_spellings(path, (case.subject for case in compress(cases, is_visit)))
    return _deduplicate_names(cases)


def normalize_name(name: str) -> str:
    """Return a key that is equal for names that differ only in letter case, Unicode form or whitespace."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def check_subject_spellings(path: Path, subjects: Iterable[str]) -> None:
    """Reject two spellings of one subject name, which would split a patient's visits between two subjects."""
    spellings: dict[str, str] = {}
    for subject in subjects:
        if (first_spelling := spellings.setdefault(normalize_name(subject), subject)) != subject:
            look_identical = unicodedata.normalize("NFC", first_spelling) == unicodedata.normalize("NFC", subject)
            code_points = f" ({first_spelling!a} and {subject!a})" if look_identical else ""
            raise InputError(
                f"{path}: the subjects {first_spelling!r} and {subject!r}{code_points} differ only in letter case, "
                "Unicode form or spacing. If they are one patient, use one spelling. If not, give them distinct names."
            )


def read_json_rows(path: Path) -> list[Row]:
    case_numbers = count(1)

    def count_case(entry: dict[str, Any]) -> dict[str, Any]:
        """Abort parsing at the row limit, before the rest of the list is built."""
        if "image" in entry:
            check_row_count(path, next(case_numbers))
        return entry

    content = read_json(path, count_case)
    sections = content if isinstance(content, dict) else {"": content if isinstance(content, list) else []}
    kidney_values = parse_dataset_labels(sections.get("labels"))
    rows: list[Row] = []
    for split in ("", *SPLITS):
        entries = sections.get(split) or []
        require(isinstance(entries, list), f"{path}: {split}", entries, "a list of cases")
        check_row_count(path, len(rows) + len(entries))
        for entry_number, entry in enumerate(entries, start=1):
            raw_cells = entry if isinstance(entry, dict) else {"image": entry}
            factors = dict(resolve_column_names([str(key) for key in raw_cells], KNOWN_COLUMNS))
            cells: dict[str, Any] = {"kidney_values": kidney_values, "split": split}
            cells.update(zip(factors, raw_cells.values(), strict=False))
            if isinstance(channels := cells.get("image"), list) and channels:
                cells["image"] = channels[0]
            texts = {key: _format_cell(value) for key, value in cells.items() if value is not None}
            rows.append(Row(texts, f"{path}, {split} entry {entry_number}", Table(str(path), factors=factors)))
    check_columns(path, list({column: None for row in rows for column in row.cells}), KNOWN_COLUMNS)
    return rows


def _format_cell(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value).strip()


def parse_dataset_labels(labels: Any) -> str | None:
    """Return the kidney label values in a dataset.json's `labels`, separated by spaces, or None if there are none.

    Decathlon maps values to names, and nnU-Net maps names to values.
    """
    pairs = [(str(key), str(item)) for key, item in labels.items()] if isinstance(labels, dict) else []
    value_name_pairs = [(value, name) if value.isdigit() else (name, value) for value, name in pairs]
    values = select_kidney_values({name: int(value) for value, name in value_name_pairs if value.isdigit()})
    return " ".join(map(str, values)) if values else None


def get_stem(path: Path) -> str:
    return path.name[: -len(suffix)] if (suffix := get_volume_suffix(path)) else path.name


def get_case_name(image: Path) -> str:
    return image.parent.name if get_stem(image).lower() in ("image", "imaging") else get_stem(image)


def parse_case(row: Row, base_directory: Path, kidney_values: tuple[int, ...] | None) -> Case:
    def resolve_path(column: str) -> Path | None:
        text = row.get_text(column)
        return None if text is None else base_directory / Path(unescape_cell(text).replace("\\", "/")).expanduser()

    image = resolve_path("image") or base_directory
    name = unescape_cell(row.get_text("case") or "") or get_case_name(image)
    # Rows with the same case name belong to one subject, unless the subject column is set.
    subject = unescape_cell(row.get_text("subject") or row.get_text("case") or "")
    extra_cells = {column: text for column, text in row.cells.items() if column not in ("", *KNOWN_COLUMNS)}
    paths: dict[str, Any] = {column: resolve_path(column) for column in PATH_COLUMNS}
    case = Case(name, subject, image, **paths, extra_cells=extra_cells)
    try:
        require(row.get_text("image") is not None, "image", "", "the scan's path")
        split = (row.get_text("split") or "").lower() or None
        require(split in (*SPLITS, None), "split", split, "training, validation or test")
        patient: dict[str, Any] = {column: row.get_number(column) for column in ("age_years", "height_m", "weight_kg")}
        patient.update(haematocrit=row.get_fraction("haematocrit"), date=row.get_date("date"))
        patient["typical"] = row.get_text("typical")
        read: dict[str, Any] = {column: row.get_text(column) for column in ReadOptions.get_fields()}
        read["kidney_values"] = kidney_values or read["kidney_values"]
        if re.search(r"[^\d\s.,;]", read["frame_times"] or ""):
            read["frame_times"] = resolve_path("frame_times")
        groups = {side: text.lower() for side, name in SIDE_NAMES.items() if (text := row.get_text(f"{name}_group"))}
        simulated = parse_option(Case.__dataclass_fields__["simulated"], row.get_text("simulated") or False)
        case_options: dict[str, Any] = {"patient": Patient(**patient), "options": ReadOptions(**read)}
        return replace(case, split=split, groups=groups, simulated=simulated, **case_options)
    except InputError as error:
        return replace(case, error=str(error) if str(error).startswith(row.location) else f"{row.location}: {error}")


def _deduplicate_names(cases: list[Case]) -> list[Case]:
    """Make case names unique, and assign a subject to each case.

    A duplicate name gets its directory name as a prefix, then a numeric suffix. The first row with an explicit name
    keeps that name. Cases with the same image default to the same subject.
    """
    name_counts = Counter(normalize_name(case.name) for case in cases)
    reserved_names = set(name_counts)
    seen_names: set[str] = set()
    suffix_counts: Counter[str] = Counter()
    subject_by_image: dict[Path, str] = {}
    renamed_cases = []
    for case in cases:
        key = normalize_name(case.name)
        keeps_name = name_counts[key] == 1 or (case.name != get_case_name(case.image) and key not in seen_names)
        name = stem = case.name if keeps_name else f"{case.image.parent.name}_{case.name}"
        seen_names.add(key)
        while stem != case.name and normalize_name(name) in reserved_names:
            suffix_counts[stem] += 1
            name = f"{stem}_{suffix_counts[stem] + 1}"
        reserved_names.add(normalize_name(name))
        explicit_subject = case.subject if case.subject != case.name else None
        subject = explicit_subject or subject_by_image.setdefault(case.image, case.subject or name)
        renamed_cases.append(replace(case, name=name, subject=subject))
    return renamed_cases
