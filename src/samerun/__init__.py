"""samerun: a PyTorch training engine that gives the same run on any layout."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from samerun.errors import CheckpointError, InputError, SamerunError, Stopped, TrainingError
from samerun.version import __version__ as __version__

if TYPE_CHECKING:
    from samerun.config import Config
    from samerun.data.lanes import Shards
    from samerun.data.mixture import Mixture
    from samerun.data.packing import Packer
    from samerun.engine.launching import launch
    from samerun.engine.trainer import Trainer
    from samerun.hooks import EarlyStopping, Event, Hook, Profiler, Progress, Step, TensorBoard
    from samerun.model.step_context import current
    from samerun.task import Mean, Phase, Task

__all__ = [
    "CheckpointError",
    "Config",
    "EarlyStopping",
    "Event",
    "Hook",
    "InputError",
    "Mean",
    "Mixture",
    "Packer",
    "Phase",
    "Profiler",
    "Progress",
    "SamerunError",
    "Shards",
    "Step",
    "Stopped",
    "Task",
    "TensorBoard",
    "Trainer",
    "TrainingError",
    "current",
    "launch",
]

# Imported on first use, so that `samerun --help` and a settings error never wait for PyTorch.
_MODULES = {
    "Config": "config",
    "EarlyStopping": "hooks",
    "Event": "hooks",
    "Hook": "hooks",
    "Mean": "task",
    "Mixture": "data.mixture",
    "Packer": "data.packing",
    "Phase": "task",
    "Profiler": "hooks",
    "Progress": "hooks",
    "Shards": "data.lanes",
    "Step": "hooks",
    "Task": "task",
    "TensorBoard": "hooks",
    "Trainer": "engine.trainer",
    "current": "model.step_context",
    "launch": "engine.launching",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'samerun' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"samerun.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
