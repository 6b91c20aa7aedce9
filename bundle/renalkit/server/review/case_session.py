"""Review of one case. Each action enters the history before its response; the output files are written later.

A session holds the scan and caches. It reads the case's state from disk for every request, so that cannot be stale.
"""

import os
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from renalkit.imaging.geometry import SIDE_NAMES, find_nonzero_indices
from renalkit.imaging.image import Image
from renalkit.options.case import Options
from renalkit.pipeline.case_derivation import LoadedScan, update_case
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.case_state import DECISION_STATES, Step, extract_numbers
from renalkit.pipeline.history import Event
from renalkit.pipeline.model_base import Model
from renalkit.pipeline.model_registry import open_default_model, open_model
from renalkit.pipeline.provenance import SCAN_SELECTORS, compute_scan_signature, resolve_scan_path
from renalkit.pipeline.result import Result
from renalkit.pipeline.segmentation import Segmentation
from renalkit.pipeline.snapshots import save_snapshot
from renalkit.report.display_labels import format_changes
from renalkit.report.viewer_data import ViewerVolume
from renalkit.server.review import aligned_visit, tools
from renalkit.server.review.request_schema import Action, OutOfDateError
from renalkit.utils.atomic_io import compute_content_digest
from renalkit.utils.errors import InputError

MAX_VIEWER_VOXELS = 20e6  # Summed over frames. A larger volume is downsampled in-plane. Heuristic.
JPEG_QUALITY = 90  # Heuristic.


