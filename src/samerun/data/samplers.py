"""Draws the epochs of a DataLoader's `sampler` or `batch_sampler`.

Under a batch sampler the order is one of batches. They take the place of samples in `batch.size`, in `Position.samples`
and on the `Clock`, so a step's position still follows from its number alone.
"""

import copy
import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise
from statistics import median_low
from typing import Any

import torch

from samerun.config.duration import DATA_UNITS, Clock, Duration
from samerun.device.randomness import Generators, digest
from samerun.errors import InputError

Place = tuple[int, int, Any]
"""A sample's epoch, its place in that epoch, and its index into the dataset."""

_MOST_PASSES, _FEW_SAMPLES = 16, 2**22
"""A batch sampler without a length is taken to be endless once an epoch has exceeded both."""


@contextmanager
def drawing(samplers: list[Any], seed: int, name: str, epoch: int) -> Iterator[None]:
    """Iterate over the first of them inside it. The others are those that it wraps."""
    generators = Generators(seed)
    with generators.forked():
        generators.seed(name, "sampler", epoch)
        for sampler in reversed(samplers):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            if isinstance(own := getattr(sampler, "generator", None), torch.Generator):
                own.manual_seed(digest(seed, name, "generator", epoch) % 2**64)
        yield


def refuse_split_by_rank(sampler: Any, name: str) -> None:
    """A `world_size` without a rank may only say how many batches are to be of like length."""
    for count, rank in ("num_replicas", "rank"), ("world_size", "rank"), ("num_processes", "process_index"):
        if getattr(sampler, count, None) not in (None, 1) and (count == "num_replicas" or hasattr(sampler, rank)):
            raise InputError(
                f"The sampler of {name}, a {type(sampler).__name__}, splits the data between ranks, which "
                f"samerun does itself.\nBuild it with {count}=1 and {rank}=0."
            )


@dataclass(frozen=True)
class Epoch:
    number: int
    indices: list[Any] = field(default_factory=list)
    bounds: list[int] = field(default_factory=lambda: [0])
    """Where in `indices` each batch starts, and where the last ends."""

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, batch: int) -> list[Place]:
        return [(self.number, place, self.indices[place]) for place in range(*self.bounds[batch : batch + 2])]


