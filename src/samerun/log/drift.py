"""Tells whether two logs differ by more than rounding, which starts small and grows, whereas a cause is a jump.

Counts and schedules do not depend on rounding, so they must agree. Two losses may be 100 times as far apart as any
before them, or 20 times as far as any gradient norms, and always by a floor that grows with the steps. Gradient norms
get far more room, since a ReLU that flips changes them at once, but changes the loss only through the update.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "tfloat32": 2.0**-10, "bfloat16": 2.0**-7}
LEARNING_RATES = "lr", "lr_min"
_SCHEDULED = *LEARNING_RATES, "weight_decay", "weight_decay_min", "beta2"
_COUNTED = "samples", "skipped_samples", "skipped"


class _Room(NamedTuple):
    """How far a gap may jump. Tiny ones can grow by orders in one step, but only up to a point."""

    jump: float
    up_to: float
    jump_beyond: float

    def after(self, widest: float, floor: float = 0.0) -> float:
        return max(min(max(self.jump * widest, floor), self.up_to), self.jump_beyond * widest)


_LOSS, _LOSS_BY_NORM, _NORM = _Room(100, 0.15, 10), _Room(20, 0.15, 2), _Room(1e6, 0.5, 1e4)
_NORM_BY_FLOOR = 1000
_LOWEST_FLOOR = 3 * EPSILONS["float32"]
"""Many models compute their softmax, norms or loss in float32, even in a float64 run."""
_MOST_EACH_STEP = 0.02
"""For the floor in 16 bits. A loss is a mean, so it rounds far less than its terms do."""
_EVALUATION_FLOOR = 0.2
"""A bias before BatchNorm has no gradient but rounding, which Adam follows. Only an evaluation's loss shows that."""
_BLIND = math.log(2)
"""Even twice the loss would pass."""


@dataclass(frozen=True)
class Gap:
    """None is a value that was not finite."""

    step: int
    name: str
    value: float | None
    other: float | None

    @property
    def numbers(self) -> str:
        """With as many digits as tell them apart."""
        for digits in range(5, 18):
            value, other = (_shown(number, digits) for number in (self.value, self.other))
            if value != other:
                break
        return f"{value} against {other}"

    def __str__(self) -> str:
        return f"{self.name} is {self.numbers} at step {self.step}"


def narrowest(*dtypes: str) -> str:
    return max(dtypes, key=EPSILONS.__getitem__)


def gaps(line: Mapping[str, Any], other: Mapping[str, Any]) -> Iterator[Gap]:
    """The values of both lines that differ in any bit, timing aside."""
    for name, value in line.items():
        if other.get(name, value) != value and not name.startswith("speed/"):
            yield Gap(line["step"], name, value, other[name])


class Drift:
    """Follows two logs, from a step before which both runs had the same state."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        """The narrowest type that either run computes in."""
        self.reactive: Collection[str] = ()
        """Values that both runs choose by their own results, as `lr` on a plateau. Rounding can tip such a choice."""
        self.has_router = False
        """Whether the model is known to choose among experts."""
        self.first_unequal: Gap | None = None
        """The first value that differs in any bit."""
        self.first_beyond: Gap | None = None
        """The first that differs by more than rounding."""
        self.blinded_by: Gap | None = None
        """The gap after which rounding may have led the runs anywhere."""
        self._steps = 0
        """Since `first_unequal`."""
        self._widest = {"loss": 0.0, "grad_norm": 0.0}
        self._usual_sizes: dict[str, float] = {}

    @property
    def blind_from(self) -> int | None:
        """From this step on, only counts and schedules are judged."""
        return self.blinded_by.step + 1 if self.blinded_by else None

    @property
    def allowed(self) -> float:
        """How far apart the next losses may be, as the logarithm of their ratio."""
        loss, norm = self._widest.values()
        return max(_LOSS.after(loss, self._floor), _LOSS_BY_NORM.after(norm))

    def add(self, line: Mapping[str, Any], other: Mapping[str, Any]) -> None:
        """The two logs' lines of one step, or of one evaluation, in the order of steps."""
        if not (found := [*gaps(line, other)]) or self.first_beyond:
            return
        self.first_unequal = self.first_unequal or found[0]
        self._steps = line["step"] - self.first_unequal.step
        self.first_beyond = next((gap for gap in found if self._is_beyond(gap, line, other)), None)

    def _is_beyond(self, gap: Gap, line: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
        kind = gap.name.rpartition("/")[2]
        prefix, is_evaluation = gap.name.removesuffix(kind), gap.name.startswith(("val/", "val_ema/"))
        # Rounding can tip an fp16 gradient into overflow. One run then skips the update, and lowers its loss scale.
        is_tipped = kind == "grad_norm" and None in (gap.value, gap.other) and f"{prefix}loss_scale" in line
        if kind in self.reactive or is_tipped:
            self.blinded_by = self.blinded_by or gap
            return False
        if kind in _COUNTED:
            return not (kind == "skipped" and self.blind_from)
        if kind in _SCHEDULED:
            return None in (gap.value, gap.other) or not math.isclose(gap.value or 0, gap.other or 0, rel_tol=1e-6)
        if self.blind_from or kind not in self._widest or not (is_evaluation or f"{prefix}grad_norm" in line):
            return False  # an accuracy, for one, jumps when rounding breaks a near tie
        if gap.value is None or gap.other is None:
            return True
        # A loss near zero may be the difference of large terms, whose size the gradient still shows.
        least = min(1.0, *(one.get(f"{prefix}grad_norm") or 0.0 for one in (line, other))) if kind == "loss" else 0.0
        width = self._width(gap.name, gap.value, gap.other, least)
        if is_evaluation:
            return width > max(_EVALUATION_FLOOR, self._allowed_norm)
        if width > (self.allowed if kind == "loss" else self._allowed_norm):
            return True
        self._widest[kind] = max(self._widest[kind], width)
        self.blinded_by = gap if self.allowed >= _BLIND else None
        return False

    @property
    def _floor(self) -> float:
        """It grows, as does the chance that rounding has flipped a choice of the model's, which makes the loss jump."""
        each_step = (300 if self.has_router else 10) * EPSILONS[self.dtype]
        return min(max(each_step * (10 + self._steps), _LOWEST_FLOOR), _MOST_EACH_STEP * (1 + self._steps))

    @property
    def _allowed_norm(self) -> float:
        return _NORM.after(max(self._widest.values()), _NORM_BY_FLOOR * self._floor)

    def _width(self, name: str, value: float, other: float, least_size: float) -> float:
        """The logarithm of their ratio, unless they pass near zero."""
        size = min(abs(value), abs(other))
        usual = self._usual_sizes[name] = 0.9 * self._usual_sizes.get(name, size) + 0.1 * size
        return math.log1p(abs(value - other) / max(size, usual / 2, least_size, _LOWEST_FLOOR))


def _shown(number: float | None, digits: int) -> str:
    if number is None:
        return "not finite"
    return f"{number:.{digits}g}" if isinstance(number, float) else str(number).lower()
