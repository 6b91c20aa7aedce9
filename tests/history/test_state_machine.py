"""Random sequences of a study's operations, checked after every step against a reference model."""

import shutil
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from renalkit import InputError
from renalkit.cohort.summary import read_case, read_cohort_entries
from renalkit.utils import atomic_io
from tests.helpers import save_image
from tests.history import stub_study
from tests.history.stub_study import BACKGROUND_INDEX, RIGHT_INDEX, SCANS, VOXEL_ML, StubStudy, predict_mask, read_rows

READERS = st.sampled_from(["Ann", "Ben"])
ROW_INDICES = st.integers(0, 1)
# Two rows, each with a name, a file and a height.
LISTS = st.tuples(st.permutations("ABC"), st.permutations(range(3)), st.lists(st.sampled_from([1.6, 1.8]), min_size=2))


class Killed(BaseException):
    pass


@contextmanager
def kill_after(move_count):
    """Fail every file move after the first `move_count`, including those of a rollback, as a kill would."""
    move, counter = atomic_io._move_or_remove, count()

    def move_until_killed(*paths):
        if next(counter) >= move_count:
            raise Killed
        move(*paths)

    with pytest.MonkeyPatch.context() as monkeypatch, suppress(Killed):
        monkeypatch.setattr(atomic_io, "_move_or_remove", move_until_killed)
        yield


@dataclass
class ScanModel:
    """What should be known of one scan. Masks are bytes."""

    stack: list = field(default_factory=list)
    model_versions: dict = field(default_factory=dict)  # Of the masks that the model made.
    edited_in_review: set = field(default_factory=set)
    decisions: dict = field(default_factory=dict)  # (state, reader, height) by mask.
    actions: list = field(default_factory=list)

    @property
    def mask(self):
        return np.frombuffer(self.stack[-1], np.uint8).reshape(SCANS[0].voxels.shape)

    @property
    def state(self):
        undecided_state = "edited" if self.stack[-1] in self.edited_in_review else "to review"
        return self.decisions.get(self.stack[-1], [undecided_state])[0]


class StudyMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.monkeypatch = pytest.MonkeyPatch()
        self.study = StubStudy(Path(tempfile.mkdtemp()), self.monkeypatch)
        self.models = [ScanModel() for _ in SCANS]
        self.scan_by_file = list(range(stub_study.SCAN_COUNT))  # The last file is in no list.
        self.rows, self.replaced_files, self.known_masks = [], set(), set()
        self.is_settled = self.is_exported = False

    def teardown(self):
        self.study.kill_server()
        self.monkeypatch.undo()
        shutil.rmtree(self.study.directory)

    def get_case(self, row_index):
        """Return the directory name and the reference model of a row, and its height."""
        _, file, height_m = self.rows[row_index]
        return read_cohort_entries(self.study.out)[row_index].folder, self.models[self.scan_by_file[file]], height_m

    def push_mask(self, model, mask, *, in_review):
        if (content := mask.tobytes()) == model.stack[-1]:
            return False
        if in_review and content not in model.model_versions and (id(model), content) not in self.known_masks:
            model.edited_in_review.add(content)
        self.known_masks.add((id(model), content))
        model.stack.append(content)
        return True

    @initialize(data_list=LISTS)
    def start(self, data_list):
        self.rerun(data_list, None, is_model_new=False)

    @rule(data_list=LISTS, move_count=st.none() | st.integers(0, 14), is_model_new=st.booleans())
    def rerun(self, data_list, move_count, is_model_new):
        self.rows = list(zip(*data_list, strict=False))[:2]
        self.study.model_version += is_model_new
        lines = [f"{name},{file}.nii,{height_m},subject {name}" for name, file, height_m in self.rows]
        if move_count is not None:
            with kill_after(move_count):
                self.study.run(*lines, columns="case,image,height_m,subject")
        self.study.run(*lines, columns="case,image,height_m,subject")
        self.study.session.get_worklist()
        for scan_index in (self.scan_by_file[file] for _, file, _ in self.rows):
            model, version = self.models[scan_index], self.study.model_version
            if not model.stack or (
                model.state != "accepted" and model.model_versions.get(model.stack[-1], version) != version
            ):
                model.stack = [predict_mask(scan_index, version).tobytes()]
                model.model_versions[model.stack[-1]] = version
        self.replaced_files, self.is_settled = set(), True

    @precondition(lambda self: not self.replaced_files)
    @rule(row_index=ROW_INDICES)
    def replace_scan(self, row_index):
        file = self.rows[row_index][1]
        self.scan_by_file[file], self.scan_by_file[-1] = self.scan_by_file[-1], self.scan_by_file[file]
        save_image(self.study.directory / f"{file}.nii", SCANS[self.scan_by_file[file]])
        self.replaced_files, self.is_settled = {file}, False

    @rule(
        row_index=ROW_INDICES,
        actions=st.lists(st.sampled_from(["paint", "erase", "undo", "accept", "reject"]), min_size=1, max_size=3),
        index=st.sampled_from([RIGHT_INDEX, BACKGROUND_INDEX]),
        reader=READERS,
    )
    def review(self, row_index, actions, index, reader):
        (key, model, height_m), self.is_settled = self.get_case(row_index), False
        for action in actions:
            if self.rows[row_index][1] in self.replaced_files or (action == "undo" and len(model.stack) < 2):
                with pytest.raises(InputError, match=r"scan has changed|nothing to undo"):
                    self.study.apply_action(key, action, index, reader)
                continue
            self.study.apply_action(key, action, index, reader)
            if action in ("paint", "erase"):
                (mask := model.mask.copy())[index] = action == "paint"
                if not self.push_mask(model, mask, in_review=True):
                    continue
            elif action == "undo":
                model.stack.pop()
            else:
                model.decisions[model.stack[-1]] = f"{action}ed", reader, height_m
            model.actions.append((action, reader))
            self.check_states()

    @precondition(lambda self: not self.replaced_files)
    @rule(row_index=ROW_INDICES, is_first_mask=st.booleans())
    def edit_mask_file(self, row_index, is_first_mask):
        self.study.session.get_worklist()
        key, model, _ = self.get_case(row_index)
        mask = np.frombuffer(model.stack[0], np.uint8).reshape(model.mask.shape) if is_first_mask else model.mask.copy()
        if not is_first_mask:
            mask[tuple(np.argwhere(mask == 2)[-1])] = 0
        self.study.save_mask(f"out/{key}/kidneys.nii.gz", mask)
        self.push_mask(model, mask, in_review=False)
        self.restart()

    @rule(row_index=ROW_INDICES, move_count=st.integers(0, 8))
    def kill_server_while_writing(self, row_index, move_count):
        with kill_after(move_count), suppress(InputError):
            self.study.session.open_case(self.get_case(row_index)[0]).write_result()
        self.study.kill_server()
        self.restart()

    @rule()
    def restart(self):
        self.study.stop_server()
        self.is_settled = True

    @rule()
    def export(self):
        with suppress(InputError):  # If nothing is accepted, `check_files` requires that no list exists.
            self.study.session.export_accepted_masks()
            self.is_exported = True
        assert self.is_exported or not self.list_accepted_rows()
        self.is_settled = True

    def list_accepted_rows(self):
        rows = [row for row in self.rows if row[1] not in self.replaced_files]
        return [row for row in rows if self.models[self.scan_by_file[row[1]]].state == "accepted"]

    @invariant()
    def check_states(self):
        """Even before the outputs are written, a row has the right state, and the right numbers or none."""
        for row_index, entry in enumerate(read_cohort_entries(self.study.out)):
            (_, model, height_m), case = self.get_case(row_index), read_case(self.study.out, entry)
            if self.rows[row_index][1] in self.replaced_files:
                assert (case.row["status"], case.row["review"]) == ("failed", None)
                continue
            assert case.row["review"] == model.state
            assert case.row["mask_source"] == ("model" if model.stack[-1] in model.model_versions else "edited")
            if decision := model.decisions.get(model.stack[-1]):
                assert case.row["reviewed_by"] == decision[1]
            events = [(event["action"], event["by"]) for event in case.directory.list_events()]
            assert [event for event in events if event[1] in ("Ann", "Ben")] == model.actions
            if self.is_settled or case.row["status"] != "pending":
                assert case.row["total_volume_ml"] == pytest.approx(np.count_nonzero(model.mask) * VOXEL_ML)
                assert (case.row["height_m"], case.row["confidence"] is None) == (
                    height_m,
                    case.row["mask_source"] != "model",
                )
                is_changed = model.state == "accepted" and decision[2] != height_m
                assert bool(case.row["changed_after_review"]) == is_changed

    @precondition(lambda self: self.is_settled)
    @invariant()
    def check_files(self):
        summary = self.study.read_summary()
        assert list(summary) == [name for name, *_ in self.rows]
        for row_index, (name, file, height_m) in enumerate(self.rows):
            key, model, _ = self.get_case(row_index)
            assert summary[name]["review"] == ("" if file in self.replaced_files else model.state)
            if file not in self.replaced_files:
                report, page = self.study.read_report(key), self.study.read_page(key)
                assert np.array_equal(self.study.read_mask(key), model.mask)
                assert (report["review"]["state"], report["patient"]["height_m"]) == (model.state, height_m)
                assert float(summary[name]["total_volume_ml"]) == pytest.approx(report["total_volume_ml"])
                assert f"<h1>{name}</h1>" in page
                assert [f"<b>{state.title()}</b> by" in page for state in ("accepted", "rejected")] == [
                    model.state == state for state in ("accepted", "rejected")
                ]
        exported = [(row["subject"], row["image"]) for row in read_rows(self.study.out / "accepted.csv")]
        expected = [(f"subject {name}", f"../{file}.nii") for name, file, _ in self.list_accepted_rows()]
        assert exported == (expected if self.is_exported else [])


TestStudyMachine = StudyMachine.TestCase
TestStudyMachine.settings = settings(max_examples=6, stateful_step_count=20, suppress_health_check=list(HealthCheck))
