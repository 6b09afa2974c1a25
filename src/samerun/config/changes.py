"""Which settings may differ between a checkpoint and the run that resumes it."""

import json
import os
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from samerun.config.duration import Duration

_FREE = (
    *("run_dir", "layout", "parallel.*", "compile", "deterministic", "exact", "data.workers", "ema.device"),
    *("log.*", "eval.*", "checkpoint.*", "stop_after", "max_skipped", "resume.*", "init.*"),
)
"""These change the result by rounding at most."""
_BOUND = "parallel.sync_batchnorm", "parallel.param_dtype", "parallel.reduce_dtype"
_DURATIONS = "duration", "interval", "schedule.warmup"
_CODE = "task", "task_args*", "hooks"


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """A line for each setting that differs and may change the result. Both come from `as_data`."""
    before, after = dict(_flatten(saved)), dict(_flatten(current))
    # A run made in Python names no code, so there is none to compare.
    free = _FREE if "task" in saved and "task" in current else (*_FREE, *_CODE)
    lines = []
    for key in before | after:
        if key not in _BOUND and any(fnmatchcase(key, pattern) for pattern in free):
            continue
        old, new = before.get(key), after.get(key)
        if old == new or (key in _DURATIONS and Duration.parse(old or "") == Duration.parse(new or "")):
            continue
        if moved(old, saved["run_dir"], current["run_dir"]) != new:
            lines.append(f"{key}: {json.dumps(old, ensure_ascii=False)} -> {json.dumps(new, ensure_ascii=False)}")
    return lines


def moved(value: Any, old_run_dir: str | None, new_run_dir: str | None) -> Any:
    """`value` with its absolute paths where they would be had they moved along with the run folder."""
    if isinstance(value, list):
        return [moved(item, old_run_dir, new_run_dir) for item in value]
    if old_run_dir and new_run_dir and isinstance(value, str) and Path(value).is_absolute():
        return os.path.normpath(Path(new_run_dir) / os.path.relpath(value, old_run_dir))
    return value


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
