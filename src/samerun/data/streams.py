"""Reads iterable datasets.

Every rank reads all of a plain stream, in one order, and keeps its own micro-batches. Of `Shards`, a rank reads only
the lanes that overlap its micro-batches, and splits those among its workers.
"""

import copy
import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from samerun.data.batches import BatchSizes, Position
from samerun.data.fingerprints import checksum
from samerun.data.jobs import Job, Pickled
from samerun.data.lanes import Cursor, Lane, cursors_of
from samerun.data.order import DataRank, Placed
from samerun.data.sources import DataSource
from samerun.data.stream_start import forgets_its_buffer, has_state
from samerun.device.randomness import Generators
from samerun.errors import InputError

logger = logging.getLogger("samerun")

_CHECKED_SAMPLES = 16


class _HasChanged(InputError):
    """The stream is not the one of a position."""


class _Epoch:
    """One pass over the stream, which can say where it is and start from there."""

    def __init__(self, source: DataSource, epoch: int, place: int = 0, state: Any = None) -> None:
        self._source, self._generators = source, Generators(source.seed)
        self.epoch, self.place, self._first = epoch, place, place
        self.checksum = 0
        """Of the first samples that were taken here."""
        if not (epoch or state):
            source.start.rewind(source.dataset)
        source.start.note(source.dataset)
        self._generators.seed(source.name, "epoch", epoch)
        if hasattr(source.dataset, "set_epoch"):
            source.dataset.set_epoch(epoch)
        self._trusts_state = not forgets_its_buffer(source.dataset)
        # torchdata's convention: the dataset, its iterator or both may have a state.
        if state and "dataset" in state:
            source.dataset.load_state_dict(copy.deepcopy(state["dataset"]))
            source.start.is_moved = True
        self._iterator = iter(source.dataset)
        if state and "iterator" in state:
            self._iterator.load_state_dict(copy.deepcopy(state["iterator"]))

    def take(self, count: int) -> list[Any]:
        """The next samples; fewer than `count` at the end."""
        samples: list[Any] = []
        while len(samples) < count:
            self._generators.seed(self._source.name, "sample", self.epoch, self.place)
            try:
                samples.append(next(self._iterator))
            except StopIteration:
                self._source.start.is_partway = False
                break
            self.place += 1
            if self.place <= self._first + _CHECKED_SAMPLES:
                self.checksum = checksum(samples[-1], self.checksum)
        if self._source.gives_places:
            return [Placed(sample, self.epoch, at) for at, sample in enumerate(samples, self.place - len(samples))]
        return samples

    def skip_to(self, place: int, of: Position) -> "_Epoch":
        while self.place < place:
            if not self.take(1):
                raise _HasChanged(
                    f"{self._source.name} ended after {self.place} samples of epoch {self.epoch}, but the checkpoint "
                    f"had read {of.place}. The data has changed: restore it, or start a new run."
                )
        return self

    def state(self) -> dict[str, Any] | None:
        # A dataset that is its own iterator counts as the iterator, as its __iter__ may reset what was loaded.
        holders: dict[str, Any] = {"iterator": self._iterator}
        if self._iterator is not self._source.dataset:
            holders["dataset"] = self._source.dataset
        state = {
            name: copy.deepcopy(holder.state_dict())
            for name, holder in holders.items()
            if self._trusts_state and has_state(holder)
        }
        return state or None


def _resumed(source: DataSource, position: Position) -> _Epoch:
    """Through the stream's state, or else by reading the epoch again, which must then start as it did."""
    if position.stream_state and not forgets_its_buffer(source.dataset):
        return _Epoch(source, position.epoch, position.place, position.stream_state)

    def start() -> _Epoch:
        return _Epoch(source, position.epoch).skip_to(min(position.place, _CHECKED_SAMPLES), position)

    epoch = start()
    if position.checksum not in (None, epoch.checksum) and position.epoch:
        # It may count its own passes, as WebDataset's detshuffle does. The one above was then its first.
        for earlier in range(1, position.epoch):
            _Epoch(source, earlier).take(1)
        epoch = start()
    if position.checksum not in (None, epoch.checksum):
        problem = f"Task.{source.name} starts epoch {position.epoch} with other samples than before the checkpoint."
        if not source.may_have_changed:
            raise _HasChanged(
                f"{problem}\nIf the data is unchanged, have it use the global generators, or a seed and the "
                f"epoch of set_epoch. To go on as another run, set resume.accept_changes=[{source.name}]."
            )
        if _repeats_itself(source):
            logger.warning("%s As accepted, it is read from its start.", problem)
            return _Epoch(source, 0)
        # This may be the same data with other noise. If each resume started it anew, its end might never be read.
        logger.warning("%s As accepted, it goes on after %d of them.", problem, position.place)
    return epoch.skip_to(position.place, position)


def starts_as_before(source: DataSource, position: Position) -> bool:
    """Whether the epoch of this position starts with the samples that it had."""
    start = replace(position, place=min(position.place, _CHECKED_SAMPLES))
    try:
        with Generators(source.seed).forked():
            _resumed(replace(source, may_have_changed=False), start)
    except _HasChanged:
        return False
    return True


