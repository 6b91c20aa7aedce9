"""Data list generation from a directory of scans."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from renalkit.cohort import data_list
from renalkit.cohort.data_list import PATH_COLUMNS, Case, get_case_name, get_stem
from renalkit.cohort.dicom_discovery import expand_dicom_rows
from renalkit.cohort.loading import load_all, load_case_label, load_case_outline, load_case_scan
from renalkit.imaging.io.archives import is_archive
from renalkit.imaging.io.dicom.planes import is_dicom, read_planes
from renalkit.imaging.io.reader import get_volume_suffix, read_header
from renalkit.imaging.segment_names import SegmentCategory, classify_segment_name, parse_side
from renalkit.options.groups import parse_kidney_values
from renalkit.tables.table import Row, write_table
from renalkit.utils.atomic_io import PathLike, get_relative_path, list_files
from renalkit.utils.errors import InputError, print_warning
from renalkit.utils.text_io import read_json

# Words in a file or directory name that identify its role, that is, its column in the data list.
KEYWORDS_BY_ROLE = {
    "label": (
        *("label", "labels", "labelstr", "labelsts", "mask", "masks"),
        *("seg", "segmentation", "segmentations", "gt", "kidneys"),
    ),
    "outline": ("outline", "outlines"),
    "parts": ("parts",),
    "organs": ("organs",),
    "image": ("image", "images", "imagestr", "imagests", "imaging", "img", "scan", "scans", "volume", "ct", "dicom"),
}
ROLE_BY_KEYWORD = {word: role for role, words in KEYWORDS_BY_ROLE.items() for word in words}
WORD_SEPARATOR = re.compile(r"[\s._-]+|(?<=[A-Za-z])(?=\d)")
COLUMNS = ("case", "subject", "date", "image", "series", *PATH_COLUMNS, "split", "kidney_values")


def make_data_list(folder: PathLike, out: PathLike, *, kidney_values: Any = None) -> list[Case]:
    """Write a CSV data list of the scans in `folder` to `out`, then load every case to validate it.

    A single InputError lists all invalid cases, so that the data list can be corrected in one pass.
    """
    folder, out = Path(folder), Path(out)
    if not folder.is_dir():
        raise InputError(f"{folder}: no such directory. Give the directory that holds the scans.")
    if out.exists() or out.suffix.lower() != ".csv":
        raise InputError(f"{out}: it exists already, or does not end in .csv. Choose a new name for the list.")
    json_path = folder / "dataset.json"
    rows = [dict(row.cells) for row in data_list.read_json_rows(json_path)] if json_path.is_file() else []
    if not (rows := rows or expand_dicom_rows(folder, _group_files_by_case(folder))):
        remedy = "It should hold NIfTI, NRRD or MetaImage files, or DICOM directories."
        raise InputError(f"{folder}: no scans found. {remedy}")
    json_values = data_list.parse_dataset_labels(read_json(json_path).get("labels")) if json_path.is_file() else None
    kidney_values = parse_kidney_values(kidney_values) or parse_kidney_values(json_values) or ()
    for row in rows:
        row["kidney_values"] = " ".join(map(str, kidney_values))
        row["split"] = row.get("split") or ("test" if "imagesTs" in row.get("image", "") else "")
        row["case"] = row.get("case") or get_case_name(Path(row.get("image", "")))
        row["subject"] = row.get("subject") or row["case"]
        for role in {"image", *PATH_COLUMNS} & row.keys():
            row[role] = Path(get_relative_path((folder / row[role]).resolve(), out.resolve().parent)).as_posix()
    columns = dict.fromkeys([*COLUMNS, *(column for row in rows for column in row)])
    write_table(out, [column for column in columns if any(row.get(column) for row in rows) or column == "image"], rows)
    cases = [data_list.parse_case(Row(row, f"{out}, case {row['case']}"), out.resolve().parent, None) for row in rows]
    has_labels = any(case.label for case in cases)

    def validate_case(case: Case) -> None:
        scan = load_case_scan(case, "any")
        load_case_outline(case, scan)
        if case.label or (has_labels and case.split != "test" and not case.outline):
            load_case_label(case, scan)
        for path in filter(None, (case.parts, case.organs)):
            read_header(path)

    load_all(cases, validate_case, "checking")
    return cases


def _group_files_by_case(directory: Path) -> list[dict[str, str]]:
    """Return one row per case. Files belong to the same case if their paths differ only in role keywords."""
    rows_by_key: dict[str, dict[str, str]] = defaultdict(dict)
    for path in _find_scan_paths(directory):
        relative_path = path.relative_to(directory)
        stem = get_stem(relative_path)
        role, name_parts = "image", []
        has_channel_index = relative_path.parent.name in ("imagesTr", "imagesTs") and re.search(r"_\d{4}$", stem)
        if has_channel_index and (directory / "dataset.json").is_file():
            # nnU-Net appends a channel index to the case name. Only channel 0 is listed.
            if not stem.endswith("_0000"):
                continue
            stem = stem.removesuffix("_0000")
        for part in relative_path.parent.parts:
            role = ROLE_BY_KEYWORD.get(part.lower(), role)
            name_parts += [] if part.lower() in ROLE_BY_KEYWORD else [part]
        for word in WORD_SEPARATOR.split(stem):
            if ROLE_BY_KEYWORD.get(word.lower(), "image") != "image":
                role = ROLE_BY_KEYWORD[word.lower()]
        words = WORD_SEPARATOR.split("_".join([*name_parts, stem]).lower())
        row = rows_by_key["_".join(word for word in words if word not in ROLE_BY_KEYWORD)]
        if role in row:
            cause = f"{row[role]} and {relative_path} look like the same case's {role}"
            raise InputError(f"{directory}: {cause}. Move one.")
        row[role] = relative_path.as_posix()
        if role == "image":
            name_parts += [] if stem.lower() in ROLE_BY_KEYWORD else [stem]
            row["case"] = "_".join(name_parts) or stem or directory.name
    return [{"case": key} | row for key, row in sorted(rows_by_key.items())]


def _find_scan_paths(directory: Path) -> list[Path]:
    """Return the volume files, the directories of per-organ masks, and each DICOM case's top-level directory."""
    files, scan_paths = list_files(directory), {}
    organ_mask_directories = {path.parent for path in files if _is_single_kidney_mask(path)}
    for path in files:
        parts = path.relative_to(directory).parts
        case_root = directory.joinpath(*parts[: min(2 if parts[0].lower() in ROLE_BY_KEYWORD else 1, len(parts) - 1)])
        if get_volume_suffix(path):
            scan_paths[path.parent if path.parent in organ_mask_directories else path] = True
        elif is_archive(path):
            print_warning(f"{path} is not listed. Unzip it, or add a row with it as the image.")
        elif case_root not in scan_paths and is_dicom(path) and read_planes(path):
            scan_paths[case_root] = True
    # A directory that directly contains DICOM files is one entry, which also covers the series in its subdirectories.
    return [path for path in scan_paths if get_volume_suffix(path) or scan_paths.keys().isdisjoint(path.parents)]


def _is_single_kidney_mask(path: Path) -> bool:
    """Return whether the file is in a label directory and named only by kidney and side, as in kidney_left.nii.gz."""
    stem = get_stem(path)
    if ROLE_BY_KEYWORD.get(path.parent.name.lower()) != "label" or len(WORD_SEPARATOR.split(stem)) != 2:
        return False
    return classify_segment_name(stem) == SegmentCategory.KIDNEY and parse_side(stem) is not None
