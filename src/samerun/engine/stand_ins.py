"""Finds, from how the ranks stand after a failure, the newest step that they can save, and who writes for whom."""

from collections.abc import Collection, Mapping, Sequence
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
    has_edited: bool
    """Whether the last hooks have changed this rank's weights."""
    flaw: str
    """Why this rank's state is not that of a whole step."""
    lacking: str
    """Why this rank does not know what the hooks have kept or logged on rank 0."""
    cause: Cause

    @property
    def progress(self) -> tuple[int, tuple[str, ...]]:
        return self.stage, tuple(self.waiting)


class Plan(NamedTuple):
    step: int
    stand_ins: list[int]
    """For each rank, the one that writes its share. Empty if no step can be saved."""
    obstacle: str
    """Why that is so."""
    members: list[int]
    """The ranks that have answered. The first stands in for rank 0."""
    cause: Cause


def are_in_step(standings: Collection[Standing]) -> bool:
    """Whether the ranks' weights belong together."""
    has_edited = any(one.has_edited for one in standings)
    return len({(one.step, one.flaw, has_edited and one.progress) for one in standings}) == 1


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
    """Once a hook has edited the weights, all writers' hooks must have come equally far. Rank 0 is preferred."""
    has_edited = any(one.has_edited for one in ready.values())
    by_progress = {ready[rank].progress: rank for rank in reversed(places[0]) if _knows_hooks(rank, ready.get(rank))}
    for first in sorted(by_progress.values()):
        able = {rank for rank, one in ready.items() if not has_edited or one.progress == ready[first].progress}
        if all(writers := [[rank for rank in place if rank in able] for place in places]):
            stand_ins = {
                rank: rank if rank in able else twins[number % len(twins)]
                for place, twins in zip(places, writers, strict=True)
                for number, rank in enumerate(place)
            }
            return [first, *(stand_ins[rank] for rank in range(1, len(stand_ins)))]
    return []


def _knows_hooks(rank: int, standing: Standing | None) -> bool:
    return standing is not None and (rank == 0 or not standing.lacking)


def _obstacle(standings: Mapping[int, Standing], places: Sequence[range], dims: ParallelDims) -> str:
    if gone := [str(rank) for place in places if standings.keys().isdisjoint(place) for rank in place]:
        return f"under {dims} no other rank holds the state of rank {listing(gone)}"
    if flawed := [rank for rank in sorted(standings) if standings[rank].flaw]:
        return f"{f'rank {flawed[0]}' if dims.processes > 1 else 'the run'} {standings[flawed[0]].flaw}"
    if 0 not in standings and (lacking := max(standings[rank].lacking for rank in standings.keys() & places[0])):
        return lacking
    if len({one.step for one in standings.values()}) == 1:
        return "a hook has edited the weights on only some of the ranks"
    return "the ranks that are left were not all at that step"
