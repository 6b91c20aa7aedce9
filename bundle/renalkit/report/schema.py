"""The content of report.json. `python -m renalkit.report.schema` prints its JSON schema.

A field with a default may be missing from the reports of earlier releases.
"""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.options.groups import Patient

FORMAT_VERSION = 1

TypicalClass = Literal["1A", "1B", "1C", "1D", "1E"]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class NextOutline(_Section):
    """The slice, counted from 0 along an axis of the scan's array, where one more outline would help most."""

    axis: int
    slice: int
    superior_mm: float


class Kidney(_Section):
    """Positions and directions are in RAS. The fields from gfr_ml_min on need a series."""

    volume_ml: float = Field(ge=0)
    length_mm: float = Field(ge=0)
    width_mm: float | None = Field(None, description="The largest extent perpendicular to the long axis.")
    depth_mm: float | None = Field(None, description="The extent perpendicular to the length and the width.")
    ellipsoid_volume_ml: float | None = Field(None, description="pi / 6 x length x width x depth.")
    cyst_volume_ml: float | None = None
    non_cystic_volume_ml: float | None = None
    cyst_count: int | None = Field(None, description="Of cysts that are at least 10 mm across.")
    cyst_surface_cm2: float | None = Field(None, description="The sum of the cysts' surfaces inside the kidney.")
    exophytic_cyst_volume_ml: float | None = None
    mass_volume_ml: float | None = Field(None, description="Null unless the model labels solid masses.")
    centre_mm: list[float] | None = None
    long_axis: list[float] | None = None
    truncated: bool
    confidence: float | None = Field(ge=0, le=1)
    next_outline: NextOutline | None
    gfr_ml_min: float | None = None
    gfr_sd_ml_min: float | None = None
    patlak_gfr_ml_min: float | None = None
    split_percent: float | None = None
    cortex_volume_ml: float | None = None
    medulla_volume_ml: float | None = None
    pelvis_volume_ml: float | None = None
    plasma_flow_ml_min: float | None = None
    time_to_peak_s: float | None = None
    calyceal_transit_s: float | None = None
    renal_transit_s: float | None = None
    volume_split_percent: float | None = None
    patlak_split_percent: float | None = Field(None, description="By the Patlak slope for each mL.")
    volume_patlak_split_percent: float | None = Field(None, description="By that slope times the volume.")
    unknown_because: dict[str, str] = Field({}, description="For those from cortex_volume_ml on that a series lacks.")


class Scan(_Section):
    shape: list[int]
    spacing_mm: list[float]
    modality: Literal["CT", "MR"] | None = None
    frames: int
    contrast_ml: float | None = Field(None, description="The volume of contrast agent, as the scan's files state it.")
    contrast_signature: list[float] | None = Field(None, description="Relative intensities in and around the kidneys.")


class VisitVolume(_Section):
    date: str
    total_volume_ml: float | None
    change_percent: float | None = Field(default=None, description="From the first visit.")
    registered_change_percent: float | None = Field(default=None, description="From the first registered visit.")


class CystChange(_Section):
    """A large cyst in two consecutive visits. Its numbers are those of each visit's cysts.csv."""

    side: str
    status: Literal["new", "grew", "stable", "collapsed"]
    earlier_cyst: int | None
    later_cyst: int | None
    earlier_volume_ml: float
    later_volume_ml: float


class Growth(_Section):
    """Compound yearly growth of the total volume. Each interval is a 95% one."""

    percent_per_year: float = Field(description="From the volumes of the visits' masks.")
    interval_percent_per_year: list[float] | None = None
    registered_percent_per_year: float | None = Field(default=None, description="From registering the visits' scans.")
    registered_interval_percent_per_year: list[float] | None = None
    no_registered_growth_because: str | None = None
    visits: list[VisitVolume]
    remarks: list[str] = Field(default=[], description="Why each scan that is left out does not count.")
    compared_dates: list[str] | None = Field(default=None, description="This visit and the one before, or else after.")
    cyst_changes: list[CystChange] = Field(default=[], description="Between those dates, without the stable cysts.")
    source: Literal["earlier", "cohort"] = Field(default="earlier", description="The option earlier, or the data list.")


