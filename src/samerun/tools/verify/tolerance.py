"""How far rounding can move each value of a run. It is measured, as it differs by orders between tensors."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from samerun.errors import listing
from samerun.log.drift import EPSILONS
from samerun.tools.verify.trace import Difference, Key, Kind, Trace, Trial, compare, first_faults

_EPSILONS = EPSILONS | {"complex128": EPSILONS["float64"], "complex64": EPSILONS["float32"]}
_STORED = Kind.WEIGHT, Kind.BUFFER, Kind.EMA
_LEAST_STORED_EPSILON = 64 * _EPSILONS["float64"]
"""A sketch is itself summed in float64."""
_MOSTLY_ROUNDING, _WIDEST = 0.25, 0.75
"""Unless rounding moves a value by more than the first fraction, a missing or doubled one must be out of bounds."""
_AFTER_SAME_FORWARD = 0.25
_MOST_PAIRS = 4
_AMPLIFIED = 100
"""How far above the typical tensor's a tolerance must be for the report to say whose it is."""


@dataclass(frozen=True)
class Rounding:
    dtype: str
    """The narrowest in use."""

    @classmethod
    def coarsest(cls, *dtypes: str) -> "Rounding":
        return max(map(cls, dtypes), key=lambda rounding: rounding._epsilon)

    @property
    def is_coarse(self) -> bool:
        return self._epsilon > _EPSILONS["float32"]

    @property
    def floor(self) -> float:
        """The fraction of any value that rounding may change. It is tighter for 16 bits, or it would hide faults."""
        return self._epsilon / 2 if self.is_coarse else self._epsilon * 8

    @property
    def margin(self) -> int:
        return 8 if self.is_coarse else 32

    @property
    def _epsilon(self) -> float:
        return _EPSILONS.get(self.dtype, _EPSILONS["bfloat16"])


