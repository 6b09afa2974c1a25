"""The forward and backward pass of one micro-batch, for a layout to call in its own order."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from samerun.data.batches import MicroBatch
from samerun.engine.step.buffers import BufferUpdates
from samerun.engine.step.loss_checks import sparing_gradients
from samerun.engine.step.losses import LazyTotal, Terms
from samerun.engine.step.objective import Objective
from samerun.engine.step.reducer import LossReducer
from samerun.model.root import Work

Wrapper = Callable[[Work], Tensor]
"""What a layout runs a forward through, such as DDP's module."""


def directly(work: Work) -> Tensor:
    return work()


def backward(total: Tensor) -> None:
    if total.requires_grad:  # not so for a micro-batch with nothing to count
        total.backward()


@dataclass(frozen=True)
class Passes:
    module: nn.Module
    objective: Objective
    buffers: BufferUpdates
    reducer: LossReducer | None
    """None on all but one of the ranks that run the same micro-batches."""
    loss_factor: Tensor | None = None
    is_dry_run: bool = False
    """Of micro-batches without weight, to learn whether they fit in memory."""
    watched: Callable[[], Iterable[tuple[str, Tensor]]] | None = None
    """Gives the parameters whose gradients a forward must leave alone."""

    @property
    def kind(self) -> str:
        """The same for all passes that run the same code."""
        modes = torch.is_grad_enabled(), self.module.training
        return f"{type(self.objective).__name__} {self.objective.phase} {modes}"

    def forward(self, micro: MicroBatch, wrapper: Wrapper = directly) -> tuple[Tensor, Terms]:
        """The total to minimise, and all terms."""
        terms: Terms = {}

        def work() -> Tensor:
            with sparing_gradients(self.watched()) if self.watched else nullcontext():
                terms.update(self.objective.terms(self.module, micro))
            return total_of(terms)

        total = wrapper(work)
        self.count(micro, terms)
        return total, terms

    def forward_and_backward(
        self, micro: MicroBatch, wrapper: Wrapper = directly, run_backward: Callable[[Tensor], None] = backward
    ) -> None:
        with self.buffers.during(micro):
            is_plain = wrapper is directly and run_backward is backward and self.loss_factor is None
            if is_plain and not (micro.is_padding or self.watched or self.objective.listener):
                self._without_extras(micro)
                return
            total, terms = self.forward(micro, wrapper)
            self.objective.notify("before_backward", micro, terms=terms)
            with self.objective.drawing(micro):
                run_backward(self.scaled(total, micro))
            self.objective.notify("after_backward", micro, terms=terms)

    def _without_extras(self, micro: MicroBatch) -> None:
        """The same passes in fewer calls and operators, which a small model's speed depends on."""
        self.count(micro, terms := self.objective.terms(self.module, micro))
        with self.objective.drawing(micro):
            if isinstance(terms["loss"], LazyTotal):
                terms["loss"].backward()
            else:
                backward(total_of(terms))

    # For a layout that takes a pass apart

    def count(self, micro: MicroBatch, terms: Terms) -> None:
        if self.reducer and not micro.is_padding:
            self.reducer.add(micro.index, terms)

    def scaled(self, total: Tensor, micro: MicroBatch) -> Tensor:
        total = total * 0.0 if micro.is_padding else total
        return total if self.loss_factor is None else total * self.loss_factor


def total_of(terms: Terms) -> Tensor:
    """An evaluation need not have a loss."""
    return torch.as_tensor(terms["loss"].total if "loss" in terms else 0.0, dtype=torch.float64)
