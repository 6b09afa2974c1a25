"""`fsdp=N`: weights, gradients and optimizer state are sharded by `fully_shard`, through its public interface.

It is applied to a module of samerun's for each block, which has the block's parameters and nothing else. So the user's
modules get none of its hooks, classes or marks, from which Transformers would conclude that all ranks must run alike.
"""

import gc
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from samerun.device.precision import is_cast_only
from samerun.distributed.mesh import TOKEN_AXES, Mesh
from samerun.errors import InputError, listing
from samerun.internals import compat
from samerun.internals.core import gradient_hooks, parameter_slots
from samerun.model.batchnorm import batchnorms
from samerun.model.build import Model
from samerun.model.casts import cast_again_in_backward, cast_around, casting
from samerun.model.forwards import Forwards
from samerun.parallel.ep import Experts
from samerun.parallel.gathering import Gathering
from samerun.parallel.half_gather import HalfGather
from samerun.parallel.protocol import Context, Passes, Roots, backward_from
from samerun.parallel.reducer import Take
from samerun.parallel.unit import Hook, Unit


class _Holder(nn.Module):
    """What `fully_shard` is applied to. Only a token and a function go in, so it has nothing to copy or search."""

    def __init__(self, parameters: Sequence[Any] = (), children: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.units = nn.ModuleList(children)
        for index, parameter in enumerate(parameters):
            self.register_parameter(str(index), parameter)

    def forward(self, token: Tensor | None, work: Callable[[Any], Any]) -> Any:
        return work(token)


class FsdpUnit(Unit):
    def __init__(
        self,
        name: str,
        module: nn.Module,
        members: Sequence[nn.Module],
        names: Mapping[Tensor, str],
        meshes: Mapping[Tensor, DeviceMesh],
        options: Any,
    ) -> None:
        """Shards those parameters of `members` that have `meshes`. Each mesh gets a holder of its own."""
        found = [(m, key, t) for m in members for key, t in parameter_slots(m).items() if t in meshes]
        by_mesh: dict[int, list[Tensor]] = {}
        for tensor in dict.fromkeys(tensor for _, _, tensor in found):
            by_mesh.setdefault(id(meshes[tensor]), []).append(tensor)
        numbers = {tensor: number for number, tensor in enumerate(itertools.chain(*by_mesh.values()))}
        self._numbers = [numbers[tensor] for _, _, tensor in found]
        self.holders: list[Any] = []
        self.shards_to_gather: list[list[tuple[int, bool]]] = []
        for own in by_mesh.values() or [[]]:
            mesh = meshes[own[0]] if own else options["mesh"]
            is_cast = (all(is_cast_only(m, key) for m, key, other in found if other is tensor) for tensor in own)
            self.shards_to_gather.append([*zip((_padded_size(t, mesh.shape[-1]) for t in own), is_cast, strict=True)])
            holder: Any = fully_shard(_Holder(own), reshard_after_forward=False, **options | {"mesh": mesh})
            holder.set_gradient_divide_factor(1.0)
            holder.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
            self.holders.append(holder)
        self.mesh = options["mesh"]
        for (member, key, _), sharded in zip(found, self._current(), strict=True):
            parameter_slots(member)[key] = sharded
        super().__init__(name, module, [(names[tensor], parameter_slots(m), key) for m, key, tensor in found])
        self.reshards, self.is_held = True, False
        self.is_cast = options["mp_policy"].param_dtype is not None
        """Then FSDP widens the gradients that wait for their reduction. None may come later, in the narrow type."""
        self.take: Take | None = None
        self.used: set[str] = set()
        self.trainable = {name: t for (name, _, _), t in zip(self.places, self.sharded, strict=True) if t.requires_grad}
        """From the first gather on, the whole ones."""

    def gather(self) -> None:
        for holder in self.holders:
            holder.unshard()
        self._note_gather()

    def free(self) -> None:
        if self.reshards:
            self.reshard()

    def reshard(self) -> None:
        for holder in self.holders:
            holder.reshard()

    def open(self, token: Tensor) -> Tensor:
        self.is_held, tokens = False, [token]
        for holder in self.holders:
            holder(tokens[-1], tokens.append)  # FSDP reduces at the node that it puts behind an input
        self._note_gather()
        return tokens[-1]

    def close(self, token: Tensor, on_backward: Hook) -> Tensor:
        (output := token.clone()).register_hook(on_backward)
        for holder in self.holders:
            output = holder(None, lambda _, given=output: given)  # and gathers in the hook that it puts on an output
        self.free()
        return output

    def hold(self) -> None:
        self.is_held = True
        for holder in self.holders:
            holder.set_requires_gradient_sync(False)
            holder.set_reshard_after_backward(False)
        self.gather()

    def enter_backward(self, following: Unit | None) -> None:
        for holder in self.holders:
            holder.set_modules_to_backward_prefetch(getattr(following, "holders", self.holders))

    def leave_backward(self, reduces: bool, is_last: bool) -> None:
        for holder in self.holders:
            holder.set_reshard_after_backward(True)
            holder.set_requires_gradient_sync(reduces)
            holder.set_requires_all_reduce(reduces and is_last)  # replicas are summed once a step
        if reduces and self.take:
            self.take(self.trainable)
        elif reduces or self.is_cast:
            self.fill_gradients()

    def fill_gradients(self) -> None:
        """With zeros, as the other ranks may have a gradient that this one lacks."""
        for whole in self.trainable.values():
            if whole.grad is None and whole.requires_grad:
                whole.grad = torch.zeros_like(whole)

    def _current(self) -> list[Tensor]:
        distinct = [tensor for holder in self.holders for tensor in parameter_slots(holder).values()]
        return [distinct[number] for number in self._numbers]

    def _note_gather(self) -> None:
        """FSDP makes the whole parameters at its first gather, and after that only allocates and frees their memory."""
        if self.whole is self.sharded:
            self.whole = self._current()
            pairs = {name: pair for (name, _, _), *pair in zip(self.places, self.sharded, self.whole, strict=True)}
            for name, (sharded, whole) in pairs.items():
                for key in vars(sharded).keys() - vars(whole).keys():
                    setattr(whole, key, getattr(sharded, key))
                if name in self.trainable:
                    self.trainable[name], whole.requires_grad = whole, True
                    whole.register_post_accumulate_grad_hook(partial(_on_gradient, self.used, name, sharded))
                    whole.requires_grad = sharded.requires_grad
        elif not self.reshards:
            for sharded, whole in zip(self.sharded, self.whole, strict=True):
                whole.requires_grad = sharded.requires_grad


def shard_units(
    model: Model,
    roots: Mapping[int, nn.Module],
    blocks: Sequence[nn.Module],
    split: Callable[[nn.Module], None],
    context: Context,
    devices: DeviceMesh,
    experts: Experts | None,
) -> tuple[dict[int, FsdpUnit], list[FsdpUnit]]:
    """For each stage the unit of what is in no block, and those of `blocks`. `split` applies tp and ep."""
    device, settings, precision = context.world.device, context.parallel, context.precision
    options = {
        "mesh": (mesh := _sharding_mesh(devices)),
        "mp_policy": MixedPrecisionPolicy(precision.param_dtype, precision.reduce_dtype, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(device.type == "cuda") if settings.cpu_offload else OffloadPolicy(),
    }
    expert_names, expert_mesh = (experts.names, _sharding_mesh(experts.devices)) if experts else ((), mesh)
    # If ep has taken all of fsdp's ranks, a gather would only copy the experts. That is of use to cast or to move them.
    shards_experts = expert_mesh.shape[-1] > 1 or precision.param_dtype or settings.cpu_offload
    dtypes = Counter(tensor.dtype for root in roots.values() for tensor in root.parameters() if tensor.requires_grad)
    usual = max(dtypes, key=dtypes.__getitem__, default=None)
    module_names = {module: name for name, module in model.module.named_modules()}

    def shard(module: nn.Module, members: list[nn.Module]) -> FsdpUnit:
        own: set[Tensor] = {tensor for member in members for tensor in member.parameters(recurse=False)}
        names: dict[Tensor, str] = {tensor: name for name, tensor in model.module.named_parameters() if tensor in own}
        # FSDP sums gradients of one type, and BatchNorm's weights must have the type of its statistics.
        whole = {t for t in own if not (t.ndim and t.numel()) or (t.requires_grad and t.dtype != usual)}
        whole |= own & {t for norm in batchnorms(module) for t in norm.parameters() if precision.param_dtype}
        whole |= {tensor for tensor in own if names[tensor] in expert_names and not shards_experts}
        if whole and settings.cpu_offload and device.type != "cpu":
            raise InputError(
                f"parallel.cpu_offload needs all parameters sharded, but {listing(names[t] for t in whole)} "
                "cannot be. Turn it off.",
                "parallel.cpu_offload",
            )
        for tensor in (*whole, *(buffer for member in members for buffer in member.buffers(recurse=False))):
            if tensor.device != device:
                tensor.data = tensor.data.to(device)
        for tensor in own - whole:
            if not tensor.is_contiguous():
                tensor.data = tensor.data.contiguous()
        meshes = {tensor: expert_mesh if names[tensor] in expert_names else mesh for tensor in own - whole}
        unit = FsdpUnit(module_names.get(module, ""), module, members, names, meshes, options)
        if experts and not experts.names.isdisjoint(names.values()):
            unit.on_skip = experts.require_none_waiting
        return unit

    units = []
    for block in blocks:  # one at a time, since tp and fully_shard move what they are given to the device whole
        split(block)
        units.append(shard(block, list(block.modules())))
    in_blocks = {module for block in blocks for module in block.modules()}
    rests = {
        root: shard(root, [m for m in root.modules() if m not in in_blocks]) for root in dict.fromkeys(roots.values())
    }
    return {stage: rests[root] for stage, root in roots.items()}, [unit for unit in units if unit.places]


class Fsdp(Gathering):
    name = "fsdp"

    def __init__(
        self, rests: Mapping[int, FsdpUnit], blocks: list[FsdpUnit], model: Model, context: Context, mesh: Mesh
    ) -> None:
        precision, self._casts = context.precision, Forwards()
        self._own = [*dict.fromkeys(rests.values()), *blocks]
        self.sharded = {name for unit in self._own for name, _, _ in unit.places}
        self.used: set[str] = set()
        for unit in self._own:
            unit.used = self.used
            unit.reshards = context.parallel.reshard_after_forward
            # A block that stays whole may be read by the loss, which must not get rounded weights.
            may_round = precision.autocasts and unit.reshards and unit in blocks and not context.exact
            for holder, shards in zip(unit.holders, unit.shards_to_gather, strict=True):
                if may_round and any(is_cast for _, is_cast in shards):
                    applies = partial(_may_gather_in_half, weakref.proxy(unit))
                    holder.set_custom_all_gather(HalfGather(shards, precision.dtype, applies))
        if precision.autocasts:
            cast_again_in_backward(model.module, model.blocks, model.forwards)
        if dtype := precision.param_dtype:
            weights = {tensor for unit in self._own for tensor in unit.sharded}
            in_blocks = {module for unit in blocks for module in unit.module.modules()}
            for forwards in (model.forwards, self._casts):
                for unit in blocks:
                    forwards.wrap(unit.module, partial(casting, dtype, None))
                for top in {unit.module for unit in rests.values()}:
                    cast_around(top, [m for m in top.modules() if m not in in_blocks], weights, dtype, forwards)
        warns = mesh.index_along([*TOKEN_AXES, "tp"])[0] == 0
        super().__init__(dict(rests), [*blocks], model, context, mesh.cpu_group(TOKEN_AXES), warns)
        holders = [holder for unit in self._own for holder in unit.holders]
        root: Any = fully_shard(_Holder(children=holders), mesh=self._own[0].mesh)
        root(None, lambda _: None)  # otherwise the first unit to be called would take itself for the root
        self._root = root
        weakref.finalize(self, _release, [self._root, *self._own]).atexit = False

    def divert_gradients(self, take: Take) -> None:
        for unit in self._own:
            unit.take = take

    def whole_parameter(self, name: str) -> Tensor | None:
        return next((unit.trainable[name] for unit in self._own if name in unit.trainable), None)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        try:
            for unit in self._own:
                unit.hold()
                unit.show(unit.whole)
            with self._casts.installed():
                yield
        finally:
            self._reshard()

    def recover(self) -> None:
        compat.forget_failed_pass(self._root)
        for unit in self._own:
            for whole in unit.whole:
                whole.grad = None

    @contextmanager
    def _running(self, passes: Passes, is_checked: bool = False) -> Iterator[None]:
        if torch.is_grad_enabled():
            self.used.clear()
        with super()._running(passes, is_checked):
            yield
        self._reshard()  # a forward without a backward pass leaves whole parameters, which an update would outdate

    def _reshard(self) -> None:
        for unit in self._own:
            unit.reshard()
            unit.show(unit.sharded)

    def _run_forward(self, work: Callable[[], Tensor]) -> Tensor:
        return self._root(None, lambda _: work())

    def _run_backward(self, roots: Roots, unreduced: Callable[[], list[Any]], is_last: bool) -> None:
        def call_each(token: Tensor) -> Tensor:
            for unit in unreduced():
                for holder in unit.holders:
                    token = holder(token, partial(pass_through, unit, holder is unit.holders[-1]))
            return token.clone()

        def pass_through(unit: FsdpUnit, is_last_holder: bool, token: Tensor) -> Tensor:
            unit.enter_backward(None)
            if is_last_holder:
                token.register_hook(lambda _: unit.leave_backward(True, is_last))
            return token.clone()

        for held in self._graph.pattern.held if self._graph else ():
            if isinstance(held, FsdpUnit) and held.is_cast:
                held.fill_gradients()
        backward_from(roots)
        # FSDP reduces only in a backward pass, so the remaining units get one that has nothing but a token.
        with torch.enable_grad():
            self._root(self._new_token(), call_each).backward()


def self_contained(roots: Collection[nn.Module], blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """The blocks that can be sharded alone. One that shares a weight stays with the rest, as ties need one unit."""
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


def _sharding_mesh(devices: DeviceMesh) -> DeviceMesh:
    return devices[("replicas", "fsdp") if "replicas" in (devices.mesh_dim_names or ()) else "fsdp"]


def _on_gradient(used: set[str], name: str, sharded: Tensor, whole: Tensor) -> None:
    """The user's gradient hooks are on the sharded parameter, which autograd never reaches."""
    if whole.grad is not None:
        used.add(name)
        for hook in gradient_hooks(sharded)[0]:
            whole.grad = whole.grad if (changed := hook(whole.grad)) is None else changed


def _may_gather_in_half(unit: FsdpUnit) -> bool:
    return unit.is_autocast and not unit.is_held


def _padded_size(parameter: Any, ranks: int) -> int:
    """Of each rank's shard in FSDP's all-gather."""
    rows, *others = (parameter.to_local() if hasattr(parameter, "to_local") else parameter).shape
    return -(-rows // ranks) * math.prod(others)


def _release(parts: list[object]) -> None:
    """FSDP's state refers to itself, and would keep a dropped run's shards until Python's next full collection."""
    for part in parts:
        vars(part).clear()
    parts.clear()
    gc.collect()
