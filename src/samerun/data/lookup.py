"""The samples of one step, as training loads them, each with where it comes from."""

import operator
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

from samerun.data import indexed, streams
from samerun.data.batches import BatchSizes, LoadFailure, Position
from samerun.data.jobs import Job
from samerun.data.mixture import MixtureIndex
from samerun.data.order import DataRank, Placed
from samerun.data.origins import Origin, escaped, origins_of
from samerun.data.sources import DataSource
from samerun.device.randomness import Generators
from samerun.paths import without_secrets


@dataclass(frozen=True, eq=False)
class Sample:
    index: int
    """Into the dataset, or into its source in a mixture. Of a stream, its place in the epoch. `Shards` have no one
    order, so there it is the number of samples that the run took before it."""
    source: str | None
    """Of a mixture."""
    epoch: int
    """In a mixture, its source's own."""
    value: Any = field(repr=False)
    """Not collated."""
    find_origins: Callable[[], list[Origin]] = field(default=list, repr=False)
    replaces: str | None = None
    """The sample that failed to load, under `data.on_error: skip`."""

    @cached_property
    def origins(self) -> list[Origin]:
        """The main one first. A packed row has one for each document, and a dataset of the user's has none."""
        return self.find_origins()

    def as_json(self) -> dict[str, Any]:
        main = self.origins[0] if self.origins else Origin()
        known = {"index": self.index, "source": self.source, "epoch": self.epoch, "replaces": self.replaces}
        return known | main.as_json() | {"origins": [origin.as_json() for origin in self.origins]}

    @property
    def name(self) -> str:
        name = f"index {self.index}" + (f" of {self.source}" if self.source else "")
        return escaped(name + (f" (in place of {self.replaces}, which failed to load)" if self.replaces else ""))

    def __str__(self) -> str:
        """One line, with the main origin."""
        more = f"  and {len(self.origins) - 1} more" * (len(self.origins) > 1)
        return "  ".join([self.name, *map(str, self.origins[:1])]) + more


def samples_of(source: DataSource, batch_size: int, step: int, position: Position, loads: bool = True) -> list[Sample]:
    """In the order of the batch. `position` is the one before that step.

    It reads in this process, so no loader may be partway through the same stream. Without `loads`, a sample's `value`
    is None unless it had to be loaded, so that one which fails to load is found too.
    """
    if source.is_stream:
        return next(stream_steps(source, batch_size, position))[0]
    sizes = BatchSizes(batch_size, 1 if source.batches else batch_size)
    jobs = [*islice(indexed.training_jobs(source, sizes, DataRank(), step - 1, position), sizes.micro_batches)]
    places = [place for job in jobs for place in job.samples]
    failures: list[LoadFailure] = []
    loaded = [(index, None) for *_, index in places]
    if loads or source.skips_errors:
        with Generators(source.seed).forked():
            loader = indexed.JobLoader(source)
            loaded = [one for job in jobs for one in loader.load(job, failures)]
    failed = {(failure.epoch, failure.place): failure.index for failure in failures}
    return [
        _indexed(source.dataset, epoch, index, value, failed.get((epoch, place)))
        for (epoch, place, _), (index, value) in zip(places, loaded, strict=True)
    ]


def stream_steps(source: DataSource, batch_size: int, position: Position) -> Iterator[tuple[list[Sample], Position]]:
    """Each step after `position`, without end: its samples, and the position after it."""
    source = replace(source, workers=0, gives_places=True)
    start = source, BatchSizes(batch_size, batch_size), DataRank(), 0, position
    jobs: Iterator[Job]
    if source.has_lanes:
        lanes = streams.LaneReader(*start)
        jobs = lanes.jobs(lanes.read(0))
    else:
        jobs = streams.training_jobs(*start)
    while True:
        with Generators(source.seed).forked():
            job = next(jobs)
        numbered = enumerate(job.samples, job.position.samples - batch_size)
        yield [_streamed(source.dataset, number, placed) for number, placed in numbered], job.position


def _indexed(dataset: Any, epoch: int, index: Any, value: Any, replaces: str | None) -> Sample:
    name = None
    if isinstance(index, MixtureIndex):
        name, epoch, index = index
        dataset = dataset.datasets[name]
    shown: Any = str(index)  # a sampler may give keys of any kind
    with suppress(TypeError):
        shown = operator.index(index)
    return Sample(shown, name, epoch, value, partial(origins_of, dataset, index), replaces)


def _streamed(dataset: Any, number: int, placed: Placed) -> Sample:
    def origins() -> list[Origin]:
        if (found := origins_of(dataset, placed.sample)) or placed.shard is None:
            return found
        shard = dataset.shards[placed.shard]
        name = without_secrets(str(shard)) if isinstance(shard, str | os.PathLike) else f"shard {placed.shard}"
        return [Origin(name, placed.place + 1, is_row=True)]

    return Sample(placed.place if placed.shard is None else number, None, placed.epoch, placed.sample, origins)
