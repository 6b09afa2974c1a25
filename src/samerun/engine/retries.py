"""Runs a phase's passes until their gradients are right, which nearly always takes one attempt.

They are rolled back and run again if
- they ran out of memory, and `batch.micro: auto` has a smaller size;
- a rank has called a sharded block that the other ranks did not expect;
- the split checks have learned that the loss must be counted in another way;
- the loss has parts whose counts differ between micro-batches, so that the parts needed other scales. From then on,
  the phase runs its forwards ahead to find those.
"""

from collections import Counter

from samerun.checkpoint.checkpointer import Origin
from samerun.engine.batches import BatchIterator
from samerun.engine.phases import StepPhase
from samerun.engine.rollback import Rollback
from samerun.engine.run import Run
from samerun.engine.sizing import Sizer
from samerun.engine.split_checks import SplitChecks
from samerun.engine.step.reducer import Totals
from samerun.engine.step.runner import Instrument
from samerun.parallel.protocol import PassesCutShort


class Retries:
    def __init__(
        self, run: Run, origin: Origin, batches: BatchIterator, rollback: Rollback, sizer: Sizer | None
    ) -> None:
        self._run, self._batches, self._rollback, self._sizer = run, batches, rollback, sizer
        self._split_checks = SplitChecks(run, origin, batches)
        self._runs = Counter[str]()
        """By phase, how often its passes have been accepted in this launch."""
        self._counting_ahead: set[str] = set()

    def accumulate(self, phase: StepPhase, is_last: bool) -> Totals:
        runner, objective, name = self._run.placed.runner, phase.objective, phase.name
        number, knows_scales = self._runs[name] + 1, False
        is_first, is_thorough = number == 1, number.bit_count() == 1
        while True:
            # A forward may change its batch. The last phase is spared the copy, and a retry then loads it again.
            uses_copy, micro_batches = is_first or not is_last, self._batches.current.micro_batches
            if uses_copy:
                micro_batches = [micro.copy() for micro in micro_batches]
            self._rollback.mark(is_first, is_thorough)
            try:
                if name in self._counting_ahead and not knows_scales:
                    objective.scales = runner.count_ahead(objective, micro_batches)
                totals = runner.accumulate(phase, micro_batches, is_thorough, self._instruments(name, is_thorough))
                if not self._split_checks.accept(phase):
                    objective.scales, knows_scales = None, False
                elif totals.scales == objective.scales or knows_scales:
                    self._runs[name] = number
                    return totals
                else:
                    objective.scales, knows_scales = totals.scales, True
                    self._counting_ahead.add(name)
            except PassesCutShort:
                pass
            except Exception as error:
                if not (self._sizer and self._sizer.shrink_after(error)):
                    raise
                uses_copy = knows_scales = False
            self._rollback.undo()
            self._run.placed.layout.end_step()
            if not uses_copy:
                self._batches.reload()

    def _instruments(self, name: str, is_thorough: bool) -> list[Instrument]:
        speed, instruments = self._run.speed, self._split_checks.instruments(is_thorough)
        instruments += self._run.instruments
        if name not in speed.flops_per_sample:
            instruments.append(lambda _phase, micro_batches: speed.counting_flops(name, micro_batches))
        return instruments
