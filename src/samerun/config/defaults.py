"""Defaults that depend on other settings, or on the run that is resumed."""

from collections.abc import Mapping
from typing import Any, TypeVar

from samerun.config.changes import with_defaults
from samerun.config.directions import Mode, mode_of
from samerun.config.recipe import Plateau
from samerun.config.schema import Best, Config
from samerun.config.section import Section
from samerun.errors import InputError

C = TypeVar("C", bound=Config)
S = TypeVar("S", bound=Section)


def settled(config: C, saved: Mapping[str, Any] | None = None, is_branch: bool = False) -> C:
    """The config with those defaults filled in. `saved` are the settings of the checkpoint that it goes on from."""
    if saved:
        saved = with_defaults(saved)
        config = _unless_given(config, defaults=saved["defaults"])
    if saved and not is_branch:
        keep, best = saved["checkpoint"]["keep"], saved["checkpoint"]["best"]
        checkpoint = _unless_given(config.checkpoint, keep=keep, best=best and Best(**best))
        config = config.model_copy(update={"checkpoint": checkpoint})

    def with_mode(section: Best | Plateau, key: str) -> Best | Plateau:
        return section.model_copy(update={"mode": section.mode or _mode(section.metric, key, config)})

    updates: dict[str, Any] = {}
    if best := config.checkpoint.best:
        updates["checkpoint"] = config.checkpoint.model_copy(update={"best": with_mode(best, "checkpoint.best")})
    if plateau := config.schedule.plateau:
        updates["schedule"] = config.schedule.model_copy(update={"plateau": with_mode(plateau, "schedule.plateau")})
    updates["phases"] = dict(config.phases)
    for name, phase in config.phases.items():
        if phase.schedule.get("plateau") is not None and (own := config.recipe_of(name).schedule.plateau):
            mode = with_mode(own, f"phases.{name}.schedule.plateau").mode
            schedule = phase.schedule | {"plateau": dict(phase.schedule["plateau"]) | {"mode": mode}}
            updates["phases"][name] = phase.model_copy(update={"schedule": schedule})
    if config.ema and config.ema.warmup is None:
        # At the default decay, an average without a warm-up is mostly the initial weights for thousands of steps.
        warmup = "decay" not in config.ema.model_fields_set and not config.has_old_defaults
        updates["ema"] = config.ema.model_copy(update={"warmup": warmup})
    return config.model_copy(update=updates)


def _unless_given(section: S, **values: Any) -> S:
    return section.model_copy(update={key: values[key] for key in values.keys() - section.model_fields_set})


def _mode(metric: str, key: str, config: Config) -> Mode:
    if mode := "min" if config.has_old_defaults else mode_of(metric):
        return mode
    raise InputError(
        f"{key}.metric is {metric}, whose name does not tell which way is better. Set {key}.mode to max or min.",
        f"{key}.metric",
    )
