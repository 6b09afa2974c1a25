"""The ranks as a mesh with one named axis for each factor."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from samerun.config.layout import ParallelDims
from samerun.distributed.cpu_group import CpuGroup
from samerun.distributed.world import World

AXES = "pp", "ddp", "zero", "fsdp", "deepspeed", "tp"
"""From the outside in: tp communicates most, so its ranks are neighbours, and likely on one host."""
REPLICA_AXES = "ddp", "zero"
"""Ranks that differ only along these hold the same weights."""
DATA_AXES = *REPLICA_AXES, "fsdp", "deepspeed"
"""Ranks that differ along these read different samples."""
WITHIN_REPLICA = tuple(axis for axis in AXES if axis != "ddp")
"""Ranks that differ only along these hold all of the state between them, the optimizer's too."""


def twins_of(rank: int, dims: ParallelDims) -> range:
    """The ranks that differ from this one only along `ddp`, and itself."""
    stride, count = math.prod(getattr(dims, axis) or 1 for axis in AXES[AXES.index("ddp") + 1 :]), dims.ddp or 1
    first = rank - rank // stride % count * stride
    return range(first, first + count * stride, stride)


class Mesh:
    """A process group is made when it is first asked for, so all ranks must ask in the same order."""

    def __init__(self, dims: ParallelDims, world: World) -> None:
        self._dims, self._world = dims, world
        self.sizes = {axis: getattr(dims, axis) or 1 for axis in AXES}
        self._ranks = torch.arange(math.prod(self.sizes.values()), device="cpu").view(*self.sizes.values())
        self.place = dict(zip(AXES, (self._ranks == world.rank).nonzero()[0].tolist(), strict=True))
        """This rank's coordinates."""

    def index_along(self, axes: Sequence[str]) -> tuple[int, int]:
        """This rank's number among those that differ from it only along `axes`, and how many they are."""
        index, count = 0, 1
        for axis in axes:
            index, count = index * self.sizes[axis] + self.place[axis], count * self.sizes[axis]
        return index, count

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
        """The ranks of this pipeline stage, for DTensor and `fully_shard`, with the axes that the layout uses.

        Its groups are made here, as its own would not have the run's timeout.
        """
        axes: dict[str, Sequence[str]] = {"replicas": REPLICA_AXES} if self.index_along(REPLICA_AXES)[1] > 1 else {}
        axes |= {axis: [axis] for axis in ("fsdp", "tp") if getattr(self._dims, axis)}
        ranks = self._ranks[self.place["pp"]].view([self.index_along(along)[1] for along in axes.values()])
        groups = [self.group(along) for along in axes.values()]
        return DeviceMesh.from_group(groups, self._world.device.type, ranks, mesh_dim_names=tuple(axes))

    def _group(self, axes: Sequence[str], among: Sequence[int] | None, backend: str | None) -> Any:
        places = [AXES.index(axis) for axis in axes]
        lines = self._ranks.movedim(places, list(range(-len(places), 0))).reshape(-1, self.index_along(axes)[1])
        members = tuple(map(tuple, (lines if among is None else lines[:, list(among)]).tolist()))
        return _new_group(tuple(axes), members, backend, self._world.group_timeout, self._world.group)


@cache
def _new_group(
    _axes: tuple[str, ...], lines: tuple[tuple[int, ...], ...], backend: str | None, timeout: timedelta, _world: object
) -> Any:
    """Made once for each world. Axes never share a group, so their collectives can run side by side."""
    return dist.new_subgroups_by_enumeration([list(line) for line in lines], timeout, backend)[0]
