"""What the user's hooks do to parameters between steps, where a rank does not hold them whole."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samerun.errors import InputError
from samerun.internals.core import tree_leaves, without_function_mode
from samerun.tensors.proxies import FREEZING, NEED_NO_VALUES
from samerun.tensors.shards import Shard

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class AssigningInPlace(TorchFunctionMode):
    """`parameter.data = value` would give a DTensor a new shell around its old values. This copies instead."""

    def __init__(self, shards: Mapping[Tensor, Shard]) -> None:
        super().__init__()
        self._shards = shards

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func != _SET_DATA or args[0] not in self._shards:
            return func(*args, **kwargs or {})
        parameter, value = args
        if value.shape != parameter.shape:
            raise InputError(f"A hook gave a sharded parameter of {tuple(parameter.shape)} data of another shape.")
        with torch.no_grad():
            if hasattr(value, "device_mesh"):
                parameter.copy_(value)
            else:
                self._shards[parameter].fill_from(value)
        return None


@contextmanager
def unguarded() -> Iterator[None]:
    """For what a hook asks of the trainer, which is no edit of the hook's."""
    with without_function_mode((AssigningInPlace, RefusingEmpty)):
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
