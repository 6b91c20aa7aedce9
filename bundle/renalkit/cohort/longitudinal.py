"""Each subject's growth, as rows of subjects.csv, visits.csv and cyst_changes.csv, and in its cases' reports."""

import statistics
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from renalkit.pipeline.case_derivation import replace_sections
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.prior_reports import to_visit_scan
from renalkit.pipeline.provenance import restore_flag
from renalkit.pipeline.report_builder import build_flag_fields
from renalkit.pipeline.subject_growth import SubjectGrowth, analyse_growth
from renalkit.report.schema import CystChange, Report
from renalkit.utils.errors import InputError

SUBJECT_COLUMNS = [
    *("subject", "scans", "visits", "first_date", "last_date", "first_volume_ml", "last_volume_ml"),
    *("growth_percent_per_year", "no_growth_because", "outliers", "left_out"),
    *("growth_low_percent_per_year", "growth_high_percent_per_year", "registered_growth_percent_per_year"),
    *("registered_growth_low_percent_per_year", "registered_growth_high_percent_per_year"),
    *("no_registered_growth_because", "disagreeing_visits", "remarks"),
]
# Report fields of which visits.csv has the mean over a date's scans.
AVERAGED_FIELDS = (
    *("total_volume_ml", "httkv_ml_m", "total_cyst_volume_ml", "total_non_cystic_volume_ml", "total_cyst_count"),
    *("total_volume_without_exophytic_ml", "liver_volume_ml"),
)
VISIT_COLUMNS = [
    *("subject", "date", "years_from_baseline", "cases", "right_volume_ml", "left_volume_ml", *AVERAGED_FIELDS),
    *("mayo_class", "change_percent", "registered_change_percent", "disagrees", "left_out_because"),
]
CYST_CHANGE_COLUMNS = ["subject", "earlier_case", "later_case", "earlier_date", "later_date", *CystChange.model_fields]


class SubjectScan(NamedTuple):
    """One scan of a subject. `report` is None for a failed case, and `own_cells` are the data list's extra columns."""

    name: str
    subject: str
    report: Report | None
    review: str | None = None
    directory: CaseDirectory | None = None
    own_cells: dict[str, str] = {}  # noqa: RUF012 (a NamedTuple's default, which is never modified)
    date: str | None = None  # From the data list, for a scan that has no report.


class Subject(NamedTuple):
    name: str
    scans: list[SubjectScan]
    result: SubjectGrowth


def group_by_subject(scans: list[SubjectScan]) -> list[list[SubjectScan]]:
    scans_by_subject = defaultdict(list)
    for scan in scans:
        scans_by_subject[scan.subject].append(scan)
    return list(scans_by_subject.values())


def analyse_subject(scans: list[SubjectScan], *, same_patient: bool = False) -> Subject:
    """Compute the growth of one subject. The first call for two masks registers their scans, and caches the result."""
    visit_scans = [
        to_visit_scan(scan.name, report, report.patient.date, scan.directory, is_accepted=scan.review == "accepted")
        for scan in scans
        if (report := scan.report) and report.patient.date and scan.review != "rejected"
    ]
    result = analyse_growth(visit_scans, same_patient=same_patient)
    rejected_dates = [scan.report.patient.date for scan in scans if scan.report and scan.review == "rejected"]
    if result.growth:
        result.growth.remarks.extend(
            f"A mask of {date} was rejected." for date in dict.fromkeys(rejected_dates) if date
        )
    return Subject(scans[0].subject, scans, result)


def write_growth_to_reports(subject: Subject) -> list[str]:
    """Bring the growth in each of the subject's reports up to date, and return the names of the cases that changed."""
    changed_names = []
    for name, _, report, _, opened, *_ in subject.scans:
        if not (report and opened) or opened.state.inputs.priors:
            continue
        growth, picture = subject.result.select_view(name, "cohort")
        flags = [restore_flag(detail) for detail in report.flag_details if detail.code != "growth_mismatch"]
        counted_names = [scan.name for scan in subject.result.scans_by_date.get(report.patient.date or "", ())]
        flags += (
            [flag] if name in counted_names and (flag := subject.result.flags.get(report.patient.date or "")) else []
        )
        fields = {"growth": growth, **build_flag_fields(flags)}
        if (growth, fields["flag_details"]) != (report.growth, report.flag_details):
            with suppress(InputError), CaseDirectory.lock(opened.path) as directory:
                if directory.report == report and replace_sections(directory, fields, picture):
                    changed_names.append(name)
    return changed_names


