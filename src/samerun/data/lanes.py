"""`Shards`: a stream that is split into sub-streams, called lanes. A rank or a worker reads only its own."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from samerun.data.order import Permutation, Placed
from samerun.device.randomness import Generators, digest
from samerun.errors import InputError

_MOST_EMPTY_SHARDS = 64


class Shards(IterableDataset[Any]):
    """A stream that scales. `read(shard)` yields one shard's samples, the same ones in the same order each time.

    Each epoch's permutation of the shards is split among `lanes` sub-streams, each of which fills fixed positions of
    every batch. A lane shuffles `buffer` samples at a time. Iterating over it reads the shards in order.
    """

    def __init__(
        self, shards: Iterable[Any], read: Callable[[Any], Iterable[Any]], buffer: int = 0, lanes: int | None = None
    ) -> None:
        if isinstance(shards, str | bytes | os.PathLike | set | frozenset) or not isinstance(shards, Iterable):
            raise InputError(f"Shards takes a list, such as sorted(folder.glob('*')), not a {type(shards).__name__}.")
        self.shards, self.read, self.buffer, self.lanes = list(shards), read, buffer, lanes
        if not self.shards:
            raise InputError("Shards was given no shards. Check the path or the glob.")
        if not callable(read):
            raise InputError(f"Shards' read must be a function that yields samples, but is a {type(read).__name__}.")
        if type(buffer) is not int or buffer < 0:
            raise InputError(f"Shards' buffer is {buffer!r}. Give a whole number of samples, or 0 for none.")
        if lanes is not None and (type(lanes) is not int or not 1 <= lanes <= len(self.shards)):
            raise InputError(f"Shards' lanes is {lanes!r}. Give a whole number from 1 to {len(self.shards)}.")

    @property
    def samerun_fingerprint(self) -> str:
        """Paths count by their last part, so the folder may move."""
        names = (PurePath(shard).name for shard in self.shards if isinstance(shard, str | os.PathLike))
        checksum = digest(*(os.fsencode(name).hex() for name in names)) % 16**12
        return f"{len(self.shards)} shards {checksum:012x}, buffer {self.buffer}"

    def __iter__(self) -> Iterator[Any]:
        for shard in self.shards:
            yield from self.read(shard)


class Cursor(NamedTuple):
    """A lane's position: where its current shuffle buffer starts, and how many samples were taken from it."""

    shards_done: int = 0
    offset: int = 0
    taken: int = 0


def cursors_of(shards: Shards, batch_size: int, saved: Sequence[int] | None) -> list[Cursor]:
    """One for each lane. `saved` is the checkpoint's flat list of their fields. The number of lanes never changes."""
    width = len(Cursor._fields)
    fitting = (count for count in range(min(batch_size, len(shards.shards)), 0, -1) if batch_size % count == 0)
    lanes = len(saved) // width if saved else shards.lanes or next(fitting)
    if shards.lanes not in (None, lanes):
        raise InputError(f"Shards has lanes={shards.lanes}, but the run was started with {lanes}. Set it back.")
    if batch_size % lanes:
        raise InputError(
            f"batch.size is {batch_size}, which the {lanes} lanes of train_data cannot fill equally. "
            f"Make it a multiple of {lanes}.",
            "batch.size",
        )
    return [Cursor(*(saved or ())[lane * width : (lane + 1) * width]) for lane in range(lanes)]


class Lane:
    """An endless stream. To resume, it reads its shard up to the cursor, and one buffer's worth.

    Stored runs depend on its order, so that must never change.
    """

    def __init__(
        self, shards: Shards, seed: int, shuffle: bool, number: int, lanes: int, cursor: Cursor, placed: bool = False
    ) -> None:
        self._shards, self._seed, self._shuffle, self._number, self._lanes = shards, seed, shuffle, number, lanes
        self.cursor, self._gives_places = cursor, placed
        self._samples = self._shuffled(cursor)

    def take(self, count: int) -> list[Any]:
        return list(itertools.islice(self._samples, count))

    def _shuffled(self, start: Cursor) -> Iterator[Any]:
        """Shuffles one buffer at a time. The next fills as this one empties, so no step waits for a whole buffer."""
        size, taken, samples = max(self._shards.buffer, 1), start.taken, self._in_order(start)
        ahead: deque[tuple[int, Cursor, Any]] = deque()
        while True:
            ahead.extend(itertools.islice(samples, size - len(ahead)))
            epoch, first, _ = ahead[0]
            block: dict[int, Any] = {}
            while ahead and ahead[0][0] == epoch:
                block[len(block)] = ahead.popleft()[2]
            key = self._seed, "buffer", self._number, first.shards_done, first.offset
            order = Permutation(len(block), digest(*key), 0) if size > 1 else range(1)
            for place in range(taken, len(order)):
                self.cursor = first._replace(taken=place + 1)
                yield block.pop(order[place])
                ahead.append(next(samples))
            taken = 0

    def _in_order(self, start: Cursor) -> Iterator[tuple[int, Cursor, Any]]:
        """Each sample with its epoch and place. The round-robin continues across epochs, so lanes stay even."""
        shards, skipped, empty = self._shards.shards, start.offset, 0
        for done in itertools.count(start.shards_done):
            epoch, place = divmod(self._number + done * self._lanes, len(shards))
            index, count = Permutation(len(shards), self._seed, epoch)[place] if self._shuffle else place, 0
            for count, sample in enumerate(self._read(epoch, index), 1):
                if count > skipped:
                    given = Placed(sample, epoch, count - 1, index) if self._gives_places else sample
                    yield epoch, Cursor(done, count - 1), given
            if done == start.shards_done and start.taken and count <= skipped:
                raise InputError(
                    f"The shard {shards[index]!r:.200} ended after {count} samples, but the checkpoint had read "
                    f"{skipped + 1}. The data has changed: restore it, or start a new run."
                )
            skipped, empty = 0, 0 if count else empty + 1
            if empty > max(_MOST_EMPTY_SHARDS, len(shards) // self._lanes):
                raise InputError(f"Shards' read gave no sample for {shards[index]!r:.200}, nor for those before it.")

    def _read(self, epoch: int, index: int) -> Iterator[Any]:
        generators, shard = Generators(self._seed), self._shards.shards[index]
        try:
            generators.seed("shard", epoch, index)
            samples = iter(self._shards.read(shard))
            for offset in itertools.count():
                generators.seed("shard", epoch, index, offset)
                try:
                    yield next(samples)
                except StopIteration:
                    return
        except Exception as error:
            error.add_note(f"This was in reading the shard {shard!r:.200}.")
            raise
