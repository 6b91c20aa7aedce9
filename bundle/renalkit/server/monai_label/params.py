"""Parse the supported keys of a request's `params`. Other keys are ignored."""

from typing import Any

from renalkit.options.case import Options
from renalkit.options.groups import GfrParameters, Patient
from renalkit.options.validation import list_choices
from renalkit.utils.errors import InputError, require

SIDECAR_KEYS = ("frame_times_s", "TR_s", "flip_deg", "field_T")  # Stored in the JSON sidecar of an uploaded scan.
# Options that a request may set. The value of any other option could be interpreted as a path.
REQUEST_OPTION_NAMES = {*Patient.get_fields(), *GfrParameters.get_fields()}
NOT_JUDGED = "not judged"  # Menu entry that leaves `typical` unset.
# Slicer displays a model's config as an editable table, with a menu for each list, and returns it as params.
PATIENT_CONFIG: dict[str, Any] = dict.fromkeys(("age_years", "height_m", "weight_kg", "haematocrit"), "")
PATIENT_CONFIG["typical"] = [NOT_JUDGED, *list_choices(Patient.get_fields()["typical"])]


def parse_case_options(params: dict[str, Any]) -> Options:
    """Return the default options, overridden by `frame_times_s` and the REQUEST_OPTION_NAMES in `params`."""
    frame_times_s = params.get("frame_times_s")
    is_number_list = isinstance(frame_times_s, list) and all(isinstance(time, int | float) for time in frame_times_s)
    is_valid = is_number_list or isinstance(frame_times_s, int | float | None)
    require(is_valid, "frame_times_s", frame_times_s, "a step in seconds, or a list of times")
    values = {name.lower(): value for name, value in params.items() if value not in ("", NOT_JUDGED)}
    overrides = {name: value for name, value in values.items() if name in REQUEST_OPTION_NAMES}
    return Options().merge(frame_times=frame_times_s, **overrides)


def parse_segment_values(params: dict[str, Any]) -> dict[str, int]:
    """Return the label value of each segment, by name, from `params["label_info"]`."""
    try:
        segments = params.get("label_info") or []
        return {str(segment["name"]): int(segment.get("id", segment.get("idx"))) for segment in segments}
    except (TypeError, KeyError, ValueError, AttributeError, OverflowError):
        raise InputError('label_info must list the segments, as in [{"name": "right kidney", "id": 1}].') from None


def map_submitted_names(params: dict[str, Any], max_label_value: int) -> dict[int, str]:
    """Return the segment name of each value in a submitted label map.

    Slicer numbers the values by their 1-based index in `label_info`, while its `idx` also counts omitted segments.
    Other clients send the values themselves, which is detected by `max_label_value` exceeding the list's length.
    """
    values_by_name = parse_segment_values(params)
    if max_label_value > len(values_by_name):
        return {value: name for name, value in values_by_name.items()}
    return dict(enumerate(values_by_name, start=1))
