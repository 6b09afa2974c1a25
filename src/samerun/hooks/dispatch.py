"""Calls the hooks of a run, and costs nothing at a point that none overrides."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from samerun.config.schema import Log
from samerun.errors import InputError
from samerun.hooks.base import Event, Hook
from samerun.hooks.checks import POINTS, overrides, require_usable
from samerun.hooks.early_stopping import EarlyStopping
from samerun.hooks.progress import Progress
from samerun.hooks.tracker import TensorBoard, Tracker, trackers_for
from samerun.paths import is_url

_CALLED_LAST = EarlyStopping, TensorBoard, Tracker
"""So that they see what the other hooks log."""
_IN_PASSES = [name for name in POINTS if name.endswith(("_forward", "_loss", "_backward"))]


class Hooks:
    def __init__(self, given: Iterable[Hook], log: Log, run_dir: Path | None) -> None:
        hooks = list(given)
        for hook in hooks:
            require_usable(hook)
        if not any(isinstance(hook, Progress) for hook in hooks):
            hooks.append(Progress())
        if log.tensorboard:
            if run_dir is None:
                raise InputError("log.tensorboard writes to the run folder. Set run_dir.", "log.tensorboard")
            if is_url(run_dir):
                raise InputError(
                    "log.tensorboard adds to files in the run folder, which an object store cannot do.\n"
                    "Add the hook samerun.TensorBoard(folder), with a local folder.",
                    "log.tensorboard",
                )
            hooks.append(TensorBoard(run_dir / "tensorboard"))
        self._stoppers = stoppers = [hook for hook in hooks if isinstance(hook, EarlyStopping)]
        hooks += trackers_for(log, lambda: any(hook.has_run_out for hook in stoppers))
        hooks.sort(key=lambda hook: type(hook) in _CALLED_LAST)
        own = [hook for hook in hooks if not type(hook).__module__.startswith("samerun.hooks.")]
        self._users_points = {point for point in POINTS for hook in own if overrides(hook, point)}
        for stopper in () if self.has_user_hook("after_eval") else stoppers:
            stopper.require_evaluated_metric()
        self.held_lines: list[Mapping[str, Any]] = []
        """Lines of the log that wait for a point at which all hooks get them."""
        # Named by class, so that adding a hook of another kind does not mix up the saved states.
        self._named: dict[str, Hook] = {}
        seen = Counter[str]()
        for hook in hooks:
            kind = type(hook).__name__
            self._named[f"{kind}.{seen[kind]}"] = hook
            seen[kind] += 1
        self.listeners: dict[str, dict[str, Callable[[Event], None]]] = {
            point: {name: getattr(hook, point) for name, hook in self._named.items() if overrides(hook, point)}
            for point in POINTS
        }
        """By point, and by the hook's name."""
        self.listen_in_passes = [hook for hook in hooks if any(overrides(hook, point) for point in _IN_PASSES)]
        self.change_in_passes = [hook for hook in self.listen_in_passes if overrides(hook, "state_dict")]

    def has_user_hook(self, point: str) -> bool:
        return point in self._users_points

    def may_log(self, metric: str) -> bool:
        """Whether a hook of the user's could give this name to `event.log`."""
        is_evaluated = metric.startswith(("val/", "val_ema/"))
        return self.has_user_hook("after_eval") or (self.has_user_hook("after_step") and not is_evaluated)

    def call(
        self,
        point: str,
        event: Event,
        waiting: list[str] | None = None,
        is_final: Callable[[Exception], bool] = lambda _: True,
        logged: Mapping[str, float] | None = None,
    ) -> None:
        """With `waiting`, call only those hooks, and take each that succeeds out of it.

        One hook's error then does not cost the others this call, unless it `is_final`. What has been `logged` for an
        evaluation is among the next hook's metrics.
        """
        listeners, first_error = self.listeners[point], None
        # A hook that follows the log need not listen to these two points, and a repeated call reaches only some hooks.
        if point in ("after_save", "on_start") or not (waiting is None or waiting == list(listeners)):
            self.held_lines += event.lines
            event = replace(event, lines=())
        elif self.held_lines and point in ("after_step", "on_end"):
            event, self.held_lines = replace(event, lines=[*self.held_lines, *event.lines]), []
        if waiting is None:
            for listener in listeners.values():
                listener(event)
            return
        for name in list(waiting):
            if logged and point == "after_eval":
                event = replace(event, metrics=MappingProxyType({**event.metrics, **logged}))
            try:
                if name in listeners:  # it may be gone from a resumed run
                    listeners[name](event)
                waiting.remove(name)
            except Exception as error:
                if is_final(error):
                    raise
                first_error = first_error or error
        if first_error:
            raise first_error

    def mark(self) -> Callable[[], None]:
        """Returns a function that undoes what later passes do to the hooks' state."""
        states = [(hook, copy.deepcopy(hook.state_dict())) for hook in self.change_in_passes]

        def undo() -> None:
            for hook, state in states:
                hook.load_state_dict(state)

        return undo

    def release(self) -> None:
        for hook in self._named.values():
            hook._release()

    def forget_scores(self) -> None:
        """For when later scores cannot be compared with the earlier ones."""
        for stopper in self._stoppers:
            stopper.forget_scores()

    def state_dict(self) -> dict[str, Any]:
        return {name: state for name, hook in self._named.items() if (state := hook.state_dict())}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self._named.keys():
            self._named[name].load_state_dict(states[name])
