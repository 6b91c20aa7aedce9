"""Reconstruction of a history for a case directory that has none, such as one from release 0.1.0 or 0.2.0."""

import html
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from renalkit.imaging.geometry import Grid
from renalkit.imaging.grid_alignment import align_to_grid
from renalkit.imaging.io.reader import read_header, read_image
from renalkit.pipeline.case_state import DECISION_STATES, extract_numbers, restore_decision
from renalkit.pipeline.history import Event, Inputs, ModelRecord, Origin, PriorReference, ScanIdentity, Snapshot
from renalkit.pipeline.provenance import SIDE_BY_NAME, parse_report_argument
from renalkit.pipeline.result_files import (
    FORMAT_FILES,
    MASK_FILES,
    MASK_NAME,
    PAGE_NAME,
    REVIEW_NAME,
    compute_editable_digests,
)
from renalkit.report.schema import Report
from renalkit.utils.atomic_io import compute_content_digest, get_relative_path
from renalkit.utils.errors import InputError, translate_read_errors
from renalkit.utils.output_manifest import OutputManifest
from renalkit.utils.text_io import read_json

# Stands for a digest that was not recorded, and equals no real one.
UNKNOWN_DIGEST = "unknown"
PAGE_HEAD_LENGTH = 4096  # In characters. The title of report.html lies within it.
# Codes of the flags that are raised when a mask is predicted or read. `build_result` derives all other flags.
MASK_FLAG_CODES = (
    *("low_confidence", "needs_outline", "possibly_missed", "no_contrast"),
    *("incomplete_mask", "off_kidney", "left_out"),
)


def reconstruct_history(
    directory: Path, report: Report, convert_snapshot: Callable[[Snapshot], Snapshot] = lambda snapshot: snapshot
) -> list[Event]:
    """Return the events that the manifest, review.json and report of `directory` imply.

    Args:
        directory: Case directory.
        report: Its report.
        convert_snapshot: Computes the digests of a snapshot. Without it no voxels are read, and each mask has
            placeholder digests, which suffice to derive the state.
    """
    manifest, disk_digests = OutputManifest(directory), compute_editable_digests(directory)
    file_digests = disk_digests | _read_written_digests(directory, report, manifest, disk_digests)
    origin, inputs = _reconstruct_origin(report, manifest.metadata), _reconstruct_inputs(directory, manifest.metadata)
    changed_names = {name for name in MASK_FILES if disk_digests.get(name) != file_digests.get(name)}
    log, log_digest = _read_review_log(directory), None
    if log and MASK_NAME in disk_digests:
        log_digest = compute_content_digest([directory / name for name in sorted({MASK_NAME, *changed_names})])[:16]
    is_log_current = bool(log) and log["mask_digest"] in (file_digests.get(MASK_NAME), log_digest)
    # A review that began after another program's edit has a snapshot of that edit.
    file_digests = disk_digests if log and log["mask_digest"] == log_digest else file_digests
    events = [Event(action="inputs", inputs=inputs, file_digests=file_digests)]
    write = Event(action="write", numbers=extract_numbers(report), file_digests=file_digests)
    if log:
        with translate_read_errors(directory / REVIEW_NAME, "a record of review"):
            events += _convert_review_log(directory, log, origin, manifest.metadata, convert_snapshot)
    if not is_log_current:
        sides = tuple(
            SIDE_BY_NAME[name] for name, kidney in report.kidneys.items() if kidney.cyst_volume_ml is not None
        )
        snapshot = Snapshot(file=None, digests={"placeholder": "result"}, cyst_labelled_sides=sides)
        snapshot = convert_snapshot(snapshot) if MASK_NAME in disk_digests.keys() - changed_names else snapshot
        events.append(Event(action="segment" if origin.model else "measure", snapshot=snapshot, origin=origin))
        events += filter(None, [restore_decision(report.review)])
    elif log["written"] != log["steps"][-1]["file"]:
        return events
    # The files of release 0.2.0 do not show a rejection, so they predate it.
    return [*events[:-1], write, events[-1]] if events[-1].action == "reject" else [*events, write]


def _read_review_log(directory: Path) -> dict[str, Any]:
    """Return the content of release 0.2.0's review.json, or an empty dictionary if there is none."""
    if not (path := directory / REVIEW_NAME).is_file():
        return {}
    try:
        log = read_json(path)
        return log if log["format_version"] == 1 and log["steps"] and "mask_digest" in log else {}
    except (InputError, KeyError, TypeError) as error:
        remedy = "Restore it from a backup, or delete it and decide the case again."
        raise InputError(f"{path}: cannot be read as a record of review. {remedy}") from error


