"""Makes a task of a Python program anew, for steps that are computed again beside the trainer that has it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from samerun.checkpoint.history import Stretch
from samerun.config import Config
from samerun.config.files import as_data
from samerun.data.stream_start import StreamStart
from samerun.distributed.cpu_group import CpuGroup
from samerun.engine.placing import PlacedModel, loss_modules
from samerun.errors import InputError
from samerun.hooks import Hook
from samerun.hooks.dispatch import mark_states
from samerun.internals.core import child_slots, parameter_slots
from samerun.model.values import equal
from samerun.task import Task
from samerun.tensors.meta import LazyModel

_MOST_KEPT_BYTES = 2**28


class Spare:
    """Make it before training, which changes the hooks' state, a stream's, and the task's module instances."""

    def __init__(self, task: Task, config: Config, hooks: Sequence[Hook]) -> None:
        self._task, self._config, self._hooks = task, config, hooks
        self._reset_hooks, self.stream_start = _mark(hooks), StreamStart()
        self.stream_start.note(task.train_data)
        self._in_use: set[Tensor] = set()
        self.is_trained = False
        """Whether the task's own modules are all there is to copy, and may no longer be as they were at first."""

    def keep(self) -> None:
        """Copy those modules, unless they are large."""
        self.is_trained = isinstance(self._task.model, nn.Module)
        tensors = [tensor for module in self._modules() for tensor in (*module.parameters(), *module.buffers())]
        with suppress(InputError, RuntimeError, ValueError):  # a lazy parameter has no size
            if sum(tensor.nbytes for tensor in tensors if not tensor.is_meta) <= _MOST_KEPT_BYTES:
                self._task, self.is_trained = self._copy(), False

    def load(self, stretch: Stretch) -> tuple[Task, Config, list[Hook]]:
        config, now = self._config, as_data(self._config)
        # Stored settings have lost their secrets and any Python objects, so only those that differ are taken.
        then = {key: value for key, value in stretch.given.items() if stretch.settings[key] != now.get(key)}
        settings: dict[str, Any] = {key: then.get(key, getattr(config, key)) for key in Config.model_fields}
        self._reset_hooks()
        self.stream_start.rewind(self._task.train_data)
        self.stream_start.is_moved = True  # by the run that follows, perhaps
        return self._copy(), placed_as(config, Config(**settings | {"layout": "auto"})), [*self._hooks]

    @contextmanager
    def beside(self, placed: PlacedModel, ranks: CpuGroup) -> Iterator[None]:
        """Protects the trainer's model and the hooks' state from the task's code, which may hold that very model."""
        module, shards = placed.model.module, placed.weights.shards()
        self._in_use = {*module.parameters(), *module.buffers()}
        slots = [own for one in module.modules() for own in (child_slots(one), parameter_slots(one))]
        children, undos = [own.copy() for own in slots], [_mark(self._hooks), placed.runner.mark_state()]
        values = {name: shard.local.detach().to("cpu", copy=True) for name, shard in shards.items()}
        module.zero_grad()
        try:
            yield
        finally:
            self._in_use = set()
            for own, before in zip(slots, children, strict=True):
                own.clear()
                own.update(before)
            changed = [name for name, old in values.items() if not equal(shards[name].local.detach().cpu(), old)]
            for name in changed:
                shards[name].local.data.copy_(values[name])
            for undo in undos:
                undo()
        if ranks.largest([bool(changed) or any(tensor.grad is not None for tensor in module.parameters())])[0]:
            placed.weights.changed()
            raise InputError(
                "A hook, the loss or the function that builds the model has used the trainer's own model, and not the "
                "one that replays. The trainer's is as it was.\nUse event.model in a hook, and the model that a loss "
                "is given."
            )

    def _built(self, build: Callable[[], Any]) -> Any:
        """A function may put a module into each model that it builds, as it would a backbone that was loaded once."""
        if not isinstance(model := build(), nn.Module):
            return model
        shared = self._in_use & {*model.parameters(), *model.buffers()}
        self.is_trained = any(tensor.requires_grad for tensor in shared)
        return _copies([model])[id(model)] if shared else model

    def _modules(self) -> list[nn.Module]:
        task = self._task
        return [
            *loss_modules(task, task.criterion).values(),
            *([task.model] if isinstance(task.model, nn.Module) else []),
        ]

    def _copy(self) -> Task:
        memo = _copies(self._modules())

        def copied(value: Any) -> Any:
            return copy.deepcopy(value, memo) if id(getattr(value, "__self__", value)) in memo else value

        task = self._task
        phases = task.phases and {name: replace(one, loss=copied(one.loss)) for name, one in task.phases.items()}
        fields = {name: copied(getattr(task, name)) for name in ("model", "criterion", "loss", "embed", "batch_loss")}
        if self._in_use and not isinstance(task.model, nn.Module | LazyModel):
            fields["model"] = partial(self._built, task.model)
        return replace(task, phases=phases, **fields)


def _copies(modules: list[nn.Module]) -> dict[int, Any]:
    """By the id of each original."""
    memo: dict[int, Any] = {}
    try:
        if any(hasattr(tensor, "device_mesh") for module in modules for tensor in module.parameters()):
            raise TypeError("it is sharded")
        copy.deepcopy(modules, memo)
    except Exception as error:
        raise InputError(
            f"Computing steps again needs a copy of the task's modules, but that failed: {error}.\n"
            "Give Task.model as a function that builds the model anew."
        ) from None
    return memo


def _mark(hooks: Sequence[Hook]) -> Callable[[], None]:
    undos = []
    for hook in hooks:
        with suppress(Exception):  # a hook may have no state before its on_start, which then sets it
            undos.append(mark_states([hook]))

    def undo() -> None:
        for one in undos:
            one()

    return undo


def placed_as(launch: Config, stored: Config) -> Config:
    """The stored settings on the layout of this launch, which alone knows what fits its machines."""
    shaping = {key: getattr(stored.parallel, key) for key in ("sync_batchnorm", "param_dtype", "reduce_dtype")}
    return stored.updated(layout=launch.layout, parallel=launch.parallel.updated(**shaping))
