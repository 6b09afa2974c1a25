"""Reads a map-style dataset: the rank works out which samples a step needs, and any worker can load them."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from samerun.data.batches import BatchSizes, LoadFailure, Position, StepBatch
from samerun.data.fetching import Fetcher
from samerun.data.jobs import Job
from samerun.data.mixture import Mixture, MixtureIndex
from samerun.data.order import DataRank
from samerun.data.samplers import Place
from samerun.data.sources import DataSource
from samerun.device.randomness import Generators, digest
from samerun.errors import InputError

_MOST_REPLACEMENTS = 16


def _replacements(source: DataSource, order: Sequence[Any], key: int) -> list[Any]:
    count = _MOST_REPLACEMENTS * source.skips_errors
    return [order[digest(source.seed, source.name, "spare", key, number) % len(order)] for number in range(count)]


def _rotated(indices: Sequence[Any], by: int) -> list[Any]:
    first = by % max(1, len(indices))
    return [*indices[first:], *indices[:first]]


def training_jobs(
    source: DataSource, batch: BatchSizes, data_rank: DataRank, step: int, position: Position
) -> Iterator[Job]:
    """For the steps after `step`, without end."""
    length, size, batches = source.length or 0, batch.micro_size, source.batches
    order = functools.lru_cache(maxsize=2)(functools.partial(source.order, start=position.start))
    # A mixture counts its turns from the last change of the data, and plain data the samples that it has given.
    shift = 0
    if position.start:
        given = 0 if isinstance(source.dataset, Mixture) else position.start["sources"][0][1]
        shift = given - position.start["samples"]

    def samples(start: int) -> list[Place]:
        places = [divmod(at, length) for at in range(start, start + size)]
        return [(epoch, place, order(epoch)[place]) for epoch, place in places]

    share = data_rank.share(batch.micro_batches)
    for number, start in enumerate(itertools.count(position.samples + shift, batch.size), step + 1):
        after = Position(start - shift + batch.size, start=position.start)
        epoch = batches[start][0][0] if batches else start // length
        replacements = _replacements(source, order(epoch), start) if source.skips_errors else ()
        drawn = [batches[at] for at in range(start, start + batch.size)] if batches else []
        bounds = (0, *itertools.accumulate(map(len, drawn))) if drawn else ()
        for index, is_padding in share:
            own = drawn[index] if drawn else samples(start + index * size)
            yield Job(number, index, own, after, is_padding, replacements, bounds)


def evaluation_jobs(source: DataSource, batch: BatchSizes, data_rank: DataRank) -> Iterator[Job]:
    """One pass in rounds, each of which gives every data rank a micro-batch while they last."""
    order, size = source.order(0), batch.evaluation_size
    bounds = source.batches.first.bounds if source.batches else range(0, len(order) + size, size)
    count = len(bounds) - 1
    for first in range(0, count, data_rank.ranks):
        is_padding = first + data_rank.rank >= count
        if data_rank.lockstep or not is_padding:
            index = first if is_padding else first + data_rank.rank
            start, end = bounds[index], min(bounds[index + 1], len(order))
            samples, own = (
                [(0, place, order[place]) for place in range(start, end)],
                (start, end) if source.batches else (),
            )
            yield Job(None, index, samples, Position(), is_padding, _replacements(source, order, index), own)


class JobLoader:
    def __init__(self, source: DataSource) -> None:
        self.source = source
        self._epochs: dict[int, int] = {}
        """The latest argument of each dataset's `set_epoch`, by the dataset's id."""

    def __call__(self, job: Job) -> StepBatch:
        failures: list[LoadFailure] = []
        loaded, is_padding = self.load(job, failures), job.is_padding
        if not loaded:  # the other ranks may still need this one's pass
            loaded, is_padding = [self._replacement(failures[0], job)], True
        micro = self.source.micro_batch(job.step, job.index, [sample for _, sample in loaded], is_padding)
        if job.bounds and job.step is None:
            micro = replace(micro, first=job.bounds[0])
        return StepBatch([micro], job.position, tuple(failures), job.bounds)

    @functools.cached_property
    def _fetcher(self) -> Fetcher:
        return Fetcher(self.source.dataset)

    def _located(self, epoch: int, index: Any) -> tuple[Any, int, Any]:
        """A sample's dataset, and its epoch and index there."""
        if isinstance(index, MixtureIndex):
            return self.source.dataset.datasets[index.source], index.epoch, index.sample
        return self.source.dataset, epoch, index

    def _must_set_epoch(self, dataset: Any, epoch: int) -> bool:
        return self._epochs.get(id(dataset)) != epoch and hasattr(dataset, "set_epoch")

    def _fetched(self, generators: Generators, job: Job) -> dict[int, Any]:
        """The samples that could be loaded together, by their number in the job."""
        wanted = {}
        for number, (epoch, _, index) in enumerate(job.samples if self._fetcher.candidates else ()):
            dataset, own_epoch, own_index = self._located(epoch, index)
            if not self._must_set_epoch(dataset, own_epoch):
                wanted[number] = dataset, own_index
        return wanted and self._fetcher.fetch(wanted, lambda number: self._sample(generators, *job.samples[number]))

    def _sample(self, generators: Generators, epoch: int, place: int, index: Any) -> Any:
        (dataset, own_epoch, index), name = self._located(epoch, index), self.source.name
        if self._must_set_epoch(dataset, own_epoch):
            generators.seed(name, "epoch", own_epoch)
            dataset.set_epoch(own_epoch)
            self._epochs[id(dataset)] = own_epoch
        generators.seed(name, "sample", epoch, place)
        return dataset[index]

    def load(self, job: Job, failures: list[LoadFailure]) -> list[tuple[Any, Any]]:
        """Each sample after its index, which is its replacement's if it has joined `failures`."""
        generators, samples = Generators(self.source.seed), []
        fetched = self._fetched(generators, job)
        for number, (epoch, place, index) in enumerate(job.samples):
            try:
                sample = fetched[number] if number in fetched else self._sample(generators, epoch, place, index)
                samples.append((index, sample))
            except Exception as error:
                if not job.replacements or isinstance(error, MemoryError):
                    raise
                cause = f"{type(error).__name__}: {error}".removeprefix("InputError: ").partition("\n")[0]
                failures.append(LoadFailure(epoch, place, str(index), cause))
                if not self.source.leaves_out_errors:
                    samples.append(self._replacement(failures[-1], job))
        return samples

    def _replacement(self, failure: LoadFailure, job: Job) -> tuple[Any, Any]:
        source, replacements = self.source, _rotated(job.replacements, failure.place)
        if job.bounds:  # only another of the same batch is sure to fit its shape and its budget
            own = [index for _, place, index in job.samples if place != failure.place]
            replacements = _rotated(own, failure.place)[:_MOST_REPLACEMENTS] + replacements
        for index in replacements:
            with suppress(Exception):
                return index, self._sample(Generators(source.seed), failure.epoch, failure.place, index)
        raise InputError(
            f"Sample {failure.index} of {source.name} failed to load, and so did {len(replacements)} replacements in a "
            f"row. data.on_error skips no more than that.\n{failure.cause}"
        )
