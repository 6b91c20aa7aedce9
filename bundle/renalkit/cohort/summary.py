"""A cohort's summary tables and index page, built from its case directories."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from renalkit.cohort import longitudinal
from renalkit.cohort.failures import format_failure
from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.pipeline.case_directory import LOCK_NAME, CaseDirectory
from renalkit.pipeline.provenance import SCAN_SELECTORS, require_unchanged_scan, resolve_candidate_paths
from renalkit.pipeline.result_files import MASK_NAME, REPORT_NAME
from renalkit.report.display_labels import UROGRAPHY_LABELS, format_changes
from renalkit.report.page import render_index_page
from renalkit.report.schema import Report, Review
from renalkit.tables.table import write_table
from renalkit.utils.atomic_io import PathLike, get_relative_path, is_input
from renalkit.utils.concurrency import map_in_parallel
from renalkit.utils.errors import InputError, print_warning
from renalkit.utils.locking import hold_lock
from renalkit.utils.output_manifest import OutputManifest

SUMMARY_NAME = "summary.csv"
SUBJECTS_NAME = "subjects.csv"
VISITS_NAME = "visits.csv"
CYST_CHANGES_NAME = "cyst_changes.csv"
INDEX_NAME = "index.html"
# Report fields that are copied into summary.csv.
PER_SIDE_FIELDS = ("volume_ml", "length_mm", "gfr_ml_min", "split_percent")
PER_CASE_FIELDS = ("total_volume_ml", "volume_of", "httkv_ml_m", "mayo_class", "total_gfr_ml_min", "confidence")
CYST_FIELDS = ("total_cyst_volume_ml", "cystic_index_percent")
# These are columns only if a case has a value.
OPTIONAL_FIELDS = (
    *("total_non_cystic_volume_ml", "total_cyst_count", "total_cyst_surface_cm2", "total_exophytic_cyst_volume_ml"),
    *("total_volume_without_exophytic_ml", "mayo_class_without_exophytic", "mayo_margin_percent"),
    *("total_ellipsoid_volume_ml", "liver_volume_ml", "height_adjusted_liver_volume_ml_m", "liver_cyst_volume_ml"),
    *("spleen_volume_ml", "total_gfr_sd_ml_min", "total_gfr_ml_min_1_73m2"),
)
SERIES_FIELDS = (*UROGRAPHY_LABELS, "gfr_sd_ml_min")  # Of each side.
PATIENT_FIELDS = ("date", "age_years", "height_m")
ORIGIN_FIELDS = ("mask_source", "mask_file", "model_file", "model_digest", "mask_version")  # Of `Report.review`.
COLUMNS = [
    *("case", "subject", "date", "status", "doubtful", "flags"),
    *(f"{side}_{name}" for name in PER_SIDE_FIELDS for side in SIDE_NAMES.values()),
    *PER_CASE_FIELDS,
    *("folder", "error"),
    *CYST_FIELDS,
    *("age_years", "height_m", "no_mayo_class_because"),
    *("review", "reviewed_by", "reviewed_at", "rejected_because", "changed_after_review"),
    *(*ORIGIN_FIELDS, "edited_by"),
]
EXPORT_NAMES = {False: "accepted.csv", True: "accepted_dce.csv"}  # Keyed by whether the scan is a time series.
EXPORT_COLUMNS = ["case", "subject", "image", "label", "simulated", "series", "orientation", "frame", "frame_times"]
PENDING_MESSAGE = "Its numbers are not yet up to date. Open the study with `renalkit review`, or run the cohort again."


@dataclass(frozen=True)
class CohortEntry:
    """A data list row, as stored in the manifest of the cohort's output directory."""

    name: str
    subject: str
    folder: str
    date: str | None = None
    own_cells: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    simulated: bool = False


class CaseSummary(NamedTuple):
    """A case's row of summary.csv. `directory` is None if the case failed, and `report` unless its status is "ok"."""

    entry: CohortEntry
    row: dict[str, Any]
    directory: CaseDirectory | None = None
    report: Report | None = None


