"""Applies `fully_shard` to the blocks and to what is left of the model."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from samerun.distributed.cpu_group import CpuGroup
from samerun.distributed.mesh import Mesh
from samerun.distributed.world import World
from samerun.errors import InputError, listing
from samerun.internals import compat
from samerun.model.batchnorm import batchnorms
from samerun.model.build import Model
from samerun.model.casts import cast_around
from samerun.model.forwards import Forwards
from samerun.parallel.call_order import CallOrder
from samerun.parallel.fsdp.gathering import Gathering
from samerun.parallel.fsdp.internals import before_reducing, gathered_copies, make_root
from samerun.parallel.protocol import Context


class Sharding:
    """Shards the modules through which a rank runs the model: the root, or a pipeline's stages."""

    def __init__(
        self,
        roots: Sequence[nn.Module],
        units: Sequence[nn.Module],
        split: Callable[[nn.Module], None],
        context: Context,
        mesh: Mesh,
    ) -> None:
        """`units` are the blocks to shard alone. `split` is called on each just before, to apply tp."""
        settings, world = context.parallel, context.world
        self._roots: list[Any] = list(roots)
        self._is_hybrid, self._reshards = mesh.sizes["ddp"] > 1, settings.reshard_after_forward
        self._param_dtype = context.precision.param_dtype
        # A block that stays whole may be read by the loss, which must not get rounded weights.
        gathers_in_half = context.precision.autocasts and self._reshards and not context.exact
        self._half_dtype = context.precision.dtype if gathers_in_half else None
        self._order = CallOrder(CpuGroup(mesh.data_cpu_group))
        self._place = world.device, mesh.index_along(("ddp", "fsdp", "tp"))[0] == 0
        self._casts = Forwards()
        self.units: list[Any] = list(units)

        dtypes = Counter(tensor.dtype for root in roots for tensor in root.parameters() if tensor.requires_grad)
        usual, whole = max(dtypes, key=dtypes.__getitem__, default=None), set[nn.Parameter]()
        options: dict[str, Any] = {
            "mesh": mesh.devices["ddp", "fsdp"] if self._is_hybrid else mesh.devices["fsdp"],
            "mp_policy": MixedPrecisionPolicy(self._param_dtype, context.precision.reduce_dtype),
            "offload_policy": CPUOffloadPolicy(world.device.type == "cuda")
            if settings.cpu_offload
            else OffloadPolicy(),
        }
        # One block at a time, since fully_shard moves what it is given to the device whole.
        for unit in self.units:
            split(unit)
            whole |= self._unshardable(unit, usual, world, settings.cpu_offload)
            fully_shard(unit, reshard_after_forward=self._reshards, ignored_params=whole, **options)
        for root in roots:
            whole |= self._unshardable(root, usual, world, settings.cpu_offload)
            fully_shard(root, reshard_after_forward=False, ignored_params=whole, **options)
        for module in self._modules:
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
            if not context.exact:
                compat.reduce_unused_parameters(module)
        self.parameters: set[Tensor] = {tensor for root in roots for tensor in root.parameters() if tensor not in whole}
        """Those that are sharded, and whose gradients FSDP sums."""

    def divert_gradients(self, take: Callable[[dict[Tensor, Tensor]], None]) -> None:
        """Before `start`. In place of summing a block's gradients, give its gathered copies to `take`."""
        for module in self._modules:
            before_reducing(module, take)

    def gathered_copy(self, parameter: Tensor) -> Tensor | None:
        return next((own[parameter] for own in map(gathered_copies, self._modules) if parameter in own), None)

    def start(self, model: Model) -> None:
        """Call once all ranks have built their parts."""
        self._gathering = Gathering(
            model, self._roots, self.units, self.parameters, self._order, self._place, self._half_dtype
        )
        in_units = {module for unit in self.units for module in unit.modules()}
        for root in self._roots:
            outside = [module for module in root.modules() if module not in in_units]
            if self._param_dtype:  # FSDP casts the inputs of blocks alone
                for registry in (model.forwards, self._casts):
                    cast_around(root.model, outside, self.parameters, self._param_dtype, registry)
            make_root(root)

    def expect(self, is_last: bool) -> None:
        """Shards are summed after every micro-batch, to hold no whole gradient; replicas only after the last."""
        if self._is_hybrid:
            for root in self._roots:
                root.set_requires_all_reduce(is_last)

    def recover(self) -> None:
        for root in self._roots:
            compat.forget_failed_pass(root)
        for gathered in (tensor for module in self._modules for tensor in gathered_copies(module).values()):
            gathered.grad = None

    def take_used(self) -> set[Tensor]:
        """The sharded parameters that had a gradient on this rank. FSDP gives the others one of zero."""
        used = set(self._gathering.used)
        self._gathering.used.clear()
        return used

    @contextmanager
    def running(self, kind: str) -> Iterator[None]:
        self._gathering.used.clear()
        with self._gathering.running(kind):
            yield
        self._reshard()  # a forward with no backward leaves gathered copies, which the next update would outdate

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """With all weights whole, each rank can call any part of the model without the others."""
        for unit in self.units:
            unit.set_reshard_after_forward(False, recurse=False)
        for module in self._modules:
            module.unshard()
        try:
            with self._casts.installed():
                yield
        finally:
            for unit in self.units:
                unit.set_reshard_after_forward(self._reshards, recurse=False)
            self._reshard()

    @property
    def _modules(self) -> list[Any]:
        return [*self._roots, *self.units]

    def _reshard(self) -> None:
        for module in self._modules:
            module.reshard()

    def _unshardable(
        self, part: nn.Module, usual: torch.dtype | None, world: World, is_offloaded: bool
    ) -> set[nn.Parameter]:
        """Parameters that stay whole on every rank, moved to the device. FSDP sums gradients of one `usual` type."""
        names = {tensor: name for name, tensor in part.named_parameters()}
        whole = {t for t in names if not (t.ndim and t.numel()) or (t.requires_grad and t.dtype != usual)}
        if self._param_dtype:  # BatchNorm's weights must have the type of its statistics
            whole |= {tensor for module in batchnorms(part) for tensor in module.parameters()}
        if whole and is_offloaded and world.device.type != "cpu":
            raise InputError(
                f"parallel.cpu_offload needs all parameters sharded, but {listing(names[t] for t in whole)} "
                "cannot be. Turn it off.",
                "parallel.cpu_offload",
            )
        for tensor in names:
            if tensor in whole or not tensor.is_contiguous():
                tensor.data = tensor.data.to(world.device) if tensor in whole else tensor.data.contiguous()
        return whole


def self_contained(roots: Sequence[nn.Module], blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """The blocks that can be sharded alone. One that shares a weight stays with the root, as ties need one group."""
    modules = {module for root in roots for module in root.modules()}
    block_of = {module: block for block in blocks for module in block.modules()}
    users: dict[Tensor, set[nn.Module | None]] = {}
    for module in modules:
        for tensor in module.parameters(recurse=False):
            users.setdefault(tensor, set()).add(block_of.get(module))
    inside = Counter(module for block in blocks for module in block.modules())
    return [
        block
        for block in blocks
        if block in modules
        and all(users[tensor] == {block} for tensor in block.parameters())
        and all(inside[module] == 1 or not list(module.parameters()) for module in block.modules())
    ]
