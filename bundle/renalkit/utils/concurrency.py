"""Thread pools."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from renalkit.utils.termination import unwind_on_termination

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")
_worker_state = threading.local()


def get_thread_count() -> int:
    """Return NUMBA_NUM_THREADS if it is set, and otherwise the number of cores available to this process."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(os.environ.get("NUMBA_NUM_THREADS") or core_count or 1)


def map_in_parallel(function: Callable[[ItemT], ResultT], items: Iterable[ItemT]) -> list[ResultT]:
    """Apply `function` to `items` on all cores, preserving order. A nested call runs on the calling thread."""
    items = list(items)
    if len(items) < 2 or getattr(_worker_state, "is_pool_worker", False):
        return [function(item) for item in items]
    with open_worker_pool(get_thread_count(), lambda: setattr(_worker_state, "is_pool_worker", True)) as pool:
        return list(pool.map(function, items))


@contextmanager
def open_worker_pool(worker_count: int, initializer: Callable[[], None] | None = None) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool. After an error, Ctrl-C or SIGTERM, running tasks finish and queued tasks are cancelled."""
    pool = ThreadPoolExecutor(worker_count, initializer=initializer)
    with unwind_on_termination():
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def run_concurrently(background: Callable[[], ResultT], foreground: Callable[[], object]) -> ResultT:
    """Run `background` on another thread while calling `foreground`, and return the result of `background`."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(background)
        foreground()
        return future.result()
