"""Measures one phase of a step: each parameter's share, each sample's, and the step with some samples replaced."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samerun.data.batches import MicroBatch
from samerun.engine.phases import StepPhase
from samerun.engine.recovery import Rollback
from samerun.engine.run import Run
from samerun.engine.step.reducer import Totals
from samerun.engine.step.whole_batch import WholeBatch
from samerun.hooks.dispatch import Hooks
from samerun.model.batchnorm import batchnorms
from samerun.optim.trainable import Trainable
from samerun.parallel.protocol import PassesCutShort


class Measure(NamedTuple):
    loss: float
    grad_norm: float
    divisor: float = 1.0
    """What the loss is a mean over."""

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss + self.grad_norm)


def norms_of(trainable: Trainable, tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Of whole tensors, from this rank's shards. All ranks call it."""
    squares = torch.zeros(len(trainable.shapes), dtype=torch.float64, device=trainable.device)
    for place, name in enumerate(trainable.shapes):
        if name in tensors and trainable.counts(name):
            squares[place] = torch.linalg.vector_norm(
                tensors[name], dtype=torch.promote_types(tensors[name].dtype, torch.float64)
            ).square()
    return dict(zip(trainable.shapes, trainable.total(squares).sqrt().tolist(), strict=True))


def gradient_norms(phase: StepPhase, totals: Totals) -> dict[str, float]:
    """Those of the mean loss, before any clipping."""
    updater = phase.updater
    divisor = float(totals.divisor) * (1.0 if updater.loss_factor is None else float(updater.loss_factor))
    norms = norms_of(updater.trainable, updater.trainable.gradients())
    return {name: norm / divisor if divisor else 0.0 for name, norm in norms.items()}


class Bench:
    """Runs passes of a phase that leave no trace, on the run's own layout. All ranks make the same calls."""

    def __init__(self, run: Run, hooks: Hooks, phase: StepPhase, micro_batches: Sequence[MicroBatch]) -> None:
        self._run, self._rollback, self._micro_batches = run, Rollback(run, hooks), micro_batches
        self._phase = replace(phase, objective=copy.copy(phase.objective))
        self._step, self._repeats = run.counters.step + 1, 0

    def whole(self, values: Sequence[Any] | None = None) -> Measure:
        """The step as it is, or with these samples for its own."""
        size = self._run.placed.batch_sizes.micro_size
        if values is None:
            return self._measure(self._micro_batches)
        shares = [(one, values[one.index * size : (one.index + 1) * size]) for one in self._micro_batches]
        return self._measure([self._collated(one.index, own, one.is_padding) for one, own in shares])

    def coupled(self) -> list[Measure] | None:
        """After `whole`. Under `Task.batch_loss` a sample has no loss, and its norm is that by its embedding."""
        objective = self._phase.objective
        return [Measure(math.nan, norm) for norm in objective.norms()] if isinstance(objective, WholeBatch) else None

    def alone(self, place: int, value: Any) -> Measure:
        """One sample as the whole batch. BatchNorm uses its running statistics."""
        run, sizes = self._run, self._run.placed.batch_sizes
        self._repeats = self._repeats or (1 if self._takes_one(value) else sizes.micro_size)
        # The other data ranks only take part in the collectives. A pipeline needs a micro-batch for each stage.
        slots = range(min(len(self._micro_batches), run.runtime.dims.pp or 1))
        is_first = run.loader.data_rank.rank == 0
        micro_batches = [self._collated(place, [value] * self._repeats, bool(slot) or not is_first) for slot in slots]
        with self._one_by_one():
            measure = self._measure(micro_batches)
        return measure._replace(divisor=measure.divisor / self._repeats)

    def _takes_one(self, value: Any) -> bool:
        placed = self._run.placed
        if any(norm.running_mean is None for norm in batchnorms(placed.model.module)):
            return False
        if placed.runner.read_apart(self._phase.objective, self._collated(0, [value], True), True)[0] is None:
            placed.layout.recover()
            return False
        return True

    @contextmanager
    def _one_by_one(self) -> Iterator[None]:
        """With a micro-batch for each place, `randomness: sample` gives a sample the draws that it had."""
        sizes = self._run.placed.batch_sizes
        with ExitStack() as undo:
            changes = [(norm, "training", False) for norm in batchnorms(self._run.placed.model.module)]
            for owner, name, value in (*changes, (sizes, "micro_size", 1)):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            yield

    def _collated(self, index: int, values: Sequence[Any], is_padding: bool) -> MicroBatch:
        return self._run.loader.source.micro_batch(self._step, index, copy.deepcopy([*values]), is_padding)

    def _measure(self, micro_batches: Sequence[MicroBatch]) -> Measure:
        placed, phase = self._run.placed, self._phase
        phase.objective.scales, knows_scales = None, False
        while True:
            self._rollback.mark(is_first=True, is_thorough=False)
            try:
                with torch.compiler.set_stance("force_eager"):
                    totals = placed.runner.accumulate(phase, [micro.copy() for micro in micro_batches], False, ())
                if knows_scales or totals.scales is None:
                    norm = math.hypot(*gradient_norms(phase, totals).values())
                    count = float(totals.divisor)
                    return Measure(float(totals.means["loss"]) if count else 0.0, norm, count)
                phase.objective.scales, knows_scales = totals.scales, True
            except PassesCutShort:
                pass
            finally:
                self._rollback.undo()
                placed.layout.end_step()