class CaseSession:
    """The review of the case directory `path`."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.RLock()
        self._scan_key: object = None
        self._loaded: LoadedScan
        self._cached_scan: Image | None = None  # The scan that the next three caches were computed from.
        self._viewer_volumes: dict[bool, ViewerVolume] = {}
        self._outline_models: dict[object, tuple[Model, dict[int, Image] | None]] = {}
        self._detected_aorta_mm: np.ndarray | None = None
        self._displayed_numbers: dict[str, dict[str, Any]] = {}  # Of the most recent view, by its version.

    def get_slice_images(self, whole_scan: bool) -> dict[str, Any]:
        """Return the viewer's encoded slices, of the whole scan or of the region around the kidneys."""
        directory, loaded = self._open_directory()
        volume = self._get_viewer_volume(loaded.derive_segmentation(directory, validate=False), whole_scan)
        return volume.encode_slices(JPEG_QUALITY) | {"key": _get_volume_key(directory, volume)}

    def get_view(self, whole_scan: bool, *, complete: bool = False) -> dict[str, Any]:
        """Return the encoded mask layers, measurements and review state.

        Args:
            whole_scan: Whether the viewer displays the whole scan or the region around the kidneys.
            complete: Whether to also validate the mask and compute the curves of a time series, which takes about 1 s.
        """
        directory, loaded = self._open_directory()
        is_series, is_written = loaded.scan.frames > 1, directory.has_current_numbers and directory.has_current_growth
        stored_report = directory.attach_history(directory.report) if is_written and directory.report else None
        if stored_report and not (is_series and complete):
            result = Result(loaded.derive_segmentation(directory, validate=False), stored_report)
        else:
            result = loaded.derive_result(directory, complete=complete)
            result = replace(result, findings=stored_report or result.findings)
        volume, aorta = self._get_viewer_volume(result.segmentation, whole_scan), result.segmentation.aorta
        if result.renogram and aorta is None:
            self._detected_aorta_mm = result.renogram.aorta_mm
        aorta_mm = aorta.grid.to_world(find_nonzero_indices(aorta.voxels)) if aorta else self._detected_aorta_mm
        report_view, version = result.view, _compute_version(directory)
        self._displayed_numbers = {version: extract_numbers(result.findings)}
        return {
            "version": version,
            "key": _get_volume_key(directory, volume),
            "name": directory.state.inputs.name,
            "date": result.findings.patient.date,
            "layers": report_view.encode_layers(volume, aorta_mm),
            "numbers": report_view.render_numbers(),
            "series": is_series,
            "complete": complete or (is_written and not is_series),
            "state": directory.review.state,
            "events": [event | {"changes": format_changes(event["changes"])} for event in directory.list_events()],
            "can_undo": len(directory.state.steps) > 1,
            "can_redo": bool(directory.state.undone_steps),
            "structures": tools.list_structures(result.segmentation),
            "patient": {name: getattr(result.findings.patient, name) for name in ("age_years", "height_m", "typical")},
            "scan": _get_scan_version(directory),
        }

    def get_aligned_visit(self, other_path: Path, whole_scan: bool) -> dict[str, Any]:
        """Return the slices and masks of the visit in `other_path`, aligned to this case's viewer, with a caption."""
        directory, loaded = self._open_directory()
        volume = self._get_viewer_volume(loaded.derive_segmentation(directory, validate=False), whole_scan)
        return aligned_visit.encode_aligned_visit(directory, CaseDirectory(other_path), volume, JPEG_QUALITY)

    def apply_action(self, request: Action) -> None:
        """Append an edit, an undo or a decision to the history.

        Raises:
            OutOfDateError: If `request.version` is outdated, or if the mask to accept has a flag that has not been
                displayed.
            InputError: If the action cannot be applied.
        """
        if self._scan_key is None or not self._path.is_dir():
            self._open_directory()  # Loading the scan is slow, so it precedes the lock, which would create the path.
        with CaseDirectory.lock(self._path) as directory:
            loaded, version = self._load_scan(directory), _compute_version(directory)
            # A drawing depends only on the scan, but a decision or an undo depends on all that was displayed.
            compared_length = (
                None if request.action in (*DECISION_STATES, "undo", "redo") else len(_get_scan_version(directory))
            )
            if request.version[:compared_length] != version[:compared_length]:
                raise OutOfDateError("This case has changed in another tab or program. Look at it as it is now.")
            loaded.import_changes(directory)
            if request.action == "patient":
                patient = Options().merge(**{name: text or None for name, text in request.patient.items()}).patient
                directory.enter_options({name: getattr(patient, name) for name in request.patient}, request.by)
            elif event := self._build_event(request, directory, loaded):
                directory.append(event)

    def write_result(self) -> None:
        """Update the case's output files to show its latest edit and decision."""
        update_case(self._path, self._load_scan)

    def preload_outline_model(self) -> None:
        """Load the outline model and localise the kidneys, to reduce the latency of the first outline."""
        with suppress(InputError):
            self._load_outline_model(self._open_directory()[0].state.step)

    def _build_event(self, request: Action, directory: CaseDirectory, loaded: LoadedScan) -> Event | None:
        """Return the event of `request`, or None for a drawing that changes nothing."""
        action, step = request.action, directory.state.step
        if action == "reject":
            if not request.reason:
                raise InputError("Give a reason for rejecting it.")
            return Event(action=action, by=request.by, reason=request.reason)
        if action in ("undo", "redo"):
            if not (len(directory.state.steps) > 1 if action == "undo" else directory.state.undone_steps):
                raise InputError(f"There is nothing to {action}.")
            return Event(action=action, by=request.by)
        if action == "accept":
            is_displayed = directory.has_current_numbers or loaded.is_validated(step)
            if not is_displayed and loaded.validate_edits(step, loaded.derive_segmentation(directory).mask):
                raise OutOfDateError("The edited mask has a new flag. Read it, and decide again.")
            numbers = self._displayed_numbers.get(request.version, {})
            return Event(
                action=action,
                by=request.by,
                numbers={name: value for name, value in numbers.items() if value is not None},
            )
        edit = tools.apply_tool(request, directory, loaded, partial(self._load_outline_model, step))
        if (snapshot := save_snapshot(self._path, edit.segmentation, edit.outlines)) == step.snapshot:
            return None
        loaded.cache_layers(snapshot, edit.segmentation)
        return Event(
            action="aorta" if edit.structure == "aorta" else action,
            by=request.by,
            side=SIDE_NAMES.get(edit.side or 0),
            structure=None if edit.structure in ("kidney", "aorta") else edit.structure,
            drawn_slice=edit.drawn_slice,
            snapshot=snapshot,
        )

    def _open_directory(self) -> tuple[CaseDirectory, LoadedScan]:
        """Return the case as it is now, with any other program's edits in its history, and its scan."""
        loaded = self._load_scan(directory := CaseDirectory(self._path))
        # A result without a history can still be viewed in a read-only directory.
        if directory.changed_names or (not directory.is_migrated and os.access(self._path, os.W_OK)):
            with CaseDirectory.lock(self._path) as directory:
                (loaded := self._load_scan(directory)).import_changes(directory)
        return directory, loaded

    def _load_scan(self, directory: CaseDirectory) -> LoadedScan:
        """Return the cached scan. It is loaded again if its files, or the options for reading them, have changed."""
        inputs = directory.state.inputs
        signature = compute_scan_signature(resolve_scan_path(inputs, self._path))
        key = inputs.scan, signature, [inputs.options.get(name) for name in (*SCAN_SELECTORS, "frame_times")]
        with self._lock:
            if key != self._scan_key:
                self._loaded, self._scan_key = LoadedScan.open(directory), key
            self._loaded.align_to_origin(directory, directory.state.step)
            if self._loaded.scan is not self._cached_scan:
                self._cached_scan = self._loaded.scan
                self._viewer_volumes, self._outline_models, self._detected_aorta_mm = {}, {}, None
            return self._loaded

    def _load_outline_model(self, step: Step) -> tuple[Model, dict[int, Image] | None]:
        """Return the model that segments from outlines, and its localisation of the kidneys.

        This is the model that produced the mask, if its file still exists and it accepts outlines (or the scan is a
        time series). Otherwise it is the bundled model.
        """
        scan, model_path = self._loaded.scan, step.origin.model.path if step.origin.model else None
        if (key := (model_path, step.origin.volume_of)) not in self._outline_models:
            model = bundled_model = open_default_model(scan)
            if model_path and Path(model_path).is_file():
                result_model = open_model(model_path)
                model = result_model if result_model.takes_outlines or scan.frames > 1 else bundled_model
            if model.card.volume_of != step.origin.volume_of:
                raise InputError("No model here outlines what this mask shows. Correct it with strokes or the brush.")
            if model is bundled_model and scan.frames == 1:
                self._outline_models[key] = model, self._loaded.locate_kidneys()
            else:
                self._outline_models[key] = model, None if model.needs_localiser else model.locate(scan)
        return self._outline_models[key]

    def _get_viewer_volume(self, segmentation: Segmentation, whole_scan: bool) -> ViewerVolume:
        """Return the cached viewer volume. A cropped volume is rebuilt if the mask extends beyond it."""
        with self._lock:
            volume, mask = self._viewer_volumes.get(whole_scan), None if whole_scan else segmentation.mask
            if volume is None or (mask is not None and not volume.contains(mask)):
                self._viewer_volumes[whole_scan] = ViewerVolume.from_scan(segmentation.scan, mask, MAX_VIEWER_VOXELS)
            return self._viewer_volumes[whole_scan]


def _get_scan_version(directory: CaseDirectory) -> str:
    return f"{directory.state.inputs.scan.fingerprint} "


def _compute_version(directory: CaseDirectory) -> str:
    """Return an identifier of all that a view displays. Writing the output files does not change it."""
    state = directory.state
    event_count = sum(event.action != "write" for event in state.listed_events)
    content = directory.visit_version, state.inputs.fingerprint, directory.list_prior_versions(), event_count
    return _get_scan_version(directory) + compute_content_digest([], *content)


def _get_volume_key(directory: CaseDirectory, volume: ViewerVolume) -> str:
    """Return an identifier of the scan, crop and downsampling. The client refetches the slices when it changes."""
    return _get_scan_version(directory) + repr((volume.box, volume.downsampling))
