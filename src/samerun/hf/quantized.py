"""Checkpoints in FP8 or MXFP4. Transformers' own dequantisers unpack each weight as it is read."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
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

    def read() -> Tensor:
        whole = torch.empty(experts, groups * bytes_a_group * 2, outputs, dtype=dtype, device="cpu")
        for expert in range(experts):  # all at once would take several times their size
            whole[expert] = convert_moe_packed_tensors(*(t.read_rows(expert, 1) for t in (blocks, scales)), dtype=dtype)
        return whole

    return LazyTensor.made_by(read, (experts, groups * bytes_a_group * 2, outputs), dtype)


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
    return LazyTensor.made_by(partial(_read_fp8, weight, scales, sizes, block, dtype), shape, dtype)


def _read_fp8(
    weight: LazyTensor, stored_scales: LazyTensor, sizes: Sequence[int], block: Sequence[int] | None, dtype: torch.dtype
) -> Tensor:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    scales = stored_scales.read()
    # Transformers takes all blocks to be of one size, but the last may be smaller, as in DeepSeek V3. It would refuse
    # such a weight or scale the wrong rows, so it gets the scales of smaller blocks that do divide the weight.
    for dim, size, side in zip((-2, -1), sizes, block, strict=True) if block and scales.ndim > 1 else ():
        step = math.gcd(size, side)
        scales = scales.repeat_interleave(side // step, dim).narrow(dim, 0, size // step)
    return Fp8Dequantize(None)._dequantize_one(weight.read(), scales, dtype)
