"""A subject's growth: which of its scans count, their registration, and both growth rates."""

import statistics
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from renalkit.measure import growth
from renalkit.measure.growth import Visit
from renalkit.measure.patient_matching import is_same_patient
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.scan_comparison import ScanComparison, ScanSource, compare_scans, load_contrast_signature
from renalkit.qc.flags import Flag
from renalkit.report.schema import Growth, VisitVolume
from renalkit.utils.errors import InputError

OUTLIER_RELATIVE_TOLERANCE = 0.1  # Heuristic: the volumes of one visit usually agree within a few percent.
MIXED_CONTRAST_REASON = (
    "Volumes on different sequences or modalities differ by a few percent, which would pass for growth over so short "
    "a span."
)


class VisitScan(NamedTuple):
    """One dated scan of a subject. `source` is None if its images cannot be registered."""

    name: str
    visit: Visit
    source: ScanSource | None = None


class ScanPair(NamedTuple):
    earlier: VisitScan
    later: VisitScan
    comparison: ScanComparison


@dataclass
class SubjectGrowth:
    """The result of `analyse_growth`. Either `growth` or `no_growth_because` is set."""

    scans_by_date: dict[str, list[VisitScan]] = field(default_factory=dict)  # Those that count, in order of date.
    remarks: dict[str, str] = field(default_factory=dict)  # Why each other scan is left out, by its name.
    outlier_names: list[str] = field(default_factory=list)
    pairs: list[ScanPair] = field(default_factory=list)
    flags: dict[str, Flag] = field(default_factory=dict)  # By date.
    growth: Growth | None = None
    no_growth_because: str | None = None

    @property
    def visits(self) -> list[Visit]:
        """One visit per date, with the mean volume of its scans."""
        return [_average_scans(scans) for scans in self.scans_by_date.values()]

    def select_view(self, name: str, source: Literal["earlier", "cohort"]) -> tuple[Growth | None, str | None]:
        """Return the `growth` section and the picture for the report of the scan called `name`."""
        pairs = [pair for end in ("later", "earlier") for pair in self.pairs if getattr(pair, end).name == name]
        if self.growth is None:
            return None, None
        fields: dict[str, Any] = {"source": source}
        for earlier, later, comparison in pairs[:1]:
            fields["compared_dates"] = [earlier.visit.date, later.visit.date]
            fields["cyst_changes"] = [cyst for cyst in comparison.cysts if cyst.status != "stable"]
        return self.growth.model_copy(update=fields), pairs[0].comparison.picture if pairs else None


def analyse_growth(scans: list[VisitScan], *, same_patient: bool = False) -> SubjectGrowth:
    """Compute a subject's growth from its scans, which have unique names.

    `same_patient` skips the identity check, for kidneys that have changed too much to be matched.
    """
    result, usable_scans = SubjectGrowth(), dict[str, list[VisitScan]]()
    for scan in sorted(scans, key=lambda scan: scan.visit.date):
        if defect := scan.visit.describe_defect():
            result.remarks[scan.name] = defect
        else:
            usable_scans.setdefault(scan.visit.date, []).append(scan)
    is_any_left_out = bool(result.remarks)
    if len(usable_scans) > 1:
        usable_scans = {date: list(map(_attach_signature, date_scans)) for date, date_scans in usable_scans.items()}
    # A sequence that no other visit has must not make an outlier of one that they have, so it is left out first.
    result.scans_by_date = dict(usable_scans)
    _select_sequences(result)
    usable_scans, result.scans_by_date = result.scans_by_date, {}
    conflicts = [_select_inliers(result, date, date_scans) for date, date_scans in usable_scans.items()]
    sequences = _select_sequences(result)
    is_mixed = bool(sequences) and len(sequences[0]) < len(result.scans_by_date)
    if len(result.scans_by_date) < 2:
        reasons = dict.fromkeys(result.remarks.values()) if is_any_left_out else ()
        result.no_growth_because = " ".join([*filter(None, conflicts), *reasons, "It takes results from two dates."])
    elif not sequences and not growth.can_mix_contrasts(result.visits):
        result.no_growth_because = growth.check_growth_eligibility(result.visits) or MIXED_CONTRAST_REASON
    else:
        result.no_growth_because = growth.check_growth_eligibility(result.visits)
    if result.no_growth_because:
        return result
    chains, registration_error = _register_sequences(sequences)
    if not same_patient and (mismatch := _check_identity(result.visits, chains)):
        result.no_growth_because = mismatch
        return result
    if not all(_is_matched(pair) for chain in chains for pair in chain):
        chains, registration_error = [], "The scans are too dissimilar to be registered."
    result.pairs = [pair for chain in chains for pair in chain]
    rate = growth.fit_volume_growth(visits := result.visits, is_mixed_contrast=is_mixed or not sequences)
    registered_rate, log_changes = _fit_chains(result, chains) if chains else (None, {})
    remarks = [*filter(None, conflicts), *result.remarks.values()]
    if 0 < len(log_changes) < len(visits):
        remarks.append(f"The registered growth is from the visits of {', '.join(log_changes)} alone.")
    result.growth = Growth(
        **rate._asdict(),
        **{
            f"registered_{name}": value
            for name, value in (registered_rate._asdict() if registered_rate else {}).items()
        },
        no_registered_growth_because=None if chains else registration_error,
        visits=[_describe_visit(visit, visits[0], log_changes.get(visit.date)) for visit in visits],
        remarks=list(dict.fromkeys(remarks)),
    )
    return result


