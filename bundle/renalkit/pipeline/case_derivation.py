"""Derivation of a stored case's segmentation, report and output files from its history."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from renalkit.imaging.bolus import attach_bolus_arrival, select_nephrogram_frame
from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.imaging.image import Image
from renalkit.imaging.io.reader import read_image
from renalkit.imaging.labels import read_label
from renalkit.options.case import Options
from renalkit.pipeline import provenance
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.case_state import Step
from renalkit.pipeline.external_mask import read_external_mask, validate_external_mask
from renalkit.pipeline.history import HISTORY_NAME, Snapshot, read_history
from renalkit.pipeline.model_registry import open_default_model
from renalkit.pipeline.output_commit import commit_outputs
from renalkit.pipeline.report_builder import build_result
from renalkit.pipeline.result import Result
from renalkit.pipeline.result_files import (
    AORTA_NAME,
    MASK_FILES,
    MASK_NAME,
    PAGE_NAME,
    REPORT_NAME,
    SR_NAME,
    read_report,
)
from renalkit.pipeline.scan_loading import load_scan
from renalkit.pipeline.segmentation import Segmentation
from renalkit.pipeline.series_alignment import align_series
from renalkit.pipeline.snapshots import LAYER_BITS, align_layer, compute_kidney_digests, has_same_kidneys
from renalkit.qc.flags import Flag
from renalkit.report.page import replace_page_sections
from renalkit.utils.atomic_io import write_json
from renalkit.utils.errors import InputError, print_warning

FLAG_CODES_CLEARED_BY_EDIT = ("needs_outline", "no_contrast")  # An edit also clears the flags of its own kidney.


class LoadedScan:
    """The scan of a stored case, with caches of what is derived from it. Each cache is keyed by what it depends on."""

    def __init__(self, scan: Image) -> None:
        self.scan = self.acquired_scan = scan  # A series is aligned by `align_to_origin`.
        self._alignment_key: str | None = None
        self._alignment_lock = threading.Lock()
        self._localisations: dict[int, Image] | None = None
        # The layers and the validation flags of the most recent snapshot, by its file.
        self._layers: dict[str | None, dict[str, Any]] = {}
        self._validation_flags: dict[str | None, list[Flag]] = {}

    @classmethod
    def open(cls, directory: CaseDirectory) -> "LoadedScan":
        """Load the scan that `directory` records. Raise InputError if it is missing or has been replaced."""
        return cls(attach_bolus_arrival(provenance.load_recorded_scan(directory.state.inputs, directory.path)))

    def align_to_origin(self, directory: CaseDirectory, step: Step) -> None:
        """Align a series to the position that it had when the mask that `step` was edited from was recorded."""
        is_model_mask = step.origin.source == "model"
        key = "model" if is_model_mask else str(step.origin_snapshot.file)
        with self._alignment_lock:
            is_stationary = self.scan.motion and self.scan.voxels is self.acquired_scan.voxels
            if self.scan.frames > 1 and not is_stationary and key != self._alignment_key:
                mask = None if is_model_mask else directory.load_layers(step.origin_snapshot, self.scan)["mask"]
                self.scan = align_series(self.acquired_scan, mask)
                self._alignment_key, self._localisations = key, None

    def locate_kidneys(self) -> dict[int, Image]:
        if self._localisations is None:
            frame = select_nephrogram_frame(self.scan)
            self._localisations = open_default_model(frame).locate(frame)
        return self._localisations

    def cache_layers(self, snapshot: Snapshot, segmentation: Segmentation) -> None:
        """Record that `snapshot` stores `segmentation`, so that it is not read back."""
        self._layers = {snapshot.file: {name: getattr(segmentation, name) for name in LAYER_BITS}}

    def is_validated(self, step: Step) -> bool:
        return not step.edits or step.snapshot.file in self._validation_flags

    def validate_edits(self, step: Step, mask: Image) -> list[Flag]:
        """Return the validation flags of the kidneys that were edited in `step`, whose mask is `mask`."""
        if (flags := self._validation_flags.get(step.snapshot.file)) is None:
            flags = validate_external_mask(self.scan, mask, step.origin.volume_of, self.locate_kidneys())
            self._validation_flags = {step.snapshot.file: flags}
        return [flag for flag in flags if SIDE_NAMES.get(flag.side or 0) in step.edited_side_names]

    def derive_segmentation(
        self, directory: CaseDirectory, step: Step | None = None, *, validate: bool = True
    ) -> Segmentation:
        """Return the segmentation of `step`, by default the current one.

        If `validate` is false, the validation flags of an edited mask are included only if they are cached.
        """
        step = step or directory.state.step
        if (layers := self._layers.get(step.snapshot.file)) is None:
            layers = directory.load_layers(step.snapshot, self.scan)
            self._layers = {step.snapshot.file: layers} if step.snapshot.file else {}
        self.align_to_origin(directory, step)
        review, sides = directory.state.build_review(step=step), step.snapshot.cyst_labelled_sides
        fields: dict[str, Any] = provenance.restore_origin_fields(step.origin) | layers | {"cyst_labelled_sides": sides}
        segmentation = Segmentation(self.scan, volume_of=step.origin.volume_of, review=review, **fields)
        if not step.edits:
            return segmentation
        flags = self.validate_edits(step, segmentation.mask) if validate or self.is_validated(step) else []
        flags += [
            flag
            for flag in segmentation.flags
            if not (flag.code in FLAG_CODES_CLEARED_BY_EDIT and step.edited_side_names)
            and SIDE_NAMES.get(flag.side or 0) not in step.edited_side_names
        ]
        notes = (*segmentation.notes, f"Corrected by {', '.join(review.edited_by)}.")
        edited = replace(segmentation, card=None, confidence={}, next_outlines={}, flags=tuple(flags), notes=notes)
        return replace(edited, corrected=bool(segmentation.card) or segmentation.corrected)

    def derive_result(self, directory: CaseDirectory, *, complete: bool = True) -> Result:
        """Return the current result. If `complete` is false, the slow measurements and validation are skipped."""
        inputs, earlier, notes = directory.state.inputs, [], []
        for prior, path in zip(inputs.priors, directory.list_prior_paths(), strict=True):
            with suppress(InputError):
                if path and (prior.date or read_report(path).patient.date):
                    earlier.append(f"{path}={prior.date}" if prior.date else str(path))
                    continue
            notes.append(f"The earlier report {prior.paths[0]} is left out of growth: it is missing or has no date.")
        segmentation = self.derive_segmentation(directory, validate=complete)
        segmentation = replace(segmentation, notes=(*segmentation.notes, *notes))
        result = build_result(segmentation, Options().merge(**inputs.options, earlier=earlier), complete=complete)
        return replace(result, findings=directory.attach_history(result.findings))

    def find_known_step(self, directory: CaseDirectory, name: str) -> Step | None:
        """Return the step that the mask file `name` stands for, or None if it holds a new mask."""
        state = directory.state
        if name in state.file_digests and name not in directory.changed_names:
            return state.step
        digests = compute_kidney_digests(read_label(directory.path / name, self.scan).mask)
        steps = (state.step, *reversed(state.known_steps.values()))
        return next((step for step in steps if has_same_kidneys(step.snapshot, digests)), None)

    def import_changes(self, directory: CaseDirectory) -> None:
        """Bring the history in the locked `directory` up to date with the files that another program has edited."""
        directory.open_history(self.scan)
        if not (changed_names := directory.changed_names):
            return
        steps = {name: self.find_known_step(directory, name) for name in changed_names if name in MASK_FILES}
        if len(names := [name for name, step in steps.items() if step != directory.state.step]) > 1:
            raise InputError(
                f"{directory.path}: both {' and '.join(names)} were edited. Run `renalkit measure` on the right one, "
                "with this directory as --out. The other is then kept under earlier/."
            )
        path = directory.path / (name := next(iter(names), MASK_NAME))
        if step := steps.get(name, directory.state.step):
            segmentation = self.derive_segmentation(directory, step, validate=False)
        else:
            segmentation = read_external_mask(self.acquired_scan, path, Options())
        if AORTA_NAME in changed_names:
            segmentation = replace(segmentation, aorta=align_layer(read_image(directory.path / AORTA_NAME), self.scan))
        directory.record_mask(replace(segmentation, inputs=(path,)))


ScanOpener = Callable[[CaseDirectory], LoadedScan]


def load_mask_segmentation(image: Any, mask: Any, options: Options, volume_of: str | None) -> Segmentation:
    """Load a scan and a mask like `load_external_segmentation`, but keep the history of a case directory's own mask."""
    loaded = LoadedScan(attach_bolus_arrival(load_scan(image, "any", options.read)))
    if isinstance(mask, str | Path) and (path := Path(mask)).name in MASK_FILES and path.is_file():
        directory = CaseDirectory(path.parent)
        is_stored = directory.holds_scan(loaded.scan) and not options.read.kidney_values
        step = loaded.find_known_step(directory, path.name) if is_stored else None
        if step and volume_of in (None, step.origin.volume_of):
            return replace(loaded.derive_segmentation(directory, step), inputs=(path,))
    return read_external_mask(loaded.acquired_scan, mask, options, volume_of)


