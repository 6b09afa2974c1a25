"""Undoes a step that has failed.

Passes can be undone, as they change only buffers, attributes and hooks' state. An update cannot, so from the first
update of a step to its end a rank has no whole step. So that a lost rank leaves no other in that state, nothing in
that time waits for a rank outside the `ddp` replica.
"""

import time
from collections.abc import Callable

from samerun.distributed.connections import connections
from samerun.engine.run import Run
from samerun.errors import TrainingError
from samerun.hooks.dispatch import Hooks


class Rollback:
    """A context manager for a step. If the step raises, it undoes the passes since the last `mark`."""

    def __init__(self, run: Run, hooks: Hooks) -> None:
        self.is_mid_step = self.has_partial_update = False
        """Both stay set after an error."""
        self._started, self._world, self._has_twins = 0.0, run.runtime.world, run.has_twins
        self._runner, self._buffers, self._hooks = run.placed.runner, run.placed.buffers, hooks
        self._undos: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        self.is_mid_step, self._started = True, time.perf_counter()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self.undo()
            return
        self.is_mid_step = self.has_partial_update = False
        self._world.error_sync.step_seconds = time.perf_counter() - self._started
        if self._world.gpu_watch:
            self._world.gpu_watch.end_update()

    def mark(self, is_first: bool, is_thorough: bool) -> None:
        """Before a phase's passes. Its first ones in a launch may set up anything, so all state is copied for them."""
        self._undos = [self._runner.mark_state()] if is_first else []
        if self._hooks.change_in_passes:
            self._undos.append(self._hooks.mark())
        self._buffers.begin(is_thorough)

    def undo(self) -> None:
        undos, self._undos = self._undos, []
        self._buffers.abandon()
        for undo in undos:
            undo()

    def begin_update(self) -> None:
        if self._world.gpu_watch:
            self._world.gpu_watch.begin_update(self._world.error_sync.step_seconds * self._has_twins)
        self.has_partial_update, self._undos = True, []

    def require_intact(self) -> None:
        """Before training goes on."""
        connections.require_open()
        if self.has_partial_update:
            raise TrainingError("This Trainer was interrupted in the middle of an update. Make a new one.")
        self.is_mid_step = False
