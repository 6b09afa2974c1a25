"""Layouts that split the model itself over a mesh of ranks: tp and fsdp, and what pp shares with them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from samerun.data.batches import MicroBatch
from samerun.data.order import DataRank
from samerun.device.caveats import Caveat, CaveatKind
from samerun.device.memory import release_freed_memory
from samerun.distributed.buckets import in_buckets
from samerun.distributed.mesh import DATA_AXES, Mesh
from samerun.engine.step.passes import Passes
from samerun.errors import SamerunError
from samerun.internals.core import offset_of
from samerun.model import agreement
from samerun.model.build import Model, ModelOrBuilder
from samerun.model.casts import cast_again_in_backward
from samerun.model.root import Root
from samerun.model.weights import Ownership
from samerun.optim.trainable import Trainable
from samerun.parallel import tp
from samerun.parallel.editing import AssigningInPlace
from samerun.parallel.exact.split import SplitSums
from samerun.parallel.fsdp.sharding import Sharding, self_contained
from samerun.parallel.protocol import Context, Layout
from samerun.task import Task
from samerun.tensors.meta import LazyModel
from samerun.tensors.shards import Shard

_SPLITTING_AXES = "ddp", "fsdp", "tp"


@dataclass(frozen=True)
class Placed:
    """What the stages of building have made of the model on this rank."""

    mesh: Mesh
    data_rank: DataRank
    roots: list[Root]
    sharding: Sharding | None
    stage_ranks: Callable[[str], tuple[int, ...]]
    """For a tensor's name, the places along pp that hold it."""


class SplitStrategy:
    def __init__(self, task: Task, context: Context) -> None:
        self._task, self._context = task, context
        self._mesh = Mesh.of(context.dims, context.world)
        in_turns = self._mesh.sizes["fsdp"] if context.exact else 1
        self.data_rank = DataRank(*self._mesh.index_along(DATA_AXES), bool(context.dims.fsdp), in_turns)
        self.data_group = self._mesh.data_group if self.data_rank.ranks > 1 else None
        # Each stage of building fills in some of these.
        self._fingerprint: agreement.Fingerprint = {}
        self._is_blank = False
        self._roots: list[Root] = []
        self._units: list[nn.Module] = []
        self._plan: tp.Plan | None = None
        self._sharding: Sharding | None = None

    @contextmanager
    def building(self, given: ModelOrBuilder) -> Iterator[ModelOrBuilder]:
        """The ranks of a host take turns. Each builds the very model that one process would, and keeps its part.

        A model of blanks takes no memory, so once it is known to be one, the rest build at once.
        """
        ranks = self._context.world.background  # whose timeout allows for slow builds
        is_free = isinstance(given, nn.Module) or (isinstance(given, LazyModel) and given.is_all_meta)
        turn = 0 if is_free else self._context.world.local_rank
        turns, waited = ranks.largest([turn])[0] + 1, 0
        while waited < turn and not self._is_blank:
            self._is_blank, waited = any(ranks.on_each(lambda: False)), waited + 1
        try:
            yield given
        except SamerunError as error:
            ranks.on_each(partial(_raise, error))  # so that the ranks that wait raise it too
        release_freed_memory()
        for _ in range(waited, min(turns, 2) if self._is_blank else turns):
            ranks.on_each(lambda: self._is_blank)

    def cut(self, model: Model) -> Sequence[nn.Module]:
        if isinstance(self._task.model, nn.Module):
            agreement.take_first_ranks(model.module, model.catalog.entries, self._context.world.cpu_group)
        self._fingerprint = agreement.fingerprint(model.module, model.catalog.entries)
        sizes = {name: math.prod(entry.shape) for name, entry in model.catalog.entries.items()}
        self._is_blank = sum(sizes.get(name, 0) for name in model.meta_parameters.names) > 0.9 * sum(sizes.values())
        self._roots = [Root(model.module)]
        return [model.module]

    def split(self, model: Model) -> None:
        self._units = self_contained(self._roots, model.blocks) if self._context.dims.fsdp else []
        if self._context.dims.tp:
            self._plan = tp.Plan(self._task.tensor_plan, model, self._mesh.devices["tp"], self._context.compile)
            # Also on the empty stand-ins for other stages' weights, since one module may have both kinds.
            # Splitting moves a weight to the device, so a block is split only when it is about to be sharded.
            self._plan.apply(model.module, leaving=self._units)

    def shard(self, model: Model) -> None:
        if self._context.dims.fsdp:
            split = self._plan.apply if self._plan else lambda _unit: None
            self._sharding = Sharding(self._roots, self._units, split, self._context, self._mesh)
            if self._context.precision.autocasts:
                cast_again_in_backward(model.module, model.blocks, model.forwards)
        else:
            for root in self._roots:
                root.to(self._context.world.device)

    def start(self, model: Model) -> Layout:
        return Split(model, self._context, self._placed(lambda _name: (0,)))

    def _placed(self, stage_ranks: Callable[[str], tuple[int, ...]]) -> Placed:
        agreement.require_same(self._fingerprint, self._context.world.cpu_group)
        return Placed(self._mesh, self.data_rank, self._roots, self._sharding, stage_ranks)


