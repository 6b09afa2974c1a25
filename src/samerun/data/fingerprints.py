"""Tells whether a dataset is the one that a checkpoint, or another rank, has.

A map-style dataset may identify itself with `samerun_fingerprint`. For any other, two things are checksummed: the
arrays that it is known to be made of, and as many of its samples as load in a moment. A stream is compared by the
`checksum` of its first samples. Checkpoints store these values, so they must never change.
"""

import itertools
import math
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from samerun.data import workers
from samerun.data.mixture import Mixture
from samerun.data.sources import DataSource
from samerun.device.randomness import Generators

Sums = dict[str, list[Any]]
"""By what was checksummed: the checksum, projection and squared norm of a `_Sum`."""

_FEWEST_SAMPLES = 16
_SECONDS = 0.05
"""The number of samples is doubled until they have taken this long."""
_SECONDS_FOR_THE_FEWEST = 2.0
_MOST_OF_A_SAMPLE = 2**10
_MOST_OF_AN_ARRAY = 2**18
"""Larger tensors are read with a stride. Labels and indices, at one number a sample, are read whole."""
_MOST_OF_AN_ORDER = 2**14
_ROUNDING = 1e-5


def sums_of(source: DataSource) -> Sums:
    if source.is_stream:
        return {}
    parts = source.dataset.datasets.values() if isinstance(source.dataset, Mixture) else [source.dataset]
    has_fingerprint = all(isinstance(getattr(part, "samerun_fingerprint", None), str) for part in parts)
    sums, arrays = {}, [] if has_fingerprint else [*_arrays_of(source.dataset)]
    if arrays := [*arrays, *_attributes(source.sampler, "indices", "weights")]:
        total = _Sum()
        for array in arrays:
            total.add(array, _MOST_OF_AN_ARRAY * (1 if getattr(array, "ndim", 1) > 1 else 16))
        sums["arrays"] = total.saved()
    order = _Sum()  # an empty one tells that there is no batch sampler
    if source.batches:
        first = source.batches.first
        order.add([len(first), first.bounds, first.indices], _MOST_OF_AN_ORDER)
    sums["batches"] = order.saved()
    if has_fingerprint:
        return sums
    if not source.workers:
        return sums | _sums_of_samples(source.dataset)
    # A dataset that opens its files at the first sample must not do so before its workers are forked.
    source, job = replace(source, sampler=None, workers=1), partial(_sums_of_samples, source.dataset)
    with workers.mapping(source, job, iter([0]), 1, pin_memory=False) as results:
        return sums | next(results)


def are_alike(one: Sums, other: Sums) -> bool:
    """Compares only the entries that both have, since a slower machine gets through fewer samples."""
    for name in one.keys() & other.keys():
        (crc, projection, square), (other_crc, other_projection, _) = one[name], other[name]
        if None not in (crc, other_crc) and crc != other_crc:
            return False
        has_floats = None not in (projection, other_projection)
        if has_floats and abs(projection - other_projection) > _ROUNDING * math.sqrt(square):
            return False
    return True


@dataclass
class _Sum:
    """Integers and text count exactly. Machines round floats differently, so those go into one weighted sum."""

    crc: int = 0
    projection: float = 0.0
    square: float = 0.0
    count: int = 0

    def saved(self) -> list[Any]:
        return [self.crc, self.projection, self.square]

    def add(self, value: Any, most: int) -> None:
        match value:
            case torch.Tensor() if type(value) is torch.Tensor and value.layout == torch.strided:
                with suppress(RuntimeError, TypeError):  # nested, quantized or meta
                    flat = value.detach().reshape(-1)
                    flat = flat[:: _stride(len(flat), most)].cpu()
                    self._add_numbers((flat.double() if flat.is_floating_point() else flat).numpy())
            case np.ndarray() | np.generic() if value.dtype.kind in "biuf":
                self._add_numbers(np.asarray(value).flat[:: _stride(value.size, most)])
            case float():
                self._add_numbers(np.array([value]))
            case Mapping():
                self.add([value[key] for key in sorted(value, key=str)], most)
            case list() | tuple() | range() if all(type(item) is int for item in value[:most]):
                self.crc = zlib.crc32(str(list(value[:most])).encode(), self.crc)
            case list() | tuple():
                for item in value[:most]:
                    self.add(item, most)
            case _ if is_dataclass(value) and not isinstance(value, type):
                self.add([getattr(value, field.name) for field in fields(value)], most)
            case _ if hasattr(value, "__array_interface__") and not isinstance(value, np.ndarray | np.generic):
                self.add(np.asarray(value), most)  # a PIL image
            case _:
                self.crc = checksum(value, self.crc)

    def _add_numbers(self, numbers: np.ndarray) -> None:
        if numbers.dtype.kind != "f":
            self.crc = zlib.crc32(numbers.astype("<i8").tobytes(), self.crc)
            return
        # asinh keeps a field of large numbers from drowning the others, and the weights make the order count.
        values = np.arcsinh(np.nan_to_num(numbers.astype(np.float64)))
        weights = np.arange(self.count, self.count + len(values)) * 2654435761 % 65521 / 65521 + 0.5
        self.projection += float(values @ weights)
        self.square += float(values @ values)
        self.count += len(values)


