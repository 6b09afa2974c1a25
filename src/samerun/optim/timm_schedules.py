"""timm's own schedulers, stepped on updates and read as a function of the step."""

import inspect
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import torch

from samerun.config import recipe
from samerun.config.duration import Clock
from samerun.errors import InputError, suggest

_CYCLES = "min_lr", "cycle_limit", "cycle_mul", "cycle_decay"
_PHASES = "min_lr", "decay_epochs", "decay_fn"
_READ_BY_ALL = "warmup_prefix", "noise", "noise_pct", "noise_std", "noise_seed"
_READ_BY = {
    "constant": (),
    "cosine": (*_CYCLES, "k_decay"),
    "tanh": _CYCLES,
    "poly": (*_CYCLES, "k_decay", "decay_rate"),
    "step": ("decay_epochs", "decay_rate"),
    "multistep": ("decay_milestones", "decay_rate"),
    "wsd": _PHASES,
    "rsqrt": (*_PHASES, "stable_timescale"),
}
"""`create_scheduler_v2` takes every schedule's arguments, and silently drops those of the others."""
_NEEDS = {
    **dict.fromkeys(("noise_pct", "noise_std", "noise_seed"), "noise"),
    **dict.fromkeys(("cycle_mul", "cycle_decay"), "cycle_limit"),
}


def timm_curve(settings: recipe.Schedule, clock: Clock, warmup: int, peak_lr: float) -> Callable[[int], float]:
    """From t to the lr as a fraction of `peak_lr`, which `min_lr` is measured against."""
    from timm.scheduler import create_scheduler_v2

    name, interval = settings.name.removeprefix("timm/"), clock.interval_steps
    if name in ("plateau", "none"):
        raise InputError(
            f"schedule.name is {settings.name}, but a schedule must be a function of the step. Choose another.",
            "schedule.name",
        )
    # timm counts in epochs. Fractions turn back into exactly our numbers of steps.
    ours = {
        "sched": name,
        "num_epochs": Fraction(clock.total_steps, interval),
        "warmup_epochs": Fraction(warmup, interval),
        "warmup_lr": settings.start * peak_lr,
        "step_on_epochs": False,
        "updates_per_epoch": interval,
    }
    parameters = inspect.signature(create_scheduler_v2).parameters
    defaults = {key: parameter.default for key, parameter in parameters.items() if key not in ("optimizer", *ours)}
    for key in settings.args:
        if key in ours:
            raise _refusal(key, "follows from duration, interval, schedule.warmup and schedule.start. Remove it.")
        if key not in defaults:
            raise _refusal(key, f"is no argument of timm's create_scheduler_v2.{suggest(key, defaults)}")
    _refuse_unused(name, settings.args, defaults)
    proxy = torch.optim.SGD([torch.zeros(())], lr=peak_lr)

    def curve(t: int) -> float:
        scheduler.step_update(t)
        return float(proxy.param_groups[0]["lr"]) / peak_lr

    try:
        scheduler, _ = create_scheduler_v2(proxy, **ours, **settings.args)
        lowest = min(curve(t) for t in (0, min(warmup, clock.total_steps - 1), clock.total_steps - 1))
    except (ValueError, TypeError, AssertionError, ArithmeticError) as error:
        hint = suggest(settings.name, [f"timm/{known}" for known in _READ_BY])
        hint = " Check schedule.args, schedule.warmup and duration." if name in _READ_BY else hint
        reason = str(error).rstrip(".") or "a value is out of range"
        raise InputError(f"schedule.name is {settings.name}, and timm says: {reason}.{hint}", "schedule.name") from None
    if lowest < 0:
        raise InputError(f"schedule.args make the lr of {settings.name} negative. Check their signs.", "schedule.args")
    return curve


def _refuse_unused(name: str, arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    changed = [
        key for key, value in arguments.items() if (tuple(value) if type(value) is list else value) != defaults[key]
    ]
    for key in changed:
        if name in _READ_BY and key not in (read := (*_READ_BY[name], *_READ_BY_ALL)):
            raise _refusal(key, f"has no effect on the schedule timm/{name}, which reads {', '.join(read)}. Remove it.")
        if key in _NEEDS and _NEEDS[key] not in changed:
            raise _refusal(key, f"has no effect without schedule.args.{_NEEDS[key]}. Remove it.")


def _refusal(key: str, reason: str) -> InputError:
    return InputError(f"schedule.args.{key} {reason}", f"schedule.args.{key}")
