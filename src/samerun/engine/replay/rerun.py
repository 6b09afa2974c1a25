"""Trains a stored run again up to a step, from the nearest checkpoint, and holds each step to the run's log."""

import gc
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from samerun.checkpoint.format import Damaged, Vanished
from samerun.checkpoint.history import History, Stretch
from samerun.checkpoint.store import Store, verified
from samerun.config import Config, FileConfig
from samerun.config.layout import ParallelDims
from samerun.config.schema import Checkpoint, Log, Resume
from samerun.distributed.world import World
from samerun.engine.inspecting import Inspector
from samerun.engine.replay.following import Follower, Verdict
from samerun.engine.run import Run, build_run
from samerun.engine.runtime import Runtime
from samerun.errors import InputError, TrainingError
from samerun.hooks import EarlyStopping, Hook, Progress, Step
from samerun.hooks.checks import overrides
from samerun.hooks.dispatch import Hooks, is_built_in
from samerun.storage import storage_of
from samerun.task import Task


class Stepping(Protocol):
    """A `Trainer`."""

    def steps(self) -> Iterator[Step]: ...


Inspect = Callable[[Run, Hooks], Mapping[int, Inspector]]


@dataclass(frozen=True)
class Rerun:
    history: History
    load: Callable[[Stretch], tuple[Task, Config, list[Hook]]]
    """A new task, with the settings of that stretch on the layout at hand."""
    trainer_for: Callable[[Run, Hooks], Stepping]
    world: World
    is_quiet: bool = False
    lacks_first_weights: Callable[[], bool] = bool
    """Whether the model that was last built is a copy of one that has been trained."""

    def start_for(self, step: int) -> int:
        """The newest intact checkpoint up to this step, or 0. It reads all of that checkpoint."""
        for saved in reversed([saved for saved in self.history.checkpoints if saved <= step]):
            with suppress(Damaged, Vanished):
                verified(Store(self.history.run_dir).path(saved), self.world.cpu_group).release()
                return saved
        return 0

    def train(self, start: int, last: int, inspect: Inspect | None = None, saves_to: Path | None = None) -> Verdict:
        """Compute the steps after `start` up to `last`. With `saves_to`, that run folder gets a checkpoint of `last`.

        Each launch of the stored run is followed by one here, which goes on from a temporary checkpoint.
        """
        history, has_checkpoint = self.history, start in self.history.checkpoints
        ends = [one.until for one in history.stretches if one.until is not None and start < one.until < last]
        legs = [(history.at(end), after, end) for after, end in zip([start, *ends], [*ends, last], strict=True)]
        follower, source = Follower(history, start, last, self.is_quiet), history.run_dir if has_checkpoint else None
        with scratch_folder(self.world, saves_to and saves_to / ".scratch") as scratch:
            self.world.cpu_group.on_first(lambda: storage_of(scratch).make_folder(scratch))
            for stretch, after, end in legs:
                target = saves_to if end == last else scratch / f"after-{end}"
                path = source and Store(source).path(after)
                self._train(_Leg(stretch, after, end, path, target, scratch), follower, inspect, bool(saves_to))
                gc.collect()  # a sharded model has cycles, and the next one needs its memory
                if after != start and source and self.world.rank == 0:
                    storage_of(source).remove(source)
                source = target
        return self.world.cpu_group.on_first(follower.verdict)

    def _train(self, leg: "_Leg", follower: "Follower", inspect: Inspect | None, keeps_all_state: bool) -> None:
        task, config, hooks = self.load(leg.stretch)
        # The other built-in hooks only show the run, or send it elsewhere.
        hooks = [one for one in hooks if not is_built_in(one) or (keeps_all_state and isinstance(one, EarlyStopping))]
        evaluates = leg.stretch.has_plateau or any(overrides(hook, "after_eval") for hook in hooks)
        runtime = Runtime.join(config := _for_rerun(config, leg, evaluates, self.world.size))
        run = build_run(task, config, runtime)
        self._require_same_task(run, leg, evaluates)
        if self.lacks_first_weights() and not leg.checkpoint:
            raise InputError(
                f"{self.history.run_dir} has no checkpoint from before step {leg.end}, and the initial weights are "
                "gone, as Task.model is large or reuses a module.\nGive a function that builds the model anew."
            )
        run = replace(run, config=run.config.updated(run_dir=leg.scratch))  # for hooks that write to the run folder
        dispatch = Hooks([*hooks, follower, Progress(quiet=True)], config.log, None)
        # The run does not end here, so no hook may publish this model as its result.
        dispatch.listeners["on_end"] = {f"{Follower.__name__}.0": follower.on_end}
        run.inspectors.update(inspect(run, dispatch) if inspect else {})
        trainer = self.trainer_for(run, dispatch)
        follower.begin(leg.stretch, Stretch(leg.after, None, run.checkpointer.launch()))
        for step in trainer.steps() if leg.after < leg.end else ():
            if step.number == leg.end:
                break
        if run.counters.step < leg.end:
            raise TrainingError(f"A hook has stopped the run at step {run.counters.step}, where it once went on.")
        if leg.saves_to:
            with runtime.in_control():
                run.checkpointer.save_as(leg.saves_to, leg.stretch.header, run.log.scores)

    def _require_same_task(self, run: Run, leg: "_Leg", evaluates: bool) -> None:
        with run.runtime.in_control():
            found = leg.stretch.record.differences(run.record(reads_samples=True))
        if lines := [line for key, line in found.items() if evaluates or key != "val_data"]:
            raise InputError(
                "\n  ".join([f"The task is not the one that trained step {leg.end} of {self.history.run_dir}:", *lines])
                + "\nThat step can be computed again only with the data and the model as they were. Restore them."
            )


@dataclass(frozen=True)
class _Leg:
    """The steps of one stretch that are computed again."""

    stretch: Stretch
    after: int
    end: int
    checkpoint: Path | None
    """Of the step `after`."""
    saves_to: Path | None
    scratch: Path


def _for_rerun(config: Config, leg: _Leg, evaluates: bool, processes: int) -> Config:
    """Settings that write nothing. The task is compared with the stretch's record, so the checkpoint's may differ."""
    is_first = leg.after == leg.stretch.after
    # A stream that is accepted as changed would be read from its start.
    has_other_data = is_first and any(change.startswith("train_data") for change in leg.stretch.changes)
    accepted = has_other_data or [*FileConfig.model_fields, "classes", "model", "Task"]
    keeps_optimizer = leg.stretch.keeps_optimizer or not (is_first and leg.checkpoint)
    resume = Resume(path=leg.checkpoint, optimizer=keeps_optimizer, accept_changes=accepted)
    config = config.updated(
        run_dir=None,
        stop_after=None,
        max_skipped=sys.maxsize,
        resume=resume,
        checkpoint=Checkpoint(),
        log=Log(every=config.log.every),
        eval={
            "every": config.eval.every if evaluates else None,
            "at_start": config.eval.at_start and evaluates and not leg.checkpoint,
        },
    )
    try:
        config.on_layout(ParallelDims.parse(config.layout, processes))
    except InputError:
        return config.updated(exact=False)  # some layouts refuse it, and any other mistake is found again
    return config


@contextmanager
def scratch_folder(world: World, inside: Path | None) -> Iterator[Path]:
    """Where all ranks can write a checkpoint: in that folder, or in the first rank's temporary one."""
    with ExitStack() as stack:
        yield inside or world.cpu_group.on_first(
            lambda: Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="samerun-")))
        )
        world.cpu_group.gather(None)  # until all have read it
