"""Finds the calls that initialise a meta module, and logs writes to check them against its constructor's."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samerun.internals.core import RESET_METHODS, storage_id

Initialize = Callable[[nn.Module], object]
Call = Callable[[], object]

_COPIES = "clone", "contiguous", "to", "float", "double", "half", "bfloat16"


def initializers(lineage: Sequence[nn.Module], initialize: Initialize | None) -> list[Call]:
    """`lineage` leads from a module up to the root. A parent comes after its child, as in `apply`."""
    if initialize:
        parents = [parent for parent in lineage[1:] if next(parent.parameters(recurse=False), None) is not None]
        return [partial(initialize, module) for module in (lineage[0], *parents)]
    return default_calls(lineage)


def default_calls(lineage: Sequence[nn.Module]) -> list[Call]:
    return [*reset_calls(lineage), *init_weights_calls(lineage)]


def reset_calls(lineage: Sequence[nn.Module]) -> list[Call]:
    resets = (_method(module, 0, *RESET_METHODS, "_init_weights") for module in lineage)
    return [*filter(None, resets)]


def init_weights_calls(lineage: Sequence[nn.Module]) -> list[Call]:
    """Calls of `_init_weights(module)`, as in Transformers and nanoGPT. Each module gets its nearest ancestor's."""
    methods = [_method(module, 1, "_init_weights") for module in lineage]
    nearest = (next(filter(None, methods[depth:]), None) for depth in range(len(lineage)))
    return [partial(method, module) for method, module in zip(nearest, lineage, strict=True) if method]


def _method(module: nn.Module, arguments: int, *names: str) -> Callable[..., object] | None:
    """The first of these methods that requires exactly this number of arguments."""
    for method in filter(callable, (getattr(module, name, None) for name in names)):
        parameters = inspect.signature(method).parameters.values()
        if sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == arguments:
            return method
    return None


class WriteLog(TorchFunctionMode):
    """Records how each meta tensor is written to, also through `data` or a view."""

    def __init__(self) -> None:
        super().__init__()
        self._writes: dict[int, list[str]] = defaultdict(list)
        self._held: list[Tensor] = []
        """Kept alive, so that no later storage reuses the id of an earlier one."""

    def of(self, tensor: Tensor) -> list[str]:
        return self._writes[storage_id(tensor)]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, caller = kwargs or {}, getattr(func, "__name__", ""), sys._getframe(1)
        given = [*args, *kwargs.values()]
        while caller.f_code.co_name == "__torch_function__" and caller.f_back:  # such as that of `torch.device`
            caller = caller.f_back
        if name == "__get__" and caller.f_globals is vars(nn.init):
            name = caller.f_code.co_name  # `trunc_normal_` and others only look at a meta tensor
        is_write = name in ("__setitem__", "__imul__", "__itruediv__") or (name.endswith("_") and "__" not in name)
        if is_write and name != "requires_grad_" and given and torch.is_tensor(given[0]) and given[0].is_meta:
            self._held.append(given[0])
            self.of(given[0]).append(f"{name}{[value for value in given if isinstance(value, int | float)]}")
        result = func(*args, **kwargs)
        if name in _COPIES and torch.is_tensor(result) and result.is_meta:
            self._held.append(result)
            self.of(result)[:] = self.of(given[0])
        return result
