"""Keeps the user's references to parameters working, although sharding splits and replaces the parameters."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samerun.errors import InputError
from samerun.internals.core import CountsAsParameter, gradient_hooks, outside_transforms, tree_map_only

_METADATA = "dtype", "device", "shape", "ndim", "requires_grad", "layout", "is_cuda", "is_cpu", "is_meta", "is_sparse"
NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _METADATA),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.is_floating_point, Tensor.is_complex),
    Tensor.__hash__,
    Tensor.is_leaf.__get__,  # type: ignore[attr-defined]
}
FREEZING = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_OF_THE_PARAMETER = {getattr(Tensor, name).__get__ for name in ("requires_grad", "is_leaf", "grad_fn")}


class Proxy(CountsAsParameter, Tensor):
    """Stands in for a sharded parameter outside its block's forward. The first use of its values gathers the block."""

    parameter: Tensor
    fetch: Callable[[], Tensor]

    @classmethod
    def of(cls, parameter: Tensor, shape: Sequence[int], device: torch.device, fetch: Callable[[], Tensor]) -> "Proxy":
        zeros = torch.zeros((), dtype=parameter.dtype, device=device).expand(tuple(shape))
        if parameter.requires_grad:
            zeros.requires_grad_().register_hook(_refuse_gradient)
        proxy = zeros.as_subclass(cls)
        proxy.parameter, proxy.fetch = parameter, fetch
        return proxy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in FREEZING or func in _OF_THE_PARAMETER:
            result = func(args[0].parameter, *args[1:], **kwargs or {})
            return args[0] if isinstance(result, Tensor) else result
        if func in NEED_NO_VALUES:
            return super().__torch_function__(func, types, args, kwargs)
        with outside_transforms():
            args, kwargs = tree_map_only(cls, lambda proxy: proxy.fetch(), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """What the user has attached to the parameter."""
        if name.startswith("__") or name not in vars(self.parameter):
            raise AttributeError(name)
        return getattr(self.parameter, name)


def _refuse_gradient(_gradient: Tensor) -> None:
    raise InputError(
        "A block's weight was given to an autograd.Function outside that block's forward, where it is sharded.\n"
        "Leave that block out of Task.blocks, or pass weight.view_as(weight)."
    )


class _Redirected(nn.Parameter):
    find: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__hash__:
            return id(args[0])
        args, kwargs = tree_map_only(cls, lambda old: old.find(), (args, kwargs or {}))
        return func(*args, **kwargs)


def redirect(old: nn.Parameter, find: Callable[[], Tensor]) -> None:
    """Make a replaced parameter forward every operation to its replacement, which `find` returns."""
    old.data = old.new_empty(0)
    vars(old)["find"] = find
    old.__class__ = _Redirected


class ParameterExtras:
    """What the user's code has attached to parameters: attributes, gradient hooks, and references in lists or closures.

    Make it before the parameter objects are replaced, and `transfer` it to the new ones afterwards.
    """

    def __init__(self, model: nn.Module) -> None:
        # Weakly, as fsdp moves each old parameter to the device, and must be able to free it.
        self._old = {
            name: (weakref.ref(tensor), dict(vars(tensor)), *gradient_hooks(tensor))
            for name, tensor in model.named_parameters()
        }

    def transfer(self, model: nn.Module, redirects: bool = True) -> None:
        for name, (reference, attributes, before, after) in self._old.items():
            prefix, _, attribute = name.rpartition(".")
            find = partial(getattr, model.get_submodule(prefix), attribute)
            old, new = reference(), find()
            if new is old:
                continue
            for key in attributes.keys() - vars(new).keys():
                setattr(new, key, attributes[key])
            if new.requires_grad and not new.is_meta:
                for hook in before:
                    new.register_hook(hook)
                for hook in after:
                    new.register_post_accumulate_grad_hook(hook)
            if redirects and type(old) is nn.Parameter:
                redirect(old, find)
