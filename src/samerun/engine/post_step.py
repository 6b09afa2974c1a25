"""The post-step actions: the log, the hooks, an evaluation and a save.

An error in these leaves the weights intact, so the step is saved all the same. The last step is also saved before its
evaluation. Such a checkpoint records which actions are pending, and the next start does those first. So the run ends
as the unbroken one does.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from samerun.checkpoint.store import Store
from samerun.engine.hook_calls import HookCalls
from samerun.engine.hook_mirror import HookMirror
from samerun.engine.pending import Pending, Stage
from samerun.engine.run import Run
from samerun.engine.sizing import Sizer, explaining_evaluation_memory
from samerun.errors import TrainingError
from samerun.log import additions
from samerun.log.spikes import replay_command
from samerun.paths import without_secrets


class PostStep:
    def __init__(self, run: Run, calls: HookCalls, pending: Pending, mirror: HookMirror, sizer: Sizer | None) -> None:
        self._run, self._calls, self._pending, self._mirror, self._sizer = run, calls, pending, mirror, sizer

    def run(self, is_time_to_save: bool) -> None:
        """Do the actions that are pending. Step 0 has only the evaluation of `eval.at_start`, and nothing to save."""
        run, pending, step = self._run, self._pending, self._run.counters.step
        cadences, log, checkpointer = run.cadences, run.log, run.checkpointer
        logs, saves = cadences.logs_at(step), is_time_to_save or cadences.saves_at(step)
        if step:
            checkpointer.allow_resave()
        if pending.stage == Stage.AFTER_STEP:
            if logs or saves:  # the hooks must have had all lines that a checkpoint has
                self._flush()
            self._call_with_line("after_step", pending.metrics)
            self._mirror.follow_step()
            pending.lines.forget_missed()
            pending.stage = Stage.EVALUATION
        if pending.stage == Stage.EVALUATION and logs and cadences.evaluates_at(step):
            if step == cadences.last_step:
                self._save_before_evaluation()
            with explaining_evaluation_memory(self._sizer):
                pending.scores = self._calls.trainer.evaluate()
            pending.stage, pending.waiting = Stage.AFTER_EVAL, [*self._calls.hooks.listeners["after_eval"]]
            log.add_evaluation(step, pending.scores)
        if pending.stage == Stage.AFTER_EVAL:
            self._call_with_line("after_eval", MappingProxyType(pending.scores))
            run.runtime.world.error_sync.check()  # so that the schedules move on all ranks or on none
            self._mirror.follow("after_eval")
            for phase in run.phases if cadences.watches_plateau_at(step) else ():
                phase.updater.schedule.observe(step, log.scores)
        pending.stage = Stage.DONE
        checkpointer.check_savable(step)
        is_best = step > 0 and logs and checkpointer.enters_best(step, log.scores, self._calls.hooks.may_log)
        if is_best or saves:
            self.save()

    def save(self) -> None:
        run = self._run
        self._flush()
        run.wait_for_save()
        checkpoint = run.checkpointer.save(run.counters.step, run.log.scores, run.log.blow_up.healthy_steps)
        run.cadences.note_save()
        if checkpoint and run.log.copy:
            run.log.copy.note_save()
        if checkpoint and self._calls.hooks.listeners["after_save"]:
            run.wait_for_save()
            self._calls.call("after_save", checkpoint=checkpoint)
            self._mirror.follow("after_save")

    def _call_with_line(self, point: str, metrics: Mapping[str, Any]) -> None:
        if not self._calls.hooks.has_user_hook(point):
            self._calls.call(point, self._pending.waiting, metrics=metrics)
            return
        log, world = self._run.log, self._run.runtime.world
        with additions.accepting(log, point, world.device) as add:
            self._calls.call(point, self._pending.waiting, metrics=metrics, _add_to_line=add)
        if log.waiting_additions is None:
            additions.broadcast(log, world)

    def _save_before_evaluation(self) -> None:
        """An evaluation may end the process outright, as when the memory runs out, and so leave no time to save."""
        run = self._run
        run.wait_for_save()
        with self._pending.saved():
            run.checkpointer.save(run.counters.step, run.log.scores, (), keeps_all=True)
        run.wait_for_save()
        run.checkpointer.allow_resave()

    def _flush(self) -> None:
        run, step = self._run, self._run.counters.step
        # A step that logs has synced before its update. But a first update makes the optimizer's state.
        is_synced = run.cadences.logs_at(step) and all(step != phase.first_step for phase in run.phases)
        if run.log.waiting_additions is not None and not is_synced:
            run.speed.sync()
        streak, step = run.log.flush()
        if streak >= (most := run.config.max_skipped):
            raise TrainingError(
                f"The loss or its gradients were not finite in {streak} steps in a row, up to step {step}; "
                f"max_skipped is {most}. Those updates were skipped.\n"
                "Lower the lr, clip the gradients, or look for bad samples." + self._way_back(step - streak)
            )

    def _way_back(self, last_finite: int) -> str:
        run, run_dir = self._run, self._run.config.run_dir
        if run_dir is None:
            return ""
        # A step's loss shows the weights from before its update, which may be the one that ruined them.
        good = max(0, min(last_finite, run.log.blow_up.healthy_step or last_finite) - 1)
        run.wait_for_save()
        store = Store(run_dir)
        saved = max((step for step in store.steps() if step <= good), default=None)
        way = f"resume.path={without_secrets(str(run_dir if saved is None else store.path(saved)))}"
        if saved is None:
            way += f" resume.step={good}"
        return (
            f" To find the cause: {replay_command(last_finite + 1, run_dir, hasattr(run.config, 'task'))}\n"
            f"The weights may be ruined after step {good}, and resume.step can branch from any step. "
            f"To go back, choose a new run_dir and set {way}"
        )
