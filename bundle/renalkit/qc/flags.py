"""Quality-control flags, and the reported numbers that each one invalidates."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from renalkit.imaging.geometry import SIDE_NAMES

# Top-level fields of report.json. Volumes and lengths are never invalidated, because they describe the mask itself.
CLASSIFICATION_FIELDS = (
    *("httkv_ml_m", "mayo_class", "mayo_growth_percent_per_year"),
    *("mayo_margin_percent", "mayo_classes_in_interval", "mayo_class_without_exophytic"),
)
GROWTH_FIELDS = ("growth",)
TOTAL_GFR_FIELDS = ("total_gfr_ml_min", "total_gfr_sd_ml_min", "total_gfr_ml_min_1_73m2")
# Fields of the flagged kidney. The flows scale with its volume, and the timings do not.
FLOW_FIELDS = ("gfr_ml_min", "gfr_sd_ml_min", "patlak_gfr_ml_min", "plasma_flow_ml_min")
TIMING_FIELDS = ("time_to_peak_s", "calyceal_transit_s", "renal_transit_s")
# Fields that are invalidated for both kidneys if either is flagged.
SPLIT_FIELDS = ("split_percent", "volume_split_percent", "patlak_split_percent", "volume_patlak_split_percent")

FIELDS_REQUIRING_BOTH_KIDNEYS = (*CLASSIFICATION_FIELDS, *TOTAL_GFR_FIELDS, *SPLIT_FIELDS)
FIELDS_REQUIRING_VALID_VOLUME = (*FIELDS_REQUIRING_BOTH_KIDNEYS, *GROWTH_FIELDS, *FLOW_FIELDS)
FIELDS_REQUIRING_VALID_CURVES = (*TOTAL_GFR_FIELDS, *FLOW_FIELDS, *TIMING_FIELDS, *SPLIT_FIELDS)
FIELDS_REQUIRING_VALID_MASK = (*FIELDS_REQUIRING_VALID_VOLUME, *TIMING_FIELDS)


@dataclass(frozen=True)
class FlagType:
    """The effect of a flag code on a result.

    Attributes:
        title: The display name on report pages.
        invalidates: The fields that are withheld while the flag applies.
        cleared_by: "acceptance" if a reader who accepts the mask releases those fields, "external_mask" if supplying
            the mask does so too, and None if only removing the cause does.
        doubtful: Whether the case needs review, and is therefore listed first in a cohort's index.
    """

    title: str
    invalidates: tuple[str, ...] = ()
    cleared_by: Literal["acceptance", "external_mask"] | None = "acceptance"
    doubtful: bool = True


FLAG_TYPES = {
    "low_confidence": FlagType("Low confidence", FIELDS_REQUIRING_VALID_MASK),
    "needs_outline": FlagType("Needs an outline", FIELDS_REQUIRING_VALID_MASK),
    "possibly_missed": FlagType("A kidney may be missed", (*FIELDS_REQUIRING_BOTH_KIDNEYS, *GROWTH_FIELDS)),
    "no_kidneys": FlagType("No kidney found"),
    "no_contrast": FlagType("No contrast arrives"),
    "truncated": FlagType("Cut off by the scan", FIELDS_REQUIRING_VALID_VOLUME, cleared_by=None),
    "unusual_size": FlagType("Unusual size", FIELDS_REQUIRING_VALID_MASK, cleared_by="external_mask"),
    "unusual_position": FlagType("Unusual position", FIELDS_REQUIRING_VALID_MASK, cleared_by="external_mask"),
    "unsure_side": FlagType("The side is unsure", FIELDS_REQUIRING_VALID_MASK),
    "incomplete_mask": FlagType("The mask is incomplete", FIELDS_REQUIRING_VALID_VOLUME),
    "off_kidney": FlagType("The mask is off the kidney", FIELDS_REQUIRING_VALID_MASK),
    "left_out": FlagType("Something was left out", FIELDS_REQUIRING_VALID_VOLUME),
    "placeholder_geometry": FlagType("The voxel size is a placeholder", FIELDS_REQUIRING_VALID_MASK, cleared_by=None),
    "anatomy_mismatch": FlagType("The anatomy contradicts the header", FIELDS_REQUIRING_VALID_MASK),
    "solid_mass": FlagType("A solid mass", CLASSIFICATION_FIELDS),
    "unknown_modality": FlagType("CT without Hounsfield units", FIELDS_REQUIRING_VALID_VOLUME),
    "growth_mismatch": FlagType("Its volume disagrees with the registered growth"),
    "patient_motion": FlagType("The patient moved", FIELDS_REQUIRING_VALID_CURVES, cleared_by=None),
    "one_kidney": FlagType("Only one kidney", FIELDS_REQUIRING_BOTH_KIDNEYS, doubtful=False),
    "age_unknown": FlagType("A child of unknown age", doubtful=False),
    "no_gfr": FlagType("No GFR", doubtful=False),
    "no_growth": FlagType("No growth rate", doubtful=False),
}
NEEDS_REVIEW_CODES = frozenset(code for code, flag_type in FLAG_TYPES.items() if flag_type.doubtful)


@dataclass(frozen=True)
class Flag:
    """A quality-control finding.

    Attributes:
        code: A key of `FLAG_TYPES`.
        message: The finding and its remedy.
        side: The flagged kidney, or None if the flag applies to the whole result.
        cause: The finding without the remedy, for callers that supply a different one.
    """

    code: str
    message: str
    side: int | None = None
    cause: str | None = None

    @classmethod
    def make_needs_outline(cls) -> "Flag":
        advice = "Outline each kidney on one slice, in `renalkit review` or in a file given as --outline."
        return cls("needs_outline", f"Without an outline this result is unsure. {advice}")

    @classmethod
    def make_solid_mass(cls, side: int, volume_ml: float) -> "Flag":
        finding = f"The {SIDE_NAMES[side]} kidney's volume includes {volume_ml:.0f} mL that looks like a solid mass."
        return cls("solid_mass", f"{finding} This is no diagnosis: have a radiologist read the scan.", side)

    @property
    def invalidated_paths(self) -> list[str]:
        """The paths of the report fields that this flag invalidates, such as "mayo_class" or "left.gfr_ml_min"."""
        paths = []
        for field in FLAG_TYPES[self.code].invalidates:
            if field in (*FLOW_FIELDS, *TIMING_FIELDS, *SPLIT_FIELDS):
                sides = SIDE_NAMES if self.side is None or field in SPLIT_FIELDS else [self.side]
                paths += [f"{SIDE_NAMES[side]}.{field}" for side in sides]
            else:
                paths.append(field)
        return paths


def select_invalidating_codes(codes: Iterable[str], *, is_external_mask: bool, is_accepted: bool) -> list[str]:
    """Return those of the flag `codes` that withhold numbers from a result.

    Args:
        codes: The result's flag codes. Codes that are not in `FLAG_TYPES` are ignored.
        is_external_mask: Whether the user supplied the mask.
        is_accepted: Whether a reader has accepted the mask.
    """
    is_cleared = {None: False, "acceptance": is_accepted, "external_mask": is_accepted or is_external_mask}
    type_by_code = {code: FLAG_TYPES[code] for code in codes if code in FLAG_TYPES}
    return [code for code, entry in type_by_code.items() if entry.invalidates and not is_cleared[entry.cleared_by]]
