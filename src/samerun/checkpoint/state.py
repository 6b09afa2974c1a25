"""Everything that a run carries from step to step. Each part is registered once, under its name in the checkpoint."""

from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass, field
from types import SimpleNamespace
from typing import Any, Protocol

import torch

from samerun.checkpoint import trees
from samerun.checkpoint.format import SPECTRAL_NORMS, Checkpoint
from samerun.checkpoint.meeting import Meeting
from samerun.checkpoint.saver import Snapshot
from samerun.checkpoint.team import Team
from samerun.data.batches import Position
from samerun.distributed.world import World
from samerun.errors import InputError, listing
from samerun.model import values
from samerun.model.attributes import Attributes
from samerun.model.catalog import modules_with_extra_state
from samerun.model.ema import Ema
from samerun.model.spectral import SpectralNorm
from samerun.model.weights import Weights
from samerun.optim.eval_point import EvalPoint

ATTRIBUTES = "attributes"
_RESHAPED = "reshaped_buffers"


class Part(Protocol):
    def save(self, name: str, snapshot: Snapshot, /) -> None:
        """Add this rank's part."""

    def load(self, name: str, checkpoint: Checkpoint, /) -> None:
        """The checkpoint may be from another layout, and may lack this part."""


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class Registry:
    def __init__(self) -> None:
        self._parts: dict[str, Part] = {}
        self._of_optimizers: set[str] = set()
        self.views: list[Callable[[], AbstractContextManager[None]]] = []
        """Context managers that are entered for each snapshot, to put the state in the form in which it is saved."""

    def add(self, name: str, part: Part, of_optimizer: bool = False) -> None:
        """Parts are loaded in this order. `resume.optimizer: false` leaves out those of an optimizer."""
        assert name not in self._parts
        self._parts[name] = part
        if of_optimizer:
            self._of_optimizers.add(name)

    def snapshot(self, team: Team) -> Snapshot:
        snapshot = Snapshot(team)
        with ExitStack() as stack:
            for view in self.views:
                stack.enter_context(view())
            for name, part in self._parts.items():
                part.save(name, snapshot)
            snapshot.complete()
        return snapshot

    def require_savable(self) -> None:
        for name, part in self._parts.items():
            if isinstance(part, Small):
                trees.encode(part.owner.state_dict(), name, lambda _name, _tensor: None)

    @torch.no_grad()
    def load(self, checkpoint: Checkpoint, with_optimizer: bool) -> None:
        for name, part in self._parts.items():
            if with_optimizer or name not in self._of_optimizers:
                part.load(name, checkpoint)


@dataclass
class Counters:
    """How far the run is."""

    step: int = 0
    position: Position = field(default_factory=Position)

    def state_dict(self) -> dict[str, Any]:
        return self.position.saved()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = Position(**state)


@dataclass(frozen=True)
class Small:
    """State that rank 0 alone saves: it is the same on all ranks, or only rank 0's copy matters."""

    owner: Stateful

    def save(self, name: str, snapshot: Snapshot) -> None:
        if snapshot.team.is_first:
            snapshot.add_value(name, self.owner.state_dict())

    def load(self, name: str, checkpoint: Checkpoint) -> None:
        if name in checkpoint.manifest["state"]:
            self.owner.load_state_dict(checkpoint.value(name))


@dataclass(frozen=True)
class AttributesState:
    """What has changed outside `state_dict`. Ranks may differ in it, and equal values are written once."""

    attributes: Attributes
    world: World
    layout: str

    def save(self, name: str, snapshot: Snapshot) -> None:
        entries, team = self.attributes.state(), snapshot.team
        if not team.ranks.largest([bool(entries)])[0]:
            return
        mine = team.rank, {key: values.digest(entry) for key, entry in entries.items()}, [*self.attributes.inherited()]
        by_rank = {rank: (digests, old) for rank, digests, old in team.ranks.gather(mine)}
        firsts: dict[tuple[str, str], int] = {}
        writers = [
            {key: firsts.setdefault((key, digest), rank) for key, digest in by_rank[rank][0].items()}
            for rank in team.stand_ins
        ]
        for (key, _), writer in firsts.items():
            if writer == team.rank:
                snapshot.add_value(f"{name}/{writer}/{key}", entries[key])
        inherited = [by_rank[rank][1] for rank in team.stand_ins]
        # For another layout, each value is that of the first rank that has changed it.
        changed = [{key: own[key] for key in own.keys() - old} for own, old in zip(writers, inherited, strict=True)]
        merged = dict(ChainMap(*changed, *writers))
        if snapshot.team.is_first:
            snapshot.add_value(name, {"layout": self.layout, "by_rank": writers, "merged": merged})

    def load(self, name: str, checkpoint: Checkpoint) -> None:
        self.attributes.load(self.entries(name, checkpoint), self.world.device)

    def entries(self, name: str, checkpoint: Checkpoint) -> dict[str, Any]:
        """This rank's."""
        if not (saved := checkpoint.value(name)):
            return {}
        writers = saved["by_rank"][self.world.rank] if saved["layout"] == self.layout else saved["merged"]
        return {key: checkpoint.value(f"{name}/{writer}/{key}") for key, writer in writers.items()}


