"""Review of a cohort: its case list, an LRU cache of open cases, and the background writer."""

import threading
from collections import OrderedDict, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from renalkit.cohort.failures import format_failure
from renalkit.cohort.summary import (
    CaseSummary,
    find_exported_scan,
    read_case,
    read_cohort_entries,
    refresh_parent_tables,
    refresh_subject_growth,
    refresh_tables,
)
from renalkit.report.display_labels import format_flag_titles, format_growth
from renalkit.report.page import is_urgent
from renalkit.server.review.case_session import CaseSession
from renalkit.threads import release_freed_memory
from renalkit.utils.errors import InputError, print_warning

MAX_OPEN_CASES = 3  # The displayed case, the next one, and the previous one while it is being written.
TABLES_DELAY_S = 5.0  # Debounces the tables, which take seconds to write for a large cohort. Heuristic.
# Columns of summary.csv that the worklist displays.
WORKLIST_KEYS = ("case", "subject", "date", "total_volume_ml", "mayo_class", "total_gfr_ml_min", "confidence", "error")
RESULTS_HINT = "Give the --out of `renalkit cohort` or `renalkit segment`."


class CohortSession:
    """The cases under review in one results directory. Output files are written on a single background thread."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._lock, self._writer = directory, threading.Lock(), ThreadPoolExecutor(1)
        self._open_cases: OrderedDict[str, CaseSession] = OrderedDict()
        self._write_errors: dict[str, str] = {}
        self._tables_timer = threading.Timer(0, list)
        self._load_entries()
        if not self._entries:
            raise InputError(f"{directory}: the directory contains no results. {RESULTS_HINT}")
        # A previous server process may have been killed before it wrote its last actions.
        self._writer.submit(self._update_cases)
        self._schedule_tables()

    def get_case_path(self, key: str) -> Path:
        if key not in self._entries:
            raise InputError("This study has no such case. Go back to the worklist.")
        return self.directory / self._entries[key].folder

    def open_case(self, key: str) -> CaseSession:
        with self._lock:
            case = self._open_cases.pop(key, None) or CaseSession(self.get_case_path(key))
            self._open_cases[key] = case
            if len(self._open_cases) > MAX_OPEN_CASES:
                self._open_cases.popitem(last=False)
        return case

    def get_worklist(self) -> list[dict[str, Any]]:
        """Bring every case up to date, and return one row per case."""
        cases = self._writer.submit(self._update_cases).result()
        dates_by_subject = defaultdict(set)
        for case in cases.values():
            dates_by_subject[case.row["subject"]].add(case.row["date"])
        return [
            self._build_worklist_row(key, case)
            | {"has_other_visits": len(dates_by_subject[case.row["subject"]] - {None}) > 1}
            for key, case in cases.items()
        ]

    def schedule_write(self, key: str) -> None:
        """Queue a write of the case's output files, if they are outdated, followed by the cohort's tables."""
        self._writer.submit(self._update_case, key)

    def write_report(self, key: str) -> None:
        """Bring the case's report up to date, with its subject's growth, and wait for that."""
        self._writer.submit(self._update_subject, self._entries[key].subject).result()

    def wait_for_writes(self) -> None:
        """Block until all queued writes of cases have finished."""
        self._writer.submit(list).result()

    def export_accepted_masks(self) -> dict[str, int]:
        """Write every table, with the data lists of accepted masks, and return each list's row count by its path."""
        self._writer.submit(self._update_cases).result()
        refresh_parent_tables(self.directory)
        return {str(path): count for path, count in refresh_tables(self.directory, export=True).items()}

    def write_tables(self) -> None:
        """Bring every case and then the tables up to date."""
        self._writer.submit(self._write_tables, update_cases=True).result()

    def close(self) -> None:
        self.write_tables()
        self._writer.shutdown()

    def _load_entries(self) -> None:
        entries = read_cohort_entries(self.directory)
        self._entries = {entry.name if entry.folder == "." else entry.folder: entry for entry in entries}

    def _update_cases(self) -> dict[str, CaseSummary]:
        self._load_entries()
        return {key: self._update_case(key) for key in self._entries}

    def _update_case(self, key: str) -> CaseSummary:
        """Write the case's output files if they are outdated, and return its state."""
        case = read_case(self.directory, entry := self._entries[key])
        previous_error = self._write_errors.pop(key, None)
        try:
            if not case.directory or case.directory.is_current:
                return case
            (self._open_cases.get(key) or CaseSession(case.directory.path)).write_result()
            release_freed_memory()
        except Exception as error:
            self._write_errors[key] = f"Its edits are kept, but its report is not up to date. {format_failure(error)}"
            if self._write_errors[key] != previous_error:
                print_warning(f"{self.directory / entry.folder}: {self._write_errors[key]}")
        self._schedule_tables()
        return read_case(self.directory, entry)

    def _update_subject(self, subject: str) -> None:
        entries = [self._update_case(key).entry for key, entry in self._entries.items() if entry.subject == subject]
        if len(entries) > 1:
            with suppress(InputError):  # A read-only study's reports are shown as they are.
                refresh_subject_growth(self.directory, entries)

    def _schedule_tables(self) -> None:
        self._tables_timer.cancel()
        self._tables_timer = threading.Timer(TABLES_DELAY_S, self._writer.submit, [self._write_tables])
        self._tables_timer.daemon = True
        self._tables_timer.start()

    def _write_tables(self, *, update_cases: bool = False) -> None:
        try:
            if update_cases:
                self._update_cases()
            self._tables_timer.cancel()
            refresh_tables(self.directory)
            refresh_parent_tables(self.directory)
        except InputError as error:
            print_warning(f"The study's tables are not up to date. {error}")

    def _build_worklist_row(self, key: str, case: CaseSummary) -> dict[str, Any]:
        row, write_error, codes = case.row, self._write_errors.get(key), (case.row["flags"] or "").split()
        changes = row["changed_after_review"] and f"Changed since: {row['changed_after_review']}."
        remarks = write_error or row["error"] or row["rejected_because"] or changes
        return {name: row[name] for name in WORKLIST_KEYS} | {
            "key": key,
            "state": row["review"] or "failed",
            "urgent": is_urgent(row) or bool(write_error),
            "remarks": remarks or format_flag_titles(codes),
            "flags": [format_flag_titles([code]) for code in codes],
            "series": bool(case.report and case.report.scan.frames > 1),
            "growth": format_growth(case.report.growth) if case.report and case.report.growth else None,
            "is_exported": find_exported_scan(case) is not None,
        }