def _attach_signature(scan: VisitScan) -> VisitScan:
    """Return `scan` with its contrast signature, which a report of release 0.2.0 lacks."""
    with suppress(InputError):
        if scan.visit.contrast_signature is None and isinstance(scan.source, CaseDirectory):
            return scan._replace(visit=replace(scan.visit, contrast_signature=load_contrast_signature(scan.source)))
    return scan


def _average_scans(scans: list[VisitScan]) -> Visit:
    return replace(scans[0].visit, total_volume_ml=statistics.fmean(scan.visit.total_volume_ml or 0 for scan in scans))


def _select_inliers(result: SubjectGrowth, date: str, scans: list[VisitScan]) -> str | None:
    """Add to `result` the scans of one date whose volumes agree. If they are no majority, return that as a reason."""
    scans = [scan for scan in scans if scan.visit.volume_of == "whole_kidney"] or scans
    volumes_ml = {scan.name: scan.visit.total_volume_ml or 0 for scan in scans}
    median_ml = statistics.median_low(volumes_ml.values())
    inliers = [scan for scan in scans if abs(volumes_ml[scan.name] / median_ml - 1) <= OUTLIER_RELATIVE_TOLERANCE]
    if 2 * len(inliers) <= len(scans):
        result.outlier_names += volumes_ml
        return f"The volumes of {' and '.join(sorted(volumes_ml))} disagree. Check their masks."
    result.scans_by_date[date] = inliers
    result.outlier_names += [name for name in volumes_ml if name not in {scan.name for scan in inliers}]
    return None


def _select_sequences(result: SubjectGrowth) -> list[dict[str, list[VisitScan]]]:
    """Return the scans, by date, of each contrast that covers the most dates, and leave the others out of `result`.

    A date with no such scan is kept if contrasts can be mixed. The result is empty if no contrast covers two dates.
    """
    groups: list[dict[str, list[VisitScan]]] = []
    for date, scans in result.scans_by_date.items():
        for scan in scans:
            matches = (group for group in groups if [*group.values()][-1][0].visit.has_same_contrast(scan.visit))
            if (group := next(matches, None)) is None:
                groups.append(group := {})
            group.setdefault(date, []).append(scan)
    dates = max((group.keys() for group in groups), key=len, default=())
    if len(dates) < 2:
        return []
    sequences, can_mix = [group for group in groups if group.keys() == dates], growth.can_mix_contrasts(result.visits)
    for date, scans in list(result.scans_by_date.items()):
        kept_scans = [scan for group in sequences for scan in group.get(date, ())] or (scans if can_mix else [])
        remark = f"A scan of {date} is left out, because the other visits lack its sequence."
        result.remarks |= {scan.name: remark for scan in scans if scan.name not in {kept.name for kept in kept_scans}}
        result.scans_by_date[date] = kept_scans
    result.scans_by_date = {date: scans for date, scans in result.scans_by_date.items() if scans}
    return sequences


