"""Ranks that gather different blocks would hang, or take one block's weights for another's."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import InputError


class CallOrder:
    """Compares before each gather the first time, and after that only at the end of a forward, which costs less."""

    def __init__(self, data_ranks: CpuGroup) -> None:
        self._ranks = data_ranks
        self._seen: set[str] = set()
        self._free: set[str] = set()
        """The kinds of pass in which the ranks have parted."""
        self._kind: str | None = None
        self._trace = 0

    @property
    def has_parted(self) -> bool:
        return self._kind in self._free

    def note(self, event: str) -> bool:
        """Tells whether the ranks part here. All then learn it at once, and none may gather by itself again."""
        if self._kind is None or self.has_parted:
            return False
        self._trace = zlib.crc32(f"{event},".encode(), self._trace)
        if self._kind in self._seen or self._is_same():
            return False
        self._free.add(self._kind)
        self._trace = 0
        return True

    @contextmanager
    def checked(self, kind: str) -> Iterator[None]:
        self._kind, self._trace = kind, 0
        try:
            yield
        finally:
            self._kind = None
        self._seen.add(kind)
        self._require_same()

    def end_forward(self) -> None:
        """Ranks that have parted unseen would hang in the backward pass, where each reduces other blocks."""
        if self._kind in self._seen and not self.has_parted:
            self._require_same()

    def _require_same(self) -> None:
        if not self._is_same():
            raise InputError(
                "The ranks called different blocks, but they must gather each sharded block together.\n"
                "Let Task.blocks give only blocks that every forward calls."
            )

    def _is_same(self) -> bool:
        most, least = self._ranks.largest([self._trace, -self._trace])
        return most == -least
