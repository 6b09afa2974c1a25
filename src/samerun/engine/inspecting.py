"""How a tool looks into a step. No hook point lies before a phase's passes, or between those and its update."""

from contextlib import AbstractContextManager
from typing import Protocol

from samerun.data.batches import StepBatch
from samerun.engine.phases import StepPhase
from samerun.engine.step.reducer import Totals


class Inspector(Protocol):
    def before_passes(self, phase: StepPhase, batch: StepBatch) -> None:
        """It may run passes that leave no trace."""

    def updating(self, phase: StepPhase, totals: Totals) -> AbstractContextManager[object]:
        """Entered while the shards have the summed gradients, and left once they are updated."""
