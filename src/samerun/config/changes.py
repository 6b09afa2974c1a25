"""Which settings may differ between a checkpoint and the run that resumes it."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from samerun.config.defaults import with_defaults
from samerun.config.duration import Duration
from samerun.config.phases import PhaseSettings
from samerun.config.recipe import USUAL_END
from samerun.config.skip import first_difference
from samerun.paths import is_url, without_secrets

_FREE = (
    *("run_dir", "layout", "parallel.*", "compile", "deterministic", "exact", "ema.device"),
    *("data.workers", "data.on_error"),
    *("log.*", "eval.*", "checkpoint.*", "stop_after", "max_skipped", "resume.*", "init.*"),
)
"""These may differ, as they change the result by rounding at most. `_BOUND` has the exceptions."""
_BOUND = "parallel.sync_batchnorm", "parallel.param_dtype", "parallel.reduce_dtype"
_DURATIONS = "duration", "interval", "schedule.warmup", "schedule.cooldown"
_CODE = "task", "task_args*", "hooks"
_UNSET = object()


def differences(
    saved: Mapping[str, Any],
    current: Mapping[str, Any],
    run_dir: Path | None = None,
    working_dir: str | None = None,
    *,
    step: int | None = None,
) -> dict[str, str]:
    """By its key, a line for each setting that differs and may change the result. Both come from `as_data`.

    `run_dir` is where the saved run's folder is now. A path that has moved along with it is the same path.
    A run at a URL cannot move with its files, so there a path may move with the `working_dir` or the task's file.
    `step` is the last that the saved run has done. What `skip.steps` says of later ones is then no difference.
    """
    moves = [(saved["run_dir"], run_dir), (working_dir, Path.cwd() if working_dir else None)]
    if working_dir and all(".py:" in settings.get("task", "") for settings in (saved, current)):
        moves.append((str(Path(saved["task"]).parent), Path(current["task"]).parent))
    before, after = dict(flatten(without_secrets(with_defaults(saved)))), dict(flatten(current))

    def is_same(old: Any, new: Any) -> bool:
        if isinstance(old, list) and isinstance(new, list):
            return len(old) == len(new) and all(map(is_same, old, new))
        if _is_mixture(old) and _is_mixture(new):
            return is_same([*map(list, old.items())], [*map(list, new.items())])
        return new in (old, *(moved(old, *move) for move in moves))

    # A run made in Python names no code, so there is none to compare.
    free: tuple[str, ...] = _FREE if "task" in saved and "task" in current else (*_FREE, *_CODE)
    if before["randomness"] == after["randomness"] == "sample":
        free = (*free, "batch.micro")
    bound, lines = (*_BOUND, "eval.every") if has_plateau(current) else _BOUND, {}
    has_cooldown = any(value and key.endswith("schedule.cooldown") for key, value in (*before.items(), *after.items()))
    for key in before | after:
        if key not in bound and any(fnmatchcase(key, pattern) for pattern in free):
            continue
        absent: Any = _UNSET if "args." in key else None  # an argument's default need not be null
        if of_phase := re.fullmatch(r"phases\.[^.]+\.(start|every)", key):  # one side may not name that phase
            absent = getattr(PhaseSettings(), of_phase[1])
        old, new = before.get(key, absent), after.get(key, absent)
        if key == "ema.warmup" and not (old or new):
            continue  # off, or the whole section is
        if key.endswith("plateau.mode") and (old, new) == (None, "min"):
            continue  # release 0.1 did not write out the default of a phase's plateau
        if key == "schedule.end" and {old, new} == {None, USUAL_END} and not has_cooldown:
            continue  # earlier releases wrote out that default
        are_durations = key in _DURATIONS and old and new
        if not (Duration.parse(old) == Duration.parse(new) if are_durations else is_same(old, new)):
            lines[key] = f"{key}: {_show(old)} -> {_show(new)}"
    if "skip.steps" in lines:
        first = first_difference(before["skip.steps"], after.get("skip.steps", ()))
        if first is None or (step is not None and first > step):
            del lines["skip.steps"]
        elif step is not None:
            lines["skip.steps"] += (
                f", but step {first} is done. To change it, branch with resume.path and resume.step={first - 1}."
            )
    return lines


def has_plateau(settings: Mapping[str, Any]) -> bool:
    """In any phase."""
    return any(value and "schedule.plateau" in key for key, value in flatten(settings))


def is_accepted(key: str, accepted: bool | list[str]) -> bool:
    """Whether `resume.accept_changes` covers this key. A section stands for all its keys."""
    return accepted if isinstance(accepted, bool) else any(f"{key}.".startswith(f"{other}.") for other in accepted)


def moved(value: Any, old_folder: str | None, new_folder: Path | None) -> Any:
    """If `value` is an absolute path, where it would be had it moved along with that folder."""
    if is_url(old_folder) or is_url(new_folder):
        return value
    if old_folder and new_folder and isinstance(value, str) and Path(value).is_absolute():
        return os.path.normpath(new_folder / os.path.relpath(value, old_folder))
    return value


def _is_mixture(value: Any) -> bool:
    """A mixture's keys are URLs or paths, which may move, and their order counts."""
    return isinstance(value, Mapping) and any(str(key).startswith("/") or is_url(key) for key in value)


def _show(value: Any) -> str:
    return "not set" if value is _UNSET else json.dumps(value, ensure_ascii=False)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and not _is_mixture(value):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
