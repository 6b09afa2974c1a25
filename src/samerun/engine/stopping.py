"""Requests to stop, from signals and from `Trainer.stop`, wait here until the ranks can act on them together."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from samerun.data.watchdog import LoaderWatchdog
from samerun.distributed.launch import STORE_VARIABLE, Launch
from samerun.distributed.processes import STOP_SIGNALS, signals_to_handle

# Handlers belong to the process, and two loops that run side by side may end in either order.
_listeners: list["StopRequests"] = []
_replaced: dict[int, Any] = {}
_watchdogs: list[LoaderWatchdog] = []


class StopRequests:
    def __init__(self) -> None:
        self.signal = 0
        self.is_asked = False
        self._interrupts = 0
        self.is_paused = False
        """While the caller of `Trainer.steps` has the thread. An interrupt there would end the loop without a save."""

    @property
    def is_urgent(self) -> bool:
        """Whether Ctrl-C was pressed twice."""
        return self._interrupts > 1

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_pending = False
        _listeners.append(self)
        try:
            _install()
            yield
        except GeneratorExit:
            # The caller left before the loop could act on a signal, so the next loop does.
            is_pending = not self.is_urgent
            raise
        finally:
            self.signal, self._interrupts = self.signal * is_pending, 0
            self.is_asked = False
            _listeners[:] = [listener for listener in _listeners if listener is not self]
            if not _listeners:
                _restore(*STOP_SIGNALS)
                while _watchdogs:
                    _watchdogs.pop().end()

    def _note(self, number: int) -> None:
        self.signal = self.signal or number
        # A local rank gets each Ctrl-C twice, so its launcher does the counting.
        self._interrupts += number == signal.SIGINT and STORE_VARIABLE not in os.environ


def announce_interrupt() -> None:
    with suppress(OSError):  # not print, which must not be entered again from a signal handler
        os.write(2, b"\nStopping after this step. Press Ctrl-C again to leave at once, without saving.\n")


def _handle(number: int, _frame: object) -> None:
    if not _listeners:  # the last loop ended on a thread that may not set handlers
        _restore(*STOP_SIGNALS)
        signal.raise_signal(number)
        return
    for listener in _listeners:
        listener._note(number)
    if not _watchdogs:
        _watchdogs.append(LoaderWatchdog(lambda: any(each.signal and not each.is_paused for each in _listeners)))
    if number == signal.SIGINT and STORE_VARIABLE not in os.environ:
        if any(listener.is_urgent for listener in _listeners):
            raise KeyboardInterrupt
        if Launch.find().rank == 0:
            announce_interrupt()


def _install() -> None:
    _restore_in_forked_children()
    if threading.current_thread() is threading.main_thread():
        for number in signals_to_handle():
            if (handler := signal.getsignal(number)) is not _handle:
                _replaced[number] = signal.SIG_DFL if handler is None else handler
                signal.signal(number, _handle)


def _restore(*numbers: int) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            if signal.getsignal(number) is _handle:  # else the user has set another since
                signal.signal(number, _replaced[number])


@cache
def _restore_in_forked_children() -> None:
    """A pool that the user's code forks ends its processes by SIGTERM, and would wait for them for ever.

    Python cannot take such a hook back, but it does nothing while no loop runs.
    """
    os.register_at_fork(after_in_child=lambda: _restore(signal.SIGTERM))
