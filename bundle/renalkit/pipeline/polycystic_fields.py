"""The report's fields on cysts and the Mayo class. Each function returns unrounded values by field name."""

from typing import Any

from renalkit.measure import mayo
from renalkit.measure.cyst_instances import MIN_COUNTED_DIAMETER_MM, Cyst, CystMap, count_by_diameter
from renalkit.measure.volumes import KidneySize
from renalkit.options.groups import Patient
from renalkit.report.schema import Kidney

SUMMED_FIELDS = (
    *("cyst_volume_ml", "non_cystic_volume_ml", "cyst_count", "cyst_surface_cm2", "exophytic_cyst_volume_ml"),
    "ellipsoid_volume_ml",
)


def compute_kidney_cyst_fields(cysts: list[Cyst]) -> dict[str, Any]:
    return {
        "cyst_count": sum(cyst.diameter_mm >= MIN_COUNTED_DIAMETER_MM for cyst in cysts),
        "cyst_surface_cm2": sum(cyst.surface_cm2 for cyst in cysts),
        "exophytic_cyst_volume_ml": sum(cyst.volume_ml for cyst in cysts if cyst.is_exophytic),
    }


def compute_total_fields(kidneys: list[Kidney], cyst_map: CystMap | None) -> dict[str, Any]:
    """Return the totals over `kidneys`. A total is absent if any kidney lacks its value."""
    columns = {name: [getattr(kidney, name) for kidney in kidneys] for name in SUMMED_FIELDS}
    fields = {f"total_{name}": sum(values) for name, values in columns.items() if values and None not in values}
    total_ml = sum(kidney.volume_ml for kidney in kidneys)
    if total_ml and "total_cyst_volume_ml" in fields:
        fields["cystic_index_percent"] = 100 * fields["total_cyst_volume_ml"] / total_ml
    if cyst_map and "total_cyst_count" in fields:
        fields["cyst_counts_by_diameter_mm"] = count_by_diameter(cyst_map.cysts)
        fields["total_volume_without_exophytic_ml"] = total_ml - fields["total_exophytic_cyst_volume_ml"]
    return fields


def compute_mayo_fields(
    sizes: dict[int, KidneySize], volume_of: str, patient: Patient, exophytic_ml: float | None, *, is_model_mask: bool
) -> dict[str, Any]:
    """Return the height-adjusted volume and the class.

    Args:
        sizes: Each kidney's size, by side.
        volume_of: "parenchyma" or "whole_kidney".
        patient: The age, the height and the reader's judgement.
        exophytic_ml: The total volume of exophytic cysts, or None if it is unknown.
        is_model_mask: Whether the volume has a model's error, and not a reader's.
    """
    fields: dict[str, Any] = dict.fromkeys(("httkv_ml_m", "mayo_class", "mayo_growth_percent_per_year"))
    total_ml, height_m, age_years = sum(size.volume_ml for size in sizes.values()), patient.height_m, patient.age_years
    if sizes and volume_of == "whole_kidney" and height_m:
        fields["httkv_ml_m"] = total_ml / height_m
    if isinstance(patient.typical, str):
        return fields | {"mayo_class": patient.typical, "no_mayo_class_because": None}
    fields["no_mayo_class_because"] = mayo.check_mayo_eligibility(sizes, volume_of, patient)
    if fields["no_mayo_class_because"] or not (height_m and age_years):
        return fields
    httkv_ml_m = total_ml / height_m
    interval_percent = mayo.MODEL_INTERVAL_PERCENT if is_model_mask else mayo.READER_INTERVAL_PERCENT
    if exophytic_ml is not None:
        fields["mayo_class_without_exophytic"] = mayo.classify_mayo(
            max(total_ml - exophytic_ml, 0) / height_m, age_years
        )
    return fields | {
        "mayo_class": mayo.classify_mayo(httkv_ml_m, age_years),
        "mayo_growth_percent_per_year": mayo.compute_lifetime_growth_percent(httkv_ml_m, age_years),
        "mayo_margin_percent": mayo.compute_boundary_margin_percent(httkv_ml_m, age_years),
        "mayo_interval_percent": interval_percent,
        "mayo_classes_in_interval": mayo.list_classes_in_interval(httkv_ml_m, age_years, interval_percent),
    }
