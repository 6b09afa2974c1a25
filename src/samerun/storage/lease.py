"""A lock for an object store or a file system without locks, where nothing notices that a process has died.

Leases are numbered objects. A launch creates the next number, on condition that it does not exist, and the highest
number holds the folder. The holder rewrites its object every few seconds. Another launch takes over only if it is
released, or has not changed for a while, so no two clocks are ever compared. A holder that was merely slow finds the
higher number before its next write.
"""

import itertools
import json
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from samerun.storage.protocol import Locked, Storage

logger = logging.getLogger("samerun")

_SECONDS_BETWEEN_RENEWALS = 3.0
_SECONDS_OF_SILENCE = 30.0
_RELEASED = b"released"


class Lease:
    def __init__(self, storage: Storage, folder: Path) -> None:
        self._storage, self._folder = storage, folder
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
