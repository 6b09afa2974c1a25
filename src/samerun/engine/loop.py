"""The training loop, which is a generator, and what it does before its first step.

A step is the unit of time. Step k, from 1, consumes `batch.size` samples and tries one update, and it
counts whether or not that update is skipped.
"""

import atexit
import inspect
import weakref
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager

from samerun.checkpoint.state import Small
from samerun.device import memory
from samerun.device.threads import sharing_cores
from samerun.engine.batches import BatchIterator
from samerun.engine.evaluation import watched_metrics
from samerun.engine.hook_calls import HookCalls
from samerun.engine.hook_mirror import HookMirror
from samerun.engine.pending import Pending, Stage
from samerun.engine.post_step import PostStep
from samerun.engine.rescue import Rescue
from samerun.engine.retries import Retries
from samerun.engine.rollback import Rollback
from samerun.engine.run import Run
from samerun.engine.session import Session
from samerun.engine.sizing import Sizer, explaining_evaluation_memory
from samerun.engine.stopping import StopRequests
from samerun.engine.summary import summarise
from samerun.engine.train_step import TrainStep
from samerun.hooks.base import RunningTrainer, Step
from samerun.hooks.dispatch import Hooks
from samerun.model import step_context


class Loop:
    """Neither it nor its parts refer to the trainer while no loop is open, so a dropped trainer is freed at once."""

    def __init__(self, run: Run, hooks: Hooks) -> None:
        self._run, self._pending = run, Pending(hooks, run.log, run.runtime.world.device)
        run.placed.state.add("hooks", Small(hooks))
        run.placed.state.add("owed", Small(self._pending))  # the name that stored runs have
        with run.runtime.in_control():
            run.runtime.generators.seed("restore")
            self._origin = run.restore()
        if "val_data" in self._origin.other_data:
            hooks.forget_scores()
        # A run's own checkpoint of step 0, which only a branch has, is from after that evaluation.
        if run.counters.step == 0 and run.cadences.evaluates_at(0) and not self._origin.is_own:
            self._pending.stage = Stage.EVALUATION

        self.stop, self.sizer = StopRequests(), Sizer(run) if run.config.batch.is_auto else None
        self._batches = BatchIterator(run.loader, run.counters, run.placed.skips, run.runtime.world)
        self._calls, self._rollback = HookCalls(run, hooks, self._pending), Rollback(run, hooks)
        mirror = self._mirror = HookMirror(run, hooks, self._calls.marks)
        rescue = Rescue(run, self._rollback, self._pending, self._calls.marks, mirror)
        self._session = Session(run, self.stop, self._calls, self._pending, rescue)
        retries = Retries(run, self._origin, self._batches, self._rollback, self.sizer)
        self._train_step = TrainStep(run, self._batches, retries, self._rollback, self._pending, mirror)
        self._post_step = PostStep(run, self._calls, self._pending, mirror, self.sizer)
        self._open: weakref.ref[Generator[Step]] | None = None

    def open(self, trainer: RunningTrainer) -> Iterator[Step]:
        """Only one loop is open at a time. It ends when its caller drops it, so it is held weakly."""
        self._close()
        steps = self._steps(trainer)
        self._open = weakref.ref(steps)
        return steps

    def pause(self) -> None:
        """Bring the run folder's log up to date, and let go of the data, so that another loop can read both."""
        self._batches.close()
        with self._run.runtime.in_control():
            self._run.log.flush()
            self._run.wait_for_save()
            is_open = self._open and (steps := self._open()) and inspect.getgeneratorstate(steps) != inspect.GEN_CLOSED
            if is_open and (file := self._run.log.file):  # only an open loop has locked the folder
                file.flush()

    def _steps(self, trainer: RunningTrainer) -> Generator[Step]:
        runtime, session, batches = self._run.runtime, self._session, self._batches
        with runtime.explaining_errors(), self._running(trainer):
            while True:
                with runtime.process_state():
                    # Loaded before the error sync, which then reports a sample that fails.
                    has_batch = not session.is_over and batches.advance()
                    agreed = session.agree(batches.check_values() if has_batch else ())
                    if agreed.is_stopping or not has_batch:
                        with self._pending.lines.stopping():
                            self._post_step.save()
                        return
                    batches.accept(agreed.of_batch)
                    step = self._train_step.run()
                    self._post_step.run(agreed.is_time_to_save)
                self.stop.is_paused = True
                try:
                    yield step
                finally:
                    self.stop.is_paused = False

    @contextmanager
    def _running(self, trainer: RunningTrainer) -> Iterator[None]:
        """Holds the hooks, the session and the loader for as long as the loop is open."""
        run, runtime = self._run, self._run.runtime
        self._rollback.require_intact()
        with ExitStack() as stack:
            # A loop that is still open when Python exits must end while the saving thread can still run.
            stack.callback(atexit.unregister, atexit.register(self._close))
            stack.enter_context(self._calls.attached(trainer))
            stack.enter_context(self._session.running())
            if runtime.world.device.type == "cpu":
                memory.tune(run.model_bytes, runtime.dims.shards_weights)
            stack.enter_context(sharing_cores(runtime.world.device))
            with runtime.in_control():
                self._start()
            stack.callback(self._batches.close)
            yield

    def _start(self) -> None:
        run, origin, cadences = self._run, self._origin, self._run.cadences
        has_steps_left = run.counters.step < cadences.last_step
        self._calls.call("on_start", summary=summarise(run, origin), _last_step=cadences.last_step)
        self._mirror.follow("on_start")
        if self.sizer and has_steps_left:
            self.sizer.find()
            self.sizer.remember()
        if run.placed.evaluator and run.counters.step == 0:
            first_step = min(cadences.eval_steps or cadences.total_steps, cadences.total_steps)
            with step_context.at(0, cadences.total_steps), explaining_evaluation_memory(self.sizer):
                run.placed.evaluator.dry_run(watched_metrics(run.config, self._calls.hooks), first_step)
        if self._pending.has_any:
            self._post_step.run(is_time_to_save=False)
        if origin.is_branch and has_steps_left:
            run.checkpointer.allow_resave()
            if origin.manifest and not origin.other_data:
                run.log.scores = origin.manifest["scores"]  # so that it can be the branch's best
            self._post_step.save()  # at once, as the parent run may go on and delete that step
            run.wait_for_save()

    def _close(self) -> None:
        if self._open and (steps := self._open()):
            steps.close()