def _convert_review_log(
    directory: Path,
    log: dict[str, Any],
    report_origin: Origin,
    metadata: dict[str, Any],
    convert_snapshot: Callable[[Snapshot], Snapshot],
) -> list[Event]:
    """Convert release 0.2.0's log, in which the file review/N holds the mask after N events."""
    steps, log_events = {step["file"]: step for step in log["steps"]}, [{"action": "measure"}, *log["events"]]
    base_indices = [
        index for index, event in enumerate(log_events) if event["action"] in ("measure", "changed elsewhere")
    ]
    events = []
    for index, fields in enumerate(log_events):
        file, origin, snapshot = f"review/{index:04d}.nii.gz", None, None
        if index == base_indices[-1] and log["written"] == file:
            origin = report_origin  # The report still describes this mask.
        elif index in base_indices:
            origin = Origin(source="supplied", volume_of=report_origin.volume_of, version=report_origin.version)
            if index == 0 and log["automatic_mask"]:
                model_path = (metadata.get("source") or {}).get("model")
                model = ModelRecord(method=Path(model_path or "unknown").stem, trained_on="unknown", path=model_path)
                origin = origin.model_copy(update={"source": "model", "model": report_origin.model or model})
            origin = Origin(**dict(origin) | {"flags": log["doubts"]})
        if fields["action"] not in (*DECISION_STATES, "undo"):
            step = steps.get(file, log["steps"][0])
            layer_names = ["placeholder", *step.get("edited_sides", ()), *["parts"] * step["has_parts"]]
            digests = dict.fromkeys(layer_names, file)
            sides, outlines = step["parted_sides"], step["outlines"]
            snapshot = Snapshot(file=file, digests=digests, cyst_labelled_sides=sides, outlines=outlines)
            snapshot = convert_snapshot(snapshot) if (directory / file).is_file() else snapshot
        events.append(Event(**fields, snapshot=snapshot, origin=origin))
    return events


def _reconstruct_origin(report: Report, metadata: dict[str, Any]) -> Origin:
    kidneys = {SIDE_BY_NAME[name]: kidney for name, kidney in report.kidneys.items()}
    model, is_row_mask = None, bool(report.fingerprint and metadata.get("given_mask") and not metadata["in_place"])
    if report.model:
        path = (metadata.get("source") or {}).get("model") or report.model.file
        model = ModelRecord(
            method=report.method, trained_on=report.model.trained_on, path=path, digest=report.model.digest
        )
    is_supplied = bool(metadata.get("given_mask")) and not metadata["in_place"] and not report.corrected_in_review
    return Origin(
        source="model" if model else "supplied" if is_supplied else "edited",
        volume_of=report.volume_of,
        version=report.version,
        model=model,
        file=metadata["given_mask"] if metadata.get("in_place") else None,
        confidence={side: kidney.confidence for side, kidney in kidneys.items() if kidney.confidence is not None},
        flags=[detail for detail in report.flag_details if detail.code in MASK_FLAG_CODES],
        notes=tuple(report.notes),
        outlined="unsure_side" not in report.flags,
        next_outlines={side: dict(kidney.next_outline) for side, kidney in kidneys.items() if kidney.next_outline},
        corrected=report.corrected_in_review,
        row_mask_digest=UNKNOWN_DIGEST if is_row_mask else None,
    )


def _reconstruct_inputs(directory: Path, metadata: dict[str, Any]) -> Inputs:
    source, bounds_mm = metadata.get("source") or {"places": [], "options": {}}, None
    with suppress(InputError):
        if not metadata.get("scan") and (header := read_header(directory / MASK_NAME)).affine is not None:
            bounds_mm = tuple(Grid(header.shape, header.affine).get_bounds_mm().ravel().tolist())
    options, priors = dict(source["options"]), []
    for path, date in map(parse_report_argument, options.pop("earlier", ())):
        # Only the absolute path was recorded, so the relative one is inferred from the scan's two paths.
        relative_path = str(Path(source["places"][0], get_relative_path(path, Path(source["places"][1]))))
        priors.append(PriorReference(paths=[relative_path, str(path)], date=date))
    return Inputs(
        name=_read_page_title(directory / PAGE_NAME) or directory.resolve().name,
        scan=ScanIdentity(fingerprint=metadata.get("scan"), bounds_mm=bounds_mm),
        in_cohort=bool(metadata.get("in_cohort")),
        scan_paths=source["places"],
        options=options,
        priors=priors,
    )


def _read_page_title(path: Path) -> str | None:
    with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        if match := re.search("<title>(.*) - renalkit</title>", file.read(PAGE_HEAD_LENGTH)):
            return html.unescape(match[1])
    return None


def _read_written_digests(
    directory: Path, report: Report, manifest: OutputManifest, disk_digests: dict[str, str]
) -> dict[str, str]:
    """Return the digests that the mask files had when they were written."""
    if MASK_NAME in manifest.digests:
        return {
            name: recorded[-1]
            for name in MASK_FILES
            if name in disk_digests and (recorded := manifest.digests.get(name))
        }
    # Without a manifest, only the NIfTI mask's digest is known.
    digests, nrrd_name = {MASK_NAME: report.mask_digest or UNKNOWN_DIGEST}, FORMAT_FILES["seg.nrrd"]
    if report.model and digests[MASK_NAME] == disk_digests.get(MASK_NAME) and nrrd_name in disk_digests:
        digests[nrrd_name] = UNKNOWN_DIGEST
        with suppress(InputError):
            nifti_mask, nrrd_mask = (read_image(directory / name) for name in (MASK_NAME, nrrd_name))
            if nrrd_mask.frames == 1 and np.array_equal(align_to_grid(nrrd_mask, nifti_mask), nifti_mask.voxels):
                del digests[nrrd_name]
    return digests
