"""GFR estimation for a table of cases with externally extracted curves."""

from pathlib import Path
from typing import Any

from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.measure.curves import read_cases, read_curves
from renalkit.measure.gfr import estimate_gfr
from renalkit.measure.gfr_parameters import adapt_to_patient
from renalkit.options.case import Options, expand_option_keywords
from renalkit.tables.table import Row, write_table
from renalkit.utils.atomic_io import PathLike, write_json
from renalkit.utils.errors import InputError
from renalkit.utils.output_manifest import OutputManifest

PER_SIDE_COLUMNS = ("gfr_ml_min", "gfr_sd_ml_min", "patlak_gfr_ml_min", "split_percent")
ASSUMPTION_COLUMNS = (
    *("haematocrit", "tr_s", "flip_deg", "field_t", "blood_t1_s", "right_t1_s", "left_t1_s"),
    *("bolus_arrival_s", "baseline_s", "aortic_gain"),
)
COLUMNS = [
    *("case", *(f"{side}_{name}" for name in PER_SIDE_COLUMNS for side in SIDE_NAMES.values())),
    *("total_gfr_ml_min", "status", "reason", *ASSUMPTION_COLUMNS, "total_gfr_sd_ml_min", "assumed"),
]


@expand_option_keywords
def gfr(cases: PathLike, out: PathLike | None = None, *, options: Options) -> list[dict[str, Any]]:
    """Return one row of GFR estimates per case in the table `cases`, and write `out`/gfr.csv if `out` is set.

    A case that cannot be read has the status "failed".
    """
    directory = Path(cases).parent
    rows = [{"case": case.get_text("case")} | _compute_gfr_row(case, directory, options) for case in read_cases(cases)]
    if out is not None:
        with OutputManifest(out).write_atomically(inputs=[cases]) as staging_directory:
            write_table(staging_directory / "gfr.csv", COLUMNS, rows)
            write_json(staging_directory / "gfr_assumptions.json", vars(options.gfr_parameters))
    return rows


def _compute_gfr_row(case: Row, base_directory: Path, options: Options) -> dict[str, Any]:
    try:
        overrides = {name: case.get_number(name) for name in ("age_years", "blood_t1_s")}
        case_options = options.merge(haematocrit=case.get_fraction("haematocrit"), **overrides)
        curves = read_curves(case, base_directory)
        renal_function = estimate_gfr(curves, adapt_to_patient(case_options.gfr_parameters, case_options.patient))
    except InputError as error:
        return {"status": "failed", "reason": str(error)}
    row = {name: value for name, value in renal_function.get_assumptions().items() if name in ASSUMPTION_COLUMNS}
    for side, kidney in renal_function.kidneys.items():
        values = (kidney.gfr_ml_min, kidney.sd_ml_min, kidney.patlak_ml_min, kidney.t1_s)
        for name, value in zip((*PER_SIDE_COLUMNS[:3], "t1_s"), values, strict=True):
            row[f"{SIDE_NAMES[side]}_{name}"] = value
    row |= {f"{SIDE_NAMES[side]}_split_percent": split for side, split in renal_function.splits_percent.items()}
    measured_names = ["kidney_t1_s"] if curves.kidney_t1_s.keys() == curves.kidneys.keys() else []
    assumed_names = [name for name in case_options.gfr_parameters.list_assumed_names() if name not in measured_names]
    row |= {"total_gfr_ml_min": renal_function.total_ml_min, "total_gfr_sd_ml_min": renal_function.total_sd_ml_min}
    reason = " ".join(dict.fromkeys(renal_function.reasons.values()))
    return row | {"assumed": " ".join(assumed_names), "status": "no_gfr" if reason else "ok", "reason": reason}
