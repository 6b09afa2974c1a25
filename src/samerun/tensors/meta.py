"""Meta parameters have a shape but no values yet. Placeholders that take no memory stand for them until sharding."""

import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from samerun.tensors.lazy import LazyTensor

is_planning = ContextVar("is_planning", default=False)
"""Whether the model is built only to be measured, so that nothing will be loaded into it."""

_SMALL_BYTES = 2**20


@dataclass(frozen=True)
class MetaModel:
    """A model with placeholders, and where their values come from."""

    module: nn.Module
    placeholders: set[Tensor] = field(default_factory=set)
    lazy_tensors: Callable[[], Mapping[str, LazyTensor]] | None = None
    """By the model's names. It is not called when a checkpoint supplies the weights."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """The placeholders that start as a copy of another tensor of the model, each with that tensor's name."""
    not_from_init: Sequence[str] = ()
    """Patterns of tensors that served only the run that saved them, so `init.path` does not load them."""


@dataclass(frozen=True)
class LazyModel:
    """A `Task.model` that a run builds without weights, to load them after sharding. Calling it gives the weights."""

    with_weights: Callable[[], nn.Module]
    without_weights: Callable[[], MetaModel]
    is_all_meta: bool

    def __call__(self) -> nn.Module:
        return self.with_weights()


@contextmanager
def planning(is_on: bool = True) -> Iterator[None]:
    token = is_planning.set(is_on)
    try:
        yield
    finally:
        is_planning.reset(token)


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros whose pages are allocated only when they are written to. Unlike a meta tensor, any code can use it."""
    if (size := math.prod(shape) * dtype.itemsize) < _SMALL_BYTES:
        return torch.zeros(tuple(shape), dtype=dtype, device="cpu")
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=dtype).view(tuple(shape)).detach()


def replace_meta_parameters(model: nn.Module) -> set[Tensor]:
    """Replace each meta parameter with a placeholder, and return those. Tied weights stay tied."""
    placeholders: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for key, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old.is_meta:
                if old not in placeholders:
                    placeholders[old] = nn.Parameter(placeholder(old.shape, old.dtype), old.requires_grad)
                setattr(module, key, placeholders[old])
    return set(placeholders.values())


def leaving_in_files(built: MetaModel, dtypes: Mapping[Tensor, torch.dtype]) -> MetaModel:
    """Make placeholders of the parameters that are mapped from a file, and are about to get these wider `dtypes`.

    `from_pretrained` maps its files, so its weights take no private memory, and sharding reads only a rank's slices.
    Widening would copy them whole. This way it is the slices that are widened.
    """
    stored: dict[str, LazyTensor] = {}
    placeholders = set(built.placeholders)
    for name, tensor in built.module.named_parameters():
        is_narrow = (
            tensor.is_floating_point() and 2 <= tensor.element_size() < dtypes.get(tensor, tensor.dtype).itemsize
        )
        # Memory that PyTorch has allocated itself can be resized.
        if is_narrow and type(tensor) is nn.Parameter and tensor.is_cpu and not tensor.untyped_storage().resizable():
            stored[name] = LazyTensor.of(tensor.data)
            placeholders.add(tensor)
    return replace(built, placeholders=placeholders, lazy_tensors=lambda: stored) if stored else built


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Move each parameter to the meta device as it is registered, before it is initialised. Buffers stay real."""

    def move(_module: nn.Module, _name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return parameter
        return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(move):  # type: ignore[arg-type]
        yield
