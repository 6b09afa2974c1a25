"""Measures one phase of a step: each parameter's share, each sample's, and the step with some samples replaced."""

import copy
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from samerun.data.batches import MicroBatch
from samerun.engine.phases import StepPhase
from samerun.engine.rollback import Rollback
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
        sizes = run.placed.batch_sizes
        self._bounds = sizes.bounds or range(0, sizes.size + 1, sizes.micro_size)
        norms = batchnorms(run.placed.model.module)
        self._norms = [norm for norm in norms if norm.training and norm.running_mean is not None]
        self._statistics: dict[nn.Module, Tensor] = {}
        self._statistics_of = -1
        self.couples_samples = any(norm.training for norm in norms) or isinstance(phase.objective, WholeBatch)

    def whole(self, values: Sequence[Any] | None = None) -> Measure:
        """The step as it is, or with these samples for its own."""
        if values is None:
            return self._measure(self._micro_batches)
        shares = [(one, values[slice(*self._bounds[one.index : one.index + 2])]) for one in self._micro_batches]
        return self._measure([self._collated(one.index, own, one.is_padding) for one, own in shares])

    def by_embeddings(self) -> list[Measure] | None:
        """After `whole`. Under `Task.batch_loss` a sample has no loss, and its norm is that by its embedding."""
        objective = self._phase.objective
        return [Measure(math.nan, norm) for norm in objective.norms()] if isinstance(objective, WholeBatch) else None

    def alone(self, values: Sequence[Any], place: int, value: Any) -> Measure:
        """`value` as the whole batch, at this place among the step's `values`.

        BatchNorm has the statistics of that place's micro-batch, as constants, so that the loss is the one it had.
        """
        index = bisect_right(self._bounds, place) - 1
        start, end = self._bounds[index : index + 2]
        self._repeats = self._repeats or (1 if self._takes_one(value) else max(2, end - start))
        if self._norms and self._statistics_of != index:
            self._statistics, self._statistics_of = {}, index
            self._on_first_rank(index, values[start:end], {})
        # With a micro-batch for each place, `randomness: sample` gives a sample the draws that it had.
        measure = self._on_first_rank(
            place, [value] * self._repeats, {"size": len(values), "micro_size": 1, "bounds": ()}
        )
        return measure._replace(divisor=measure.divisor / self._repeats)

    def _on_first_rank(self, index: int, values: Sequence[Any], sizes: Mapping[str, Any]) -> Measure:
        """The other data ranks only take part in the collectives. A pipeline needs a micro-batch for each stage."""
        run, is_first = self._run, self._run.loader.data_rank.rank == 0
        slots = range(min(len(self._micro_batches), run.runtime.dims.pp or 1))
        with ExitStack() as undo:
            changes: list[tuple[Any, str, Any]] = [(norm, "training", False) for norm in self._norms]
            changes += [(run.placed.batch_sizes, name, value) for name, value in sizes.items()]
            for owner, name, value in changes:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            for norm in self._norms:
                undo.enter_context(norm.register_forward_pre_hook(self._set_statistics))
            return self._measure([self._collated(index, values, bool(slot) or not is_first) for slot in slots])

    def _set_statistics(self, norm: Any, inputs: tuple[Tensor, ...]) -> None:
        if norm not in self._statistics:
            channels = inputs[0].detach().transpose(0, 1).flatten(1).to(norm.running_mean.dtype)
            self._statistics[norm] = torch.stack(torch.var_mean(channels, 1, correction=0))
        if (own := self._statistics[norm]).isfinite().all():  # else one sample's NaN would be that of all
            norm.running_var.data.copy_(own[0])
            norm.running_mean.data.copy_(own[1])

    def _takes_one(self, value: Any) -> bool:
        placed = self._run.placed
        if any(norm.running_mean is None for norm in batchnorms(placed.model.module)):
            return False
        if placed.runner.read_apart(self._phase.objective, self._collated(0, [value], True), True)[0] is None:
            placed.layout.recover()
            return False
        return True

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
