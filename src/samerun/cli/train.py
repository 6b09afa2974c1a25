"""`samerun train`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from samerun.cli import code, options
from samerun.config import FileConfig
from samerun.config.files import ConfigSource
from samerun.engine.local_ranks import run_on_ranks

if TYPE_CHECKING:
    from samerun.engine.trainer import Trainer


def train(config: options.ConfigFile, overrides: options.Overrides = None, layout: options.Layout = None) -> None:
    """Train, or go on training: the same command resumes a run that was stopped or killed."""
    train_from(ConfigSource(config, options.with_layout(overrides, layout)))


def train_from(source: ConfigSource, then: Callable[["Trainer"], None] | None = None) -> None:
    config = source.load()
    with source.locating_errors():
        code.check_references(config, source)
    run_on_ranks(config.layout, partial(_train, config, source, then))


def _train(config: FileConfig, source: ConfigSource, then: Callable[["Trainer"], None] | None) -> None:
    from samerun.checkpoint.resume import coming_checkpoint
    from samerun.engine.runtime import Runtime
    from samerun.engine.trainer import Trainer

    with source.locating_errors():
        config.on_layout(Runtime.join(config).dims)  # first, so that the task's code finds its own GPU selected
        checkpoint, is_branch = coming_checkpoint(config)
        header, run_dir = (checkpoint.header, checkpoint.run_dir) if checkpoint else (None, None)
        task, config = code.load_stored_task(config, source, header, run_dir, is_branch)
        trainer = Trainer(task, config, code.load_hooks(config, source))
        trainer.fit()
        if then:
            then(trainer)
