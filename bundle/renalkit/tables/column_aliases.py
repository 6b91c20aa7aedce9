"""Resolution of user-written column headings to canonical column names and units."""

import difflib
import re
from collections import Counter
from collections.abc import Collection

SECONDS_PER_MS = 1e-3
METRES_PER_CENTIMETRE = 1e-2
HAEMATOCRIT_PATTERN = r"(ha?ematocrit|hct|pcv)"
# For each canonical column: alias patterns, each with the factor from the alias's unit to the column's unit.
COLUMN_ALIASES: dict[str, dict[str, float]] = {
    "age_years": {r"(patient_)?age(_at_scan)?(_(y|yr|yrs|in_years|years))?": 1, r"age_(in_)?months": 1 / 12},
    "height_m": {
        r"(patient_)?height(_(in_)?(m|met(er|re)s))?": 1,
        r"(patient_)?height_(in_)?cm": METRES_PER_CENTIMETRE,
        r"(patient_)?height_(in|(in_)?inches)": 0.0254,
    },
    "weight_kg": {r"(patient_|body_)?(weight|wt)(_(in_)?kg)?": 1, r"weight_(in_)?lbs?": 0.45359237},
    "haematocrit": {rf"{HAEMATOCRIT_PATTERN}(_(l_l|fraction|percent|pct))?": 1},
    "date": {r"(scan|study|exam|examination|visit|mri|ct|acquisition)_?date|date_of_(scan|study|exam|visit)": 1},
    "subject": {r"(subject|patient|participant)_?(id|code|no|number)": 1},
    "case": {r"case_?(id|name|no|number)": 1},
    "image": {r"(image|scan)_(path|file|folder)": 1},
    "label": {r"label_(path|file)": 1},
    "time_s": {r"(t|time)(_(s|sec|secs|seconds))?": 1, r"(t|time)_ms": SECONDS_PER_MS, r"(t|time)_(min|minutes)": 60},
    "aorta": {r"aif|aort(a|ic)(_signal)?": 1},
    "tr_s": {r"tr_ms": SECONDS_PER_MS, r"tr|tr_sec|repetition_time_s": 1},
    "flip_deg": {r"(flip|flip_angle|fa)(_(deg|degrees))?": 1},
    "field_t": {r"(field|field_strength|b0)(_(t|tesla))?": 1},
    "blood_t1_s": {r"(blood_t1|t1_blood)(_s)?": 1, r"(blood_t1|t1_blood)_ms": SECONDS_PER_MS},
}
for _side in ("right", "left"):
    _side_pattern = rf"({_side}|{_side[0]}k?|{_side[0]}t)(_kidney)?"
    _t1_pattern = rf"({_side_pattern}_t1|t1_{_side_pattern})"
    COLUMN_ALIASES |= {
        f"{_side}_kidney": {rf"({_side_pattern}|kidney_({_side}|{_side[0]}))(_signal)?": 1},
        f"{_side}_volume_ml": {rf"({_side_pattern}_vol(ume)?|vol(ume)?_{_side_pattern})(_(ml|cc|cm3))?": 1},
        f"{_side}_t1_s": {rf"{_t1_pattern}(_s)?": 1, rf"{_t1_pattern}_ms": SECONDS_PER_MS},
    }
# Patterns of heading words that suggest a column, where its canonical name would not match.
COLUMN_KEYWORDS = {
    "haematocrit": f"{HAEMATOCRIT_PATTERN}|ht",
    "age_years": "age",
    "height_m": "height|ht",
    "weight_kg": "weight|wt",
    "date": "date",
    "subject": "subject|patient",
    "label": "seg|segmentation",
}
MIN_SIMILARITY = 0.8  # The difflib ratio at which a heading resembles a column name. Heuristic.


def normalize_column_name(heading: str) -> str:
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def resolve_column_names(headings: list[str], known_columns: Collection[str]) -> list[tuple[str, float]]:
    """Return the column name and unit factor of each heading. A canonical name takes precedence over an alias."""
    names = [normalize_column_name(heading) for heading in headings]

    def resolve_alias(name: str) -> tuple[str, float]:
        for column in known_columns if name not in known_columns else ():
            for pattern, factor in COLUMN_ALIASES.get(column, {}).items():
                if column not in names and re.fullmatch(pattern, name):
                    return column, factor
        return name, 1

    resolved_columns = [resolve_alias(name) for name in names]
    match_counts = Counter(column for column, _ in resolved_columns)
    # If two headings resolve to the same column, use neither alias.
    pairs = zip(names, resolved_columns, strict=True)
    return [(column, factor) if match_counts[column] == 1 else (name, 1) for name, (column, factor) in pairs]


def find_similar_columns(columns: Collection[str], known_columns: Collection[str]) -> dict[str, str]:
    """Map each unknown name in `columns` to a similar known column that is missing from `columns`."""
    patterns = {column: COLUMN_KEYWORDS.get(column, column) for column in known_columns if column not in columns}
    suggestions = {}
    for column in columns:
        if column and column not in known_columns:
            matches = difflib.get_close_matches(column, patterns, 1, MIN_SIMILARITY)
            words = column.split("_")
            matches += [name for name in patterns if any(re.fullmatch(patterns[name], word) for word in words)]
            if matches:
                suggestions[column] = matches[0]
    return suggestions
