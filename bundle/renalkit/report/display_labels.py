"""Display labels for the report's fields and flags."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from markupsafe import Markup, escape

from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.measure.growth import DAYS_PER_YEAR, MIN_SPAN_DAYS
from renalkit.qc.flags import FLAG_TYPES
from renalkit.report.schema import Growth
from renalkit.tables.date_parsing import parse_date

UROGRAPHY_LABELS = {
    "cortex_volume_ml": "Cortex, mL",
    "medulla_volume_ml": "Medulla, mL",
    "pelvis_volume_ml": "Pelvis and calyces, mL",
    "volume_split_percent": "Split by volume, %",
    "patlak_split_percent": "Split by Patlak slope, %",
    "volume_patlak_split_percent": "Split by both, %",
    "plasma_flow_ml_min": "Plasma flow, mL/min",
    "time_to_peak_s": "Time to peak, s",
    "calyceal_transit_s": "Calyceal transit time, s",
    "renal_transit_s": "Renal transit time, s",
}
# Labels of the other fields that a flag can withhold. A standard deviation is withheld with its value.
WITHHELD_FIELD_LABELS = {
    "httkv_ml_m": "Height-adjusted TKV",
    "mayo_class": "Mayo class",
    "gfr_ml_min": "GFR",
    "total_gfr_ml_min": "Total GFR",
    "split_percent": "Split function",
}
# Messages that replace those of these flags, whose remedy is a command-line option.
PAGE_MESSAGES = {"needs_outline": "This result is unsure. In review, draw round each kidney with the Outline tool."}
CAPITALISED_PREFIXES = ("GFR", "Mayo")  # labels with these prefixes keep their capitalisation within a sentence
# Format string of each patient value and assumption.
PARAMETER_TEMPLATES = {
    "age_years": "Age {} years",
    "height_m": "Height {} m",
    "weight_kg": "Weight {} kg",
    "haematocrit": "Haematocrit {}",
    "date": "Scanned on {}",
    "typical": "Typical disease: {}",
    "tr_s": "TR {} s",
    "flip_deg": "Flip angle {} degrees",
    "field_t": "Field {} T",
    "blood_t1_s": "Blood T1 {} s",
    "kidney_t1_s": "Kidney T1 {} s",
    "steady_state": "Steady state vouched for: {}",
    "trust_aorta": "Aortic curve taken as measured: {}",
    "baseline_s": "Baseline until {} s",
    "fit_s": "Fitted over {} s",
    "shortest_transit_s": "Tubular transit at least {} s",
    "longest_transit_s": "Tubular transit at most {} s",
    "patlak_start_s": "Patlak plot from {} s",
    "patlak_end_s": "Patlak plot until {} s",
    "bolus_arrival_s": "Bolus at {} s",
    "aortic_gain": "Aortic rise multiplied by {}",
    "split_function": "Split function is {}",
    "aorta": "The aorta was {}",
}
_CLASS_1 = "Typical polycystic disease, whose kidneys are estimated to grow by {} a year: {}."
MAYO_CLASS_MEANINGS = {
    "1A": _CLASS_1.format("under 1.5%", "the slowest of five classes"),
    "1B": _CLASS_1.format("1.5 to 3%", "the second of five classes"),
    "1C": _CLASS_1.format("3 to 4.5%", "the third of five classes, and the first that is taken as rapid progression"),
    "1D": _CLASS_1.format("4.5 to 6%", "the fourth of five classes, which is taken as rapid progression"),
    "1E": _CLASS_1.format("over 6%", "the fastest of five classes"),
    "2A": "Atypical disease, as a reader judged it: unilateral, segmental, asymmetric or lopsided.",
    "2B": "Atypical disease, as a reader judged it, with atrophy.",
}
# Labels of the values whose changes a history records. Any other is shown by its name.
CHANGE_LABELS = WITHHELD_FIELD_LABELS | {
    "age_years": "Age in years",
    "height_m": "Height in m",
    "weight_kg": "Weight in kg",
    "typical": "Typical disease",
    "total_volume_ml": "Total volume in mL",
    "total_cyst_volume_ml": "Cyst volume in mL",
    "growth_percent_per_year": "Growth in % a year",
}


def compute_yearly_change(visits: list[dict[str, Any]], visit: dict[str, Any], key: str) -> float | None:
    """Return the compound yearly change, in percent, from the previous of `visits` that has the cumulative `key`."""
    previous = [entry for entry in visits[: visits.index(visit)] if entry[key] is not None]
    if visit[key] is None or not previous:
        return None
    if (interval_days := (parse_date(visit["date"]) - parse_date(previous[-1]["date"])).days) < MIN_SPAN_DAYS:
        return None
    return 100 * (((100 + visit[key]) / (100 + previous[-1][key])) ** (DAYS_PER_YEAR / interval_days) - 1)


def format_changes(changes: Iterable[dict[str, Any]]) -> str:
    """Return `changes`, each with a `name`, an `old` and a `new` value, as text."""

    def format_value(value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return "none" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)

    return "; ".join(
        f"{CHANGE_LABELS.get(change['name']) or change['name'].replace('_', ' ').capitalize()} "
        f"from {format_value(change['old'])} to {format_value(change['new'])}"
        for change in changes
    )


def format_prose(text: str | None) -> Markup:
    """Return a message as HTML, with each command between backticks, and each option, in a code element."""
    text = (text or "").replace("accepts the mask in `renalkit review`", "accepts the mask in review")
    pattern = r"`([^`]*)`|(?<![\w-])(--[a-z][a-z0-9-]*)"
    return Markup(re.sub(pattern, lambda match: f"<code>{match[1] or match[2] or ''}</code>", str(escape(text))))


def format_print_header(title: str) -> Markup:
    """Return a style element that prints `title` and the page number on every page."""
    content = "".join(f"\\{ord(character):06x}" for character in title)
    texts = {"top-left": f'"{content}"', "top-right": "counter(page)"}
    boxes = " ".join(f"@{name} {{ content: {text}; font: 9pt system-ui; }}" for name, text in texts.items())
    return Markup(f'<style id="print-header">@page {{ margin: 16mm 12mm 12mm; {boxes} }}</style>')


def format_growth(growth: Growth) -> str:
    rate = growth.percent_per_year if growth.registered_percent_per_year is None else growth.registered_percent_per_year
    return f"Growth {rate:+.1f}% a year"


def format_flag_titles(codes: Iterable[str]) -> str:
    return ". ".join(FLAG_TYPES[code].title if code in FLAG_TYPES else "Flagged" for code in codes)


def format_parameter(name: str, value: Any) -> str:
    text = ("no", "yes")[value] if isinstance(value, bool) else f"{value:.4g}" if isinstance(value, float) else value
    return (
        "Atypical disease, of class {}" if name == "typical" and text is value else PARAMETER_TEMPLATES[name]
    ).format(text)


def format_scan_summary(name: str, report: dict[str, Any]) -> str:
    scan = report["scan"]
    modality = {"CT": "CT", "MR": "MRI", None: "a scan of unknown modality"}[scan["modality"]]
    description = f"a series of {scan['frames']} frames" if scan["frames"] > 1 else modality
    shape = " x ".join(f"{size:.6g}" for size in scan["shape"])
    spacing = " x ".join(f"{step_mm:.3g}" for step_mm in scan["spacing_mm"])
    return f"{name}: {description}, {shape} voxels of {spacing} mm."


def group_null_reasons(report: dict[str, Any]) -> list[tuple[str, str]]:
    """Return one (list of fields as text, reason) pair for each distinct reason that a field is null."""
    fields_by_reason: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    reasons = dict(report["withheld"])
    for side in SIDE_NAMES.values():
        reasons |= {f"{side}.{field}": text for field, text in (report[side] or {}).get("unknown_because", {}).items()}
    for field_path, reason in reasons.items():
        side, _, field = field_path.rpartition(".")
        if name := (UROGRAPHY_LABELS | WITHHELD_FIELD_LABELS).get(field, "").partition(",")[0]:
            name = name if name.startswith(CAPITALISED_PREFIXES) else name[0].lower() + name[1:]
            fields_by_reason[reason][name].append(side)

    def format_field(name: str, sides: list[str]) -> str:
        return f"{name} ({sides[0]})" if len(sides) == 1 and sides[0] else name

    return [
        ("No " + ", ".join(map(format_field, fields, fields.values())), reason)
        for reason, fields in fields_by_reason.items()
    ]
