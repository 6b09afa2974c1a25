"""The loop, which is a generator. loop/run.py builds what it runs.

A step is the unit of time. Step k, from 1, consumes `batch.size` samples and tries one update, and it
counts whether or not that update is skipped.
"""

import atexit
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, reduce
from operator import and_
from typing import Any

from torch import Tensor, nn

from samerun.checkpoint.state import Small
from samerun.config import Config
from samerun.data.batches import MicroBatch, StepBatch
from samerun.device import memory
from samerun.device.scalars import AsTensors
from samerun.device.threads import sharing_cores
from samerun.distributed.cpu_group import is_lost_connection
from samerun.distributed.error_sync import SECONDS_FOR_THE_SAME_ERROR
from samerun.engine import evaluation
from samerun.engine.batch_iterator import BatchIterator
from samerun.engine.halving import check_by_halving
from samerun.engine.post_step import PostStep
from samerun.engine.run import Run, build_run
from samerun.engine.runtime import Runtime
from samerun.engine.session import Session
from samerun.engine.sizing import Sizer
from samerun.engine.step.phases import StepPhase, joined
from samerun.engine.step.reducer import Totals
from samerun.engine.stopping import StopRequests
from samerun.engine.streams import agreed_position
from samerun.engine.summary import summarise
from samerun.errors import InputError, TrainingError
from samerun.hooks import Event, Hook, Step
from samerun.hooks.dispatch import Hooks
from samerun.internals.releases import naming_missing_names
from samerun.model import step_context
from samerun.model.catalog import modules_with_extra_state
from samerun.optim.ema import Ema
from samerun.parallel.editing import unguarded
from samerun.task import Task


