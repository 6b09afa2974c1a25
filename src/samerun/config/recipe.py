"""The settings that define the update: optimizer, schedule, clipping, EMA and teachers."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from samerun.config.duration import Duration
from samerun.config.section import (
    Amount,
    Conflict,
    Count,
    Decay,
    Flag,
    Mode,
    Name,
    Names,
    Options,
    Positive,
    Section,
    Warmup,
    Whole,
)
from samerun.config.words import translate
from samerun.errors import suggest

VAR_SCHEDULES = {
    "cos": ("cosine", 0.0),
    "lin00": ("linear", 0.0),
    "lin0": ("linear", 0.05),
    "lin": ("linear", 0.15),
    "exp": ("exponential", 0.15),
}
"""VAR's names, as one of our shapes and its hold."""

USUAL_END = 0.001
"""Where a falling schedule ends, unless `schedule.end` is given. Earlier releases wrote it into every config.yaml."""

_SHAPES = "cosine", "linear", "exponential"


class Group(Section):
    match: Name
    """A shell-style pattern on whole parameter names."""
    lr_scale: Amount = 1.0
    """Multiplies the learning rate."""
    weight_decay_scale: Amount = 1.0
    """Multiplies the weight decay."""
    start: Warmup = "0 steps"
    """They are frozen up to and including this step."""
    args: Options = Field(default_factory=dict)
    """The optimizer's options for them, such as betas."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        # A scale of 1 is allowed, so that a sweep may include it.
        if self.model_fields_set == {"match"}:
            raise Conflict("match", "has no effect without lr_scale, weight_decay_scale, start or args. Give one.")
        for key in sorted(self.args.keys() & {"lr", "weight_decay"}):
            raise Conflict(f"args.{key}", f"would be overwritten by the schedule. Set {key}_scale instead.")
        return self


class Optimizer(Section):
    name: Name = "adamw"
    """Any name that timm's optimizer registry knows."""
    lr: Amount = 1e-3
    """The peak learning rate."""
    weight_decay: Amount = 0.0
    """Not applied to biases, tensors of 0 or 1 dimension, `no_decay` and the model's `no_weight_decay()`."""
    betas: list[Decay] | None = None
    """Passed to the optimizer only when set."""
    eps: Amount | None = None
    """Passed to the optimizer only when set."""
    momentum: Amount | None = None
    """Passed to the optimizer only when set. timm's default is 0.9."""
    args: Options = Field(default_factory=dict)
    """More keyword arguments of the optimizer."""
    lr_batch: Count | None = None
    """The batch size that `lr` is meant for. The lr is then scaled to `batch.size`."""
    lr_scaling: Literal["linear", "sqrt"] = "linear"
    """How `lr_batch` scales the lr."""
    layer_decay: Positive | None = None
    """Each layer gets this fraction of the next one's lr."""
    no_decay: Names = Field(default_factory=list)
    """Patterns of more parameters that get no weight decay."""
    groups: list[Group] = Field(default_factory=list)
    """For the parameters that match. Scales of several entries multiply; the latest `start` and last `args` win."""
    freeze: Names = Field(default_factory=list)
    """Patterns of parameters to freeze."""
    train_only: Names = Field(default_factory=list)
    """Patterns of the only parameters to train."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.lr_batch is None:
            self.refuse_unused(("lr_scaling",), "without optimizer.lr_batch")
        for key in sorted(self.args.keys() & {"lr", "weight_decay", "betas", "eps", "momentum"}):
            raise Conflict(f"args.{key}", f"has a key of its own. Set optimizer.{key} instead.")
        return self


class Plateau(Section):
    metric: Name = "val/loss"
    """Any value that is logged at a step with an evaluation."""
    mode: Mode | None = None
    """Which way is better. Default: as for `checkpoint.best.mode`."""
    factor: Annotated[Decay, Field(gt=0)] = 0.1
    """Multiplies the lr each time that the metric has stalled."""
    patience: Whole = 10
    """How many evaluations in a row may pass without a better value."""


class Schedule(Section):
    name: Name = "constant"
    """constant, cosine, linear, exponential; VAR's cos, lin, lin0, lin00, lin<T>, exp; or timm/<name>."""
    warmup: Warmup = "0 steps"
    """How long the lr rises. A duration, or a fraction of the run such as 5%."""
    start: Amount = 0.005
    """The lr of step 1 as a fraction of the peak, when there is a warm-up."""
    cooldown: Warmup | None = None
    """Over this last part of the run, such as 10%, the lr falls linearly to `end`."""
    end: Amount | None = None
    """The lr of the last step as a fraction of the peak. Default: 0 for a cooldown, 0.001 for a falling schedule."""
    hold: Decay = 0.0
    """The fraction of the time after the warm-up that is spent at the peak."""
    args: Options = Field(default_factory=dict)
    """For timm/<name>: more arguments of `create_scheduler_v2`, whose epochs are intervals."""
    weight_decay_end: Amount | None = None
    """Move the weight decay to this along half a cosine, over the whole run."""
    beta2_power: Amount | None = None
    """With the value c, beta2 at step k > 1 is max(beta2, 1 - (k-1)^-c)."""
    plateau: Plateau | None = None
    """Also lower the lr when a metric stalls, by the rule of PyTorch's `ReduceLROnPlateau`."""

    @property
    def knee(self) -> float | None:
        """T, if the name is VAR's lin<T>."""
        match = re.fullmatch(r"lin(0?\.\d+)", self.name)
        return float(match[1]) if match else None

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        name, known = name.lower(), ["constant", *_SHAPES, *VAR_SCHEDULES]
        if name not in known and not re.fullmatch(r"lin0?\.0*[1-9]\d*|timm/\w+", name):
            hint = translate("schedule.name", name) or suggest(name, known)
            hint = hint or f" Use {', '.join(known)}, lin<T> with 0 < T < 1, or timm/<name>."
            raise ValueError(f"is {name!r}, which is no schedule.{hint}")
        return name

    @model_validator(mode="after")
    def _check(self) -> Self:
        on_this = f"on the schedule {self.name}"
        is_timm = self.name.startswith("timm/")
        if not is_timm:
            self.refuse_unused(("args",), on_this)
        if self.name not in _SHAPES:
            self.refuse_unused(("hold",), on_this)
        if (is_timm or self.name == "constant") and self.cooldown is None and self.end != USUAL_END:
            self.refuse_unused(("end",), f"{on_this} without schedule.cooldown")
        if self.name in ("exponential", "exp") and self.end == 0:
            raise Conflict("end", "is 0, which an exponential never reaches. Give a small fraction, such as 0.001.")
        # A start is allowed without a warm-up, so that a sweep over warm-ups may include 0 steps.
        if "warmup" not in self.model_fields_set and not Duration.parse(self.warmup).amount:
            self.refuse_unused(("start",), "without schedule.warmup")
        return self


class Clip(Section):
    mode: Literal["norm", "value", "agc"] = "norm"
    """Clip the global norm, each value, or each output unit against its weights' norm (adaptive clipping)."""
    value: Positive | None = None
    """The limit. null turns clipping off."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.value is None:
            self.refuse_unused(("mode",), "without clip.value")
        return self


class Ema(Section):
    decay: Decay = 0.9999
    """The fraction of the average that each update keeps."""
    device: Name | None = None
    """Where to keep the average, such as cpu. null is beside the weights."""
    warmup: Flag | None = None
    """Let the decay rise from 0 to `decay`, as timm's ModelEmaV3 does. Default: true, unless `decay` is given."""


class Teacher(Section):
    student: Name
    """The name of a submodule."""
    teacher: Name
    """A submodule with the same tensors. It is frozen, and starts as a copy of the student."""
    decay: Annotated[Amount, Field(le=1)] = 0.996
    """The fraction of the teacher that each update keeps."""
    decay_end: Annotated[Amount, Field(le=1)] | None = None
    """Move the decay to this along half a cosine, from step 1 to the last."""
