"""The state of a case, which `replay_history` alone derives from the history of its scan."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from renalkit.imaging.geometry import SIDE_NAMES
from renalkit.pipeline.history import Event, Inputs, Origin, Snapshot
from renalkit.report.schema import Change, Report, Review

DECISION_STATES: dict[str, Any] = {"accept": "accepted", "reject": "rejected"}
BOOKKEEPING_ACTIONS = ("inputs", "write", "depend")  # These are listed for a reader only if they have `changes`.
# The report's values that an acceptance signs off, with those of `Report.patient`.
SIGNED_FIELDS = ("total_volume_ml", "total_cyst_volume_ml", "httkv_ml_m", "mayo_class", "total_gfr_ml_min")


@dataclass(frozen=True)
class Step:
    """A mask, with the mask that it was edited from and the edits that changed it."""

    snapshot: Snapshot
    origin: Origin
    origin_snapshot: Snapshot
    edits: tuple[Event, ...] = ()

    @property
    def is_edited(self) -> bool:
        return bool(self.edits) or self.origin.source == "edited"

    @property
    def edited_side_names(self) -> list[str]:
        digests, origin_digests = self.snapshot.digests, self.origin_snapshot.digests
        return [name for name in SIDE_NAMES.values() if digests.get(name) != origin_digests.get(name)]


@dataclass
class CaseState:
    """The result of `replay_history`. Dictionaries that describe masks are keyed by `Snapshot.key`."""

    inputs: Inputs
    steps: list[Step] = field(default_factory=list)  # The undo stack. The last step is the current mask.
    undone_steps: list[Step] = field(default_factory=list)  # The redo stack.
    known_steps: dict[str, Step] = field(default_factory=dict)
    decisions: dict[str, Event] = field(default_factory=dict)
    signed_numbers: dict[str, dict[str, Any]] = field(default_factory=dict)
    listed_events: list[Event] = field(default_factory=list)  # The events after the first mask, for a reader.
    file_digests: dict[str, str] = field(default_factory=dict)
    last_write: Event | None = None
    last_mask_event: Event | None = None
    written_step: Step | None = None
    written_inputs: Inputs | None = None
    is_written: bool = False  # Whether the output files reflect every event.
    error: str | None = None  # Why the last cohort run failed on this case.
    dependents: list[str] = field(default_factory=list)

    @property
    def step(self) -> Step:
        return self.steps[-1]

    @property
    def decision(self) -> Event | None:
        return self.decisions.get(self.step.snapshot.key)

    @property
    def is_protected(self) -> bool:
        """Whether the mask was edited or accepted, so that a model's output must not replace it."""
        return self.step.is_edited or self.build_review().state == "accepted"

    @property
    def has_manual_work(self) -> bool:
        """Whether a person has decided, drawn or supplied anything that a cohort run could not reproduce."""
        is_supplied = self.step.origin.source != "model" and not self.step.origin.row_mask_digest
        automatic_actions = (*BOOKKEEPING_ACTIONS, "segment", "measure", "fail")
        has_manual_event = any(event.action not in automatic_actions for event in self.listed_events)
        return is_supplied or has_manual_event or bool(self.inputs.overridden)

    @property
    def has_written_numbers(self) -> bool:
        """Whether the output files were computed from the current mask and options."""
        ignored = {"scan_paths", "scan_signature", "name", "priors"}
        if self.written_inputs is None or self.written_step != self.step:
            return False
        return self.written_inputs.model_dump(exclude=ignored) == self.inputs.model_dump(exclude=ignored)

    def build_review(self, report: Report | None = None, step: Step | None = None) -> Review:
        """Return the `review` section for `step`, by default the current one. Its `changes` are those of `report`."""
        step = step or self.step
        decision, origin = self.decisions.get(step.snapshot.key), step.origin
        last_event = decision or (step.edits[-1] if step.edits else None)
        signed_numbers = self.signed_numbers.get(step.snapshot.key, {})
        return Review(
            state=DECISION_STATES[decision.action] if decision else "edited" if step.edits else "to review",
            by=last_event.by if last_event else None,
            at=last_event.at if last_event else None,
            reason=decision.reason if decision else None,
            changes=list_changes(signed_numbers, extract_numbers(report), signed_numbers) if report else [],
            mask_source="edited" if step.edits else origin.source,
            mask_file=origin.file,
            model_file=PurePath(origin.model.path).name if origin.model and origin.model.path else None,
            model_digest=origin.model.digest if origin.model else None,
            mask_version=origin.version,
            edited_by=list(dict.fromkeys(event.by for event in step.edits)),
        )


