"""A resume may add, move or drop a cooldown, with another duration, if the steps that are done would be the same."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from samerun.checkpoint.record import Record
from samerun.config import Config
from samerun.config.defaults import with_defaults
from samerun.config.duration import Clock, Duration
from samerun.config.phases import Recipe
from samerun.optim.schedules import Cooldown, make_curve

_SCHEDULE_KEYS = "schedule.cooldown", "schedule.end", "schedule.warmup"


def keys_among(changed: Iterable[str], saved: Mapping[str, Any], config: Config) -> list[str]:
    """Those that need no accepting, unless they give a `rewritten_past`. None do if neither side has a cooldown."""
    keys = [key for key in changed if key == "duration" or key.endswith(_SCHEDULE_KEYS)]
    sides = (config, _config_of(saved)) if keys else ()
    return (
        keys if any(side.recipe_of(phase).schedule.cooldown for side in sides for phase in (None, *side.phases)) else []
    )


def rewritten_past(saved: Mapping[str, Any], config: Config, clock: Clock) -> list[str]:
    """Why a run with these settings would not have come to this checkpoint, and the ways on. Empty if it would."""
    done, before, data = saved["step"], _config_of(saved), Record.of(saved).train_data
    then = replace(
        clock,
        duration=before.duration,
        interval=before.interval,
        batch_size=saved["settings"]["batch"]["size"],
        epoch_samples=data.length if data else None,
        changes=tuple(map(tuple, saved.get("batch_changes", ()))),
    )
    if clock.total_steps < done:
        return [f"The run would end at step {clock.total_steps}, but step {done} is done. Lengthen duration."]
    reasons = [*_moved_by_duration(config)] if then.total_steps != clock.total_steps else []
    trained = [name for name, *_ in Record.of(saved).task.get("Task.phases") or [[None]]]
    for phase in trained:
        reasons += _other_lr(done, before.recipe_of(phase), then, config.recipe_of(phase), clock)
    return [*dict.fromkeys(reasons)]


def _config_of(saved: Mapping[str, Any]) -> Config:
    """With only the settings that time the lr."""
    settings = with_defaults(saved["settings"])
    timing = {key: settings[key] for key in ("duration", "interval", "optimizer", "schedule", "clip", "phases")}
    return Config(batch={"size": 1}, **timing)


def _other_lr(done: int, old: Recipe, then: Clock, new: Recipe, now: Clock) -> Iterator[str]:
    old_lr, new_lr = _lr_of(old, then), _lr_of(new, now)
    if not (first := next((step for step in range(1, done + 1) if old_lr(step) != new_lr(step)), None)):
        return
    yield f"That would change the lr of step {first}, which is done."
    warmup = then.steps(old.schedule.warmup, "schedule.warmup")
    if warmup != now.steps(new.schedule.warmup, "schedule.warmup"):
        yield f'To keep the warm-up as it was, set schedule.warmup="{warmup} steps".'
    elif first <= min(Cooldown.of(old.schedule, then).after, Cooldown.of(new.schedule, now).after):
        yield f"The schedule {new.schedule.name} follows duration and schedule.end, so keep both as they were."
    else:
        if done <= Cooldown.of(old.schedule, then).after:
            yield f"The cooldown must begin after step {done}: shorten it, or lengthen duration."
        yield f"To branch from before that step, choose a new run_dir and set resume.path and resume.step={first - 1}."


def _lr_of(recipe: Recipe, clock: Clock) -> Callable[[int], float]:
    """As a fraction of the peak. A plateau and `Task.scheduler` are the same on both sides, and so are left out."""
    curve, cooldown = make_curve(recipe.schedule, clock, recipe.optimizer.lr), Cooldown.of(recipe.schedule, clock)
    return lambda step: cooldown.lowered(step, curve(cooldown.held_time(step)), 1.0)


def _moved_by_duration(config: Config) -> Iterator[str]:
    """The settings beside the lr's that are measured against the whole run."""
    recipes = [config.recipe_of(phase) for phase in (None, *config.phases)]
    spanning = {
        "schedule.weight_decay_end": any(recipe.schedule.weight_decay_end is not None for recipe in recipes),
        "The decay_end of teachers": any(teacher.decay_end is not None for teacher in config.teachers),
    }
    durations: dict[str, Iterable[str | None]] = {
        "The start of optimizer.groups": [group.start for recipe in recipes for group in recipe.optimizer.groups],
        "The start or every of phases": [text for own in config.phases.values() for text in (own.start, own.every)],
        "eval.every, which schedule.plateau follows,": [config.eval.every for one in recipes if one.schedule.plateau],
    }
    for name, texts in durations.items():
        spanning[name] = any(text and Duration.parse(text).unit == "%" for text in texts)
    for name in filter(spanning.get, spanning):
        yield f"{name} is measured against the whole run, so another duration would change the steps that are done."
