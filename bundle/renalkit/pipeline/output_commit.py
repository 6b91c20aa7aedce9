"""Commits of a locked case directory's output files, with backups of any that a person made."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from renalkit.pipeline import result_files as files
from renalkit.pipeline.case_directory import LISTED_EVENT_FIELDS, CaseDirectory
from renalkit.pipeline.case_state import extract_numbers
from renalkit.pipeline.history import Event
from renalkit.pipeline.result_files import AORTA_NAME, MASK_FILES, MASK_NAME, PAGE_NAME, REPORT_NAME, RESULT_FILES
from renalkit.utils.atomic_io import write_json
from renalkit.utils.errors import InputError
from renalkit.utils.output_manifest import OutputManifest

AUTOMATIC_BACKUP_REASON = "it is the automatic mask"
REVIEW_FORMAT_VERSION = 2


def list_reusable_masks(directory: CaseDirectory) -> list[str]:
    """Return the names of the mask files that already hold the current mask, and need not be written again."""
    state, digests = directory.state, dict[str | None, str | None]()
    if state.last_write and state.written_step == state.step:
        digests.update(state.last_write.file_digests or {})
    # The file that another program edited is left as it was saved.
    event = state.last_mask_event
    if event and event.origin and event.origin.source == "edited" and event.snapshot == state.step.snapshot:
        digests.setdefault(event.origin.file, (event.file_digests or {}).get(event.origin.file or ""))
    return [name for name in MASK_FILES if name in digests and digests[name] == directory.file_digests.get(name, "")]


@contextmanager
def commit_outputs(
    directory: CaseDirectory, retained_names: Collection[str] = RESULT_FILES, inputs: Sequence[Path] = ()
) -> Iterator[Path]:
    """Yield a staging directory for output files, which must include the report, and commit them on exit.

    Args:
        directory: Case directory.
        retained_names: Names of the output files that are kept if they are not staged. The others are removed.
        inputs: Input files, which must not be overwritten.
    """
    path, state, old_report = directory.path, directory.state, directory.report
    manifest, old_review = files.open_manifest(path, old_report), old_report.review if old_report else None
    managed_names = [name for name in RESULT_FILES if name in manifest.digests or not (path / name).exists()]
    related_names = [name for name in managed_names if name not in retained_names or name == REPORT_NAME]
    is_manual_mask = old_report and (not old_report.model or (old_review and old_review.state == "accepted"))
    backup_names = [AORTA_NAME, *([MASK_NAME] if is_manual_mask else [])]
    # These digests are not read again, so that a file that another program saves meanwhile counts as changed.
    file_digests = {name: digest for name, digest in state.file_digests.items() if name in retained_names}
    with manifest.write_atomically(inputs=inputs, related_names=related_names, always_back_up=backup_names) as staging:
        yield staging
        if foreign_names := {staged.name for staged in staging.iterdir()} - set(managed_names):
            raise InputError(
                f"{path / min(foreign_names)} is not renalkit's, and would be overwritten. Write elsewhere."
            )
        for name in MASK_FILES:
            if name in file_digests and manifest.has_changed(name):
                manifest.record(path / name)
                manifest.back_up(path / name, "it was edited here, and measured")
        if state.step.edits and old_report and old_report.model and MASK_NAME in directory.file_digests:
            manifest.back_up(path / MASK_NAME, AUTOMATIC_BACKUP_REASON)
        report = files.read_report(staging / REPORT_NAME)
        changes = state.build_review(report).changes
        write = Event(
            action="write",
            changes=[] if old_review and old_review.changes == changes else changes,
            file_digests=file_digests | files.compute_editable_digests(staging),
            numbers=extract_numbers(report),
            prior_versions=directory.list_prior_versions(),
        )
        if state.has_manual_work and state.listed_events:
            _write_review_list(staging / files.REVIEW_NAME, directory, manifest, write)
    directory.record_write(write)


def commit_failure(directory: CaseDirectory, error: str, notice: str) -> None:
    """Record that a cohort run failed on this case, and replace its page with the HTML page `notice`."""
    if directory.is_migrated and directory.state.error != error:
        directory.append(Event(action="fail", reason=error))
    if PAGE_NAME in (manifest := OutputManifest(directory.path)).digests:
        with manifest.write_atomically() as staging_directory:
            (staging_directory / PAGE_NAME).write_text(notice, encoding="utf-8")


def _write_review_list(path: Path, directory: CaseDirectory, manifest: OutputManifest, write: Event) -> None:
    events = directory.list_events() + ([write.model_dump(include=LISTED_EVENT_FIELDS)] if write.changes else [])
    backups = [entry["file"] for entry in manifest.backups if entry["why"] == AUTOMATIC_BACKUP_REASON]
    automatic_mask = backups[-1] if backups and directory.state.step.origin.model else None
    write_json(path, {"format_version": REVIEW_FORMAT_VERSION, "events": events, "automatic_mask": automatic_mask})
