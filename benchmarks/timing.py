"""Measurement of wall-clock time and peak memory."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import psutil

# Interval between memory samples, in seconds. Heuristic.
MEMORY_SAMPLE_INTERVAL_S = 0.01
# Number of trailing stderr characters in the error for a failed command. Heuristic.
MAX_STDERR_CHARACTERS = 2000

ResultT = TypeVar("ResultT")


def measure_median_s(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Return the median duration of `repeat_count` calls, after one warm-up call for loading and compilation."""
    function()
    return float(np.median([time_call(function)[0] for _ in range(repeat_count)]))


def time_call(function: Callable[[], ResultT]) -> tuple[float, ResultT]:
    """Call `function` once, and return (duration in seconds, its result)."""
    start_time_s = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time_s, result


@contextlib.contextmanager
def sample_memory_mb(pid: int | None = None) -> Iterator[list[float]]:
    """Yield a list to which a thread appends the resident memory of process `pid` (default: this one) every 10 ms."""
    process, stop_event = psutil.Process(pid), threading.Event()
    samples_mb = [process.memory_info().rss / 1e6]

    def poll_memory() -> None:
        with contextlib.suppress(psutil.Error):
            while not stop_event.wait(MEMORY_SAMPLE_INTERVAL_S):
                samples_mb.append(process.memory_info().rss / 1e6)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield samples_mb
    finally:
        stop_event.set()
        thread.join()


def time_command(*arguments: str | Path) -> tuple[float, float, str]:
    """Run a subprocess, and return (duration in seconds, peak memory in MB, stdout)."""
    start_time_s = time.perf_counter()
    with (
        subprocess.Popen(
            list(map(str, arguments)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process,
        sample_memory_mb(process.pid) as samples_mb,
    ):
        stdout, stderr = process.communicate()
    if process.returncode:
        raise RuntimeError(stderr[-MAX_STDERR_CHARACTERS:])
    return time.perf_counter() - start_time_s, max(samples_mb), stdout


def print_comparison(job_name: str, renalkit_value: float, peer_name: str, peer_value: float, unit: str = "s") -> None:
    """Print a Markdown table row with both measurements and the ratio `peer_value / renalkit_value`.

    Args:
        job_name: Description of the measured job.
        renalkit_value: Measurement for renalkit, in `unit`.
        peer_name: Name of the peer implementation.
        peer_value: Measurement for the peer, in `unit`.
        unit: Unit of both measurements.
    """
    print(
        f"| {job_name} | {renalkit_value:.3g} {unit} | {peer_name} | {peer_value:.3g} {unit} | "
        f"{peer_value / renalkit_value:.1f}x |",
        flush=True,
    )
