"""What follows a step's update: the log, the hooks, an evaluation and a save.

An error in these leaves the weights whole, so the step is saved all the same. The last step is also saved before its
evaluation. Such a checkpoint records what is still owed, and the next start does that first. So the run ends as the
unbroken one does.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import IntEnum
from types import MappingProxyType
from typing import Any, Protocol

from torch import Tensor

from samerun.data.watchdog import is_stall
from samerun.distributed.cpu_group import is_lost_connection
from samerun.engine.run import Run
from samerun.engine.session import Session
from samerun.errors import CheckpointError, SamerunError, TrainingError
from samerun.hooks.dispatch import Hooks
from samerun.log import additions

logger = logging.getLogger("samerun")


class _Stage(IntEnum):
    AFTER_STEP = 0
    EVALUATION = 1
    AFTER_EVAL = 2
    DONE = 3


class CallHooks(Protocol):
    def __call__(self, point: str, waiting: list[str] | None = None, **fields: Any) -> None: ...


class PostStep:
    def __init__(
        self, run: Run, session: Session, hooks: Hooks, call: CallHooks, evaluate: Callable[[], dict[str, float]]
    ) -> None:
        self._run, self._session, self._hooks, self._call, self._evaluate = run, session, hooks, call, evaluate
        self._stage = _Stage.DONE
        self._waiting: list[str] = []
        """The hooks that have yet to be called at this stage."""
        self._metrics: Mapping[str, Tensor] = {}
        self._scores: dict[str, float] = {}
        self._saves_what_is_owed = False

    @property
    def is_owed(self) -> bool:
        return self._stage != _Stage.DONE

    @property
    def owes_evaluation(self) -> bool:
        return self._stage <= _Stage.EVALUATION

    def owe(self, metrics: Mapping[str, Tensor]) -> None:
        """A step has been made."""
        self._stage, self._waiting, self._metrics = _Stage.AFTER_STEP, self._hooks.listeners_at("after_step"), metrics

    def carry_out(self, is_time_to_save: bool) -> None:
        run, step = self._run, self._run.counters.step
        cadences, log, checkpointer = run.cadences, run.log, run.checkpointer
        logs = cadences.logs_at(step)
        checkpointer.outdate()
        if self._stage == _Stage.AFTER_STEP:
            if logs:
                self._flush()
            self._call_with_line("after_step", self._metrics, is_on_host=logs)
            self._stage = _Stage.EVALUATION
        if self._stage == _Stage.EVALUATION and cadences.evaluates_at(step):
            if step == cadences.last_step:
                self._save_ahead()
            self._scores = self._evaluate()
            self._stage, self._waiting = _Stage.AFTER_EVAL, self._hooks.listeners_at("after_eval")
            log.add_evaluation(step, self._scores)
        if self._stage == _Stage.AFTER_EVAL:
            self._call_with_line("after_eval", MappingProxyType(self._scores), is_on_host=True)
            run.runtime.world.error_sync.check()  # so that the schedules move on all ranks or on none
            for phase in run.phases:
                if phase.updater.schedule.plateau and cadences.watches_plateau_at(step):
                    phase.updater.schedule.plateau.observe(log.scores)
        self._stage = _Stage.DONE
        checkpointer.try_out(step)
        if (
            (logs and checkpointer.enters_best(step, log.scores, self._hooks.may_log))
            or is_time_to_save
            or cadences.saves_at(step)
        ):
            self.save()

    def save(self) -> None:
        run = self._run
        self._flush()
        self._session.wait_for_save()
        checkpoint = run.checkpointer.save(run.counters.step, run.log.scores, run.log.blow_up.calm_steps)
        run.cadences.note_save()
        if checkpoint and self._hooks.listen_to("after_save"):
            self._session.wait_for_save()
            self._call("after_save", checkpoint=checkpoint)

    def rescue(self, error: BaseException, seconds: float, may_save: bool) -> bool:
        """Save the last whole step, if all ranks hear of the error within `seconds`. Says whether it has."""
        run, world = self._run, self._run.runtime.world
        if (
            is_lost_connection(error)
            or is_lost_connection(error.__cause__)
            or not world.error_sync.tell(error, seconds)
        ):
            return False
        self._saves_what_is_owed = True
        try:
            with run.runtime.in_control(), world.error_sync.telling(world.patience):
                # The first rank's hooks are those whose state is saved.
                self._stage, self._waiting = world.cpu_group.on_first(lambda: (self._stage, self._waiting))
                if not world.error_sync.check(not may_save)[0]:
                    self._save_and_keep_all("The data loader hangs" if is_stall(error) else "An error ends the run")
                    return True
        except Exception as second:
            if world.rank == 0 and not isinstance(error, CheckpointError) and str(second) != str(error):
                logger.warning("Step %d could not be saved either. %s", run.counters.step, second)
        finally:
            self._saves_what_is_owed = False
        return False

    def state_dict(self) -> dict[str, Any]:
        if not self._saves_what_is_owed:
            return {}
        self._hooks.held_lines += self._run.log.take_fresh()
        state = {"stage": self._stage.name.lower(), "hooks": self._waiting, "lines": self._hooks.held_lines}
        log = self._run.log
        of_log = {"scores": log.scores, "newest": [*log.newest.items()], "added": dict(log.added)}
        return state | {"metrics": dict(self._metrics), "evaluation": self._scores} | of_log

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._stage, self._waiting = _Stage[state["stage"].upper()], state["hooks"]
            self._metrics = {name: value.to(self._run.runtime.world.device) for name, value in state["metrics"].items()}
            self._scores, self._run.log.scores = state["evaluation"], state["scores"]
            self._hooks.held_lines = state["lines"]
            newest = dict(state.get("newest", ()))  # as one object with a held line, which then gets what is added
            self._run.log.newest = next((line for line in state["lines"] if line == newest), newest)
            self._run.log.added |= state.get("added", {})

    def _call_with_line(self, point: str, metrics: Mapping[str, Any], is_on_host: bool) -> None:
        if not self._hooks.may_edit_at(point):
            self._call(point, self._waiting, metrics=metrics)
            return
        log, world = self._run.log, self._run.runtime.world
        with additions.taking(log, point, world.device) as add:
            self._call(point, self._waiting, metrics=metrics, _add_to_line=add)
        if is_on_host:
            additions.share(log, world)

    def _save_ahead(self) -> None:
        """An evaluation may end the process outright, as when the memory runs out, and so leave no time to save."""
        run = self._run
        self._session.wait_for_save()
        self._saves_what_is_owed = True
        try:
            run.checkpointer.save(run.counters.step, run.log.scores, (), keeps_all=True)
        finally:
            self._saves_what_is_owed = False
        self._session.wait_for_save()
        run.checkpointer.outdate()

    def _save_and_keep_all(self, cause: str) -> None:
        """A step that an error has met is no reason to give up an earlier one."""
        run, step = self._run, self._run.counters.step
        with suppress(SamerunError):
            run.log.flush()
        with suppress(CheckpointError):
            self._session.wait_for_save()
        if checkpoint := run.checkpointer.save(step, run.log.scores, (), keeps_all=True):
            self._session.wait_for_save()
            if run.runtime.world.rank == 0:
                logger.warning("%s. Step %d is saved in %s, to go on from.", cause, step, checkpoint)

    def _flush(self) -> None:
        self._run.speed.share_peak_memory()
        streak, step = self._run.log.flush()
        if streak >= (most := self._run.config.max_skipped):
            good = self._run.checkpointer.last_before(self._run.log.blow_up.calm_step or step)
            way_back = f"\nThe weights may be ruined. To go back, choose a new run_dir and set resume.path={good}"
            raise TrainingError(
                f"The loss or its gradients were not finite in {streak} steps in a row, up to step {step}; "
                f"max_skipped is {most}. Those updates were skipped.\n"
                "Lower the lr, clip the gradients, or look for bad samples." + way_back * bool(good)
            )
