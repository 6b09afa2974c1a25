"""A local or mounted file system."""

import errno
import hashlib
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from samerun.storage import disk


class File(ABC):
    """Open for reading until it is garbage-collected."""

    size: int
    checksum_bytes: int
    """How many to read at a time for a checksum."""

    def read_into(self, buffer: memoryview, start: int) -> None:
        while buffer:
            if not (count := self._read_some(buffer, start)):
                raise OSError(errno.EIO, "It ends too soon")
            buffer, start = buffer[count:], start + count

    def checksum(self) -> str:
        digest, buffer = hashlib.sha256(), memoryview(bytearray(min(self.size, self.checksum_bytes)))
        for start in range(0, self.size, self.checksum_bytes):
            self.read_into(part := buffer[: self.size - start], start)
            digest.update(part)
        return digest.hexdigest()

    @abstractmethod
    def _read_some(self, buffer: memoryview, start: int) -> int:
        """Returns how many bytes it has read."""


class LocalFile(File):
    checksum_bytes = 2**18

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def _read_some(self, buffer: memoryview, start: int) -> int:
        return os.preadv(self._descriptor, [buffer], start)


class LocalStorage:
    is_file_system = True
    """Renaming is atomic, and an open file can still be read after it is deleted."""
    flush, remove = staticmethod(disk.flush), staticmethod(disk.remove)
    open, read, rename = LocalFile, staticmethod(Path.read_bytes), staticmethod(Path.rename)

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

    def local_copy(self, path: Path) -> AbstractContextManager[Path]:
        return nullcontext(path)

    def make_folder(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)

    def write(self, path: Path, content: bytes) -> None:
        """A kill may leave the file partly written."""
        path.write_bytes(content)
        disk.flush(path)

    def create(self, path: Path, content: bytes) -> None:
        """Raises if the file exists."""
        path.parent.mkdir(exist_ok=True)
        with path.open("xb") as file:
            file.write(content)

    def replace(self, path: Path, content: bytes) -> None:
        """A kill leaves the old content or the new."""
        with disk.replacing(path) as partial:
            partial.write_bytes(content)

    def write_tensors(self, path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        written = write_safetensors(path, tensors)
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private
        disk.flush(path)
        return written


def write_safetensors(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns the file's entry in a manifest."""
    save_file(dict(tensors), path)
    file = LocalFile(path)
    return {"bytes": file.size, "sha256": file.checksum()}
