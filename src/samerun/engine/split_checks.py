"""Does the way that a batch is split into micro-batches change the run, where the settings say that it does not?

The loss is checked once in a launch, by engine/halving.py. Random numbers and buffers are watched during the passes.
If the layout has split a whole batch, the run must be that of one process, so any such effect is refused. Under
`randomness: sample` the numbers still have the right distribution, so the user is only warned.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from samerun.checkpoint.checkpointer import Origin
from samerun.data.batches import MicroBatch
from samerun.device.caveats import warn
from samerun.engine.batches import BatchIterator
from samerun.engine.halving import Halving
from samerun.engine.phases import StepPhase
from samerun.engine.run import Run
from samerun.engine.step.runner import Instrument
from samerun.errors import listing


class SplitChecks:
    def __init__(self, run: Run, origin: Origin, batches: BatchIterator) -> None:
        self._run, self._batches, self._batch, self._seeder = run, batches, run.config.batch, run.placed.model.seeder
        self._follows_layout = self._batch.follows_layout
        self._watches = self._follows_layout or (self._seeder.is_per_sample and not run.loader.source.batches)
        stored = origin.manifest["settings"]["batch"] if origin.manifest else {}
        self._was_checked = not origin.has_changes and stored.get("micro") not in (None, stored.get("size"))
        """A loss is checked once in a run. Late in training, an auxiliary loss may have become most of the whole."""
        self._halved: set[str] = set()
        self._reported: set[str] = set()
        self._shapes: dict[int, list[tuple[int, ...]]] = {}
        """Of the first micro-batch of each size."""
        self._is_ragged = False

    def instruments(self, is_thorough: bool) -> list[Instrument]:
        return [partial(self._watching, is_thorough)] if self._watches else []

    def accept(self, phase: StepPhase) -> bool:
        """After a phase's passes. Returns False if they must be run again."""
        if phase.name in self._halved or self._run.placed.batch_sizes.micro_batches == 1:
            return True
        is_accepted = phase.objective.has_old_training or self._check_loss(phase)
        self._halved.add(phase.name)
        return is_accepted

    def _check_loss(self, phase: StepPhase) -> bool:
        run, objective, step = self._run, phase.objective, self._run.counters.step + 1
        error_sync, source = run.runtime.world.error_sync, run.loader.source
        is_scalar, objective.has_counted_loss = map(
            bool, error_sync.check(objective.has_scalar_loss, objective.has_counted_loss)
        )
        # With a Mean, the user states how micro-batches add up. That does not cover a split that they did not ask for.
        if not (is_scalar or (self._follows_layout and not run.task.batch_loss)):
            return True
        loops, halving = objective.counts.sample_loops, Halving(run, objective, step, is_scalar)
        before = {line for line in loops if loops[line]}
        halving.check(refuses=step == phase.first_step or not self._was_checked)
        if not (source.workers or source.is_stream):
            self._batches.close()  # so that the dataset is told its epoch again
        # A sharded forward that has raised may have cost the step its gradients.
        if must_recover := halving.has_failed and not run.placed.layout.ownership.is_whole:
            run.placed.layout.recover()
        has_learned = before != {line for line in loops if loops[line]}
        # Micro-batches of several sizes may have changed the verdict halfway through the step.
        has_learned |= bool(source.batches) and objective.counts.has_assumed_loop
        return not error_sync.check(must_recover or has_learned)[0]

    @contextmanager
    def _watching(
        self, is_thorough: bool, _phase: StepPhase, micro_batches: Sequence[MicroBatch]
    ) -> Iterator[Sequence[MicroBatch]]:
        seeder, is_split = self._seeder, self._follows_layout
        for micro in micro_batches if is_thorough else ():
            shapes = micro.shapes()
            self._is_ragged |= self._shapes.setdefault(micro.size, shapes) != shapes
        seeder.checks_rng_use = is_split and is_thorough
        try:
            yield micro_batches
        finally:
            seeder.checks_rng_use = False
        if seeder.has_used_rng:
            raise self._batch.refusal_to_split("dropout or other code draws random numbers for each micro-batch")
        if is_split and is_thorough and (names := self._run.placed.buffers.updated_in_turn()):
            raise self._batch.refusal_to_split(f"the forward updates {listing(names, 4)} for each micro-batch")
        if any(micro.has_used_rng for micro in micro_batches):
            self._report("collate draws random numbers", "Draw in the dataset or in the loss, or keep one size.")
        if seeder.has_used_numpy:
            self._report("the model or loss draws numbers from numpy.random", "Draw with torch.")
        if seeder.has_uneven_calls and seeder.has_random_rows:
            self._report("the model has dropout, and runs on one document at a time", "Turn it off, or keep one size.")
        elif self._is_ragged and seeder.has_random_rows:
            self._report(
                "micro-batches differ in shape, as when each is padded to its longest row, and so do dropout's masks",
                "Pad or pack to one length, turn dropout off, or keep one size.",
            )

    def _report(self, cause: str, remedy: str) -> None:
        if self._follows_layout:
            raise self._batch.refusal_to_split(cause)
        if cause not in self._reported:
            self._reported.add(cause)
            warn(
                self._run.runtime.world.rank,
                f"Even under randomness: sample, another batch.micro would draw other numbers, as {cause}. {remedy}",
            )
