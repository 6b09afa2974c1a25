"""The adapter of a parameter that is in no linear layer, above all of a stack of experts. Importing it needs peft."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, cast

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from samerun.device.precision import is_cast_only
from samerun.internals.core import base_of, may_hook_saved_tensors, parameter_slots
from samerun.tensors.shards import is_split
from samerun.text.attention import product_dtype


class ParameterLora(ParamWrapper):
    """peft's layer, with its tensors and names, and another forward.

    peft's forward registers a parametrization, which fsdp and the compiler cannot follow. It also leaves each layer's
    merged weight in the graph, which adds up to a second model. This one merges again in the backward pass.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """It also does the work of the adapters inside it, which are those of the module's other parameters."""
        module: Any = self.get_base_layer()
        layers = [layer for layer in self.modules() if isinstance(layer, ParameterLora)]
        merges = {layer.parameter_name: merge for layer in layers if (merge := layer._merge_in(module))}
        slots = parameter_slots(module)
        saving: AbstractContextManager[None] = nullcontext()
        own = {key: slots[key] for key in merges}
        try:
            if torch.compiler.is_compiling():
                slots.update({key: checkpoint(merge, use_reentrant=False) for key, merge in merges.items()})
            else:
                slots.update({key: merge() for key, merge in merges.items()})
                if torch.is_grad_enabled() and may_hook_saved_tensors():  # activation checkpointing keeps nothing
                    again = {key: cache(torch.no_grad()(merge)) for key, merge in merges.items()}
                    saving = saved_tensors_hooks(partial(_pack, slots, again), lambda unpack: unpack())
            with saving:
                return module(*args, **kwargs)
        finally:
            slots.update(own)

    def _merge_in(self, module: Any) -> Callable[[], Tensor] | None:
        """What computes the adapted weight, if an adapter is active."""
        if self.disable_adapters or (adapter := self.active_adapters[0]) not in self.lora_A:
            return None
        key, scale = self.parameter_name, self.scaling[adapter]
        weight = getattr(module, key)
        part = 0, 1
        if is_split(weight):  # under ep, where the factors still have all experts
            mesh = weight.device_mesh
            weight, part = weight.to_local(), (mesh.get_local_rank(), mesh.size())
        down, up = (cast(Tensor, factor[adapter].weight) for factor in (self.lora_A, self.lora_B))
        # fsdp may have gathered such a weight in 16 bits, so every layout rounds it first.
        dtype = product_dtype(weight) if is_cast_only(module, key) else weight.dtype

        def merge() -> Tensor:
            with torch.autocast(weight.device.type, enabled=False):
                return merged(
                    weight.to(dtype), down.to(dtype), up.to(dtype), scale, is_transposed(module, weight.ndim), *part
                )

        return merge


def is_transposed(module: Any, dimensions: int) -> bool:
    """Whether each matrix of a stack has a row for each input."""
    return dimensions == 3 and getattr(module, "is_transposed", False)


def merged(
    weight: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool, part: int = 0, parts: int = 1
) -> Tensor:
    """W + scale * B A, for a matrix or for each of a stack. peft has a stack's factors side by side in one A and B.

    `weight` is number `part` of so many equal `parts` of the stack.
    """
    size = len(weight) if weight.ndim == 3 else 1
    count, own = size * parts, slice(part * size, (part + 1) * size)
    down, up = down.reshape(count, -1, down.shape[1])[own], up.reshape(len(up), -1, count).permute(2, 0, 1)[own]
    factors = (down.mT, up.mT) if transposed else (up, down)
    return torch.baddbmm(weight, *factors, alpha=scale).view(weight.shape)


def _pack(slots: dict[str, Tensor], again: Mapping[str, Callable[[], Tensor]], tensor: Tensor) -> Callable[[], Tensor]:
    key = next((key for key in again if base_of(tensor) is base_of(slots[key])), None)
    if key is None:
        saved = tensor.detach()
        return lambda: saved
    view = tensor.shape, tensor.stride(), tensor.storage_offset()
    return lambda: again[key]().as_strided(*view)
