"""DDP as the backend where every rank has the whole model: it sums the gradients during the last backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from samerun.data.batches import MicroBatch
from samerun.errors import InputError
from samerun.parallel.protocol import Context, Pass, Passes, Work
from samerun.parallel.reducer import Backend


class Ddp(Backend):
    def __init__(self, model: nn.Module, context: Context, may_be_static: bool) -> None:
        """A graph cannot be static if the passes use different parameters, as phases and whole-batch losses do."""
        self._world, self._trainable = context.world, [p for p in model.parameters() if p.requires_grad]
        self._is_static = context.parallel.static_graph and may_be_static
        self._is_primed = not self._is_static
        self._overlaps: dict[str, bool] = {}
        """For each kind of pass, whether DDP can sum its gradients. Otherwise the reducer does, afterwards."""
        self._root = _Root(model, context.world.device)
        self._ddp = DistributedDataParallel(
            self._root,
            process_group=context.world.group,
            gradient_as_bucket_view=True,
            static_graph=self._is_static,
            # This also stops DDP from rebuilding its buckets after the first step. That changes the order
            # of sums, so a resumed run's first step would differ from the unbroken one's.
            find_unused_parameters=not self._is_static,
        )
        self._ddp.broadcast_buffers = False  # only now, so that the ranks start from the first one's
        self._ddp.register_comm_hook(context.world.group, _sum_bucket)

    @contextmanager
    def training(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> Iterator[None]:
        # With a static graph, DDP records one pass and orders its buckets by the next. Neither may be real:
        # the first fails under `no_sync`, and both sum in another order than all later ones.
        for _ in range(0 if self._is_primed else 2):
            passes.forward_and_backward(micro_batches[0].as_padding(), _Pass(self._ddp))
            self._root.zero_grad()
        self._is_primed = True
        if not self._is_static:
            self._root.mark_used()
        yield
        self._ddp.require_backward_grad_sync = True
        self.has_summed_all = self._overlaps[passes.kind]

    def run(self, passes: Passes, micro: MicroBatch, is_last: bool) -> None:
        kind = passes.kind
        through = _Pass(self._ddp, partial(self._before_last_backward, kind) if is_last else None)
        with nullcontext() if is_last and self._overlaps.get(kind, True) else self._ddp.no_sync():
            try:
                passes.forward_and_backward(micro, through)
            except RuntimeError as error:
                if "ready only once" not in str(error):
                    raise
                raise InputError(
                    "A parameter got a second gradient in one backward pass, after DDP had taken the first.\n"
                    "Call torch.utils.checkpoint with use_reentrant=False, or use fsdp."
                ) from error

    def _before_last_backward(self, kind: str, total: Tensor) -> None:
        """A reentrant checkpoint hides its parameters from DDP, which would send their gradients too early."""
        if kind not in self._overlaps:
            (may_reenter,) = self._world.error_sync.check(not self._is_static and _may_reenter(total, self._trainable))
            self._overlaps[kind] = not may_reenter
        self._ddp.require_backward_grad_sync = self._overlaps[kind]


class _Pass(Pass):
    def __init__(self, ddp: nn.Module, inspect: Callable[[Tensor], None] | None = None) -> None:
        self._ddp, self._inspect = ddp, inspect

    def forward(self, work: Work) -> Tensor:
        return self._ddp(work, self._inspect)


class _Root(nn.Module):
    """The module that DDP wraps. Only functions go in and a scalar comes out, so DDP has nothing to copy or search.

    DDP sums only during a backward pass, so a total that has no gradient is given one, through `anchor`.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.anchor = nn.Parameter(torch.zeros((), device=device, dtype=next(model.parameters()).real.dtype))

    def forward(self, work: Work, inspect: Callable[[Tensor], None] | None) -> Tensor:
        total = work()
        if inspect:
            inspect(total)
        return total if total.requires_grad else total + self.anchor

    def mark_used(self) -> None:
        """Otherwise DDP would need a GPU sync, to learn whether other ranks used the anchor.

        Using it in every pass would do too, but DDP then warns that it never finds a parameter unused.
        """
        self.anchor.grad = None
        self.anchor.backward()


def _may_reenter(total: Tensor, trainable: Sequence[Tensor]) -> bool:
    """Whether the graph has a checkpoint, or else has a custom function and does not reach all parameters."""
    waiting: list[Any] = [total.grad_fn]
    nodes = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    functions = [node for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)]
    names = {type(node).__name__ for node in functions} - {"CompiledFunctionBackward", "_CarryBackward"}
    reached = {node.variable for node in nodes if hasattr(node, "variable")}
    has_hidden = any(parameter not in reached for parameter in trainable)
    return any(has_hidden or "Checkpoint" in name for name in names)


def _sum_bucket(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    # DDP's default is the mean over ranks, but the sum is divided by the step's count.
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])
