"""Assignment of case directories to the rows of a data list.

A directory with manual work follows its scan, whatever the row is called. Any other is named after its row.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from renalkit.cohort.data_list import Case
from renalkit.imaging.io.reader import list_associated_files
from renalkit.options.groups import ReadOptions
from renalkit.pipeline.case_directory import CaseDirectory
from renalkit.pipeline.case_state import CaseState
from renalkit.pipeline.history import ScanIdentity
from renalkit.pipeline.provenance import SCAN_SELECTORS, compute_scan_signature, identify_scan
from renalkit.pipeline.scan_loading import load_scan
from renalkit.utils.atomic_io import compute_content_digest
from renalkit.utils.errors import InputError

MAX_DIRECTORY_NAME_LENGTH = 60  # Heuristic. It excludes any hash suffix.
NAME_HASH_LENGTH = 8
# Names that a case directory must not have: other output files and Windows device names.
RESERVED_NAME_PATTERN = re.compile(
    r"(summary\.csv|subjects\.csv|index\.html|accepted(_dce)?\.csv|earlier|renalkit_history\.json|mlflow.*|simulated_.*|con|prn|aux|nul|com\d|lpt\d)",
    re.IGNORECASE,
)


def make_directory_name(case_name: str) -> str:
    """Return `case_name` if it is valid on every file system, and otherwise a sanitised name with a unique suffix."""
    name = re.sub(r"[^\w.-]", "_", case_name).strip(".")[:MAX_DIRECTORY_NAME_LENGTH]
    is_valid = name and name == case_name and not RESERVED_NAME_PATTERN.fullmatch(name)
    return name if is_valid else _append_name_hash(name, case_name)


def _append_name_hash(directory_name: str, case_name: str) -> str:
    return f"{directory_name}_{hashlib.sha256(case_name.encode()).hexdigest()[:NAME_HASH_LENGTH]}"


def compute_row_mask_digest(case: Case) -> str | None:
    """Return the digest of the row's `mask` and of how it is read, or None if the row has none."""
    if case.mask is None:
        return None
    try:
        return compute_content_digest(list_associated_files(case.mask), case.options.kidney_values)
    except (InputError, OSError):
        return "unreadable"


def assign_directory_names(
    output_directory: Path, cases: Sequence[Case], get_read_options: Callable[[Case], ReadOptions]
) -> dict[str, str]:
    """Return the name of each case's directory, by case name."""
    states, unclaimed = dict[str, CaseState](), dict[str, CaseState]()
    for path in sorted(output_directory.glob("*/")):
        # A concurrent shard may remove a file while it is read.
        with suppress(InputError, OSError):
            states[path.name] = (directory := CaseDirectory(path)).state
            if directory.changed_names or directory.state.has_manual_work:
                unclaimed[path.name] = directory.state
    names = _claim_directories(cases, states, unclaimed, get_read_options)
    taken_names = {name.casefold() for name in names.values()}
    for case in (case for case in cases if case.name not in names):
        name = make_directory_name(case.name)
        while name.casefold() in taken_names:
            name = _append_name_hash(name, case.name)
        names[case.name] = name
    return names


def _claim_directories(
    cases: Sequence[Case],
    states: dict[str, CaseState],
    unclaimed: dict[str, CaseState],
    get_read_options: Callable[[Case], ReadOptions],
) -> dict[str, str]:
    """Match the directories in `unclaimed` to the cases that have their scans. `states` has every directory."""
    # A scan is decoded only if its files have a signature that no directory records.
    identity_by_signature = {
        (state.inputs.scan_signature, *map(state.inputs.options.get, SCAN_SELECTORS)): state.inputs.scan
        for state in states.values()
    }
    identities: dict[str, ScanIdentity | None] = {}
    names_by_key: dict[str | None, list[str]] = defaultdict(list)
    for name, state in unclaimed.items():
        for key in {state.inputs.name, state.inputs.scan.fingerprint}:
            names_by_key[key].append(name)

    def identify_case(case: Case) -> ScanIdentity | None:
        if case.name not in identities:
            identities[case.name] = None
            with suppress(InputError, OSError, MemoryError):
                options = get_read_options(case)
                key = (compute_scan_signature(case.image), *(getattr(options, name) for name in SCAN_SELECTORS))
                identity = identity_by_signature.get(key) or identify_scan(load_scan(case.image, "any", options))
                identities[case.name] = identity
        return identities[case.name]

    def list_by_name(case: Case) -> list[str]:
        return [*names_by_key.get(case.name, ()), make_directory_name(case.name)]

    def list_by_scan(case: Case) -> list[str]:
        return names_by_key.get(identity.fingerprint, []) if (identity := identify_case(case)) else []

    def select_same_mask(case: Case, names: list[str]) -> list[str]:
        """Return those of `names` with this row's `mask` cell. Two rows may hold two readers' masks of one scan."""
        names = [name for name in names if name in unclaimed]
        digest = compute_row_mask_digest(case) if names else None
        return [name for name in names if states[name].step.origin.row_mask_digest == digest]

    def list_remaining(case: Case) -> list[str]:
        if (identity := identify_case(case)) is None:
            return []
        own_state = states.get(make_directory_name(case.name))
        if case.mask and own_state and own_state.inputs.scan.matches(identity):
            return []
        # Release 0.1.0 recorded no fingerprint, so its directories are found by the names that the row may have had.
        former_names = map(make_directory_name, (case.subject, f"{case.image.parent.name}_{case.name}"))
        return [*names_by_key.get(identity.fingerprint, ()), *former_names]

    claimed: dict[str, str] = {}
    for list_candidates in (
        lambda case: select_same_mask(case, list_by_name(case)),
        lambda case: select_same_mask(case, list_by_scan(case)),
        list_by_name,
        list_remaining,
    ):
        for case in cases:
            for name in list_candidates(case) if unclaimed and case.name not in claimed else ():
                # A row whose scan is unreadable keeps its directory, so that no other row takes it meanwhile.
                if name in unclaimed and (identify_case(case) or states[name].inputs.scan).matches(
                    states[name].inputs.scan
                ):
                    claimed[case.name] = name
                    del unclaimed[name]
                    break
    return claimed
