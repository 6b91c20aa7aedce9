"""Tuning of glibc's allocator for memory that threads free. Training configs refer to this module."""

import ctypes
import gc
import platform

# `mallopt` parameter numbers, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks, so that each network pass does not page-fault its tensors in again."""
    _configure_malloc({M_TRIM_THRESHOLD: 2**31 - 1, M_MMAP_MAX: 0})


def use_single_arena() -> None:
    """Make all threads use one arena, so that freed memory is reused. By default glibc has a heap per thread."""
    _configure_malloc({M_ARENA_MAX: 1})


def _configure_malloc(settings: dict[int, int]) -> None:
    for parameter, value in settings.items() if platform.libc_ver()[0] == "glibc" else ():
        ctypes.CDLL(None).mallopt(parameter, value)


def release_freed_memory() -> None:
    """Return freed memory to the operating system.

    glibc retains memory freed by finished threads, so each training run in one process would otherwise add gigabytes.
    """
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
