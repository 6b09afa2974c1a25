"""Runs a step, an evaluation or inference on any layout."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import nn

from samerun.data.batches import MicroBatch, map_tensors
from samerun.engine.step.buffers import BufferUpdates
from samerun.engine.step.guards import Guards
from samerun.engine.step.losses import Shares, shares_of
from samerun.engine.step.objective import Objective, Reading
from samerun.engine.step.passes import Passes
from samerun.engine.step.phases import PhaseResult, StepPhase
from samerun.engine.step.reducer import LossReducer, Totals
from samerun.engine.step.size_effects import SizeEffects
from samerun.engine.step.trials import mark_state, samples_apart
from samerun.errors import AnotherRankFailed
from samerun.model.build import Model
from samerun.model.step_context import in_eval_mode
from samerun.model.weights import Weights

T = TypeVar("T")
Instrument = Callable[[StepPhase, Sequence[MicroBatch]], AbstractContextManager[Sequence[MicroBatch]]]
"""Watches a phase's passes from around them. It gives the micro-batches back, in the order in which to run them."""


class Executor(Protocol):
    """A layout's part in running a step. It gets all micro-batches at once, as a pipeline interleaves them."""

    @property
    def counts_losses(self) -> bool:
        """Of the ranks that run the same micro-batches, just one does."""

    def train(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> None:
        """Leave the gradients of these passes alone, summed over all ranks, on the trainable shards."""

    def recover(self) -> bool:
        """Forget a rehearsal that has failed on all ranks. Tells whether that could be done."""

    def end_step(self) -> None:
        """An update has been applied to the shards, or skipped."""

    def evaluate(self, passes: Passes, micro_batches: Iterable[MicroBatch]) -> None: ...

    def gathered(self) -> AbstractContextManager[object]:
        """With all weights whole, so that each rank can call any part of the model without the others."""

    def editing(self) -> AbstractContextManager[object]:
        """While the user's hooks run between steps. What they do to a parameter reaches its shards, or is refused."""


class StepRunner:
    def __init__(
        self,
        model: Model,
        weights: Weights,
        layout: Executor,
        reducer: LossReducer,
        buffers: BufferUpdates,
        guards: Guards,
        size_effects: SizeEffects,
        device: torch.device,
    ) -> None:
        self.instruments: list[Instrument] = []
        self.is_in_passes = False
        self.deferred_error: Exception | None = None
        """A hook's, which is raised after the passes, as the other ranks need this one until then."""
        self._model, self._weights, self._layout, self._device = model, weights, layout, device
        self._reducer, self._buffers, self._guards, self._size_effects = reducer, buffers, guards, size_effects
        self.allowing_collectives = guards.allowing_collectives
        self._runs: dict[str, int] = {}
        self._counting_first: set[str] = set()
        """The phases whose loss has several counts, which differ between micro-batches."""
        self._is_recounted = False

    def has_run(self, phase: StepPhase) -> bool:
        """In this launch."""
        return phase.name in self._runs

    def accumulate(
        self, phase: StepPhase, micro_batches: Sequence[MicroBatch], approve: Callable[[], bool] = lambda: True
    ) -> Totals | None:
        """Run this rank's part of a phase. If it fails, the weights and buffers are as they were.

        So they are if it gives None, and is to be run again on the same samples: when the passes have had the wrong
        shares, or `approve`, which is called after them, says no.
        """
        objective, factor = phase.objective, phase.updater.loss_factor
        undo_state = None if self.has_run(phase) else self._mark_state(objective)
        self._runs[phase.name] = self._runs.get(phase.name, 0) + 1
        is_thorough, is_recounted, self._is_recounted = self._is_thorough(phase), self._is_recounted, False
        self._buffers.begin()
        self.is_in_passes = True
        try:
            if phase.name in self._counting_first and not is_recounted:
                objective.shares = self._foresee_shares(objective, micro_batches)
            repeat = partial(self._repeat, objective, micro_batches[0])
            with self._size_effects.watching(micro_batches, is_thorough), ExitStack() as stack:
                for instrument in self.instruments:
                    micro_batches = stack.enter_context(instrument(phase, micro_batches))
                guarding = self._guards.watching(is_thorough, objective.has_old_training, repeat)
                with guarding, self._running(), torch.enable_grad():
                    objective.prepare(self._forward_only, micro_batches, factor)
                    watched = self._guards.reachable if is_thorough else None
                    self._layout.train(replace(self._passes(objective, factor), watched=watched), micro_batches)
            if self.deferred_error:
                raise self.deferred_error
            totals = self._reducer.finish_step()
            if not approve():
                objective.shares = None
            elif totals.shares == objective.shares or is_recounted:
                return totals
            else:
                objective.shares, self._is_recounted = totals.shares, True
                self._counting_first.add(phase.name)
            self._buffers.abandon()
            self._runs[phase.name] -= 1
            if undo_state:
                undo_state()
                del self._runs[phase.name]
            self._layout.end_step()
            return None
        except BaseException as error:
            self._buffers.abandon()
            if self.deferred_error and error is not self.deferred_error and not isinstance(error, AnotherRankFailed):
                raise self.deferred_error from None
            raise
        finally:
            self.is_in_passes, self.deferred_error = False, None

    def read_apart(
        self, objective: Objective, micro: MicroBatch, autocasts: bool
    ) -> tuple[Reading | None, set[torch.dtype]]:
        """The loss of a forward that treats each sample by itself and leaves no trace, and the types that it used.

        All ranks give it the same micro-batch. If the forward raises on any, there is no loss.
        """
        trial = objective.trial(autocasts, watches=objective.has_counted_loss)
        with self._state_kept(objective), self._running(), samples_apart(self._model.module, trial.counts) as dtypes:
            self._forward_only(trial, [micro])
        everyone = self._gather((trial.readings or [], dtypes))
        readings = [reading for own, _ in everyone for reading in own]
        return None if None in readings else readings[0], set().union(*(own for _, own in everyone))

    def _foresee_shares(self, objective: Objective, micro_batches: Sequence[MicroBatch]) -> Shares | None:
        """The step's counts must be known before its first backward pass, so its forwards are run ahead."""
        trial = objective.trial()
        with self._state_kept(objective), self._running():
            self._forward_only(trial, (micro.as_padding() for micro in micro_batches))
        mine = {
            micro.index: {key: count for key, _, count in reading}
            for micro, reading in zip(micro_batches, trial.readings or (), strict=False)
            if reading and not micro.is_padding
        }
        counts = {index: own for part in self._gather(mine) for index, own in part.items()}
        return shares_of([*counts.values()], self._reducer.samples)

    def _repeat(self, objective: Objective, micro: MicroBatch, look: Callable[[], T]) -> T:
        """What `look` sees after one more forward of the whole model, on this rank alone. It leaves no trace."""
        with self._state_kept(objective), self._model_running(), samples_apart(self._model.module), torch.enable_grad():
            objective.stand_alone(self._model.module, micro.as_padding())
            return look()

    @contextmanager
    def _state_kept(self, objective: Objective) -> Iterator[None]:
        """Undoes what the forwards inside it do to buffers and attributes."""
        undo_state = self._mark_state(objective)
        try:
            yield
        finally:
            undo_state()

    def _mark_state(self, objective: Objective) -> Callable[[], None]:
        undo_modules = mark_state([self._model.module, *objective.modules])
        undo_attributes = self._weights.buffers.attributes.mark()  # which also knows arrays and nested containers

        def undo() -> None:
            undo_attributes()
            undo_modules()

        return undo

    def _gather(self, mine: T) -> list[T]:
        self._reducer.world.error_sync.check()  # which a rank that has failed would come to
        return self._reducer.world.cpu_group.gather(mine)

    def recover(self) -> None:
        """After a forward of `read_apart` has raised. The step's gradients may be gone then."""
        self._layout.recover()

    def dry_run(self, phase: StepPhase, micro_batches: Sequence[MicroBatch]) -> None:
        """Run passes that leave no trace."""
        passes = replace(self._passes(phase.objective.for_dry_run(), phase.updater.loss_factor), is_dry_run=True)
        self.is_in_passes = True
        try:
            with self._running(), torch.enable_grad():
                self._layout.train(passes, micro_batches)
        finally:
            self.is_in_passes = False
        self._layout.end_step()

    def update(self, phase: StepPhase, step: int, totals: Totals, after_clip: Callable[[], None]) -> PhaseResult:
        """`after_clip` is called only if there is a `Task.clip`: after it, and before any weight changes."""
        try:
            if step == phase.first_step:
                phase.updater.require_gradients(totals.count)
            outcome = phase.updater.apply(step, totals.means["loss"], totals.count, after_clip)
        except BaseException:
            self._buffers.abandon()
            raise
        self._buffers.end(outcome.skipped, self._is_thorough(phase))
        self._layout.end_step()
        for teacher in phase.teachers:
            teacher.follow(step, phase.total_steps, outcome.skipped)
        return PhaseResult(phase.objective.phase, totals.means, outcome)

    def evaluate(self, objective: Objective, micro_batches: Iterable[MicroBatch]) -> dict[str, float]:
        guarding = self._guards.refusing_collectives(objective.has_old_defaults)
        with guarding, self._running(), self._evaluating() as undo_buffers:
            # Else a score would depend on which micro-batches a rank has run before.
            objective.evaluate(partial(self._forward_only, after_each=undo_buffers), micro_batches)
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
            with objective.drawing(micro), objective.autocast():
                seeder.begin(("predict",) if seeder.is_per_sample else ("predict", micro.index))
                result = map_tensors(_on_host, function(self._model.module, batch))
            undo_buffers()
            return result

        with self._layout.gathered(), self._evaluating() as undo_buffers, seeder.running(self._device):
            yield predict

    def _is_thorough(self, phase: StepPhase) -> bool:
        """Checks that wait for the device are made at a launch's steps 1, 2, 4, 8 and so on."""
        return self._runs[phase.name].bit_count() == 1

    def _forward_only(
        self, objective: Objective, micro_batches: Iterable[MicroBatch], after_each: Callable[[], None] = lambda: None
    ) -> None:
        def one_by_one() -> Iterator[MicroBatch]:
            for micro in micro_batches:
                yield micro
                self._model.seeder.forget()
                after_each()

        with torch.no_grad():
            self._layout.evaluate(self._passes(objective), one_by_one())

    def _passes(self, objective: Objective, loss_factor: torch.Tensor | None = None) -> Passes:
        reducer = self._reducer if self._layout.counts_losses and objective.is_scored else None
        return Passes(self._model.module, objective, self._buffers, reducer, loss_factor)

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._reducer.clear()
        with self._model_running():
            yield

    @contextmanager
    def _model_running(self) -> Iterator[None]:
        self._model.seeder.forget()
        with self._model.forwards.installed(), self._model.seeder.running(self._device), self._model.compiler.running():
            yield

    @contextmanager
    def _evaluating(self) -> Iterator[Callable[[], None]]:
        # Some modules change their buffers even in eval mode, and evaluating must not change the run.
        with (
            in_eval_mode(self._model.module),
            torch.no_grad(),
            self._weights.buffers.preserved_across_forwards() as undo,
        ):
            yield undo


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, as it may be a view of a weight."""
    return getattr(tensor, "full_tensor", tensor.detach)().to("cpu", copy=True)
