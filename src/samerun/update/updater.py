"""The update: divide by the count, measure the norm, clip, step, or skip all of it on every rank."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samerun.config import Config
from samerun.config.duration import Clock
from samerun.config.layout import Factors
from samerun.errors import InputError
from samerun.task import Task
from samerun.update.clipping import global_norm, make_clip
from samerun.update.groups import Group
from samerun.update.loss_scale import LossScale
from samerun.update.optimizers import Builder, describe, takes_scale_and_skip
from samerun.update.schedules import Schedule
from samerun.update.splitting import refuse_unless_splittable
from samerun.update.trainable import Trainable


@dataclass(frozen=True)
class Outcome:
    skipped: Tensor
    diverged: Tensor
    """Skipped for a value that is not finite, and not just to lower the loss scale."""
    measured: dict[str, Tensor]
    scheduled: dict[str, float]


class Updater:
    def __init__(
        self,
        task: Task,
        config: Config,
        clock: Clock,
        trainable: Trainable,
        groups: Sequence[Group],
        final_layer: Collection[str],
    ) -> None:
        self.trainable, self.groups = trainable, groups
        builder = Builder(config, task.optimizer, groups)
        refuse_unless_splittable(builder, trainable)
        self.optimizer = builder.build({name: shard.local for name, shard in trainable.updated.items()})
        # What a task's own optimizer is cannot be told from the settings, but a resume must not change it.
        peaks = sorted({(group.get("lr"), group.get("weight_decay", 0)) for group in self.optimizer.param_groups})
        own = f"{describe(self.optimizer)} with (lr, weight decay) {peaks}"
        self.facts = {"Task.optimizer": own if task.optimizer else None}
        self.schedule = Schedule(self.optimizer, config, clock, task.scheduler)
        self.loss_scale = None
        # Only fsdp reads param_dtype, and it then takes the place of autocast.
        if ((Factors.parse(config.layout).fsdp and config.parallel.param_dtype) or config.precision) == "fp16":
            self.loss_scale = LossScale(config.batch.size * (task.tokens_per_sample or 1), trainable.device)
        self._max_norm = config.clip.value if config.clip.mode == "norm" else None
        self._clip = make_clip(config.clip, task.clip, trainable, final_layer)
        # A task's own clipping may keep statistics, so it must never see the gradients of a skipped step.
        self._optimizer_skips = takes_scale_and_skip(self.optimizer) and not task.clip
        # The fused kernels take their divisor in float32, which is too coarse for float64 gradients.
        self._optimizer_divides = (
            self._optimizer_skips
            and not self._clip
            and all(shard.local.dtype == torch.float32 for shard in trainable.held.values())
        )

    @property
    def loss_factor(self) -> Tensor | None:
        return self.loss_scale.factor if self.loss_scale else None

    @torch.no_grad()
    def apply(self, step: int, loss: Tensor, count: Tensor) -> Outcome:
        """Update from the summed gradients. `loss` is the step's mean, and `count` what it was divided by."""
        loss, count = loss.to(self.trainable.device), count.to(self.trainable.device)
        gradients = self.trainable.gradients()
        if not gradients and step == 1 and not self.trainable.sum_over_ranks and count > 0:
            raise InputError(
                "The loss gave no trainable parameter a gradient. Look for a detach(), item() or no_grad() "
                "between the model and the loss."
            )
        divisor = count * self.loss_scale.factor if self.loss_scale else count
        norm = global_norm(self.trainable, gradients) / divisor
        has_count = count > 0
        skipped = ~(has_count & ((loss + norm).abs() < math.inf))  # a third of the kernels of two `isfinite`s
        if self._max_norm is not None:
            divisor = divisor * ((norm + 1e-6) / self._max_norm).clamp(min=1.0)
        with self.schedule.at(step) as scheduled:
            self._step(list(gradients.values()), divisor, skipped)

        measured, diverged = {"grad_norm": norm, "skipped": skipped}, skipped & (count != 0)
        if self.loss_scale:
            measured["loss_scale"] = self.loss_scale.scale
            overflowed = has_count & loss.isfinite() & skipped
            diverged = diverged & ~self.loss_scale.update(overflowed, skipped)
        return Outcome(skipped, diverged, measured, scheduled)

    def _step(self, gradients: list[Tensor], divisor: Tensor, skipped: Tensor) -> None:
        optimizer: Any = self.optimizer
        if self._optimizer_skips:
            optimizer.found_inf = skipped.float()
        elif skipped:  # the one read of the device that an optimizer without a fused kernel costs
            return
        if self._optimizer_divides:
            optimizer.grad_scale = divisor.float()
        elif gradients:
            torch._foreach_div_(gradients, divisor.to(gradients[0].real.dtype))
        if self._clip:
            self._clip()
        optimizer.step()
