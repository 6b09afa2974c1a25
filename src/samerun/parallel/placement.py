"""Where each tensor lives on the mesh: replicated, sharded by fsdp, split by tp or ep, or on some of pp's stages."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from samerun.config.layout import ParallelDims
from samerun.config.parallel import passes_for
from samerun.data.order import DataRank
from samerun.device.memory import release_freed_memory
from samerun.distributed.mesh import DATA_AXES, WITHIN_REPLICA, Mesh, split_axes
from samerun.errors import SamerunError
from samerun.internals.core import offset_of
from samerun.model.build import Model, ModelOrBuilder
from samerun.parallel import agreement
from samerun.parallel.protocol import Context
from samerun.task import Task
from samerun.tensors.meta import LazyModel
from samerun.tensors.shards import Shard, is_split

if TYPE_CHECKING:
    from samerun.parallel.cp import RowCutting
    from samerun.parallel.ep import Experts
    from samerun.parallel.fsdp import FsdpUnit
    from samerun.parallel.pipeline.stages import Stages
    from samerun.parallel.tp import Plan


class MeshPlacement:
    """Takes the steps of `build_model`. A factor's code is imported only if it is used, as that can take seconds."""

    def __init__(self, task: Task, context: Context) -> None:
        self.task, self.context, dims = task, context, context.dims
        self.mesh = Mesh(dims, context.world)
        self.is_whole = not (dims.has_dtensors or dims.pp)
        """Whether every rank builds the whole model and keeps it."""
        in_turns = self.mesh.sizes["fsdp"] if context.exact else 1
        passes = partial(passes_for, context.parallel.pipeline_schedule, dims.pp)
        self.data_rank = DataRank(*self.mesh.index_along(DATA_AXES), dims.in_lockstep, in_turns, passes)
        self.data_group: Any = None
        if self.is_whole and not dims.cp and dims != ParallelDims():
            self.data_group = context.world.group
        elif dims.data_ranks > 1:
            self.data_group = self.mesh.group(DATA_AXES)
        self._devices: Any = self.mesh.devices() if dims.fsdp or dims.tp else None  # before the ranks take turns
        self._expert_devices: Any = self.mesh.expert_devices() if dims.ep else None
        self._cp_group = self.mesh.group(["cp"]) if dims.cp else None
        self.rows: RowCutting | None = None
        self.experts: Experts | None = None
        self.stages: Stages | None = None
        self.units: tuple[dict[int, FsdpUnit], list[FsdpUnit]] | None = None
        self._roots: dict[int, nn.Module] = {}
        """For each of this rank's stages, the module that has all of it."""
        self._blocks: list[nn.Module] = []
        self._plan: Plan | None = None
        self._fingerprint: agreement.Fingerprint = {}
        self._is_meta = False

    @contextmanager
    def building(self, given: ModelOrBuilder) -> Iterator[ModelOrBuilder]:
        """The ranks of a host take turns. Each builds the very model that one process would, and keeps its part.

        A model of meta parameters takes no memory, so once it is known to be one, the rest build at once.
        """
        if self.is_whole:
            yield given
            return
        ranks = self.context.world.background  # whose timeout allows for slow builds
        is_free = isinstance(given, nn.Module) or (isinstance(given, LazyModel) and given.is_all_meta)
        turn = 0 if is_free else self.context.world.local_rank
        turns, waited = ranks.largest([turn])[0] + 1, 0
        while waited < turn and not self._is_meta:
            self._is_meta, waited = any(ranks.on_each(lambda: False)), waited + 1
        try:
            yield given
        except SamerunError as error:
            ranks.on_each(partial(_raise, error))  # so that the ranks that wait raise it too
        release_freed_memory()
        for _ in range(waited, min(turns, 2) if self._is_meta else turns):
            ranks.on_each(lambda: self._is_meta)
        agreement.require_same(self._fingerprint, ranks)

    def cut(self, model: Model) -> Sequence[nn.Module]:
        entries, self._roots = model.catalog.entries, {0: model.module}
        if self.is_whole:
            return [model.module]
        if isinstance(self.task.model, nn.Module):
            agreement.broadcast_from_rank_0(model.module, entries, self.context.world.cpu_group)
        self._fingerprint = agreement.fingerprint(model.module, entries)
        sizes = {name: math.prod(entry.shape) for name, entry in entries.items()}
        self._is_meta = sum(sizes.get(name, 0) for name in model.meta_parameters.names) > 0.9 * sum(sizes.values())
        if not self.context.dims.pp:
            return [model.module]
        from samerun.parallel.pipeline.stages import Stages

        self.stages = Stages(self.task, model, self.context, self.mesh.place["pp"])
        self._roots = self.stages.roots
        return [layer for layers in self.stages.mine.values() for layer in layers]

    def split(self, model: Model) -> None:
        if self.context.dims.cp:
            from samerun.parallel.cp import RowCutting

            self.rows = RowCutting(model, *self.mesh.index_along(["cp"]), self._cp_group)
        if self.context.dims.fsdp:
            from samerun.parallel.fsdp import self_contained

            blocks = self_contained(self._roots.values(), model.blocks)
            self._blocks = [block for block in blocks if not (self.stages and self.stages.share(block))]
        if self.context.dims.tp:
            from samerun.parallel.tp import Plan

            self._plan = Plan(self.task.tensor_plan, model, self._devices["tp"], self.context.compile)
            # Also on the placeholders of other stages' weights, since one module may have both kinds.
            # Splitting moves a weight to the device, so a block is split only when it is about to be sharded.
            self._plan.apply(model.module, leaving=self._blocks)
        if self.context.dims.ep:
            from samerun.parallel.ep import Experts

            self.experts = Experts(model, self._expert_devices)
            for root in dict.fromkeys(self._roots.values()):
                self.experts.keep_own(root, leaving=self._blocks)

    def _split_block(self, block: nn.Module) -> None:
        if self._plan:
            self._plan.apply(block)
        if self.experts:
            self.experts.keep_own(block)

    def shard(self, model: Model) -> None:
        if self.stages:
            self.stages.tensors.guard_foreign()
            self.stages.tensors.follow_model()
        if self.context.dims.fsdp:
            from samerun.parallel.fsdp import shard_units

            self.units = shard_units(
                model, self._roots, self._blocks, self._split_block, self.context, self._devices, self.experts
            )
        else:
            for root in self._roots.values():
                root.to(self.context.world.device)
        if self.stages:
            self.stages.tensors.follow_layers()

    def holders(self, name: str) -> tuple[int, ...]:
        """The places along pp that hold a tensor."""
        return self.stages.tensors.ranks[name] if self.stages else (0,)

    def copy_number(self, name: str, tensor: Any = None, apart_from: Sequence[str] = ()) -> tuple[int, int]:
        """Which of its replica's copies this rank has of its part of a tensor, and how many those are."""
        distinct = {"pp", *apart_from, *(split_axes(tensor) if is_split(tensor) else ())}
        copy, copies = self.mesh.index_along([axis for axis in WITHIN_REPLICA if axis not in distinct])
        holders = self.holders(name)
        # Tied weights live on several stages. Only copy 0 counts them, or the norm would be too large.
        return holders.index(self.mesh.place["pp"]) * copies + copy, len(holders) * copies

    def shard_of(self, name: str, parameter: Any) -> Shard:
        """With the local values as a plain tensor, so that the update never meets a DTensor."""
        if not is_split(parameter):
            return Shard.whole(parameter, *self.copy_number(name))
        with torch.no_grad():
            local = parameter.to_local().detach().requires_grad_(parameter.requires_grad)
        return Shard(local, tuple(parameter.shape), offset_of(parameter), *self.copy_number(name, parameter))


def _raise(error: Exception) -> None:
    raise error
