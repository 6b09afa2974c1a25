"""Waits with a time limit for calls that may never return, such as a GPU sync after a rank has hung."""

import threading
from collections.abc import Callable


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
