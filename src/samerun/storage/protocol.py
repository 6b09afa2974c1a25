"""All that checkpoints need of the place where they are kept."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol, TypedDict

from torch import Tensor

LOCK = ".samerun.lock"
LEASES = ".samerun.leases"


class Locked(Exception):
    """Another launch has the folder."""


class Written(TypedDict):
    bytes: int
    sha256: str


class File(Protocol):
    """Open until it is garbage-collected."""

    size: int

    def checksum(self) -> str:
        """SHA-256."""

    def read_into(self, buffer: memoryview, start: int) -> None:
        """Fill the whole buffer, or raise."""


class Storage(Protocol):
    """Any method may raise an OSError. What is written is durable by the time its call returns."""

    is_file_system: bool
    """Whether renaming is atomic, and an open file can still be read after it is deleted."""

    def names(self, folder: Path) -> list[str]:
        """Empty if there is no such folder."""

    def existing(self, folder: Path) -> list[str]:
        """The `names` for which `exists` is true. On an object store this takes more requests."""

    def exists(self, path: Path) -> bool:
        """As of now, whatever this host has cached.

        On an object store a folder exists only while it holds a file, though some go on listing an emptied one.
        """

    def open(self, path: Path) -> File: ...

    def read(self, path: Path) -> bytes: ...

    def local_copy(self, path: Path) -> AbstractContextManager[Path]:
        """For a library that reads only local files."""

    def make_folder(self, folder: Path) -> None: ...

    def write(self, path: Path, content: bytes) -> None:
        """For a new file, which a kill may leave partly written."""

    def create(self, path: Path, content: bytes) -> None:
        """As `write`, but it raises if the file exists."""

    def replace(self, path: Path, content: bytes) -> None:
        """A kill leaves the old content or the new."""

    def write_tensors(self, path: Path, tensors: Mapping[str, Tensor]) -> Written: ...

    def flush(self, path: Path) -> None:
        """Make a folder's names durable, or a file that something else has written."""

    def rename(self, path: Path, to: Path) -> None: ...

    def remove(self, path: Path) -> None:
        """A file or a whole folder, as far as that is possible."""

    def locked(self, folder: Path) -> AbstractContextManager[Callable[[], bool]]:
        """Raises `Locked` if it is taken. Yields a test of whether it is still held. A dead process loses it."""
