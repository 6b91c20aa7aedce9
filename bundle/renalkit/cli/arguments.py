"""Argument parser for the commands. Each option has the name of its Python keyword argument."""

import argparse
from typing import Any

from renalkit.options.case import OPTION_FIELDS
from renalkit.options.groups import GfrParameters
from renalkit.options.validation import has_type, list_choices
from renalkit.version import __version__

GFR_OPTION_NAMES = [*GfrParameters.get_fields()]
SERIES_OPTION_NAMES = [*GFR_OPTION_NAMES, "aorta", "frame_times"]  # Only a time series uses these.
OPTION_NAMES_BY_COMMAND = {
    "segment": [*OPTION_FIELDS],
    "segment-ct": [name for name in OPTION_FIELDS if name not in SERIES_OPTION_NAMES],
    "segment-dce": [name for name in OPTION_FIELDS if name != "kidney_values"],
    "measure": [*OPTION_FIELDS],
    "gfr": GFR_OPTION_NAMES,
    "info": ["series", "orientation", "frame_times"],
    "cohort": ["same_patient", "also", *GFR_OPTION_NAMES],
    "data-list": ["kidney_values"],
}
# How the command line gives several values of an option.
LIST_SYNTAX: dict[str, dict[str, str]] = {"earlier": {"nargs": "+", "action": "extend"}, "also": {"action": "append"}}


def build_parser() -> argparse.ArgumentParser:
    description = "Kidney masks, volumes and GFR from CT, MRI and DCE-MRI. For research, not diagnosis."
    parser = argparse.ArgumentParser("renalkit", description=description)
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, out: str | None = "directory for the results", **positionals: str) -> Any:
        command = subparsers.add_parser(name, help=summary, description=summary)
        for positional, help_text in positionals.items():
            command.add_argument(positional, help=help_text)
        if out:
            command.add_argument("--out", required=True, help=out)
        _add_derived_options(command, OPTION_NAMES_BY_COMMAND.get(name, []))
        return command

    model_help = "a model's file, or abdomen, forest or cascade (default: picked for the scan)"
    localiser_help = "proposes a forest's outlines, where none is given"
    outline_help = "1 round the right kidney and 2 round the left, each on one slice or more"
    for name, summary, image_help in (
        ("segment", "the kidneys in any CT, MRI or DCE series", "a file or DICOM directory"),
        ("segment-ct", "the same, for a CT alone", "a CT file or DICOM directory"),
        ("segment-dce", "the same, for a DCE-MRI series alone", "a 4D file, or a directory of DICOM or frames"),
    ):
        command = add_command(name, summary, image=image_help)
        command.add_argument("--model", help=model_help)
        if name != "segment-dce":
            command.add_argument("--localiser", help=localiser_help)
            command.add_argument("--outline", help=outline_help)

    summary = "numbers and a report for an edited mask"
    command = add_command("measure", summary, image="the scan or series", mask="1 right, 2 left")
    command.add_argument("--volume-of", choices=["whole_kidney", "parenchyma"], help="what the mask shows")

    add_command("gfr", "GFR from a table of signal curves", cases="a CSV with a row for each case")

    command = add_command("info", "how a file or directory is read", None, path="an image file or directory")
    command.add_argument("--json", dest="as_json", action="store_true", help="print JSON")

    command = add_command("cohort", "segment every case of a data list", data_list="a CSV or Decathlon JSON")
    command.add_argument("--method", choices=["ct", "dce"], help="refuse any other kind of scan")
    command.add_argument("--model", help=model_help)
    command.add_argument("--localiser", help=localiser_help)
    command.add_argument("--dataset-dir", help="what the list's paths are relative to (default: its own directory)")
    command.add_argument("--shard", metavar="K/N", help="run only part K of N, counted from 1, and write no tables")
    command.add_argument("--workers", type=int, metavar="N", help="cases to run at once (default 2, or 1 on one core)")

    summary = "check, correct and sign off results in the browser"
    command = add_command("review", summary, None, folder="a cohort's or a case's")
    command.add_argument("--port", type=int, help="default 8700")

    masks = "a mask, a result's or a cohort's directory, a directory of masks, or a data list with labels"
    add_command("compare", "agreement of two readers, or of a reader and the model", first=masks, second="the same")

    summary = "build and check a data list from a directory"
    add_command("data-list", summary, "the CSV to write", folder="scans and labels")

    _add_simulate_options(add_command("simulate", "make cases with known answers"))

    command = add_command("serve", "serve studies through MONAI Label", None)
    command.add_argument("--studies", required=True, help="directory of NIfTI or NRRD studies")
    command.add_argument("--port", type=int, help="default 8000")
    command.add_argument("--host", help="default 127.0.0.1; any other needs RENALKIT_TOKEN")
    command.add_argument("--out", help="directory for trained models and logs (default: STUDIES/.renalkit)")
    command.add_argument("--abdomen", help="the abdomen model to start from")
    command.add_argument("--forest", help="the forest to start from")
    command.add_argument("--cascade", help="the cascade to start from")

    add_command("export-bundle", "write a MONAI bundle directory to edit and share", "a new directory")
    return parser


def _add_derived_options(parser: Any, names: list[str]) -> None:
    """Add options from their definitions in `renalkit.options`. Values stay text until `Options` validates them."""
    gfr_group = parser.add_argument_group("what GFR assumes")
    for name in names:
        option = OPTION_FIELDS[name]
        default_text = f" (default {option.default:g})" if isinstance(option.default, float) else ""
        number_metavar = "N" if has_type(option, float) else None
        (gfr_group if name in GFR_OPTION_NAMES else parser).add_argument(
            f"--{name.replace('_', '-')}",
            metavar=f"{{{','.join(choices)}}}" if (choices := list_choices(option)) else number_metavar,
            help=option.metadata["description"] + default_text,
            **LIST_SYNTAX.get(name, {}),
        )


def _add_simulate_options(parser: Any) -> None:
    parser.add_argument("kind", choices=["ct", "mri", "dce"])
    parser.add_argument("--contrast", help="mri: t2 (default), t2_fast, balanced, t1, t1_enhanced, inversion or random")
    parser.add_argument("--count", type=int, help="cases to make (default 1); they are listed in cases.csv")
    parser.add_argument("--seed", type=int, help="default 0")
    parser.add_argument("--anatomy", help="a data list of CTs with label and organs columns (default: procedural)")
    size_help = "ct, mri: polycystic, of this size or range"
    parser.add_argument("--kidney-ml", type=number, nargs="+", metavar="ML", help=size_help)
    parser.add_argument("--curves", help="dce: measured curves, in the table form that `renalkit gfr` reads")
    parser.add_argument("--wide", action="store_true", help="dce: vary far beyond the realistic, for training")


def number(text: str) -> float:
    """Parse a float with a decimal point or comma.

    The name is a noun because argparse prints it, as in "invalid number value".
    """
    return float(text.replace(",", "."))