def update_outputs(directory: CaseDirectory, open_scan: ScanOpener = LoadedScan.open) -> None:
    """Rewrite the output files of the locked `directory`, unless they are current or the case has failed.

    `open_scan` is called only if the scan is needed.
    """
    if directory.state.error or directory.is_current or replace_sections(directory):
        return
    loaded = open_scan(directory)
    loaded.import_changes(directory)
    loaded.derive_result(directory).write_outputs(directory)


def replace_sections(
    directory: CaseDirectory, fields: dict[str, Any] | None = None, picture: str | None = None
) -> bool:
    """Rewrite the parts of the locked `directory`'s report that need no scan. Return False if that is not enough.

    Args:
        directory: Case directory. Its title and its state of review are always rewritten.
        fields: New values of the report's growth and flags, if any.
        picture: The picture of that growth.
    """
    state, report, has_file = directory.state, directory.report, lambda name: (directory.path / name).is_file()
    if not (directory.is_migrated and report and directory.has_current_numbers and directory.has_current_growth):
        return False
    # A DICOM SR holds the state of review, but not the growth.
    if (has_file(SR_NAME) and not state.is_written) or not (has_file(PAGE_NAME) and has_file(MASK_NAME)):
        return False
    content = directory.attach_history(report.model_copy(update=fields)).model_dump()
    old_page, names = (
        (directory.path / PAGE_NAME).read_text("utf-8", "replace"),
        ["review", *(("flags", "growth") if fields else ())],
    )
    if page := replace_page_sections(old_page, state.inputs.name, names, report=content, growth_picture=picture):
        with commit_outputs(directory) as staging_directory:
            (staging_directory / PAGE_NAME).write_text(page, encoding="utf-8")
            write_json(staging_directory / REPORT_NAME, content)
    return bool(page)


