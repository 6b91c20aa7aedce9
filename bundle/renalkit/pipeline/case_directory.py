"""A case's output directory: the history of its scan, and whether the output files are current."""

import hashlib
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from renalkit.imaging.image import Image
from renalkit.imaging.io.reader import read_image
from renalkit.pipeline import result_files as files
from renalkit.pipeline.case_state import CaseState, list_changes, replay_history, restore_decision
from renalkit.pipeline.history import (
    HISTORY_NAME,
    Event,
    Inputs,
    Origin,
    ScanIdentity,
    Snapshot,
    read_history,
    write_history,
)
from renalkit.pipeline.history_migration import reconstruct_history
from renalkit.pipeline.provenance import (
    RERUN_ADVICE,
    build_origin,
    describe_scan_files,
    identify_scan,
    resolve_candidate_paths,
)
from renalkit.pipeline.result_files import MASK_FILES, MASK_NAME, PAGE_NAME, REPORT_NAME
from renalkit.pipeline.segmentation import Segmentation
from renalkit.pipeline.snapshots import SNAPSHOT_DIRECTORY_NAME, align_layer, load_snapshot, save_snapshot
from renalkit.pipeline.withholding import is_outdated_by_decision
from renalkit.report.schema import Report, Review
from renalkit.utils.atomic_io import (
    PathLike,
    compute_content_digest,
    get_relative_path,
    write_file_atomically,
)
from renalkit.utils.errors import InputError, translate_read_errors
from renalkit.utils.locking import hold_lock
from renalkit.utils.output_manifest import BACKUP_DIRECTORY_NAME

LOCK_NAME = ".lock"
ARCHIVE_PATTERN = f"{BACKUP_DIRECTORY_NAME}/scan_*/{HISTORY_NAME}"  # Histories of scans that another has replaced.
LISTED_EVENT_FIELDS = {"action", "by", "at", "side", "structure", "reason", "changes"}


