"""Which lines of the log each call of the hooks gets. A hook sees each line once, however the run is broken up."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from samerun.hooks.dispatch import Hooks
from samerun.log.lines import Line, Log


class LineFeed:
    def __init__(self, hooks: Hooks, log: Log) -> None:
        self._hooks, self._log = hooks, log
        self._held: list[Line] = []
        """They wait for a point at which all hooks get them."""
        self._in_call: list[Line] = []
        """Those of the latest `after_step` or `after_eval`."""
        self._repeated: list[Line] = []
        """Those of a call that another rank's failure has cut short, for when it is made again."""
        self._missed: list[Line] = []
        """They came in `on_end`, after the save that this run resumes from, so the hooks' saved state lacks them."""
        self._is_stopping = False

    def take(self, point: str, waiting: list[str] | None) -> list[Line]:
        """`waiting` names the hooks to call, at the points where a call may be made again."""
        lines = self._log.take_fresh()
        # A hook that follows the log need not listen to these two points, and a repeated call reaches only some hooks.
        if point in ("after_save", "on_start") or not (waiting is None or waiting == [*self._hooks.listeners[point]]):
            lines, self._held = [], self._held + lines
        elif point in ("after_step", "on_end"):
            lines, self._held = self._held + lines, []
        if waiting is not None:
            lines = self._in_call = self._repeated + lines
            self._repeated = []
        return lines

    def repeat(self) -> None:
        self._repeated = self._in_call

    def missed_by(self, name: str, point: str) -> list[Line]:
        return self._missed if point == "after_step" and name in self._hooks.stateful_followers else []

    def forget_missed(self) -> None:
        self._missed = []

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """For the save that only `on_end` follows."""
        self._is_stopping = True
        try:
            yield
        finally:
            self._is_stopping = False

    def state_dict(self, has_pending: bool) -> dict[str, Any]:
        missed, state = self._missed, {}
        if has_pending:
            self._held += self._log.take_fresh()
            state = {"lines": self._held, "repeated_lines": self._repeated}
        elif self._is_stopping and self._hooks.stateful_followers:
            missed = missed + self._held + self._log.fresh
        return state | ({"missed_lines": missed} if missed else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._missed = state.get("missed_lines", [])
        if "lines" in state:
            self._held, self._repeated = state["lines"], state.get("repeated_lines", [])

    def own_copy_of(self, line: Line) -> Line:
        """The waiting line that equals it, if any."""
        return next((own for own in self._repeated + self._held if own == line), line)