def update_case(path: Path, open_scan: ScanOpener = LoadedScan.open) -> None:
    """Bring the output files of the case directory `path` up to date, with those of its related visits."""
    if not (directory := CaseDirectory(path)).is_current:
        update_priors(filter(None, directory.list_prior_paths()))
        with CaseDirectory.lock(path) as directory:
            update_outputs(directory, open_scan)
        update_dependents(path)


def update_priors(report_paths: Iterable[Path]) -> None:
    """Update the prior visits whose numbers are outdated. One that cannot be updated is left out of growth."""
    for path in (path.parent for path in report_paths if path.name == REPORT_NAME and path.is_file()):
        with suppress(InputError):
            if not CaseDirectory(path).has_current_numbers:
                with CaseDirectory.lock(path) as directory:
                    update_outputs(directory)


def update_dependents(path: Path) -> None:
    """Update the cases that use the case directory `path` as a prior visit."""
    for relative_path in (event.dependent for event in read_history(path / HISTORY_NAME) if event.dependent):
        try:
            if (dependent_path := path.resolve() / relative_path).joinpath(REPORT_NAME).is_file():
                with CaseDirectory.lock(dependent_path.resolve()) as directory:
                    update_outputs(directory)
        except InputError as error:
            print_warning(f"The growth in {dependent_path.resolve()} is not up to date. {error}")
