"""Gives the loop its batches."""

from collections.abc import Generator

from samerun.checkpoint.state import Counters
from samerun.data.batches import StepBatch
from samerun.data.loading import Loader
from samerun.data.watchdog import LoaderStalled


class BatchIterator:
    def __init__(self, loader: Loader, counters: Counters) -> None:
        self._loader, self._counters = loader, counters
        self._batches: Generator[StepBatch] | None = None

    def next(self) -> StepBatch:
        """After `close`, it starts again behind the last step that is done."""
        self._batches = self._batches or self._loader.after(self._counters.step, self._counters.position)
        return next(self._batches)

    def next_unless_stalled(self) -> StepBatch | None:
        """None if a signal has asked for a stop and the batch does not come."""
        try:
            return self.next()
        except LoaderStalled:
            return None

    def close(self) -> None:
        batches, self._batches = self._batches, None
        if batches:
            batches.close()
