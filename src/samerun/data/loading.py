"""Loads one rank's micro-batches, from worker processes if there are any. A worker's job is one micro-batch."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from samerun.data import indexed, streams, watchdog, workers
from samerun.data.batches import BatchSizes, Position, StepBatch
from samerun.data.messages import Collator, Message
from samerun.data.order import DataRank
from samerun.data.sources import DataSource
from samerun.data.streams import LaneReader, LaneSamples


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
                parts = self._done(stack, indexed.training_plans(source, **where), indexed.PlanLoader(source), count)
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
                yield from self._from_stream(
                    stack, partial(streams.evaluation_messages, batch=batch, data_rank=rank), 1
                )
            else:
                yield from self._done(
                    stack, indexed.evaluation_plans(source, batch, rank), indexed.PlanLoader(source), 1
                )

    def _done(self, stack: ExitStack, jobs: Iterator[Any], loader: Any, ahead: int) -> Iterator[StepBatch]:
        if self.source.workers:
            return stack.enter_context(workers.doing(jobs, loader, ahead, self.pin_memory))
        parts: Iterator[StepBatch] = workers.raising(map(loader.__getitem__, jobs))
        return map(StepBatch.pin_memory, parts) if self.pin_memory else parts

    def _from_stream(
        self, stack: ExitStack, parcels: Callable[[DataSource], Iterator[Message]], ahead: int
    ) -> Iterator[StepBatch]:
        """One process reads, as several would each take a part, in an order set by their number. All collate."""
        source = self.source
        if not source.workers:
            return self._done(stack, parcels(source), Collator(source), ahead)
        read = partial(_read_parcels, parcels)
        if source.workers == 1:
            return stack.enter_context(workers.reading(source, read, 1, max(2, ahead), self.pin_memory))
        sent = stack.enter_context(workers.reading(source, read, 1, max(source.workers, ahead), pin_memory=False))
        return self._done(stack, sent, Collator(source), ahead)

    def _from_lanes(self, stack: ExitStack, lanes: LaneReader, ahead: int) -> Iterator[StepBatch]:
        source, hauls = self.source, lanes.hauls(self.source)
        if source.workers:
            read = partial(_read_hauls, lanes)
            hauls = stack.enter_context(workers.reading(source, read, lanes.readers, 2, pin_memory=False))
        return self._done(stack, lanes.parcels(hauls), Collator(source), ahead)


def _read_parcels(parcels: Callable[[DataSource], Iterator[Message]], source: DataSource, _: int) -> Iterator[Any]:
    collator = Collator(source)
    return map(collator.__getitem__ if source.workers == 1 else collator.for_sending, parcels(source))


def _read_hauls(lanes: LaneReader, source: DataSource, reader: int) -> Iterator[LaneSamples]:
    return map(LaneSamples.for_sending, lanes.hauls(source, reader))
