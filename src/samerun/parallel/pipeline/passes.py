"""One micro-batch on one rank: the forward and backward passes of that rank's stages."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samerun.data.batches import MicroBatch, map_tensors
from samerun.engine.step.losses import Terms, split_batch
from samerun.engine.step.passes import Passes, total_of
from samerun.model.root import Root
from samerun.parallel.pipeline.boundary import StageBoundary
from samerun.parallel.pipeline.p2p import Message
from samerun.parallel.pipeline.rng import RngState


@dataclass(frozen=True)
class RankStages:
    """What one rank runs of the chain."""

    layers: dict[int, list[nn.Module]]
    """By stage, in order."""
    roots: dict[int, Root]
    last_stage: int
    """Of the whole chain."""
    device: torch.device
    calls_criterion: bool
    """Whether the last layer gives the model's output, not yet the loss."""
    widens_output: bool
    """Under `parallel.param_dtype`, the criterion still gets fp32."""


class StagePasses:
    """Each pass takes the message from the stage before it, if any, and gives the one for the stage after it."""

    def __init__(self, part: RankStages, passes: Passes, micro: MicroBatch) -> None:
        self.micro = micro
        self.terms: Terms = {}
        self._part, self._passes, self._objective = part, passes, passes.objective
        self._batch: Any = None
        self._graphs: dict[int, tuple[Tensor, StageBoundary]] = {}
        self._second_halves: dict[int, Callable[[], None] | None] = {}

    def forward(self, stage: int, arrived: Message | None) -> Message | None:
        part, boundary, leaving = self._part, StageBoundary(self._part.device), None
        if stage == min(part.layers):
            self._batch = self._objective.place(self.micro)
            self._objective.notify("before_forward", self.micro, batch=self._batch)

        def work() -> Tensor:
            nonlocal leaving
            objective, hidden = self._objective, None
            # After a trial has failed on one stage, the next gets nothing, and fails too.
            tolerating = nullcontext() if objective.readings is None else objective.tolerating()
            with tolerating, objective.drawing(self.micro), objective.autocast(), objective.watching(self.micro):
                value = self._resume(boundary.enter(arrived) if arrived else None)
                for layer in part.layers[stage]:
                    value = objective.call_loss(layer, value, self._batch)
                if stage == part.last_stage:
                    self.terms = self._finish(value)
                hidden = value
            if stage == part.last_stage:
                return total_of(self.terms)
            leaving = Message.of((hidden, self._objective.seeder.calls, RngState.now(part.device)))
            return boundary.leave(leaving)

        with self._passes.buffers.during(self.micro) if self.micro.step is not None else nullcontext():
            self._graphs[stage] = part.roots[stage](work), boundary
        if stage == part.last_stage:
            self._passes.count(self.micro, self.terms)
        if stage == max(part.layers):
            self._batch = None
        return leaving

    def backward(self, stage: int, arrived: Message | None, whole: Callable[[Tensor], None] | None) -> Message:
        """`whole` runs a backward pass. Without it, the weights' gradients are left to `backward_to_weights`."""
        scalar, boundary = self._graphs.pop(stage)
        if arrived:
            boundary.output_gradients[:], self.terms = arrived.open()
        if stage == max(self._part.layers):
            self._objective.notify("before_backward", self.micro, terms=self.terms)
        if not arrived:
            scalar = self._passes.scaled(scalar, self.micro)
        # Not so for a frozen first stage, or when the loss used none of this stage's outputs.
        has_gradient = not arrived or any(gradient is not None for gradient in boundary.output_gradients)
        with self._objective.drawing(self.micro):
            if has_gradient and whole:
                whole(scalar)
            elif has_gradient and scalar.requires_grad:
                self._second_halves[stage] = boundary.backward_to_inputs(scalar)
        self.terms = map_tensors(Tensor.detach, self.terms)
        if whole:
            self._end_backward(stage)
        # The terms go along for the hooks of the other ranks.
        return Message.of((boundary.input_gradients, self.terms))

    def backward_to_weights(self, stage: int) -> None:
        if second_half := self._second_halves.pop(stage, None):
            with self._objective.drawing(self.micro):
                second_half()
        self._end_backward(stage)

    def _resume(self, arrived: Message | None) -> Any:
        """The hidden state, with the generators as one process would have them at this point of the forward."""
        if arrived is None:
            self._objective.seeder.begin(self._objective.key_of(self.micro))
            return None
        hidden, calls, rng_state = arrived.open()
        self._objective.seeder.resume(self._objective.key_of(self.micro), calls)
        rng_state.restore(self._part.device)
        return hidden

    def _finish(self, result: Any) -> Terms:
        objective, batch = self._objective, self._batch
        if not self._part.calls_criterion:
            return objective.finish(self.micro, batch, None, None, lambda _output, _target: result)
        assert objective.criterion is not None
        if self._part.widens_output:
            result = map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, result)
        return objective.finish(self.micro, batch, result, split_batch(batch)[2], objective.criterion)

    def _end_backward(self, stage: int) -> None:
        if stage == min(self._part.layers):
            self._objective.notify("after_backward", self.micro, terms=self.terms)
