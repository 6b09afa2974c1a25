"""Decides which samples account for a spike: they stand out from their batch, and without them the step is ordinary.

A spike may also come from the weights, or from the weights and a batch together. Then there is no suspect.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence

from samerun.engine.replay.measuring import Measure
from samerun.log.spikes import level_of, rise

NAMES = "loss", "grad_norm"
_HIGH = 4.0
"""Standard deviations above the steps before."""
_LEFT_OVER = 0.1
"""A step is also ordinary again if only this fraction of its excess is left."""
_MOST_SUSPECTS = 8
_OUTLYING = 3.0
"""Standard deviations above the batch's other samples."""
_DOMINANT = 10.0
"""With too few steps to compare with, a norm must be this many times the median sample's."""


def high_values(step: Measure, earlier: Mapping[str, Sequence[float]]) -> list[str]:
    """Which of the step's loss and norm are not finite, or far above those of the steps before."""
    values = {name: getattr(step, name) for name in NAMES}
    return [n for n, value in values.items() if not math.isfinite(value) or (rise(earlier[n], value) or 0.0) > _HIGH]


def largest_first(values: Sequence[float]) -> list[int]:
    """Their places. What is not finite comes first."""
    return sorted(range(len(values)), key=lambda place: -values[place] if values[place] == values[place] else -math.inf)


def find_suspects(
    step: Measure,
    samples: Sequence[Measure],
    earlier: Mapping[str, Sequence[float]],
    replacing: Callable[[Mapping[int, int]], Measure],
) -> tuple[list[int], Measure | None]:
    """Their places in the batch, and the step without them. `replacing` runs it with some samples in others' places."""
    norms, most = [one.grad_norm for one in samples], min(_MOST_SUSPECTS, max(1, len(samples) // 4))
    order, high = largest_first(norms), high_values(step, earlier)
    if len(samples) < 2:
        return [0] if high else [], None
    if step.is_finite and rise(earlier["grad_norm"], step.grad_norm) is None:
        dominant = [place for place in order if norms[place] > _DOMINANT * statistics.median_low(norms)]
        return dominant if len(dominant) <= most else [], None
    tried = set()
    for values in (norms, [one.loss for one in samples]) if high else ():
        outliers = _outliers(values)[:most]
        for suspects in (outliers[:count] for count in range(1, len(outliers) + 1)):
            if frozenset(suspects) in tried:
                continue
            tried.add(frozenset(suspects))
            typical = [place for place in order[len(order) // 2 :] + order[::-1] if place not in suspects]
            without = replacing(dict(zip(suspects, typical, strict=False)))
            if _is_ordinary(without, step, earlier, high):
                return sorted(suspects, key=order.index), without
    return [], None


def _outliers(values: Sequence[float]) -> list[int]:
    if not (finite := [*filter(math.isfinite, values)]):
        return []
    median = statistics.median_low(finite)
    deviation = 1.48 * statistics.median_low(abs(value - median) for value in finite)  # as for a normal distribution
    return [place for place in largest_first(values) if not values[place] <= median + _OUTLYING * deviation]


def _is_ordinary(without: Measure, step: Measure, earlier: Mapping[str, Sequence[float]], high: Sequence[str]) -> bool:
    if not (without.is_finite and step.is_finite):
        return without.is_finite
    still_high = high_values(without, earlier)
    for name in high:
        level = level_of(earlier[name])
        left = (getattr(without, name) - level) / (getattr(step, name) - level)
        if left > (_LEFT_OVER if name in still_high else 0.5):
            return False
    return True