def _repeats_itself(source: DataSource) -> bool:
    def first_samples() -> int:
        (epoch := _Epoch(source, 0)).take(_CHECKED_SAMPLES)
        return epoch.checksum

    return first_samples() == first_samples()


def training_jobs(
    source: DataSource, batch: BatchSizes, data_rank: DataRank, step: int, position: Position
) -> Iterator[Job]:
    """For the steps after `step`, without end. Each step's position has the stream's state as of its last sample."""
    epoch = _resumed(source, position)
    mine = data_rank.indices(batch.micro_batches)
    for number, start in enumerate(itertools.count(position.samples, batch.size), step + 1):
        for index in range(batch.micro_batches):
            samples = epoch.take(batch.micro_size)
            while len(samples) < batch.micro_size:
                if not epoch.place:
                    raise _empty(source, epoch.epoch)
                epoch = _Epoch(source, epoch.epoch + 1)
                samples += epoch.take(batch.micro_size - len(samples))
            if index in mine:
                job = Job(number, index, samples, Position())
                if index != mine[-1]:
                    yield job
        after = Position(start + batch.size, epoch.epoch, epoch.place, epoch.state(), epoch.checksum)
        yield replace(job, position=after)


def evaluation_jobs(source: DataSource, batch: BatchSizes, data_rank: DataRank) -> Iterator[Job]:
    """One pass in rounds. Every rank gets a job in each, perhaps an empty one, and one more at the end."""
    epoch, size = _Epoch(source, 0), batch.evaluation_size
    for first in itertools.count(0, data_rank.ranks):
        samples = epoch.take(size * data_rank.ranks)
        if not epoch.place:
            raise _empty(source, 0)
        has_ended = len(samples) < size * data_rank.ranks
        position = Position(epoch=int(has_ended), place=epoch.place, checksum=epoch.checksum)
        mine = samples[data_rank.rank * size : (data_rank.rank + 1) * size]
        if mine or not data_rank.lockstep:
            yield Job(None, first + data_rank.rank, mine, position)
        else:
            yield Job(None, first, samples[:size], position, is_padding=True)
        if has_ended:
            return


def _empty(source: DataSource, epoch: int) -> InputError:
    return InputError(
        f"Task.{source.name} gave no sample in epoch {epoch}. Its __iter__ must start anew each time it is called."
    )


_NOT_READ_HERE = Cursor(-1, -1, -1)


LaneSamples = tuple[dict[int, list[Any]], dict[int, Cursor]]
"""What one reader gives to one step: runs of samples of one lane and one micro-batch, by the first one's position in
the batch, and its lanes' cursors."""


class LaneReader:
    def __init__(
        self, source: DataSource, batch: BatchSizes, data_rank: DataRank, step: int, position: Position
    ) -> None:
        self._source, self._batch, self._step, self._position = source, batch, step, position
        self._cursors = cursors_of(source.dataset, batch.size, position.stream_state)
        self._width = batch.size // len(self._cursors)
        self._indices = data_rank.indices(batch.micro_batches)
        self._places = {index * batch.micro_size + at for index in self._indices for at in range(batch.micro_size)}
        self._numbers = sorted({place // self._width for place in self._places})
        self.readers = max(1, min(source.workers, len(self._numbers)))

    def read(self, reader: int) -> Iterator[LaneSamples]:
        source, cursors = self._source, self._cursors
        lanes = {
            number: Lane(
                source.dataset, source.seed, source.shuffle, number, len(cursors), cursors[number], source.gives_places
            )
            for number in self._numbers[reader :: self.readers]
        }
        while True:
            runs: dict[int, list[Any]] = {}
            for number, lane in lanes.items():
                first = number * self._width
                for place, sample in enumerate(lane.take(self._width), first):
                    if place in self._places:
                        runs.setdefault(max(first, place - place % self._batch.micro_size), []).append(sample)
            if source.workers:
                runs = {place: [Pickled.of(run)] for place, run in runs.items()}
            yield runs, {number: lane.cursor for number, lane in lanes.items()}

    def jobs(self, parts: Iterator[LaneSamples]) -> Iterator[Job]:
        """`parts` come from the readers in turn. A position has -1 for the lanes that only other ranks know."""
        size = self._batch.size
        for step, done in enumerate(itertools.count(self._position.samples + size, size), self._step + 1):
            runs, cursors = dict[int, list[Any]](), dict.fromkeys(range(len(self._cursors)), _NOT_READ_HERE)
            for own_runs, own_cursors in itertools.islice(parts, self.readers):
                runs |= own_runs
                cursors |= own_cursors
            samples: dict[int, list[Any]] = {index: [] for index in self._indices}
            for place in sorted(runs):
                samples[place // self._batch.micro_size] += runs[place]
            position = Position(done, stream_state=[number for cursor in cursors.values() for number in cursor])
            yield from (Job(step, index, own, position) for index, own in samples.items())
