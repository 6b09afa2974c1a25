"""Mixed precision: casts weights and inputs to 16 bits, and keeps those copies from piling up in memory."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from samerun.data.batches import map_tensors
from samerun.internals.core import base_of, is_last_backward, may_hook_saved_tensors, version_of
from samerun.model.forwards import Forward, Forwards


def without_cached_casts(forward: Forward) -> Forward:
    """For a block whose weights or activations are meant to be freed after its call.

    Autocast keeps each weight's 16-bit copy until it is left, which adds up to the whole model. Worse, a later call
    would use that copy, whose gradient then arrives after the sharded block's have been reduced.
    Clearing, unlike `cache_enabled`, also covers the user's own autocast.
    """

    def uncached_forward(*args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        finally:
            torch.clear_autocast_cache()

    return uncached_forward


def cast_again_in_backward(model: nn.Module, blocks: Collection[nn.Module], forwards: Forwards) -> None:
    """Under autocast a linear layer saves its 16-bit weight for backward, so a forward would leave a whole 16-bit model
    on each rank. This saves the parameter instead, which fsdp frees and gathers again."""
    for module in model.modules():
        if type(module).forward is nn.Linear.forward and "forward" not in vars(module) and module not in blocks:
            forwards.wrap(module, partial(_recasting, module))


def _recasting(layer: Any, forward: Forward) -> Forward:
    def recasting_forward(input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return forward(input)
        weight, device = layer.weight, input.device.type
        is_cast = weight.dtype == torch.float32 and torch.is_autocast_enabled(device) and input.requires_grad
        is_plain = isinstance(weight, nn.Parameter) and not (hasattr(weight, "device_mesh") or input.is_nested)
        if not (is_cast and is_plain and torch.is_grad_enabled() and may_hook_saved_tensors()):
            return forward(input)
        copies = [weight.to(torch.get_autocast_dtype(device))]
        with saved_tensors_hooks(partial(_pack, weight, copies), lambda unpack: unpack()):
            output = nn.functional.linear(input, copies[0], layer.bias)
        copies.clear()
        return output

    return recasting_forward


def _pack(weight: Tensor, copies: list[Tensor], tensor: Tensor) -> Callable[[], Tensor]:
    if base_of(tensor) is copies[0]:
        dtype, view = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
        kept: list[Tensor] = []

        def cast_again() -> Tensor:
            copy = kept.pop() if kept else weight.detach().to(dtype).as_strided(*view)
            if not is_last_backward():  # fsdp may not gather again for a second backward, as with a gradient penalty
                kept.append(copy)
            return copy

        return cast_again
    saved, version = tensor.detach(), version_of(tensor)

    def unpack() -> Tensor:
        if version_of(saved) != version:  # which PyTorch checks only without hooks
            raise RuntimeError("A linear layer's input has been modified by an inplace operation since it was used.")
        return saved

    return unpack


def cast_around(
    model: nn.Module, modules: Iterable[nn.Module], weights: Collection[Tensor], dtype: torch.dtype, forwards: Forwards
) -> None:
    """Each of `modules` that has one of `weights` gets its inputs in `dtype`, and the loss gets fp32."""
    for module in modules:
        if any(tensor in weights for tensor in module.parameters(recurse=False)):
            forwards.wrap(module, partial(casting, dtype, None))
    forwards.wrap(model, partial(casting, None, torch.float32))


def casting(inputs: torch.dtype | None, outputs: torch.dtype | None, forward: Forward) -> Forward:
    def cast(dtype: torch.dtype | None, data: Any) -> Any:
        return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, data) if dtype else data

    return lambda *args, **kwargs: cast(outputs, forward(*cast(inputs, args), **cast(inputs, kwargs)))
