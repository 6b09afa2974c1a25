"""The ranks as a mesh with one named axis for each factor.

`ep` adds no ranks. It takes its axes out of `fsdp`, `zero` and `ddp`, in that order: `ddp=2,fsdp=8,ep=4` has an axis
`fsdp` of 2 and an axis `fsdp_ep` of 4. Together they shard all weights but the experts'.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from samerun.config.layout import ParallelDims
from samerun.distributed.cpu_group import CpuGroup
from samerun.distributed.world import World

AXES = "pp", "ddp", "ddp_ep", "zero", "zero_ep", "fsdp", "fsdp_ep", "deepspeed", "cp", "tp"
"""From the outside in: tp communicates most, so its ranks are neighbours, and likely on one host."""
EXPERT_AXES = "ddp_ep", "zero_ep", "fsdp_ep"
"""Ranks that differ along these hold different experts."""
ZERO_AXES = "zero", "zero_ep"
REPLICA_AXES = "ddp", "ddp_ep", *ZERO_AXES
"""Ranks that differ only along these hold the same weights, apart from experts."""
SHARD_AXES = "fsdp", "fsdp_ep", "cp"
"""fsdp shards over the ranks of cp too."""
DATA_AXES = *REPLICA_AXES, "fsdp", "fsdp_ep", "deepspeed"
"""Ranks that differ along these read different samples."""
TOKEN_AXES = *DATA_AXES, "cp"
"""Ranks that differ along these run different tokens, so their gradients are summed."""
WITHIN_REPLICA = tuple(axis for axis in AXES if axis != "ddp")
"""Ranks that differ only along these hold all of the state between them, the optimizer's too."""

_DEVICE_AXES = {"replicas": REPLICA_AXES, "fsdp": SHARD_AXES, "tp": ("tp",), "ep": EXPERT_AXES}
"""The dimensions of a DTensor's mesh."""


def sizes_of(dims: ParallelDims) -> dict[str, int]:
    sizes, ep = {name: size or 1 for name, size in asdict(dims).items()}, dims.ep or 1
    for axis in "fsdp", "zero", "ddp":
        sizes[f"{axis}_ep"] = taken = math.gcd(ep, sizes[axis])
        sizes[axis], ep = sizes[axis] // taken, ep // taken
    return {axis: sizes[axis] for axis in AXES}


def twins_of(rank: int, dims: ParallelDims) -> range:
    """The ranks that differ from this one only along `ddp`, and itself."""
    sizes = sizes_of(dims)
    stride, count = math.prod(sizes[axis] for axis in AXES[AXES.index("ddp") + 1 :]), sizes["ddp"]
    first = rank - rank // stride % count * stride
    return range(first, first + count * stride, stride)


def for_experts(axes: Sequence[str]) -> tuple[str, ...]:
    """Those of `axes` along which ranks have the same experts."""
    return tuple(axis for axis in axes if axis not in EXPERT_AXES)


def split_axes(tensor: Any) -> set[str]:
    """Those along which ranks hold different parts of a DTensor."""
    placed = zip(tensor.device_mesh.mesh_dim_names, tensor.placements, strict=True)
    return {axis for name, placement in placed if not placement.is_replicate() for axis in _DEVICE_AXES[name]}


class Mesh:
    """A process group is made when it is first asked for, so all ranks must ask in the same order."""

    def __init__(self, dims: ParallelDims, world: World) -> None:
        self.dims, self._world, self.sizes = dims, world, sizes_of(dims)
        self._ranks = torch.arange(math.prod(self.sizes.values()), device="cpu").view(*self.sizes.values())
        self.place = dict(zip(AXES, (self._ranks == world.rank).nonzero()[0].tolist(), strict=True))
        """This rank's coordinates."""

    def index_along(self, axes: Sequence[str]) -> tuple[int, int]:
        """This rank's number among those that differ from it only along `axes`, and how many they are."""
        index, count = 0, 1
        for axis in axes:
            index, count = index * self.sizes[axis] + self.place[axis], count * self.sizes[axis]
        return index, count

    def size(self, axes: Sequence[str]) -> int:
        return self.index_along(axes)[1]

    def group(self, axes: Sequence[str], among: Sequence[int] | None = None) -> Any:
        """The ranks that differ from this one only along `axes`, or those of them that have the numbers `among`."""
        return self._group(axes, among, None)

    def cpu_group(self, axes: Sequence[str]) -> CpuGroup:
        return CpuGroup(self._group(axes, None, "gloo"))

    def replica(self) -> World:
        """This rank's `ddp` replica. Once the gradients are summed, a step needs no other rank."""
        world, (rank, size) = self._world, self.index_along(WITHIN_REPLICA)
        if size == world.size:
            return world
        if size == 1:
            return World(world.device, world.timeout)
        on_cpu = self.cpu_group(WITHIN_REPLICA)
        group = on_cpu.group if world.device.type == "cpu" else self.group(WITHIN_REPLICA)
        return replace(world, rank=rank, size=size, group=group, cpu_group=on_cpu, is_replica=True)

    def devices(self) -> DeviceMesh:
        """For DTensor and `fully_shard`, with the dimensions that the layout uses."""
        return self._devices({name: _DEVICE_AXES[name] for name in ("replicas", "fsdp", "tp")})

    def expert_devices(self) -> DeviceMesh:
        """The same for experts: `ep` divides them, and what is left of the other factors shards or copies each part."""
        return self._devices(
            {name: for_experts(_DEVICE_AXES[name]) for name in ("replicas", "fsdp")} | {"ep": EXPERT_AXES}
        )

    def _devices(self, named: Mapping[str, Sequence[str]]) -> DeviceMesh:
        """Its groups are made here, as its own would not have the run's timeout."""
        used = {name: axes for name, axes in named.items() if getattr(self.dims, name, self.size(axes) > 1)}
        lines = self._lines([axis for axes in used.values() for axis in axes])
        ranks = lines[(lines == self._world.rank).any(1)].view([self.size(axes) for axes in used.values()])
        groups = [self.group(axes) for axes in used.values()]
        return DeviceMesh.from_group(groups, self._world.device.type, ranks, mesh_dim_names=tuple(used))

    def _lines(self, axes: Sequence[str]) -> torch.Tensor:
        """A row for each set of ranks that differ only along `axes`."""
        places = [AXES.index(axis) for axis in axes]
        return self._ranks.movedim(places, list(range(-len(places), 0))).reshape(-1, self.size(axes))

    def _group(self, axes: Sequence[str], among: Sequence[int] | None, backend: str | None) -> Any:
        lines = self._lines(axes)
        members = tuple(map(tuple, (lines if among is None else lines[:, list(among)]).tolist()))
        return _new_group(tuple(axes), members, backend, self._world.group_timeout, self._world.group)


@cache
def _new_group(
    _axes: tuple[str, ...], lines: tuple[tuple[int, ...], ...], backend: str | None, timeout: timedelta, _world: object
) -> Any:
    """Made once for each world. Axes never share a group, so their collectives can run side by side."""
    return dist.new_subgroups_by_enumeration([list(line) for line in lines], timeout, backend)[0]
