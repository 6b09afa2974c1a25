"""Which samples a step takes, and which data rank runs which micro-batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from samerun.device.randomness import digest

_ROUNDS = 8
_MASK = 2**64 - 1


class Permutation:
    """A shuffle of range(size) that takes no memory, so any position of any epoch is reached at once.

    It is a Feistel network over the next power of four; a result past `size` is fed through again.
    Stored runs depend on this order, so it must never change.
    """

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        self._size = size
        self._half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
        self._keys = [digest(seed, "order", epoch, round_) & _MASK for round_ in range(_ROUNDS)]

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, place: int) -> int:
        if not 0 <= place < self._size:
            raise IndexError(place)
        bits = self._half_bits
        while True:
            left, right = divmod(place, 1 << bits)
            for key in self._keys:
                mixed = (right + key) * 0xBF58476D1CE4E5B9 & _MASK
                mixed = (mixed ^ mixed >> 31) * 0x94D049BB133111EB & _MASK
                left, right = right, left ^ mixed >> 64 - bits
            place = left << bits | right
            if place < self._size:
                return place


class Placed(NamedTuple):
    """A sample of a stream, with its place in the epoch, or else in the shard of that number."""

    sample: Any
    epoch: int
    place: int
    shard: int | None = None


@dataclass(frozen=True)
class DataRank:
    """Which of how many data ranks this is."""

    rank: int = 0
    ranks: int = 1
    lockstep: bool = False
    """Whether all data ranks must run equally many micro-batches."""
    in_turns: int = 1
    """So many neighbouring ranks take turns with the micro-batches that they have together."""
    passes_for: Callable[[int], int] = field(default=partial(max, 1))
    """In how many passes a rank runs so many micro-batches. A pipeline's schedule cannot run every number."""

    def own(self, micro_batches: int) -> range:
        """The micro-batches of a step that are dealt to this rank. They are consecutive, unless ranks take turns."""
        (team, turn), teams = divmod(self.rank, self.in_turns), self.ranks // self.in_turns
        first, end = (-(-number * micro_batches // teams) for number in (team, team + 1))
        return range(first + turn, end, self.in_turns)

    def share(self, micro_batches: int) -> list[tuple[int, bool]]:
        """The micro-batches of a step that this rank runs, as (index, is_padding).

        A rank left short starts with repeats of its first. An idle rank, which has none of its own, repeats a
        neighbour's, and so takes part in all collectives.
        """
        mine = self.own(micro_batches)
        padding = self.passes_for(-(-micro_batches // self.ranks) if self.lockstep else len(mine)) - len(mine)
        return [(min(mine.start, micro_batches - 1), True)] * padding + [(index, False) for index in mine]

    def indices(self, micro_batches: int) -> list[int]:
        """The micro-batches whose samples this rank needs."""
        return sorted({index for index, _ in self.share(micro_batches)})
