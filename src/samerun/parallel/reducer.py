"""How a gradient is summed: over micro-batches, and over every rank that holds a copy of its parameter.

A `Backend` such as DDP or FSDP does a part of that during the backward pass, where it overlaps with computing. The
reducer does the rest after the step's last pass, and leaves each sum on its shard.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samerun.data.batches import MicroBatch
from samerun.distributed.buckets import in_buckets
from samerun.distributed.world import World
from samerun.parallel.protocol import PLAIN, Pass, Passes, PassesCutShort
from samerun.tensors.shards import Shard

Gradients = dict[str, Tensor]
Take = Callable[[Mapping[str, Tensor]], None]
"""Takes the gradients off whole parameters."""
Sums = Sequence[tuple[Any, Collection[str]]]
"""Process groups, each with the parameters whose gradients are to be summed over it."""


class Backend:
    """Runs the passes of this rank. This one is plain autograd, and sums nothing between ranks."""

    has_summed_all = False
    """Whether the last passes have left the reducer nothing to do."""
    was_cut_short = False
    """Whether this rank has left one of the last passes unfinished, so that all must be run again."""
    sharded: Collection[str] = ()
    """The parameters whose gradients it sums over the data ranks, with zeros from a rank that has none."""
    used: Collection[str] = ()
    """Those of them that had a real gradient on this rank."""

    def training(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> AbstractContextManager[object]:
        return nullcontext()

    def evaluating(self, passes: Passes) -> AbstractContextManager[object]:
        return nullcontext()

    def new_pass(self, is_last: bool = False, stage: int = 0) -> Pass:
        """`is_last` is for the step's last micro-batch on this rank."""
        return PLAIN

    def run(self, passes: Passes, micro: MicroBatch, is_last: bool) -> None:
        passes.forward_and_backward(micro, self.new_pass(is_last))

    def run_forward(self, passes: Passes, micro: MicroBatch) -> None:
        passes.forward(micro, self.new_pass())

    def divert_gradients(self, take: Take) -> None:
        """In place of summing the gradients of `sharded`, give each micro-batch's to `take`."""

    def whole_parameter(self, name: str) -> Tensor | None:
        """Where a backward pass leaves the gradient of one of `sharded`."""
        return None

    def catch_up(self) -> None:
        pass

    def expect_redo(self) -> None:
        """Some rank was cut short."""

    def recover(self) -> None:
        pass

    def gathered(self) -> AbstractContextManager[object]:
        return nullcontext()


class Reducer:
    """Lets autograd add up the micro-batches, and sums between ranks in whatever order the collectives take."""

    def __init__(
        self,
        names: Collection[str],
        parameters: Mapping[str, Tensor],
        shards: Mapping[str, Shard],
        sums: Sums,
        world: World,
    ) -> None:
        """`names` are the trainable parameters of the whole model, and `parameters` those that this rank holds."""
        self._names, self.parameters, self._shards, self._sums, self._world = names, parameters, shards, sums, world
        self._tensors = [*{*parameters.values(), *(shards[name].local for name in parameters if name in shards)}]
        self._is_alone = world.size == 1 and len(self._tensors) == len(parameters)

    def begin_step(self) -> None:
        for tensor in self._tensors:
            tensor.grad = None

    def begin_pass(self, slot: int) -> None:
        """Before the backward pass of this rank's micro-batch at this place."""

    def end_pass(self) -> None:
        pass

    @torch.no_grad()
    def end_step(self, backend: Backend) -> None:
        if backend.has_summed_all or self._is_alone:
            return
        used = self._used_anywhere(backend)
        for name in self.parameters.keys() - set(used):
            self.parameters[name].grad = None  # zeros would let weight decay and momentum move it
        gradients = self._local_sums([name for name in used if name in self._shards])
        for name, gradient in gradients.items():
            local = self._shards[name].local
            if not gradient.is_sparse and gradient.stride() != local.stride():
                gradient = torch.empty_like(local).copy_(gradient)  # fused optimizers pair values by memory order
            local.grad = gradients[name] = gradient
        for group, names in self._sums:
            in_buckets((gradients[name] for name in gradients if name in names), partial(dist.all_reduce, group=group))

    def _used_here(self, backend: Backend) -> set[str]:
        has_gradient = {name for name, tensor in self.parameters.items() if tensor.grad is not None}
        return has_gradient.difference(backend.sharded).union(backend.used)

    def _used_anywhere(self, backend: Backend) -> list[str]:
        """The parameters of this rank for which any rank has a gradient."""
        used = self._used_here(backend)
        is_cut_short, lacks_any = self._world.error_sync.check(backend.was_cut_short, len(used) < len(self.parameters))
        if is_cut_short:
            backend.expect_redo()
            raise PassesCutShort
        if not lacks_any:
            return list(self.parameters)
        flags = self._world.cpu_group.largest([name in used for name in self._names])
        return [name for name, flag in zip(self._names, flags, strict=True) if flag and name in self.parameters]

    def _local_sums(self, names: Collection[str]) -> Gradients:
        """For each shard, what the passes have left of its gradient."""
        gradients = {}
        for name in names:
            parameter: Any = self.parameters[name]
            if (gradient := parameter.grad) is None:
                gradient = no_gradient(self._shards[name].local)
            elif hasattr(gradient, "placements"):
                if gradient.placements != parameter.placements:  # a partial sum, under sequence parallelism
                    gradient = parameter.grad = gradient.redistribute(placements=parameter.placements)
                gradient = gradient.to_local()
            gradients[name] = gradient
        return gradients


def no_gradient(like: Tensor) -> Tensor:
    """Adding -0.0 changes no bit of anything, not even of a zero."""
    return torch.full_like(like, -0.0)
