"""How a process ends: on a signal, or with its parent."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP
_POLL_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1


def signals_to_handle() -> list[signal.Signals]:
    """Under nohup, a closed terminal must not stop the run."""
    return [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]


@contextmanager
def holding_stop_signals() -> Iterator[None]:
    """Put them off. A process started meanwhile inherits that, and so has time to set its own handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def end_on_stop_signals() -> None:
    """For a process that was started while they were held: they end it without a traceback, until it handles them."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def exit_with_parent(parent: int) -> None:
    _exit_unless(lambda: os.getppid() == parent)


def die_with_parent(parent: int) -> None:
    """Like `exit_with_parent`, for a child of its main thread. On Linux it acts at once, even on a stuck process."""
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)):
        exit_with_parent(parent)
    elif os.getppid() != parent:
        os._exit(1)


def leave_stopping_to_parent() -> None:
    """For a loader worker. Terminals and schedulers signal every process of a job, but the rank still
    needs its workers to finish the step. So a worker obeys SIGTERM only from its rank."""
    # The two differ under a fork server, and if the rank has died already.
    rank, parent = multiprocessing.parent_process(), os.getppid()
    assert rank is not None
    for number in signal.SIGINT, signal.SIGUSR1, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def obey_rank() -> None:
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid != rank.pid:
                pass
            os._exit(0)

        threading.Thread(target=obey_rank, name="samerun-obey-rank", daemon=True).start()
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    _exit_unless(lambda: os.getppid() == parent and rank.is_alive())


def _exit_unless(is_wanted: Callable[[], bool]) -> None:
    def watch() -> None:
        while is_wanted():
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="samerun-watch-parent", daemon=True).start()
