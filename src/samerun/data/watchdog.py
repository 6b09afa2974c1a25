"""Interrupts a hung data loader, once a signal has asked the run to stop.

A stop signal only sets a flag, which the loop reads between steps. A loop that waits for a hung dataset never gets
there. So from that signal on, a thread watches the wait, and ends a long one with a second signal whose handler raises.
"""

import signal
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, TypeVar

from samerun.errors import TrainingError

T = TypeVar("T")

_SECONDS_OF_PATIENCE = 3.0
_POLL_SECONDS = 0.1
_WAKE_UP = signal.SIGURG
"""Processes ignore it by default, so one that comes too late does no harm."""

_waiting_since: float | None = None
"""When the main thread began to wait for the batch that it is waiting for."""


class Interrupt(BaseException):
    """Raised inside the loader. It is no `Exception`, so that nothing takes it for a bad sample and goes on."""


class LoaderStalled(TrainingError):
    """What the loader's caller gets in place of the batch."""


def interruptible(batches: Generator[T]) -> Generator[T]:
    global _waiting_since
    with closing(batches):
        while True:
            if threading.current_thread() is not threading.main_thread():
                batch = next(batches, None)
            else:
                try:
                    try:
                        _waiting_since = time.monotonic()
                        batch = next(batches, None)
                    finally:
                        _waiting_since = None
                except Interrupt:
                    _waiting_since = None
                    raise LoaderStalled("The run was told to stop while its data loader gave no batch.") from None
            if batch is None:
                return
            yield batch


class LoaderWatchdog:
    """Ends each long wait for a batch while `is_stopping()`. Only the main thread may make one."""

    def __init__(self, is_stopping: Callable[[], bool]) -> None:
        self._is_stopping, self._has_ended = is_stopping, threading.Event()
        self._replaced: Any = signal.signal(_WAKE_UP, self._interrupt)
        self._thread = threading.Thread(target=self._watch, name="samerun-stall-watch", daemon=True)
        self._thread.start()

    def end(self) -> None:
        self._has_ended.set()
        self._thread.join()
        if threading.current_thread() is threading.main_thread():
            signal.signal(_WAKE_UP, self._replaced or signal.SIG_DFL)

    def _is_due(self) -> bool:
        since = _waiting_since
        return since is not None and time.monotonic() - since > _SECONDS_OF_PATIENCE and self._is_stopping()

    def _watch(self) -> None:
        while not self._has_ended.wait(_POLL_SECONDS):
            if self._is_due():
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE_UP)

    def _interrupt(self, _number: int, _frame: object) -> None:
        global _waiting_since
        if self._is_due():
            _waiting_since = time.monotonic()  # the loader's clean-up gets its own time
            raise Interrupt
