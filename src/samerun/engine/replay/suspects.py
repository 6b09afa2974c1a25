"""Decides which samples account for a spike: they stand out from their batch, and without them the step is ordinary.

A spike may also come from the weights, or from the weights and a batch together. Then there is no suspect.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle

from samerun.engine.replay.measuring import Measure
from samerun.log.spikes import level_of, rise

NAMES = "loss", "grad_norm"
_HIGH, _RAISED = 4.0, 2.0
"""Standard deviations above the steps before: of a spike, and of a loss that must come down with the norm."""
_LIFT = 1.5
"""Standard deviations by which a sample that is far ahead of its batch must lift a step that is no spike."""
_AHEAD_IN_NORM, _AHEAD_IN_BOTH = 2.5, 1.5
"""Times the next sample's."""
_NEARLY_ORDINARY = 10.0
"""A step may stay this many standard deviations high, if nine tenths of its excess are gone."""
_MOST_SUSPECTS = 8
_OUTLYING = 3.0
"""Standard deviations above the batch's other samples."""

Earlier = Mapping[str, Sequence[float]]
"""By `NAMES`, the logged values of the steps before."""
Replacing = Callable[[Mapping[int, int]], Measure]
"""Runs the step with some of its samples, by their places in the batch, replaced by others of them."""


def high_values(step: Measure, earlier: Earlier, least: float = _HIGH) -> list[str]:
    """Which of the step's loss and norm are not finite, or far above those of the steps before."""
    return [name for name, own in _rises(step, earlier).items() if own > least]


def largest_first(values: Sequence[float]) -> list[int]:
    """Their places. What is not finite comes first."""
    return sorted(range(len(values)), key=lambda place: -math.inf if math.isnan(values[place]) else -values[place])


def find_suspects(
    step: Measure, samples: Sequence[Measure], earlier: Earlier, replacing: Replacing, are_coupled: bool
) -> tuple[list[int], Measure | None]:
    """Their places, and the step without them. Samples `are_coupled` if one can raise another's loss."""
    norms, most = [one.grad_norm for one in samples], min(_MOST_SUSPECTS, max(1, len(samples) // 4))
    if not earlier["loss"] or not earlier["grad_norm"]:  # then the batch's median sample stands for the steps before
        finite = [one for one in samples if one.is_finite]
        earlier = {name: sorted(getattr(one, name) for one in finite)[len(finite) // 2 :][:1] for name in NAMES}
    order, high = largest_first(norms), high_values(step, earlier)
    if len(samples) < 2:
        return [0] if high else [], None

    def without(suspects: Sequence[int]) -> Measure:
        typical = [place for place in order[len(order) // 2 :] + order[::-1] if place not in suspects]
        return replacing(dict(zip(suspects, typical, strict=False)))

    if not high:
        if not _is_far_ahead([samples[place] for place in order]):
            return [], None
        rises, lower = _rises(step, earlier), _rises(rest := without(order[:1]), earlier)
        return (order[:1], rest) if any(rises[name] - lower[name] > _LIFT for name in NAMES) else ([], None)
    raised = [name for name in high_values(step, earlier, _RAISED) if name in high or name == "loss"]
    candidates: list[tuple[int, ...]] = [(_by_halving(order, raised[0], replacing),)] if are_coupled else []
    for values in norms, [one.loss for one in samples]:
        outliers = _outliers(values)[:most]
        candidates += [tuple(sorted(outliers[: count + 1], key=order.index)) for count in range(len(outliers))]
    for suspects in sorted(dict.fromkeys(candidates), key=len):
        if _is_ordinary(rest := without(suspects), step, earlier, raised):
            return [*suspects], rest
    return [], None


def _rises(step: Measure, earlier: Earlier) -> dict[str, float]:
    return {name: _rise(earlier[name], getattr(step, name)) for name in NAMES}


def _rise(earlier: Sequence[float], value: float) -> float:
    """With too few steps to tell the noise from, it is taken as half the usual value."""
    if not math.isfinite(value):
        return math.inf
    if (known := rise(earlier, value)) is not None:
        return known
    return (value - usual(earlier)) / (abs(usual(earlier)) / 2 or 1.0) if earlier else 0.0


def usual(earlier: Sequence[float]) -> float:
    return level_of(earlier) if rise(earlier, 0.0) is not None else min(earlier, key=abs)


def _is_far_ahead(ranked: Sequence[Measure]) -> bool:
    first, second, *_ = ranked
    has_high_loss = first.loss > _AHEAD_IN_BOTH * max(one.loss for one in ranked[1:]) > 0
    return first.grad_norm > (_AHEAD_IN_BOTH if has_high_loss else _AHEAD_IN_NORM) * second.grad_norm


def _outliers(values: Sequence[float]) -> list[int]:
    if not (finite := [*filter(math.isfinite, values)]):
        return []
    median = statistics.median_low(finite)
    deviation = 1.48 * statistics.median_low(abs(value - median) for value in finite)  # as for a normal distribution
    return [place for place in largest_first(values) if not values[place] <= median + _OUTLYING * deviation]


def _by_halving(places: Sequence[int], name: str, replacing: Replacing) -> int:
    """Keeps the half without which this value is lower, until one sample is left. It need not stand out itself."""
    left = places
    while len(left) > 1:
        cleared, halves = [place for place in places if place not in left], (left[::2], left[1::2])
        steps = [replacing(dict(zip(half, cycle(cleared or other)))) for half, other in (halves, halves[::-1])]
        left = halves[largest_first([getattr(step, name) for step in steps])[-1]]
    return left[0]


def _is_ordinary(without: Measure, step: Measure, earlier: Earlier, high: Sequence[str]) -> bool:
    if not (without.is_finite and step.is_finite):
        return without.is_finite
    rises = _rises(without, earlier)
    for name in high:
        level = usual(earlier[name])
        left = (getattr(without, name) - level) / (getattr(step, name) - level)
        if left > (0.1 if rises[name] > _HIGH else 0.5):
            return False
    return max(rises[name] for name in high) < _NEARLY_ORDINARY