class FlagDetail(_Section):
    code: str
    side: str | None
    message: str


class ModelUsed(_Section):
    file: str | None
    digest: str | None
    trained_on: str
    notice: str | None


class Change(_Section):
    name: str
    old: Any
    new: Any


class Review(_Section):
    """A reader's decision on this mask, and where the mask came from."""

    state: Literal["to review", "edited", "accepted", "rejected"] = "to review"
    by: str | None = Field(default=None, description="Who made the decision, or else the last edit.")
    at: str | None = None
    reason: str | None = Field(default=None, description="For a rejection.")
    changes: list[Change] = Field(default=[], description="The values that have changed since the mask was accepted.")
    mask_source: Literal["model", "supplied", "edited"]
    mask_file: str | None = Field(default=None, description="The file that the mask came from, before review.")
    model_file: str | None = Field(default=None, description="The model that the mask came from, before review.")
    model_digest: str | None = None
    mask_version: str | None = Field(default=None, description="The release that ran that model, or read that file.")
    edited_by: list[str] = []


class Report(_Section):
    """One scan's numbers, and where they came from. What is unknown is null."""

    format_version: int = FORMAT_VERSION
    right: Kidney | None
    left: Kidney | None
    total_volume_ml: float | None
    volume_of: Literal["whole_kidney", "parenchyma"]
    total_cyst_volume_ml: float | None = None
    cystic_index_percent: float | None = None
    total_non_cystic_volume_ml: float | None = None
    total_cyst_count: int | None = None
    cyst_counts_by_diameter_mm: dict[str, int] | None = None
    total_cyst_surface_cm2: float | None = None
    total_exophytic_cyst_volume_ml: float | None = None
    total_volume_without_exophytic_ml: float | None = None
    total_ellipsoid_volume_ml: float | None = None
    liver_volume_ml: float | None = Field(None, description="With its cysts. Null unless the model labels organs.")
    liver_cyst_volume_ml: float | None = None
    height_adjusted_liver_volume_ml_m: float | None = None
    spleen_volume_ml: float | None = None
    httkv_ml_m: float | None
    mayo_class: TypicalClass | Literal["2A", "2B"] | None = Field(description="Class 2 is as a reader gave it.")
    mayo_growth_percent_per_year: float | None
    mayo_margin_percent: float | None = Field(None, description="The change in volume to the nearest other class.")
    mayo_interval_percent: float | None = Field(None, description="The half-width of the volume's 95% interval.")
    mayo_classes_in_interval: list[TypicalClass] | None = None
    mayo_class_without_exophytic: TypicalClass | None = None
    no_mayo_class_because: str | None
    growth: Growth | None
    total_gfr_ml_min: float | None = None
    total_gfr_sd_ml_min: float | None = None
    total_gfr_ml_min_1_73m2: float | None = None
    assumptions: dict[str, bool | float | str | None]
    assumed: list[str] = Field([], description="The assumptions that are population values, not this patient's.")
    confidence: float | None = Field(ge=0, le=1)
    doubtful: bool
    flags: list[str]
    flag_details: list[FlagDetail]
    withheld: dict[str, str] = Field({}, description="Why a flag made each field null, as in left.gfr_ml_min.")
    accepted_flags: list[str] = Field([], description="The flags that withhold nothing, since the mask is accepted.")
    notes: list[str]
    method: str
    model: ModelUsed | None
    corrected_in_review: bool = Field(False, description="The method is given, and the mask began as a model's.")
    review: Review | None = Field(None, description="Null until the result is written to a directory.")
    version: str
    patient: Patient
    patient_sources: dict[str, Literal["given", "scan"]] = Field({}, description="For each known value of patient.")
    scan: Scan
    mask_digest: str | None = Field(None, description="Of kidneys.nii.gz, as renalkit wrote it.")
    fingerprint: str | None = Field(None, description="In a cohort, of all that the result was made from.")

    @property
    def kidneys(self) -> dict[str, Kidney]:
        """Those that are there, by the name of their side."""
        return {name: kidney for name in SIDE_NAMES.values() if (kidney := getattr(self, name))}


if __name__ == "__main__":
    print(json.dumps(Report.model_json_schema(), indent=1))
