"""The private names of PyTorch's dispatcher through which samerun gets at random operators."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch

from samerun.internals.core import arguments_of
from samerun.internals.releases import naming_missing_names

PRIVATE_SAMPLERS = "_sample_dirichlet _standard_gamma"
"""The operators behind Beta, Dirichlet and Gamma in `torch.distributions`, which must be intercepted too."""

_Interceptor = Callable[[Any, dict[str, Any]], Any]
"""Takes an operator and its arguments by name, without those that are at their defaults."""

with naming_missing_names(), torch.inference_mode(False):
    _KEY = torch._C.DispatchKey.BackendSelect
    _INTERCEPTING = torch._C.DispatchKeySet(_KEY)
    _INTEGER = torch.empty((), dtype=torch.int64, device="cpu")


def register_interceptors(interceptors: Mapping[Any, _Interceptor]) -> torch.library.Library:
    """By operator, for as long as the result lives. One that gives NotImplemented leaves the call to PyTorch.

    Every call has the dispatch key `BackendSelect`, for which only the operators that make tensors have kernels. It
    comes after autograd, dispatch modes and tensor subclasses, and just before the device's own kernel. A dispatch
    mode would send every operator through Python.
    """
    library = torch.library.Library("aten", "IMPL")

    for operator, interceptor in interceptors.items():
        names = [argument.name for argument in arguments_of(operator)]
        library.impl(operator, partial(_kernel, operator, names, interceptor), _KEY.name, with_keyset=True)
    return library


def _kernel(operator: Any, names: list[str], interceptor: _Interceptor, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = interceptor(operator, dict(zip(names, args, strict=False), **kwargs))
    return operator.redispatch(keys.remove(_KEY), *args, **kwargs) if result is NotImplemented else result


def random_integer(end: int) -> int:
    """`torch.randint(end, ())` from the CPU's global generator, without passing an interceptor."""
    with torch._C._ExcludeDispatchKeyGuard(_INTERCEPTING):
        return cast(int, _INTEGER.random_(end).item())


@contextmanager
def handling_dtensor_operators(handlers: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Each is called with the operator, its arguments and its keywords, in place of DTensor's own rule.

    The public `register_sharding` chooses only placements, and cannot change how random numbers are generated.
    """
    from torch.distributed.tensor import DTensor

    registered = DTensor._op_dispatcher._custom_op_handlers
    before = dict(registered)
    registered.update(handlers)
    try:
        yield
    finally:
        registered.clear()
        registered.update(before)
