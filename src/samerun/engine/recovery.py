"""What happens after an error: the step in progress is rolled back, and the last whole one is saved.

Passes can be undone, as they change only buffers, attributes and hooks' state. An update cannot, so from the first
update of a step to its end there is nothing to go back to, and nothing is saved.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from samerun.data.watchdog import is_stall
from samerun.distributed.cpu_group import is_lost_connection
from samerun.distributed.error_sync import SECONDS_FOR_THE_SAME_ERROR
from samerun.engine.post_step import Pending
from samerun.engine.run import Run
from samerun.errors import CheckpointError, SamerunError, TrainingError
from samerun.hooks.dispatch import Hooks
from samerun.model.catalog import modules_with_extra_state

logger = logging.getLogger("samerun")


class Rollback:
    """A context manager for a step. If the step raises, it undoes the passes since the last `mark`."""

    def __init__(self, run: Run, hooks: Hooks) -> None:
        self.is_mid_step = self.has_partial_update = False
        """Both stay set after an error."""
        self.step_seconds = self._started = 0.0
        self._runner, self._buffers, self._hooks = run.placed.runner, run.placed.buffers, hooks
        self._undos: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        self.is_mid_step, self._started = True, time.perf_counter()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self.undo()
        else:
            self.is_mid_step = self.has_partial_update = False
            self.step_seconds = time.perf_counter() - self._started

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
        self.has_partial_update, self._undos = True, []

    def require_intact(self) -> None:
        """Before training goes on."""
        if self.has_partial_update:
            raise TrainingError("This Trainer was interrupted in the middle of an update. Make a new one.")
        self.is_mid_step = False


def rescue(run: Run, rollback: Rollback, pending: Pending, error: BaseException) -> bool:
    """Report the error to the other ranks, and save the last whole step with them. Returns whether that was done."""
    world = run.runtime.world
    if rollback.has_partial_update or is_lost_connection(error) or is_lost_connection(error.__cause__):
        return False
    seconds, is_intact = world.grace_seconds, True
    if rollback.is_mid_step:
        # Within about a step, the other ranks reach an error sync, or else wait for this one in another collective.
        seconds = min(seconds, SECONDS_FOR_THE_SAME_ERROR + 2 * rollback.step_seconds)
        # A forward may have changed extra state, which is too costly to copy for each step.
        is_intact = not any(modules_with_extra_state(run.placed.model.module))
    if not world.error_sync.report(error, seconds):
        return False
    try:
        with run.runtime.in_control(), world.error_sync.reporting_errors(world.grace_seconds), pending.saved():
            # The first rank's hooks are those whose state is saved.
            pending.stage, pending.waiting = world.cpu_group.on_first(lambda: (pending.stage, pending.waiting))
            if not world.error_sync.check(not is_intact)[0]:
                _save(run, "The data loader hangs" if is_stall(error) else "An error ends the run")
                return True
    except Exception as second:
        if world.rank == 0 and not isinstance(error, CheckpointError) and str(second) != str(error):
            logger.warning("Step %d could not be saved either. %s", run.counters.step, second)
    return False


def _save(run: Run, cause: str) -> None:
    """It deletes no earlier checkpoint, as the step at which an error came may be the worse one."""
    with suppress(SamerunError):
        run.log.flush()
    with suppress(CheckpointError):
        run.wait_for_save()
    if checkpoint := run.checkpointer.save(run.counters.step, run.log.scores, (), keeps_all=True):
        run.wait_for_save()
        if run.runtime.world.rank == 0:
            logger.warning("%s. Step %d is saved in %s, to go on from.", cause, run.counters.step, checkpoint)
