"""Finds the spikes in a log: steps whose loss or gradient norm is not finite, or far above the recent ones."""

import math
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import sub
from pathlib import Path
from typing import Any

from samerun.paths import without_secrets

WINDOW = 128
"""How many earlier values a value is compared with."""
_FEWEST = 8
_SETTLING_STEPS = 8
"""A spike takes in what follows within this many steps. By then the level has caught up with a lasting shift."""
_LEAST_RISE = 10.0
_DWARFING = 20.0
_LEAST_RATIO = 2.0
"""To the largest ordinary jump. Small batches have heavy tails, of which a standard deviation says little."""


def quantile(values: Iterable[float], fraction: float) -> float:
    ordered = sorted(values)
    return ordered[int(fraction * len(ordered))]


def noise_of(values: Sequence[float]) -> float:
    """About 3 standard deviations. Taken from one step to the next, it is moved by neither a trend nor outliers."""
    return 2 * quantile([*map(abs, map(sub, values, values[1:]))] or [0.0], 0.75)


def rise(earlier: Sequence[float], value: float) -> float | None:
    """How many robust standard deviations `value` lies above the latest of `earlier`, which are in the order of steps.

    None if there are too few to tell. Earlier values that are not finite are left out.
    """
    recent = [*filter(math.isfinite, earlier[-WINDOW:])]
    if len(recent) < _FEWEST:
        return None
    level = level_of(recent)
    deviation = max(noise_of(recent) / 3, abs(level) / 100, 1e-30)  # a smooth curve has next to no noise
    return (value - level) / deviation if math.isfinite(value) else math.inf


def level_of(values: Sequence[float]) -> float:
    """The shorter median keeps up with a loss that falls quickly."""
    return min(quantile(values[-2 * _SETTLING_STEPS :], 0.5), quantile(values[-5:], 0.5))


class _Series:
    def __init__(self) -> None:
        self._values: list[float] = []
        self._jumps: list[float] = []
        """From each value to the next, but for spikes, so that one does not hide the next."""

    def add(self, value: float) -> bool:
        """Returns whether it is a spike. As this runs for every step, the cheapest conditions come first."""
        values, jumps = self._values, self._jumps
        is_spike = len(values) >= _FEWEST and value > max(values[-_SETTLING_STEPS:]) and self._stands_out(value)
        jumps.append(value - values[-1] if values and not is_spike else 0.0)
        values.append(value)
        if len(values) > WINDOW:
            del values[0], jumps[0]
        return is_spike

    def _stands_out(self, value: float) -> bool:
        values = self._values
        widening = max(1.0, 32 / len(values))  # as a few steps tell little
        # The latest jumps are left out, as they may be the start of this spike.
        jumps = sorted(self._jumps[: max(_FEWEST, len(values) - _SETTLING_STEPS)])
        # One that dwarfs the others was a spike that came too early to be told, and must not hide all later ones.
        ordinary = min(jumps[-1], _DWARFING * max(jumps[-4], 0.0))
        level, least = level_of(values), _LEAST_RATIO * widening * ordinary
        if value - level <= least:
            return False
        # A loss that is mostly near zero, as a classifier's late in a run, leaps whenever a sample is wrong.
        is_erratic = noise_of(values) > 2 * abs(level)
        return value - level > least * (1 + is_erratic) and (rise(values, value) or 0.0) > _LEAST_RISE * widening


class Spikes:
    """Follows a log line by line. `is_listed` tells the steps of `skip.steps`, which are no news."""

    def __init__(self, is_listed: Callable[[int], bool]) -> None:
        self._is_listed = is_listed
        self._series: dict[str, _Series] = defaultdict(_Series)
        self._last_step = -math.inf

    def begun_by(self, line: Mapping[str, Any]) -> str | None:
        """The name of the value with which a spike begins in this line, if one does."""
        step, found = line["step"], []
        if self._is_listed(step):
            return None
        for phase in _phases_in(line):
            for name in f"{phase}loss", f"{phase}grad_norm":
                if (value := line.get(name)) is not None and math.isfinite(value):
                    if self._series[name].add(value):
                        found.append(name)
                elif name in line and not (name.endswith("grad_norm") and f"{phase}loss_scale" in line):
                    found.append(name)  # else it is an overflow, by which fp16 finds its loss scale
        if not found:
            return None
        is_new, self._last_step = step - self._last_step > _SETTLING_STEPS, step
        return found[0] if is_new else None


def spikes_in(lines: Iterable[Mapping[str, Any]], is_listed: Callable[[int], bool] = lambda step: False) -> list[int]:
    """The steps at which a spike begins. The log does not tell which steps `skip.steps` lists, so `is_listed` does."""
    spikes = Spikes(is_listed)
    return [line["step"] for line in lines if spikes.begun_by(line)]


def replay_command(step: int, run_dir: Path, has_task: bool) -> str:
    """What explains a step. A run that was started from Python names no task, so the command could not build it."""
    run = shlex.quote(without_secrets(str(run_dir)))
    return f"samerun replay {run} --step {step}" if has_task else f"trainer.replay({step})"


def _phases_in(line: Mapping[str, Any]) -> list[str]:
    """The prefixes of their values."""
    if "grad_norm" in line:
        return [""]
    prefixes = [name.removesuffix("grad_norm") for name in line if name.endswith("/grad_norm")]
    return [prefix for prefix in prefixes if f"{prefix}skipped" in line] or [""]
