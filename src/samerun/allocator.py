"""Tells glibc's allocator when to keep freed memory, and when to give it back."""

import ctypes
import gc
import os
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@cache
def keep_freed_memory() -> None:
    """Keep glibc from handing freed tensors back to the system, only to fault their pages in again next step.

    It lasts for the process. SAMERUN_KEEP_MEMORY=0 leaves the allocator alone.
    """
    if os.environ.get("SAMERUN_KEEP_MEMORY") != "0" and (libc := _glibc()):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    gc.collect()
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
