"""Gives the loop its batches, and keeps the ranks at the same position in the data."""

import time
from collections.abc import Generator, Sequence
from dataclasses import replace

from samerun.checkpoint.state import Counters
from samerun.data.batches import Position, StepBatch
from samerun.data.loading import Loader
from samerun.data.sources import DataSource
from samerun.data.watchdog import LoaderStalled
from samerun.distributed.world import World
from samerun.engine.skips import Skips
from samerun.errors import InputError


class BatchIterator:
    """For each step: `advance`, an error sync on `check_values`, `accept`, and after the update `commit`."""

    current: StepBatch

    def __init__(self, loader: Loader, counters: Counters, skips: Skips | None, world: World) -> None:
        self._loader, self._counters, self._skips, self._world = loader, counters, skips, world
        self._has_lanes = loader.source.has_lanes
        self._shares_stream = loader.source.is_stream and not self._has_lanes
        self._batches: Generator[StepBatch] | None = None
        self._position, self._skipped = counters.position, 0
        self.started = self.waited_seconds = 0.0
        """When the step began to wait for its batch, by `time.perf_counter`, and for how long it did."""

    def advance(self) -> bool:
        """Load the next batch. Returns False if a signal has asked for a stop, and the batch does not come."""
        self.started = time.perf_counter()
        try:
            self._load()
        except LoaderStalled:
            return False
        self.waited_seconds = time.perf_counter() - self.started
        return True

    def check_values(self) -> tuple[int, int, int]:
        """Whether a sample was skipped, and a hash of the place in a stream with its negative, to get its range."""
        position = self.current.position
        place = hash((position.epoch, position.place, position.checksum or 0)) % 2**62 if self._shares_stream else 0
        return bool(self.current.failures), place, -place

    def accept(self, largest: Sequence[int]) -> None:
        """Takes the largest of the ranks' `check_values`. Further collectives follow only if those call for them."""
        (has_skipped, most, negative_least), position = largest, self.current.position
        if self._has_lanes:  # each rank knows only where its own lanes are
            position = replace(position, stream_state=self._world.cpu_group.largest(position.stream_state))
        elif most != -negative_least:
            require_same_stream(self._loader.source, position, self._world)
        sizes = self._loader.batch
        if more := self._counters.position.more_samples + sizes.samples - sizes.size:
            position = replace(position, more_samples=more)
        self._position, self._skipped = position, 0
        if self._skips and has_skipped:
            failures, samples = self.current.failures, position.real_samples
            self._skipped = self._skips.count("train_data", failures, samples, self._skips.total)

    def commit(self) -> dict[str, int]:
        """Count the step as done. Returns its counts for the log."""
        self._counters.step, self._counters.position = self._counters.step + 1, self._position
        if not self._skips:
            return {"samples": self._position.real_samples}
        self._skips.total += self._skipped
        return {"samples": self._position.real_samples, "skipped_samples": self._skipped}

    def reload(self) -> None:
        """Load the current batch again, cut as `batch.micro` now is."""
        self.close()
        self._load()

    def close(self) -> None:
        """The next batch will be the one after the last step that is done."""
        batches, self._batches = self._batches, None
        if batches:
            batches.close()

    def _load(self) -> None:
        self._batches = self._batches or self._loader.after(self._counters.step, self._counters.position)
        self.current = next(self._batches)
        self._loader.batch.bounds = self.current.bounds


def require_same_stream(source: DataSource, position: Position, world: World) -> None:
    """If a stream has been split by rank, most of its samples would be lost."""
    mine = [position.epoch, position.place, position.checksum or 0]
    bounds = world.error_sync.check(*mine, *(-value for value in mine))
    same_epoch, same_place, same_start = (most == -least for most, least in zip(bounds[:3], bounds[3:], strict=True))
    if not (same_epoch and same_place and same_start):
        problem = (
            "gave the ranks different samples" if same_epoch and same_place else "ended on one rank before another"
        )
        raise InputError(
            f"Task.{source.name} {problem}. Every rank must read the same stream, as samerun deals out its samples.\n"
            "Remove its split by rank, such as split_dataset_by_node; give a WebDataset nodesplitter=None. Seed any "
            "generator of its own. To have each rank read only its part, use samerun.Shards."
        )
