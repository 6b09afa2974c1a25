"""Wishes to stop, from signals and from `Trainer.stop`, wait here until the ranks can act on them together."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from samerun.processes import STOP_SIGNALS, STORE_VARIABLE


class StopRequests:
    def __init__(self) -> None:
        self.signal = 0
        self.is_asked = False
        self._interrupts = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._note) for number in STOP_SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            self.signal, self.is_asked, self._interrupts = 0, False, 0

    def _note(self, number: int, _frame: Any) -> None:
        self._interrupts += number == signal.SIGINT
        # A rank of `samerun train` gets each Ctrl-C twice, so its launcher does the counting.
        if self._interrupts > 1 and STORE_VARIABLE not in os.environ:
            raise KeyboardInterrupt
        self.signal = self.signal or number
