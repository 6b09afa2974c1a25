"""Gives layers their operands in the memory format and the type that a GPU's fast kernels take."""

import inspect
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from samerun.device.precision import declare_cast_only
from samerun.errors import InputError
from samerun.internals.core import parameter_slots
from samerun.model.forwards import Forward, Forwards

_ALIGNED_VALUES = 8
"""`grouped_mm` needs rows that are multiples of 16 bytes."""


def use_channels_last(model: nn.Module, forwards: Forwards) -> None:
    """Each convolution converts its own input, as sharded weights keep no format that could decide for it.

    The format must not depend on the layout: dropout fills its mask in the order of memory.
    """
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.ConvTranspose2d)]
    if not convolutions:
        raise InputError("channels_last is for 2-D convolutions, but the model has none. Turn it off.", "channels_last")

    def converting(forward: Forward) -> Forward:
        def convert(input: Tensor, *args: Any, **kwargs: Any) -> Any:
            return _channels_last(forward(_channels_last(input), *args, **kwargs))

        return convert

    for module in convolutions:
        for weight in module.parameters(recurse=False):
            weight.data = _channels_last(weight.data)
        forwards.wrap(module, converting)


def _channels_last(tensor: Any) -> Any:
    is_image = isinstance(tensor, Tensor) and tensor.ndim == 4
    return tensor.to(memory_format=torch.channels_last) if is_image else tensor


def autocast_experts(model: nn.Module, forwards: Forwards) -> None:
    """Transformers runs a mixture's experts by `grouped_mm`, in the type of their weights, which autocast leaves.

    In fp32 that kernel is also a loop that reads the device.
    """
    for module in model.modules():
        if hasattr(module, "is_transposed") and hasattr(module, "_apply_gate"):
            forwards.wrap(module, lambda forward, module=module: MethodType(_autocasting(forward), module))  # type: ignore[misc]
            if all(map(_is_aligned, (weights := _expert_weights(module)).values())):
                declare_cast_only(module, weights)


def _autocasting(forward: Forward) -> Forward:
    def cast_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        slots, weights = parameter_slots(module), _expert_weights(module)
        if any(weight.dtype == torch.float64 for weight in weights.values()):  # which that kernel refuses
            return inspect.unwrap(type(module).forward)(module, *args, **kwargs)
        if not all(map(_is_autocast, weights.values())):
            return forward(*args, **kwargs)
        for name, weight in weights.items():
            slots[name] = weight.to(torch.get_autocast_dtype(weight.device.type))
        try:
            return forward(*args, **kwargs)
        finally:
            slots.update(weights)

    return cast_forward


def _expert_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in parameter_slots(module).items() if weight is not None and weight.ndim == 3}


def _is_autocast(weight: Tensor) -> bool:
    return _is_aligned(weight) and torch.is_autocast_enabled(weight.device.type)


def _is_aligned(weight: Tensor) -> bool:
    return not any(size % _ALIGNED_VALUES for size in weight.shape[1:])
