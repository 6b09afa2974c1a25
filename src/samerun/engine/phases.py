"""The phases of a step, from the task and the settings. A task without `Task.phases` has one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from samerun.config import Config
from samerun.config.duration import Clock
from samerun.config.phases import PhaseSettings
from samerun.engine.step.objective import Objective
from samerun.errors import InputError
from samerun.internals.core import has_step_hooks
from samerun.model.catalog import Catalog
from samerun.model.teachers import Teacher
from samerun.optim.loss_scale import LossScale
from samerun.optim.trainable import Trainable
from samerun.optim.updater import Updater
from samerun.task import Task


@dataclass(frozen=True)
class StepPhase:
    """A loss, and the update that follows from it."""

    name: str
    objective: Objective
    updater: Updater
    teachers: Sequence[Teacher]
    """Those that follow its updates."""
    start: int
    every: int
    total_steps: int
    runs_other_code: bool
    """Whether the update runs code that is neither samerun's nor PyTorch's."""

    @property
    def first_step(self) -> int:
        return (self.start // self.every + 1) * self.every

    @property
    def update_uses_rng(self) -> bool:
        """If not, the generators need no seeding for it."""
        return self.runs_other_code or has_step_hooks()

    def runs_at(self, step: int) -> bool:
        return step > self.start and step % self.every == 0


def make_phases(
    task: Task,
    config: Config,
    clock: Clock,
    objectives: Sequence[Objective],
    model: tuple[Catalog, Trainable, Sequence[Teacher]],
    scales_loss: bool,
    step_samples: int,
) -> list[StepPhase]:
    (catalog, trainable, teachers), phases = model, []
    trained = {phase: {name for group in groups for name in group.names} for phase, groups in catalog.groups.items()}
    for objective, (name, groups) in zip(objectives, catalog.groups.items(), strict=True):
        nominal_count = round(step_samples * (task.tokens_per_sample or 1))
        loss_scale = LossScale(nominal_count, trainable.device) if scales_loss else None
        with _naming(objective.phase, config):
            recipe, final_layer = config.recipe_of(objective.phase), catalog.final_layer(name)
            updater = Updater(task, recipe, clock, trainable, groups, final_layer, loss_scale)
        own = config.phases.get(name, PhaseSettings())
        start, every = clock.steps(own.start, f"phases.{name}.start"), clock.every(own.every, f"phases.{name}.every")
        followers = [teacher for teacher in teachers if name in _moving(teacher, trained)]
        is_pytorchs = type(updater.optimizer).__module__.startswith("torch.optim.")
        runs_other_code = bool(task.clip or task.optimizer or task.scheduler or not is_pytorchs)
        phases.append(StepPhase(name, objective, updater, followers, start, every, clock.total_steps, runs_other_code))
    _check_cadences(phases)
    return phases


def _moving(teacher: Teacher, trained: Mapping[str, set[str]]) -> list[str]:
    """The phases that train its student. A student that is itself a teacher, or is frozen, counts as the last's."""
    return [phase for phase, names in trained.items() if not names.isdisjoint(teacher.students.values())] or [
        list(trained)[-1]
    ]


def _check_cadences(phases: Sequence[StepPhase]) -> None:
    if not any(phase.runs_at(1) for phase in phases):
        raise InputError("phases leaves step 1 with nothing to run. Give one phase no start and no every.", "phases")
    for phase in phases:
        if phase.first_step > phase.total_steps:
            raise InputError(
                f"phases.{phase.name} would first run at step {phase.first_step}, but the whole run has "
                f"{phase.total_steps}. Lower its start or every.",
                f"phases.{phase.name}",
            )


@contextmanager
def _naming(phase: str | None, config: Config) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if phase is None:
            raise
        section, key, *_ = [*(error.setting or "").split("."), ""]
        is_own = key in getattr(config.phases.get(phase), section, ())
        setting = f"phases.{phase}.{error.setting}" if is_own else error.setting
        raise InputError(f"In the phase {phase}, {error}", setting) from None
