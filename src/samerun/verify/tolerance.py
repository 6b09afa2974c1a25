"""How far rounding can move each value of a run. It is measured, as it differs by orders between tensors."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from samerun.verify.comparison import Difference
from samerun.verify.trace import Key, Kind, Trace

_EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_EPSILONS |= {"complex128": _EPSILONS["float64"], "complex64": _EPSILONS["float32"]}
_LOOSE = 0.1
"""A gradient norm that may be off by this share no longer tells much."""
_AMPLIFIED = 100
"""How far above the typical tensor's a tolerance must be for the report to say whose it is."""


@dataclass(frozen=True)
class Rounding:
    dtype: str
    """The narrowest in use."""

    @property
    def is_coarse(self) -> bool:
        return self._epsilon > _EPSILONS["float32"]

    @property
    def floor(self) -> float:
        """The share of any value that rounding may change. 16 bits leave no room to be generous."""
        return self._epsilon / 2 if self.is_coarse else self._epsilon * 8

    @property
    def margin(self) -> int:
        return 8 if self.is_coarse else 32

    @property
    def _epsilon(self) -> float:
        return _EPSILONS.get(self.dtype, _EPSILONS["bfloat16"])

    def tolerance(self, reference: Trace, measured: Iterable[Difference]) -> dict[Key, float]:
        """margin * max(floor * the value's size, its largest measured gap up to that step), for each value."""
        gaps: dict[Key, float] = {}
        for difference in measured:
            if math.isfinite(difference.gap):
                gaps[difference.key] = max(difference.gap, gaps.get(difference.key, 0.0))
        allowed, so_far = {}, dict[tuple[Kind, str], float]()
        for key, reading in sorted(reference.readings.items(), key=lambda item: item[0].step):
            series = key.kind, key.name
            so_far[series] = max(so_far.get(series, 0.0), gaps.get(key, 0.0))
            allowed[key] = self.margin * max(so_far[series], self.floor * reading.scale)
            if key.kind is Kind.SAMPLES or key.step == 0:
                allowed[key] = 0.0
            elif self.is_coarse and key.kind in (Kind.METRIC, Kind.EVALUATION) and not key.name.endswith("/loss"):
                allowed[key] = math.inf  # an accuracy jumps when rounding breaks a near tie
        return allowed

    def caveats(self, reference: Trace, allowed: dict[Key, float]) -> Iterator[str]:
        """Where the check is weaker than it looks, or stronger."""
        if self.is_coarse:
            yield f"{self.dtype} hides small faults, and metrics other than the loss are not compared."
        for key, reading in reference.readings.items():
            if key.kind is Kind.GRADIENT_NORM and allowed[key] > _LOOSE * reading.scale > 0:
                yield f"At step {key.step} the gradient norm may be off by over {_LOOSE:.0%}, which is a weak check."
                break
        last = sorted((a, k.name) for k, a in allowed.items() if (k.step, k.kind) == (reference.last_step, Kind.WEIGHT))
        (typical, _), (widest, name) = last[len(last) // 2], last[-1]
        if widest > _AMPLIFIED * typical > 0:
            yield (
                f"The tolerance of {widest:.1e} is that of {name}; the median tensor's is {typical:.1e}. "
                "Adam amplifies rounding where a gradient is near zero."
            )
