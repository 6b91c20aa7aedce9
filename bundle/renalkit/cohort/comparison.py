"""Agreement between two readers' masks of the same scans, or between a reader's and a model's."""

import statistics
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from renalkit.cohort.data_list import Case, get_case_name, read_data_list
from renalkit.cohort.loading import load_all, load_case_scan
from renalkit.cohort.metrics import compute_overlap_scores
from renalkit.cohort.summary import read_cohort_entries
from renalkit.imaging.geometry import SIDE_NAMES, Grid
from renalkit.imaging.image import Image
from renalkit.imaging.io.reader import get_volume_suffix
from renalkit.imaging.labels import read_kidneys
from renalkit.measure.agreement import STATISTICS, compute_bland_altman
from renalkit.pipeline.case_derivation import update_case
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.result_files import MASK_FILES, MASK_NAME, REPORT_NAME
from renalkit.report.page import render_comparison_page
from renalkit.tables.table import write_table
from renalkit.tables.xlsx import XLSX_SUFFIXES
from renalkit.utils.atomic_io import PathLike
from renalkit.utils.errors import InputError, print_warning
from renalkit.utils.output_manifest import OutputManifest

PAGE_NAME = "agreement.html"
VOLUME_COLUMNS = ("first_ml", "second_ml")
OVERLAP_METRICS = ("dice", "mean_surface_mm", "hausdorff95_mm")
LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".json", *XLSX_SUFFIXES)


def compare(first: PathLike, second: PathLike, out: PathLike) -> list[dict[str, Any]]:
    """Compare two sets of masks, and write the agreement tables and page.

    Cases are paired by name, unless each argument is itself a single case.

    Args:
        first: Mask file, case directory, cohort directory, directory of masks, or data list with labels.
        second: Masks to compare with `first`, in any of the same forms.
        out: Output directory.

    Returns:
        The rows of `out`/agreement.csv: one for single kidneys and one for total volumes.
    """
    first_cases, second_cases = (_find_mask_cases(Path(source)) for source in (first, second))
    if len(first_cases) == len(second_cases) == 1 and _is_explicit_pair(Path(first), Path(second)):
        second_cases = dict(zip(first_cases, second_cases.values(), strict=True))
    if not (paired_cases := [case for name, case in first_cases.items() if name in second_cases]):
        remedy = "Give each case the same name in both, or give two mask files."
        raise InputError(f"{first} and {second} have no case in common. {remedy}")
    if unpaired_names := sorted(first_cases.keys() ^ second_cases.keys()):
        print_warning(f"These cases are in only one of the two, and are left out: {', '.join(unpaired_names)}.")
    rows_by_case = load_all(paired_cases, lambda case: _score_pair(case, second_cases[case.name]), "comparing")
    if not (kidney_rows := [row for rows in rows_by_case for row in rows]):
        raise InputError(f"{first} and {second} mark no kidney. Check the paths.")
    total_rows = [
        {"case": rows[0]["case"]} | {name: sum(row[name] for row in rows) for name in VOLUME_COLUMNS}
        for rows in rows_by_case
        if rows
    ]
    overlaps = {name: [row[name] for row in kidney_rows if row[name] is not None] for name in OVERLAP_METRICS}
    mean_overlaps = {name: statistics.fmean(values) for name, values in overlaps.items() if values}
    rows_by_level = {"single kidneys": kidney_rows, "total volumes": total_rows}
    summary = [
        {"of": name, "count": len(rows), **dict.fromkeys(OVERLAP_METRICS)}
        | (mean_overlaps if rows is kidney_rows else {})
        | compute_bland_altman([row["first_ml"] for row in rows], [row["second_ml"] for row in rows])
        for name, rows in rows_by_level.items()
    ]
    page = render_comparison_page([str(first), str(second)], summary, rows_by_level, unpaired_names)
    with OutputManifest(out).write_atomically(inputs=[first, second]) as staging_directory:
        write_table(staging_directory / "pairs.csv", ["case", "side", *VOLUME_COLUMNS, *OVERLAP_METRICS], kidney_rows)
        write_table(staging_directory / "agreement.csv", ["of", "count", *OVERLAP_METRICS, *STATISTICS], summary)
        (staging_directory / PAGE_NAME).write_text(page, encoding="utf-8")
    return summary


def _is_explicit_pair(first: Path, second: Path) -> bool:
    """Return whether two single-case arguments can be paired regardless of their case names.

    This is true if each is a mask file or a case directory. It is also true for a case directory and a data list,
    because the data list's scan is checked against the scan that the result records.
    """

    def get_source_type(path: Path) -> str:
        if path.is_file():
            return "data list" if path.suffix.lower() in LIST_SUFFIXES else "mask"
        return "case" if (path / REPORT_NAME).is_file() else "collection"

    source_types = {get_source_type(first), get_source_type(second)}
    return source_types <= {"mask", "case"} or source_types == {"case", "data list"}


