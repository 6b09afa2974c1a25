"""Learning rate, weight decay and beta2 as functions of the step, and with `plateau` of the scores so far.

Step k (from 1) is at time t = k - 1. A skipped step moves the schedule on like any other.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from samerun.config import recipe
from samerun.config.duration import Clock
from samerun.errors import InputError, listing
from samerun.optim.timm_schedules import timm_curve

Curve = Callable[[int], float]
"""From t to the lr as a fraction of the peak."""


class Schedule:
    def __init__(
        self,
        optimizer: Optimizer,
        settings: recipe.Schedule,
        clock: Clock,
        own: Callable[[Optimizer], LRScheduler] | None,
    ) -> None:
        self._optimizer, self._settings, self._total_steps = optimizer, settings, clock.total_steps
        groups = optimizer.param_groups
        self.peak_lrs = [float(group["lr"]) for group in groups]
        self.first_decays = [float(group.get("weight_decay", 0.0)) for group in groups]
        self._first_beta2s = [group["betas"][1] if group.get("betas") else None for group in groups]
        if self._settings.beta2_power is not None and all(beta2 is None for beta2 in self._first_beta2s):
            raise InputError(
                f"schedule.beta2_power has no effect, as {type(optimizer).__name__} has no beta2. Remove it.",
                "schedule.beta2_power",
            )
        self._own = _Replayed(own, optimizer, self._settings) if own else None
        self._curve = make_curve(self._settings, clock, max(self.peak_lrs))
        self.cooldown = Cooldown.of(settings, clock)
        self.plateau = Plateau(settings.plateau) if settings.plateau else None
        self._left = self._scheduled_options()

    @contextmanager
    def at(self, step: int) -> Iterator[dict[str, float]]:
        """Set the optimizer up for a step, and give the values to log."""
        t, groups, settings = step - 1, self._optimizer.param_groups, self._settings
        if self._scheduled_options() != self._left:
            raise InputError(
                "A hook has changed the optimizer's lr or weight decay, but the schedule sets them at each step.\n"
                "Use schedule, schedule.plateau, optimizer.groups or Task.scheduler."
            )
        held = self.cooldown.held_time(step)
        fraction, factor = self._curve(held), self.plateau.factor if self.plateau else 1.0
        unscaled = self._own.at(held) if self._own else [peak * fraction for peak in self.peak_lrs]
        lrs, decays, beta2s = [], [], []
        firsts = self.peak_lrs, self.first_decays, self._first_beta2s
        for group, lr, peak, decay, beta2 in zip(groups, unscaled, *firsts, strict=True):
            if (end := settings.weight_decay_end) is not None:
                decay = end + (decay - end) * half_cosine(t / max(1, self._total_steps - 1))
            scale = group.get("lr_scale", 1.0)
            group["lr"] = self.cooldown.lowered(step, lr * scale * factor, peak * scale)
            group["weight_decay"] = decay * group.get("weight_decay_scale", 1.0)
            lrs.append(group["lr"])
            decays.append(group["weight_decay"])
            if beta2 is not None:
                if settings.beta2_power is not None:
                    beta2 = max(beta2, 1 - t**-settings.beta2_power) if t else beta2
                    group["betas"] = (group["betas"][0], beta2, *group["betas"][2:])
                beta2s.append(float(group["betas"][1]))
        values = {
            "lr": max(lrs),
            "lr_min": min(lrs),
            "weight_decay": max(decays),
            "weight_decay_min": min(decays),
        }
        try:
            yield values | ({"beta2": max(beta2s)} if beta2s else {})
        finally:
            # PyTorch's schedulers compute the next lr from the group's, which must not hold its scale then.
            for group, lr in zip(groups, unscaled, strict=True):
                group["lr"] = lr
            self._left = self._scheduled_options()

    def observe(self, step: int, scores: Mapping[str, float | None]) -> None:
        """An evaluation's scores. Once the cooldown has begun, it alone lowers the lr."""
        if self.plateau and step <= self.cooldown.after:
            self.plateau.observe(scores)

    def _scheduled_options(self) -> list[tuple[float, float]]:
        return [(float(group["lr"]), float(group.get("weight_decay", 0.0))) for group in self._optimizer.param_groups]


@dataclass(frozen=True)
class Cooldown:
    """`schedule.cooldown`: the schedule is held at the step `after`, and its lr falls linearly from there."""

    after: int
    steps: int
    """0 in a run that has none."""
    end: float

    @classmethod
    def of(cls, settings: recipe.Schedule, clock: Clock) -> "Cooldown":
        total, warmup = clock.total_steps, clock.steps(settings.warmup, "schedule.warmup")
        steps = clock.last(settings.cooldown, "schedule.cooldown") if settings.cooldown else 0
        if steps and warmup + steps > total:
            room = f"only {total - warmup} after its warm-up of {warmup}" if steps <= total else total
            raise InputError(
                f"schedule.cooldown is {steps} steps, but the whole run has {room}.\nShorten it, or lengthen duration.",
                "schedule.cooldown",
            )
        return cls(total - steps, steps, settings.end or 0.0)

    def held_time(self, step: int) -> int:
        """The t at which this step reads the schedule."""
        return max(0, min(step, self.after) - 1) if self.steps else step - 1

    def lowered(self, step: int, lr: float, peak: float) -> float:
        """An lr that is below the end already stays as it is."""
        if step <= self.after or not self.steps:
            return lr
        end = min(lr, self.end * peak)
        return end + (lr - end) * max(0, self.after + self.steps - step) / self.steps


