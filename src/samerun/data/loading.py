"""Loads one rank's micro-batches, from worker processes if there are any. A worker's job is one micro-batch."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from samerun.data import indexed, streams, watchdog, workers
from samerun.data.batches import BatchSizes, Position, StepBatch
from samerun.data.messages import Message, collate, for_sending
from samerun.data.order import DataRank
from samerun.data.sources import DataSource
from samerun.data.streams import LaneReader, LaneSamples

Read = Callable[[DataSource], Iterator[Message]]


@dataclass(frozen=True)
class Loader:
    source: DataSource
    batch: BatchSizes
    data_rank: DataRank
    pin_memory: bool

    def after(self, step: int, position: Position) -> Generator[StepBatch]:
        """A batch for each step after `step`, without end."""
        return watchdog.interruptible(self._after(step, position))

    def once(self) -> Generator[StepBatch]:
        """Batches that, with those of the other data ranks, hold each sample once."""
        return watchdog.interruptible(self._once())

    def _after(self, step: int, position: Position) -> Generator[StepBatch]:
        source, share = self.source, self.data_rank.share(self.batch.micro_batches)
        where: dict[str, Any] = {"batch": self.batch, "data_rank": self.data_rank, "step": step, "position": position}
        # A stream's samples are gone once they are collated, so its padding is a copy.
        copies = sum(is_padding for _, is_padding in share) if source.is_stream else 0
        count = len(share) - copies
        with ExitStack() as stack:
            if source.has_lanes:
                parts = self._from_lanes(stack, LaneReader(source, **where), count)
            elif source.is_stream:
                parts = self._from_stream(stack, partial(streams.training_messages, **where), count)
            else:
                parts = self._from_plans(stack, indexed.training_plans(source, **where), count)
            while True:
                taken = list(islice(parts, count))
                micro_batches = [micro for part in taken for micro in part.micro_batches]
                failures = tuple(failure for part in taken for failure in part.failures)
                padding = [micro_batches[0].as_padding() for _ in range(copies)]
                yield StepBatch(padding + micro_batches, taken[-1].position, failures)

    def _once(self) -> Generator[StepBatch]:
        source, batch, rank = self.source, self.batch, self.data_rank
        with ExitStack() as stack:
            if source.is_stream:
                messages = partial(streams.evaluation_messages, batch=batch, data_rank=rank)
                yield from self._from_stream(stack, messages, 1)
            else:
                yield from self._from_plans(stack, indexed.evaluation_plans(source, batch, rank), 1)

    def _from_plans(self, stack: ExitStack, plans: Iterator[indexed.Plan], ahead: int) -> Iterator[StepBatch]:
        source = replace(self.source, sampler=None)  # workers need none, and its generator would not pickle
        return self._map(stack, source, indexed.PlanLoader(source), plans, ahead)

    def _from_stream(self, stack: ExitStack, read: Read, ahead: int) -> Iterator[StepBatch]:
        """One process reads, or the order would depend on the number of workers. All workers collate."""
        source, in_worker = self.source, partial(_read_messages, read)
        if source.workers == 1:
            return stack.enter_context(workers.reading(source, in_worker, 1, max(2, ahead), self.pin_memory))
        if source.workers:
            messages = stack.enter_context(workers.reading(source, in_worker, 1, max(source.workers, ahead), False))
        else:
            messages = read(source)
        return self._map(stack, source, partial(collate, source), messages, ahead)

    def _from_lanes(self, stack: ExitStack, lanes: LaneReader, ahead: int) -> Iterator[StepBatch]:
        source, samples = self.source, lanes.read(self.source)
        if source.workers:
            in_worker = partial(_read_lanes, lanes)
            samples = stack.enter_context(workers.reading(source, in_worker, lanes.readers, 2, pin_memory=False))
        return self._map(stack, source, partial(collate, source), lanes.messages(samples), ahead)

    def _map(
        self, stack: ExitStack, source: DataSource, load: Callable[[Any], StepBatch], jobs: Iterator[Any], ahead: int
    ) -> Iterator[StepBatch]:
        if source.workers:
            return stack.enter_context(workers.mapping(source, load, jobs, ahead, self.pin_memory))
        parts = map(load, jobs)
        return map(StepBatch.pin_memory, parts) if self.pin_memory else parts


def _read_messages(read: Read, source: DataSource, _reader: int) -> Iterator[Any]:
    return map(partial(collate if source.workers == 1 else for_sending, source), read(source))


def _read_lanes(lanes: LaneReader, source: DataSource, reader: int) -> Iterator[LaneSamples]:
    return map(LaneSamples.for_sending, lanes.read(source, reader))
