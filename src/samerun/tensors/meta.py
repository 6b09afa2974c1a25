"""Parameters that have a shape and no values yet. They take no memory, and are filled once the model is sharded."""

import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from samerun.tensors.lazy import LazyTensor

is_planning = ContextVar("is_planning", default=False)
"""Whether the model is built only to be measured, so that nothing will be loaded into it."""

_SMALL_BYTES = 2**20


@dataclass(frozen=True)
class MetaModel:
    """A model, and how its placeholders get their values."""

    module: nn.Module
    placeholders: set[Tensor] = field(default_factory=set)
    stored: Callable[[], Mapping[str, LazyTensor]] | None = None
    """By the model's names. It is called only if the run starts from them."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """MetaParameters that start as other tensors of the model do, each with that one's name."""
    not_from_init: Sequence[str] = ()
    """Patterns of tensors that served only the run that saved them, so `init.path` does not load them."""


@dataclass(frozen=True)
class LazyModel:
    """A `Task.model` that gives a caller the model with its weights, and a run one to load after sharding."""

    loaded: Callable[[], nn.Module]
    unloaded: Callable[[], MetaModel]
    is_all_meta: bool

    def __call__(self) -> nn.Module:
        return self.loaded()


@contextmanager
def planning() -> Iterator[None]:
    token = is_planning.set(True)
    try:
        yield
    finally:
        is_planning.reset(token)


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros that the system gives memory only where they are written to. Unlike a meta tensor, any code can use it."""
    if (size := math.prod(shape) * dtype.itemsize) < _SMALL_BYTES:
        return torch.zeros(tuple(shape), dtype=dtype, device="cpu")
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=dtype).view(tuple(shape)).detach()


def replace_meta_parameters(model: nn.Module) -> set[Tensor]:
    """Put a blank in the place of each meta parameter. Ties stay."""
    placeholders: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for key, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old.is_meta:
                if old not in placeholders:
                    placeholders[old] = nn.Parameter(placeholder(old.shape, old.dtype), old.requires_grad)
                setattr(module, key, placeholders[old])
    return set(placeholders.values())


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Each goes there as it is registered, before a constructor fills it. Buffers get their true values."""

    def move(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return parameter
        return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(move):  # type: ignore[arg-type]
        yield
