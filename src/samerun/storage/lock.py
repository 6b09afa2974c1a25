"""One launch at a time holds a run folder: by a flock where that works, and else by a lease."""

import itertools
import json
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from samerun.storage import storage_of
from samerun.storage.run_folder import LEASES, LOCK

logger = logging.getLogger("samerun")

_SECONDS_BETWEEN_RENEWALS = 3.0
_SECONDS_OF_SILENCE = 30.0
_RELEASED = b"released"
_MOUNTS = Path("/proc/self/mountinfo")
_HOST_ONLY_LOCKS = re.compile(rb"fuse(?!\S*overlay)[. ]|.*,(nolock|local_lock=all|local_lock=flock|localflock|nobrl)\b")
"""In a mount's type, source and options: FUSE, but for a container's own root, and options of NFS, Lustre and SMB."""


class Locked(Exception):
    """Another launch has the folder."""


@contextmanager
def locked(folder: Path) -> Iterator[Callable[[], bool]]:
    """Raises `Locked` if it is taken. Yields a test of whether it is still held. A dead process loses it."""
    with ExitStack() as stack:
        flock = None
        if (storage := storage_of(folder)).is_file_system:
            try:
                flock = _Flock(folder, stack)
            except OSError:  # a file system without locks, such as NFS without its lock service
                storage.write(folder / LOCK, b"")  # which fails too if permissions are the trouble
        if flock and not _has_host_only_locks(folder):
            yield flock.is_held
        else:
            yield stack.enter_context(_Lease(folder / LEASES).held())


def lease_of(folder: Path) -> str | None:
    """The name of the lease that holds the folder, if any does."""
    return max(filter(str.isdecimal, storage_of(folder).names(folder / LEASES)), default=None)


def release(folder: Path, lease: str | None) -> None:
    """Take the folder from a holder that is lost. It may only hang, and would then keep the next launch out."""
    storage = storage_of(folder)
    with suppress(OSError):
        if storage.is_file_system:
            storage.replace(folder / LOCK, b"")
        if lease and lease_of(folder) == lease:
            storage.write(folder / LEASES / lease, _RELEASED)


def _has_host_only_locks(folder: Path) -> bool:
    """Whether a lock there may be invisible to other hosts. This is known only on Linux."""
    device = folder.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    mounts = _MOUNTS.read_bytes().splitlines() if _MOUNTS.exists() else []
    return any(line.split()[2] == number and _HOST_ONLY_LOCKS.match(line.partition(b" - ")[2]) for line in mounts)


class _Flock:
    """A lock is on a file, not on its name, so deleting the folder lets another launch in."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack, self._mutex = folder, stack, threading.Lock()
        self._descriptor = os.open(folder, os.O_RDONLY)  # so that no new folder reuses this one's inode
        stack.callback(os.close, self._descriptor)
        self._acquire()

    def is_held(self) -> bool:
        with self._mutex, suppress(FileNotFoundError, NotADirectoryError, Locked):
            if os.path.samestat(self._folder.stat(), os.fstat(self._descriptor)):
                if not (self._folder / LOCK).exists():  # as when a cluster purges old files
                    self._acquire()
                return os.path.samestat((self._folder / LOCK).stat(), self._file)
        return False

    def _acquire(self) -> None:
        import filelock  # only now, as importing it registers fork hooks

        # A save in the background may outlive the thread that took the lock. A marker file would outlive a kill.
        path = self._folder / LOCK
        lock = filelock.FileLock(path, thread_local=False, fallback_to_soft=False, preserve_lock_file=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise Locked from None
        self._stack.callback(lock.release)
        self._file = path.stat()


class _Lease:
    """A lock for an object store or a file system without locks, where nothing notices that a process has died.

    Leases are numbered objects. A launch creates the next number, on condition that it does not exist, and the highest
    number holds the folder. The holder rewrites its object every few seconds. Another launch takes over only if it is
    released, or has not changed for a while, so no two clocks are ever compared. A holder that was merely slow finds
    the higher number before its next write.
    """

    def __init__(self, folder: Path) -> None:
        self._storage, self._folder = storage_of(folder), folder
        self._holder = {"token": secrets.token_hex(16), "pid": os.getpid(), "host": _host()}

    @contextmanager
    def held(self) -> Iterator[Callable[[], bool]]:
        earlier = self._numbers()
        if earlier:
            self._await_end(self._path(earlier[-1]))
        number = max(earlier, default=0) + 1
        path, has_ended = self._path(number), threading.Event()
        if not self._create(path) or self._numbers()[-1] != number:
            raise Locked

        def renew() -> None:
            for renewal in itertools.count(1):
                if has_ended.wait(_SECONDS_BETWEEN_RENEWALS):
                    return
                with suppress(OSError):  # a run that cannot reach the store learns so at its next save
                    if self._is_held(number):
                        self._storage.write(path, self._content(renewal))

        renewing = threading.Thread(target=renew, name="samerun-lease", daemon=True)
        renewing.start()
        try:
            for old in earlier:
                self._storage.remove(self._path(old))
            yield lambda: self._is_held(number)
        finally:
            has_ended.set()
            renewing.join(_SECONDS_BETWEEN_RENEWALS)
            with suppress(OSError):
                if not renewing.is_alive() and self._is_held(number):
                    self._storage.write(path, _RELEASED)

    def _is_held(self, number: int) -> bool:
        """The token tells our lease from one of the same number in a folder that was deleted and made again.

        A file has no token while it is being rewritten, or after a full disk has cut that short.
        """
        if self._numbers()[-1:] != [number] or (content := self._read(self._path(number))) == _RELEASED:
            return False
        return _holder_in(content).get("token") in (self._holder["token"], None)

    def _create(self, path: Path) -> bool:
        try:
            self._storage.create(path, self._content(0))
        except OSError:
            # If only the store's response was lost, the retry has failed on our own object.
            if not self._storage.exists(path):
                raise
        return _holder_in(self._read(path)).get("token") == self._holder["token"]

    def _await_end(self, path: Path) -> None:
        first, started = self._read(path), time.monotonic()
        if first == _RELEASED or _has_died(_holder_in(first)):
            return
        logger.warning(
            "The last launch on %s has not let go of it. Waiting up to %g seconds to see whether it lives.",
            self._folder.parent,
            _SECONDS_OF_SILENCE,
        )
        while time.monotonic() - started < _SECONDS_OF_SILENCE:
            time.sleep(_SECONDS_BETWEEN_RENEWALS / 4)
            if (latest := self._read(path)) == _RELEASED:
                return
            if latest != first:
                raise Locked

    def _read(self, path: Path) -> bytes:
        try:
            return self._storage.read(path)
        except FileNotFoundError:
            return b""

    def _content(self, renewal: int) -> bytes:
        return json.dumps(self._holder | {"renewal": renewal}).encode()

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in self._storage.names(self._folder) if name.isdecimal())

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:08}"


def _holder_in(content: bytes) -> dict[str, Any]:
    return json.loads(content) if content.endswith(b"}") else {}


def _host() -> str | None:
    """Equal for processes that share a pid namespace. Known only on Linux."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    return None


def _has_died(holder: dict[str, Any]) -> bool:
    if not holder.get("host") or holder["host"] != _host():
        return False
    try:
        return Path(f"/proc/{holder['pid']}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except (FileNotFoundError, ProcessLookupError):
        return True
