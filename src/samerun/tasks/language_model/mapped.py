"""A file of numbers that is read through a memory map."""

import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

# Pages that were read count as resident until they are unmapped, so a long run would seem to load the whole
# corpus. Unmapping them now and then is cheap: they stay in the system's page cache.
_READS_BETWEEN_RELEASES = 16
_SCAN_ITEMS = 1 << 14


class MappedArray:
    """Pickles as its path, so that a loader's workers share the pages and copy nothing."""

    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        self._path = path
        self._dtype = np.dtype(dtype)
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._items = np.frombuffer(self._map, self._dtype)
        self._reads = 0

    def __reduce__(self) -> tuple[type, tuple[Path, DTypeLike]]:
        return MappedArray, (self._path, self._dtype)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self), _SCAN_ITEMS):
            yield from self.read(start, start + _SCAN_ITEMS).tolist()

    def read(self, start: int, stop: int) -> np.ndarray:
        items = self._items[start:stop].astype(np.int64)
        self._reads += 1
        if self._reads % _READS_BETWEEN_RELEASES == 0:
            self._map.madvise(mmap.MADV_DONTNEED)
        return items
