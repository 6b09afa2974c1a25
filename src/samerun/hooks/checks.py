"""Refuses a hook that would not do what it looks like doing."""

import difflib
import inspect
from collections.abc import Iterator
from types import CodeType

from samerun.errors import InputError
from samerun.hooks.base import Hook

_PREFIXES = "before_", "after_", "on_"
POINTS = [name for name in vars(Hook) if name.startswith(_PREFIXES)]
_METHODS = [*POINTS, "state_dict", "load_state_dict"]


def overrides(hook: Hook, method: str) -> bool:
    return getattr(getattr(hook, method), "__func__", None) is not getattr(Hook, method)


def require_usable(hook: object) -> None:
    if not isinstance(hook, Hook):
        raise InputError(f"A hook must be an instance of samerun.Hook, but one is {hook!r}.", "hooks")
    kind, points = type(hook).__name__, f"The points are {', '.join(POINTS)}."
    for name, method in _unused_methods(hook).items():
        nearest = difflib.get_close_matches(name.lower(), _METHODS, n=1, cutoff=0.82)
        if nearest or _is_like_a_callback(name, method):
            hint = f"Did you mean {nearest[0]}?" if nearest else points
            raise InputError(
                f"{kind}.{name} is no hook point, so samerun would never call it. {hint}\n"
                f"If you call it yourself, name it _{name}.",
                "hooks",
            )
    if overrides(hook, "state_dict") and not overrides(hook, "load_state_dict"):
        raise InputError(f"{kind} has state_dict but no load_state_dict to resume with.", "hooks")
    if not any(overrides(hook, method) for method in (*POINTS, "state_dict")):
        raise InputError(
            f"{kind} has no effect, as it overrides no hook point. Add one, or remove it. {points}", "hooks"
        )


def _unused_methods(hook: Hook) -> dict[str, CodeType]:
    """The public methods that are not Hook's, and that the class itself does not use."""
    points = [inspect.getattr_static(hook, name) for name in _METHODS]
    unused, used = {}, set[str]()
    for kind in type(hook).__mro__:
        for name, member in vars(kind).items():
            if inspect.isfunction(member) and (code := getattr(inspect.unwrap(member), "__code__", None)):
                used.update(_words_in(code))
                # Another base class, such as a callback of another trainer, has its own callers.
                if issubclass(kind, Hook) and not (name.startswith("_") or name in _METHODS or member in points):
                    unused[name] = code
    return {name: code for name, code in unused.items() if name not in used}


def _words_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_in(constant)
        elif isinstance(constant, str):
            yield constant


def _is_like_a_callback(name: str, code: CodeType) -> bool:
    """Such as `after_epoch(self, event)`, or other trainers' `on_train_end`."""
    takes_event = bool({"event", "trainer"} & {*code.co_varnames[: code.co_argcount]})
    return name.startswith(_PREFIXES) and (takes_event or name.endswith(("_start", "_begin", "_end")))
