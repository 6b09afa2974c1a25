"""Changes how single layers are run, so that they get faster kernels."""

import os
from functools import partial
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from samerun.device.precision import declare_cast_only
from samerun.errors import InputError
from samerun.internals.core import parameter_slots
from samerun.model.forwards import Forward, Forwards

_ALIGNED_VALUES = 8
"""`grouped_mm` needs rows that are multiples of 16 bytes."""


def use_channels_last(model: nn.Module, forwards: Forwards) -> None:
    """Each convolution converts its own input, as sharded weights keep no format that could decide for it.

    The format must not depend on the layout, because dropout fills its mask in memory order.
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


def is_experts(module: nn.Module) -> bool:
    """Whether it is a layer's stacked experts in Transformers' interface: called with tokens, choices and weights."""
    return hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")


def autocast_experts(model: nn.Module, forwards: Forwards) -> None:
    """Transformers runs MoE experts with `grouped_mm` in the dtype of their weights, which autocast does not cast.

    In fp32 that kernel is also a loop with GPU syncs.
    """
    for module in model.modules():
        if is_experts(module):
            forwards.wrap(module, lambda forward, module=module: MethodType(_autocasting(forward), module))  # type: ignore[misc]
            if all(map(_is_aligned, (weights := _expert_weights(module)).values())):
                declare_cast_only(module, weights)
            # That kernel refuses fp64. It is set in the config, so that it holds in `inference()` and `generate` too.
            if any(weight.dtype == torch.float64 for weight in weights.values()):
                cast(Any, module).config._experts_implementation = "eager"


def _autocasting(forward: Forward) -> Forward:
    def cast_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        slots, weights = parameter_slots(module), _expert_weights(module)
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


# Below these, oneDNN's reordering of the weights costs more than its kernels save.
_LEAST_ROWS = 256
_LEAST_FEATURES = 128


def prefers_onednn(device: torch.device) -> bool:
    """On AMD CPUs, MKL's matrix products leave AVX-512 unused, but oneDNN's convolutions use it.

    The choice depends on the CPU and the shapes alone, never on a timing, so a run repeats bit for bit.
    """
    return (
        device.type == "cpu"
        and os.environ.get("SAMERUN_ONEDNN") != "0"
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    )


def use_onednn_linear(model: nn.Module, forwards: Forwards) -> bool:
    """Run each large `nn.Linear` as the 1 x 1 convolution that it is. Returns whether the model has one."""
    layers = [
        module
        for module in model.modules()
        if isinstance(module, nn.Linear)
        and getattr(module.forward, "__func__", None) is nn.Linear.forward
        and min(module.in_features, module.out_features) >= _LEAST_FEATURES
    ]
    for layer in layers:
        forwards.wrap(layer, partial(_as_convolution, layer))
    return bool(layers)


def _as_convolution(layer: nn.Linear, forward: Forward) -> Forward:
    is_still_plain = getattr(forward, "__func__", None) is nn.Linear.forward  # a tp plan may have replaced it
    return MethodType(_convolution_forward, layer) if is_still_plain else forward


def _convolution_forward(module: nn.Linear, input: Tensor) -> Tensor:
    weight, bias = module.weight, module.bias
    if not (
        type(weight) is nn.Parameter  # not a DTensor or any other subclass
        and weight.dtype == input.dtype == torch.float32
        and not (torch.is_autocast_enabled("cpu") or input.is_nested or input.is_sparse)
        and input.numel() >= _LEAST_ROWS * module.in_features
        and input.shape[-1] == module.in_features
    ):
        return functional.linear(input, weight, bias)
    pixels = input.reshape(1, 1, -1, module.in_features).permute(0, 3, 1, 2)
    # The dilation does nothing to a 1 x 1 kernel, but without it a single thread would be sent back to MKL.
    output = functional.conv2d(pixels, weight[:, :, None, None], bias, dilation=(2, 1))
    return output.permute(0, 2, 3, 1).contiguous().view(*input.shape[:-1], module.out_features)
