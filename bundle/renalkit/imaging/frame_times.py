"""Parsing and validation of frame times. They come from the files or the user, and are never estimated."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from renalkit.tables.number_parsing import parse_number
from renalkit.utils.atomic_io import PathLike
from renalkit.utils.errors import InputError
from renalkit.utils.text_io import read_text

MIN_FRAME_STEP_S = 0.1  # A shorter interval is the excitation TR. Heuristic.
MAX_FRAME_STEP_S = 120.0  # A longer interval is milliseconds labelled as seconds. Heuristic.
DAY_S = 86_400

FrameTimes = float | Sequence[float] | np.ndarray | PathLike


def make_uniform_times_s(step_s: float, frame_count: int) -> np.ndarray | None:
    """Return evenly spaced frame times, or None for a single frame or an implausible `step_s`."""
    is_plausible = frame_count > 1 and MIN_FRAME_STEP_S <= step_s <= MAX_FRAME_STEP_S
    return np.arange(frame_count) * step_s if is_plausible else None


def get_header_times_s(step: float, seconds_per_unit: float, frame_count: int) -> np.ndarray | None:
    """Return the frame times from an image header's time step, or None if `step` is 1, the default of every writer."""
    return None if step == 1 else make_uniform_times_s(step * seconds_per_unit, frame_count)


def validate_frame_times_s(times_s: ArrayLike, frame_count: int, source: object) -> np.ndarray:
    """Validate `times_s` and return them relative to the first frame. `source` prefixes error messages."""
    try:
        values_s = np.asarray(times_s, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{source}: the frame times are not a list of numbers. Give seconds.") from error
    if values_s.shape != (frame_count,):
        raise InputError(f"{source}: {values_s.size} frame times for {frame_count} frames. Give one time per frame.")
    steps_s = np.diff(values_s)
    if not np.isfinite(values_s).all() or (steps_s <= 0).any():
        raise InputError(f"{source}: the frame times do not rise from each frame to the next. Correct them.")
    if frame_count > 1 and not MIN_FRAME_STEP_S <= (step_s := np.median(steps_s)) <= MAX_FRAME_STEP_S:
        cause = f"the median frame interval is {step_s:g}, outside {MIN_FRAME_STEP_S:g}-{MAX_FRAME_STEP_S:g} s"
        raise InputError(f"{source}: {cause}. Give the times in seconds, not milliseconds or minutes.")
    return values_s - values_s[0]


def parse_frame_times_s(frame_times: FrameTimes, frame_count: int) -> np.ndarray:
    """Parse user-supplied frame times: a step in seconds, a list, either of those as text, or a text file."""
    source: object = "frame_times"
    if isinstance(frame_times, str | Path):
        text = str(frame_times)
        if isinstance(frame_times, Path) or re.search(r"[^\d\s.,;]", text) or Path(text[:255]).is_file():
            source, text = frame_times, read_text(frame_times)
        frame_times = _parse_numbers(text, frame_count, source)
    values = np.atleast_1d(np.asarray(frame_times))
    times_s = np.arange(frame_count) * values[0] if len(values) == 1 else values
    return validate_frame_times_s(times_s, frame_count, source)


def unwrap_midnight(clock_s: np.ndarray) -> np.ndarray:
    """Return the times of day `clock_s`, with one day added to those after midnight."""
    return np.where(clock_s.max() - clock_s > DAY_S / 2, clock_s + DAY_S, clock_s)


def _parse_numbers(text: str, frame_count: int, source: object) -> list[float]:
    """Parse the numbers in `text`, using `frame_count` to distinguish decimal commas from separators."""
    lines = [line.replace('"', "").strip(" \t,;") for line in text.splitlines()]
    numeric_text = " ".join(line for line in lines if re.match(r"[-+.]?\d", line))
    tokens = [token.strip(",") for token in re.split(r"[\s;]+", numeric_text) if token.strip(",")]
    if len(tokens) != frame_count and (len(tokens) > 1 or numeric_text.count(",") > 1):
        tokens = [token for token in re.split(r"[\s;,]+", numeric_text) if token]
    return [parse_number(token, str(source)) for token in tokens]