class Trainer:
    """Trains a task under a config. If the run folder has a checkpoint, the trainer starts out from it.

    With several processes, every rank makes one and calls the same methods in the same order.
    """

    _loop: "weakref.ref[Generator[Step]] | None" = None

    @naming_missing_names()
    def __init__(self, task: Task, config: Config, hooks: Iterable[Hook] = ()) -> None:
        if not (isinstance(task, Task) and isinstance(config, Config)):
            raise InputError(
                f"Trainer takes a samerun.Task and a samerun.Config, but got a {type(task).__name__} "
                f"and a {type(config).__name__}."
            )
        checked = Hooks(hooks, config.log, config.run_dir)
        self._take_up(
            build_run(task, config, Runtime.join(config), hooks_may_log=checked.may_edit_at("after_eval")), checked
        )

    @property
    def config(self) -> Config:
        return self._run.config

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self._run.counters.step

    @property
    def total_steps(self) -> int:
        return self._run.cadences.total_steps

    @property
    def rank(self) -> int:
        """This process's number among all that were launched."""
        return self._runtime.world.rank

    def fit(self) -> None:
        """Train to the end of the duration, or until something stops the run."""
        for _ in self.steps():
            pass

    def steps(self) -> Iterator[Step]:
        """Train, and yield after each step. A `break` saves nothing: call `stop` in its place for that."""
        self._close_loop()
        loop = self._steps()
        self._loop = weakref.ref(loop)
        return loop

    def stop(self) -> None:
        """Save and end the loop once this step is done. Calling it on one rank stops them all."""
        self._stop.is_asked = True

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """`val/<name>` for the loss and each metric, and `val_ema/<name>` with EMA. It logs nothing.

        `data` is anything that `Task.val_data` may be, which is its default.
        """
        self._require_no_passes("evaluate()")
        evaluator = evaluation.required(self._placed.evaluator) if data is None else self._placed.evaluator_of(data)
        with self._evaluating():
            return evaluator.evaluate()

    def predict(self, data: Any, function: Callable[[Any, Any], Any], ema: bool = False) -> list[Any]:
        """`function(model, batch)` of each micro-batch of `data`, on the CPU and in order. Only rank 0 gets any."""
        self._require_no_passes("predict()")
        if data is None or isinstance(data, Mapping) or not callable(function):
            raise InputError(
                f"predict takes a dataset and a function(model, batch), but got a {type(data).__name__} "
                f"and a {type(function).__name__}."
            )
        evaluator = self._placed.evaluator_of(data)
        with self._evaluating(), self._averaged(ema):
            return evaluator.predict(function)

    def weights(self, ema: bool = False) -> dict[str, Tensor]:
        """Whole CPU copies under the model's own names, ready for its `load_state_dict`."""
        self._require_no_passes("weights()", unless=self._placed.layout.ownership.is_whole)
        with self._runtime.world.naming_lost_ranks(), self._runtime.kernels.applied(), self._reading():
            if ema:
                self._require_ema().settle()
            return self._placed.weights.state_dict(self._require_ema().shards if ema else {})

    @contextmanager
    def inference(self, ema: bool = False) -> Iterator[nn.Module]:
        """The model in eval mode, without gradients and in the run's precision, to sample or generate from."""
        placed = self._placed
        self._require_no_passes("inference()", unless=placed.layout.ownership.is_whole)
        inferring = placed.runner.inference(placed.objectives[0])
        with self._runtime.kernels.applied(), self._reading(), self._averaged(ema), inferring as model:
            yield model

    def _averaged(self, ema: bool) -> AbstractContextManager[None]:
        return evaluation.averaged_weights(self._placed.weights, self._require_ema()) if ema else nullcontext()

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with self._runtime.in_control(), sharing_cores(self._runtime.world.device):
            if self._sizer and not self.config.eval.micro:
                self._sizer.find()
            with self._reading():
                yield

    @contextmanager
    def _reading(self) -> Iterator[None]:
        if self._placed.runner.is_in_passes:
            yield
            return
        with unguarded(), step_context.at(self.step, self.total_steps), ExitStack() as stack:
            if not self._placed.layout.ownership.is_whole:
                self._runtime.world.error_sync.check()  # a failed rank would not join the collectives below
            stack.enter_context(self._run.scored_weights())
            yield

    def _require_no_passes(self, method: str, unless: bool = False) -> None:
        if self._placed.runner.is_in_passes and not unless:
            raise InputError(
                f"trainer.{method} was called inside a loss or a micro-batch's hook, where under {self._runtime.dims} "
                "the model is in use.\nCall it from after_step. For an average that the loss needs, set teachers."
            )

    def _take_up(self, run: Run, hooks: Hooks) -> None:
        self._run, self._runtime, self._placed, self._hooks = run, run.runtime, run.placed, hooks
        self._stop, self._is_torn = StopRequests(), False
        self._undo_hooks: Callable[[], None] | None = None
        """Set while a step is under way."""
        self._step_seconds = 0.0
        self._checked: set[str] = set()
        """The phases whose loss has been found fit for gradient accumulation."""
        self._feed, self._sizer = (
            BatchIterator(run.loader, run.counters),
            Sizer(run) if run.config.batch.is_auto else None,
        )
        self._session = Session(run.runtime.world, run.checkpointer, run.cadences, run.log, self._stop)
        self._post_step = PostStep(run, self._session, hooks, self._call, self._evaluate_in_loop)
        for phase in run.phases:
            phase.objective.listener = self._notify
        run.placed.runner.instruments.append(run.speed.counting_flops)
        run.placed.state.add("hooks", Small(hooks))
        run.placed.state.add("owed", Small(self._post_step))
        with run.runtime.in_control():
            run.runtime.generators.seed("restore")
            self._origin = run.restore()
        if "val_data" in self._origin.other_data:
            hooks.forget_scores()

    def _steps(self) -> Generator[Step]:
        with self._running():
            while True:
                with self._runtime.in_control():
                    # Loaded before the ranks agree, which is where they hear of a sample that has failed.
                    started = time.perf_counter()
                    is_over = self._stop.signal or self._stop.is_asked or self.step >= self._run.cadences.last_step
                    batch = None if is_over else self._feed.next_unless_stalled()
                    waited = time.perf_counter() - started
                    agreed = self._session.agree(has_skipped=bool(batch and batch.failures))
                    if agreed.is_stopping or batch is None:
                        self._post_step.save()
                        return
                    step = self._train(batch, agreed.has_skipped, started, waited)
                    self._post_step.carry_out(agreed.is_time_to_save)
                with self._stop.paused():
                    yield step

    def _train(self, batch: StepBatch, has_skipped: bool, started: float, waited: float) -> Step:
        run, runtime, runner, ema = self._run, self._runtime, self._placed.runner, self._placed.ema
        number, counts, skips = self.step + 1, {"samples": batch.position.samples}, self._placed.skips
        position = agreed_position(run.loader.source, batch.position, runtime.world)
        if skips:
            counts["skipped_samples"] = skips.count_step(batch.failures, counts["samples"]) if has_skipped else 0
        runtime.kernels.note_batch(batch.micro_batches[0].data)
        phases, results = [phase for phase in run.phases if phase.runs_at(number)], []
        self._undo_hooks = self._hooks.mark()
        with step_context.at(number, self.total_steps):
            for phase in phases:
                totals, batch = self._accumulate(phase, batch, is_last=phase is phases[-1])
                self._is_torn |= run.task.clip is None
                runtime.generators.seed("update", number, *filter(None, [phase.objective.phase]))
                results.append(runner.update(phase, number, totals, self._after_clip))
        if ema:
            ema.update(number, reduce(and_, (result.outcome.skipped for result in results)))
        run.counters.step, run.counters.position = number, position
        if skips:
            skips.total += counts["skipped_samples"]
        self._step_seconds = time.perf_counter() - started
        run.log.add_step(number, counts, results, started, waited)
        step = Step(number, AsTensors(joined({r.phase: r.values for r in results}), runtime.world.device))
        self._post_step.owe(step.metrics)
        self._is_torn, self._undo_hooks = False, None
        return step

    def _after_clip(self) -> None:
        self._runtime.world.error_sync.check()  # no rank may update if another rank's `Task.clip` has raised
        self._is_torn = True

    def _accumulate(self, phase: StepPhase, batch: StepBatch, is_last: bool) -> tuple[Totals, StepBatch]:
        """The passes are redone if the loss turns out to be counted otherwise, or in smaller micro-batches."""
        runner, approve = self._placed.runner, partial(self._check_loss, phase)
        while True:
            is_intact, undo_hooks = not (is_last and runner.has_run(phase)), self._hooks.mark()
            micro_batches = [micro.copy() for micro in batch.micro_batches] if is_intact else batch.micro_batches
            try:
                if totals := runner.accumulate(phase, micro_batches, approve):
                    return totals, batch
            except Exception as error:
                if not (self._sizer and self._sizer.shrink_after(error)):
                    raise
                is_intact = False
            undo_hooks()
            if not is_intact:
                self._feed.close()
                batch = self._feed.next()

    def _check_loss(self, phase: StepPhase) -> bool:
        """Whether the passes that have just run can stand."""
        if phase.name in self._checked or self._placed.batch_sizes.micro_batches == 1:
            return True
        is_sound = check_by_halving(self._run, phase, self._origin, self._feed)
        self._checked.add(phase.name)
        return is_sound

    def _evaluate_in_loop(self) -> dict[str, float]:
        with self._watching_memory():
            return self.evaluate()

    def _watching_memory(self) -> AbstractContextManager[None]:
        return self._sizer.evaluating() if self._sizer else nullcontext()

    def _rescue(self, error: BaseException) -> bool:
        undo_hooks, self._undo_hooks = self._undo_hooks, None
        if self._is_torn:
            return False
        seconds, may_save = self._runtime.world.patience, True
        if undo_hooks:
            undo_hooks()
            # In about a step's time the other ranks come to vote, or they wait for this one in a collective.
            seconds = min(seconds, SECONDS_FOR_THE_SAME_ERROR + 2 * self._step_seconds)
            # A forward may have changed such state, and a copy of it for each step could cost much.
            may_save = not any(modules_with_extra_state(self._placed.model.module))
        return self._post_step.rescue(error, seconds, may_save)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Holds the session, the hooks and the loader for as long as the loop runs."""
        if self._is_torn:
            raise TrainingError("This Trainer was interrupted in the middle of an update. Make a new one.")
        run, runtime, post_step = self._run, self._runtime, self._post_step
        if self._undo_hooks:  # of a step that a second Ctrl-C has cut short
            self._undo_hooks()
            self._undo_hooks = None
        with ExitStack() as stack:
            # A loop that is still open when Python exits must end while the saving thread can still run.
            stack.callback(atexit.unregister, atexit.register(self._close_loop))
            stack.callback(self._hooks.release)
            on_end = partial(self._call, "on_end")
            stack.enter_context(self._session.running(self.step, post_step, runtime.in_control, on_end, self._rescue))
            if runtime.world.device.type == "cpu":
                memory.tune(run.model_bytes, runtime.dims.shards_weights)
            stack.enter_context(sharing_cores(runtime.world.device))
            with runtime.in_control():
                self._call("on_start", summary=summarise(run, self._origin), _last_step=run.cadences.last_step)
                if self._sizer and self.step < run.cadences.last_step:
                    self._sizer.find()
                    self._sizer.remember()
                if run.placed.evaluator and self.step == 0:
                    with step_context.at(0, self.total_steps), self._watching_memory():
                        run.placed.evaluator.try_out()
                if post_step.is_owed:
                    post_step.carry_out(is_time_to_save=False)
                if self._origin.is_branch and self.step < run.cadences.last_step:
                    run.checkpointer.outdate()
                    if self._origin.manifest and not self._origin.other_data:
                        run.log.scores = self._origin.manifest["scores"]  # so that it can be the branch's best
                    post_step.save()  # at once, as the run that it comes from may go on and delete that step
                    self._session.wait_for_save()
            stack.callback(self._feed.close)
            yield

    def _close_loop(self) -> None:
        if self._loop and (loop := self._loop()):
            loop.close()

    def _call(self, point: str, waiting: list[str] | None = None, **fields: Any) -> None:
        """`waiting` names the hooks to call, and is left with those that have failed."""
        if not self._hooks.listen_to(point):
            return
        self._runtime.generators.seed(point, self.step)
        model, lines = self._placed.model.module, self._run.log.take_fresh()
        event = Event(trainer=self, model=model, step=self.step, lines=lines, **fields)
        with self._placed.layout.editing() if self._hooks.may_edit_at(point) else nullcontext():
            if waiting is None:
                self._hooks.call(point, event)
            else:
                self._hooks.call_each(point, event, waiting, self._ends_all_talk, self._run.log.added)

    def _notify(self, point: str, micro: MicroBatch, **fields: Any) -> None:
        runner, generators = self._placed.runner, self._runtime.generators
        if not self._hooks.listen_to(point) or runner.deferred_error:
            return
        model = self._placed.model.module
        event = Event(trainer=self, model=model, step=self.step + 1, micro_batch=micro.index, **fields)
        with generators.forked(), runner.allowing_collectives():  # watching a run must not change its draws
            generators.seed(point, event.step, micro.index)
            try:
                self._hooks.call(point, event)
                self._placed.model.seeder.check_rng_use(of_hook=True)
            except Exception as error:
                if self._runtime.world.size == 1 or self._ends_all_talk(error):
                    raise
                runner.deferred_error = error

    def _ends_all_talk(self, error: Exception) -> bool:
        """Whether the other ranks have left the step too, so that no more of it may be run."""
        return is_lost_connection(error) or self._runtime.world.error_sync.is_told(error)

    def _require_ema(self) -> Ema:
        if self._placed.ema is None:
            raise InputError("ema=True asks for the EMA, but the run keeps none. Set ema: {decay: ...}.")
        return self._placed.ema


def trainer_for(run: Run, hooks: Iterable[Hook]) -> Trainer:
    """For a tool that has built the run itself, to look into it."""
    trainer = Trainer.__new__(Trainer)
    trainer._take_up(run, Hooks(hooks, run.config.log, run.config.run_dir))
    return trainer
