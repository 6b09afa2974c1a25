"""How this process was launched, and how it lives and dies with its parent."""

import os
import signal
import threading
import time
from dataclasses import dataclass

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1
STORE_VARIABLE = "SAMERUN_STORE"
"""Set by `samerun train`: a file through which its ranks meet, so that no port is opened for that."""
_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    is_external: bool = False
    """Whether some launcher started this process as a rank."""

    @classmethod
    def find(cls) -> "Launch":
        environ = os.environ
        if "RANK" in environ and "WORLD_SIZE" in environ:
            rank = int(environ["RANK"])
            return cls(rank, int(environ["WORLD_SIZE"]), int(environ.get("LOCAL_RANK", rank)), is_external=True)
        return cls()


def exit_with_parent(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="samerun-watch-parent", daemon=True).start()


def leave_stopping_to_parent() -> None:
    """For a loader worker. Terminals and schedulers signal every process of a job, but the rank still
    needs its workers to finish the step. So a worker obeys SIGTERM only from its parent."""
    parent = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def obey_parent() -> None:
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
                pass
            os._exit(0)

        threading.Thread(target=obey_parent, name="samerun-obey-parent", daemon=True).start()
    exit_with_parent(parent)
