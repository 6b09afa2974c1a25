"""A stored run's config and task, for the commands that take a run folder and run its code."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samerun.cli import code
from samerun.config import FileConfig
from samerun.config.changes import is_accepted, moved
from samerun.config.files import ConfigSource, as_data
from samerun.config.layout import ParallelDims
from samerun.errors import InputError, listing
from samerun.paths import is_url

if TYPE_CHECKING:
    from samerun.checkpoint.history import Stretch
    from samerun.hooks import Hook
    from samerun.task import Task

_OVERRIDABLE = (
    *("task", "task_args", "hooks", "init.path"),
    *("batch.micro", "data.workers", "parallel", "compile", "deterministic"),
)


class StoredRun:
    """Overrides say where the code or the data is now, or give a URL's secrets."""

    def __init__(self, run: Path, overrides: Sequence[str] | None = None, layout: str | None = None) -> None:
        from samerun.checkpoint.history import History

        self.source, self._layout = source_of(run, overrides, _OVERRIDABLE), checked_layout(layout)
        self.history = History.of(run)

    def config(self, stretch: "Stretch") -> FileConfig:
        instead = "Make the same Trainer again, and call its replay(step)."
        settings = stored_settings(stretch.header, self.history.run_dir, instead)
        # The run's own layout is checked with its settings, and only then replaced.
        config = self.source.overriding(settings).updated(layout=self._layout)
        code.check_references(config, self.source)
        return config

    def task(self, stretch: "Stretch") -> tuple["Task", FileConfig]:
        return code.load_stored_task(self.config(stretch), self.source, stretch.header, self.history.run_dir)

    def moved(self) -> dict[str, Any]:
        """The overrides with which the run's config.yaml names the code and data where they are now."""
        saved, now = (newest := self.history.stretches[-1]).settings, as_data(self.config(newest))
        pairs = {key: (saved[key], now[key]) for key in ("task", "hooks")}
        pairs |= {f"task_args.{key}": (saved["task_args"].get(key), value) for key, value in now["task_args"].items()}
        return {key: new for key, (old, new) in pairs.items() if old != new}

    def load(self, stretch: "Stretch") -> tuple["Task", FileConfig, list["Hook"]]:
        task, config = self.task(stretch)
        return task, config, code.load_hooks(config, self.source)


def source_of(run: Path, overrides: Sequence[str] | None, overridable: Sequence[str]) -> ConfigSource:
    source = ConfigSource(Path("config.yaml") if is_url(run) else run / "config.yaml")
    for key in (override.partition("=")[0] for override in overrides or () if "=" in override):
        if not is_accepted(key, [*overridable]):
            hint = "Use --layout." if key == "layout" else f"It takes {listing(overridable, 20)}."
            raise InputError(f"{key} is no setting that this command can override. {hint}")
    return replace(source, overrides=overrides or ())


def checked_layout(layout: str | None) -> str:
    try:
        ParallelDims.parse(layout or "auto")
    except ValueError as error:
        raise InputError(f"--layout {error}") from None
    return layout or "auto"


def stored_settings(header: Mapping[str, Any], run_dir: Path, instead: str) -> dict[str, Any]:
    """A project that has moved as a whole has taken its code and data along. `instead` is for a run without code."""
    from samerun.checkpoint.history import as_given

    saved = as_given(header["settings"])
    move = (header["working_dir"], Path.cwd()) if "working_dir" in header else (saved["run_dir"], run_dir.resolve())
    if "task" not in saved:
        raise InputError(f"The run in {run_dir} was started from Python, so it does not name its task.\n{instead}")

    def follow(value: Any) -> Any:
        if isinstance(value, list):
            return [follow(item) for item in value]
        if isinstance(value, dict):
            return {follow(key): follow(item) for key, item in value.items()}
        new = moved(value, *move)
        return new if new != value and not exists(value) and exists(new) else value

    return saved | {key: follow(saved[key]) for key in ("task", "task_args", "hooks", "init")}


def exists(reference: str) -> bool:
    path = Path(reference.rpartition(".py:")[0] + ".py" if ".py:" in reference else reference)
    try:
        return path.exists() or any(Path(path.anchor).glob(str(path.relative_to(path.anchor))))
    except (OSError, ValueError):  # such as the home folder of whoever made the run
        return False
