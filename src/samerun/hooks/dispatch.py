"""The hooks of a run, the user's and the built-in ones: which listen at each point, and their saved state."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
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


def is_built_in(hook: Hook) -> bool:
    return type(hook).__module__.startswith("samerun.hooks.")


def mark_states(hooks: Iterable[Hook]) -> Callable[[], None]:
    """Returns a function that gives the hooks the state that they have now."""
    states = [(hook, copy.deepcopy(hook.state_dict())) for hook in hooks if overrides(hook, "state_dict")]

    def undo() -> None:
        for hook, state in states:
            hook.load_state_dict(copy.deepcopy(state))

    return undo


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
        self.stoppers = stoppers = [hook for hook in hooks if isinstance(hook, EarlyStopping)]
        hooks += trackers_for(log, lambda: any(hook.has_run_out for hook in stoppers))
        hooks.sort(key=lambda hook: type(hook) in _CALLED_LAST)
        own = [hook for hook in hooks if not is_built_in(hook)]
        self.is_quiet = any(isinstance(hook, Progress) and hook.is_quiet for hook in hooks)
        self._users_points = {point for point in POINTS for hook in own if overrides(hook, point)}
        for stopper in () if self.has_user_hook("after_eval") else stoppers:
            stopper.require_evaluated_metric()
        # Named by class, so that adding a hook of another kind does not mix up the saved states.
        self._named: dict[str, Hook] = {}
        seen = Counter[str]()
        for hook in hooks:
            kind = type(hook).__name__
            self._named[f"{kind}.{seen[kind]}"] = hook
            seen[kind] += 1
        self.saved_instead: dict[str, dict[str, Any]] = {}
        """Rank 0's state, on a rank that saves in its place."""
        self.listeners: dict[str, dict[str, Callable[[Event], None]]] = {
            point: {name: getattr(hook, point) for name, hook in self._named.items() if overrides(hook, point)}
            for point in POINTS
        }
        """By point, and by the hook's name."""
        self.stateful_followers = {
            name
            for name in self.listeners["after_step"]
            if overrides(self._named[name], "state_dict") and not is_built_in(self._named[name])
        }
        """The user's hooks whose saved state may hold what they have read in the log."""
        self.listen_in_passes = [hook for hook in hooks if any(overrides(hook, point) for point in _IN_PASSES)]
        self.change_in_passes = [hook for hook in self.listen_in_passes if overrides(hook, "state_dict")]

    def has_user_hook(self, point: str) -> bool:
        return point in self._users_points

    def may_log(self, metric: str) -> bool:
        """Whether a hook of the user's could give this name to `event.log`."""
        is_evaluated = metric.startswith(("val/", "val_ema/"))
        return self.has_user_hook("after_eval") or (self.has_user_hook("after_step") and not is_evaluated)

    def changes_in_passes(self, name: str) -> bool:
        return any(self._named[name] is hook for hook in self.change_in_passes)

    def changing_by(self, point: str) -> list[str]:
        """The hooks whose saved state may change at this point, or on the way there: in passes, or as they are made."""
        on_the_way = {"on_start": self._named, "after_step": filter(self.changes_in_passes, self._named)}
        called = {*self.listeners[point], *on_the_way.get(point, ())}
        return [name for name, hook in self._named.items() if name in called and overrides(hook, "state_dict")]

    def state_of(self, name: str) -> dict[str, Any]:
        return self.saved_instead[name] if name in self.saved_instead else self._named[name].state_dict()

    def mark(self) -> Callable[[], None]:
        """Returns a function that undoes what later passes do to the hooks' state."""
        return mark_states(self.change_in_passes)

    def release(self) -> None:
        for hook in self._named.values():
            hook._release()

    def forget_scores(self) -> None:
        """For when later scores cannot be compared with the earlier ones."""
        for stopper in self.stoppers:
            stopper.forget_scores()

    def state_dict(self) -> dict[str, Any]:
        return {name: state for name in self._named if (state := self.state_of(name))}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name in states.keys() & self._named.keys():
            self._named[name].load_state_dict(states[name])
