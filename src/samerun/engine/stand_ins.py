"""Finds, from how the ranks stand after a failure, the newest step that they can save, and who writes for whom."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from samerun.config.layout import ParallelDims
from samerun.distributed.mesh import twins_of
from samerun.errors import listing


class Cause(IntEnum):
    """Why a rank has stopped. The largest among the ranks is why the run has."""

    OTHER_RANK = 0
    STALL = 1
    ERROR = 2


class Standing(NamedTuple):
    step: int
    stage: int
    waiting: list[str]
    """With `stage`, how far the step's hooks and evaluation have come."""
    flaw: str
    """Why this rank's state is not that of a whole step."""
    lacking_hooks: list[str]
    """Those whose state on rank 0 this rank does not know."""
    cause: Cause


class Plan(NamedTuple):
    step: int
    stand_ins: list[int]
    """For each rank, the one that writes its share. Empty if no step can be saved."""
    obstacle: str
    """Why that is so."""
    members: list[int]
    """The ranks that have answered. The first stands in for rank 0."""
    cause: Cause


def plan_for(standings: Mapping[int, Standing], dims: ParallelDims) -> Plan:
    """Ranks can be one step apart, as a collective may succeed on some and fail on others."""
    places = sorted({twins_of(rank, dims) for rank in range(dims.processes)}, key=min)
    steps = sorted({one.step for one in standings.values()}, reverse=True)
    cause = max(one.cause for one in standings.values())
    for step in steps:
        ready = {rank: one for rank, one in standings.items() if one.step == step and not one.flaw}
        if stand_ins := _stand_ins(ready, places):
            return Plan(step, stand_ins, "", sorted(standings, key=lambda rank: (rank != stand_ins[0], rank)), cause)
    return Plan(steps[0], [], _obstacle(standings, places, dims), sorted(standings), cause)


def _stand_ins(ready: Mapping[int, Standing], places: Sequence[range]) -> list[int]:
    """A hook may edit the weights. So where it can, it takes ranks whose hooks have come as far as the first one's."""

    def progress(rank: int) -> tuple[int, tuple[str, ...]]:
        return ready[rank].stage, tuple(ready[rank].waiting)

    def alike(twins: Sequence[int], first: int) -> list[int]:
        return [rank for rank in twins if progress(rank) == progress(first)]

    holders = [[rank for rank in place if rank in ready] for place in places]
    firsts = [0] if 0 in ready else [rank for rank in holders[0] if not ready[rank].lacking_hooks]
    if not (firsts and all(holders)):
        return []
    kinds = sorted({progress(rank): rank for rank in reversed(firsts)}.values())
    first = min(kinds, key=lambda rank: sum(not alike(twins, rank) for twins in holders))
    stand_ins: dict[int, int] = {}
    for place, twins in zip(places, holders, strict=True):
        writers = alike(twins, first) or twins
        writing = set(writers)
        stand_ins |= {rank: rank if rank in writing else writers[n % len(writers)] for n, rank in enumerate(place)}
    return [first, *(stand_ins[rank] for rank in range(1, len(stand_ins)))]


def _obstacle(standings: Mapping[int, Standing], places: Sequence[range], dims: ParallelDims) -> str:
    if gone := [str(rank) for place in places if standings.keys().isdisjoint(place) for rank in place]:
        return f"under {dims} no other rank holds the state of rank {listing(gone)}"
    if flawed := [rank for rank in sorted(standings) if standings[rank].flaw]:
        return f"{f'rank {flawed[0]}' if dims.processes > 1 else 'the run'} {standings[flawed[0]].flaw}"
    if hooks := sorted({name for rank in standings.keys() & places[0] for name in standings[rank].lacking_hooks}):
        return f"only rank 0 had the state of the hook {listing(name.rpartition('.')[0] for name in hooks)}"
    return "the ranks that are left were not all at that step"
