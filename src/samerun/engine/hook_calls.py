"""Calls a run's hooks: it makes their events, seeds the generators for them, and decides when their errors surface."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from samerun.data.batches import MicroBatch
from samerun.distributed.connections import connections
from samerun.engine.hook_marks import HookMarks
from samerun.engine.pending import Pending
from samerun.engine.run import Run
from samerun.hooks.base import Event, RunningTrainer
from samerun.hooks.dispatch import Hooks


class HookCalls:
    trainer: RunningTrainer
    """Only while it is `attached`."""

    def __init__(self, run: Run, hooks: Hooks, pending: Pending) -> None:
        self._run, self.hooks, self._lines, self.marks = run, hooks, pending.lines, HookMarks(run, hooks, pending)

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
        if not (listeners := hooks.listeners[point]):
            return
        lines = self._lines.take(point, waiting)
        if waiting is not None:
            self.marks.begin(point, filter(listeners.__contains__, waiting))
        event = Event(trainer=self.trainer, model=run.placed.model.module, step=step, lines=lines, **fields)
        if not hooks.has_user_hook(point):  # the built-in ones neither use random numbers nor edit the model
            self._call_each(point, event, waiting)
            return
        run.runtime.generators.seed(point, step)
        with run.placed.layout.editing():
            self._call_each(point, event, waiting)

    def _call_each(self, point: str, event: Event, waiting: list[str] | None = None) -> None:
        """With `waiting`, one hook's error does not cost the others this call."""
        listeners, logged, first_error = self.hooks.listeners[point], self._run.log.added, None
        if waiting is None:
            for listener in listeners.values():
                listener(event)
            return
        for name in list(waiting):
            if logged and point == "after_eval":  # what one hook has logged is among the next one's metrics
                event = replace(event, metrics=MappingProxyType({**event.metrics, **logged}))
            try:
                if name in listeners:  # it may be gone from a resumed run
                    missed = self._lines.missed_by(name, point)
                    listeners[name](replace(event, lines=[*missed, *event.lines]) if missed else event)
                waiting.remove(name)
            except Exception as error:
                if self._ranks_have_stopped(error):
                    self.marks.cut_short(name)
                    raise
                first_error = first_error or error
        if first_error:
            raise first_error

    def _call_in_passes(self, point: str, micro: MicroBatch, **fields: Any) -> None:
        run, runner, generators = self._run, self._run.placed.runner, self._run.runtime.generators
        if not self.hooks.listeners[point]:
            return
        model, step = run.placed.model, run.counters.step + 1
        event = Event(trainer=self.trainer, model=model.module, step=step, micro_batch=micro.index, **fields)
        with generators.forked(), runner.allowing_collectives():  # a hook must not change the run's random numbers
            generators.seed(point, step, micro.index)
            self._call_each(point, event)
            model.seeder.check_rng_use(of_hook=True)

    def _ranks_have_stopped(self, error: Exception) -> bool:
        """Whether the other ranks are lost or have failed too, so that no further collective would be answered."""
        return connections.explain(error) or self._run.runtime.world.error_sync.is_shared(error)
