"""A file of numbers that is read through a memory map."""

import mmap
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

# Pages that were read count as resident until they are unmapped, so a long run would seem to load the whole
# corpus. Unmapping them now and then is cheap: they stay in the system's page cache.
_READS_BETWEEN_RELEASES = 16
_SCAN_ITEMS = 1 << 14
# Each map holds a file open, and a process may often have only 1,024 open, or 256 on macOS.
_MOST_MAPS = 128


class MappedArray:
    """Pickles as its path, so that a loader's workers share the pages and copy nothing."""

    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        self._path = path
        self._dtype = np.dtype(dtype)
        self._length = path.stat().st_size // self._dtype.itemsize
        self._reads = 0

    def __reduce__(self) -> tuple[type, tuple[Path, DTypeLike]]:
        return MappedArray, (self._path, self._dtype)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self), _SCAN_ITEMS):
            yield from self.read(start, start + _SCAN_ITEMS).tolist()

    def read(self, start: int, stop: int) -> np.ndarray:
        pages, mapped = _map(self, self._path, self._dtype)
        items = mapped[start:stop].astype(np.int64)
        self._reads += 1
        if self._reads % _READS_BETWEEN_RELEASES == 0:
            pages.madvise(mmap.MADV_DONTNEED)
        return items


@lru_cache(_MOST_MAPS)
def _map(_owner: MappedArray, path: Path, dtype: np.dtype) -> tuple[mmap.mmap, np.ndarray]:
    """By its owner too, as a file that was built again has the old one's path."""
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pages, np.frombuffer(pages, dtype)
