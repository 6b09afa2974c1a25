"""Runs a step, an evaluation or inference on any layout."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from samerun.data.batches import MicroBatch, map_tensors
from samerun.errors import AnotherRankFailed
from samerun.model.build import Model
from samerun.model.modes import in_eval_mode
from samerun.model.weights import Weights
from samerun.step.buffers import BufferUpdates
from samerun.step.guards import Guards
from samerun.step.objective import Objective
from samerun.step.passes import Passes
from samerun.step.phases import PhaseResult, StepPhase
from samerun.step.reducer import LossReducer, Totals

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
        device: torch.device,
    ) -> None:
        self.instruments: list[Instrument] = []
        self.is_in_passes = False
        self.deferred_error: Exception | None = None
        """A hook's, which is raised after the passes, as the other ranks need this one until then."""
        self._model, self._weights, self._layout, self._device = model, weights, layout, device
        self._reducer, self._buffers, self._guards = reducer, buffers, guards
        self._runs: dict[str, int] = {}

    def accumulate(self, phase: StepPhase, micro_batches: Sequence[MicroBatch]) -> Totals:
        """Run this rank's part of a phase. If it fails, the weights and buffers are as they were."""
        self._runs[phase.name] = self._runs.get(phase.name, 0) + 1
        objective, factor = phase.objective, phase.updater.loss_factor
        self._buffers.begin()
        self._guards.look_at(micro_batches, self._is_thorough(phase))
        self.is_in_passes = True
        try:
            with ExitStack() as stack:
                for instrument in self.instruments:
                    micro_batches = stack.enter_context(instrument(phase, micro_batches))
                with self._guards.watching(self._is_thorough(phase)), self._running(), torch.enable_grad():
                    objective.prepare(self._forward_only, micro_batches, factor)
                    watched = self._guards.reachable if self._is_thorough(phase) else None
                    self._layout.train(replace(self._passes(objective, factor), watched=watched), micro_batches)
            if self.deferred_error:
                raise self.deferred_error
            return self._reducer.finish_step()
        except BaseException as error:
            self._buffers.abandon()
            if self.deferred_error and error is not self.deferred_error and not isinstance(error, AnotherRankFailed):
                raise self.deferred_error from None
            raise
        finally:
            self.is_in_passes, self.deferred_error = False, None

    def rehearse(self, phase: StepPhase, micro_batches: Sequence[MicroBatch]) -> None:
        """Run passes that leave no trace."""
        passes = replace(self._passes(phase.objective.rehearsal(), phase.updater.loss_factor), is_rehearsal=True)
        self.is_in_passes = True
        try:
            with self._running(), torch.enable_grad():
                self._layout.train(passes, micro_batches)
        finally:
            self.is_in_passes = False
        self._layout.end_step()

    def update(self, phase: StepPhase, step: int, totals: Totals) -> PhaseResult:
        if step == phase.first_step:
            phase.updater.require_gradients(totals.count)
        outcome = phase.updater.apply(step, totals.means["loss"], totals.count)
        self._buffers.end(outcome.skipped, self._is_thorough(phase))
        self._layout.end_step()
        for teacher in phase.teachers:
            teacher.follow(step, phase.total_steps, outcome.skipped)
        return PhaseResult(phase.objective.phase, totals.means, outcome)

    def evaluate(self, objective: Objective, micro_batches: Iterable[MicroBatch]) -> dict[str, float]:
        with self._running(), self._evaluating() as undo_buffers:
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
        keys = self._model.keys

        def predict(micro: MicroBatch) -> Any:
            batch = objective.place(micro)
            with objective.drawing(micro), objective.autocast():
                keys.begin(("predict",) if keys.is_by_sample else ("predict", micro.index))
                result = map_tensors(_on_host, function(self._model.module, batch))
            undo_buffers()
            return result

        with self._layout.gathered(), self._evaluating() as undo_buffers, keys.running(self._device):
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
                self._model.keys.forget()
                after_each()

        with torch.no_grad():
            self._layout.evaluate(self._passes(objective), one_by_one())

    def _passes(self, objective: Objective, loss_factor: torch.Tensor | None = None) -> Passes:
        reducer = self._reducer if self._layout.counts_losses and objective.is_scored else None
        return Passes(self._model.module, objective, self._buffers, reducer, loss_factor)

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._reducer.clear()
        self._model.keys.forget()
        with self._model.forwards.installed(), self._model.keys.running(self._device), self._model.compiler.running():
            yield

    @contextmanager
    def _evaluating(self) -> Iterator[Callable[[], None]]:
        # Some modules change their buffers even in eval mode, and evaluating must not change the run.
        with in_eval_mode(self._model.module), torch.no_grad(), self._weights.buffers.spared_each_time() as undo:
            yield undo


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, as it may be a view of a weight."""
    return getattr(tensor, "full_tensor", tensor.detach)().to("cpu", copy=True)