class Split:
    """The update gets each parameter's local values as a plain tensor, so it never meets a DTensor."""

    def __init__(self, model: Model, context: Context, placed: Placed) -> None:
        catalog, mesh, world, dims = model.catalog, placed.mesh, context.world, context.dims
        self._context, self._mesh, self._sharding, self._root = context, mesh, placed.sharding, placed.roots[0]
        held = [name for name in catalog.entries if mesh.place["pp"] in placed.stage_ranks(name)]
        self._live = {name: model.module.get_parameter(name) for name in held if catalog.entries[name].is_parameter}
        """The model's own parameters, which hold their gradients after a backward pass."""
        shards = {name: _shard_of(tensor, partial(_copy_among, placed, name)) for name, tensor in self._live.items()}
        buffers = {name: _copy_among(placed, name, _SPLITTING_AXES) for name in held if name not in shards}
        sharded = {name for name, t in self._live.items() if placed.sharding and t in placed.sharding.parameters}
        self.ownership = Ownership(shards, buffers, is_whole=False, copied=sharded)
        self._split: dict[Tensor, Shard] = {t: shards[n] for n, t in self._live.items() if isinstance(t, DTensor)}
        self.counts_losses = mesh.place["tp"] == 0

        shapes = catalog.trainable
        updated = {name: shard for name, shard in shards.items() if name in shapes and shard.local.numel()}
        parameters = {name: tensor for name, tensor in self._live.items() if name in shapes}
        # PyTorch's own clipping works on DTensors, but only if all are on one mesh.
        is_uniform = not dims.pp and len({getattr(p, "device_mesh", None) for p in parameters.values()}) == 1
        self.trainable = Trainable(
            shapes=shapes,
            held=updated,
            updated=updated,
            split="elements" if dims.fsdp or dims.tp else "tensors",
            sum_over_ranks=world.sum,
            parameters=parameters if is_uniform and not context.exact else None,
            device=torch.device("cpu") if dims.fsdp and context.parallel.cpu_offload else world.device,
            layout=str(dims),
            world=world,
            is_exact=context.exact,
        )
        where = placed.sharding, mesh, placed.data_rank, context.micro_batches
        self.exact_sums = SplitSums(parameters, shards, *where) if context.exact else None
        self.caveats = list(_caveats(placed.sharding))
        self._is_first_step = True
        if self._sharding:
            self._sharding.start(model)

    def train(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> None:
        with self.training(passes):
            for slot, micro in enumerate(micro_batches):
                self.expect_backward(is_last=micro is micro_batches[-1])
                if self.exact_sums:
                    self.exact_sums.begin_pass(slot)
                passes.forward_and_backward(micro, self._root)
                if self.exact_sums:
                    self.exact_sums.end_pass(self.trainable.shapes)

    def recover(self) -> bool:
        if self._sharding:
            self._sharding.recover()
        return True

    def end_step(self) -> None:
        pass

    def evaluate(self, passes: Passes, micro_batches: Iterable[MicroBatch]) -> None:
        with self.running(passes.kind):
            for micro in micro_batches:
                passes.forward(micro, self._root)

    def gathered(self) -> AbstractContextManager[object]:
        return self._sharding.gathered() if self._sharding else nullcontext()

    def editing(self) -> AbstractContextManager[object]:
        return AssigningInPlace(self._split)

    # What a pipeline runs its own passes with

    @contextmanager
    def training(self, passes: Passes) -> Iterator[None]:
        self.ownership.clear_gradients()
        for parameter in self._live.values():
            parameter.grad = None
        if self.exact_sums:
            self.exact_sums.begin_step()
        with self.running(passes.kind):
            yield
        if passes.is_dry_run:
            self._context.world.error_sync.check()
        elif self.exact_sums:
            self.exact_sums.end_step(self.trainable.shapes, self._context.world.cpu_group)
        else:
            self._sum_gradients()
            if self._is_first_step and self._context.dims.tp:
                tp.require_equal_replicas(self._live, self.ownership.parameters, self._mesh, self._context.world)
            self._is_first_step = False

    def running(self, kind: str) -> AbstractContextManager[None]:
        return self._sharding.running(kind) if self._sharding else nullcontext()

    def expect_backward(self, is_last: bool) -> None:
        if self._sharding:
            self._sharding.expect(is_last)

    @torch.no_grad()
    def _sum_gradients(self) -> None:
        """Put each gradient on its local tensor, and sum over the data ranks those that FSDP has not."""
        names, sharded = self.trainable.shapes, self._sharding.parameters if self._sharding else set()
        used_here = self._sharding.take_used() if self._sharding else set()
        used_here |= {p for p in self._live.values() if p not in sharded and p.grad is not None}
        is_used = self._context.world.cpu_group.largest([self._live.get(name) in used_here for name in names])
        unsummed = []
        for name, used in zip(names, is_used, strict=True):
            if (parameter := self._live.get(name)) is None:
                continue
            local, gradient = self.ownership.parameters[name].local, parameter.grad
            if not used:
                parameter.grad = local.grad = None
                continue
            if isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
                if gradient.placements != parameter.placements:  # a partial sum, under sequence parallelism
                    gradient = parameter.grad = gradient.redistribute(placements=parameter.placements)
                gradient = gradient.to_local()
            if gradient is None or gradient.stride() != local.stride():
                # Fused optimizers and collectives pair values by their place in memory.
                gradient = torch.zeros_like(local) if gradient is None else torch.empty_like(local).copy_(gradient)
            local.grad = gradient
            if parameter not in sharded:
                unsummed.append(gradient)
        if self._context.dims.data_ranks > 1:
            in_buckets(unsummed, partial(dist.all_reduce, group=self._mesh.data_group))


def _copy_among(placed: Placed, name: str, axes: tuple[str, ...]) -> tuple[int, int]:
    """Which of how many copies this rank has of a tensor's part that is the same along `axes`."""
    # Tied weights live on several stages. Only copy 0 counts them, or the norm would be too large.
    (copy, copies), holders = placed.mesh.index_along(axes), placed.stage_ranks(name)
    return holders.index(placed.mesh.place["pp"]) * copies + copy, len(holders) * copies


def _shard_of(parameter: nn.Parameter, copy_among: Callable[[tuple[str, ...]], tuple[int, int]]) -> Shard:
    if not isinstance(parameter, DTensor):
        return Shard.whole(parameter, *copy_among(_SPLITTING_AXES))
    placements = zip(parameter.device_mesh.mesh_dim_names or (), parameter.placements, strict=True)
    split_axes = {axis for axis, placement in placements if not placement.is_replicate()}
    copy = copy_among(tuple(axis for axis in _SPLITTING_AXES if axis not in split_axes))
    with torch.no_grad():
        local = parameter.to_local().detach().requires_grad_(parameter.requires_grad)
    return Shard(local, tuple(parameter.shape), offset_of(parameter), *copy)


def _caveats(sharding: Sharding | None) -> Iterator[Caveat]:
    if sharding and not sharding.units:
        text = "The model has no blocks to shard by, so each forward gathers all of it. Give Task.blocks."
        yield Caveat(CaveatKind.COST, text)


def _raise(error: Exception) -> None:
    raise error
