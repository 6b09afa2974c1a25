"""Loads several samples in one call of a dataset's `__getitems__`, where that gives what `__getitem__` gives.

A sample must not depend on its micro-batch, and its random numbers are seeded for it alone. So the call is used only
while it draws none, and has agreed with `__getitem__` whenever the two were compared.
"""

import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from samerun.data.mixture import Mixture
from samerun.device.randomness import Generators

_FIRST_COMPARED = 64
"""Samples. After them, calls are compared ever more rarely."""


def unwrapped(dataset: Any, index: Any) -> tuple[Any, Any] | None:
    """The dataset and the index that a wrapper passes this one on to. None for any other dataset."""
    get = getattr(type(dataset), "__getitem__", None)
    if get is Subset.__getitem__:
        return dataset.dataset, dataset.indices[index]
    if get is ConcatDataset.__getitem__:
        part = bisect_right(dataset.cumulative_sizes, index := range(len(dataset))[index])
        return dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0)
    if get is Mixture.__getitem__:
        source, _, sample = dataset.index_at(range(len(dataset))[index], None)
        return dataset.datasets[source], sample
    return None


def _innermost(dataset: Any) -> Iterator[Any]:
    get = getattr(type(dataset), "__getitem__", None)
    if get is Subset.__getitem__:
        yield from _innermost(dataset.dataset)
    elif get in (ConcatDataset.__getitem__, Mixture.__getitem__):
        for part in dataset.datasets.values() if isinstance(dataset, Mixture) else dataset.datasets:
            yield from _innermost(part)
    else:
        yield dataset


@dataclass
class _Candidate:
    dataset: Any
    samples: int = 0
    calls: int = 0


class Fetcher:
    """Make it in the process that loads."""

    def __init__(self, dataset: Any) -> None:
        self.candidates = {id(part): _Candidate(part) for part in _innermost(dataset) if _may_fetch(part)}
        self._generators = Generators(0)

    def fetch(self, wanted: Mapping[int, tuple[Any, Any]], alone: Callable[[int], Any]) -> dict[int, Any]:
        """Some of the samples that are `wanted`, by their number. `alone(number)` loads one in the usual way."""
        groups: dict[int, dict[int, Any]] = {}
        for number, (dataset, index) in wanted.items():
            with suppress(Exception):  # a bad index fails again as it is loaded alone
                while id(dataset) not in self.candidates and (inner := unwrapped(dataset, index)):
                    dataset, index = inner
                groups.setdefault(id(dataset), {})[number] = index
        found: dict[int, Any] = {}
        for key, indices in groups.items():
            if key in self.candidates and len(indices) > 1:
                with suppress(Exception):  # likewise, and only that tells which sample has failed
                    found |= self._fetch(self.candidates[key], indices, alone)
        return found

    def _fetch(self, candidate: _Candidate, indices: dict[int, Any], alone: Callable[[int], Any]) -> dict[int, Any]:
        generators, together = self._generators, None
        generators.seed("fetch")
        with suppress(Exception):
            samples = candidate.dataset.__getitems__([*indices.values()])
            if isinstance(samples, list | tuple) and not generators.have_been_used():
                together = dict(zip(indices, samples, strict=True))
        candidate.calls += 1
        if together and candidate.samples >= _FIRST_COMPARED and candidate.calls.bit_count() > 1:
            return together
        singly, is_random = {}, False
        for number in indices:
            singly[number] = alone(number)
            is_random = is_random or generators.have_been_used()
        candidate.samples += len(singly)
        if is_random or not _are_same(together, singly):
            del self.candidates[id(candidate.dataset)]
        return singly


def _may_fetch(dataset: Any) -> bool:
    owners = [vars(kind) for kind in type(dataset).__mro__]
    # A subclass that overrides only `__getitem__` would be passed over.
    owner = next((names for names in owners if "__getitem__" in names or "__getitems__" in names), dict[str, Any]())
    if not callable(owner.get("__getitems__")):
        return False
    is_table = isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))
    return not is_table or _has_independent_rows(dataset)


def _has_independent_rows(dataset: Any) -> bool:
    """Of a `datasets` set."""
    # Two things make a row depend on its batch, and perhaps too rarely for a comparison to show it: a transform, which
    # may pad to the longest row, and a missing number, for which NumPy turns all integers beside it into floats.
    # The numpy format gives a row in other types than a batch.
    form = dataset.format
    if form["type"] == "torch":
        return not any(_has_nulls(chunk) for name in form["columns"] for chunk in dataset.data.column(name).chunks)
    return form["type"] is None


def _has_nulls(array: Any) -> bool:
    """Of an Arrow array, at any depth."""
    array = getattr(array, "storage", array)
    if array.null_count or not array.type.num_fields:
        return bool(array.null_count)
    return any(map(_has_nulls, [array.values] if hasattr(array, "values") else array.flatten()))


def _are_same(one: Any, other: Any) -> bool:
    """In type and to the bit. Objects that cannot be compared are not."""
    if type(one) is not type(other):
        return False
    try:
        match one:
            case torch.Tensor():
                return one.dtype == other.dtype and _are_same(_as_array(one), _as_array(other))
            case np.ndarray() | np.generic():
                if (one.dtype, one.shape) != (other.dtype, other.shape):
                    return False
                return (
                    _are_same(one.tolist(), other.tolist()) if one.dtype.hasobject else one.tobytes() == other.tobytes()
                )
            case Mapping():
                return _are_same([*one.items()], [*other.items()])
            case list() | tuple():
                return len(one) == len(other) and all(map(_are_same, one, other))
            case float():
                return bool(one.hex() == other.hex())
        return (one == other) is True
    except Exception:
        return False


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """NumPy has no bfloat16."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
