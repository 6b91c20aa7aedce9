"""The append-only history of one scan: its event records, and the file that stores them."""

import datetime
import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from renalkit.report.schema import Change, FlagDetail
from renalkit.utils.atomic_io import write_file_atomically
from renalkit.utils.errors import InputError, check_format
from renalkit.utils.output_manifest import get_user_name

HISTORY_NAME = "history.jsonl"
FORMAT_VERSION = 1
MAX_CACHED_EVENTS = 2000  # A review reads the open cases' histories for every request. Heuristic.
BOUNDS_TOLERANCE_MM = 0.05  # Heuristic. It allows for the rounding of a converted file's affine.


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class ScanIdentity(Record):
    """Identifies a scan by its content. Release 0.1.0 recorded no `fingerprint`, and release 0.2.0 no `bounds_mm`."""

    fingerprint: str | None = None
    bounds_mm: tuple[float, ...] | None = None

    def matches(self, other: "ScanIdentity") -> bool:
        """Return whether the two agree in every field that both record."""
        if self.fingerprint and other.fingerprint and self.fingerprint != other.fingerprint:
            return False
        if not (self.bounds_mm and other.bounds_mm):
            return bool(self.fingerprint and other.fingerprint)
        return all(abs(a - b) <= BOUNDS_TOLERANCE_MM for a, b in zip(self.bounds_mm, other.bounds_mm, strict=True))


class PriorReference(Record):
    """An item of the option `earlier`."""

    paths: list[str]  # See `get_candidate_paths`.
    date: str | None = None


class Inputs(Record):
    """Everything but the mask that a case's outputs are computed from."""

    name: str
    scan: ScanIdentity
    in_cohort: bool = False
    scan_paths: list[str] = []  # See `get_candidate_paths`. Empty for an in-memory scan.
    scan_signature: str | None = None  # See `compute_scan_signature`.
    options: dict[str, Any] = {}  # The keywords of `Options.merge` that are not at their defaults.
    overridden: dict[str, Any] = {}  # For each of `options` that a reader entered, the value that it replaced.
    priors: list[PriorReference] = []
    fingerprint: str | None = None  # In a cohort, the digest of the scan's files, the options and the version.


class OutlineRecord(Record):
    """An outline on slice `index` along the patient axis `plane`."""

    side: int
    plane: int
    index: int
    path_mm: list[list[float]]


class Snapshot(Record):
    """A stored mask. `digests` identifies its content: there is one for each kidney and each other label layer."""

    file: str | None  # Relative to the case directory. None if only the result files hold the mask.
    digests: dict[str, str]
    cyst_labelled_sides: tuple[int, ...] = ()
    outlines: list[OutlineRecord] = []  # The outlines that were drawn in review.

    @property
    def key(self) -> str:
        return repr(sorted(self.digests.items()))


class ModelRecord(Record):
    method: str
    trained_on: str
    path: str | None = None
    digest: str | None = None


class Origin(Record):
    """Provenance of a mask that was not drawn in review, with the `Segmentation` fields that only its source knows."""

    source: Literal["model", "supplied", "edited"]  # "edited" is by another program, in the case directory.
    volume_of: str
    version: str
    model: ModelRecord | None = None
    file: str | None = None  # The end of the path of the supplied or edited file.
    confidence: dict[int, float] = {}
    flags: list[FlagDetail] = []
    notes: tuple[str, ...] = ()
    outlined: bool = False
    next_outlines: dict[int, dict[str, Any] | None] = {}
    corrected: bool = False
    has_lesion_labels: bool = False
    fingerprint: str | None = None  # In a cohort, the digest of the files, models and settings that gave the mask.
    row_mask_digest: str | None = None  # In a cohort, the digest of the file in the row's `mask` column.


def _format_current_time() -> str:
    return datetime.datetime.now().astimezone().isoformat(timespec="seconds")


class Event(Record):
    """One line of a history. `replay_history` defines its effect.

    `action` is a review tool, "undo", "redo", "accept", "reject", or one of these:

    - "segment", "measure", "changed elsewhere": a mask from a model, from a file, or from another program's edit.
    - "inputs": the case's name, options or scan path changed.
    - "resume": the scan returned to a directory that another scan had taken.
    - "write": the output files were written.
    - "fail": a cohort run failed on this case, for `reason`.
    - "depend": the case directory at `dependent` uses this case as a prior visit.
    """

    format_version: int = FORMAT_VERSION
    action: str
    by: str = Field(default_factory=get_user_name)
    at: str = Field(default_factory=_format_current_time)
    side: str | None = None
    structure: str | None = None  # What a review tool edited, unless that was a kidney.
    drawn_slice: tuple[int, int] | None = None  # The patient axis and the canonical index of a single-slice edit.
    reason: str | None = None
    changes: list[Change] = []
    inputs: Inputs | None = None
    snapshot: Snapshot | None = None
    origin: Origin | None = None  # None if `snapshot` is an edit of the previous mask, or equals an earlier mask.
    file_digests: dict[str, str] | None = None  # Of the editable files, whose contents the history now accounts for.
    numbers: dict[str, Any] = {}  # The values that were displayed for "accept", or written for "write".
    prior_versions: list[str | None] = []  # For "write": the `CaseDirectory.visit_version` of each prior.
    dependent: str | None = None


def read_history(path: Path) -> list[Event]:
    """Return the events in the file `path`, or none if it does not exist."""
    events = []
    for line_number, line in enumerate(path.read_bytes().splitlines() if path.is_file() else (), start=1):
        try:
            events.append(event := _parse_event(line))
        except ValueError as error:
            remedy = "Restore the file from a backup, or move it away and run the case again."
            raise InputError(f"{path}, line {line_number}: this is not an event of a history. {remedy}") from error
        check_format(path, event.format_version, FORMAT_VERSION)
    return events


@lru_cache(MAX_CACHED_EVENTS)
def _parse_event(line: bytes) -> Event:
    return Event.model_validate_json(line)


def write_history(path: Path, events: Sequence[Event], existing_lines: bytes = b"") -> None:
    """Write `existing_lines` and then `events`. The file is replaced atomically, so a reader needs no lock."""
    # `exclude_defaults` would also drop a `by` or an `at` that equals what its default factory returns now.
    contents = [
        event.model_dump(include={"format_version", "action", "by", "at"})
        | event.model_dump(mode="json", exclude_defaults=True)
        for event in events
    ]
    lines = "".join(f"{json.dumps(content)}\n" for content in contents)
    with write_file_atomically(path) as staging_path:
        staging_path.write_bytes(existing_lines + lines.encode())