def _stride(size: int, most: int) -> int:
    """Odd, so that it does not keep to one column of a table whose width is a power of two."""
    return -(-size // most) | 1


def _arrays_of(dataset: Any) -> Iterator[Any]:
    """The arrays inside PyTorch's dataset classes, and labels under their usual attribute names."""
    match dataset:
        case _ if isinstance(fingerprint := getattr(dataset, "samerun_fingerprint", None), str):
            yield fingerprint
            for part in dataset.datasets.values() if isinstance(dataset, Mixture) else ():
                yield from _arrays_of(part)
        case torch.Tensor() | np.ndarray():
            yield dataset
        case torch_data.TensorDataset():
            yield from dataset.tensors
        case torch_data.Subset():
            yield dataset.indices
            yield from _arrays_of(dataset.dataset)
        case torch_data.ConcatDataset() | torch_data.StackDataset():
            for part in dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets:
                yield from _arrays_of(part)
        case _:
            yield from _attributes(dataset, "targets", "labels", "target", "label", "y", "Y")


def _attributes(owner: Any, *names: str) -> Iterator[Any]:
    for name in names:
        if (value := getattr(owner, "__dict__", {}).get(name)) is not None:  # a property might read all samples
            yield value


def _sums_of_samples(dataset: Any, _job: int = 0) -> Sums:
    sums: Sums = {}
    # A sample that fails is reported by the step that needs it.
    with Generators(0).forked(), suppress(Exception):
        first, again = (next(_running_sums(dataset)) for _ in range(2))
        if first != again:  # The dataset has a generator of its own, so only what repeats can be compared.
            (count, (crc, projection, square)), (_, other) = first, again
            return {count: [crc if crc == other[0] else None, projection if projection == other[1] else None, square]}
        for count, saved in _running_sums(dataset):
            sums[count] = saved
    return sums


def _running_sums(dataset: Any) -> Iterator[tuple[str, list[Any]]]:
    """After 16 samples, 32, 64 and so on. Slow samples stop short of 16."""
    generators, total, started = Generators(0), _Sum(), time.perf_counter()
    if hasattr(dataset, "set_epoch"):
        generators.seed("epoch")
        dataset.set_epoch(0)
    for count, index in enumerate(_spread(len(dataset)), 1):
        generators.seed("sample", index)
        total.add(dataset[index], _MOST_OF_A_SAMPLE)
        if count.bit_count() == 1 or count == len(dataset):
            seconds = time.perf_counter() - started
            is_last = seconds > (_SECONDS if count >= _FEWEST_SAMPLES else _SECONDS_FOR_THE_FEWEST)
            if is_last or count >= min(_FEWEST_SAMPLES, len(dataset)):
                yield f"{count} samples", total.saved()
            if is_last:
                return


def _spread(length: int) -> Iterator[int]:
    """Each index once, in steps of the golden ratio, so that every prefix is spread over the whole range."""
    step = next(n for n in itertools.count(round(length * 0.618)) if math.gcd(n, length) == 1)
    return (number * step % length for number in range(length))


_MOST_VALUES = 4096
_LOCATION = re.compile(r"(/|\w+:)[^\n]*/[^\n]*")
"""A path or a URL, which may differ between hosts and days for the same sample."""


def checksum(sample: Any, so_far: int = 0) -> int:
    """Of a sample's values. Floats count to three digits, as machines round them differently."""
    values: list[Any]
    match sample:
        case torch.Tensor() if sample.layout == torch.strided and not (sample.is_nested or sample.is_quantized):
            values = sample.detach().flatten()[:_MOST_VALUES].tolist()
        case np.ndarray() | np.generic() if not sample.dtype.hasobject:
            values = sample.flatten()[:_MOST_VALUES].tolist()
        case str() if _LOCATION.fullmatch(sample):
            values = [sample.rpartition("/")[2].partition("?")[0]]
        case int() | float() | str() | bytes():
            values = [sample[:_MOST_VALUES] if isinstance(sample, str | bytes) else sample]
        case Mapping():
            values = sorted(map(checksum, sample.values()))
        case list() | tuple():
            values = list(map(checksum, sample[:_MOST_VALUES]))
        case _:
            values = []
    if values and isinstance(values[0], float | complex):
        values = [f"{sum(values):.3g}"]
    return zlib.crc32(ascii(values).encode(), so_far)
