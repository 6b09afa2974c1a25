"""Checks, before a launch's first update, that a scalar loss can be added up from micro-batches.

A few samples are run together and in two halves. If the loss is a mean, of samples or of what a cross-entropy has
counted, the halves give the value of the whole. All ranks run the same samples, and reach the same result.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from samerun.data.batches import BatchSizes
from samerun.data.order import DataRank
from samerun.data.samplers import Batches
from samerun.engine.run import Run
from samerun.engine.step.counting import BOXES, SAMPLES
from samerun.engine.step.objective import Objective, Reading
from samerun.errors import InputError

_SAMPLES = 8
_LARGEST_GROUP = 4
"""In a larger one, the differences between the samples would average out."""
_MOST_WIDE_GROUPS, _WIDEST_GROUP, _PARAMETERS_OF_WIDE_GROUPS = 8, 32, 2**28
"""More samples find a count of something rare. A larger model gets fewer such groups, as each delays the start."""
_LEAST_TOLERANCE = {"cpu": 1e-4, "cuda": 2e-3}
"""Relative to the loss. A GPU may multiply in TF32."""
_LEAST_SCALE = 0.01
_AUXILIARY_FRACTION = 0.1
"""Addends that make up so little of the loss may couple samples, as a MoE's balance loss does."""
_REPEATS = 5


class _Inconclusive(Exception):
    """The task cannot run a batch of that size, or not without gradients."""