def _find_mask_cases(path: Path) -> dict[str, Case]:
    """Return cases by name, with the mask as `label`. If the scan is unknown, a mask is also used as `image`."""
    if not path.exists():
        raise InputError(f"{path}: no such file or directory. Check the path.")
    if path.is_file() and path.suffix.lower() in LIST_SUFFIXES:
        cases = [replace(case, label=case.label or case.mask) for case in read_data_list(path)]
    elif path.is_dir() and (entries := read_cohort_entries(path)):
        cases = []
        for entry in (entry for entry in entries if not entry.error):
            mask_path = path / entry.folder / MASK_NAME
            cases.append(Case(entry.name, entry.name, mask_path, _find_current_mask(mask_path.parent)))
    else:
        files = [path] if path.is_file() else filter(get_volume_suffix, sorted(path.iterdir()))
        cases = [Case(name := get_case_name(file), name, file, file) for file in files]
        if path.name in MASK_FILES and (path.parent / REPORT_NAME).is_file() and not _find_current_mask(path.parent):
            cases = []
    if not (cases_by_name := {case.name: case for case in cases if case.label}):
        raise InputError(f"{path}: it has no masks. Give results, mask files, or a data list with a label column.")
    return cases_by_name


def _find_current_mask(path: Path) -> Path | None:
    """Return the file with the current mask of the case directory `path`, or None if it is rejected or unreadable."""
    try:
        directory = CaseDirectory(path)
        if directory.review.state == "rejected":
            raise InputError(f"{path}: its mask was rejected ({directory.review.reason}).")
        if len(changed_names := [name for name in directory.changed_names if name in MASK_FILES]) == 1:
            return path / changed_names[0]
        if changed_names or directory.state.written_step != directory.state.step:
            update_case(path)
    except InputError as error:
        print_warning(f"{error} It is left out.")
        return None
    return path / MASK_NAME


def _score_pair(first: Case, second: Case) -> list[dict[str, Any]]:
    """Return per-kidney metrics for two cases.

    A real scan is used if either case has one, because it identifies the sides most reliably.
    """
    scan_case = first if _has_scan(first) else second
    scan = load_case_scan(scan_case, "any")
    for case in (first, second):
        case.require_valid()
        _require_same_scan(case, scan, scan_case)
    if not _has_scan(scan_case):
        scan = _build_substitute_scan(scan.grid, (first, second))
    label, mask = (read_kidneys(case.label or "", scan, case.options) for case in (first, second))
    return [
        {"case": first.name, "side": side_name, "first_ml": scores["label_ml"], "second_ml": scores["volume_ml"]}
        | scores
        for side, side_name in SIDE_NAMES.items()
        if (scores := compute_overlap_scores(mask, label, side))
    ]


def _has_scan(case: Case) -> bool:
    return case.image != case.label and case.image.name != MASK_NAME


def _build_substitute_scan(grid: Grid, cases: tuple[Case, Case]) -> Image:
    """Return an image on `grid` whose midline lies between the kidneys of the first mask that has both.

    If neither mask has both, the image is blank and has no midline, so each mask's values or names give its side.
    """
    blank = Image(np.zeros(grid.shape, np.uint8), grid.affine)
    x_mm = np.broadcast_to(grid.get_coordinates_mm()[0], grid.shape)
    for case in cases:
        with suppress(InputError):  # The side of a single kidney may be unknown until there is a midline.
            sides = read_kidneys(case.label or "", blank, case.options).voxels
            if all(side in sides for side in SIDE_NAMES):
                right_mm, left_mm = (x_mm[sides == side].mean() for side in SIDE_NAMES)
                return blank.replace_voxels(((left_mm < x_mm) & (x_mm < right_mm)).astype(np.uint8))
    return blank


def _require_same_scan(case: Case, scan: Image, scan_case: Case) -> None:
    """Raise InputError if `case` is a stored result whose recorded scan differs from that of `scan_case`."""
    if case.image.name != MASK_NAME or (case_directory := CaseDirectory(case.image.parent)).report is None:
        return
    if scan_case.image.name == MASK_NAME:
        directories = (case_directory, CaseDirectory(scan_case.image.parent))
        fingerprints = {directory.state.inputs.scan.fingerprint for directory in directories if directory.has_result}
        is_same_scan = len(fingerprints - {None}) < 2
    else:
        is_same_scan = scan_case.image == scan_case.label or case_directory.holds_scan(scan)
    if not is_same_scan:
        cause = f"it is the result of another scan than {scan_case.image}"
        raise InputError(f"{case_directory.path}: {cause}. Check the cases' names.")