@dataclass(frozen=True)
class WeightsState:
    weights: Weights
    unchanging: Collection[str]

    def save(self, name: str, snapshot: Snapshot) -> None:
        snapshot.add_shards(f"{name}/", self.weights.shards(), self.unchanging)
        if self.weights.reshaped and snapshot.team.is_first:
            snapshot.add_value(_RESHAPED, sorted(self.weights.reshaped))

    def load(self, name: str, checkpoint: Checkpoint) -> None:
        try:
            for key, shard in self.weights.shards().items():
                checkpoint.read_into(f"{name}/{key}", shard)
        finally:
            self.weights.changed()  # a collective, so the other ranks may be waiting in it


@dataclass(frozen=True)
class EmaState:
    ema: Ema
    spectral_norms: Sequence[SpectralNorm]

    def save(self, name: str, snapshot: Snapshot) -> None:
        if not isinstance(snapshot.team.ranks, Meeting):
            self.ema.settle()
        elif self.spectral_norms and snapshot.team.is_first:  # no weight can be gathered, so the reader has to settle
            snapshot.add_value(SPECTRAL_NORMS, [asdict(norm) for norm in self.spectral_norms])
        snapshot.add_shards(f"{name}/", self.ema.shards)

    def load(self, name: str, checkpoint: Checkpoint) -> None:
        self.ema.restart()  # for what the saved run did not average
        for key in self.ema.shards.keys() & checkpoint.shapes(f"{name}/").keys():
            checkpoint.read_into(f"{name}/{key}", self.ema.shards[key])


@dataclass(frozen=True)
class TrainingPoint:
    """With a schedule-free optimizer, a checkpoint's weights are for evaluation. Training resumes from these."""

    point: EvalPoint

    def save(self, name: str, snapshot: Snapshot) -> None:
        snapshot.add_shards(f"{name}/", self.point.training_point or {})

    def load(self, name: str, checkpoint: Checkpoint) -> None:
        shards = self.point.owners.stepped
        with self.point.owners.editing():
            for key in shards.keys() & checkpoint.shapes(f"{name}/").keys():
                checkpoint.read_into(f"{name}/{key}", shards[key])


def model_state(weights: Weights, ema: Ema | None, teachers: Sequence[str]) -> Registry:
    """The parts that an evaluation needs. A run that trains adds more."""
    registry = Registry()
    prefixes = tuple(f"{teacher}." for teacher in teachers)
    registry.add("weights", WeightsState(weights, {n for n in weights.catalog.frozen if not n.startswith(prefixes)}))
    if ema:
        registry.add("ema", EmaState(ema, weights.catalog.spectral_norms))
    for key, module in modules_with_extra_state(weights.module):
        owner = SimpleNamespace(state_dict=module.get_extra_state, load_state_dict=module.set_extra_state)
        registry.add(f"extra/{key}", Small(owner))
    return registry


def require_same_model(weights: Weights, checkpoint: Checkpoint) -> None:
    """Compare names and shapes, after resizing the buffers that the saved run's forwards have made or resized."""
    saved, modules = checkpoint.shapes("weights/"), dict(weights.module.named_modules())
    for name in checkpoint.value(_RESHAPED) or ():
        if name.rpartition(".")[0] in modules:
            weights.reshape(name, checkpoint.read(f"weights/{name}") if name in saved else None)
    current = {name: entry.shape for name, entry in weights.catalog.entries.items()}
    if changed := [name for name in saved | current if saved.get(name) != current.get(name)]:
        details = [f"{n} ({saved.get(n, 'absent')} -> {current.get(n, 'absent')})" for n in changed]
        raise InputError(
            f"The model is not the one in {checkpoint.path}: {listing(details)}.\n"
            "Restore the model, or start a new run in another run_dir, with init.path to take what fits."
        )
