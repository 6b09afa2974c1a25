"""Defaults that depend on other settings, or on the stored run that is resumed."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from samerun.config.duration import two_readings
from samerun.config.recipe import Plateau
from samerun.config.schema import Best, Config
from samerun.config.section import Mode, Section
from samerun.config.spelling import map_inside, section_in
from samerun.errors import InputError

C = TypeVar("C", bound=Config)


def with_defaults(saved: Any, annotation: Any = Config) -> Any:
    """A stored run's settings as this release reads them: each key that was added since has its default."""
    filled = map_inside(saved, annotation, with_defaults)
    if isinstance(filled, dict) and (section := section_in(annotation)):
        if section is Config:
            filled.setdefault("defaults", "v0.1")
        for name, field in section.model_fields.items():
            if name not in filled and not field.is_required():
                filled[name] = to_jsonable_python(field.get_default(call_default_factory=True))
            if isinstance(text := saved.get(name), str) and (readings := two_readings(text)):
                filled[name] = readings[1]  # release 0.1 read the point in "10.000 steps" as a decimal point
    return filled


def mode_of(metric: str, config: Config) -> Mode | None:
    """Whether less or more is better, going by the metric's name. None if the user has to say."""
    if config.has_old_defaults or metric.endswith("loss"):
        return "min"
    return "max" if re.fullmatch(r"(.*/)?(top1|top5|accuracy)", metric) else None


def settled(config: C, saved: Mapping[str, Any] | None = None, is_branch: bool = False) -> C:
    """The config with those defaults filled in. `saved` are the settings of the checkpoint that it goes on from."""
    if saved:
        saved = with_defaults(saved)
        config = config.updated(**_not_given(config, defaults=saved["defaults"]))
    if saved and not is_branch:
        keep, keep_every, best = (saved["checkpoint"][key] for key in ("keep", "keep_every", "best"))
        kept = _not_given(config.checkpoint, keep=keep, keep_every=keep_every, best=best and Best(**best))
        config = config.updated(checkpoint=kept)

    def mode(section: Best | Plateau, key: str) -> dict[str, Mode]:
        if found := section.mode or mode_of(section.metric, config):
            return {"mode": found}
        raise InputError(
            f"{key}.metric is {section.metric}, whose name does not tell which way is better. "
            f"Set {key}.mode to max or min.",
            f"{key}.metric",
        )

    updates: dict[str, Any] = {"phases": dict(config.phases)}
    if best := config.checkpoint.best:
        updates["checkpoint"] = {"best": mode(best, "checkpoint.best")}
    if plateau := config.schedule.plateau:
        updates["schedule"] = {"plateau": mode(plateau, "schedule.plateau")}
    for name, phase in config.phases.items():
        if phase.schedule.get("plateau") is not None and (own := config.recipe_of(name).schedule.plateau):
            given = dict(phase.schedule["plateau"]) | mode(own, f"phases.{name}.schedule.plateau")
            updates["phases"][name] = phase.updated(schedule=phase.schedule | {"plateau": given})
    if config.ema and config.ema.warmup is None:
        # At the default decay, an average without a warm-up is mostly the initial weights for thousands of steps.
        updates["ema"] = {"warmup": "decay" not in config.ema.model_fields_set and not config.has_old_defaults}
    return config.updated(**updates)


def _not_given(section: Section, **values: Any) -> dict[str, Any]:
    return {key: values[key] for key in values.keys() - section.model_fields_set}