def replay_history(events: Iterable[Event]) -> CaseState | None:
    """Return the state after `events`, or None if they record no mask. The first event must have `inputs`."""
    state = None
    for event in events:
        if state is None:
            assert event.inputs is not None
            state = CaseState(event.inputs)
        if state.steps and (event.action not in BOOKKEEPING_ACTIONS or event.changes):
            state.listed_events.append(event)
        if event.dependent:
            state.dependents.append(event.dependent)
            continue
        state.is_written = event.action == "write"
        if event.inputs:
            state.inputs, state.error = event.inputs, None
        if event.action == "resume":
            state.last_write = state.written_step = state.written_inputs = None
        if event.file_digests is not None:
            state.file_digests = event.file_digests
        if event.snapshot:
            state.last_mask_event = event
            _push_step(state, event, event.snapshot)
        elif event.action == "undo" and len(state.steps) > 1:
            state.undone_steps.append(state.steps.pop())
        elif event.action == "redo" and state.undone_steps:
            state.steps.append(state.undone_steps.pop())
        elif event.action in DECISION_STATES:
            state.decisions[state.step.snapshot.key] = event
            state.signed_numbers[state.step.snapshot.key] = event.numbers
        elif event.action == "fail":
            state.error = event.reason
        elif event.action == "write":
            state.last_write, state.written_step, state.written_inputs = event, state.step, state.inputs
            if state.decision and state.decision.action == "accept":
                # The acceptance also covers the values that it released, which were not yet displayed.
                key = state.step.snapshot.key
                state.signed_numbers[key] = event.numbers | state.signed_numbers[key]
    return state if state and state.steps else None


def _push_step(state: CaseState, event: Event, snapshot: Snapshot) -> None:
    if event.origin:
        step = Step(snapshot, event.origin, snapshot)
        if state.steps and not (state.is_protected or step.is_edited):
            state.steps.clear()
    elif known_step := state.known_steps.get(snapshot.key):
        # A mask keeps its provenance and its decision, whichever way it is arrived at again.
        step = replace(known_step, snapshot=snapshot)
    else:
        step = replace(state.step, snapshot=snapshot, edits=(*state.step.edits, event))
    state.steps = [*(earlier for earlier in state.steps if earlier.snapshot.file), step]
    state.known_steps[snapshot.key], state.undone_steps = step, []


def restore_decision(review: Review | None) -> Event | None:
    """Return the event of the decision that `review` shows, or None."""
    for action, state in DECISION_STATES.items():
        if review and review.state == state:
            return Event(action=action, by=review.by or "", at=review.at or "", reason=review.reason)
    return None


def extract_numbers(report: Report) -> dict[str, Any]:
    """Return the values of `report` that an acceptance signs off."""
    # A cohort's growth changes with every later visit, which does not concern the acceptance of this one.
    rate = report.growth.percent_per_year if report.growth and report.growth.source == "earlier" else None
    growth = {"growth_percent_per_year": rate}
    return vars(report.patient) | {name: getattr(report, name) for name in SIGNED_FIELDS} | growth


def list_changes(old: Mapping[str, Any], new: Mapping[str, Any], names: Iterable[str]) -> list[Change]:
    """Return a change for each of `names` whose value differs. A missing value counts as None."""
    return [Change(name=name, old=old.get(name), new=new.get(name)) for name in names if old.get(name) != new.get(name)]
