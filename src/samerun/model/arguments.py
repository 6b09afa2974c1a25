"""A snapshot of a block's arguments, so that activation checkpointing can repeat the call on them as they were.

A block may change what it is given: it fills a KV cache, or appends to a list. So may the code after it.
"""

import copy
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from samerun.errors import InputError
from samerun.internals.core import version_of

_SMALL_BYTES = 2**16
"""A tensor up to this size, such as a counter, is copied. Copying larger ones would undo what checkpointing saves."""

Memo = dict[int, Any]


class Snapshot:
    """Of nested lists, tuples, dicts and plain objects. It shares their tensors.

    It keeps no container or object alive: a cache that holds the block's outputs would form a cycle through the
    autograd graph, which is never collected.
    """

    def __init__(self, value: Any) -> None:
        self._saved = _mapped(value, _save, {})

    @contextmanager
    def restored(self) -> Iterator[Any]:
        """Yields the value as it was. Changes to it are thrown away.

        Containers are copies. An object that is still alive is rewound in place, as code may know it by its identity.
        """
        with ExitStack() as undo:
            yield _mapped(self._saved, partial(_restore, undo), {})


def is_activation(value: Any) -> bool:
    """Whether it is a tensor that a snapshot would only refer to."""
    return _has_version(value) and not _is_small_state(value)


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, version_of(tensor)
        self._copy = tensor.clone() if _is_small_state(tensor) else None

    def restored(self) -> Tensor:
        if version_of(self._tensor) == self._version:
            return self._tensor
        return torch.empty(0).as_subclass(_Overwritten) if self._copy is None else self._copy.clone()


class _Overwritten(Tensor):
    """Replaces a tensor whose old values are lost. That is harmless unless the block uses it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise InputError(
            "parallel.activation_checkpointing cannot recompute a block, as a tensor among its arguments has been "
            "changed in place.\nAssign a new tensor in its place, or pass use_cache=False if it belongs to a cache.",
            "parallel.activation_checkpointing",
        )


class _SavedObject:
    def __init__(self, original: object) -> None:
        self.kind: Any = type(original)
        self.original = weakref.ref(original) if self.kind.__weakrefoffset__ else lambda: None
        self.attributes: dict[str, Any] = {}


def _mapped(value: Any, leaf: Callable[[Any, Memo], Any], memo: Memo) -> Any:
    """A copy of nested containers, with `leaf` applied to all else. As in `deepcopy`, `memo` keeps what is shared."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, tuple):
        items = [_mapped(item, leaf, memo) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    if not isinstance(value, list | deque | dict | set):
        return leaf(value, memo)
    clone: Any = memo.setdefault(id(value), copy.copy(value))
    for key, item in value.items() if isinstance(value, dict) else () if isinstance(value, set) else enumerate(value):
        if (new := _mapped(item, leaf, memo)) is not item:
            clone[key] = new
    return clone


def _save(value: Any, memo: Memo) -> Any:
    if _has_version(value):
        memo[id(value)] = _SavedTensor(value)
    elif _is_plain_class(type(value)):  # type: ignore[arg-type]
        saved = memo[id(value)] = _SavedObject(value)
        saved.attributes = {name: _mapped(item, _save, memo) for name, item in _attributes_of(value).items()}
    return memo.get(id(value), value)


def _restore(undo: ExitStack, saved: Any, memo: Memo) -> Any:
    if isinstance(saved, _SavedTensor):
        memo[id(saved)] = saved.restored()
    elif isinstance(saved, _SavedObject):
        if (target := saved.original()) is None:
            target = (SimpleNamespace if issubclass(saved.kind, SimpleNamespace) else object).__new__(saved.kind)
        memo[id(saved)], restore = target, partial(_restore, undo)
        undo.callback(_set_attributes, target, _attributes_of(target))
        _set_attributes(target, {name: _mapped(item, restore, memo) for name, item in saved.attributes.items()})
    return memo.get(id(saved), saved)


def _has_version(value: Any) -> bool:
    """Parameters are left alone: reading a proxy's version would gather its block."""
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and not value.is_inference()


def _is_small_state(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not tensor.requires_grad and tensor.nbytes <= _SMALL_BYTES


@lru_cache(maxsize=256)
def _is_plain_class(kind: Any) -> bool:
    """Whether an instance is nothing but its attributes. A module's state is rewound by `Attributes`, and what owns a
    resource or is shared with other threads, such as a logger or a queue, must stay as it is."""
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names and package not in ("collections", "argparse"):
        return kind is SimpleNamespace
    if issubclass(kind, nn.Module) or hasattr(kind, "__del__"):
        return False
    try:
        object.__new__(kind)
    except TypeError:  # it has state in C, as a tensor or a dtype does
        return issubclass(kind, SimpleNamespace)
    return True


def _attributes_of(value: object) -> dict[str, Any]:
    state: Any = object.__getstate__(value)  # a pair for a class with `__slots__`
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else dict(state or {})


def _set_attributes(target: object, attributes: dict[str, Any]) -> None:
    present = _attributes_of(target)
    for name in present.keys() - attributes.keys():
        object.__delattr__(target, name)
    for name, value in attributes.items():
        if name not in present or present[name] is not value:
            object.__setattr__(target, name, value)
