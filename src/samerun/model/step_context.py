"""Where the run is, for the user's code to read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from samerun.errors import InputError


@dataclass(frozen=True)
class Current:
    step: int
    """The one being trained, from 1. In evaluation, the steps done."""
    total_steps: int


_current: Current | None = None
"""No context variable, as autograd recomputes blocks on threads of its own."""


def current() -> Current:
    """Inside a loss, a criterion or a forward: the run's `step` and `total_steps`."""
    if _current is None:
        raise InputError(
            "samerun.current() is known only while samerun runs the model: in a loss, a criterion or a forward.\n"
            "In a hook, read event.step and event.trainer.total_steps."
        )
    return _current


@contextmanager
def at(step: int, total_steps: int) -> Iterator[None]:
    global _current
    outer, _current = _current, Current(step, total_steps)
    try:
        yield
    finally:
        _current = outer
