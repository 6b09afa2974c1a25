"""Frees a GPU that waits for a lost rank, and tells whether its weights can still be trusted.

NCCL does not notice a lost rank. Its kernel waits for ever, and the host blocks in some later call to the device, where
it can neither time out nor raise. So a thread exchanges heartbeats over gloo, and aborts NCCL when they fail.

After an abort the device goes on with whatever the host has queued, on sums that are incomplete. If an update is among
that, it ruins the weights. So the watch notes whether the last update had ended, and allows no further one.
"""

import atexit
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.distributed as dist

from samerun.distributed.background import BackgroundCall
from samerun.distributed.connections import close, connections
from samerun.distributed.cpu_group import CpuGroup
from samerun.internals.core import abort_process_groups

NCCL_VARIABLES = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
"""PyTorch's default, and torchrun's, is to end a process whose collective has failed. It could then not save."""

_SECONDS_BETWEEN_BEATS = 0.25
_SECONDS_TO_SETTLE = 1.5
"""For the collectives that do not need the lost rank, and for an update in progress."""
_SECONDS_BEFORE_ABORT = 1.0
"""Ranks notice up to a beat apart. All must have judged their weights before any abort can send them a wrong sum."""
SECONDS_OF_A_LONG_STEP = 0.3
"""A GPU sync leaves the device idle for a few milliseconds, which is under 1% of such a step."""


@dataclass(frozen=True)
class Queue:
    """The work that the host has given a device."""

    drain: Callable[[], object]
    """Waits for all of it."""
    mark: Callable[[], Callable[[], bool]]
    """Gives a test of whether the work so far is done."""
    abort: Callable[[], object]

    @classmethod
    def of(cls, device: torch.device) -> "Queue":
        def abort() -> None:
            torch.cuda.set_device(device)  # each thread has its own
            abort_process_groups()

        return cls(
            torch.cuda.default_stream(device).synchronize,
            lambda: torch.cuda.current_stream(device).record_event().query,
            abort,
        )


class GpuWatch:
    def __init__(self, heartbeats: CpuGroup, queue: Queue, timeout_seconds: float) -> None:
        self._heartbeats, self._queue, self._timeout_seconds = heartbeats, queue, timeout_seconds
        self._is_updated: Callable[[], bool] = lambda: True
        self._was_intact: bool | None = None
        """Once a rank is lost."""
        self._lock, self._is_ending = threading.Lock(), threading.Event()
        self._watching = BackgroundCall(self._watch)
        atexit.register(self._end)

    def begin_update(self, step_seconds: float) -> None:
        """Give the last step's time if the run could be saved without a rank. A long step then waits for its sums."""
        if step_seconds > SECONDS_OF_A_LONG_STEP:
            self._queue.drain()
        with self._lock:
            if self._was_intact is not None:
                raise dist.DistError("NCCL was aborted.")
            self._is_updated = lambda: False

    def end_update(self) -> None:
        self._is_updated = self._queue.mark()

    def has_intact_weights(self) -> bool:
        """After the connections were cut, this waits until the device is free."""
        if not connections.is_cut:
            return True
        return self._watching.is_done_within(self._timeout_seconds) and bool(self._was_intact)

    def _watch(self) -> None:
        has_stalled = False
        with suppress(RuntimeError):
            draining, since = BackgroundCall(self._queue.drain), time.monotonic()
            while not has_stalled:
                if self._heartbeats.largest([self._is_ending.wait(_SECONDS_BETWEEN_BEATS)])[0]:
                    return
                if draining.is_done_within(0) and not self._is_ending.is_set():
                    draining, since = BackgroundCall(self._queue.drain), time.monotonic()
                has_stalled = time.monotonic() - since > self._timeout_seconds
        assert self._heartbeats.group is not None
        close(self._heartbeats.group)
        time.sleep(_SECONDS_TO_SETTLE)
        with self._lock:
            self._was_intact = False
            with suppress(RuntimeError):  # the device itself may have failed
                self._was_intact = self._is_updated()
        time.sleep(_SECONDS_BEFORE_ABORT)
        connections.cut(timed_out=has_stalled)
        self._queue.abort()

    def _end(self) -> None:
        """A thread that returns from PyTorch while Python exits would crash it."""
        self._is_ending.set()
        self._watching.is_done_within(_SECONDS_TO_SETTLE + _SECONDS_BEFORE_ABORT + 2)
