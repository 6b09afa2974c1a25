"""Reads two logs side by side, a line at a time, for the first step at which they differ."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from samerun.checkpoint.history import History
from samerun.config.changes import flatten
from samerun.log.drift import LEARNING_RATES, Drift, Gap, gaps, narrowest
from samerun.tools.diff.inputs import Span

Line = dict[str, Any]


@dataclass
class Comparison:
    drift: Drift
    last_steps: list[int]
    """Of each log."""
    compared_steps: int = 0
    gap: Gap | None = None
    is_promised: bool = False
    """Whether the promise is bit for bit at the gap, or else at the last step that both have."""


def compare(histories: tuple[History, History], spans: list[Span]) -> Comparison:
    drift, coming, span = Drift("float64"), iter(spans), None
    result, is_promised, evaluates_alike = Comparison(drift, [0, 0]), True, True
    for line, other in _pairs(histories, result.last_steps):
        result.compared_steps += "samples" in line
        if result.gap:
            continue
        while span is None or (span.last is not None and line["step"] > span.last):
            span = next(coming)
            first, second = span.stretches
            drift.dtype, drift.reactive = narrowest(drift.dtype, first.dtype, second.dtype), _reactive(span)
            drift.has_router = first.has_router
            # Once two runs have rounded differently, they stay apart, wherever they go on.
            is_promised &= first.same_bits_as(second) and _agree(span, "precision", "tf32", "channels_last")
            evaluates_alike = _agree(span, "eval.micro", "ema.device")
        result.is_promised = is_promised
        drift.add(line, other)
        if is_promised and drift.first_unequal and (evaluates_alike or "samples" in line):
            result.gap = next(gaps(line, other), None)
        else:
            result.gap = drift.first_beyond
    return result


def _agree(span: Span, *names: str) -> bool:
    """Whether both runs have the same settings of those whose key holds one of these names."""
    first, second = (
        {key: value for key, value in flatten(stretch.settings) if any(name in key for name in names)}
        for stretch in span.stretches
    )
    return first == second


def _reactive(span: Span) -> list[str]:
    first = span.stretches[0]
    has_plateau = first.has_plateau and _agree(span, "schedule.", "optimizer.")
    skips_spikes = bool(first.settings["skip"]["spikes"]) and _agree(span, "skip.")
    return [*LEARNING_RATES] * has_plateau + ["skipped"] * skips_spikes


def _pairs(histories: tuple[History, History], last_steps: list[int]) -> Iterator[tuple[Line, Line]]:
    """The lines of the steps and evaluations that both logs have. It reads both to their ends."""

    def read(side: int) -> Iterator[tuple[tuple[int, bool], Line]]:
        for line in histories[side].lines():
            last_steps[side] = line["step"]
            yield (line["step"], "samples" not in line), line

    sides = read(0), read(1)
    first, second = (next(side, None) for side in sides)
    while first and second:
        place = min(first[0], second[0])
        if first[0] == second[0]:
            yield _own_values(first[1]), _own_values(second[1])
        first = next(sides[0], None) if first[0] == place else first
        second = next(sides[1], None) if second[0] == place else second
    for _ in itertools.chain(*sides):
        pass


def _own_values(line: Line) -> Line:
    """What hooks add to a step comes after the timing. It may be anything, such as the time of day."""
    own, is_added = {}, False
    for name, value in line.items():
        is_added = is_added or name.startswith("speed/")
        if (not is_added or name.endswith("update_norm")) and (value is None or isinstance(value, int | float)):
            own[name] = value if value is None or value - value == 0 else None
    return own
