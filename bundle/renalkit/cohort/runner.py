"""Batch segmentation of a data list."""

import re
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from renalkit.cohort.data_list import Case, read_data_list
from renalkit.cohort.failures import format_failure
from renalkit.cohort.results import CohortResults
from renalkit.cohort.summary import read_case
from renalkit.options.case import Options, expand_option_keywords
from renalkit.pipeline.api import segment_scan
from renalkit.pipeline.model_registry import ModelSource, compute_bundled_digests, open_model
from renalkit.pipeline.report_builder import build_result
from renalkit.pipeline.result import Result
from renalkit.utils.atomic_io import PathLike
from renalkit.utils.concurrency import get_thread_count, open_worker_pool
from renalkit.utils.errors import require, require_between

DEFAULT_WORKER_COUNT = 2  # One case's I/O overlaps the other's inference.
MAX_WORKER_COUNT = 256  # Heuristic.


@expand_option_keywords
def run_cohort(
    data_list: PathLike,
    out: PathLike,
    method: str | None = None,
    *,
    model: ModelSource | None = None,
    localiser: ModelSource | None = None,
    dataset_dir: PathLike | None = None,
    shard: str | None = None,
    workers: int | None = None,
    options: Options,
) -> list[dict[str, Any]]:
    """Segment and measure every case in a data list.

    A case that fails gets the status "failed". A case whose results are current is skipped.

    Args:
        data_list: Path of the data list.
        out: Output directory.
        method: Required scan type, "ct" or "dce". Applies only if `model` is not set.
        model: Model name, path, URI or instance. Defaults to the bundled model for each scan's type.
        localiser: Model that locates the kidneys for a forest.
        dataset_dir: Base directory of the relative paths in the data list. Defaults to the data list's directory.
        shard: "K/N", to run only every Nth case, starting at the Kth. A shard writes only its cases' directories, so
            all N can run at the same time. A final run without `shard` writes the tables.
        workers: Number of cases to run at once. Defaults to 2, or to 1 on one core.
        options: Defaults for the options that a row does not set, each passed as a separate keyword argument.

    Returns:
        The rows of `out`/summary.csv or, for a shard, the rows of its cases.
    """
    require(method in ("ct", "dce", None), "method", method, "ct or dce, or left out")
    workers = min(DEFAULT_WORKER_COUNT, get_thread_count()) if workers is None else workers
    require_between("workers", workers, 1, MAX_WORKER_COUNT, is_integer=True)
    shard_slice = _parse_shard("1/1" if shard is None else shard)
    cases = read_data_list(data_list, dataset_dir)
    has_no_patient_options = not options.earlier and options.aorta is None
    require(has_no_patient_options, "earlier or aorta", "given", "left out: each belongs to one patient")
    loaded_model = None if model in (None, "shipped") else open_model(model, localiser)  # type: ignore[arg-type]
    digests = loaded_model.digests if loaded_model else compute_bundled_digests(localiser)
    results, failures = CohortResults(out, digests, options, data_list), {}
    scan_localiser = None if loaded_model else localiser
    scan_type: Any = "any" if loaded_model or not method else method

    def compute_result(case: Case) -> Result:
        if case.mask:
            return results.measure(case)
        case.require_valid()
        case_options = results.get_case_options(case)
        # `kidney_values` applies to the row's label. An outline contains only kidneys.
        scan_options = replace(case_options, read=replace(case_options.read, kidney_values=None))
        outline = case.outline if (loaded_model.takes_outlines if loaded_model else scan_type != "dce") else None
        segmentation = segment_scan(case.image, scan_type, scan_options, outline, loaded_model, scan_localiser)
        return build_result(segmentation, case_options)

    def process_case(case: Case) -> None:
        try:
            if not results.reuse_mask(case):
                results.save(case, compute_result(case))
        except Exception as error:
            failures[case.name] = format_failure(error)

    with results.lock_run() if shard is None else nullcontext():
        results.assign_directories(cases)  # Directories depend on the whole list, so every shard assigns the same ones.
        cases = cases[shard_slice]
        with open_worker_pool(workers) as pool:
            list(tqdm(pool.map(process_case, cases), "segmenting", len(cases), unit="case", mininterval=1))
        if shard is None:
            return results.summarise(cases, failures)
    return [read_case(results.directory, results.finish_case(case, failures.get(case.name))).row for case in cases]


def _parse_shard(shard: str) -> slice:
    """Return the slice of the case list that the shard "K/N" selects."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(shard))
    number, count = map(int, match.groups()) if match else (0, 0)
    require(1 <= number <= count, "shard", shard, "K/N with K from 1 to N, such as 3/10")
    return slice(number - 1, None, count)
