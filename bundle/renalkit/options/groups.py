"""Options that describe the image files, the patient and the GFR estimate. A description is also the help text."""

import re
from typing import Any, Literal

from renalkit.options.validation import OptionGroup, define_option, define_options
from renalkit.tables.date_parsing import parse_date
from renalkit.utils.errors import require


def parse_kidney_values(raw_values: Any) -> tuple[int, ...] | None:
    """Parse a string or sequence of label values into unique integers, preserving their order."""
    if raw_values is None:
        return None
    tokens = re.findall(r"\d+", str(raw_values))
    is_valid = len(tokens) > 0 and not re.search(r"[^\d\s,;+/\[\]()]", str(raw_values))
    allowed = "RIGHT,LEFT and then any cysts' values, such as 2,3,23,24, or one value for both"
    require(is_valid, "kidney_values", raw_values, allowed)
    return tuple(dict.fromkeys(int(token) for token in tokens))


@define_options
class ReadOptions(OptionGroup):
    """User-supplied values for what the image files do not specify."""

    orientation: str | None = define_option("the direction of each array axis, such as LPS, if the file has none")
    series: str | None = define_option("the DICOM series number or UID, if the directory has several", parse=str)
    frame_times: Any = define_option("a step in seconds, a list of times, or a text file")
    kidney_values: tuple[int, ...] | None = define_option(
        "RIGHT,LEFT[,...]: the label values that are kidney or cyst, among other organs'", parse=parse_kidney_values
    )
    frame: int | None = define_option("the only phase or frame of a 4D scan to read, counted from 1", ge=1)


def _define_haematocrit() -> Any:
    return define_option("a fraction, such as 0.42 (default: from the age, or an adult's 0.45)", ge=0.1, le=0.75)


@define_options
class Patient(OptionGroup):
    age_years: float | None = define_option("the age at the scan", ge=0, le=120)
    height_m: float | None = define_option("the height in metres, such as 1.75, not centimetres", ge=0.2, le=2.6)
    weight_kg: float | None = define_option("the weight in kilograms", ge=0.3, le=400)
    haematocrit: float | None = _define_haematocrit()
    date: str | None = define_option("the scan date, as YYYY-MM-DD", parse=lambda date: parse_date(date).isoformat())
    typical: bool | Literal["2A", "2B"] | None = define_option(
        "whether the disease is bilateral and diffuse, as Mayo class 1 requires, or else a reader's class 2A or 2B",
        parse=lambda value: str(value).strip().upper(),
    )

    @property
    def body_surface_m2(self) -> float | None:
        """Return the body surface area by Mosteller's formula."""
        return (self.height_m * self.weight_kg / 36) ** 0.5 if self.height_m and self.weight_kg else None


@define_options
class GfrParameters(OptionGroup):
    """Parameters of the GFR estimate.

    Values left as None are read from the scan's metadata; T1 is derived from field strength and haematocrit from age.
    """

    haematocrit: float | None = _define_haematocrit()
    tr_s: float | None = define_option("the repetition time in seconds, if the files lack it", ge=0.0005, le=0.1)
    flip_deg: float | None = define_option("the flip angle, if the files lack it", ge=1, le=90)
    field_t: float | None = define_option("the field strength in tesla, if the files lack it", ge=0.01, le=15)
    blood_t1_s: float | None = define_option("the T1 of blood in seconds (default: from field_t)", ge=0.1, le=5)
    kidney_t1_s: float | None = define_option("the T1 of kidney in seconds (default: from field_t)", ge=0.1, le=5)
    steady_state: bool = define_option("whether a preparation pulse that the files list only suppresses fat", False)
    trust_aorta: bool = define_option("whether to use the aortic curve's amplitude without correction", False)
    baseline_s: float | None = define_option("the end time of the baseline frames (default: detected)", ge=0, le=600)
    # Later outflow deviates more from a single compartment.
    fit_s: float = define_option("the duration after the bolus that is fitted", 120.0, ge=40, le=900)
    shortest_transit_s: float = define_option("the minimum tubular transit time", 120.0, ge=30, le=3000)
    longest_transit_s: float = define_option("the maximum tubular transit time", 1000.0, ge=30, le=3000)
    patlak_start_s: float = define_option("the start of the Patlak fit, after the bolus", 40.0, ge=0, le=600)
    patlak_end_s: float = define_option("the end of the Patlak fit, after the bolus", 110.0, ge=10, le=900)

    def __post_init__(self) -> None:
        super().__post_init__()
        for lower, upper in (("shortest_transit_s", "longest_transit_s"), ("patlak_start_s", "patlak_end_s")):
            require(getattr(self, lower) <= getattr(self, upper), lower, getattr(self, lower), f"at most {upper}")

    def list_assumed_names(self) -> list[str]:
        """Return the names of the patient's values that were not given, so that population values replace them."""
        return [name for name in ("haematocrit", "blood_t1_s", "kidney_t1_s") if getattr(self, name) is None]
