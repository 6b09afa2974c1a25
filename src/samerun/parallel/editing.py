"""What the user's hooks do to parameters between steps, where a rank does not hold them whole."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samerun.errors import InputError
from samerun.internals.core import base_of, offset_of, tree_leaves, tree_map_only, without_function_mode
from samerun.tensors.proxies import FREEZING, NEED_NO_VALUES
from samerun.tensors.shards import Shard, is_split, whole_of

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_READS = Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__bool__, Tensor.__format__
_IN_PLACE = re.compile(r"[^_].*_|__setitem__|__i(add|sub|mul|(true|floor)?div|mod|pow|and|or|xor)__")
"""The names of functions that write to their first tensor."""


class AsIfWhole(TorchFunctionMode):
    """Mends what DTensor gets wrong without saying so.

    `parameter.data = value` would give it a new shell around its old values. A view that crosses ranks, such as
    `experts[5]`, is a copy, so a change to it would be lost. And `norm().item()` would be that of this rank's part.
    """

    def __init__(self, parameters: Collection[Any]) -> None:
        super().__init__()
        self._parameters = parameters

    @cached_property
    def _write_back(self) -> WeakKeyDictionary[Any, Callable[[Tensor], None] | None]:
        """By local storage: for a view that is a copy, what passes a change on. None for the parameters' own."""
        return WeakKeyDictionary({_storage(parameter): None for parameter in self._parameters})

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.distributed.tensor.experimental import implicit_replication

        kwargs = kwargs or {}
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if not any(map(is_split, tensors)):
            return func(*args, **kwargs)
        first: Any = tensors[0]
        if func in _READS:
            _require_whole(first)
        is_weight = is_split(first) and func not in NEED_NO_VALUES and _storage(first) in self._write_back
        if func == _SET_DATA and first in self._parameters:
            if args[1].shape != first.shape:
                raise InputError(f"A hook gave a sharded parameter of {tuple(first.shape)} data of another shape.")
            with torch.no_grad():
                first.copy_(args[1]) if is_split(args[1]) else _shard(first).fill_from(args[1])
            return None
        if func is Tensor.__setitem__ and is_weight:
            return self._edit(first, lambda whole: func(whole, *tree_map_only(Tensor, whole_of, args[1:])))
        with implicit_replication():  # a plain tensor counts as the same on all ranks
            result = func(*args, **kwargs)
        if is_weight and _IN_PLACE.fullmatch(getattr(func, "__name__", "")):
            self._changed(first)
        elif is_weight:
            self._note_views(first, result, lambda whole: func(whole, *args[1:], **kwargs))
        return result

    def _note_views(self, source: Any, result: Any, take: Callable[[Tensor], Any]) -> None:
        views = [view for view in tree_leaves(result) if is_split(view) and base_of(view) is base_of(source)]
        for storage in {*map(_storage, views)}.difference(self._write_back):
            places = {n: _Place.of(view) for n, view in enumerate(views) if _storage(view) is storage}

            def write_back(local: Tensor, places: dict[int, _Place] = places) -> None:
                def edit(whole: Tensor) -> None:
                    for number, place in places.items():
                        tree_leaves(take(whole))[number].copy_(place.whole_in(local))

                self._edit(source, edit)

            self._write_back[storage] = write_back

    @torch.no_grad()
    def _edit(self, tensor: Any, edit: Callable[[Tensor], object]) -> None:
        edit(whole := tensor.full_tensor())
        _shard(tensor).fill_from(whole)
        self._changed(tensor)

    @torch.no_grad()
    def _changed(self, tensor: Any) -> None:
        if write_back := self._write_back[_storage(tensor)]:
            write_back(tensor.to_local())


class _Place(NamedTuple):
    """Where a DTensor lies in its local storage, without keeping that alive."""

    local: tuple[Any, ...]
    layout: dict[str, Any]

    @classmethod
    def of(cls, view: Any) -> "_Place":
        local, layout = view.detach().to_local(), {"shape": view.shape, "stride": view.stride()}
        layout |= {"device_mesh": view.device_mesh, "placements": view.placements}
        return cls((local.shape, local.stride(), local.storage_offset()), layout)

    def whole_in(self, local: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(local.as_strided(*self.local), **self.layout).full_tensor()


@torch.no_grad()
def _storage(tensor: Any) -> Any:
    return tensor.to_local().untyped_storage()


def _shard(tensor: Any) -> Shard:
    return Shard(tensor.to_local(), tuple(tensor.shape), offset_of(tensor))


def _require_whole(value: Any) -> None:
    """To sum it here would hang a hook that prints on one rank."""
    if any(
        placement.is_partial() and value.device_mesh.size(dim) > 1 for dim, placement in enumerate(value.placements)
    ):
        raise InputError(
            "A hook reads a number that it has computed from a split weight, but each rank has only its own part of "
            "that.\nOn all ranks, give the tensor to event.log, or compute it from trainer.weights()."
        )


@contextmanager
def unguarded() -> Iterator[None]:
    """For what a hook asks of the trainer, which is no edit of the hook's."""
    with without_function_mode((AsIfWhole, RefusingEmpty)):
        yield


class RefusingEmpty(TorchFunctionMode):
    """For parameters that hold no values between steps."""

    def __init__(self, names: Mapping[Tensor, str], where: str) -> None:
        super().__init__()
        self._names, self._where = names, where

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in NEED_NO_VALUES and func not in FREEZING:
            for value in tree_leaves((args, kwargs)):
                if isinstance(value, Tensor) and value in self._names and not value.numel():
                    raise InputError(
                        f"A hook uses {self._names[value]}, which is empty between steps under {self._where}.\n"
                        "Read it from trainer.weights(). To change it, use teachers, or fsdp."
                    )
        return func(*args, **kwargs or {})
