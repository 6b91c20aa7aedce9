"""The public single-case functions, which also update the tables of a study that they write into."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from renalkit.pipeline import api
from renalkit.pipeline.result import Result


def _refresh_study_after(function: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(function)
    def call_and_refresh(*arguments: Any, **keywords: Any) -> Result:
        result = function(*arguments, **keywords)
        out = inspect.signature(function).bind(*arguments, **keywords).arguments.get("out")
        if out is not None and (Path(out).resolve().parent / "summary.csv").is_file():  # The import is slow.
            from renalkit.cohort.summary import refresh_parent_tables

            refresh_parent_tables(Path(out))
        return result

    call_and_refresh.__module__ = __name__  # Where pickle looks it up, as a process pool needs.
    return call_and_refresh


segment = _refresh_study_after(api.segment)
segment_ct = _refresh_study_after(api.segment_ct)
segment_dce = _refresh_study_after(api.segment_dce)
measure_mask = _refresh_study_after(api.measure_mask)
