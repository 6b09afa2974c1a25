"""Carries autograd across a cut, so that a stage's backward pass starts from a scalar like any other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samerun.internals.pipelining import backward_to_input
from samerun.parallel.pipeline.p2p import Message

Gradients = list[Tensor | None]
"""One for each tensor of a message that requires one. None where the loss did not use the tensor."""


class StageBoundary:
    """Both ends of one micro-batch's graph on one stage."""

    def __init__(self, device: torch.device) -> None:
        self.input_gradients: Gradients = []
        self.output_gradients: Gradients = []
        self._anchor = torch.empty((), device=device, requires_grad=True)

    def enter(self, message: Message) -> Message:
        """The message with tensors whose gradients will land in `input_gradients`."""
        values = [tensor.detach() for tensor in message.tensors if tensor.requires_grad]
        self.input_gradients = [None] * len(values)
        joined = iter(_Enter.apply(self._anchor, self.input_gradients, values) if values else ())
        return Message(message.frame, [next(joined) if tensor.requires_grad else tensor for tensor in message.tensors])

    def leave(self, message: Message) -> Tensor:
        """A scalar whose backward pass gives the message's tensors the `output_gradients`."""
        outputs = [tensor for tensor in message.tensors if tensor.requires_grad]
        return _Leave.apply(self._anchor.device, self.output_gradients, *outputs)

    def backward_to_inputs(self, scalar: Tensor) -> Callable[[], None] | None:
        """The half of the backward pass that the stage before waits for. Gives the other half, if there is one."""
        return backward_to_input(scalar, self._anchor) if self.input_gradients else scalar.backward


class _Enter(torch.autograd.Function):
    """Its outputs are no leaves, so a stage may start with an operation in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, gradients: Gradients, values: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.gradients, ctx.device = gradients, anchor.device
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.gradients[:] = gradients
        return torch.zeros((), device=ctx.device), None, None  # a split backward pass may insist on the anchor's


class _Leave(torch.autograd.Function):
    """It keeps no output, so each is freed once it has been sent."""

    @staticmethod
    def forward(ctx: Any, device: torch.device, gradients: Gradients, *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros((), device=device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients
