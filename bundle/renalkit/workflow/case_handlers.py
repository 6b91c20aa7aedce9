"""Event handlers for `CaseEvaluator`."""

from pathlib import Path
from typing import Any

import ignite.distributed as idist
from ignite.engine import Engine, Events
from tqdm import tqdm

from renalkit.cohort.directory_assignment import make_directory_name
from renalkit.cohort.metrics import SCORE_COLUMNS, SUMMARY_COLUMNS, TRAINING_GROUP, score_case, summarise_scores
from renalkit.cohort.results import CohortResults
from renalkit.cohort.summary import INDEX_NAME, SUMMARY_NAME
from renalkit.pipeline.report_builder import build_result
from renalkit.report.slice_rendering import SliceRenderer
from renalkit.tables.column_aliases import normalize_column_name
from renalkit.tables.table import write_table
from renalkit.transforms.base import Item
from renalkit.utils.atomic_io import write_file_atomically
from renalkit.utils.output_manifest import OutputManifest
from renalkit.workflow.evaluator import apply_transforms_safely
from renalkit.workflow.tracking import Tracker

SCORES_NAME = "scores.csv"
SCORES_SUMMARY_NAME = "scores_summary.csv"


class CaseProgress:
    """Show a progress bar over the cases, on rank 0."""

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._open_progress_bar)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: self._progress_bar.update())
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: self._progress_bar.close())

    def _open_progress_bar(self, engine: Engine) -> None:
        total = engine.state.epoch_length
        self._progress_bar = tqdm(None, "segmenting", total, unit="case", mininterval=1, disable=idist.get_rank() > 0)


class _CaseHandler:
    """Base class of per-case handlers. An exception in `_handle_case` is recorded as that case's error."""

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._handle_case_safely)
        engine.add_event_handler(Events.COMPLETED, self._finish_run)

    def _handle_case_safely(self, engine: Any) -> None:
        engine.state.output = apply_transforms_safely([self._handle_case], engine.state.output)

    def _handle_case(self, item: Item) -> Item:
        raise NotImplementedError

    def _finish_run(self, engine: Any) -> None:
        raise NotImplementedError


class SaveResults(_CaseHandler):
    """Save each case's measurements and files, then the cohort's summary and index."""

    def __init__(self, results: CohortResults, tracker: Tracker) -> None:
        self._results, self._tracker = results, tracker

    def _handle_case(self, item: Item) -> Item:
        case, results = item["case"], self._results
        results.save(case, item.get("result") or build_result(item["segmentation"], results.get_case_options(case)))
        return item

    def _finish_run(self, engine: Any) -> None:
        if idist.get_rank() == 0:
            failures, directory = engine.state.failures, self._results.directory
            rows = self._results.summarise(engine.data_loader.data, failures)
            flagged_count = sum(row["doubtful"] == "yes" for row in rows)
            self._tracker.log_metrics({"cases": len(rows), "failed": len(failures), "doubtful": flagged_count})
            self._tracker.log_artifact(summary_path := directory / SUMMARY_NAME, has_case_names=True)
            print(f"{len(rows)} cases, {flagged_count} doubtful. See {directory / INDEX_NAME} and {summary_path}")


class ScoreCases(_CaseHandler):
    """Score each kidney and save each case's overlay, with the label in green, then write the score tables."""

    def __init__(self, output_dir: Path, tracker: Tracker) -> None:
        self._output_directory, self._tracker = output_dir, tracker
        self._rows: list[dict[str, Any]] = []

    def _handle_case(self, item: Item) -> Item:
        case, segmentation, label = item["case"], item["segmentation"], item["reference"]
        name = make_directory_name(case.name)
        renderer = SliceRenderer.from_scan(segmentation.scan, segmentation.mask, label, segmentation.parts)
        overlay = renderer.render_overview()
        with write_file_atomically(self._output_directory / "overlays" / f"{name}.png") as temporary_path:
            overlay.save(temporary_path, compress_level=1)
        self._tracker.log_image(overlay, name)
        self._rows += score_case(case, segmentation, label)
        return item

    def _finish_run(self, engine: Any) -> None:
        rows, self._rows = [entry for entries in idist.all_gather(self._rows) for entry in entries], []
        if idist.get_rank() == 0:
            report_scores(rows, self._output_directory, self._tracker)


def report_scores(rows: list[dict[str, Any]], output_directory: Path, tracker: Tracker) -> None:
    """Write the score `rows` and their summary to `output_directory`, log them, and print the Dice by group."""
    summary = summarise_scores(rows)
    with OutputManifest(output_directory).write_atomically() as temporary_directory:
        write_table(temporary_directory / SCORES_NAME, SCORE_COLUMNS, sorted(rows, key=lambda row: row["case"]))
        write_table(temporary_directory / SCORES_SUMMARY_NAME, SUMMARY_COLUMNS, summary)
    tracker.log_metrics({normalize_column_name(f"{row['metric']} {row['group']}"): row["mean"] for row in summary})
    tracker.log_artifact(output_directory / SCORES_NAME, has_case_names=True)
    tracker.log_artifact(output_directory / SCORES_SUMMARY_NAME)
    for row in summary:
        if row["metric"] == "dice":
            caveat = " (no measure of accuracy)" if row["group"] == TRAINING_GROUP else ""
            statistics = f"mean Dice {row['mean']:.3f}, lowest {row['min']:.3f}, {row['kidneys']} kidneys"
            print(f"{row['group']}{caveat}: {statistics}")
    print(f"The scores are in {output_directory / SCORES_NAME}")
