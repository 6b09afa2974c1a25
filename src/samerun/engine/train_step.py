"""One training step: for each phase, gradient accumulation and an update; then the EMA, the counters and the log."""

from contextlib import nullcontext
from functools import partial, reduce
from operator import and_

from samerun.device.scalars import AsTensors
from samerun.engine.batches import BatchIterator
from samerun.engine.phases import StepPhase
from samerun.engine.post_step import Pending
from samerun.engine.recovery import Rollback
from samerun.engine.retries import Retries
from samerun.engine.run import Run
from samerun.engine.step.reducer import Totals
from samerun.hooks import Step
from samerun.log.lines import PhaseResult, joined
from samerun.model import step_context
from samerun.optim.update_norm import UpdateNorm
from samerun.optim.updater import Request

_NOTHING, _ORDINARY = nullcontext(), Request()


class TrainStep:
    def __init__(
        self, run: Run, batches: BatchIterator, retries: Retries, rollback: Rollback, pending: Pending
    ) -> None:
        self._run, self._batches, self._retries = run, batches, retries
        self._rollback, self._pending = rollback, pending
        self._may_skip = bool(run.config.skip.steps or run.config.skip.spikes)
        self._update_norms = {
            phase.name: UpdateNorm(phase.updater.trainable, phase.updater.stepped, run.runtime.world.sum)
            for phase in run.phases
        }

    def run(self) -> Step:
        """Train on the current batch. After an error the state is as before, unless an update has begun."""
        run, batches, number = self._run, self._batches, self._run.counters.step + 1
        phases, results = [phase for phase in run.phases if phase.runs_at(number)], []
        inspector = run.inspectors.get(number)
        run.runtime.kernels.note_batch(batches.current.micro_batches[0].data)
        with self._rollback, step_context.at(number, run.cadences.total_steps):
            for phase in phases:
                if inspector:
                    inspector.before_passes(phase, batches.current)
                totals = self._retries.accumulate(phase, is_last=phase is phases[-1])
                with inspector.updating(phase, totals) if inspector else _NOTHING:
                    results.append(self._update(phase, number, totals))
            if run.placed.ema:
                run.placed.ema.update(number, reduce(and_, (result.outcome.skipped for result in results)))
            run.log.add_step(number, batches.commit(), results, batches.started, batches.waited_seconds)
            metrics = AsTensors(joined({result.phase: result.values for result in results}), run.runtime.world.device)
            self._pending.begin(metrics)
        return Step(number, metrics)

    def _update(self, phase: StepPhase, number: int, totals: Totals) -> PhaseResult:
        run, updater = self._run, phase.updater
        if run.task.clip is None:
            self._rollback.begin_update()
        if phase.update_uses_rng:
            run.runtime.generators.seed("update", number, *filter(None, [phase.objective.phase]))
        if number == phase.first_step:
            updater.require_gradients(totals.divisor)
        measures = run.cadences.measures_update_at(number, phase.every)
        request = self._request(phase, number, measures) if measures or self._may_skip else _ORDINARY
        outcome = updater.apply(number, totals.means["loss"], totals.divisor, request, self._after_own_clip)
        run.placed.buffers.end(outcome.skipped)
        run.placed.layout.end_step()
        for teacher in phase.teachers:
            teacher.follow(number, phase.total_steps, outcome.skipped)
        return PhaseResult(phase.objective.phase, totals.means, outcome)

    def _request(self, phase: StepPhase, number: int, measures: bool) -> Request:
        run, skip, is_spike = self._run, self._run.config.skip, None
        if skip.spikes:
            is_spike = partial(run.log.windows[phase.name].judge, skip.spikes, phase.updater.trainable.device)
        return Request(skip.lists(number), is_spike, self._update_norms[phase.name] if measures else None)

    def _after_own_clip(self) -> None:
        self._run.runtime.world.error_sync.check()  # no rank may update if another rank's `Task.clip` has raised
        self._rollback.begin_update()
