"""The forward and backward pass of one micro-batch, for a layout to call in its own order."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samerun.data.batches import MicroBatch
from samerun.engine.step.buffers import BufferUpdates
from samerun.engine.step.loss_checks import sparing_gradients
from samerun.engine.step.losses import LazyTotal, Terms, total_of
from samerun.engine.step.objective import Objective
from samerun.engine.step.reducer import LossReducer
from samerun.parallel.protocol import PLAIN, Pass


@dataclass(frozen=True)
class Passes:
    module: nn.Module
    objective: Objective
    buffers: BufferUpdates
    reducer: LossReducer | None
    """None on all but one of the ranks that run the same micro-batches."""
    loss_share: float
    loss_factor: Tensor | None = None
    is_dry_run: bool = False
    """Of micro-batches without weight, to learn whether they fit in memory."""
    may_be_redone: bool = False
    watched: Callable[[], Iterable[tuple[str, Tensor]]] | None = None
    """Gives the parameters whose gradients a forward must leave alone."""

    @property
    def kind(self) -> str:
        """The same for all passes that run the same code."""
        modes = torch.is_grad_enabled(), self.module.training
        return f"{type(self.objective).__name__} {self.objective.phase} {modes}"

    def forward(self, micro: MicroBatch, through: Pass) -> tuple[Tensor, Terms]:
        """The total to minimise, and all terms."""
        terms: Terms = {}

        def work() -> Tensor:
            with sparing_gradients(self.watched()) if self.watched else nullcontext():
                terms.update(self.objective.terms(self.module, micro))
            return total_of(terms)

        total = through.forward(work)
        self.count(micro, terms)
        return total, terms

    def forward_and_backward(self, micro: MicroBatch, through: Pass) -> None:
        with self.buffers.during(micro):
            is_plain = through is PLAIN and self.loss_factor is None and self.loss_share == 1
            if is_plain and not (micro.is_padding or self.watched or self.objective.listener):
                self._without_extras(micro)
                return
            total, terms = self.forward(micro, through)
            self.objective.notify("before_backward", micro, terms=terms)
            with self.objective.per_sample_rng(micro):
                through.backward(self.scaled(total, micro))
            self.objective.notify("after_backward", micro, terms=terms)

    def _without_extras(self, micro: MicroBatch) -> None:
        """The same passes in fewer calls and operators, which a small model's speed depends on."""
        self.count(micro, terms := self.objective.terms(self.module, micro))
        with self.objective.per_sample_rng(micro):
            if isinstance(terms["loss"], LazyTotal):
                terms["loss"].backward()
            else:
                PLAIN.backward(total_of(terms))

    def by_stage(self, stages: Any, micro: MicroBatch) -> Any:
        from samerun.engine.step.stage_passes import StagePasses  # PyTorch's pipelining takes a second to import

        return StagePasses(stages, self, micro)

    def count(self, micro: MicroBatch, terms: Terms) -> None:
        if self.reducer and not micro.is_padding:
            self.reducer.add(micro.index, terms)

    def scaled(self, total: Tensor, micro: MicroBatch) -> Tensor:
        share = 0.0 if micro.is_padding else self.loss_share
        total = total if share == 1 else total * share
        return total if self.loss_factor is None else total * self.loss_factor