class Tolerance:
    """The bounds around one run, from its gaps to runs that differ from it by rounding alone."""

    def __init__(self, rounding: Rounding, reference: Trace, measured: Iterable[Difference]) -> None:
        self.rounding, self._reference = rounding, reference
        self.allowed: dict[Key, float] = {}
        self._moving = {key for key in reference.readings if key.kind in _STORED and _has_moved(reference, key)}
        gaps: dict[Key, float] = {}
        for difference in measured:
            if math.isfinite(difference.gap):
                gaps[difference.key] = max(difference.gap, gaps.get(difference.key, 0.0))
            if difference.key in self._moving and difference.actual:
                start = reference.readings[difference.key._replace(step=0)]
                self._moving -= {difference.key} if difference.actual.checksum == start.checksum else set()
        noises, sizes = dict[tuple[Kind, str], float](), dict[tuple[Kind, str], float]()
        for key in sorted(reference.readings, key=lambda key: key.step):
            series, size = (key.kind, key.name), self._size(key)
            noises[series] = max(noises.get(series, 0.0), gaps.get(key, 0.0))
            # A weight that returns to its start keeps the rounding of the way there.
            sizes[series] = max(sizes.get(series, 0.0), size) if key.kind in _STORED else size
            self.allowed[key] = self._bound(key, sizes[series], noises[series])

    def compare(self, actual: Trace) -> list[Difference]:
        return [
            replace(difference, has_not_moved=True)
            if difference.key in self._moving and difference.actual and not _has_moved(actual, difference.key)
            else difference
            for difference in compare(actual, self._reference, self.allowed | self._after_same_forward(actual))
        ]

    def caveats(self, actual: Trace) -> Iterator[str]:
        """Where the check of this run is weaker than it looks."""
        dtype, allowed = self.rounding.dtype, self.allowed | self._after_same_forward(actual)
        if self.rounding.is_coarse:
            yield f"In {dtype}, metrics other than the loss are not compared."
        for kind, what in (Kind.GRADIENT, "gradient"), (Kind.WEIGHT, "change"):
            sizes = {key: size for key in allowed if key.kind is kind and (size := self._size(key))}
            checked = {key.name for key, size in sizes.items() if allowed[key] < size}
            if unchecked := list(dict.fromkeys(key.name for key in sizes if key.name not in checked)):
                yield f"In {dtype}, the {what} of {listing(unchecked, 3)} is too near to its rounding to tell much."
        last = sorted((a, k.name) for k, a in allowed.items() if (k.step, k.kind) == (actual.last_step, Kind.WEIGHT))
        (typical, _), (widest, name) = last[len(last) // 2], last[-1]
        if widest > _AMPLIFIED * typical > 0 and not self.rounding.is_coarse:
            yield (
                f"In {dtype}, the weights' tolerance of {widest:.1e} is that of {name}; the median tensor's is "
                f"{typical:.1e}. Rounding weighs more where a gradient is near zero, most of all with Adam."
            )

    def _size(self, key: Key) -> float:
        """A value's size. For a stored tensor it is that of its change, which may be tiny beside the tensor."""
        reading, start = self._reference.readings[key], self._reference.readings.get(key._replace(step=0))
        size = reading.gap(start) if key.kind in _STORED and start else reading.scale
        return size if math.isfinite(size) else reading.scale

    def _bound(self, key: Key, size: float, noise: float) -> float:
        rounding, reading = self.rounding, self._reference.readings[key]
        if key.kind is Kind.SAMPLES or key.step == 0:
            return 0.0
        if rounding.is_coarse and key.kind in (Kind.METRIC, Kind.EVALUATION) and not key.name.endswith("/loss"):
            return math.inf  # an accuracy jumps when rounding breaks a near tie
        if key.kind is Kind.GRADIENT and key.step in self._reference.skipped_steps:
            return math.inf  # how far a NaN spreads depends on the layout
        bound = rounding.margin * max(noise, rounding.floor * size)
        if key.kind in (Kind.GRADIENT, *_STORED) and noise < _MOSTLY_ROUNDING * size:
            bound = min(bound, _WIDEST * size)
        if key.kind in _STORED and (epsilon := self._reference.stored_epsilons.get(key.name)):
            bound += (1 + key.step) * max(epsilon, _LEAST_STORED_EPSILON) * reading.scale
        return bound

    def _after_same_forward(self, actual: Trace) -> dict[Key, float]:
        """A deep model can magnify 16-bit rounding until any gradient would pass. But where the first step's
        forwards gave the very same bits, there is none to magnify, and a backward pass is linear."""
        first = {key: reading for key, reading in self._reference.readings.items() if key.step == 1}
        losses = [key for key in first if key.kind is Kind.MICRO_LOSS]
        if not losses or any(key not in actual.readings or actual.readings[key].gap(first[key]) for key in losses):
            return {}
        sizes = {key: reading.scale for key, reading in first.items() if key.kind is Kind.GRADIENT}
        # For a gradient whose true value is zero, so that all of it is rounding.
        slack = self.rounding.margin * self.rounding.floor * statistics.median([s for s in sizes.values() if s] or [0])
        return {
            key: min(self.allowed[key], _AFTER_SAME_FORWARD * size + slack)
            for key, size in sizes.items()
            if self.rounding.is_coarse and math.isfinite(self.allowed[key])
        }


def _has_moved(trace: Trace, key: Key) -> bool:
    start = trace.readings.get(key._replace(step=0))
    return start is not None and trace.readings[key].checksum != start.checksum


class Baseline:
    """The single-process run, and the tolerance that further trials measure around it."""

    def __init__(self, run: Callable[[Trial], Trace], trial: Trial, reference: Trace, rounding: Rounding) -> None:
        self.trial, self.reference = trial, reference
        self._run, self._rounding, self._pairs = run, rounding, 0
        # With `exact`, sums have one order whatever is run.
        self._plain = trial.with_settings(exact=False)
        # Opposite order alone shows nothing with two micro-batches, nor what float32 parts do to an fp64 run.
        self._perturbed: list[Difference] = []
        self._perturb()
        self.opposite: list[Difference] = []
        """The gaps to a run that sums its micro-batches in opposite order."""
        if trial.config.batch.micro_batches > 1:
            differences = compare(run(replace(self._plain, is_reversed=True)), reference)
            # Running statistics rightly depend on the order, and so does an evaluation that uses them.
            running = reference.statistics
            self.opposite = [
                d for d in differences if not (d.key.name in running or (running and d.key.kind is Kind.EVALUATION))
            ]
        self._set_tolerance()

    def compare(self, trace: Trace, has_other_micro: bool = False) -> list[Difference]:
        """Another micro-batch size rounds differently even under `exact`."""
        if has_other_micro:
            return [d for d in self._measured.compare(trace) if d.key.kind not in (Kind.SAMPLES, Kind.MICRO_LOSS)]
        return self.tolerance.compare(trace) if self.tolerance else compare(trace, self.reference)

    def judge(self, trace: Trace, has_other_micro: bool = False) -> list[Difference]:
        """As `compare`, but it runs more pairs of perturbed trials before it calls a gap a fault."""
        can_help = (self.tolerance or has_other_micro) and self._rounding.dtype != "float64"
        while first_faults(found := self.compare(trace, has_other_micro)) and can_help and self._pairs < _MOST_PAIRS:
            self._perturb()
            self._set_tolerance()
        return found

    def _perturb(self) -> None:
        """Rounding can flip a ReLU, a router's choice or the sign of Adam's step, with an effect far beyond its size.
        One of two opposite perturbations flips such a value too. In float64, none lies that near to its edge."""
        for sign in (1,) if self._rounding.dtype == "float64" else (1, -1):
            perturbed = replace(self._plain, perturbation=sign * self._rounding.floor, perturbation_seed=self._pairs)
            self._perturbed += compare(self._run(perturbed), self.reference)
        self._pairs += 1

    def _set_tolerance(self) -> None:
        floor = Tolerance(self._rounding, self.reference, self._perturbed)
        # A gap that rounding cannot explain comes from state that is carried between micro-batches.
        faults = [d.key for d in self.opposite if replace(d, allowed=floor.allowed.get(d.key)).is_fault]
        self.order_matters = bool(faults)
        self.depends_on_order = any(key.kind < Kind.BUFFER for key in faults)
        measured = floor if faults else Tolerance(self._rounding, self.reference, self._perturbed + self.opposite)
        self._measured, self.tolerance = measured, None if self.trial.config.exact else measured
        """None asks for the same bits."""
