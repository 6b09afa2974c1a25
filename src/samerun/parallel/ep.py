"""`ep=N`: each layer's experts are divided among N data ranks, and a token travels to each expert that it has chosen.

A rank runs the model's own code on its experts, for the tokens of all N. So their gradients are already summed over
those ranks. The router, its loss and shared experts stay with the tokens, like any other layer.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from samerun.device.precision import is_cast_only
from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import InputError, common_divisors
from samerun.internals.core import holds_values, is_backward, parameter_slots
from samerun.model.build import Model
from samerun.model.forwards import Forward
from samerun.model.layers import is_experts
from samerun.parallel.protocol import Pass, Work
from samerun.parallel.reducer import Backend
from samerun.tensors.shards import whole_of
from samerun.text.attention import product_dtype

_NO_LAYER = -1
_Place = tuple[dict[str, Any], str]


class Experts:
    def __init__(self, model: Model, devices: DeviceMesh) -> None:
        """Call it before the model's blocks are wrapped. `devices` has the dimension `ep`."""
        self.devices, self._mesh, self._count = devices, devices["ep"], devices["ep"].size()
        self.layers: list[Any] = [module for module in model.module.modules() if is_experts(module)]
        _require_divisible(model.module, self.layers, self._count)
        self._places = [_stacks_of(layer) for layer in self.layers]
        stacks = {slots[key] for places in self._places for slots, key in places}
        self.names = {name for name, tensor in model.module.named_parameters() if tensor in stacks}
        self._is_gathered = False
        self._loads = [torch.zeros(layer.num_experts, dtype=torch.int64, device="cpu") for layer in self.layers]
        """How many tokens this rank has sent to each expert in training, since they were last measured."""
        for number, layer in enumerate(self.layers):
            model.forwards.wrap(layer, partial(self._travelling, number))

    def keep_own(self, part: nn.Module, leaving: Sequence[nn.Module] = ()) -> None:
        """Each stack in `part`, but for those in `leaving`, becomes a DTensor with this rank's experts."""
        layers = set(part.modules()).difference(*(other.modules() for other in leaving))
        for places in (places for layer, places in zip(self.layers, self._places, strict=True) if layer in layers):
            for slots, key in places:
                own = slots[key].detach().chunk(self._count)[self._mesh.get_local_rank()].clone()
                divided = DTensor.from_local(own, self._mesh, [Shard(0)])
                slots[key] = nn.Parameter(divided, slots[key].requires_grad)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """With all experts on every rank, so that no token travels."""
        with _showing([place for places in self._places for place in places], _whole):
            before, self._is_gathered = self._is_gathered, True
            try:
                yield
            finally:
                self._is_gathered = before

    def measure_load(self, ranks: CpuGroup) -> dict[str, float]:
        """The tokens of the busiest expert and of the busiest rank, over the mean. Each is averaged over the layers."""
        total = torch.cat(self._loads)
        dist.all_reduce(total, group=ranks.group)
        loads = [load.double() for load in total.split([len(load) for load in self._loads]) if load.any()]
        self.forget_load()
        shares = {"expert": loads, "expert_rank": [load.view(self._count, -1).sum(1) for load in loads]}
        return {
            f"speed/{name}_imbalance": math.fsum(float(load.max() / load.mean()) for load in own) / len(own)
            for name, own in shares.items()
            if own
        }

    def forget_load(self) -> None:
        for load in self._loads:
            load.zero_()

    def backend(self) -> Backend:
        return _CheckedBackend(self)

    def require_none_waiting(self) -> None:
        """Where this rank skips a block or ends its forward. One that waits in a layer learns that it will not come."""
        self._trade_counts(_NO_LAYER, torch.zeros(0, dtype=torch.int64, device=self._mesh.device_type))

    def _travelling(self, number: int, forward: Forward) -> Forward:
        def travelling_forward(*args: Any, **kwargs: Any) -> Any:
            if self._is_gathered:
                return forward(*args, **kwargs)
            return self._run(number, forward, *args, *kwargs.values())

        # How many tokens arrive depends on the data, so no compiled graph would fit.
        return torch.compiler.disable(travelling_forward)

    def _run(self, number: int, forward: Forward, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` has each token's experts, and `weights` what their outputs are multiplied by."""
        layer, (tokens, top_k) = self.layers[number], chosen.shape
        experts, order = chosen.flatten().sort(stable=True)
        sent_counts, counts = self._counts(number, experts)
        sent_sizes, sizes = sent_counts.sum(1).tolist(), counts.sum(1).tolist()
        rows = hidden.index_select(0, order // top_k)
        if is_cast_only(layer, "down_proj"):  # then the experts would round them anyway
            rows = rows.to(product_dtype(rows))
        rows = _Travel.apply(rows, sent_sizes, sizes, self._mesh.get_group())
        own = torch.from_numpy(np.tile(np.arange(counts.shape[1]), self._count).repeat(counts.flatten()))
        rows = self._compute(number, forward, rows, own.to(hidden.device, non_blocking=True))
        rows = _Travel.apply(rows, sizes, sent_sizes, self._mesh.get_group())
        rows = rows.index_select(0, order.argsort()).view(tokens, top_k, rows.shape[-1])
        return (rows * weights[..., None]).sum(1).to(rows.dtype).to(hidden.dtype)

    def _compute(self, number: int, forward: Forward, rows: Tensor, experts: Tensor) -> Tensor:
        """Each row's output from one of this rank's experts."""
        layer, is_idle = self.layers[number], not len(rows)
        if is_idle:  # its backward pass must still come through here, where the other ranks wait
            rows, experts = torch.cat([rows, rows.new_zeros(1, rows.shape[1])]), experts.new_zeros(1)
        layer.num_experts //= self._count
        try:
            with _showing(self._places[number], _local):
                outputs = forward(rows, experts[:, None], rows.new_ones(len(rows), 1))
        finally:
            layer.num_experts *= self._count
        return outputs[:0] if is_idle else outputs

    def _counts(self, number: int, experts: Tensor) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each rank and each of its experts, how many tokens go there; and how many come from each rank."""
        size = self.layers[number].num_experts
        if not holds_values(experts):  # `plan` assumes an even load. A tensor made there would hold no values
            even = np.array([len(range(first, len(experts), size)) for first in range(size)]).reshape(self._count, -1)
            return even, even
        edges = torch.searchsorted(experts, torch.arange(size + 1, device=experts.device))
        sent, received = self._trade_counts(number, edges.diff())
        if torch.is_grad_enabled() and not is_backward():
            self._loads[number] += sent.flatten()
        return sent.numpy(), received.numpy()

    def _trade_counts(self, number: int, counts: Tensor) -> tuple[Tensor, Tensor]:
        """On a GPU this is a sync. All such messages have one size, so that ranks in different layers notice it."""
        width = len(counts) // self._count
        both = counts.new_full((2, self._count, 1 + max(map(len, self._loads)) // self._count), number)
        both[0, :, 1 : 1 + width] = counts.view(self._count, width)
        dist.all_to_all_single(both[1], both[0], group=self._mesh.get_group())
        if ((both := both.cpu())[1, :, 0] != number).any():
            raise InputError(
                "layout has ep, but the ranks do not all call the same layers of experts, as happens under LayerDrop. "
                "Use fsdp without ep.",
                "layout",
            )
        return both[0, :, 1 : 1 + width], both[1, :, 1 : 1 + width]


class _CheckedBackend(Backend, Pass):
    """Without fsdp, which makes this check where a rank skips a block."""

    def __init__(self, experts: Experts) -> None:
        self._experts = experts

    def new_pass(self, is_last: bool = False, stage: int = 0) -> Pass:
        return self

    def forward(self, work: Work) -> Tensor:
        total = work()
        self._experts.require_none_waiting()
        return total


class _Travel(torch.autograd.Function):
    """Sends each rank so many consecutive rows. Their gradients take the way back."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent_sizes: list[int], sizes: list[int], group: Any) -> Tensor:
        ctx.way_back = sizes, sent_sizes, group
        received = rows.new_empty(sum(sizes), rows.shape[1])
        if holds_values(rows):
            dist.all_to_all_single(received, rows.contiguous(), sizes, sent_sizes, group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Travel.apply(gradient, *ctx.way_back), None, None, None


def _stacks_of(layer: Any) -> list[_Place]:
    """The parameters that have a part for each expert."""
    return [
        (slots, key)
        for slots in map(parameter_slots, layer.modules())
        for key, tensor in slots.items()
        if tensor is not None and tensor.ndim > 1 and len(tensor) == layer.num_experts
    ]


@contextmanager
def _showing(places: Sequence[_Place], convert: Callable[[Any], Tensor]) -> Iterator[None]:
    before = [slots[key] for slots, key in places]
    try:
        for slots, key in places:
            slots[key] = convert(slots[key])
        yield
    finally:
        for (slots, key), tensor in zip(places, before, strict=True):
            slots[key] = tensor


def _local(stack: Tensor) -> Tensor:
    """An adapter has already taken it out of its DTensor."""
    return stack.to_local() if isinstance(stack, DTensor) else stack


def _whole(stack: Tensor) -> Tensor:
    return nn.Parameter(whole_of(stack.detach()), stack.requires_grad) if isinstance(stack, DTensor) else stack


def _require_divisible(model: nn.Module, layers: Sequence[Any], ranks: int) -> None:
    if not layers:
        raise InputError(
            f"layout has ep, but {type(model).__name__} has no experts that it can divide: those of a Transformers "
            "model that take each token with its chosen experts.\nRemove ep. fsdp shards experts of any kind.",
            "layout",
        )
    if obstacle := getattr(model, "samerun_obstacles", {}).get("ep"):
        raise InputError(f"layout has ep, but {obstacle}.", "layout")
    if uneven := [layer.num_experts for layer in layers if layer.num_experts % ranks]:
        fitting = common_divisors(layer.num_experts for layer in layers)
        raise InputError(
            f"layout has ep={ranks}, which does not divide a layer's {uneven[0]} experts.\nSet ep to one of {fitting}.",
            "layout",
        )
