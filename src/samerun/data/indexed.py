"""Reads a map-style dataset: the rank works out which samples a step needs, and any worker can load them."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from samerun.data.batches import BatchSizes, LoadFailure, Position, StepBatch
from samerun.data.jobs import Job
from samerun.data.mixture import Mixture, MixtureIndex
from samerun.data.order import DataRank
from samerun.data.sources import DataSource
from samerun.device.randomness import Generators, digest
from samerun.errors import InputError

_MOST_REPLACEMENTS = 16


def _replacements(source: DataSource, order: Sequence[Any], key: int) -> list[Any]:
    count = _MOST_REPLACEMENTS * source.skips_errors
    return [order[digest(source.seed, source.name, "spare", key, number) % len(order)] for number in range(count)]


def training_jobs(
    source: DataSource, batch: BatchSizes, data_rank: DataRank, step: int, position: Position
) -> Iterator[Job]:
    """For the steps after `step`, without end."""
    length, size = source.length or 0, batch.micro_size
    order = functools.lru_cache(maxsize=2)(functools.partial(source.order, start=position.start))
    # A mixture counts its turns from the last change of the data, and plain data the samples that it has given.
    shift = 0
    if position.start:
        given = 0 if isinstance(source.dataset, Mixture) else position.start["sources"][0][1]
        shift = given - position.start["samples"]

    def samples(start: int) -> list[tuple[int, int, Any]]:
        places = [divmod(at, length) for at in range(start, start + size)]
        return [(epoch, place, order(epoch)[place]) for epoch, place in places]

    share = data_rank.share(batch.micro_batches)
    for number, start in enumerate(itertools.count(position.samples + shift, batch.size), step + 1):
        after = Position(start - shift + batch.size, start=position.start)
        replacements = _replacements(source, order(start // length), start) if source.skips_errors else ()
        for index, is_padding in share:
            yield Job(number, index, samples(start + index * size), after, is_padding, replacements)


def evaluation_jobs(source: DataSource, batch: BatchSizes, data_rank: DataRank) -> Iterator[Job]:
    """One pass in rounds, each of which gives every data rank a micro-batch while they last."""
    order, size = source.order(0), batch.evaluation_size
    count = -(-len(order) // size)
    for first in range(0, count, data_rank.ranks):
        is_padding = first + data_rank.rank >= count
        if data_rank.lockstep or not is_padding:
            index = first if is_padding else first + data_rank.rank
            places = range(index * size, min((index + 1) * size, len(order)))
            samples = [(0, place, order[place]) for place in places]
            yield Job(None, index, samples, Position(), is_padding, _replacements(source, order, index))


class JobLoader:
    def __init__(self, source: DataSource) -> None:
        self.source = source
        self._epochs: dict[int, int] = {}
        """The latest argument of each dataset's `set_epoch`, by the dataset's id."""

    def __call__(self, job: Job) -> StepBatch:
        failures: list[LoadFailure] = []
        loaded, is_padding = self.load(job, failures), job.is_padding
        if not loaded:  # the other ranks may still need this one's pass
            loaded, is_padding = [self._replacement(failures[0], job.replacements)], True
        micro = self.source.micro_batch(job.step, job.index, [sample for _, sample in loaded], is_padding)
        return StepBatch([micro], job.position, tuple(failures))

    def _sample(self, generators: Generators, epoch: int, place: int, index: Any) -> Any:
        dataset, own_epoch, name = self.source.dataset, epoch, self.source.name
        if isinstance(index, MixtureIndex):
            dataset, own_epoch, index = dataset.datasets[index.source], index.epoch, index.sample
        if self._epochs.get(id(dataset)) != own_epoch and hasattr(dataset, "set_epoch"):
            generators.seed(name, "epoch", own_epoch)
            dataset.set_epoch(own_epoch)
            self._epochs[id(dataset)] = own_epoch
        generators.seed(name, "sample", epoch, place)
        return dataset[index]

    def load(self, job: Job, failures: list[LoadFailure]) -> list[tuple[Any, Any]]:
        """Each sample after its index, which is its replacement's if it has joined `failures`."""
        generators, samples = Generators(self.source.seed), []
        for epoch, place, index in job.samples:
            try:
                samples.append((index, self._sample(generators, epoch, place, index)))
            except Exception as error:
                if not job.replacements or isinstance(error, MemoryError):
                    raise
                cause = f"{type(error).__name__}: {error}".removeprefix("InputError: ").partition("\n")[0]
                failures.append(LoadFailure(epoch, place, str(index), cause))
                if not self.source.leaves_out_errors:
                    samples.append(self._replacement(failures[-1], job.replacements))
        return samples

    def _replacement(self, failure: LoadFailure, replacements: Sequence[Any]) -> tuple[Any, Any]:
        source, first = self.source, failure.place % len(replacements)
        for index in (*replacements[first:], *replacements[:first]):
            with suppress(Exception):
                return index, self._sample(Generators(source.seed), failure.epoch, failure.place, index)
        raise InputError(
            f"Sample {failure.index} of {source.name} failed to load, and so did {len(replacements)} replacements in a "
            f"row. data.on_error skips no more than that.\n{failure.cause}"
        )