def make_curve(settings: recipe.Schedule, clock: Clock, peak_lr: float) -> Curve:
    total, warmup = clock.total_steps, clock.steps(settings.warmup, "schedule.warmup")
    if warmup > total:
        raise InputError(
            f"schedule.warmup is {warmup} steps, but the whole run has {total}.\n"
            "Shorten it, or give it as a share such as 5%.",
            "schedule.warmup",
        )
    if settings.name.startswith("timm/"):
        return timm_curve(settings, clock, warmup, peak_lr or 1.0)

    knee = settings.knee

    def curve(t: int) -> float:
        if t < warmup:
            return settings.start + (1 - settings.start) * t / warmup
        return _after_warmup(settings, knee, (t - warmup) / max(1, total - 1 - warmup))

    return curve


def _after_warmup(settings: recipe.Schedule, knee: float | None, p: float) -> float:
    """The fraction of the peak as p goes from 0 to 1."""
    end = recipe.USUAL_END if settings.end is None else settings.end
    if knee:
        height = 1 - (1 - end) * knee / 2
        return 1 + (height - 1) * p / knee if p < knee else end + (height - end) * (1 - p) / (1 - knee)
    shape, hold = recipe.VAR_SCHEDULES.get(settings.name, (settings.name, settings.hold))
    if shape == "constant" or p < hold:
        return 1.0
    fallen = (p - hold) / (1 - hold)
    if shape == "exponential":
        return end**fallen
    return end + (1 - end) * (half_cosine(fallen) if shape == "cosine" else 1 - fallen)


def half_cosine(p: float) -> float:
    return 0.5 + 0.5 * math.cos(math.pi * p)


class _Replayed:
    """The task's own scheduler. It is stepped from the start on a resume, so it has no state to save."""

    def __init__(
        self, make: Callable[[Optimizer], LRScheduler], optimizer: Optimizer, settings: recipe.Schedule
    ) -> None:
        for key in ("name", "warmup"):
            if getattr(settings, key) != getattr(recipe.Schedule(), key):
                raise InputError(
                    f"schedule.{key} has no effect, as Task.scheduler sets the lr. Remove one.",
                    f"schedule.{key}",
                )
        self._optimizer, self._scheduler, self._t = optimizer, make(optimizer), 0
        if isinstance(self._scheduler, ReduceLROnPlateau) or not isinstance(self._scheduler, LRScheduler):
            raise InputError(
                f"Task.scheduler gives a {type(self._scheduler).__name__}, but must give a PyTorch LRScheduler "
                "that depends on the step alone. To follow a metric, set schedule.plateau."
            )

    def at(self, t: int) -> list[float]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            while self._t < t:
                self._scheduler.step()
                self._t += 1
        return [float(group["lr"]) for group in self._optimizer.param_groups]


class Plateau:
    """`schedule.plateau`: PyTorch's own scheduler, on an optimizer whose lr of 1 stands for a factor on the real lr."""

    def __init__(self, settings: recipe.Plateau) -> None:
        assert settings.mode is not None
        self._watched: list[str] = [settings.metric, settings.mode]
        self._holder = torch.optim.SGD([torch.zeros(())], lr=1.0)
        self._rule = ReduceLROnPlateau(self._holder, settings.mode, settings.factor, settings.patience)

    @property
    def factor(self) -> float:
        return self._holder.param_groups[0]["lr"]

    def observe(self, scores: Mapping[str, float | None]) -> None:
        if (metric := self._watched[0]) not in scores:
            raise InputError(
                f"schedule.plateau.metric is {metric}, but the run logs {listing(scores, 30)}.",
                "schedule.plateau.metric",
            )
        self._rule.step(math.nan if (value := scores[metric]) is None else value)

    def forget_scores(self) -> None:
        """For when later scores cannot be compared with the earlier ones. The factor stays."""
        self._rule.best, self._rule.num_bad_epochs = self._rule.mode_worse, 0

    def state_dict(self) -> dict[str, Any]:
        rule = self._rule
        return {"factor": self.factor, "watched": self._watched, "best": rule.best, "misses": rule.num_bad_epochs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._holder.param_groups[0]["lr"] = state["factor"]
        if state["watched"] == self._watched:  # another metric's best says nothing about this one
            self._rule.best, self._rule.num_bad_epochs = state["best"], state["misses"]
