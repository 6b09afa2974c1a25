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
from samerun.model.random.seeder import BlockSeeder


class SizeEffects:
    def __init__(self, batch: Batch, seeder: BlockSeeder, buffers: BufferUpdates, rank: int) -> None:
        self._batch, self._seeder, self._buffers, self._rank = batch, seeder, buffers, rank
        self._reported: set[str] = set()
        self._shapes: dict[int, list[tuple[int, ...]]] = {}
        """Of the first micro-batch of each size."""
        self._is_ragged = False

    @contextmanager
    def watching(self, micro_batches: Sequence[MicroBatch], is_thorough: bool) -> Iterator[None]:
        """Is entered for a phase's passes. `is_thorough` allows the checks that take time."""
        seeder, is_split = self._seeder, self._batch.follows_layout
        if not (is_split or seeder.is_per_sample):
            yield
            return
        for micro in micro_batches if is_thorough else ():
            shapes = micro.shapes()
            self._is_ragged |= self._shapes.setdefault(micro.size, shapes) != shapes
        seeder.checks_rng_use = is_split and is_thorough
        try:
            yield
        finally:
            seeder.checks_rng_use = False
        if seeder.has_used_rng:
            raise self._batch.refusal_to_split("dropout or other code draws random numbers for each micro-batch")
        if is_split and is_thorough and (names := self._buffers.updated_in_turn()):
            raise self._batch.refusal_to_split(f"the forward updates {listing(names, 4)} for each micro-batch")
        if any(micro.has_used_rng for micro in micro_batches):
            self._report("collate draws random numbers", "Draw in the dataset or in the loss, or keep one size.")
        if seeder.has_used_numpy:
            self._report("the model or loss draws numbers from numpy.random", "Draw with torch.")
        if self._is_ragged and seeder.has_random_rows:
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
