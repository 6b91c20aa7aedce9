"""Withholding of the report values that flags invalidate."""

from collections.abc import Sequence
from typing import Any

from renalkit.qc.flags import FLAG_TYPES, GROWTH_FIELDS, TIMING_FIELDS, Flag, select_invalidating_codes
from renalkit.report.display_labels import UROGRAPHY_LABELS
from renalkit.report.schema import Report


def withhold_invalid_numbers(report: Report, flags: Sequence[Flag], *, is_accepted: bool) -> Report:
    """Return `report` with each invalidated value set to null and listed in `withheld` with the reason.

    Args:
        report: Report with no values withheld.
        flags: Flags of that report.
        is_accepted: Whether a reader has accepted the mask.
    """
    unreviewed_codes, codes = (_select_codes(report, is_accepted=accepted) for accepted in (False, is_accepted))
    content, withheld = report.model_dump(), dict[str, str]()
    # Flags that acceptance cannot clear sort first, so that a reason suggests acceptance only if that is sufficient.
    for flag in sorted(flags, key=lambda flag: FLAG_TYPES[flag.code].cleared_by is not None):
        for path in flag.invalidated_paths if flag.code in codes else ():
            side_name, _, field = path.rpartition(".")
            section: dict[str, Any] = (content[side_name] or {}) if side_name else content
            # "No contrast is seen" is also a measurement, although it is stored as a null plus `unknown_because`.
            is_timing_known = field in TIMING_FIELDS and field in section.get("unknown_because", ())
            is_given = field == "mayo_class" and report.mayo_class == report.patient.typical  # A reader's class 2.
            if (section.get(field) is not None and not is_given) or is_timing_known:
                section[field] = None
                withheld.setdefault(path, _describe_reason(flag))
                if field in UROGRAPHY_LABELS:
                    section["unknown_because"][field] = withheld[path]
    content["no_mayo_class_because"] = withheld.get("mayo_class", report.no_mayo_class_because)
    content |= {"withheld": withheld, "accepted_flags": [code for code in unreviewed_codes if code not in codes]}
    return Report.model_validate(content)


def is_outdated_by_decision(report: Report, *, is_accepted: bool) -> bool:
    """Return whether a reader's latest decision changes which of the report's flags withhold numbers."""
    # Reports from release 0.2.0 or earlier have no `withheld` field, and are left unchanged.
    if "withheld" not in report.model_fields_set:
        return False
    cleared_codes = set(_select_codes(report, is_accepted=False)) - set(_select_codes(report, is_accepted=is_accepted))
    return cleared_codes != set(report.accepted_flags)


def select_growth_blocking_codes(report: Report, *, is_accepted: bool) -> list[str]:
    """Return the codes of the flags that exclude this report's volume from a growth rate."""
    codes = _select_codes(report, is_accepted=is_accepted)
    return [code for code in codes if set(GROWTH_FIELDS) <= set(FLAG_TYPES[code].invalidates)]


def _select_codes(report: Report, *, is_accepted: bool) -> list[str]:
    is_external_mask = report.method == "given" and not report.corrected_in_review
    return select_invalidating_codes(report.flags, is_external_mask=is_external_mask, is_accepted=is_accepted)


def _describe_reason(flag: Flag) -> str:
    flag_type = FLAG_TYPES[flag.code]
    remedy = "a reader accepts the mask in `renalkit review`, or " if flag_type.cleared_by else ""
    return f'It is withheld for the flag "{flag_type.title}", until {remedy}the cause is removed.'