def _register_sequences(sequences: list[dict[str, list[VisitScan]]]) -> tuple[list[list[ScanPair]], str]:
    """Return the pairs of consecutive visits of each sequence that can be registered, and why another cannot."""
    chains, error = [], "No two visits have scans of the same sequence."
    for sequence in sequences:
        scans = [next((scan for scan in scans if scan.source), scans[0]) for scans in sequence.values()]
        if not all(scan.source for scan in scans):
            error = "It needs each visit's scan, as a single volume, with its result directory."
            continue
        if growth.check_growth_eligibility([scan.visit for scan in scans]):
            error = f"The scans of one sequence span under {growth.MIN_SPAN_DAYS} days."
            continue
        try:
            chains.append([ScanPair(a, b, compare_scans(a.source, b.source)) for a, b in pairwise(scans)])  # type: ignore[arg-type]
        except Exception as exception:  # One subject's failure must not stop the tables of a study.
            error = str(exception) if isinstance(exception, InputError) else f"The registration failed: {exception!r}."
    return chains, error


def _is_matched(pair: ScanPair) -> bool:
    return pair.comparison.is_same_patient(pair.later.visit.time_years - pair.earlier.visit.time_years)


def _check_identity(visits: list[Visit], chains: list[list[ScanPair]]) -> str | None:
    """Return why two consecutive visits appear to be of different patients, or None."""
    for first, second in pairwise(visits):
        dates = first.date, second.date
        pairs = [
            pair for chain in chains for pair in chain if (pair.earlier.visit.date, pair.later.visit.date) == dates
        ]
        interval_years = second.time_years - first.time_years
        is_same = (
            all(map(_is_matched, pairs)) if pairs else is_same_patient(first.kidneys, second.kidneys, interval_years)
        )
        if mismatch := growth.describe_record_mismatch(first, second) or (
            not is_same and "their kidneys differ in shape"
        ):
            return (
                f"The scans of {first.date} and {second.date} seem to be of different patients: {mismatch}. If they "
                "are of one, give --same-patient yes."
            )
    return None


def _fit_chains(result: SubjectGrowth, chains: list[list[ScanPair]]) -> tuple[growth.GrowthRate, dict[str, float]]:
    """Return the registered rate and the log change by date, and flag in `result` the visits whose volume disagrees."""
    values = [[(pair.comparison.log_change, pair.comparison.log_change_sd) for pair in chain] for chain in chains]
    steps, sds = np.mean(values, axis=0).T
    visits = [
        _average_scans(result.scans_by_date[scan.visit.date])
        for scan in (chains[0][0].earlier, *(pair.later for pair in chains[0]))
    ]
    log_changes = np.r_[0, np.cumsum(steps)]
    differences = np.log([visit.total_volume_ml or 1 for visit in visits]) - log_changes
    for index in np.flatnonzero(growth.find_disagreeing_visits(differences)):
        percent = 100 * np.expm1(differences[index] - np.median(np.delete(differences, index)))
        finding = (
            f"The volume of {visits[index].date} is {percent:+.0f}% from what registration to the other visits gives."
        )
        cause = "That usually means a wrong mask at one visit, or a cyst that appeared or ruptured."
        result.flags[visits[index].date] = Flag("growth_mismatch", f"{finding} {cause}")
    rate = growth.fit_registered_growth([visit.time_years for visit in visits], steps, sds)
    return rate, {visit.date: log_change for visit, log_change in zip(visits, log_changes, strict=True)}


def _describe_visit(visit: Visit, first_visit: Visit, registered_log_change: float | None) -> VisitVolume:
    return VisitVolume(
        date=visit.date,
        total_volume_ml=round(visit.total_volume_ml or 0, 3),
        change_percent=round(100 * ((visit.total_volume_ml or 0) / (first_visit.total_volume_ml or 1) - 1), 3),
        registered_change_percent=None
        if registered_log_change is None
        else round(100 * np.expm1(registered_log_change), 3),
    )
