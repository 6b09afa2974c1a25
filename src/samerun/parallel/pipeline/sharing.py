"""Keeps alike what the ranks of several stages each have a copy of."""

import zlib
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samerun.distributed.cpu_group import CpuGroup
from samerun.distributed.mesh import Mesh
from samerun.distributed.world import World
from samerun.errors import InputError, listing
from samerun.model.catalog import has_extra_state
from samerun.parallel.pipeline.cuts import Stage


def group_among(ranks: tuple[int, ...], mesh: Mesh, world: World) -> dist.ProcessGroup | None:
    """Those ranks of this rank's pipeline. Every rank of the run must ask, in the same order."""
    if len(ranks) == mesh.sizes["pp"]:
        return mesh.devices.get_group("pp")
    lines = mesh.devices.mesh[list(ranks)].flatten(1).T.tolist()
    return _group(tuple(map(tuple, lines)), world.group_timeout, world.group)


@cache
def _group(lines: tuple[tuple[int, ...], ...], timeout: timedelta, _world_group: object) -> Any:
    return dist.new_subgroups_by_enumeration([list(line) for line in lines], timeout)[0]


def require_equal_buffers(buffers: Mapping[str, Tensor], cpu_group: CpuGroup) -> None:
    """One process would update a shared buffer from stage after stage, which copies cannot do."""
    mine = {name: zlib.crc32(t.detach().cpu().flatten().view(torch.uint8).numpy().data) for name, t in buffers.items()}
    sums = {(name, value) for theirs in cpu_group.gather(mine) for name, value in theirs.items()}
    names = [name for name, _ in sorted(sums)]
    if differing := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise InputError(
            f"The forward changes {listing(differing, 3)}, which under pp must then belong to one stage.\n"
            "Let exactly one of Task.layers have the module with that buffer, or use fsdp.",
            "layout",
        )


class ExtraStates:
    """A module's extra state changes on the rank that runs it, but is saved by rank 0."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], stages: Sequence[Stage], rank: int) -> None:
        runs_on = {m: s.rank for s in stages for layer in layers[s.first : s.end] for m in layer.modules()}
        self._modules = [module for module in model.modules() if module in runs_on and has_extra_state(module)]
        self._mine = [index for index, module in enumerate(self._modules) if runs_on[module] == rank]

    def spread(self, cpu_group: CpuGroup) -> None:
        if not self._modules:
            return
        everyone = cpu_group.gather({index: self._modules[index].get_extra_state() for index in self._mine})
        for index, module in enumerate(self._modules):
            if index not in self._mine:
                module.set_extra_state(next(states[index] for states in everyone if index in states))
