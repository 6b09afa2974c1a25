"""The phases of a step, and what they give. A task without phases has one, whose values have no prefix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import TypeVar

from samerun.device.scalars import Scalar
from samerun.engine.step.objective import Objective
from samerun.model.teachers import Teacher
from samerun.optim.updater import Outcome, Updater

MAIN = "main"
"""The name of the one phase of a task that has none, as in a checkpoint."""

T = TypeVar("T")


@dataclass(frozen=True)
class StepPhase:
    """A loss, and the update that follows from it. Neither the runner nor a layout has one of its own."""

    objective: Objective
    updater: Updater
    teachers: Sequence[Teacher]
    """Those that follow its updates."""
    start: int
    every: int
    total_steps: int

    @property
    def name(self) -> str:
        return self.objective.phase or MAIN

    @property
    def first_step(self) -> int:
        return (self.start // self.every + 1) * self.every

    def runs_at(self, step: int) -> bool:
        return step > self.start and step % self.every == 0


@dataclass(frozen=True)
class PhaseResult:
    phase: str | None
    means: Mapping[str, Scalar]
    outcome: Outcome

    @property
    def values(self) -> dict[str, Scalar]:
        return {**self.means, **self.outcome.scheduled, **self.outcome.measured}


def joined(by_phase: Mapping[str | None, Mapping[str, T]]) -> Mapping[str, T]:
    """Each phase's values under its name. `loss` is the last one's, and `skipped` tells whether any was."""
    if None in by_phase:
        return by_phase[None]
    flags = [values["skipped"] for values in by_phase.values() if "skipped" in values]
    named = {f"{phase}/{name}": value for phase, values in by_phase.items() for name, value in values.items()}
    losses = [values["loss"] for values in by_phase.values() if "loss" in values]
    return ({"loss": losses[-1]} if losses else {}) | named | ({"skipped": reduce(or_, flags)} if flags else {})
