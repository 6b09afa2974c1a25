"""A local or mounted file system."""

import errno
import hashlib
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from samerun.storage import disk
from samerun.storage.lease import Lease
from samerun.storage.protocol import LEASES, LOCK, Locked, Written

_MOUNTS = Path("/proc/self/mountinfo")
_HOST_ONLY_LOCKS = re.compile(rb"fuse(?!\S*overlay)[. ]|.*,(nolock|local_lock=all|local_lock=flock|localflock|nobrl)\b")
"""In a mount's type, source and options: FUSE, but for a container's own root, and options of NFS, Lustre and SMB."""


class LocalFile:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def checksum(self) -> str:
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            return hashlib.file_digest(file, "sha256").hexdigest()

    def read_into(self, buffer: memoryview, start: int) -> None:
        while buffer:
            if not (count := os.preadv(self._descriptor, [buffer], start)):
                raise OSError(errno.EIO, "It ends too soon")
            buffer, start = buffer[count:], start + count


class LocalStorage:
    is_file_system = True
    flush, remove = staticmethod(disk.flush), staticmethod(disk.remove)

    def names(self, folder: Path) -> list[str]:
        try:  # a glob would hide errors, and a folder that cannot be read would pass for a new run's
            return [path.name for path in folder.iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            return []

    existing = names

    def exists(self, path: Path) -> bool:
        if path.exists():
            return True
        # Opening a folder makes an NFS client ask the server about it, and drop its cached lookups of missing files.
        for folder in reversed(path.absolute().parents):
            with suppress(OSError):
                os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        return path.exists()

    def open(self, path: Path) -> LocalFile:
        return LocalFile(path)

    def read(self, path: Path) -> bytes:
        return path.read_bytes()

    def local_copy(self, path: Path) -> AbstractContextManager[Path]:
        return nullcontext(path)

    def make_folder(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, path: Path, content: bytes) -> None:
        path.write_bytes(content)
        disk.flush(path)

    def create(self, path: Path, content: bytes) -> None:
        path.parent.mkdir(exist_ok=True)
        with path.open("xb") as file:
            file.write(content)

    def replace(self, path: Path, content: bytes) -> None:
        with disk.replacing(path) as partial:
            partial.write_bytes(content)

    def write_tensors(self, path: Path, tensors: Mapping[str, Tensor]) -> Written:
        written = write_safetensors(path, tensors)
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private
        disk.flush(path)
        return written

    def rename(self, path: Path, to: Path) -> None:
        path.rename(to)

    @contextmanager
    def locked(self, folder: Path) -> Iterator[Callable[[], bool]]:
        with ExitStack() as stack:
            is_held: Callable[[], bool] | None = None
            with suppress(OSError):  # a file system without locks, such as NFS without its lock service
                is_held = _Lock(folder, stack).is_held
            if is_held is None:
                self.write(folder / LOCK, b"")  # which fails too if permissions are the trouble
            if is_held is None or _has_host_only_locks(folder):
                is_held = stack.enter_context(Lease(self, folder / LEASES).held())
            yield is_held


def _has_host_only_locks(folder: Path) -> bool:
    """Whether a lock there may be invisible to other hosts. This is known only on Linux."""
    device = folder.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    mounts = _MOUNTS.read_bytes().splitlines() if _MOUNTS.exists() else []
    return any(line.split()[2] == number and _HOST_ONLY_LOCKS.match(line.partition(b" - ")[2]) for line in mounts)


def write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> Written:
    save_file(dict(tensors), path)
    file = LocalFile(path)
    return {"bytes": file.size, "sha256": file.checksum()}


class _Lock:
    """A lock is on a file, not on its name, so deleting the folder lets another launch in."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack, self._asking = folder, stack, threading.Lock()
        self._descriptor = os.open(folder, os.O_RDONLY)  # so that no new folder reuses this one's inode
        stack.callback(os.close, self._descriptor)
        self._acquire()

    def is_held(self) -> bool:
        with self._asking, suppress(FileNotFoundError, NotADirectoryError, Locked):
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


LOCAL = LocalStorage()
