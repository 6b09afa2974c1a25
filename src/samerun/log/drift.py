"""Tells whether two logs differ by more than rounding. Rounding starts small and grows, while a cause is a jump."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "tfloat32": 2.0**-10, "bfloat16": 2.0**-7}
_JUMP = 30
_FIXED = "samples", "tokens", "lr", "weight_decay"


@dataclass(frozen=True)
class Gap:
    """None is a value that was not finite."""

    step: int
    name: str
    value: float | None
    other: float | None

    def __str__(self) -> str:
        return f"{self.name} is {self.value} against {self.other} at step {self.step}"


class Drift:
    """Follows two logs, from a step before which both runs had the same state."""

    def __init__(self, dtype: str) -> None:
        """`dtype` is the narrowest type that either run computes in."""
        self.first_unequal: Gap | None = None
        """The first value that differs in any bit."""
        self.first_beyond: Gap | None = None
        """The first that differs by more than rounding."""
        self.blind_from: int | None = None
        """The step from which rounding has grown so large that it would hide any cause."""
        self._level = min(math.sqrt(EPSILONS[dtype]), 0.1) / _JUMP

    def add(self, line: Mapping[str, Any], other: Mapping[str, Any]) -> None:
        """The two logs' lines of one step, in the order of steps."""
        level = self._level
        for name, value in line.items():
            if name.startswith("speed/") or other.get(name, value) == value:
                continue
            gap = Gap(line["step"], name, value, other[name])
            self.first_unequal = self.first_unequal or gap
            size = 1 if None in (value, gap.other) else abs(value - other[name]) / max(abs(value), abs(other[name]))
            if name.rpartition("/")[2] in _FIXED:
                self.first_beyond = self.first_beyond or gap
            elif name.endswith(("loss", "grad_norm")):
                if size > _JUMP * self._level:
                    self.first_beyond = self.first_beyond or gap
                level = max(level, size)
        self._level = level
        if level * _JUMP >= 1 and not (self.first_beyond or self.blind_from):
            self.blind_from = line["step"] + 1
