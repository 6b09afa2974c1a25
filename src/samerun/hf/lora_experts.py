"""The adapter of a parameter that is in no linear layer, above all of a stack of experts. Importing it needs peft."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from samerun.device.precision import is_cast_only
from samerun.internals.core import base_of, may_hook_saved_tensors, parameter_slots
from samerun.text.attention import product_dtype


class ParameterLora(ParamWrapper):
    """peft's layer, with its tensors and names, and another forward.

    peft's forward registers a parametrization, which fsdp and the compiler cannot follow. It also leaves each layer's
    merged weight in the graph, which adds up to a second model. This one merges again in the backward pass.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.disable_adapters or (adapter := self.active_adapters[0]) not in self.lora_A:
            return self.base_layer(*args, **kwargs)
        module: Any = self.get_base_layer()
        slots, key = parameter_slots(module), self.parameter_name
        weight, down, up = slots[key], self.lora_A[adapter].weight, self.lora_B[adapter].weight
        # fsdp may have gathered these in 16 bits, so every layout rounds them first.
        dtypes = product_dtype(weight) if is_cast_only(module, key) else weight.dtype, product_dtype(down)
        merge = partial(_rounded_merge, self.scaling[adapter], is_transposed(module, weight.ndim), dtypes)
        saving: Any = nullcontext()
        if torch.compiler.is_compiling():
            slots[key] = checkpoint(merge, weight, down, up, use_reentrant=False)
        else:
            slots[key] = merge(weight, down, up)
            if torch.is_grad_enabled() and may_hook_saved_tensors():  # activation checkpointing keeps nothing anyway
                again = cache(partial(torch.no_grad()(merge), weight, down, up))
                saving = saved_tensors_hooks(partial(_pack, slots, key, again), lambda unpack: unpack())
        try:
            with saving:
                return self.base_layer(*args, **kwargs)
        finally:
            slots[key] = weight


def is_transposed(module: Any, dimensions: int) -> bool:
    """Whether each matrix of a stack has a row for each input."""
    return dimensions == 3 and getattr(module, "is_transposed", False)


def merged(weight: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool) -> Tensor:
    """W + scale * B A, for a matrix or for each of a stack. peft has a stack's factors side by side in one A and B."""
    count = len(weight) if weight.ndim == 3 else 1
    down, up = down.reshape(count, -1, down.shape[1]), up.reshape(len(up), -1, count).permute(2, 0, 1)
    factors = (down.mT, up.mT) if transposed else (up, down)
    return torch.baddbmm(weight, *factors, alpha=scale).view(weight.shape)


def _rounded_merge(
    scale: float, transposed: bool, dtypes: tuple[torch.dtype, torch.dtype], weight: Tensor, down: Tensor, up: Tensor
) -> Tensor:
    of_weight, of_factors = dtypes
    with torch.autocast(weight.device.type, enabled=False):
        down, up = (factor.to(of_factors).to(of_weight) for factor in (down, up))
        return merged(weight.to(of_weight), down, up, scale, transposed)


def _pack(slots: dict[str, Tensor], key: str, again: Callable[[], Tensor], tensor: Tensor) -> Callable[[], Tensor]:
    if base_of(tensor) is not base_of(slots[key]):
        return partial(Tensor.detach, tensor.detach())
    view = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: again().as_strided(*view)
