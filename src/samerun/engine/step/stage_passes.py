"""One micro-batch on one rank: the forward and backward passes of that rank's stages."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol

from torch import Tensor

from samerun.data.batches import MicroBatch, map_tensors, split_batch
from samerun.device.randomness import RngState
from samerun.engine.step.buffers import BufferUpdates
from samerun.engine.step.losses import Terms, total_of
from samerun.engine.step.objective import Objective
from samerun.parallel.pipeline.boundary import StageBoundary
from samerun.parallel.pipeline.p2p import Message
from samerun.parallel.pipeline.stages import Stages
from samerun.parallel.protocol import Pass


class Passes(Protocol):
    """What is needed here of the class in passes.py."""

    @property
    def objective(self) -> Objective: ...

    @property
    def buffers(self) -> BufferUpdates: ...

    def count(self, micro: MicroBatch, terms: Terms) -> None: ...

    def scaled(self, total: Tensor, micro: MicroBatch) -> Tensor: ...


class StagePasses:
    """Each pass takes the message from the stage before it, if any, and gives the one for the stage after it."""

    def __init__(self, stages: Stages, passes: Passes, micro: MicroBatch) -> None:
        self.micro = micro
        self.terms: Terms = {}
        self._stages, self._passes, self._objective = stages, passes, passes.objective
        self._batch: Any = None
        self._graphs: dict[int, tuple[Tensor, StageBoundary]] = {}
        self._second_halves: dict[int, Callable[[], None] | None] = {}

    def forward(self, stage: int, arrived: Message | None, through: Pass) -> Message | None:
        stages, boundary, leaving = self._stages, StageBoundary(self._stages.device), None
        is_last = stage == len(stages.all) - 1
        if stage == min(stages.mine):
            self._batch = self._objective.place(self.micro)
            self._objective.notify("before_forward", self.micro, batch=self._batch)

        def work() -> Tensor:
            nonlocal leaving
            objective, hidden = self._objective, None
            # After a trial has failed on one stage, the next gets nothing, and fails too.
            tolerating = nullcontext() if objective.readings is None else objective.tolerating()
            with tolerating, objective.per_sample_rng(self.micro), objective.autocast(), objective.watching(self.micro):
                value = self._resume(boundary.enter(arrived) if arrived else None)
                for layer in stages.mine[stage]:
                    value = objective.call_loss(layer, value, self._batch)
                if is_last:
                    self.terms = self._finish(value)
                hidden = value
            if is_last:
                return total_of(self.terms)
            # Each block is seeded by itself, but a cut may fall among the random numbers between two blocks.
            leaving = Message.of((hidden, self._objective.seeder.calls, RngState.now(stages.device)))
            return boundary.leave(leaving)

        with self._passes.buffers.during(self.micro) if self.micro.step is not None else nullcontext():
            self._graphs[stage] = through.forward(work), boundary
        if is_last:
            self._passes.count(self.micro, self.terms)
        if stage == max(stages.mine):
            self._batch = None
        return leaving

    def backward(self, stage: int, arrived: Message | None, whole: Callable[[Tensor | None], None] | None) -> Message:
        """`whole` runs a backward pass. Without it, the weights' gradients are left to `backward_to_weights`."""
        scalar, boundary = self._graphs.pop(stage)
        if arrived:
            boundary.output_gradients[:], self.terms = arrived.open()
        if stage == max(self._stages.mine):
            self._objective.notify("before_backward", self.micro, terms=self.terms)
        if not arrived:
            scalar = self._passes.scaled(scalar, self.micro)
        # Not so for a frozen first stage, or when the loss used none of this stage's outputs.
        has_gradient = not arrived or any(gradient is not None for gradient in boundary.output_gradients)
        with self._objective.per_sample_rng(self.micro):
            if whole:
                whole(scalar if has_gradient else None)
            elif has_gradient and scalar.requires_grad:
                self._second_halves[stage] = boundary.backward_to_inputs(scalar)
        self.terms = map_tensors(Tensor.detach, self.terms)
        if whole:
            self._end_backward(stage)
        # The terms go along for the hooks of the other ranks.
        return Message.of((boundary.input_gradients, self.terms))

    def backward_to_weights(self, stage: int) -> None:
        if second_half := self._second_halves.pop(stage, None):
            with self._objective.per_sample_rng(self.micro):
                second_half()
        self._end_backward(stage)

    def _resume(self, arrived: Message | None) -> Any:
        """The hidden state, with the generators as one process would have them at this point of the forward."""
        if arrived is None:
            self._objective.seeder.begin(self._objective.key_of(self.micro))
            return None
        hidden, calls, rng_state = arrived.open()
        self._objective.seeder.resume(self._objective.key_of(self.micro), calls)
        rng_state.restore(self._stages.device)
        return hidden

    def _finish(self, result: Any) -> Terms:
        objective, batch = self._objective, self._batch
        if not self._stages.calls_criterion:
            return objective.finish(self.micro, batch, None, None, lambda _output, _target: result)
        assert objective.criterion is not None
        if self._stages.widens_output:
            result = map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, result)
        return objective.finish(self.micro, batch, result, split_batch(batch)[2], objective.criterion)

    def _end_backward(self, stage: int) -> None:
        if stage == min(self._stages.mine):
            self._objective.notify("after_backward", self.micro, terms=self.terms)
