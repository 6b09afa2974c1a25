"""Checkpoints in FP8 or MXFP4. Transformers' own dequantisers unpack the rows that a shard has, as it reads them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from samerun.errors import InputError
from samerun.tensors.lazy import LazyTensor

_METHODS = "fp8", "mxfp8", "mxfp4"
_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
# Only FP8 kernels use these, to quantize their inputs.
_OF_ACTIVATIONS = "activation_scale", "input_scale", "qscale_act"


def take_quantization(settings: dict[str, Any], name: str) -> dict[str, Any] | None:
    """Removes the `quantization_config` from a config's settings, and returns it."""
    found = [part.pop("quantization_config", None) for part in (settings, settings.get("text_config") or {})]
    if (quantization := next(filter(None, found), None)) and quantization.get("quant_method") not in _METHODS:
        raise InputError(
            f"{name} is quantized with {quantization.get('quant_method', 'bitsandbytes')}, and only fp8 and mxfp4 "
            "weights can be unpacked. Choose its unquantized original.",
            "task_args.model",
        )
    return quantization


def unpacked(
    stored: Mapping[str, LazyTensor], quantization: Mapping[str, Any], dtype: torch.dtype
) -> dict[str, LazyTensor]:
    """The tensors as an unquantized checkpoint would have them."""
    plain = {name: tensor for name, tensor in stored.items() if not name.endswith(_OF_ACTIVATIONS)}
    for name, packed in stored.items():
        if packed.dtype == torch.uint8 and name.endswith("_blocks"):
            scales = plain.pop(f"{name.removesuffix('_blocks')}_scales", None)
            plain[name.removesuffix("_blocks")] = _from_mxfp4(name, plain.pop(name), scales, dtype)
        elif packed.dtype in (*_FP8, torch.int8):
            module = name.removesuffix(".weight")
            keys = f"{name}_scale_inv", f"{name}_scale", f"{module}.scale", f"{module}.qscale_weight"
            scales = next((plain.pop(key) for key in keys if key in plain), None)
            plain[name] = _from_fp8(name, packed, scales, quantization.get("weight_block_size"), dtype)
    return plain


def _from_mxfp4(name: str, blocks: LazyTensor, scales: LazyTensor | None, dtype: torch.dtype) -> LazyTensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if scales is None or scales.shape != blocks.shape[:-1]:
        raise ValueError(f"{name} has no scales of the right shape.")
    experts, outputs, groups, bytes_a_group = blocks.shape

    def read(first: int, count: int) -> Tensor:
        return convert_moe_packed_tensors(blocks.read_rows(first, count), scales.read_rows(first, count), dtype=dtype)

    return LazyTensor.by_rows(read, (experts, groups * bytes_a_group * 2, outputs), dtype)


def _from_fp8(
    name: str, weight: LazyTensor, scales: LazyTensor | None, block: Sequence[int] | None, dtype: torch.dtype
) -> LazyTensor:
    if scales is None:
        raise ValueError(f"{name} is quantized, but has no scales.")
    # DeepSeek V4's experts hold two FP4 values in each int8.
    shape = (*weight.shape[:-1], weight.shape[-1] * 2) if weight.dtype == torch.int8 else weight.shape
    sizes, counts = shape[-2:], scales.shape[-2:] if len(scales.shape) > 1 else (1, 1)
    if not block or counts != tuple(math.ceil(size / side) for size, side in zip(sizes, block, strict=True)):
        block = None
        if any(size % count for size, count in zip(sizes, counts, strict=True)):
            raise ValueError(f"{name} has the shape {shape}, which its {counts} scales do not divide.")
    height, width = block or (size // count for size, count in zip(sizes, counts, strict=True))

    def read(first: int, count: int) -> Tensor:
        """Some rows of a matrix, or some matrices of a stack."""
        if len(shape) == len(scales.shape) == 2:
            top, bottom = first // height, (first + count - 1) // height
            own = _spread(scales.read_rows(top, bottom - top + 1), -2, height, first % height, count)
        elif len(shape) == 2:
            own = _spread(scales.read().view(counts), -2, height, first, count)
        else:
            is_stacked = len(scales.shape) != 2 and scales.shape[:1] == shape[:1]
            own = scales.read_rows(first, count) if is_stacked else scales.read()
            own = _spread(own.view(-1, *counts), -2, height, 0, sizes[0])
        return _dequantize(weight.read_rows(first, count), _spread(own, -1, width, 0, sizes[1]), dtype)

    return LazyTensor.by_rows(read, shape, dtype)


def _spread(scales: Tensor, dim: int, side: int, start: int, length: int) -> Tensor:
    """The scales for a range of values along `dim`, as those of blocks small enough to tile that range.

    Transformers takes all blocks to be of one size, but a shard may cut some, and the last may be smaller, as in
    DeepSeek V3. It would refuse such a weight or scale the wrong rows.
    """
    step = math.gcd(side, start, length)
    return scales.repeat_interleave(side // step, dim).narrow(dim, start // step, length // step)


def _dequantize(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(weight, scales, dtype)