class CaseDirectory:
    """A view of a case directory as it was when opened. Only an instance from `lock` may modify the directory."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self._events = read_history(self.path / HISTORY_NAME)
        self.is_migrated = bool(self._events)  # False while the events are only reconstructed in memory.
        with translate_read_errors(self.path, "a case directory"):
            if not self._events and self.report:
                self._events = reconstruct_history(self.path, self.report)
            self._state = replay_history(self._events)

    @classmethod
    @contextmanager
    def lock(cls, path: PathLike) -> Iterator[Self]:
        """Wait for other writers, then yield the directory, which is created if it is missing."""
        with hold_lock(Path(path, LOCK_NAME)):
            yield cls(path)

    @property
    def has_result(self) -> bool:
        return self._state is not None

    @property
    def state(self) -> CaseState:
        if self._state is None:
            raise InputError(f"{self.path}: it has no readable result. {RERUN_ADVICE}")
        return self._state

    @cached_property
    def report(self) -> Report | None:
        """The stored report, which may be outdated."""
        with suppress(InputError):
            return files.read_report(self.path / REPORT_NAME)
        return None

    @cached_property
    def file_digests(self) -> dict[str, str]:
        return files.compute_editable_digests(self.path)

    @property
    def changed_names(self) -> list[str]:
        """The names of the files that another program has edited since the last event."""
        recorded = self._state.file_digests if self._state else {}
        return [name for name, digest in self.file_digests.items() if recorded.get(name, digest) != digest]

    @property
    def review(self) -> Review:
        """The current state of review. No decision applies to a mask file that has changed since the last event."""
        if set(self.changed_names) & set(MASK_FILES):
            return Review(mask_source="edited")
        return self.state.build_review(self.report if self.state.has_written_numbers else None)

    @property
    def has_current_numbers(self) -> bool:
        """Whether the stored report has the numbers of the current mask, options and decision, priors aside."""
        state, report = self.state, self.report
        if report is None or self.changed_names or not state.has_written_numbers:
            return False
        return not is_outdated_by_decision(report, is_accepted=state.build_review().state == "accepted")

    @property
    def has_current_growth(self) -> bool:
        """Whether neither a prior visit nor this case's own rejection has changed since the report was written."""
        state = self.state
        if not (state.inputs.priors and state.last_write):
            return True
        if not self.is_migrated:
            return state.is_written
        return state.is_written and state.last_write.prior_versions == self.list_prior_versions()

    @property
    def is_current(self) -> bool:
        """Whether every output file exists and shows the current state."""
        has_files = all((self.path / name).is_file() for name in (MASK_NAME, PAGE_NAME))
        return self.state.is_written and has_files and self.has_current_numbers and self.has_current_growth

    @property
    def visit_version(self) -> str:
        """A digest of all that determines this case's numbers and its decision, priors aside."""
        state, changed_digests = self.state, [self.file_digests[name] for name in self.changed_names]
        decision = state.decision and state.decision.action
        content = state.step.snapshot.file, state.step.origin, state.inputs.options, decision, changed_digests
        return hashlib.sha256(repr(content).encode()).hexdigest()[:16]

    def list_prior_paths(self) -> list[Path | None]:
        """Return the path of each prior visit's report, or None where it no longer exists."""
        return [resolve_candidate_paths(prior.paths, self.path) for prior in self.state.inputs.priors]

    def list_prior_versions(self) -> list[str | None]:
        versions: list[str | None] = [None] * len(self.state.inputs.priors)
        for index, path in enumerate(self.list_prior_paths()):
            with suppress(InputError):
                versions[index] = CaseDirectory(path.parent).visit_version if path else None
        return versions

    def list_events(self) -> list[dict[str, Any]]:
        return [event.model_dump(include=LISTED_EVENT_FIELDS) for event in self.state.listed_events]

    def holds_scan(self, scan: Image) -> bool:
        return self.has_result and self.state.inputs.scan.matches(identify_scan(scan))

    def find_mask_name(self, paths: Sequence[Path]) -> str | None:
        """Return the name of this directory's mask file that one of `paths` refers to, or None."""
        return next((name for name in MASK_FILES for path in paths if self.is_same_file(name, path)), None)

    def is_same_file(self, name: str, path: Path) -> bool:
        return (self.path / name).exists() and path.exists() and path.samefile(self.path / name)

    def load_layers(self, snapshot: Snapshot, scan: Image) -> dict[str, Any]:
        """Return the fields of `Segmentation` that `snapshot` stores."""
        layers, written_step = dict[str, Any](), self.state.written_step
        is_written = written_step and written_step.snapshot == snapshot and MASK_NAME not in self.changed_names
        if snapshot.file and ((self.path / snapshot.file).is_file() or not is_written):
            layers |= load_snapshot(self.path, snapshot, scan)
        else:
            for name, file in files.LAYER_FILES.items():
                if name == "mask" or (self.path / file).is_file():
                    layers[name] = align_layer(read_image(self.path / file), scan)
        return layers | {"cyst_labelled_sides": snapshot.cyst_labelled_sides}

    def append(self, *events: Event) -> None:
        assert self.is_migrated, "Call `open_history` or `switch_scan` first."
        if self.has_result:
            write_history(path := self.path / HISTORY_NAME, events, path.read_bytes())
            self._set_events([*self._events, *events])
        else:
            self._replace_history([*self._events, *events])

    def record_write(self, write: Event) -> None:
        """Append the event of a commit of output files, and forget what was read from the previous files."""
        for name in ("report", "file_digests"):
            vars(self).pop(name, None)
        self.append(write)

    def record_inputs(self, inputs: Inputs, **event_fields: Any) -> None:
        """Append an event if `inputs` differ from the current ones, or if the case had failed."""
        old, inputs = self.state.inputs, self._keep_entered_options(inputs)
        if inputs != old or self.state.error:
            old_values, new_values = ({"case": record.name, **record.options} for record in (old, inputs))
            changes = list_changes(old_values, new_values, old_values | new_values)
            self.append(Event(action="inputs", inputs=inputs, changes=changes, **event_fields))

    def _keep_entered_options(self, inputs: Inputs) -> Inputs:
        """Return `inputs` with each value that a reader entered, unless they change the value that it replaced."""
        if inputs.overridden:
            return inputs
        old = self.state.inputs
        overridden = {
            name: value for name, value in old.overridden.items() if inputs.options.get(name) in (value, None)
        }
        options = inputs.options | {name: old.options.get(name) for name in overridden}
        options = {name: value for name, value in options.items() if value is not None}
        return inputs.model_copy(update={"options": options, "overridden": overridden})

    def enter_options(self, values: dict[str, Any], reader: str) -> None:
        """Record option values that a reader entered. None is an unknown value."""
        inputs = self.state.inputs
        overridden = {name: inputs.options.get(name) for name in values} | inputs.overridden
        options = {name: value for name, value in (inputs.options | values).items() if value is not None}
        self.record_inputs(inputs.model_copy(update={"options": options, "overridden": overridden}), by=reader)

    def open_history(self, scan: Image) -> None:
        """Store the reconstructed history of a result that has none. `scan` must be the result's scan."""

        def convert_snapshot(snapshot: Snapshot) -> Snapshot:
            segmentation = Segmentation(scan, volume_of="", **self.load_layers(snapshot, scan))
            return save_snapshot(self.path, segmentation, snapshot.outlines)

        if not self.is_migrated and self.report:
            start, *events = reconstruct_history(self.path, self.report, convert_snapshot)
            if start.inputs and (path := resolve_candidate_paths(start.inputs.scan_paths, self.path)):
                inputs = start.inputs.model_copy(update=describe_scan_files(path, self.path))
                start = start.model_copy(update={"inputs": inputs})
            self._replace_history([start, *events])

    def record_mask(self, segmentation: Segmentation, **origin_fields: Any) -> None:
        """Make `segmentation` the current mask. It supersedes any edit of this directory's files.

        If it was read from one of those files and equals an earlier mask, it keeps that mask's provenance. If it was
        read from another case directory, it keeps the decision that was made there.
        """
        state, own_name = self._state, self.find_mask_name(segmentation.inputs)
        snapshot, digests = save_snapshot(self.path, segmentation), self._select_output_digests()
        digests |= {own_name: self.file_digests[own_name]} if own_name else {}
        origin: Origin | None = build_origin(segmentation, is_edited_in_place=bool(own_name), **origin_fields)
        action = "changed elsewhere" if own_name else "segment" if segmentation.card else "measure"
        if state and origin and own_name:
            origin = origin.model_copy(update={"row_mask_digest": state.step.origin.row_mask_digest})
            if segmentation.review and snapshot.key in state.known_steps:
                action, origin = "aorta" if snapshot.key == state.step.snapshot.key else action, None
        if not state or snapshot.file != state.step.snapshot.file or origin not in (None, state.step.origin):
            self.append(Event(action=action, snapshot=snapshot, origin=origin, file_digests=digests))
        elif self.changed_names:
            self.append(Event(action="inputs", file_digests=digests))
        if not (own_name or self.state.decision) and (decision := restore_decision(segmentation.review)):
            self.append(decision)

    def load_retained_aorta(self, scan: Image) -> Image | None:
        """Return the aortic region that a new mask keeps: any in a cohort, and otherwise one that was drawn here."""
        state = self.state
        is_retained = state.inputs.in_cohort or any(event.action == "aorta" for event in state.listed_events)
        return (
            self.load_layers(state.step.snapshot, scan).get("aorta")
            if is_retained and state.step.snapshot.file
            else None
        )

    def switch_scan(self, inputs: Inputs, archives: Collection[Path] = ()) -> None:
        """Begin or resume the history of another scan, and archive the previous scan's if it has manual work.

        Args:
            inputs: Inputs of the new scan.
            archives: Archived histories in other directories that may be this scan's.
        """
        if self.has_result and self.state.has_manual_work:
            if not self.is_migrated:
                with suppress(InputError):  # The previous scan may be gone, but its mask has its grid.
                    self.open_history(read_image(self.path / MASK_NAME))
            name = hashlib.sha256(repr(self.state.inputs.scan).encode()).hexdigest()[:16]
            if self.is_migrated and self.state.step.snapshot.file:
                write_history(self.path / ARCHIVE_PATTERN.replace("*", name), self._events)
        if not (archive := self.find_archive(inputs.scan, archives)):
            self._set_events([Event(action="inputs", inputs=inputs)])  # `append` stores it, with the first mask.
            return
        events = read_history(archive)
        for file in {event.snapshot.file for event in events if event.snapshot and event.snapshot.file}:
            if not (self.path / file).exists() and (source := archive.parents[2] / file).is_file():
                with write_file_atomically(self.path / file) as staging_path:
                    shutil.copyfile(source, staging_path)
        file_digests = self._select_output_digests()
        self._set_events(events)
        resume = Event(action="resume", inputs=self._keep_entered_options(inputs), file_digests=file_digests)
        self._replace_history([*events, resume])

    def find_archive(self, identity: ScanIdentity, archives: Collection[Path] = ()) -> Path | None:
        """Return the longest archived history of a scan, among this directory's and `archives`, or None."""
        paths = [*self.path.glob(ARCHIVE_PATTERN), *archives]
        matches = [path for path in paths if (stored := read_archived_identity(path)) and stored.matches(identity)]
        return max(matches, key=lambda path: path.stat().st_size, default=None)

    def attach_history(self, report: Report) -> Report:
        """Return `report` with the fields that the history determines."""
        state = self.state
        content = state.inputs.fingerprint, state.step.origin.fingerprint, state.step.snapshot.file
        fingerprint = state.inputs.fingerprint and compute_content_digest([], *content)
        return report.model_copy(update={"review": state.build_review(report), "fingerprint": fingerprint})

    @contextmanager
    def revert_on_error(self) -> Iterator[None]:
        """Remove the events and snapshots that the block adds, if it raises an exception."""
        content = path.read_bytes() if (path := self.path / HISTORY_NAME).is_file() else None
        snapshots = set((snapshot_directory := self.path / SNAPSHOT_DIRECTORY_NAME).glob("*.nii.gz"))
        try:
            yield
        except Exception:
            if content is None:
                path.unlink(missing_ok=True)
            else:
                with write_file_atomically(path) as staging_path:
                    staging_path.write_bytes(content)
            for snapshot_path in set(snapshot_directory.glob("*.nii.gz")) - snapshots:
                snapshot_path.unlink()
            with suppress(OSError):
                snapshot_directory.rmdir()
            raise

    def register_with_priors(self) -> None:
        """Record in each prior visit's history that this case depends on it. Call this without holding a lock."""
        for prior_path in (path.parent for path in self.list_prior_paths() if path):
            dependent = get_relative_path(self.path.resolve(), prior_path.resolve())
            if (prior_path / HISTORY_NAME).is_file():
                with suppress(InputError), CaseDirectory.lock(prior_path) as prior:
                    if prior.is_migrated and dependent not in prior.state.dependents:
                        prior.append(Event(action="depend", dependent=dependent))

    def _select_output_digests(self) -> dict[str, str]:
        """Return `file_digests` without the files that renalkit did not write."""
        output_names = files.open_manifest(self.path, self.report).digests
        return {name: digest for name, digest in self.file_digests.items() if name in output_names}

    def _replace_history(self, events: list[Event]) -> None:
        write_history(self.path / HISTORY_NAME, events)
        self._set_events(events)

    def _set_events(self, events: list[Event]) -> None:
        self._events, self._state, self.is_migrated = events, replay_history(events), True


def read_archived_identity(path: Path) -> ScanIdentity | None:
    """Return the identity of the scan in the archived history `path`, or None if it is missing or unreadable."""
    with suppress(InputError, OSError):
        return next((event.inputs.scan for event in reversed(read_history(path)) if event.inputs), None)
    return None
