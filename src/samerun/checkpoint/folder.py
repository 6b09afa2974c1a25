"""Claims a run folder: it is ours, no other launch is using it, and every rank sees the same one."""

import errno
import fcntl
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from samerun.checkpoint import disk
from samerun.checkpoint.format import MANIFEST
from samerun.errors import InputError, listing
from samerun.layouts.world import World

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
_LOCK = ".samerun.lock"

logger = logging.getLogger("samerun")
_held: set[Path] = set()
"""POSIX locks never conflict within one process, so its own are listed here."""
os.register_at_fork(after_in_child=_held.clear)


@contextmanager
def claim(run_dir: Path, world: World) -> Iterator[None]:
    with ExitStack() as stack:
        world.hosts.on_first(lambda: stack.enter_context(_locked(run_dir)))
        if world.size > 1:
            _require_shared(run_dir, world)
        yield


@contextmanager
def _locked(run_dir: Path) -> Iterator[None]:
    """The system drops this kind of lock when its process dies, and loader workers do not inherit it."""
    _require_ours(run_dir)
    path = run_dir.resolve() / _LOCK
    in_use = InputError(
        f"run_dir is {run_dir}, which another run is using right now.\nStop that one, or choose another run_dir.",
        "run_dir",
    )
    if path in _held:
        raise in_use
    with disk.writing(run_dir):
        run_dir.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    with file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise in_use from None
            logger.warning("%s cannot be locked (%s), so a second launch would go unnoticed.", run_dir, error)
        _held.add(path)
        try:
            yield
        finally:
            _held.discard(path)


def _require_ours(run_dir: Path) -> None:
    if not run_dir.exists() or (run_dir / _LOCK).exists() or any(run_dir.glob(f"checkpoints/step-*/{MANIFEST}")):
        return
    if not run_dir.is_dir():
        raise InputError(f"run_dir is {run_dir}, which is a file. Choose a new or empty folder.", "run_dir")
    if others := sorted(path.name for path in run_dir.iterdir() if not path.name.startswith((".", "lost+found"))):
        raise InputError(
            f"run_dir is {run_dir}, which is no samerun run but holds {listing(others, 4)}.\n"
            "Choose a new or empty folder.",
            "run_dir",
        )


def _require_shared(run_dir: Path, world: World) -> None:
    def leave_mark() -> str:
        name = f".shared-{secrets.token_hex(8)}"
        with disk.writing(run_dir):
            for stale in run_dir.glob(".shared-*"):
                stale.unlink()
            (run_dir / name).touch()
        return name

    mark = run_dir / world.hosts.on_first(leave_mark)
    seen = world.hosts.gather(mark.exists())
    if world.rank == 0:
        mark.unlink()
    if blind := [str(rank) for rank, has_seen in enumerate(seen) if not has_seen]:
        raise InputError(
            f"run_dir is {run_dir}, but rank {listing(blind)} does not see what rank 0 writes there.\n"
            "Choose a folder that all hosts share.",
            "run_dir",
        )
