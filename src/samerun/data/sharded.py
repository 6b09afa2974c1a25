"""Reads `Shards` for training: a rank takes the lanes that reach into its micro-batches, and deals them to readers."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from samerun.data.batches import Position
from samerun.data.cutting import Cutting
from samerun.data.lanes import Cursor, Lane, cursors_of
from samerun.data.messages import Message, Pickled
from samerun.data.order import DataRank
from samerun.data.sources import DataSource

_NOT_READ_HERE = Cursor(-1, -1, -1)


@dataclass(frozen=True)
class Haul:
    """What one reader's lanes give to one step."""

    samples: dict[int, list[Any]]
    """Runs that lie within a lane and a micro-batch, by their first place in the batch."""
    cursors: dict[int, Cursor]

    def for_sending(self) -> "Haul":
        return replace(self, samples={place: [Pickled.of(run)] for place, run in self.samples.items()})


class OwnLanes:
    def __init__(self, source: DataSource, batch: Cutting, data_rank: DataRank, step: int, position: Position) -> None:
        self._batch, self._step, self._position = batch, step, position
        self._cursors = cursors_of(source.dataset, batch.size, position.stream_state)
        self._width = batch.size // len(self._cursors)
        self._indices = [index for index, is_padding in data_rank.share(batch.micro_batches) if not is_padding]
        self._places = {index * batch.micro_size + at for index in self._indices for at in range(batch.micro_size)}
        self._numbers = sorted({place // self._width for place in self._places})
        self.readers = max(1, min(source.workers, len(self._numbers)))

    def hauls(self, source: DataSource, reader: int = 0) -> Iterator[Haul]:
        lanes = {
            number: Lane(source.dataset, source.seed, source.shuffle, number, len(self._cursors), self._cursors[number])
            for number in self._numbers[reader :: self.readers]
        }
        while True:
            runs: dict[int, list[Any]] = {}
            for number, lane in lanes.items():
                first = number * self._width
                for place, sample in enumerate(lane.take(self._width), first):
                    if place in self._places:
                        runs.setdefault(max(first, place - place % self._batch.micro_size), []).append(sample)
            yield Haul(runs, {number: lane.cursor for number, lane in lanes.items()})

    def parcels(self, hauls: Iterator[Haul]) -> Iterator[Message]:
        """`hauls` come from the readers in turn. A position has -1 for the lanes that only other ranks know."""
        size = self._batch.size
        for step, done in enumerate(itertools.count(self._position.samples + size, size), self._step + 1):
            runs, cursors = dict[int, list[Any]](), dict.fromkeys(range(len(self._cursors)), _NOT_READ_HERE)
            for haul in itertools.islice(hauls, self.readers):
                runs |= haul.samples
                cursors |= haul.cursors
            samples: dict[int, list[Any]] = {index: [] for index in self._indices}
            for place in sorted(runs):
                samples[place // self._batch.micro_size] += runs[place]
            position = Position(done, stream_state=[number for cursor in cursors.values() for number in cursor])
            yield from (Message(step, index, own, position) for index, own in samples.items())