class Halving:
    def __init__(self, run: Run, objective: Objective, step: int, is_scalar: bool) -> None:
        self._run, self._objective, self._step, self._is_scalar = run, objective, step, is_scalar
        self._world, self._follows_layout = run.runtime.world, run.config.batch.follows_layout
        # Without autocast the check is finer. A sharded model has to be run as it always is.
        self._autocasts = not run.placed.layout.ownership.is_whole
        self._tolerance = _LEAST_TOLERANCE.get(self._world.device.type, 0.0)
        self._shapes: set[tuple[tuple[int, ...], ...]] = set()
        """Those of the batches that were read, without their first dimension."""
        self._has_uncounted_addend = False
        """Whether a part of the loss is no cross-entropy, and so may have a count of its own."""
        self.has_failed = False
        """Whether a forward has raised."""

    def check(self, refuses: bool) -> None:
        """Even without `refuses` it runs two sizes, from which the objective learns of loops over samples."""
        batches = self._run.loader.source.batches
        for groups in self._from_batches(batches) if batches else [self._groups()]:
            with suppress(_Inconclusive):
                for group in groups:
                    size = len(group)
                    if (values := self._mismatch(group[: size // 2], group[size // 2 :])) and refuses:
                        if self._is_scalar:
                            raise InputError(self._refusal(size, *values))
                        raise self._run.config.batch.refusal_to_split("the loss couples the samples of a micro-batch")
                    if not refuses:
                        return

    def _from_batches(self, batches: Batches) -> Iterator[list[list[Any]]]:
        """Groups from within batches, and then from across them, which `collate` may be unable to join.

        It takes both: the samples of a batch are often equally long, which would hide a count of tokens.
        """
        epoch = batches.first
        spread = [epoch[number] for number in range(0, len(epoch), -(-len(epoch) // _SAMPLES))]
        within = [batch[:_LARGEST_GROUP] for batch in spread if len(batch) > 1][:2]
        across = [[one[0], other[0]] for one, other in zip(spread, spread[len(spread) // 2 :], strict=False)]
        for groups in within, across[: len(spread) // 2]:
            loaded = [self._samples(len(group), [index for *_, index in group]) for group in groups]
            yield [group for group in loaded if len(group) > 1]

    def _groups(self) -> Iterator[list[Any]]:
        batch_sizes, parameters = self._run.placed.batch_sizes, self._run.placed.model.catalog.parameter_count
        samples = self._samples(min(_SAMPLES, batch_sizes.size))
        yield from _in_groups(samples, min(max(2, batch_sizes.micro_size), _LARGEST_GROUP, len(samples)))
        size = min(batch_sizes.micro_size, _WIDEST_GROUP)
        count = min(_MOST_WIDE_GROUPS, _PARAMETERS_OF_WIDE_GROUPS // parameters, 4 * batch_sizes.size // size)
        if count and size > _LARGEST_GROUP and self._has_uncounted_addend:
            yield from _in_groups(self._samples(count * size), size)

    def _mismatch(self, one: list[Any], other: list[Any]) -> tuple[float, float] | None:
        """The loss of the whole and that from its halves, if neither rounding, noise nor padding explains the gap."""
        self._shapes.clear()
        whole, halves = self._read(one + other), [self._read(one), self._read(other)]
        is_padded_alike = len(self._shapes) == 1 and () not in self._shapes  # the loss may pad text itself
        auxiliaries = [] if self._follows_layout else _auxiliaries(whole, halves)
        if not (gap := _gap(whole, halves, auxiliaries)) > self._tolerance * _scale(whole):
            return None
        # Random numbers that are not PyTorch's, or that `collate` draws. With those, only a wide gap counts.
        repeats = [_value([whole]), *(_value([self._read(one + other, 1 + n)]) for n in range(_REPEATS))]
        noise = max(repeats) - min(repeats)
        if noise > self._tolerance / 20 * _scale(whole) and not gap > max(_REPEATS * noise, _scale(whole) / 4):
            return None
        if not is_padded_alike:
            # A half is padded to another length. These two are padded as the whole is, but show less of a gap.
            uneven = [self._read(one + other + one), self._read(one + other + other)]
            if not _gap(whole, uneven, auxiliaries) > self._tolerance / 20 * _scale(whole):
                if self._follows_layout and self._run.task.uses_model_loss:
                    raise self._run.config.batch.refusal_to_split(
                        "each is padded by itself, and the model's loss depends on the padding"
                    )
                return None
        return _value([whole]), _value(halves)

    def _read(self, samples: list[Any], seed: int = 0) -> Reading:
        micro = None
        with suppress(Exception):
            micro = self._run.loader.source.micro_batch(self._step + seed, 0, copy.deepcopy(samples), is_padding=True)
        if self._world.error_sync.check(micro is None)[0] or micro is None:
            raise _Inconclusive
        self._shapes.add(tuple(shape[1:] for shape in micro.shapes()))
        reading, dtypes = self._run.placed.runner.read_apart(self._objective, micro, self._autocasts)
        if reading is None:
            self.has_failed = True
            if self._autocasts or not self._run.runtime.precision.autocasts:
                raise _Inconclusive
            self._autocasts = True
            return self._read(samples, seed)
        self._has_uncounted_addend |= any(key == SAMPLES for key, _, _ in reading)
        roundings = [2 * torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
        self._tolerance = max([self._tolerance, *roundings])
        return reading

    def _samples(self, count: int, indices: list[Any] | None = None) -> list[Any]:
        """Not collated. An error in loading is left for the run itself to raise."""
        loader, samples = self._run.loader, []
        with suppress(Exception):
            source = replace(loader.source, workers=0, collate=list, sampler=indices, shuffle=True)
            if source.is_stream:  # which reading might move on
                source = replace(source, dataset=copy.deepcopy(source.dataset), start=copy.copy(source.start))
            own = replace(loader, source=source, batch=BatchSizes(count, count), data_rank=DataRank(), pin_memory=False)
            with closing(own.once()) as rounds:
                samples = next(rounds).micro_batches[0].data
        return samples[: -self._world.error_sync.check(-len(samples))[0]]

    def _refusal(self, size: int, whole: float, halves: float) -> str:
        phase, batch_sizes = self._objective.phase, self._run.placed.batch_sizes
        lines = [
            f"The loss{f' of the phase {phase}' if phase else ''} is a scalar, but no mean over samples: {size} "
            f"samples give {whole:.6g} together, and {halves:.6g} in two halves. Gradient accumulation over "
            f"{batch_sizes.micro_batches} micro-batches would not minimise the loss of the batch.",
            "If it is a sum, or is divided by a count such as that of tokens or boxes, return "
            "samerun.Mean(total, count).",
        ]
        if self._run.task.uses_model_loss:
            lines[1] = f"That is the model's own loss. Give Task.loss in its place. {lines[1]}"
        if not phase:
            lines.append("If it couples samples or has several such counts, give Task.embed and Task.batch_loss.")
        if self._follows_layout:
            lines.append(
                "If only a small addend couples samples, as a MoE's balance loss does, set "
                f"batch.micro={batch_sizes.micro_size}, which every layout then keeps to."
            )
        first = "" if batch_sizes.has_batch_sampler else "give batch.micro and "
        lines.append(
            f"To have it for each micro-batch by itself, {first}return samerun.Mean(loss * n, n) for n samples."
        )
        return "\n".join(lines)


def _in_groups(samples: list[Any], size: int) -> list[list[Any]]:
    return [samples[first : first + size] for first in range(0, len(samples) - size + 1, size)] if size > 1 else []


def _means(readings: Sequence[Reading], by_place: bool) -> dict[object, float]:
    """Each addend's mean over these forwards, or that of all addends with one key."""
    totals: dict[object, float] = defaultdict(float)
    counts: dict[object, float] = defaultdict(float)
    of_boxes = set[object]()
    for reading in readings:
        names = [place if by_place else key for place, (key, _, _) in enumerate(reading)]
        for name, (key, total, count) in zip(names, reading, strict=True):
            totals[name] += total if count or key == BOXES else 0.0
            of_boxes |= {name} if key == BOXES else set()
        for name, count in {name: count for name, (_, _, count) in zip(names, reading, strict=True)}.items():
            counts[name] += count
    counts |= {name: max(counts[name], 1.0) for name in of_boxes}
    return {name: total / counts[name] if counts[name] else 0.0 for name, total in totals.items()}


def _value(readings: Sequence[Reading]) -> float:
    return sum(_means(readings, by_place=False).values())


def _scale(reading: Reading) -> float:
    return max(_LEAST_SCALE, sum(map(abs, _means([reading], by_place=True).values())))


def _auxiliaries(whole: Reading, halves: Sequence[Reading]) -> list[int]:
    """The places of the smallest addends, but for those that grow with the batch, as a sum does."""
    ours, theirs = _means([whole], by_place=True), _means(halves, by_place=True)
    places = sorted(range(len(whole)), key=lambda place: abs(ours[place]))
    sizes = list(accumulate(abs(ours[place]) for place in places))
    return [
        place
        for place, size in zip(places, sizes, strict=True)
        if size <= _AUXILIARY_FRACTION * sizes[-1] and abs(ours[place]) < 1.5 * abs(theirs.get(place, 0.0))
    ]


def _gap(whole: Reading, parts: Sequence[Reading], auxiliaries: list[int]) -> float:
    """How far the parts are from giving the whole's value. NaN if any is not finite."""
    gap = _value([whole]) - _value(parts)
    if all([key for key, _, _ in part] == [key for key, _, _ in whole] for part in parts):
        ours, theirs = _means([whole], by_place=True), _means(parts, by_place=True)
        gap -= sum(ours[place] - theirs[place] for place in auxiliaries)
    return abs(gap) if math.isfinite(gap) else math.nan
