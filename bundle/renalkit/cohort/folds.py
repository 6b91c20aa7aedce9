"""Cohort splits by subject. No subject is in both partitions of a split."""

import hashlib

from renalkit.cohort.data_list import Case
from renalkit.utils.errors import InputError, require_between

# Heuristic limits.
MAX_FOLD_COUNT = 100
MAX_VALIDATION_FRACTION = 0.5


def sort_subjects_by_hash(cases: list[Case]) -> list[str]:
    """Return the case-folded subject names sorted by SHA-256, a shuffle that is independent of the row order."""
    subjects = {case.subject.casefold() for case in cases}
    return sorted(subjects, key=lambda subject: hashlib.sha256(subject.encode()).digest())


def split_fold(cases: list[Case], fold: int, fold_count: int) -> tuple[list[Case], list[Case]]:
    """Return (cases outside the fold, cases in the fold) for the zero-based index `fold`."""
    require_between("folds", fold_count, 2, MAX_FOLD_COUNT, is_integer=True)
    require_between("fold", fold, 0, fold_count - 1, is_integer=True)
    subjects = sort_subjects_by_hash(cases)
    if len(subjects) < fold_count:
        raise InputError(f"{len(subjects)} subjects cannot fill {fold_count} folds. Lower --folds, or add subjects.")
    return _partition_by_subject(cases, set(subjects[fold::fold_count]))


def select_training_cases(cases: list[Case], fold: int | None, fold_count: int) -> list[Case]:
    """Return all cases except those of test subjects and, if `fold` is not None, those in that fold."""
    non_test_cases, _ = _partition_by_subject(cases, _select_subjects(cases, "test"))
    if not non_test_cases:
        raise InputError("Every case in the data list is marked as a test case. Mark some for training.")
    return non_test_cases if fold is None else split_fold(non_test_cases, fold, fold_count)[0]


def evaluation_cases(cases: list[Case], fold: int | None, folds: int) -> list[Case]:
    """Return the cases to evaluate.

    If `fold` is not None, return that fold, which contains no test subject. Otherwise return the first non-empty set
    among the labelled test cases, the labelled validation cases, and all cases except unlabelled test cases.
    """
    if fold is not None:
        return split_fold(select_training_cases(cases, None, folds), fold, folds)[1]
    for split in ("test", "validation"):
        if labelled_cases := [case for case in cases if case.split == split and case.label]:
            return labelled_cases
    return [case for case in cases if case.label or case.split != "test"]


def split_validation(cases: list[Case], validation_fraction: float) -> tuple[list[Case], list[Case]]:
    """Return (training cases, validation cases for checkpoint selection).

    If either partition would be empty, both contain all of `cases`.
    """
    require_between("validation_share", validation_fraction, 0, MAX_VALIDATION_FRACTION)
    subjects = sort_subjects_by_hash(cases)
    held_out = _select_subjects(cases, "validation")
    if not held_out and validation_fraction > 0:
        held_out = set(subjects[-max(round(validation_fraction * len(subjects)), 1) :])
    return _partition_by_subject(cases, held_out) if 0 < len(held_out) < len(subjects) else (cases, cases)


def _select_subjects(cases: list[Case], split: str) -> set[str]:
    return {case.subject.casefold() for case in cases if case.split == split}


def _partition_by_subject(cases: list[Case], held_out_subjects: set[str]) -> tuple[list[Case], list[Case]]:
    remaining_cases = [case for case in cases if case.subject.casefold() not in held_out_subjects]
    return remaining_cases, [case for case in cases if case.subject.casefold() in held_out_subjects]
