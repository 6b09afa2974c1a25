"""Stops OpenMP's idle threads from spinning while other work needs the cores.

Between two kernels, PyTorch's threads spin for some milliseconds before they sleep. That is fastest on an idle machine.
On a busy one, a spinning thread uses up the time that its preempted partner needs, and training runs at a third of its
speed or less.

libgomp reads its spin count only when it is loaded, but it stops spinning whenever it has more threads than the process
has CPUs. So while our threads have to queue for a CPU, a pool of sleeping threads keeps it above that number. The
kernels keep their thread count, and so their results.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_PERIOD_SECONDS = 0.2
_CROWDED_FRACTION = 0.1
"""Of the time, spent queueing for a CPU. It is about 0.01 on an idle machine, and 0.5 beside one busy process."""
_TASKS = Path("/proc/self/task")


@contextmanager
def sharing_cores(device: torch.device) -> Iterator[None]:
    """It does nothing for a user who has told OpenMP how to wait."""
    is_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    has_threads = device.type == "cpu" and torch.get_num_threads() > 1
    if is_chosen or not (has_threads and _TASKS.exists() and hasattr(ctypes.CDLL(None), "GOMP_parallel")):
        yield
        return
    stop = threading.Event()
    watcher = threading.Thread(target=_watch, args=(stop,), name="samerun-share-cores", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()


def _watch(stop: threading.Event) -> None:
    while not stop.is_set():
        if _is_crowded(stop):
            # A pool belongs to the thread that made it, and ends with that thread.
            owner = threading.Thread(target=_hold_sleeping_pool, args=(stop,), name="samerun-idle-pool", daemon=True)
            owner.start()
            owner.join()


def _hold_sleeping_pool(stop: threading.Event) -> None:
    libraries, threads = ctypes.CDLL(None), len(os.sched_getaffinity(0)) + 1
    libraries.GOMP_parallel(libraries.getpid, None, threads, 0)  # any function that does nothing
    while _is_crowded(stop):
        pass


def _is_crowded(stop: threading.Event) -> bool:
    """Measures for one period."""
    before, started = _queued_seconds(), time.monotonic()
    if stop.wait(_PERIOD_SECONDS):
        return False
    queued = sum(seconds - before.get(thread, 0.0) for thread, seconds in _queued_seconds().items())
    return queued > _CROWDED_FRACTION * (time.monotonic() - started)


def _queued_seconds() -> dict[str, float]:
    """How long each thread has been ready to run, without a CPU to run on."""
    seconds = {}
    for thread in _TASKS.iterdir():
        with suppress(OSError):  # it has ended meanwhile
            seconds[thread.name] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return seconds
