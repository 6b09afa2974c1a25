"""Calls a run's hooks: it makes their events, seeds the generators for them, and decides when their errors surface."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from samerun.data.batches import MicroBatch
from samerun.distributed.cpu_group import is_lost_connection
from samerun.engine.run import Run
from samerun.hooks.base import Event, RunningTrainer
from samerun.hooks.dispatch import Hooks


class HookCalls:
    trainer: RunningTrainer
    """Only while it is `attached`."""

    def __init__(self, run: Run, hooks: Hooks) -> None:
        self._run, self.hooks = run, hooks

    @contextmanager
    def attached(self, trainer: RunningTrainer) -> Iterator[None]:
        """For as long as a loop is open. Both references make a cycle, so they must not outlast it."""
        self.trainer, objectives = trainer, self._run.placed.objectives if self.hooks.listen_in_passes else ()
        for objective in objectives:
            objective.listener = self._call_in_passes
        try:
            yield
        finally:
            del self.trainer
            for objective in objectives:
                objective.listener = None
            self.hooks.release()

    def call(self, point: str, waiting: list[str] | None = None, **fields: Any) -> None:
        """Between steps. `waiting` names the hooks to call, and is left with those that have failed."""
        run, hooks, step = self._run, self.hooks, self._run.counters.step
        if not hooks.listeners[point]:
            return
        lines = run.log.take_fresh()
        event = Event(trainer=self.trainer, model=run.placed.model.module, step=step, lines=lines, **fields)
        if not hooks.has_user_hook(point):  # the built-in ones neither draw random numbers nor edit the model
            hooks.call(point, event, waiting, self._others_have_left, run.log.added)
            return
        run.runtime.generators.seed(point, step)
        with run.placed.layout.editing():
            hooks.call(point, event, waiting, self._others_have_left, run.log.added)

    def _call_in_passes(self, point: str, micro: MicroBatch, **fields: Any) -> None:
        run, runner, generators = self._run, self._run.placed.runner, self._run.runtime.generators
        if not self.hooks.listeners[point] or runner.deferred_error:
            return
        model, step = run.placed.model, run.counters.step + 1
        event = Event(trainer=self.trainer, model=model.module, step=step, micro_batch=micro.index, **fields)
        with generators.forked(), runner.allowing_collectives():  # a hook must not change the run's random numbers
            generators.seed(point, step, micro.index)
            try:
                self.hooks.call(point, event)
                model.seeder.check_rng_use(of_hook=True)
            except Exception as error:
                if run.runtime.world.size == 1 or self._others_have_left(error):
                    raise
                runner.deferred_error = error

    def _others_have_left(self, error: Exception) -> bool:
        """Whether the other ranks are lost or have failed too, so that no further collective would be answered."""
        return is_lost_connection(error) or self._run.runtime.world.error_sync.is_reported(error)
