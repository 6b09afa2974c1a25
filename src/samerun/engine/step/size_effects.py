"""Finds what makes a run depend on the size of its micro-batches, where the settings say that it does not.

A whole batch that the layout has split must be the run of one process, so it is refused. Under `randomness: sample` the
numbers still have the right distribution, so the user is told that another size would draw others.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from samerun.config.batch import Batch
from samerun.data.batches import MicroBatch
from samerun.device.caveats import warn
from samerun.engine.step.buffers import BufferUpdates
from samerun.errors import listing
from samerun.model.keys import BlockKeys


class SizeEffects:
    def __init__(self, batch: Batch, keys: BlockKeys, buffers: BufferUpdates, rank: int) -> None:
        self._batch, self._keys, self._buffers, self._rank = batch, keys, buffers, rank
        self._reported: set[str] = set()
        self._shapes: dict[int, list[tuple[int, ...]]] = {}
        """Of the first micro-batch of each size."""
        self._is_ragged = False

    @contextmanager
    def watching(self, micro_batches: Sequence[MicroBatch], is_thorough: bool) -> Iterator[None]:
        """Is entered for a phase's passes. `is_thorough` allows the checks that take time."""
        keys, is_split = self._keys, self._batch.follows_layout
        if not (is_split or keys.is_by_sample):
            yield
            return
        for micro in micro_batches if is_thorough else ():
            shapes = micro.shapes()
            self._is_ragged |= self._shapes.setdefault(micro.size, shapes) != shapes
        keys.watches_draws = is_split and is_thorough
        try:
            yield
        finally:
            keys.watches_draws = False
        if keys.has_drawn:
            raise self._batch.refusal_to_split("dropout or other code draws random numbers for each micro-batch")
        if is_split and is_thorough and (names := self._buffers.updated_in_turn()):
            raise self._batch.refusal_to_split(f"the forward updates {listing(names, 4)} for each micro-batch")
        if any(micro.has_drawn for micro in micro_batches):
            self._report("collate draws random numbers", "Draw in the dataset or in the loss, or keep one size.")
        if keys.has_met_numpy:
            self._report("the model or loss draws numbers from numpy.random", "Draw with torch.")
        if self._is_ragged and keys.has_drawn_rows:
            self._report(
                "micro-batches differ in shape, as when each is padded to its longest row, and so do dropout's masks",
                "Pad or pack to one length, turn dropout off, or keep one size.",
            )

    def _report(self, cause: str, remedy: str) -> None:
        if self._batch.follows_layout:
            raise self._batch.refusal_to_split(cause)
        if cause not in self._reported:
            self._reported.add(cause)
            warn(
                self._rank,
                f"Even under randomness: sample, another batch.micro would draw other numbers, as {cause}. {remedy}",
            )
