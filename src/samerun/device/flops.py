"""Counts the floating-point operations of a step while it really runs, compiled or not.

It counts the model's work, as the PaLM paper defines it for MFU: matrix products, convolutions and attention, forward
and backward, without what is recomputed. Causal attention counts as its whole square, as torchtitan's and PyTorch's
own counts do. PyTorch's `FlopCounterMode` would turn `compile` off, and counts recomputation.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor

from samerun.internals.core import TorchDispatchMode, is_backward, saved_tensor_hook

_PEAK_TERAFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "A40": 150,
    "A10": 125,
    "L4": 121,
    "T4": 65,
}
"""For dense 16-bit matmuls, from NVIDIA's data sheets. The first entry whose words are in the GPU's name applies."""

_ACTIVE: ContextVar["FlopCounter | None"] = ContextVar("flop counter", default=None)


def peak_flops(gpu_name: str) -> float | None:
    words = set(gpu_name.replace("-", " ").split())
    known = (peak * 1e12 for name, peak in _PEAK_TERAFLOPS.items() if words.issuperset(name.split()))
    return None if "MIG" in words else next(known, None)


def add_attention(pairs: Callable[[], float], width: int) -> None:
    """Count attention whose kernel cannot be seen. It has `pairs()` scores, for heads that are `width` wide in all."""
    if not torch.compiler.is_compiling() and (counter := _ACTIVE.get()) and not is_backward():
        counter.unsplit += 4 * pairs() * width * (3 if torch.is_grad_enabled() else 1)


class FlopCounter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.unsplit = 0.0
        """FLOPs of the whole model, since DTensor reports a matmul at its global size."""
        self.local = 0.0
        """FLOPs of attention kernels, which under tp see only this rank's heads."""

    def __enter__(self) -> Self:
        self._token = _ACTIVE.set(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _ACTIVE.reset(self._token)
        super().__exit__(*error)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code still runs compiled, and the matmuls that it leaves to PyTorch's kernels are counted."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.__name__.partition(".")[0].strip("_")
        is_attention = name.startswith("scaled_dot_product") and "math" not in name
        if (name in _FORMULAS or is_attention) and _is_work(args[0]):
            if is_attention:
                self.local += _attention(*args[1:3]) * 2 if "backward" in name else _attention(*args[:2])
            else:
                self.unsplit += _FORMULAS[name](result, *args)
        return result


def _is_work(operand: Tensor) -> bool:
    is_recomputed = is_backward() and (torch.is_grad_enabled() or bool(saved_tensor_hook()))
    return not (is_recomputed or operand.is_nested or operand.is_meta or torch.compiler.is_compiling())


def _product(result: Tensor, left: Tensor, *_: Any) -> float:
    return 2 * result.numel() * left.shape[-1]


def _added_product(result: Tensor, _summand: Tensor, left: Tensor, *_: Any) -> float:
    return _product(result, left)


def _grouped_product(result: Tensor, left: Tensor, right: Tensor, *_: Any) -> float:
    shares_inner = left.ndim == right.ndim == 2  # each group then sums over a part of it
    return _product(result, left) / (len(result) if shares_inner else 1)


def _convolution(result: Tensor, image: Tensor, weight: Tensor, *options: Any) -> float:
    is_transposed = options[4]
    return 2 * (image if is_transposed else result).numel() * math.prod(weight.shape[1:])


def _convolution_backward(_result: Any, gradient: Tensor, image: Tensor, weight: Tensor, *options: Any) -> float:
    return _convolution(gradient, image, weight, *options) * sum(options[-1][:2])


def _attention(query: Tensor, key: Tensor) -> float:
    return 4 * query.numel() * key.shape[-2]


_FORMULAS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("mm", "bmm", "scaled_mm"), _product),
    **dict.fromkeys(("addmm", "baddbmm"), _added_product),
    "grouped_mm": _grouped_product,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
