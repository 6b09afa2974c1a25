"""Which checkpoints of a run a command means, and their weights or the average of those."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.state import Registry, require_same_model
from samerun.checkpoint.store import Store, find_checkpoint, retrying_if_vanished, verified
from samerun.config import schema
from samerun.distributed.cpu_group import CpuGroup
from samerun.errors import InputError, listing
from samerun.model.ema import Ema
from samerun.model.weights import Weights
from samerun.tensors.lazy import LazyTensor
from samerun.tensors.shards import Shard


@dataclass(frozen=True)
class Choice:
    """What `--best`, `--step` or `--average` mean; with none of them, the newest intact checkpoint."""

    run_dir: Path
    best: bool = False
    step: int | None = None
    average: int | None = None
    settings: schema.Checkpoint | None = None
    """Those that say what is best. Default: the newest checkpoint's, which lack a change that has not been saved."""

    def __post_init__(self) -> None:
        if self.best + (self.step is not None) + (self.average is not None) > 1:
            raise InputError("Give only one of --best, --step and --average.")

    def checkpoints(self, ranks: CpuGroup) -> list[Checkpoint]:
        if not self.best and self.step is None and self.average is None:
            return [find_checkpoint(self.run_dir, "The run", ranks)]
        return [verified(path, ranks) for path in ranks.on_first(self._paths)]

    def _paths(self) -> list[Path]:
        store, run_dir, count = Store(self.run_dir), self.run_dir, self.average or 1
        if not (steps := store.steps()):
            raise InputError(f"{run_dir} is no run folder, or has no checkpoint yet.")
        if self.step is not None:
            if self.step not in steps:
                has = listing(map(str, steps), 20)
                raise InputError(f"{run_dir} has no checkpoint of step {self.step}. It has {has}.")
            return [store.path(self.step)]
        retention = store.retention()
        retention.settings = self.settings or retention.settings
        if not (best := retention.settings.best) and self.best:
            raise InputError(f"--best needs checkpoint.best, which the run in {run_dir} did not set. Use --step.")
        order = retention.ranked() if best else sorted(retention.scores, reverse=True)
        if len(order) < count:
            which = f" with a value of {best.metric}" if best else ""
            which += f" from after its data changed at step {retention.scored_after}" * (retention.scored_after >= 0)
            raise InputError(f"{run_dir} has {len(order)} checkpoints{which}, but {count} are needed.")
        return [store.path(step) for step in order[:count]]


def average_of(checkpoints: Sequence[Checkpoint], ema: bool) -> dict[str, LazyTensor]:
    """The mean of their weights, or of their EMAs. Integers, such as counters, come from the first."""
    sources = [checkpoint.weights(ema) for checkpoint in checkpoints]

    def read_into(name: str, shard: Shard) -> None:
        first = sources[0][name]
        total = torch.zeros_like(shard.local, dtype=torch.complex128 if first.dtype.is_complex else torch.float64)
        for source in sources:
            source[name].read_into(part := shard.like(torch.empty_like(total, dtype=source[name].dtype)))
            total += part.local
        shard.local.detach().copy_((total / len(sources)).to(first.dtype))

    return {
        name: replace(first, read_into=partial(read_into, name))
        if len(sources) > 1 and (first.dtype.is_floating_point or first.dtype.is_complex)
        else first
        for name, first in sources[0].items()
    }


def load_average(
    choice: Choice,
    state: Registry,
    weights: Weights,
    ema: Ema | None,
    ranks: CpuGroup,
    compare: Callable[[Checkpoint], None],
) -> list[int]:
    """Give a model the weights and EMA that `export` would write, unless `compare` refuses. Returns their steps."""

    @torch.no_grad()
    def load() -> list[int]:
        checkpoints = choice.checkpoints(ranks)
        for checkpoint in checkpoints:
            require_same_model(weights, checkpoint)
            compare(checkpoint)
        ranks.on_each(lambda: fill(checkpoints))  # so that all start again if one must
        return [checkpoint.step for checkpoint in checkpoints]

    def fill(checkpoints: Sequence[Checkpoint]) -> None:
        try:
            state.load(checkpoints[0], with_optimizer=False)
            for is_ema, shards in (False, weights.shards()), *([(True, ema.shards)] if ema else []):
                average = average_of(checkpoints, is_ema)
                for name, shard in shards.items() if len(checkpoints) > 1 else ():
                    average[name].read_into(shard)
        finally:
            weights.changed()

    return retrying_if_vanished(load)
