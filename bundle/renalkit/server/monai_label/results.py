"""Report pages with each study's latest measurements and flags, which Slicer's plugin does not display."""

import threading
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from renalkit.cohort.directory_assignment import make_directory_name
from renalkit.cohort.summary import build_summary_row
from renalkit.options.case import Options
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.result import Result
from renalkit.pipeline.result_files import PAGE_NAME, REPORT_NAME
from renalkit.report.page import render_index_page
from renalkit.utils.errors import InputError


class ResultStore:
    """Writes results on a background thread, so that rendering their images does not delay the response."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._writer = directory, threading.Thread()
        # Patient options of each study's last inference request. Submit Label does not resend them.
        self.options: dict[str, Options] = {}

    def get_directory(self, study: str) -> Path:
        return self._directory / make_directory_name(study)

    def write_in_background(self, study: str, result: Result) -> None:
        self.wait_for_write()
        directory = self.get_directory(study)
        self._writer = threading.Thread(target=result.write, args=(directory, study), kwargs={"replace_edit": True})
        self._writer.start()

    def wait_for_write(self) -> None:
        if self._writer.is_alive():
            self._writer.join()

    def render_index(self) -> str:
        self.wait_for_write()
        rows: list[dict[str, Any]] = []
        for path in self._directory.glob(f"*/{REPORT_NAME}"):
            try:
                rows.append(build_summary_row(path.parent.name, CaseDirectory(path.parent).report, path.parent.name))
            except InputError as error:
                rows.append(build_summary_row(path.parent.name, None, None) | {"error": str(error)})
        return render_index_page(rows)

    def read_page(self, name: str) -> str:
        """Return report.html from the result directory `name`. Raise HTTP 404 if it does not exist."""
        self.wait_for_write()
        page_paths = [path for path in self._directory.glob(f"*/{PAGE_NAME}") if path.parent.name == name]
        if not page_paths:
            raise HTTPException(404, "This study has no result yet. Segment it, or submit its label.")
        return page_paths[0].read_text("utf-8")
