"""A frozen base in 4 bits: NormalFloat (Dettmers et al., 2023), through the kernels of bitsandbytes.

A layer keeps its codes and scales as plain parameters with a row for each output. So fsdp, checkpoints and loading
treat them like any others.
"""

import logging
import sys
from collections.abc import Collection, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samerun.tensors.lazy import LazyTensor
from samerun.tensors.meta import is_planning, placeholder
from samerun.tensors.shards import Shard
from samerun.text.attention import product_dtype

CODES, SCALES = "weight_codes", "weight_scales"
_BLOCK = 64
"""So many weights of a row share a scale."""


class Nf4Linear(nn.Module):
    def __init__(self, linear: nn.Linear, is_placeholder: bool) -> None:
        super().__init__()
        self.out_features, self.in_features = rows, columns = linear.weight.shape
        shapes = ((rows, columns // 2), torch.uint8), ((rows, columns // _BLOCK), torch.float32)
        codes, scales = (
            (placeholder(*shape) for shape in shapes) if is_placeholder else _quantize(linear.weight.detach())
        )
        self.weight_codes, self.weight_scales = nn.Parameter(codes, False), nn.Parameter(scales, False)
        self.bias = linear.bias

    @property
    def weight(self) -> Tensor:
        """For code that reads it, such as DoRA's norm. It is dequantized at each use."""
        return _dequantize(self.weight_codes, self.weight_scales, self.weight_scales.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _Product.apply(inputs.to(product_dtype(inputs)), self.weight_codes, self.weight_scales)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


class _Product(torch.autograd.Function):
    """Dequantizes the weight again in the backward pass, so that none is kept."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(codes, scales)
        return F.linear(inputs, _dequantize(codes, scales, inputs.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        codes, scales = ctx.saved_tensors
        return gradient @ _dequantize(codes, scales, gradient.dtype), None, None


def quantize(model: Any, layers: Collection[nn.Module], placeholders: set[Tensor]) -> None:
    """Those of `layers` that are frozen, and whose rows are whole blocks. `placeholders` is kept up to date."""
    for name, layer in list(model.named_modules()):
        is_frozen_linear = type(layer) is nn.Linear and layer in layers and not layer.weight.requires_grad
        if is_frozen_linear and layer.in_features % _BLOCK == 0:
            model.set_submodule(name, replaced := Nf4Linear(layer, layer.weight in placeholders or is_planning.get()))
            if layer.weight in placeholders:
                placeholders.remove(layer.weight)
                placeholders.update([replaced.weight_codes, replaced.weight_scales])


def quantized(weight: LazyTensor, key: str) -> LazyTensor:
    """The codes or the scales. A rank reads and quantizes only its own rows."""
    rows, columns = weight.shape

    def read_into(shard: Shard) -> None:
        for (first, start), box in shard.boxes():
            box.copy_(_quantize(weight.read_rows(first, len(box)))[key == SCALES][:, start : start + box.shape[1]])

    if key == CODES:
        return LazyTensor((rows, columns // 2), torch.uint8, read_into)
    return LazyTensor((rows, columns // _BLOCK), torch.float32, read_into)


def rounded(weight: Tensor) -> Tensor:
    """What a layer computes with in place of these rows of its weight."""
    return _dequantize(*_quantize(weight), torch.float32)


def dequantized(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """With a plain weight in the place of each layer's codes and scales."""

    def read(codes: LazyTensor, scales: LazyTensor) -> Tensor:
        return _dequantize(codes.read(), scales.read(), torch.float32)

    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith((CODES, SCALES))}
    for prefix in [name.removesuffix(CODES) for name in tensors if name.endswith(CODES)]:
        codes = tensors[prefix + CODES]
        shape = codes.shape[0], 2 * codes.shape[1]
        plain[f"{prefix}weight"] = LazyTensor.made_by(
            partial(read, codes, tensors[prefix + SCALES]), shape, torch.float32
        )
    return plain


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = _kernels().quantize_4bit(weight.float().contiguous(), _BLOCK, "nf4", torch.uint8)
    return codes.view(len(weight), -1), scales.view(len(weight), -1)


def _dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    shape, computed = (len(codes), 2 * codes.shape[1]), torch.float32 if dtype == torch.float64 else dtype
    weight = _kernels().dequantize_4bit(codes.view(-1, 1), scales.float().view(-1), _BLOCK, "nf4", shape, computed)
    return weight.view(shape).to(dtype)


def import_bitsandbytes() -> None:
    """If it is installed. On a CPU it would fetch a kernel from the hub as it is imported, which is remote code."""
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    kernels, quiet = sys.modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"], was_quiet, quiet.disabled = cast(Any, None), quiet.disabled, True
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
        quiet.disabled = was_quiet


def _kernels() -> Any:
    import_bitsandbytes()
    return torch.ops.bitsandbytes
