"""Copies and compares what a module may hold in an attribute: numbers, strings, tensors, and collections of these."""

import hashlib
from collections import deque
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samerun.internals.core import holds_values


class _Marker(Enum):
    ABSENT = auto()
    """There is no such attribute."""
    OPAQUE = auto()
    """In place of a copy of what no checkpoint can hold, such as a function or a part of a graph."""


ABSENT, OPAQUE = _Marker
Excerpt = tuple[tuple[int, ...], list[float]]
"""A tensor's shape, and a few of its values."""

_SCALARS = type(None), bool, int, float, str, bytes
_COLLECTIONS = list, tuple, torch.Size, set, deque, dict
_DEEPEST = 6
"""Bounds the recursion, as a collection may contain itself."""


def digest(value: Any) -> str:
    """The same in every process for equal copies."""
    sha = hashlib.sha256()
    for leaf in _leaves(value):
        is_array = isinstance(leaf, Tensor | np.ndarray)
        sha.update(repr((leaf.shape, leaf.dtype) if is_array else leaf).encode())
        if is_array:
            sha.update(_bytes_of(leaf).numpy(force=True).tobytes() if isinstance(leaf, Tensor) else leaf.tobytes())
    return sha.hexdigest()


def is_data(value: Any) -> bool:
    """Whether it is made of plain values. Unlike for `copy_of`, tensors in an autograd graph count too."""
    return value is ABSENT or all(type(leaf) is Tensor or _can_copy(leaf) for leaf in _leaves(value))


def is_mutable(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray | list | set | deque | dict)


def is_numeric(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray | float | np.floating)


def is_on_device(value: Any) -> bool:
    return any(torch.is_tensor(leaf) and not leaf.is_cpu for leaf in _leaves(value))


def size_of(value: Any) -> int:
    """The bytes of its tensors and arrays."""
    return sum(leaf.nbytes for leaf in _arrays(value))


def has_same_shapes(one: Any, other: Any) -> bool:
    return [leaf.shape for leaf in _arrays(one)] == [leaf.shape for leaf in _arrays(other)]


def is_alike(one: Any, other: Any) -> bool:
    """Whether `overwrite` can make the one equal to the other."""
    if type(one) is not type(other):
        return False
    return (one.shape, one.dtype) == (other.shape, other.dtype) if hasattr(one, "shape") else is_mutable(one)


def copy_of(value: Any, device: torch.device | str | None = None) -> Any:
    if value is ABSENT:
        return value
    return _copy(value, device) if all(map(_can_copy, _leaves(value))) else OPAQUE


def equal(value: Any, copy: Any) -> bool:
    """NaN equals NaN."""
    if type(value) is not type(copy):
        return False
    if isinstance(value, Tensor):
        if not (_can_copy(value) and is_alike(value, copy)):
            return False
        return torch.equal(_bytes_of(value.to(copy.device)), _bytes_of(copy))
    if isinstance(value, np.ndarray):
        return is_alike(value, copy) and value.tobytes() == copy.tobytes()
    if isinstance(value, dict):
        return equal(list(value.items()), list(copy.items()))
    if isinstance(value, list | tuple | deque):
        return len(value) == len(copy) and all(map(equal, value, copy))
    return bool(value == copy or (value != value and copy != copy))


def overwrite(target: Any, value: Any) -> None:
    """In place, and unseen by autograd."""
    if isinstance(target, Tensor):
        target.data = target.data.copy_(value) if is_alike(target, value) else value
    elif isinstance(target, np.ndarray):
        target[...] = value
    else:
        target.clear()
        (target.update if isinstance(target, dict | set) else target.extend)(value)


def excerpt(tensor: Tensor) -> Excerpt:
    spread = tensor.flatten()[:: max(1, tensor.numel() // 16) | 1]
    return tuple(tensor.shape), (spread.real if spread.is_complex() else spread).double().tolist()


def contradicts(expected: Excerpt, value: Any) -> bool:
    """Whether it has the excerpt's shape, but values that differ by more than rounding on another device."""
    if not (_can_copy(value) and torch.is_tensor(value) and value.shape == expected[0]):
        return False
    return not np.allclose(excerpt(value)[1], expected[1], rtol=0.02, atol=0.01, equal_nan=True)


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if type(value) in _COLLECTIONS and depth < _DEEPEST:
        for item in value.items() if isinstance(value, dict) else value:
            yield from _leaves(item, depth + 1)
    else:
        yield value


def _arrays(value: Any) -> Iterator[Any]:
    return (leaf for leaf in _leaves(value) if isinstance(leaf, Tensor | np.ndarray))


def _can_copy(leaf: Any) -> bool:
    if type(leaf) is Tensor:
        if leaf.requires_grad or leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized:
            return False
        try:  # a view of a weight that fsdp has freed has no memory, and what torch.func leaves has no storage
            return holds_values(leaf) and (leaf.untyped_storage().nbytes() > 0 or not leaf.numel())
        except NotImplementedError:
            return False
    if type(leaf) is np.ndarray:
        return leaf.dtype.kind in "biufc"
    return type(leaf) in _SCALARS or isinstance(leaf, np.integer | np.floating)


def _copy(value: Any, device: torch.device | str | None) -> Any:
    if isinstance(value, Tensor):
        return value.to(device or value.device, copy=True)
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: _copy(item, device) for key, item in value.items()}
    if isinstance(value, deque):
        return deque((_copy(item, device) for item in value), value.maxlen)
    return type(value)(_copy(item, device) for item in value) if type(value) in _COLLECTIONS else value


def _bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