def read_cohort_entries(directory: Path) -> list[CohortEntry]:
    """Return the entries of a cohort directory, or the single entry of a case directory.

    If the manifest lists no cases, each subdirectory that contains a report is an entry.
    """
    if (directory / REPORT_NAME).is_file():
        return [CohortEntry(name := directory.resolve().name, name, ".")]
    if stored_entries := OutputManifest(directory).metadata.get("cases"):
        return [CohortEntry(**entry) for entry in stored_entries]
    names = sorted(path.parent.name for path in directory.glob(f"*/{REPORT_NAME}"))
    return [CohortEntry(name, name, name) for name in names]


def read_case(output_directory: Path, entry: CohortEntry) -> CaseSummary:
    """Return the current state of a case. An error becomes its row's `error`, and outdated numbers are left out."""
    directory, report, error = None, None, entry.error
    try:
        if not error:
            opened = CaseDirectory(output_directory / entry.folder)
            require_unchanged_scan(opened.state.inputs, opened.path)
            if not (error := opened.state.error):
                directory, report = opened, opened.report if opened.has_current_numbers else None
    except Exception as exception:
        directory, error = None, format_failure(exception)
    row = build_summary_row(entry.name, report, entry.folder) | (
        _build_review_cells(directory.review) if directory else {}
    )
    row |= {"subject": entry.subject, "date": entry.date or row["date"], "error": error}
    if directory and not report:
        row |= {"status": "pending", "folder": entry.folder, "error": PENDING_MESSAGE}
    row |= {f"given_{name}" if name in row else name: text for name, text in entry.own_cells.items()}
    return CaseSummary(entry, row, directory, report)


def write_summary(
    output_directory: Path, entries: list[CohortEntry], same_patient: bool, inputs: Iterable[PathLike] = ()
) -> list[dict[str, Any]]:
    """Store a cohort's list of cases, write its tables, and return the rows of summary.csv.

    Args:
        output_directory: Output directory of the cohort.
        entries: One entry per case.
        same_patient: Asserts that each subject's scans belong to one patient, even if the kidneys are dissimilar.
        inputs: Input files, which must not be overwritten.
    """
    with hold_lock(output_directory / LOCK_NAME):
        manifest = OutputManifest(output_directory)
        previous_names = {entry["folder"] for entry in manifest.metadata.get("cases", ()) if not entry["error"]}
        if dropped_names := sorted(previous_names - {entry.folder for entry in entries}):
            cause = f"the list no longer has {len(dropped_names)} of its cases, such as {dropped_names[0]}"
            print_warning(f"{output_directory}: {cause}. Their directories remain, but are left out of the tables.")
        manifest.metadata |= {"cases": [asdict(entry) for entry in entries], "same_patient": same_patient}
        cases = [read_case(output_directory, entry) for entry in entries]
        _write_tables(manifest, cases, list(inputs), export=_was_exported(manifest))
    return [case.row for case in cases]


def refresh_tables(directory: Path, *, export: bool = False) -> dict[Path, int]:
    """Rewrite the tables of `directory` from its cases' current states, and return the row count of each data list.

    Args:
        directory: Cohort directory. Any other directory of results gets only the data lists of accepted masks.
        export: Whether to write those data lists even if they were never exported. Raises InputError if they are empty.
    """
    if "cases" not in (manifest := OutputManifest(directory)).metadata:
        if (directory / INDEX_NAME).is_file() and (directory / SUMMARY_NAME).is_file():
            raise InputError(
                f"{directory}: its list of cases is missing. Run `renalkit cohort` again, with this --out."
            )
        if not (export or _was_exported(manifest)):
            return {}
    with hold_lock(directory / LOCK_NAME):
        manifest, cases = (
            OutputManifest(directory),
            [read_case(directory, entry) for entry in read_cohort_entries(directory)],
        )
        row_counts = _write_tables(manifest, cases, [], export=export or _was_exported(manifest))
    if export and not row_counts:
        raise InputError("No mask has been accepted yet.")
    return row_counts


