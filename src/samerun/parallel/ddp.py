"""`ddp=N`: every rank has the whole model and a share of the batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from samerun.data.batches import MicroBatch
from samerun.distributed.buckets import in_buckets
from samerun.distributed.world import World
from samerun.engine.step.passes import Passes
from samerun.errors import InputError
from samerun.model import agreement
from samerun.model.build import Model
from samerun.model.root import Work
from samerun.optim.trainable import Trainable
from samerun.parallel.protocol import Context
from samerun.parallel.single import Single


class DataParallel(Single):
    def __init__(self, model: Model, context: Context) -> None:
        super().__init__(model, context)
        self._world = context.world
        self._sums_late: dict[str, bool] = {}
        """For each kind of pass, whether its gradients are summed after the backward pass, and not during it."""
        self._is_static = context.parallel.static_graph
        self._is_primed = not self._is_static
        self._anchored = _Anchored(model.module, context.world.device)
        self._ddp = DistributedDataParallel(
            self._anchored,
            process_group=context.world.group,
            gradient_as_bucket_view=True,
            static_graph=self._is_static,
            # This also stops DDP from rebuilding its buckets after the first step. That changes the order
            # of sums, so a resumed run's first step would differ from the unbroken one's.
            find_unused_parameters=not self._is_static,
        )
        self._ddp.broadcast_buffers = False  # only now, so that the ranks start from the first one's
        self._ddp.register_comm_hook(context.world.group, _sum_bucket)

    def train(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> None:
        # With a static graph, DDP records one pass and orders its buckets by the next. Neither may be real:
        # the first fails under `no_sync`, and both sum in another order than all later ones.
        for _ in range(0 if self._is_primed else 2):
            self.ownership.clear_gradients()
            passes.forward_and_backward(micro_batches[0].as_padding(), self._ddp)
        self._is_primed = True
        self.ownership.clear_gradients()
        if not self._is_static:
            self._anchored.mark_used()
        if self._is_static or passes.kind in self._sums_late:
            self._run(passes, micro_batches, lambda _total: self._world.error_sync.check())
        else:
            self._run(passes, micro_batches, partial(self._look_for_reentrance, passes.kind))

    def _run(self, passes: Passes, micro_batches: Sequence[MicroBatch], inspect: Callable[[Tensor], object]) -> None:
        """`inspect` gets the last total, and votes: in that backward pass the ranks would wait for a failed one."""
        for micro in micro_batches:
            is_last = micro is micro_batches[-1]
            self._anchored.inspect = inspect if is_last else None
            with nullcontext() if is_last and not self._sums_late.get(passes.kind) else self._ddp.no_sync():
                try:
                    passes.forward_and_backward(micro, self._ddp)
                except RuntimeError as error:
                    if "ready only once" not in str(error):
                        raise
                    raise InputError(
                        "A parameter got a second gradient in one backward pass, after DDP had taken the first.\n"
                        "Call torch.utils.checkpoint with use_reentrant=False, or use fsdp."
                    ) from error
        self._ddp.require_backward_grad_sync, self._anchored.inspect = True, None  # which refers back to this
        if self._sums_late.get(passes.kind):
            _sum_gradients(self.trainable, self._world)

    def _look_for_reentrance(self, kind: str, total: Tensor) -> None:
        """A reentrant checkpoint hides its parameters from DDP, which would send their gradients too early."""
        self._sums_late[kind] = bool(self._world.error_sync.check(_may_reenter(total, self.trainable))[0])
        self._ddp.require_backward_grad_sync = not self._sums_late[kind]


class SummedAfterwards(Single):
    """No rank waits for another in a pass, so any pass may fail and be redone. DDP sums during the last."""

    def __init__(self, model: Model, context: Context) -> None:
        super().__init__(model, context)
        self._world = context.world
        agreement.take_first_ranks(model.module, model.catalog.entries, context.world.cpu_group)

    def train(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> None:
        super().train(passes, micro_batches)
        self._world.error_sync.check()
        if not passes.is_dry_run:
            _sum_gradients(self.trainable, self._world)


def _sum_gradients(trainable: Trainable, world: World) -> None:
    tensors = [shard.local for shard in trainable.held.values()]
    flags = world.cpu_group.largest([tensor.grad is not None for tensor in tensors])
    gradients = []
    for tensor in compress(tensors, flags):
        tensor.grad = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
        gradients.append(tensor.grad)
    in_buckets(gradients, world.sum)


def _may_reenter(total: Tensor, trainable: Trainable) -> bool:
    """Whether the graph has a checkpoint, or else a function of the user's and not all parameters."""
    waiting: list[Any] = [total.grad_fn]
    nodes = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    functions = [node for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)]
    names = {type(node).__name__ for node in functions} - {"CompiledFunctionBackward", "_CarryBackward"}
    reached = {node.variable for node in nodes if hasattr(node, "variable")}
    has_hidden = any(shard.local not in reached for shard in trainable.held.values())
    return any(has_hidden or "Checkpoint" in name for name in names)


class _Anchored(nn.Module):
    """DDP reduces only during a backward pass, so a total that has no gradient is given one."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.anchor = nn.Parameter(torch.zeros((), device=device, dtype=next(model.parameters()).real.dtype))
        self.inspect: Callable[[Tensor], object] | None = None

    def forward(self, work: Work) -> Tensor:
        total = work()
        if self.inspect:
            self.inspect(total)
        return total if total.requires_grad else total + self.anchor

    def mark_used(self) -> None:
        """Else DDP would wait for the device, to learn whether other ranks used the anchor.

        Using it in every pass would do too, but DDP then warns that it never finds a parameter unused.
        """
        self.anchor.grad = None
        self.anchor.backward()


def _sum_bucket(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    # DDP's default is the mean over ranks, but the sum is divided by the step's count.
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])