def build_subject_row(subject: Subject) -> dict[str, Any]:
    """Return the keys in `SUBJECT_COLUMNS`, and `growth` for plotting."""
    result, growth, visits = subject.result, subject.result.growth, subject.result.visits
    counted_names = {scan.name for scans in result.scans_by_date.values() for scan in scans}
    row = dict.fromkeys(SUBJECT_COLUMNS) | {"subject": subject.name, "scans": len(subject.scans), "visits": len(visits)}
    for endpoint, visit in zip(("first", "last"), visits[:1] + visits[-1:], strict=False):
        row |= {f"{endpoint}_date": visit.date, f"{endpoint}_volume_ml": visit.total_volume_ml}
    for prefix in ("", "registered_") if growth else ():
        low, high = getattr(growth, f"{prefix}interval_percent_per_year") or (None, None)
        rates = {"": getattr(growth, f"{prefix}percent_per_year"), "low_": low, "high_": high}
        row |= {f"{prefix}growth_{name}percent_per_year": rate for name, rate in rates.items()}
    return row | {
        "no_growth_because": result.no_growth_because,
        "outliers": "; ".join(result.outlier_names),
        "left_out": "; ".join(scan.name for scan in subject.scans if scan.name not in counted_names),
        "no_registered_growth_because": growth.no_registered_growth_because if growth else result.no_growth_because,
        "disagreeing_visits": "; ".join(result.flags),
        "remarks": " ".join(growth.remarks) if growth else None,
        "growth": growth.model_dump() if growth else None,
    }


def select_constant_cells(subject: Subject) -> dict[str, str]:
    """Return the subject's cells of the extra columns in which it has one value. Empty cells are ignored."""
    values = defaultdict(set)
    for column, text in (item for scan in subject.scans for item in scan.own_cells.items() if item[1]):
        values[f"given_{column}" if column in (*SUBJECT_COLUMNS, "growth") else column].add(text)
    return {column: texts.pop() for column, texts in values.items() if len(texts) == 1}


def build_visit_rows(subject: Subject) -> list[dict[str, Any]]:
    """Return one row per date, with the keys in `VISIT_COLUMNS`."""
    result, rows = subject.result, []
    changes = {visit.date: visit for visit in result.growth.visits} if result.growth else {}
    scans_by_date = defaultdict(list)
    for scan in subject.scans:
        if date := scan.report.patient.date if scan.report else scan.date:
            scans_by_date[date].append(scan)
    visits = {visit.date: visit for visit in result.visits}
    for date, scans in sorted(scans_by_date.items()):
        row: dict[str, Any] = {"subject": subject.name, "date": date, "cases": "; ".join(scan.name for scan in scans)}
        if date not in visits:
            reasons = [_describe_exclusion(scan, result) for scan in scans]
            rows.append(
                row | {"left_out_because": " ".join(dict.fromkeys(filter(None, reasons))) or "Its volumes disagree."}
            )
            continue
        names = [scan.name for scan in result.scans_by_date[date]]
        reports = [scan.report for scan in scans if scan.report and scan.name in names]
        columns = {name: [getattr(report, name) for report in reports] for name in AVERAGED_FIELDS}
        for side in reports[0].kidneys:
            columns[f"{side}_volume_ml"] = [
                report.kidneys[side].volume_ml for report in reports if side in report.kidneys
            ]
        known = {name: [value for value in values if value is not None] for name, values in columns.items()}
        row |= {name: round(statistics.fmean(values), 3) for name, values in known.items() if values}
        row |= {
            "cases": "; ".join(names),
            "mayo_class": "/".join(sorted({r.mayo_class for r in reports if r.mayo_class})),
        }
        row["years_from_baseline"] = round(visits[date].time_years - next(iter(visits.values())).time_years, 3)
        if change := changes.get(date):
            row |= {
                "change_percent": change.change_percent,
                "registered_change_percent": change.registered_change_percent,
            }
            row["disagrees"] = (
                None if change.registered_change_percent is None else "yes" if date in result.flags else "no"
            )
        rows.append(row)
    return rows


def _describe_exclusion(scan: SubjectScan, result: SubjectGrowth) -> str | None:
    if scan.report is None:
        return "It has no current result."
    return "Its mask was rejected." if scan.review == "rejected" else result.remarks.get(scan.name)


def build_cyst_change_rows(subject: Subject) -> list[dict[str, Any]]:
    """Return one row per large cyst and pair of consecutive visits, with the keys in `CYST_CHANGE_COLUMNS`."""
    rows = []
    for earlier, later, comparison in subject.result.pairs:
        cells = subject.name, earlier.name, later.name, earlier.visit.date, later.visit.date
        rows += [dict(zip(CYST_CHANGE_COLUMNS, cells, strict=False)) | cyst.model_dump() for cyst in comparison.cysts]
    return rows