class Batches:
    """A batch sampler's batches, epoch after epoch.

    The epochs may differ in length, and the sampler may count them itself or have a generator of its own. So each is
    drawn after all earlier ones, from a copy, and going back takes a new copy.
    """

    def __init__(self, sampler: Any, dataset: Any, seed: int, name: str) -> None:
        self._sampler, self._dataset, self._seed, self._name = sampler, dataset, seed, name
        self._batches_before, self._samples_before = [0], [0]
        """By epoch, as far as any has been drawn."""
        self._latest: list[Epoch] = []
        """The last two that the copy has given, as a step that is loaded again may lie behind the workers."""
        for part in _nested(sampler):
            refuse_split_by_rank(part, name)
        self.first = self._restart()
        if self._restart() != self.first:
            raise InputError(
                f"The batch_sampler of {name} gives other batches each time that it starts, so neither another rank "
                "nor a resume would get the same.\nSeed its generator, or draw from that of torch, NumPy or random."
            )
        self.usual_size = median_low(end - start for start, end in pairwise(self.first.bounds))

    def __len__(self) -> int:
        """The samples of the first epoch."""
        return len(self.first.indices)

    def __getitem__(self, number: int) -> list[Place]:
        """Batches are numbered through all epochs."""
        epoch = self._epoch_with(number, self._batches_before)
        return epoch[number - self._batches_before[epoch.number]]

    def epoch(self, number: int) -> Epoch:
        if not number:
            return self.first
        if number < self._latest[0].number:
            self._restart()
        while self._latest[-1].number < number:
            self._latest = [self._latest[-1], self._draw(self._latest[-1].number + 1)]
        return self._latest[number - self._latest[0].number]

    def in_epochs(self, epochs: Fraction) -> int:
        """How many batches that is."""
        last = self.epoch(max(0, math.ceil(epochs) - 1))
        return self._batches_before[last.number] + math.ceil((epochs - last.number) * len(last))

    def in_samples(self, samples: int) -> int:
        """How many batches it takes to have so many."""
        if not samples:
            return 0
        last = self._epoch_with(samples - 1, self._samples_before)
        within = bisect_right(last.bounds, samples - 1 - self._samples_before[last.number])
        return self._batches_before[last.number] + within

    def _epoch_with(self, number: int, before: list[int]) -> Epoch:
        while before[-1] <= number:
            self.epoch(len(before) - 1)
        return self.epoch(bisect_right(before, number) - 1)

    def _restart(self) -> Epoch:
        self._copy = self._sampler
        with suppress(Exception):  # it may hold an open file, and needs no copy unless it has state
            self._copy = copy.deepcopy(self._sampler, {id(self._dataset): self._dataset})
        self._latest = [self._draw(0)]
        return self._latest[0]

    def _draw(self, number: int) -> Epoch:
        epoch, name = Epoch(number), self._name
        with drawing(_nested(self._copy), self._seed, name, number):
            most = max(_FEW_SAMPLES, _MOST_PASSES * len(self._dataset))
            for batch in self._copy:
                epoch.indices.extend(self._listed(batch))
                if len(epoch.indices) > epoch.bounds[-1]:
                    epoch.bounds.append(len(epoch.indices))
                if len(epoch.indices) > most >= epoch.bounds[-2]:
                    self._require_end()
        if not len(epoch):
            remedy = "Each pass must give some."
            if isinstance(self._sampler, Iterator):
                remedy = "An iterator can be read only once. Give a list, or an object whose __iter__ starts anew."
            raise InputError(f"The batch_sampler of {name} gave no sample in epoch {number}. {remedy}")
        if number == len(self._batches_before) - 1:
            self._batches_before.append(self._batches_before[-1] + len(epoch))
            self._samples_before.append(self._samples_before[-1] + len(epoch.indices))
        return epoch

    def _listed(self, batch: Any) -> list[Any]:
        try:
            return list(batch.tolist() if hasattr(batch, "tolist") else batch)
        except TypeError:
            raise InputError(
                f"The batch_sampler of {self._name} gave {batch!r}, and not a list of indices. Give it as sampler."
            ) from None

    def _require_end(self) -> None:
        try:
            len(self._copy)
        except (TypeError, NotImplementedError):
            raise InputError(
                f"The batch_sampler of {self._name} seems to have no end, but samerun draws a whole epoch at a time.\n"
                "Let it end after one pass, as it is started again for each epoch. If it does end, give it a __len__."
            ) from None


def _nested(sampler: Any) -> list[Any]:
    found = [sampler]
    for outer in found:
        inner = (getattr(outer, name, None) for name in ("batch_sampler", "sampler"))
        found += [one for one in inner if one is not None and not any(one is known for known in found)]
    return found


@dataclass(frozen=True, kw_only=True)
class BatchClock(Clock):
    """A point of the run is found in the batches themselves. A period has one length, that in the first epoch."""

    batches: Batches

    def steps(self, text: str, setting: str) -> int:
        duration = Duration.parse(text)
        return self._step_at(duration, text, setting) if duration.unit in DATA_UNITS else super().steps(text, setting)

    def last(self, text: str, setting: str) -> int:
        whole, part = Duration.parse(self.duration), Duration.parse(text)
        if not (whole.unit == part.unit in DATA_UNITS and 0 < part.amount < whole.amount):
            return self.every(text, setting)
        return max(1, self.total_steps - self._step_at(Duration(whole.amount - part.amount, part.unit), text, setting))

    def _step_at(self, duration: Duration, text: str, setting: str) -> int:
        if duration.unit == "epoch":
            return self._step_reaching(Fraction(self.batches.in_epochs(duration.amount)))
        samples = duration.amount * super()._steps_in(duration.unit, text, setting) * self.batch_size
        return self._step_reaching(Fraction(self.batches.in_samples(math.ceil(samples))))

    def _steps_in(self, unit: str, text: str, setting: str) -> Fraction:
        steps = super()._steps_in(unit, text, setting)
        return steps * len(self.batches.first) / len(self.batches) if unit in DATA_UNITS else steps
