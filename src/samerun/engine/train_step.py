"""One training step: for each phase, gradient accumulation and an update; then the EMA, the counters and the log."""

from contextlib import nullcontext
from functools import partial, reduce
from operator import and_

from samerun.device.scalars import AsTensors
from samerun.engine.batches import BatchIterator
from samerun.engine.hook_mirror import HookMirror
from samerun.engine.pending import Pending
from samerun.engine.phases import StepPhase
from samerun.engine.retries import Retries
from samerun.engine.rollback import Rollback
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
        self,
        run: Run,
        batches: BatchIterator,
        retries: Retries,
        rollback: Rollback,
        pending: Pending,
        mirror: HookMirror,
    ) -> None:
        self._run, self._batches, self._retries = run, batches, retries
        self._rollback, self._pending, self._mirror = rollback, pending, mirror
        self._may_skip = bool(run.config.skip.steps or run.config.skip.spikes)
        replica = run.placed.weights.replica
        self._update_norms = {
            phase.name: UpdateNorm(phase.updater.trainable, phase.updater.stepped, replica.sum) for phase in run.phases
        }
        # Within a replica all ranks must update, or none. Mostly the sum for the gradient norm sees to that, as the
        # last collective before the update. But `zero` has no such sum, and `Task.clip` comes after it.
        needs_vote = run.has_twins and replica.size > 1 and (run.task.clip or run.placed.layout.ownership.is_whole)
        self._voters = replica.cpu_group if needs_vote else None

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
            self._mirror.end_step()
        return Step(number, metrics)

    def _update(self, phase: StepPhase, number: int, totals: Totals) -> PhaseResult:
        run, updater = self._run, phase.updater
        run.placed.buffers.merge()
        self._mirror.follow_passes()
        if run.cadences.logs_at(number) and not self._rollback.has_partial_update:
            run.speed.sync()  # now, as from here to the hooks a rank waits only for its own replica
        if phase.update_uses_rng:
            run.runtime.generators.seed("update", number, *filter(None, [phase.objective.phase]))
        if number == phase.first_step:
            updater.require_gradients(totals.divisor)
        measures = run.cadences.measures_update_at(number, phase.every)
        request = self._request(phase, number, measures) if measures or self._may_skip else _ORDINARY
        outcome = updater.apply(number, totals.means["loss"], totals.divisor, request, self._before_change)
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

    def _before_change(self) -> None:
        if self._run.task.clip:
            self._run.runtime.world.error_sync.check()  # no rank may update if it has raised on another
        if self._voters:
            self._voters.largest([0])
        self._rollback.begin_update()
