"""Implementation and console output of each command."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import renalkit
from renalkit.cohort.failures import require_no_failures
from renalkit.options.groups import ReadOptions
from renalkit.utils.errors import InputError


def _run_single_case(function_name: str, image: str, out: str, **options: Any) -> None:
    from renalkit.imaging.io.reader import read_image

    read_options = ReadOptions(**{name: options.get(name) for name in ("orientation", "series", "frame_times")})
    # Decoding a scan takes about as long as importing the pipeline, so run both concurrently.
    scan = read_image(image, read_options, concurrent_task=lambda: getattr(renalkit, function_name))
    _print_report(getattr(renalkit, function_name)(scan, out=out, **options).report, out)


segment = partial(_run_single_case, "segment")
segment_ct = partial(_run_single_case, "segment_ct")
segment_dce = partial(_run_single_case, "segment_dce")
measure = partial(_run_single_case, "measure_mask")


def gfr(cases: str, out: str, **options: Any) -> None:
    rows = renalkit.gfr(cases, out, **options)
    complete_count = sum(row["status"] == "ok" for row in rows)
    print(f"{complete_count} of {len(rows)} cases have every GFR. See {Path(out) / 'gfr.csv'}")
    _require_no_failed_rows(rows, "reason")


def info(path: str, as_json: bool, **options: Any) -> None:
    image_info = renalkit.info(path, **options)
    lines = [f"{name}: {'unknown' if value is None else value}" for name, value in image_info.items() if value != []]
    print(json.dumps(image_info) if as_json else "\n".join(lines))


def cohort(data_list: str, out: str, shard: str | None = None, **options: Any) -> None:
    rows = renalkit.run_cohort(data_list, out, shard=shard, **options)
    gather_hint = "When every shard has ended, run this command without --shard to write the tables."
    next_step = gather_hint if shard else f"See {Path(out) / 'index.html'}"
    print(f"{len(rows)} cases, {sum(row['doubtful'] == 'yes' for row in rows)} doubtful. {next_step}")
    _require_no_failed_rows(rows, "error")


def review(folder: str, **options: Any) -> None:
    renalkit.review_results(folder, **options)


def compare(first: str, second: str, out: str) -> None:
    kidneys, totals = renalkit.compare(first, second, out)
    print(f"{kidneys['count']} kidneys: mean Dice {kidneys['dice']:.3f}, TKV bias {totals['bias_percent']:+.1f}%.")
    print(f"See {Path(out) / 'agreement.html'}")


def data_list(folder: str, out: str, **options: Any) -> None:
    cases = renalkit.make_data_list(folder, out, **options)
    print(f"{out} lists {len(cases)} valid cases, {sum(bool(case.label) for case in cases)} with labels.")
    subject_count = len({case.subject for case in cases})
    print(f"They are of {subject_count} subjects. Check that each patient's scans have one name in the subject column.")


def simulate(
    kind: str,
    out: str,
    anatomy: str | None = None,
    kidney_ml: list[float] | None = None,
    curves: str | None = None,
    wide: bool = False,
    contrast: str | None = None,
    **counts: int,
) -> None:
    """Write a simulated cohort and print the path of its data list.

    Args:
        kind: "ct", "mri" or "dce".
        out: Output directory.
        anatomy: Data list of CTs with label and organs columns. If None, the anatomy is synthetic.
        kidney_ml: Volume or volume range of polycystic kidneys, in mL. CT and MRI only.
        curves: Table of measured curves, in the format that `renalkit gfr` reads. DCE only.
        wide: Whether to randomise far beyond realistic ranges, for training. DCE only.
        contrast: MRI contrast, "t2" by default. MRI only.
        **counts: `count` and `seed`.
    """
    from renalkit.cohort.data_list import read_data_list
    from renalkit.cohort.synthetic_dataset import write_abdomen_cohort, write_ct_cohort, write_dce_cohort
    from renalkit.measure.curves import read_cases, read_curves

    for option, value, valid_kinds in (
        ("--kidney-ml", kidney_ml, ("ct", "mri")),
        ("--contrast", contrast, ("mri",)),
        ("--curves", curves, ("dce",)),
        ("--wide", wide, ("dce",)),
    ):
        if value and kind not in valid_kinds:
            remedy = f"Omit it, or simulate {' or '.join(valid_kinds)}."
            raise InputError(f"{option} is not valid with kind={kind!r}. {remedy}")
    range_ml = (min(kidney_ml), max(kidney_ml)) if kidney_ml else None
    common_options: dict[str, Any] = {"anatomy": read_data_list(anatomy) if anatomy else None, **counts}
    if kind == "ct":
        data_list_path = write_ct_cohort(out, kidney_ml=range_ml, **common_options)
    elif kind == "mri":
        data_list_path = write_abdomen_cohort(out, contrast=contrast or "t2", kidney_ml=range_ml, **common_options)
    else:
        measured_curves = [read_curves(case, Path(curves).parent) for case in read_cases(curves)] if curves else None
        data_list_path = write_dce_cohort(out, curves=measured_curves, wide=wide, **common_options)
    print(f"The simulated cases are listed in {data_list_path}")


def serve(**options: Any) -> None:
    from renalkit.server.monai_label.launch import serve

    serve(**options)


def export_bundle(out: str) -> None:
    print(f"The bundle is in {renalkit.export_bundle(out)}")


def _require_no_failed_rows(rows: list[dict[str, Any]], error_column: str) -> None:
    require_no_failures({row["case"]: row[error_column] for row in rows if row["status"] == "failed"}, len(rows))


def _print_report(report: dict[str, Any], output_directory: str) -> None:
    for side in ("right", "left"):
        kidney = report[side]
        line = f"{kidney['volume_ml']:.1f} mL" if kidney else "none"
        if kidney and kidney.get("gfr_ml_min") is not None:
            line += f", GFR {kidney['gfr_ml_min']:.1f} +/- {kidney['gfr_sd_ml_min']:.1f} mL/min"
        print(f"{side} kidney: {line}")
    if report["total_volume_ml"]:
        print(f"total: {report['total_volume_ml']:.1f} mL ({report['volume_of'].replace('_', ' ')})")
    if (cyst_ml := report["total_cyst_volume_ml"]) is not None:
        print(f"cysts: {cyst_ml:.1f} mL, a cystic index of {report['cystic_index_percent']:.0f}%")
    if report["total_cyst_count"]:
        exophytic_ml = report["total_exophytic_cyst_volume_ml"]
        print(f"cysts of 10 mm or more: {report['total_cyst_count']}, with {exophytic_ml:.0f} mL in exophytic ones")
    if report["mayo_class"]:
        print(
            f"Mayo class {report['mayo_class']}"
            + (f", htTKV {httkv:.0f} mL/m" if (httkv := report["httkv_ml_m"]) else "")
        )
    elif report["patient"]["height_m"] and report["patient"]["age_years"]:
        hint = " See --typical." if report["patient"]["typical"] is None else ""
        print(f"No Mayo class. {report['no_mayo_class_because']}{hint}")
    for label, prefix in (("growth", ""), ("registered growth", "registered_")) if report["growth"] else ():
        if (rate := report["growth"][f"{prefix}percent_per_year"]) is not None:
            low, high = report["growth"][f"{prefix}interval_percent_per_year"]
            print(f"{label}: {rate:.1f}% a year (95% interval {low:.1f} to {high:.1f})")
    constants = {name: value for name, value in report["assumptions"].items() if isinstance(value, float)}
    for heading, is_assumed in (("assumed", True), ("also used", False)):
        if names := [name for name in constants if (name in report["assumed"]) == is_assumed]:
            print(f"{heading}: {', '.join(f'{name} {constants[name]:.4g}' for name in names)}")
    notice = report["model"] and report["model"]["notice"]
    flag_lines = [f"{flag['code']}: {flag['message']}" for flag in report["flag_details"]]
    for line in filter(None, [*report["notes"], notice, *flag_lines]):
        print(line)
    print(f"The report is {Path(output_directory) / 'report.html'}")
