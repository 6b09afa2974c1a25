"""Runs the model on any layout: a phase's passes, an evaluation, inference, and forwards that leave no trace."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from samerun.data.batches import MicroBatch, map_tensors
from samerun.engine.phases import StepPhase
from samerun.engine.step.buffers import BufferUpdates
from samerun.engine.step.guards import Guards
from samerun.engine.step.losses import Scales, scales_of
from samerun.engine.step.objective import Objective, Reading
from samerun.engine.step.passes import Passes
from samerun.engine.step.reducer import LossReducer, Totals
from samerun.engine.step.trials import mark_state, samples_apart
from samerun.model.build import Model
from samerun.model.step_context import in_eval_mode
from samerun.model.weights import Weights
from samerun.parallel.protocol import Layout
from samerun.tensors.shards import whole_of

T = TypeVar("T")
Instrument = Callable[[StepPhase, Sequence[MicroBatch]], AbstractContextManager[Sequence[MicroBatch]]]
"""A context manager around a phase's passes. It yields the micro-batches, in the order in which to run them."""


class StepRunner:
    def __init__(
        self,
        model: Model,
        weights: Weights,
        layout: Layout,
        reducer: LossReducer,
        buffers: BufferUpdates,
        guards: Guards,
        losses: Iterable[nn.Module],
    ) -> None:
        """`losses` are the modules outside the model that a forward may change."""
        self.is_in_passes = False
        self._model, self._weights, self._layout, self._world = model, weights, layout, reducer.world
        self._reducer, self._buffers, self._guards, self._roots = reducer, buffers, guards, [model.module, *losses]
        self.allowing_collectives = guards.allowing_collectives

    def accumulate(
        self,
        phase: StepPhase,
        micro_batches: Sequence[MicroBatch],
        is_thorough: bool,
        instruments: Sequence[Instrument],
    ) -> Totals:
        """Run this rank's passes of a phase, which leave the summed gradients on the shards.

        `is_thorough` allows the checks that need a GPU sync. It holds at a launch's steps 1, 2, 4, 8 and so on.
        """
        objective, factor, guards = phase.objective, phase.updater.loss_factor, self._guards
        self._reducer.clear()
        guards.check_parameters(is_thorough)
        with ExitStack() as stack:
            for instrument in instruments:
                micro_batches = stack.enter_context(instrument(phase, micro_batches))
            if guards.watches_passes:
                repeat = partial(self._repeat, objective, micro_batches[0])
                stack.enter_context(guards.watching(is_thorough, repeat))
            if not torch.is_grad_enabled():
                stack.enter_context(torch.enable_grad())
            with self._running():
                objective.prepare(partial(self._forward_only, may_be_redone=True), micro_batches, factor)
                watched = guards.reachable if is_thorough else None
                passes = self._passes(objective, loss_factor=factor, watched=watched, may_be_redone=True)
                self._layout.train(passes, micro_batches)
        has_reshaped, *name_hashes = self._world.error_sync.check(
            self._buffers.has_reshaped(), *self._reducer.check_values()
        )
        self._buffers.any_rank_has_reshaped = bool(has_reshaped)
        return self._reducer.finish_step(name_hashes)

    def read_apart(
        self, objective: Objective, micro: MicroBatch, autocasts: bool
    ) -> tuple[Reading | None, set[torch.dtype]]:
        """The loss of a forward that treats each sample by itself and leaves no trace, and the types that it used.

        All ranks give it the same micro-batch. If the forward raises on any, there is no loss.
        """
        trial = objective.trial(autocasts, watches=objective.has_counted_loss)
        with self._state_preserved(), self._running(), samples_apart(self._model.module, trial.counts) as dtypes:
            self._forward_only(trial, [micro])
        everyone = self._gather((trial.readings or [], dtypes))
        readings = [reading for own, _ in everyone for reading in own]
        return None if None in readings else readings[0], set().union(*(own for _, own in everyone))

    def count_ahead(self, objective: Objective, micro_batches: Sequence[MicroBatch]) -> Scales | None:
        """The step's counts must be known before its first backward pass, so its forwards are run ahead."""
        trial = objective.trial()
        with self._state_preserved(), self._running():
            self._forward_only(trial, (micro.as_padding() for micro in micro_batches), may_be_redone=True)
        mine = {
            micro.index: {key: count for key, _, count in reading}
            for micro, reading in zip(micro_batches, trial.readings or (), strict=False)
            if reading and not micro.is_padding
        }
        counts = {index: own for part in self._gather(mine) for index, own in part.items()}
        return scales_of([*counts.values()], self._reducer.batch_sizes)

    def _repeat(self, objective: Objective, micro: MicroBatch, look: Callable[[], T]) -> T:
        """What `look` sees after one more forward of the whole model, on this rank alone. It leaves no trace."""
        with self._state_preserved(), self._running(), samples_apart(self._model.module), torch.enable_grad():
            objective.stand_alone(self._model.module, micro.as_padding())
            return look()

    def mark_state(self) -> Callable[[], None]:
        """Returns a function that undoes all that later forwards do to the model and the losses."""
        return mark_state(self._roots, self._model.attributes)

    @contextmanager
    def _state_preserved(self) -> Iterator[None]:
        undo = self.mark_state()
        try:
            yield
        finally:
            undo()

    def _gather(self, mine: T) -> list[T]:
        self._world.error_sync.check()  # where a rank that has run out of memory meets the others
        return self._world.cpu_group.gather(mine)

    def dry_run(self, phase: StepPhase, micro_batches: Sequence[MicroBatch]) -> None:
        """Run passes that leave no trace."""
        passes = self._passes(phase.objective.for_dry_run(), loss_factor=phase.updater.loss_factor, is_dry_run=True)
        with self._state_preserved(), self._running(), torch.enable_grad():
            self._layout.train(passes, micro_batches)
        self._layout.end_step()

    def evaluate(
        self, objective: Objective, micro_batches: Iterable[MicroBatch], is_dry_run: bool = False
    ) -> dict[str, float]:
        self._reducer.clear(is_dry_run)
        with self._guards.watching_evaluation(), self._running(is_training=False), self._evaluating() as undo_buffers:
            # Else a score would depend on which micro-batches a rank has run before.
            objective.evaluate(partial(self._forward_only, after_each=undo_buffers), micro_batches)
        self._model.seeder.begin(("metrics",), is_whole_batch=True)  # for one that samples, as a bootstrap does
        return self._reducer.finish_evaluation()

    @contextmanager
    def inference(self, objective: Objective) -> Iterator[nn.Module]:
        """The user's model, in eval mode and ready to be called in any way."""
        with self._layout.gathered(), self._evaluating(), objective.autocast():
            try:
                yield self._model.module
            finally:
                torch.clear_autocast_cache()  # inside a loss, its copies without gradients would be used again

    @contextmanager
    def predicting(
        self, objective: Objective, function: Callable[[Any, Any], Any]
    ) -> Iterator[Callable[[MicroBatch], Any]]:
        """With whole weights, as a function that generates calls the model more often on one rank than on another."""
        seeder = self._model.seeder

        def predict(micro: MicroBatch) -> Any:
            batch = objective.place(micro)
            with objective.per_sample_rng(micro), objective.autocast():
                seeder.begin(("predict",) if seeder.is_per_sample else ("predict", micro.index))
                result = map_tensors(_on_host, function(self._model.module, batch))
            undo_buffers()
            return result

        with self._layout.gathered(), self._evaluating() as undo_buffers, seeder.running(self._world.device):
            yield predict

    def _forward_only(
        self,
        objective: Objective,
        micro_batches: Iterable[MicroBatch],
        after_each: Callable[[], None] = lambda: None,
        may_be_redone: bool = False,
    ) -> None:
        def one_by_one() -> Iterator[MicroBatch]:
            for micro in micro_batches:
                yield micro
                self._model.seeder.forget()
                after_each()

        with torch.no_grad():
            self._layout.evaluate(self._passes(objective, may_be_redone=may_be_redone), one_by_one())

    def _passes(self, objective: Objective, **options: Any) -> Passes:
        reducer = self._reducer if self._layout.counts_losses and objective.is_scored else None
        return Passes(self._model.module, objective, self._buffers, reducer, self._layout.loss_share, **options)

    @contextmanager
    def _running(self, is_training: bool = True) -> Iterator[None]:
        model, self.is_in_passes = self._model, is_training
        model.seeder.forget()
        try:
            with model.forwards.installed(), model.seeder.running(self._world.device), model.compiler.running():
                yield
        finally:
            self.is_in_passes = False

    @contextmanager
    def _evaluating(self) -> Iterator[Callable[[], None]]:
        # Some modules change their buffers even in eval mode, and evaluating must not change the run.
        with (
            in_eval_mode(self._model.module),
            torch.no_grad(),
            self._weights.buffers.preserved() as undo,
        ):
            yield undo


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, as it may be a view of a weight."""
    return whole_of(tensor.detach()).to("cpu", copy=True)
