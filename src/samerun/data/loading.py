"""Loads one rank's micro-batches, from worker processes if there are any. A worker's job is one micro-batch."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from samerun.data import indexed, streams, watchdog, workers
from samerun.data.batches import BatchSizes, Position, StepBatch
from samerun.data.jobs import Job, collate, for_sending
from samerun.data.order import DataRank
from samerun.data.sources import DataSource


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
        start = source, self.batch, self.data_rank, step, position
        # A stream's samples are gone once they are collated, so its padding is a copy.
        copies = sum(is_padding for _, is_padding in share) if source.is_stream else 0
        kept = len(share) - copies
        count = max(1, kept)  # an idle rank too reads what it repeats
        with ExitStack() as stack:
            if source.has_lanes:
                parts = self._from_lanes(stack, streams.LaneReader(*start), count)
            elif source.is_stream:
                parts = self._from_stream(stack, partial(streams.training_jobs, *start), count)
            else:
                parts = self._from_indices(stack, indexed.training_jobs(*start), count)
            while True:
                taken = list(islice(parts, count))
                micro_batches = [micro for part in taken for micro in part.micro_batches]
                failures = tuple(failure for part in taken for failure in part.failures)
                padding = [micro_batches[0].as_padding() for _ in range(copies)]
                yield StepBatch(padding + micro_batches[:kept], taken[-1].position, failures, taken[-1].bounds)

    def _once(self) -> Generator[StepBatch]:
        start = self.source, self.batch, self.data_rank
        with ExitStack() as stack:
            if self.source.is_stream:
                yield from self._from_stream(stack, partial(streams.evaluation_jobs, *start), 1)
            else:
                yield from self._from_indices(stack, indexed.evaluation_jobs(*start), 1)

    def _from_indices(self, stack: ExitStack, jobs: Iterator[Job], ahead: int) -> Iterator[StepBatch]:
        source = replace(self.source, sampler=None)  # workers need none, and its generator would not pickle
        return self._map(stack, source, indexed.JobLoader(source), jobs, ahead)

    def _from_stream(self, stack: ExitStack, read: Callable[[], Iterator[Job]], ahead: int) -> Iterator[StepBatch]:
        """One process reads, or the order would depend on the number of workers. All workers collate."""
        source = self.source
        reader = workers.Reader(source, partial(_read_in_worker, source, read))
        if source.workers == 1:
            return stack.enter_context(workers.started(reader, 1, max(2, ahead), self.pin_memory))
        jobs = stack.enter_context(workers.started(reader, 1, max(source.workers, ahead))) if source.workers else read()
        return self._map(stack, source, partial(collate, source), jobs, ahead)

    def _from_lanes(self, stack: ExitStack, lanes: streams.LaneReader, ahead: int) -> Iterator[StepBatch]:
        source, samples = self.source, lanes.read(0)
        if source.workers:
            samples = stack.enter_context(workers.started(workers.Reader(source, lanes.read), lanes.readers, 2))
        return self._map(stack, source, partial(collate, source), lanes.jobs(samples), ahead)

    def _map(
        self, stack: ExitStack, source: DataSource, load: Callable[[Job], StepBatch], jobs: Iterator[Job], ahead: int
    ) -> Iterator[StepBatch]:
        if source.workers:
            return stack.enter_context(workers.mapping(source, load, jobs, ahead, self.pin_memory))
        parts = map(load, jobs)
        return map(StepBatch.pin_memory, parts) if self.pin_memory else parts


def _read_in_worker(source: DataSource, read: Callable[[], Iterator[Job]], _worker: int) -> Iterator[Job | StepBatch]:
    """A lone worker collates too."""
    return (collate(source, job) if source.workers == 1 else for_sending(source, job) for job in read())