def refresh_parent_tables(case_directory: Path) -> None:
    """Rewrite the tables of the cohort that `case_directory` belongs to, if any."""
    if (case_directory / REPORT_NAME).is_file() and CaseDirectory(case_directory).state.inputs.in_cohort:
        try:
            refresh_tables(case_directory.resolve().parent)
        except InputError as error:
            print_warning(f"The study's tables are not up to date. {error}")


def refresh_subject_growth(directory: Path, entries: list[CohortEntry]) -> None:
    """Bring the growth in the reports of one subject's `entries` up to date, without the slower tables."""
    with hold_lock(directory / LOCK_NAME):
        if "cases" in (metadata := OutputManifest(directory).metadata):
            cases = [read_case(directory, entry) for entry in entries]
            _update_subjects(directory, cases, same_patient=metadata["same_patient"])


def _update_subjects(directory: Path, cases: list[CaseSummary], *, same_patient: bool) -> list[longitudinal.Subject]:
    """Compute each subject's growth, write it to the reports, and replace each of `cases` whose report changed."""
    scans = [
        longitudinal.SubjectScan(
            entry.name, entry.subject, report, row["review"], case_directory, entry.own_cells, entry.date
        )
        for entry, row, case_directory, report in cases
    ]
    groups = longitudinal.group_by_subject(scans)
    subjects = map_in_parallel(partial(longitudinal.analyse_subject, same_patient=same_patient), groups)
    changed_names = {name for subject in subjects for name in longitudinal.write_growth_to_reports(subject)}
    cases[:] = [read_case(directory, case.entry) if case.entry.name in changed_names else case for case in cases]
    return subjects


def _write_subject_tables(
    manifest: OutputManifest, directory: Path, subjects: list[longitudinal.Subject]
) -> list[dict[str, Any]]:
    """Write subjects.csv, visits.csv and cyst_changes.csv to `directory`, and return the rows of the first."""
    cells = list(map(longitudinal.select_constant_cells, subjects))
    own_columns = list(dict.fromkeys(column for subject_cells in cells for column in subject_cells))
    rows = [longitudinal.build_subject_row(subject) | entry for subject, entry in zip(subjects, cells, strict=True)]
    write_table(directory / SUBJECTS_NAME, [*longitudinal.SUBJECT_COLUMNS, *own_columns], rows)
    for name, columns, build_rows in (
        (VISITS_NAME, longitudinal.VISIT_COLUMNS, longitudinal.build_visit_rows),
        (CYST_CHANGES_NAME, longitudinal.CYST_CHANGE_COLUMNS, longitudinal.build_cyst_change_rows),
    ):
        if name not in manifest.digests and (path := manifest.directory / name).exists():  # It may be the data list.
            print_warning(f"{path} is not renalkit's, so that table is not written. Rename the file.")
        elif table_rows := [row for subject in subjects for row in build_rows(subject)]:
            write_table(directory / name, columns, table_rows)
    return rows


def _was_exported(manifest: OutputManifest) -> bool:
    """Return whether data lists of accepted masks were written here. Without a manifest, their header shows it."""
    paths, header = [manifest.directory / name for name in EXPORT_NAMES.values()], ",".join(EXPORT_COLUMNS).encode()
    return any(
        path.name in manifest.digests or (path.is_file() and path.read_bytes().startswith(header)) for path in paths
    )


