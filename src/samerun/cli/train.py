"""`samerun train`."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from samerun.cli import code, options
from samerun.cli.stored import StoredRun
from samerun.config import Config, FileConfig
from samerun.config.files import ConfigSource
from samerun.engine.local_ranks import run_on_ranks
from samerun.errors import InputError

if TYPE_CHECKING:
    from samerun.checkpoint.history import Stretch
    from samerun.distributed.world import World
    from samerun.engine.trainer import Trainer
    from samerun.hooks import Hook
    from samerun.task import Task


def train(config: options.ConfigFile, overrides: options.Overrides = None, layout: options.Layout = None) -> None:
    """Train, or go on training: the same command resumes a run that was stopped or killed."""
    train_from(ConfigSource(config, options.with_layout(overrides, layout)))


def train_from(source: ConfigSource, then: Callable[["Trainer"], None] | None = None) -> None:
    config = source.load()
    with source.locating_errors():
        code.check_references(config, source)
    run_on_ranks(config.layout, partial(_train, config, source, then))


def _train(config: FileConfig, source: ConfigSource, then: Callable[["Trainer"], None] | None) -> None:
    from samerun.engine.runtime import Runtime
    from samerun.engine.trainer import Trainer

    with source.locating_errors():
        runtime = Runtime.join(config)  # first, so that the task's code finds its own GPU selected
        config.on_layout(runtime.dims)
        task, config = code.load_coming_task(config, source, _branch_point(config, source, runtime.world))
        trainer = Trainer(task, config, code.load_hooks(config, source))
        trainer.fit()
        if then:
            then(trainer)


def _branch_point(config: FileConfig, source: ConfigSource, world: "World") -> Path | None:
    """The steps up to `resume.step` need the parent's own task, which a `Trainer` could not make."""
    from samerun.engine.replay.branching import branch_point
    from samerun.engine.replay.rerun import Rerun
    from samerun.engine.replay.spare import Spare, placed_as
    from samerun.engine.trainer import trainer_for

    def load(stretch: "Stretch") -> tuple["Task", Config, list["Hook"]]:
        assert config.resume.path is not None
        # A run from Python names no task, and the files of another may have moved. Its record vouches for this one.
        with suppress(InputError):
            task, then, hooks = StoredRun(config.resume.path).load(stretch)
            return task, placed_as(config, then), hooks
        task, now = code.load_stored_task(config, source, stretch.header, config.resume.path)
        return Spare(task, now, code.load_hooks(now, source)).load(stretch)

    with branch_point(config, world, lambda history: Rerun(history, load, trainer_for, world)) as path:
        return path
