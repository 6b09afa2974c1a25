"""A trial, which is one short run of the user's task; the trace that it records; and how two traces are compared."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from samerun.config import FileConfig
from samerun.device.caveats import Caveat

_BUCKETS = 1021  # a prime, so that no row or column of a weight falls into just a few
_CHUNK = _BUCKETS * 1024


@dataclass(frozen=True)
class Trial:
    config: FileConfig
    """Without a `run_dir`, the trial gets a temporary one."""
    steps: int
    is_probe: bool = False
    """Whether to watch each operator, for the trace's `narrowest_dtype` and `uses_random_numbers`. That is slow."""
    only_loads: bool = False
    """Whether to end once the task is made, for the trace's `has_batch_sampler`."""
    is_reversed: bool = False
    """Whether each step runs and sums its micro-batches from the last to the first."""
    perturbation: float = 0.0
    """Each weight is moved up or down by this fraction, during the forward and backward passes only."""
    perturbation_seed: int = 0
    loss_scale: float | None = None
    """fp16's initial loss scale, in place of the default."""
    has_other_micro: bool = False
    """Whether `batch.micro` is not the one that the user gave."""
    in_new_interpreter: bool = False
    """Whether to spawn and not fork, which gives strings new hashes."""

    @property
    def repeats_bits(self) -> bool:
        return self.config.deterministic or self.config.exact

    def with_settings(self, **settings: Any) -> Self:
        return replace(self, config=self.config.updated(**settings))

    def probe(self) -> Self:
        return replace(self.with_settings(compile=False), steps=1, is_probe=True)


class Kind(IntEnum):
    """In the order in which a step computes them, so that a cause sorts before its effects."""

    SAMPLES = 0
    MICRO_LOSS = 1
    LOSS = 2
    METRIC = 3
    GRADIENT = 4
    GRADIENT_NORM = 5
    SCHEDULE = 6
    WEIGHT = 7
    BUFFER = 8
    EMA = 9
    EVALUATION = 10


class Key(NamedTuple):
    step: int
    kind: Kind
    name: str


@dataclass(frozen=True)
class Reading:
    """A tensor's checksum, and its elements added with fixed random signs into a few buckets.

    Every element counts, and the distance between two sketches is that between their tensors to a few
    percent. A tensor no larger than the sketch is kept whole.
    """

    checksum: int
    sketch: NDArray[np.float64]
    size: int
    not_finite: int

    @classmethod
    def of(cls, values: NDArray[Any] | float) -> Self:
        flat = np.ascontiguousarray(values).reshape(-1)
        sketch, not_finite, signs = np.zeros(min(flat.size, _BUCKETS)), 0, np.random.default_rng(0)
        for start in range(0, flat.size, _CHUNK):
            chunk = flat[start : start + _CHUNK].astype(np.float64)
            is_bad = ~np.isfinite(chunk)
            chunk[is_bad] = 0
            not_finite += int(is_bad.sum())
            if flat.size > _BUCKETS:
                chunk *= signs.integers(2, size=chunk.size, dtype=np.int8) * 2 - 1
                chunk = np.pad(chunk, (0, -chunk.size % _BUCKETS)).reshape(-1, _BUCKETS).sum(0)
            sketch += chunk
        return cls(zlib.crc32(flat.view(np.uint8).data), sketch, flat.size, not_finite)

    @property
    def scale(self) -> float:
        return self._root_mean_square(self.sketch)

    @property
    def number(self) -> float:
        """The value, for a reading of just one."""
        return math.nan if self.not_finite else float(self.sketch[0])

    def gap(self, other: Self) -> float:
        """The root mean square of the elements' differences."""
        if (self.size, self.not_finite) != (other.size, other.not_finite):
            return math.inf
        return self._root_mean_square(self.sketch - other.sketch)

    def _root_mean_square(self, sketch: NDArray[np.float64]) -> float:
        return math.sqrt(np.square(sketch).sum() / max(self.size, 1))


@dataclass
class Trace:
    readings: dict[Key, Reading] = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)
    """The first rank that ran each micro-batch."""
    attributes: dict[int, dict[str, int]] = field(default_factory=dict)
    """For each step, checksums of the numbers and tensors that modules and hooks hold as plain attributes."""
    statistics: set[str] = field(default_factory=set)
    """The buffers that are running statistics."""
    caveats: list[Caveat] = field(default_factory=list)
    """What the layout itself says that the run depends on."""
    has_batch_sampler: bool = False
    narrowest_dtype: str = ""
    uses_random_numbers: bool = False
    """In the model or the loss, as dropout does."""
    stored_epsilons: dict[str, float] = field(default_factory=dict)
    """For each weight and buffer, the relative precision of its type."""
    first_loss_scale: float = 0.0
    lowered_loss_scale: float | None = None
    """Where the loss scale ended, if an overflow lowered it."""
    evaluated_on: str = ""
    first_step: int = 0
    last_step: int = 0
    total_steps: int = 0
    skipped_steps: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Difference:
    key: Key
    actual: Reading | None
    expected: Reading | None
    allowed: float | None
    """None asks for the same bits."""
    has_not_moved: bool = False
    """It keeps its initial value, but changes in one process. That is a fault however small the change."""

    @property
    def gap(self) -> float:
        return self.actual.gap(self.expected) if self.actual and self.expected else math.inf

    @property
    def exceeds(self) -> bool:
        if self.allowed is None and self.actual and self.expected:
            return self.actual.checksum != self.expected.checksum
        return self.has_not_moved or self.gap > (self.allowed or 0.0)

    @property
    def is_fault(self) -> bool:
        # A micro-batch's loss helps to locate a fault, but only the step's loss is checked.
        return self.exceeds and self.key.kind is not Kind.MICRO_LOSS


def compare(actual: Trace, expected: Trace, allowed: Mapping[Key, float] | None = None) -> list[Difference]:
    """Every value of either trace, the earliest first."""
    keys = sorted(expected.readings | actual.readings, key=lambda key: (key.step, key.kind))
    return [
        Difference(key, actual.readings.get(key), expected.readings.get(key), allowed.get(key) if allowed else None)
        for key in keys
    ]


def first_faults(differences: list[Difference]) -> list[Difference]:
    """All that is out of bounds in the first step that has a fault."""
    step = next((difference.key.step for difference in differences if difference.is_fault), None)
    return [difference for difference in differences if difference.key.step == step and difference.exceeds]