def _write_tables(
    manifest: OutputManifest, cases: list[CaseSummary], inputs: list[PathLike], *, export: bool
) -> dict[Path, int]:
    """Write every table in one commit, and return the row count of each data list of accepted masks.

    The growth in each case's report is brought up to date first, and with it the entry in `cases`.
    """
    directory, subjects = manifest.directory, []
    if "cases" in manifest.metadata:
        subjects = _update_subjects(directory, cases, same_patient=manifest.metadata["same_patient"])
    rows = [case.row for case in cases]
    export_names = [name for name in EXPORT_NAMES.values() if export and not is_input(directory / name, inputs)]
    row_counts, related_names = {}, [*export_names, *manifest.digests.keys() & {VISITS_NAME, CYST_CHANGES_NAME}]
    with manifest.write_atomically(inputs=inputs, related_names=related_names) as staging_directory:
        if "cases" in manifest.metadata:
            write_table(
                staging_directory / SUMMARY_NAME, list(dict.fromkeys(name for row in rows for name in row)), rows
            )
            subject_rows = _write_subject_tables(manifest, staging_directory, subjects)
            (staging_directory / INDEX_NAME).write_text(render_index_page(rows, subject_rows), encoding="utf-8")
        for name in export_names:
            if export_rows := list(filter(None, (_build_export_row(directory, case, name) for case in cases))):
                write_table(staging_directory / name, EXPORT_COLUMNS, export_rows)
                row_counts[directory / name] = len(export_rows)
    return row_counts


def find_exported_scan(case: CaseSummary) -> Path | None:
    """Return the path of the case's scan if its mask belongs in a data list of accepted masks, and otherwise None."""
    if not (case.directory and case.report and case.report.kidneys and case.row["review"] == "accepted"):
        return None
    return resolve_candidate_paths(case.directory.state.inputs.scan_paths, case.directory.path)


def _build_export_row(output_directory: Path, case: CaseSummary, export_name: str) -> dict[str, Any] | None:
    """Return the case's row in the data list `export_name`, or None if it does not belong there."""
    entry, row, directory, report = case
    if not (directory and report and report.kidneys and row["review"] == "accepted"):
        return None
    inputs, root = directory.state.inputs, output_directory.resolve()
    if EXPORT_NAMES[report.scan.frames > 1] != export_name:
        return None
    if (image_path := find_exported_scan(case)) is None:
        print_warning(f"{directory.path}: its scan is no longer there, so it is left out of {export_name}.")
        return None
    paths = {"image": Path(get_relative_path(image_path, root)), "label": Path(entry.folder, MASK_NAME)}
    return {
        **{"case": entry.name, "subject": entry.subject, "simulated": "yes" * entry.simulated},
        **{name: path.as_posix() for name, path in paths.items()},
        **{name: inputs.options.get(name) for name in SCAN_SELECTORS},
        "frame_times": " ".join(map(str, inputs.options.get("frame_times", ()))),
    }


def _build_review_cells(review: Review) -> dict[str, Any]:
    return {name: getattr(review, name) for name in ORIGIN_FIELDS} | {
        "review": review.state,
        "reviewed_by": review.by,
        "reviewed_at": review.at,
        "rejected_because": review.reason,
        "changed_after_review": format_changes(map(dict, review.changes)) or None,
        "edited_by": "; ".join(review.edited_by) or None,
    }


def build_summary_row(name: str, report: Report | None, directory_name: str | None) -> dict[str, Any]:
    row = dict.fromkeys(COLUMNS) | {"case": name, "status": "failed"}
    if report is None:
        return row
    for field_name in (*PER_SIDE_FIELDS, *(SERIES_FIELDS if report.scan.frames > 1 else ())):
        row |= {f"{side}_{field_name}": getattr(kidney, field_name) for side, kidney in report.kidneys.items()}
    row |= {"status": "ok", "doubtful": "yes" if report.doubtful else "no", "flags": " ".join(report.flags)}
    row |= {name: getattr(report, name) for name in (*PER_CASE_FIELDS, *CYST_FIELDS, "no_mayo_class_because")}
    row |= {name: getattr(report, name) for name in OPTIONAL_FIELDS if getattr(report, name) is not None}
    return row | {name: getattr(report.patient, name) for name in PATIENT_FIELDS} | {"folder": directory_name}
