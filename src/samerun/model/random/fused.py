"""Fused kernels that draw their own dropout masks. Under `randomness: sample` the unfused ones run in their place."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from samerun.internals.dispatcher import composite_kernel, replacing_kernel
from samerun.model.forwards import Forward, Forwards

_DROPOUT_PLACE = 4


def unfused_attention_dropout(device: torch.device) -> AbstractContextManager[object]:
    attention = torch.ops.aten.scaled_dot_product_attention.default
    choose_and_run = composite_kernel(attention)

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        if not (len(args) > _DROPOUT_PLACE and args[_DROPOUT_PLACE]):
            return choose_and_run(*args, **kwargs)
        with sdpa_kernel(SDPBackend.MATH):
            return choose_and_run(*args, **kwargs)

    return replacing_kernel(attention, f"Autograd{device.type.upper()}", kernel)


def has_recurrent_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and module.dropout > 0 and module.num_layers > 1


def unfuse_recurrent_dropout(model: nn.Module, forwards: Forwards) -> None:
    for module in filter(has_recurrent_dropout, model.modules()):
        forwards.wrap(module, partial(_without_cudnn, module))


def _without_cudnn(module: nn.Module, forward: Forward) -> Forward:
    def unfused_forward(*args: Any, **kwargs: Any) -> Any:
        was_enabled = torch.backends.cudnn.enabled
        torch.backends.cudnn.enabled = was_enabled and not module.training
        try:
            return forward(*args, **kwargs)
        finally:
            torch.backends.cudnn.enabled = was_enabled

    return unfused_forward
