"""Waits with a time limit for calls that may never return, such as a GPU sync after a rank has hung."""

import atexit
import threading
from collections.abc import Callable

_POLL_SECONDS = 5.0


class BackgroundCall:
    """Work that may never end, on a thread of its own so that waiting for it can."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), name="samerun-background", daemon=True)
        self._thread.start()

    def is_done_within(self, seconds: float | None) -> bool:
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            self.error = error


def watch_device(drain: Callable[[], object], timeout_seconds: float, on_stall: Callable[[], None]) -> None:
    """From now on, call `on_stall` if `drain`, which waits for the work queued so far, takes too long.

    A GPU stops when a collective waits for a rank that hangs. The host is then blocked in some call to the device,
    where it can neither time out nor raise. NCCL would abort it, and so a healthy rank would be the first to end.
    """
    is_ending, is_polling = threading.Event(), threading.Lock()

    def watch() -> None:
        while not is_ending.wait(min(_POLL_SECONDS, timeout_seconds)):
            with is_polling:
                draining = BackgroundCall(drain)
                if not draining.is_done_within(timeout_seconds):
                    on_stall()
                    draining.is_done_within(None)

    def end() -> None:
        is_ending.set()
        is_polling.acquire(timeout=1)  # a thread that returns from PyTorch while Python exits would crash it

    atexit.register(end)
    threading.Thread(target=watch, name="samerun-watchdog", daemon=True).start()
