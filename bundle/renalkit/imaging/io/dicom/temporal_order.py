"""Temporal ordering of the planes at each slice position, using vendor-dependent attributes."""

import re
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from renalkit.imaging.frame_times import DAY_S, MAX_FRAME_STEP_S, MIN_FRAME_STEP_S, unwrap_midnight
from renalkit.imaging.io.acquisition_metadata import parse_dicom_date
from renalkit.imaging.io.dicom.planes import Plane
from renalkit.utils.errors import InputError

# Attributes that specify the frame order. Classic Siemens images use AcquisitionNumber, or one series per frame.
TEMPORAL_INDEX_KEYWORDS = ("TemporalPositionIndex", "TemporalPositionIdentifier", "AcquisitionNumber", "SeriesNumber")
# Fallback sort keys. An archive may renumber instances, so InstanceNumber is used only without usable timestamps.
COUNTER_KEYWORDS = (*TEMPORAL_INDEX_KEYWORDS, "InstanceNumber")
TIMESTAMP_TOLERANCE_S = 2.0  # Timestamps may be rounded to the second, unlike TriggerTime.


def sort_frames(stacks: list[list[Plane]], source: object) -> tuple[list[list[Plane]], np.ndarray | None]:
    """Sort the planes at each slice position by time.

    De-identification can corrupt timestamps. A temporal index attribute therefore takes precedence, and timestamps that
    contradict it, or that vary inconsistently between slices, are ignored.

    Args:
        stacks: The planes at each slice position.
        source: The input's name, for error messages.

    Returns:
        The sorted stacks, and the (frames,) times in seconds from the first frame, or None if there are no usable
        times.
    """
    if len(stacks[0]) == 1:
        return stacks, None
    # Use the first (positions, frames) table of temporal indices that is unique at each position.
    indices = (_build_attribute_table(stacks, keyword) for keyword in TEMPORAL_INDEX_KEYWORDS)
    sort_keys = next((table for table in indices if table is not None and _is_increasing(np.sort(table))), None)
    if sort_keys is not None:
        order = np.argsort(sort_keys)
        times_s = _get_times_s(stacks, lambda table: _is_increasing(np.take_along_axis(table, order, axis=1)))
    else:
        sort_keys = times_s = _get_times_s(stacks, _is_consistent_across_slices)
        if sort_keys is None:
            sort_keys = _find_varying_table([_build_attribute_table(stacks, keyword) for keyword in COUNTER_KEYWORDS])
    if sort_keys is None or not _is_increasing(np.sort(sort_keys)):
        image_count = len(stacks[0])
        if sort_keys is not None:
            image_count = max(np.unique(row, return_counts=True)[1].max() for row in sort_keys)
        raise InputError(
            f"{source}: not a plain dynamic series: there are {image_count} images at one slice position and time point"
            " (doubled files, label and control pairs, or corrupted timestamps). Keep one image per slice and time."
        )
    stacks = [[stack[index] for index in order] for stack, order in zip(stacks, np.argsort(sort_keys), strict=True)]
    if times_s is None:
        return stacks, None
    frame_times_s = np.sort(times_s).min(axis=0)
    is_plausible = MIN_FRAME_STEP_S <= np.median(np.diff(frame_times_s)) <= MAX_FRAME_STEP_S
    return stacks, frame_times_s - frame_times_s[0] if is_plausible else None


def _is_increasing(table: np.ndarray) -> bool:
    return bool((np.diff(table) > 0).all())


def _is_consistent_across_slices(times_s: np.ndarray) -> bool:
    """Return whether each frame ends before the next starts, or else all slices have the same frame steps."""
    times_s = np.sort(times_s)
    is_sequential = (times_s.max(axis=0)[:-1] <= times_s.min(axis=0)[1:]).all()
    return bool(is_sequential or np.ptp(np.diff(times_s), axis=0).max() <= TIMESTAMP_TOLERANCE_S)


def _get_times_s(stacks: list[list[Plane]], is_valid: Callable[[np.ndarray], bool]) -> np.ndarray | None:
    """Return (positions, frames) times in seconds, from the most preferred time attribute that passes `is_valid`."""

    def select_times(*tables: np.ndarray | None) -> np.ndarray | None:
        return _find_varying_table([table for table in tables if table is not None and is_valid(table)])

    timestamps_s = select_times(
        _build_timestamp_table(stacks, "FrameAcquisitionDateTime"),
        _build_timestamp_table(stacks, "FrameReferenceDateTime"),
        _build_attribute_table(stacks, "TemporalPositionTimeOffset"),
        _build_timestamp_table(stacks, "AcquisitionTime", "AcquisitionDate"),
        _build_timestamp_table(stacks, "AcquisitionDateTime"),
    )
    trigger_ms = _build_attribute_table(stacks, "TriggerTime")
    trigger_s = None if trigger_ms is None else select_times(trigger_ms / 1000)
    if trigger_s is None or timestamps_s is None:
        return timestamps_s if trigger_s is None else trigger_s
    # GE counts TriggerTime from the start of the series; for other vendors it is a much shorter cardiac phase.
    spans_agree = abs(np.ptp(trigger_s[0]) - np.ptp(timestamps_s[0])) <= TIMESTAMP_TOLERANCE_S
    return trigger_s if spans_agree and (timestamps_s % 1 == 0).all() else timestamps_s


def _find_varying_table(tables: list[np.ndarray | None]) -> np.ndarray | None:
    """Return the first (positions, frames) table whose values vary at every position, or None."""
    return next((table for table in tables if table is not None and np.ptp(table, axis=1).min() > 0), None)


def _build_attribute_table(stacks: list[list[Plane]], keyword: str) -> np.ndarray | None:
    """Return the (positions, frames) values of `keyword`, or None if any is missing."""
    table = np.array([[plane[keyword] for plane in stack] for stack in stacks], float)
    return None if np.isnan(table).any() else table


def _build_timestamp_table(stacks: list[list[Plane]], keyword: str, date_keyword: str = "") -> np.ndarray | None:
    """Return (positions, frames) timestamps in seconds, or None if any is missing.

    `keyword` is a time-of-day attribute if `date_keyword` is set, and a date-time attribute otherwise.
    """
    if stacks[0][0][keyword] is None:
        return None
    planes = [plane for stack in stacks for plane in stack]
    days = np.array([_parse_date_ordinal(plane[date_keyword or keyword]) for plane in planes], float)
    time_texts = [plane[keyword] if date_keyword else (plane[keyword] or "")[8:] for plane in planes]
    times_of_day_s = np.array([parse_time_of_day_s(text) for text in time_texts], float)
    if np.isnan(times_of_day_s).any():
        return None
    # Anonymisers often blank or zero the date, or give every file the same one.
    days = np.zeros_like(days) if np.isnan(days).any() else days - days.min()
    return unwrap_midnight(days * DAY_S + times_of_day_s).round(4).reshape(len(stacks), -1)


@lru_cache(maxsize=4096)
def _parse_date_ordinal(text: str | None) -> int | None:
    return date.toordinal() if (date := parse_dicom_date(text)) else None


@lru_cache(maxsize=4096)
def parse_time_of_day_s(text: str | None) -> float | None:
    """Parse HHMMSS.FFFFFF into seconds since midnight. A UTC offset is ignored, as it is constant within a series."""
    match = re.fullmatch(r"(\d\d)(\d\d)?(\d\d(?:\.\d*)?)?([-+]\d{4})?", (text or "").replace(":", "").strip())
    return int(match[1]) * 3600 + int(match[2] or 0) * 60 + float(match[3] or 0) if match else None
