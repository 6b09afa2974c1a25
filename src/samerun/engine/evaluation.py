"""Runs the model, or its EMA, on every sample of some data once: for scores, or for predictions."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from samerun.config import Config
from samerun.data.batches import LoadFailure, MicroBatch, StepBatch
from samerun.data.loading import Loader
from samerun.distributed.world import World
from samerun.engine.batches import require_same_stream
from samerun.engine.skips import Skips
from samerun.engine.step.measures import NotComputed
from samerun.engine.step.objective import Objective
from samerun.engine.step.runner import StepRunner
from samerun.errors import InputError, listing, suggest
from samerun.hooks.dispatch import Hooks
from samerun.log.lines import joined
from samerun.model import step_context
from samerun.model.ema import Ema

_ROUNDS_AHEAD = 16
_KINDS = "val", "val_ema"


class Watched(NamedTuple):
    """A logged value that the run needs."""

    metric: str
    watcher: str
    setting: str


@dataclass(frozen=True)
class Evaluator:
    runner: StepRunner
    objectives: Sequence[Objective]
    ema: Ema | None
    loaders: Mapping[str, Loader]
    """By the prefix of the metrics' names: a set's name and a slash, or nothing."""
    world: World
    skips: Skips | None

    def evaluate(self) -> dict[str, float]:
        scores = self._score("val")
        if self.ema:
            with self.ema.swapped_in():
                scores |= self._score("val_ema")
        return scores

    def predict(self, function: Callable[[Any, Any], Any]) -> list[Any]:
        """On the one set that it has. No sample is repeated for a rank that is idle, or replaced as it fails."""
        loader, world = self.loaders[""], self.world
        source, rank = replace(loader.source, skips_errors=False), replace(loader.data_rank, lockstep=False)
        rounds = self._rounds(replace(loader, source=source, data_rank=rank))
        predicting = self.runner.predicting(self.objectives[0], function)
        with closing(rounds), predicting as predict, world.error_sync.reporting_errors():
            mine = {micro.index: predict(micro) for micro in self._micro_batches(rounds, [])}
        results = {index: result for part in world.cpu_group.gather_to_first(mine) for index, result in part.items()}
        return [results[index] for index in sorted(results)]

    def dry_run(self, watched: Sequence[Watched], first_step: int) -> None:
        """Evaluate a few samples, so that an evaluation that cannot work fails before any step is spent.

        `first_step` is that of the first evaluation. A stream is left alone, since reading a part of it may move it on.
        """
        for set_name, loader in self.loaders.items():
            if loader.source.is_stream:
                continue
            wanted = [one for one in watched if self._set_of(one.metric) == set_name]
            with suppress(NotComputed):
                names = self._dry_names(set_name, partial(_first_rounds, loader))
                if all(one.metric in names for one in wanted):
                    continue
            # A metric may need more samples, as AUROC needs both classes, and a loss may give one only at some steps.
            with step_context.at(first_step, step_context.current().total_steps):
                self._check_on_whole_set(set_name, wanted)

    def _set_of(self, metric: str) -> str | None:
        """The first, for a score that names none of the sets. None for a value of training."""
        kind, _, rest = metric.partition("/")
        own = [name for name in self.loaders if rest.startswith(name)] or [*self.loaders]
        return own[0] if kind in _KINDS else None

    def _check_on_whole_set(self, set_name: str, wanted: Sequence[Watched]) -> None:
        try:
            names = self._dry_names(set_name, lambda _: self._rounds(self.loaders[set_name]))
        except NotComputed as error:
            raise InputError(
                f"{error}\nThis was a check before training, on all of {f'val_data {set_name[:-1]}'.strip()}. "
                'If only a trained model has a value, let the metric give float("nan") until then.'
            ) from error.__cause__
        for metric, watcher, setting in wanted:
            if metric not in names:
                hint = suggest(metric, names)
                raise InputError(f"{watcher} is {metric}, but the run logs {listing(names, 30)}.{hint}", setting)

    def _dry_names(self, set_name: str, rounds_for: Callable[[Objective], Generator[StepBatch]]) -> list[str]:
        means = joined({o.phase: self._means(o, rounds_for(o), [], is_dry_run=True) for o in self.objectives})
        names = [f"{kind}/{set_name}{name}" for kind in _KINDS[: 1 + bool(self.ema)] for name in means]
        return names + [f"val/{set_name}skipped_samples"] * bool(self.skips)

    def _score(self, prefix: str) -> dict[str, float]:
        scores: dict[str, float] = {}
        for set_name, loader in self.loaders.items():
            failures: list[LoadFailure] = []
            means = joined({o.phase: self._means(o, self._rounds(loader), failures) for o in self.objectives})
            scores |= {f"{prefix}/{set_name}{name}": mean for name, mean in means.items()}
            if self.skips:
                count = self.skips.count("val_data", failures, loader.source.length or 0)
                scores[f"val/{set_name}skipped_samples"] = float(count)
        return scores

    def _rounds(self, loader: Loader) -> Generator[StepBatch]:
        with closing(loader.once()) as rounds:
            for batch in rounds:
                if loader.source.is_stream:
                    require_same_stream(loader.source, batch.position, self.world)
                yield batch

    def _means(
        self, objective: Objective, rounds: Generator[StepBatch], failures: list[LoadFailure], is_dry_run: bool = False
    ) -> dict[str, float]:
        checking = objective.checking_scores() if is_dry_run else nullcontext()
        with closing(rounds), self.world.error_sync.reporting_errors(), checking:
            return self.runner.evaluate(objective, self._micro_batches(rounds, failures), is_dry_run)

    def _micro_batches(self, rounds: Iterator[StepBatch], failures: list[LoadFailure]) -> Iterator[MicroBatch]:
        """The ranks sync every few rounds, so that they soon notice one that has failed."""
        world = self.world
        while True:
            ahead = list(islice(rounds, _ROUNDS_AHEAD if world.size > 1 else 1))
            if not world.error_sync.check(bool(ahead))[0]:
                return
            for batch in ahead:
                failures.extend(batch.failures)
                yield from batch.micro_batches


def _first_rounds(loader: Loader, objective: Objective) -> Generator[StepBatch]:
    with closing(replace(loader, source=replace(loader.source, workers=0)).once()) as rounds:
        for batch in islice(rounds, objective.rounds_per_loss):
            yield replace(batch, micro_batches=[micro.copy() for micro in batch.micro_batches])


def watched_metrics(config: Config, hooks: Hooks) -> list[Watched]:
    """Those that no hook of the user's could log."""
    sections = {"checkpoint.best": config.checkpoint.best, "schedule.plateau": config.schedule.plateau}
    for phase in config.phases:
        if (plateau := config.recipe_of(phase).schedule.plateau) != config.schedule.plateau:
            sections[f"phases.{phase}.schedule.plateau"] = plateau
    watched = [Watched(one.metric, f"{key}.metric", f"{key}.metric") for key, one in sections.items() if one]
    watched += [Watched(stopper.metric, "EarlyStopping's metric", "hooks") for stopper in hooks.stoppers]
    return [one for one in watched if not hooks.may_log(one.metric)]


def require_named_metrics(config: Config, val_data: object, hooks_may_log: bool) -> None:
    """With named sets there is no `val/loss`, which is the default of both settings."""
    for key, section in ("checkpoint.best", config.checkpoint.best), ("schedule.plateau", config.schedule.plateau):
        kind, _, rest = section.metric.partition("/") if section else ("", "", "")
        if hooks_may_log and rest.rpartition("/")[2] != "loss":
            continue
        if isinstance(val_data, Mapping) and kind in _KINDS and rest.partition("/")[0] not in val_data:
            raise InputError(
                f"{key}.metric is {kind}/{rest}, but val_data has the named sets {listing(val_data)}. "
                f"Choose one, as in {kind}/{next(iter(val_data))}/loss.",
                f"{key}.metric",
            )
