"""Checkpoints in FP8 or MXFP4. Transformers' own dequantisers unpack them, so that a run sees a plain model."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from samerun.errors import InputError
from samerun.tensors.lazy import LazyTensor

_METHODS = "fp8", "mxfp8", "mxfp4"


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


def dequantizer(quantization: Mapping[str, Any]) -> Any:
    from transformers.quantizers import AutoHfQuantizer

    return AutoHfQuantizer.from_config({**quantization, "dequantize": True}, pre_quantized=True)


def with_even_blocks(stored: Mapping[str, LazyTensor], quantization: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """Repeats the scales of each FP8 weight whose last block is smaller than the others, as DeepSeek V3 has them.

    Transformers takes all blocks to be of one size. It would refuse such a weight, or scale the wrong rows.
    """
    block, even = quantization.get("weight_block_size"), dict(stored)
    for name, scales in stored.items() if block else ():
        if not (name.endswith("_scale_inv") and (weight := stored.get(name.removesuffix("_scale_inv")))):
            continue
        sizes = weight.shape[-2:]
        counts = tuple(math.ceil(size / side) for size, side in zip(sizes, block, strict=False))
        finer = tuple(size // math.gcd(size, side) for size, side in zip(sizes, block, strict=False))
        if scales.shape[-2:] == counts != finer:
            repeated = partial(_repeated, scales, sizes, block)
            even[name] = LazyTensor.made_by(repeated, scales.shape[:-2] + finer, scales.dtype)
    return even


def _repeated(stored: LazyTensor, sizes: Sequence[int], block: Sequence[int]) -> Tensor:
    scales = stored.read()
    for dim, size, side in zip((-2, -1), sizes, block, strict=True):
        step = math.gcd(size, side)
        scales = scales.repeat_interleave(side // step, dim).narrow(dim, 0, size // step)
    return scales
