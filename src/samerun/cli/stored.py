"""A stored run's task is made under that run's defaults, and from its own copy of the model's files."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from samerun.checkpoint import model_copy
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.record import Record
from samerun.config import FileConfig
from samerun.config.changes import differences
from samerun.config.defaults import settled
from samerun.config.files import ConfigSource, as_data


@contextmanager
def as_stored(
    config: FileConfig, source: ConfigSource, checkpoint: Checkpoint | None, is_branch: bool = False
) -> Iterator[FileConfig]:
    """Gives the config to make the task with. `checkpoint` is None for a new run."""
    config = settled(config, checkpoint.manifest["settings"] if checkpoint else None, is_branch)
    using: AbstractContextManager[None] = nullcontext()
    if checkpoint and (model := _same_model(config, source, checkpoint)):
        config = config.model_copy(update={"task_args": config.task_args | {"model": model}})
        using = model_copy.read(Record.of(checkpoint.manifest), checkpoint.run_dir).in_use()
    with using:
        yield config


def _same_model(config: FileConfig, source: ConfigSource, checkpoint: Checkpoint) -> str | None:
    """`task_args.model`, if it names the checkpoint's. That may be a folder which is gone."""
    name, saved = config.task_args.get("model"), checkpoint.manifest
    if config.task != "language-model" or not isinstance(name, str) or "task" not in saved["settings"]:
        return None
    for model in name, str(source.resolve("task_args.model", name)):
        settings = as_data(config) | {"task_args": {"model": model}}
        if "task_args.model" not in differences(
            saved["settings"], settings, checkpoint.run_dir, saved.get("working_dir")
        ):
            return model
    return None
