"""Loading of a patient's prior results, and the growth up to a new scan."""

from collections.abc import Iterable
from pathlib import Path

from renalkit.measure.growth import Visit
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.provenance import parse_report_argument
from renalkit.pipeline.result import Result
from renalkit.pipeline.result_files import REPORT_NAME, read_report
from renalkit.pipeline.scan_comparison import ScanSource
from renalkit.pipeline.subject_growth import VisitScan
from renalkit.pipeline.withholding import select_growth_blocking_codes
from renalkit.report.schema import Report
from renalkit.tables.date_parsing import parse_date
from renalkit.utils.errors import InputError


def load_prior_scans(sources: Iterable[str | Path | Report | Result]) -> tuple[list[VisitScan], list[str]]:
    """Return the scans that may count towards growth, and a note for each that is rejected or outdated."""
    scans, notes = [], []
    for number, source in enumerate(sources, start=1):
        report, date, is_current, images = _load_prior_report(source)
        if report.review and report.review.state == "rejected":
            notes.append(f"The scan of {date} is left out of growth, because its mask was rejected.")
        elif not is_current:
            notes.append(f"The scan of {date} is left out of growth, because its report is outdated. Measure it again.")
        else:
            scans.append(to_visit_scan(f"earlier scan {number}", report, date, images))
    return scans, notes


def _load_prior_report(source: str | Path | Report | Result) -> tuple[Report, str, bool, ScanSource | None]:
    """Return the report with its current `review`, its date, whether its numbers are current, and its images."""
    if isinstance(source, Report | Result):
        report, images = (source.findings, source.segmentation) if isinstance(source, Result) else (source, None)
        if report.patient.date is None:
            raise InputError("An earlier Result holds no date. Make it again with date='YYYY-MM-DD'.")
        return report, report.patient.date, True, images
    path, date = parse_report_argument(source)
    report = read_report(path)
    if (date := date or report.patient.date) is None:
        raise InputError(f"{path}: it holds no date. Give it as {path}=YYYY-MM-DD.")
    if path.name != REPORT_NAME:
        return report, date, True, None
    try:
        directory = CaseDirectory(path.parent)
        is_current = directory.has_current_numbers and not directory.state.error
        return report.model_copy(update={"review": directory.review}), date, is_current, directory
    except InputError:
        return report, date, False, None


def to_visit_scan(
    name: str, report: Report, date: str, source: ScanSource | None, *, is_accepted: bool | None = None
) -> VisitScan:
    """Describe a scan for `analyse_growth`.

    Args:
        name: The scan's name in messages.
        report: Its report.
        date: Its date.
        source: Its images, if they are available.
        is_accepted: Whether a reader has accepted its mask. None takes that from `report`.
    """
    if is_accepted is None:
        is_accepted = report.review.state == "accepted" if report.review else bool(report.accepted_flags)
    visit = Visit(
        parse_date(date).isoformat(),
        report.total_volume_ml,
        report.volume_of,
        {name: kidney.model_dump(exclude_none=True) for name, kidney in report.kidneys.items()},
        "truncated" in report.flags,
        bool(select_growth_blocking_codes(report, is_accepted=is_accepted)),
        report.patient.age_years,
        report.patient.height_m,
        # Release 0.1.0 did not always record the modality, and its forest took only CT.
        report.scan.modality or ("CT" if report.method == "forest" else None),
        report.scan.contrast_signature,
        is_supplied=report.method == "given" and not report.corrected_in_review,
    )
    return VisitScan(name, visit, source if report.scan.frames == 1 else None)
