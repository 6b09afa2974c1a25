"""The update: divide by the count, measure the norm, clip, step, or skip all of it on every rank."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samerun.config.duration import Clock
from samerun.config.phases import Recipe
from samerun.device import scalars
from samerun.device.caveats import Caveat, CaveatKind
from samerun.device.scalars import Scalar
from samerun.errors import InputError
from samerun.internals.core import has_step_hooks
from samerun.optim.clipping import global_norm, make_clip
from samerun.optim.eval_point import EvalPoint
from samerun.optim.fused_adam import FusedAdam
from samerun.optim.groups import Group
from samerun.optim.loss_scale import LossScale
from samerun.optim.optimizers import Builder, describe, has_eval_point, takes_scale_and_skip
from samerun.optim.schedules import Schedule
from samerun.optim.splitting import needs_of
from samerun.optim.trainable import Needs, Trainable
from samerun.optim.update_norm import UpdateNorm
from samerun.task import Task


@dataclass(frozen=True)
class Outcome:
    skipped: Tensor
    diverged: Scalar
    """Skipped for a value that is not finite, and not just to lower the loss scale. A listed step never has."""
    measured: dict[str, Scalar]
    scheduled: dict[str, float]
    is_listed: bool
    """In `skip.steps`."""
    update_norm: Scalar | None
    """Where it was asked for."""


class Request(NamedTuple):
    """What is asked of one step's update, beyond an ordinary one."""

    is_listed: bool = False
    is_spike: Callable[[Scalar, Scalar], Scalar] | None = None
    """For `skip.spikes`. It is given the gradient norm, and whether the step would update otherwise."""
    update_norm: UpdateNorm | None = None
    """At the steps that measure it."""


