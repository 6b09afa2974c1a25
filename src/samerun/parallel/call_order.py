"""Keeps the ranks' collectives in one order, although their forwards may call different blocks.

All ranks follow one schedule of calls. A rank that skips a call, as under LayerDrop or for a row without an image,
still takes part in its collectives, and runs nothing in between. That needs no communication.

The schedule is learned in *checked* forwards: past its end, the ranks agree on each further call over the CPU, until
all have finished. An unchecked forward that needs a call beyond the schedule is cut short, and run again as a checked
one.
"""

import heapq
import zlib
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import reduce

from samerun.distributed.cpu_group import CpuGroup

_END = 2**62
"""Sorts after every call, so a rank that has finished serves all the others."""


class OffSchedule(BaseException):
    """Ends a forward that needs a call which the other ranks do not expect. `except Exception` must not catch it."""


class CallOrder:
    """One forward's progress along a schedule. A call is a number, and the lowest is made first."""

    def __init__(
        self, schedule: list[int], ranks: CpuGroup, serve: Callable[[int], None], is_checked: bool, may_cut_short: bool
    ) -> None:
        """`serve` takes part in a call that only other ranks need. What is learned is written to `schedule`."""
        self._schedule, self._ranks, self._serve = schedule, ranks, serve
        self._is_checked, self._may_cut_short = is_checked, may_cut_short
        self._requested: list[int] = []
        self._position, self._is_extended = 0, False
        self.ranks_differ = False
        """After a checked forward: whether the ranks have asked for different calls."""

    def request(self, call: int) -> None:
        """Returns when it is this call's turn on all ranks."""
        if self._ranks.size == 1:
            return
        self._requested.append(call)
        try:
            stop = self._schedule.index(call, self._position)
        except ValueError:
            if self._may_cut_short and not self._is_checked:
                raise OffSchedule from None
            # A forward that cannot be cut short has to count on the other ranks leaving the schedule too.
            self._is_checked = True
            self._agree_on(call)
        else:
            self._serve_until(stop)
            self._position += 1

    def catch_up(self) -> None:
        """Serve all calls that the other ranks still need."""
        if self._is_checked and self._ranks.size > 1:
            self._agree_on(_END)
        else:
            self._serve_until(len(self._schedule))

    def end(self) -> None:
        self.catch_up()
        if self._is_extended:
            self._schedule[:] = reduce(merged, self._ranks.gather(self._requested), self._schedule)

    def _serve_until(self, stop: int) -> None:
        while self._position < stop:
            self._position += 1
            self._serve(self._schedule[self._position - 1])

    def _agree_on(self, call: int) -> None:
        self._serve_until(len(self._schedule))
        checksum = zlib.crc32(repr(self._requested).encode()) if call == _END else 0
        while True:
            negated, most, negated_least = self._ranks.largest([-call, checksum, -checksum])
            self._is_extended |= -negated != _END
            if -negated == call:
                self.ranks_differ = most != -negated_least
                return
            self._serve(-negated)


def merged(one: list[int], other: list[int]) -> list[int]:
    """A short sequence that contains both in their order. It is `one` if that contains `other` already."""
    remaining = iter(one)
    if all(call in remaining for call in other):
        return one
    result: list[int] = []
    for tag, start, stop, other_start, other_stop in SequenceMatcher(None, one, other, autojunk=False).get_opcodes():
        result += heapq.merge(one[start:stop], [] if tag == "equal" else other[other_start:other_stop])
    return result
