"""A cohort's output directory: one subdirectory per case, a summary and an index page."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from renalkit.cohort.data_list import Case
from renalkit.cohort.directory_assignment import assign_directory_names, compute_row_mask_digest
from renalkit.cohort.summary import CohortEntry, write_summary
from renalkit.imaging.bolus import attach_bolus_arrival
from renalkit.imaging.image import Image
from renalkit.options.case import Options
from renalkit.pipeline.case_derivation import LoadedScan, update_dependents, update_outputs
from renalkit.pipeline.case_directory import ARCHIVE_PATTERN, CaseDirectory, read_archived_identity
from renalkit.pipeline.external_mask import load_external_segmentation
from renalkit.pipeline.history import Inputs
from renalkit.pipeline.history_migration import UNKNOWN_DIGEST
from renalkit.pipeline.output_commit import commit_failure
from renalkit.pipeline.provenance import build_inputs, describe_scan_files
from renalkit.pipeline.report_builder import build_result
from renalkit.pipeline.result import Result
from renalkit.pipeline.scan_loading import load_scan
from renalkit.pipeline.snapshots import compute_kidney_digests, has_same_kidneys
from renalkit.report.page import render_failure_page
from renalkit.utils.atomic_io import PathLike, compute_content_digest
from renalkit.utils.errors import InputError, print_warning
from renalkit.utils.locking import hold_lock
from renalkit.version import __version__

RUN_LOCK_NAME = ".run.lock"


class _Fingerprints(NamedTuple):
    """The values that a row has now for `Inputs.fingerprint`, `Origin.fingerprint` and `Origin.row_mask_digest`."""

    inputs: str
    origin: str
    row_mask: str | None


class CohortResults:
    """Reader and writer of the results in a cohort's output directory.

    Args:
        output_directory: Output directory of the cohort.
        mask_dependencies: All values that the masks depend on, such as the model digests.
        options: Defaults for the options that a row does not set.
        data_list: Path of the data list, which must not be overwritten.
    """

    def __init__(
        self,
        output_directory: PathLike,
        mask_dependencies: Sequence[Any],
        options: Options | None = None,
        data_list: PathLike | None = None,
    ) -> None:
        self.directory, self._options = Path(output_directory), options or Options()
        self._mask_dependencies = list(mask_dependencies)
        self._inputs = [] if data_list is None else [data_list]
        self._fingerprints: dict[str, _Fingerprints] = {}
        self._directory_names: dict[str, str] = {}
        self._archives: dict[str | None, list[Path]] = defaultdict(list)  # By scan fingerprint.

    def lock_run(self) -> AbstractContextManager[None]:
        """Return a context that raises InputError if another run is about to write this directory's tables."""
        remedy = "Wait for it to end, choose another output directory, or split one list with --shard."
        return hold_lock(self.directory / RUN_LOCK_NAME, f"{self.directory}: another run is writing here. {remedy}")

    def assign_directories(self, cases: Sequence[Case]) -> None:
        """Assign a directory to each case. Call this before any method that takes a case."""
        self._directory_names = assign_directory_names(
            self.directory, cases, lambda case: self.get_case_options(case).read
        )
        for path in self.directory.glob(f"*/{ARCHIVE_PATTERN}"):
            if identity := read_archived_identity(path):
                self._archives[identity.fingerprint].append(path)

    def get_case_options(self, case: Case) -> Options:
        return self._options.merge(**vars(case.options), **vars(case.patient))

    def reuse_mask(self, case: Case) -> bool:
        """Bring the case up to date from its stored mask. Return False if it needs a new mask, or on any error.

        This also fingerprints the case's files, before they are read for a new mask.
        """
        with suppress(Exception):  # Computing or saving a new mask raises the error again, as this case's failure.
            case.require_valid()
            self._fingerprints[case.name] = self._compute_fingerprints(case)
            if (path := self._get_path(case)).is_dir():
                with CaseDirectory.lock(path) as directory:
                    return self._update_stored_mask(case, directory)
        return False

    def measure(self, case: Case) -> Result:
        """Measure the mask in the row's `mask` column."""
        case.require_valid()
        options = self.get_case_options(case)
        return build_result(load_external_segmentation(case.image, case.mask or "", options), options)

    def save(self, case: Case, result: Result) -> None:
        """Write `result`, unless a reader has meanwhile edited or accepted a mask of its scan."""
        fingerprints = self._fingerprints.get(case.name) or self._compute_fingerprints(case)
        self._fingerprints[case.name], segmentation = fingerprints, result.segmentation
        with CaseDirectory.lock(self._get_path(case)) as directory:
            inputs = self._build_inputs(case, segmentation.scan)
            archives = self._archives.get(inputs.scan.fingerprint, [])
            if not directory.holds_scan(segmentation.scan):
                if directory.has_result and (directory.changed_names or directory.state.has_manual_work):
                    note = (
                        "This directory's edits and decisions were made on another scan. They are kept under earlier/."
                    )
                    segmentation = replace(segmentation, notes=(*segmentation.notes, note))
                    print_warning(f"{directory.path}: {note}")
                if directory.find_archive(inputs.scan, archives):
                    directory.switch_scan(inputs, archives)
            if self._update_stored_mask(case, directory, segmentation.scan):
                return
            if case.mask and directory.holds_scan(segmentation.scan):
                # Release 0.2.0 did not record which file a row's mask came from. Its decision needs its parts too.
                directory.open_history(segmentation.scan)
                step, digests = directory.state.step, compute_kidney_digests(segmentation.mask)
                is_decided = directory.state.decision and step.origin.row_mask_digest == UNKNOWN_DIGEST
                if is_decided and has_same_kidneys(step.snapshot, digests):
                    segmentation = replace(segmentation, **directory.load_layers(step.snapshot, segmentation.scan))
            result = result if segmentation is result.segmentation else build_result(segmentation, result.options)
            result = replace(result, inputs=(*result.inputs, *filter(None, [case.label])))
            result.record(directory, inputs, fingerprint=fingerprints.origin, row_mask_digest=fingerprints.row_mask)

    def summarise(self, cases: list[Case], failures: dict[str, str]) -> list[dict[str, Any]]:
        entries = [self.finish_case(case, failures.get(case.name)) for case in cases]
        return write_summary(self.directory, entries, self._options.same_patient, self._inputs)

    def finish_case(self, case: Case, error: str | None) -> CohortEntry:
        """Record any `error` in the case's directory, update the cases that depend on it, and return its entry."""
        path = self._get_path(case)
        with suppress(InputError):
            if error and path.is_dir():
                with CaseDirectory.lock(path) as directory:
                    commit_failure(directory, error, render_failure_page(case.name, error))
            update_dependents(path)
        return CohortEntry(
            case.name, case.subject, path.name, case.patient.date, case.extra_cells, error, case.simulated
        )

    def _get_path(self, case: Case) -> Path:
        return self.directory / self._directory_names[case.name]

    def _update_stored_mask(self, case: Case, directory: CaseDirectory, scan: Image | None = None) -> bool:
        """Update the locked `directory` for the row, or return False if it holds no mask that the row keeps."""
        if not directory.has_result or not (directory.changed_names or self._keeps_mask(case, directory)):
            return False
        inputs, loaded, fingerprints = directory.state.inputs, None, self._fingerprints[case.name]
        if inputs.fingerprint == fingerprints.inputs and not directory.changed_names:
            inputs = inputs.model_copy(update={"name": case.name, **describe_scan_files(case.image, directory.path)})
        else:
            scan = scan or attach_bolus_arrival(load_scan(case.image, "any", self.get_case_options(case).read))
            if not directory.holds_scan(scan):
                return False
            (loaded := LoadedScan(scan)).import_changes(directory)
            if not self._keeps_mask(case, directory):
                return False
            inputs = self._build_inputs(case, scan)
        directory.record_inputs(inputs)
        update_outputs(directory, lambda _: loaded or LoadedScan.open(directory))
        if directory.state.step.origin.row_mask_digest != fingerprints.row_mask:
            cause = "its edited mask is kept, although it is not known to match the row's `mask` cell"
            print_warning(f"{directory.path}: {cause}. To apply the cell, undo the edits or delete the directory.")
        return True

    def _keeps_mask(self, case: Case, directory: CaseDirectory) -> bool:
        """Return whether the row keeps the stored mask, provided that it is of the row's scan."""
        state, fingerprints = directory.state, self._fingerprints[case.name]
        origin = state.step.origin
        if state.step.is_edited:
            return True
        if origin.row_mask_digest != fingerprints.row_mask:
            return False
        was_measured_by_hand = origin.source == "supplied" and not origin.row_mask_digest
        return state.is_protected or was_measured_by_hand or origin.fingerprint == fingerprints.origin

    def _build_inputs(self, case: Case, scan: Image) -> Inputs:
        path, fingerprint = self._get_path(case), self._fingerprints[case.name].inputs
        inputs = build_inputs(scan, self.get_case_options(case), path, name=case.name, in_cohort=True)
        return inputs.model_copy(update={"fingerprint": fingerprint, **describe_scan_files(case.image, path)})

    def _compute_fingerprints(self, case: Case) -> _Fingerprints:
        options, row_mask = self.get_case_options(case), compute_row_mask_digest(case)
        scan_digest = compute_content_digest(case.list_image_files(), __version__)
        outline_files = [] if case.mask else [path for path in case.list_outline_files() if path.exists()]
        dependencies = row_mask or (self._mask_dependencies, case.outline is None)
        origin = compute_content_digest(outline_files, scan_digest, options.read, dependencies)
        return _Fingerprints(compute_content_digest([], scan_digest, options), origin, row_mask)