class Updater:
    def __init__(
        self,
        task: Task,
        settings: Recipe,
        clock: Clock,
        trainable: Trainable,
        groups: Sequence[Group],
        final_layer: Collection[str],
        loss_scale: LossScale | None,
    ) -> None:
        trainable = trainable.only({name for group in groups for name in group.names})
        self.settings, self.trainable, self.groups, self.loss_scale = settings, trainable, groups, loss_scale
        decay_end = settings.schedule.weight_decay_end
        builder = self.builder = Builder(settings.optimizer, clock.batch_size, decay_end, task.optimizer, groups)
        # A kernel may round the last few values of a tensor differently from the rest, so exact updates whole tensors.
        is_exact_and_sharded = trainable.is_exact and trainable.split == "elements"
        clips_on_owner = task.clip is not None and trainable.parameters is None
        needs = "model" if clips_on_owner else needs_of(builder, trainable)
        self.needs: Needs = "tensors" if needs == "shards" and is_exact_and_sharded else needs
        self._owners = trainable.owners(trainable, self.needs)
        self.stepped = self._owners.stepped
        """What this rank's optimizer steps."""
        self._gathers_first = is_exact_and_sharded or clips_on_owner
        """Whether the norm and clipping work on the owners' whole tensors too."""
        tensors: Any = {name: shard.local for name, shard in self.stepped.items()}
        self._working = replace(trainable, held=self.stepped, parameters=tensors) if self._gathers_first else trainable
        self.caveats: list[Caveat] = []
        if self.needs == "model":
            text = (
                f"{'Task.clip' if clips_on_owner else builder.label} needs all tensors at once, so under "
                f"{trainable.layout} rank 0 updates all {sum(map(math.prod, trainable.shapes.values())):,} weights. "
                "It holds a copy of them, their gradients and all optimizer state."
            )
            self.caveats.append(Caveat(CaveatKind.COST, text))
        self.optimizer = builder.build(tensors)
        # What a task's own optimizer is cannot be told from the settings, but a resume must not change it.
        peaks = sorted({(group.get("lr"), group.get("weight_decay", 0)) for group in self.optimizer.param_groups})
        own = f"{describe(self.optimizer)} with (lr, weight decay) {peaks}"
        self.own_optimizer = own if task.optimizer else None
        self.eval_point = EvalPoint(self.optimizer, self._owners) if has_eval_point(self.optimizer) else None
        self._late = [
            (max(clock.steps(start, "optimizer.groups") for start in group.starts), group.names)
            for group in groups
            if group.starts
        ]
        if any(start >= clock.total_steps for start, _ in self._late):
            raise InputError(
                f"optimizer.groups has a start of {max(self._late)[0]} steps, but the whole run has "
                f"{clock.total_steps}. Lower it, or use optimizer.freeze.",
                "optimizer.groups",
            )
        self.schedule = Schedule(self.optimizer, settings.schedule, clock, task.scheduler)
        self._max_norm = settings.clip.value if settings.clip.mode == "norm" else None
        self._clip = make_clip(settings.clip, task.clip, self._working, final_layer)
        # A task's own clipping may keep statistics, so it must never see the gradients of a skipped step.
        gathers_late = self.needs != "shards" and not self._gathers_first
        self._optimizer_skips = takes_scale_and_skip(self.optimizer) and not (task.clip or gathers_late)
        # The fused kernels take their divisor in float32, which is too coarse for float64 gradients.
        self._optimizer_divides = (
            self._optimizer_skips
            and not (self._clip or trainable.is_exact)
            and all(shard.local.dtype == torch.float32 for shard in trainable.held.values())
        )
        # A task's own optimizer may have hooks on its `step`.
        self._fused_adam = FusedAdam.of(self.optimizer) if self._optimizer_skips and not task.optimizer else None
        self._steps_by_tensor = takes_scale_and_skip(self.optimizer) and not task.optimizer

    @property
    def loss_factor(self) -> Tensor | None:
        return self.loss_scale.factor if self.loss_scale else None

    @torch.no_grad()
    def require_gradients(self, count: Scalar) -> None:
        """All ranks call it. It costs a GPU sync."""
        trainable = self.trainable
        if count > 0 and not trainable.total(torch.tensor(len(trainable.gradients()))):
            raise InputError(
                "The loss gave no trainable parameter a gradient. Look for a detach(), item() or no_grad() "
                "between the model and the loss."
            )

    @torch.no_grad()
    def apply(
        self, step: int, loss: Scalar, count: Scalar, request: Request, before_change: Callable[[], None]
    ) -> Outcome:
        """Update from the summed gradients. `loss` is the step's mean, and `count` what it was divided by.

        Only gradients change before `before_change` has returned, which is called also in a step that is skipped.
        """
        self._drop_gradients(name for start, names in self._late if step <= start for name in names)
        with self._owners.updating(frees_gradients=True) if self._gathers_first else nullcontext():
            return self._apply(step, loss, count, request, before_change)

    def _apply(
        self, step: int, loss: Scalar, count: Scalar, request: Request, before_change: Callable[[], None]
    ) -> Outcome:
        device, gradients = self._working.device, self._working.gradients()
        loss, count = scalars.on(device, loss), scalars.on(device, count)
        divisor = count * scalars.on(device, self.loss_scale.factor) if self.loss_scale else count
        norm = scalars.divide(scalars.on(device, global_norm(self._working, gradients)), divisor)
        has_count = count > 0
        if request.is_listed:  # whatever its batch holds then has no effect, not even on the loss scale
            count, has_count = 0, has_count & False
        is_usable = has_count & (abs(loss + norm) < math.inf)  # a third of the kernels of `isfinite`s
        skipped = has_failed = scalars.negate(is_usable)
        if request.is_spike:
            skipped = skipped | request.is_spike(norm, is_usable)
        if self._max_norm is not None:
            divisor = divisor * scalars.at_least((norm + 1e-6) / self._max_norm, 1.0)
        with self.schedule.at(step) as scheduled:
            update_norm = self._step(list(gradients.values()), divisor, skipped, request.update_norm, before_change)

        measured, diverged = {"grad_norm": norm, "skipped": skipped}, has_failed & (count != 0)
        flag = scalars.to_tensor(skipped, torch.bool)
        if self.loss_scale:
            measured["loss_scale"] = self.loss_scale.scale
            overflowed = scalars.to_tensor(has_count & (abs(loss) < math.inf) & has_failed, torch.bool)
            diverged = scalars.to_tensor(diverged, torch.bool) & ~self.loss_scale.update(overflowed, flag)
        return Outcome(flag, diverged, measured, scheduled, request.is_listed, update_norm)

    def _drop_gradients(self, names: Iterable[str]) -> None:
        for name in names:
            if shard := self.trainable.held.get(name):
                shard.local.grad = None
            if self.trainable.parameters:
                self.trainable.parameters[name].grad = None

    def _step(
        self,
        gradients: list[Tensor],
        divisor: Scalar,
        skipped: Scalar,
        measure: UpdateNorm | None,
        before_change: Callable[[], None],
    ) -> Scalar | None:
        """Returns the norm of the change, if that is asked for."""
        if not self._optimizer_skips and skipped:  # without a fused kernel, this is a GPU sync
            before_change()
            return 0.0 if measure else None
        grad_scale = scalars.to_tensor(divisor, torch.float32) if self._optimizer_divides else None
        for dtype in {gradient.dtype for gradient in gradients} if grad_scale is None else ():
            torch._foreach_div_([g for g in gradients if g.dtype == dtype], scalars.to_tensor(divisor, dtype.to_real()))
        if self._clip:
            self._clip()
        if most := self.builder.own_max_norm:
            norm = scalars.on(self.trainable.device, global_norm(self._working, self._working.gradients()))
            for gradient in gradients:
                gradient /= scalars.at_least(norm / most, 1.0)
        optimizer: Any = self.optimizer
        if self._optimizer_skips:
            optimizer.grad_scale, optimizer.found_inf = grad_scale, scalars.to_tensor(skipped, torch.float32)
        with nullcontext() if self._gathers_first else self._owners.updating():
            before_change()
            if measure:
                return measure.of(self._step_optimizer, self._steps_by_tensor and not has_step_hooks())
            self._step_optimizer()
        return None

    def _step_optimizer(self) -> None:
        optimizer: Any = self.optimizer
        is_idle = self.needs == "model" and not self.stepped  # such an optimizer may fail without parameters
        if not is_idle and not (self._fused_adam and self._fused_adam.step(optimizer.grad_scale, optimizer.found_inf)):
            optimizer.step()
