"""The few numbers that a step computes from its tensors: totals, counts, the norm, whether to skip.

On an accelerator they are tensors, which avoids GPU syncs. On a CPU they are Python floats and bools, since
a tensor operation costs far more. Operators and the functions here take both kinds, so a formula is written once.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

Scalar: TypeAlias = Any
"""A float or a bool, or a tensor of one float64 or bool. As a union it would allow no operator."""
_ZEROS = {dtype: torch.zeros((), dtype=dtype, device="cpu") for dtype in (torch.bool, torch.float32)}
"""For the flags of a step that is not skipped, which are only read."""


@cache  # reading `device.type` takes microseconds, and a step asks often
def are_plain(device: torch.device) -> bool:
    return device.type == "cpu"


def on(device: torch.device, value: Scalar) -> Scalar:
    """A number as the kind of scalar that this device has."""
    if are_plain(device):
        return value.item() if isinstance(value, Tensor) else float(value)
    if isinstance(value, Tensor):
        return value.detach().to(device, non_blocking=True)
    return torch.full((), value, dtype=torch.float64, device=device)  # needs no copy from the host


def divide(dividend: Scalar, divisor: Scalar) -> Scalar:
    """Gives infinity or NaN for a divisor of zero, as tensors do."""
    return dividend / divisor if isinstance(divisor, Tensor) or divisor else dividend * math.inf


def at_least(value: Scalar, floor: float) -> Scalar:
    return value.clamp(min=floor) if isinstance(value, Tensor) else max(value, floor)


def negate(flag: Scalar) -> Scalar:
    return ~flag if isinstance(flag, Tensor) else not flag


def to_tensor(value: Scalar, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(dtype)
    if value is False and dtype in _ZEROS:
        return _ZEROS[dtype]
    if dtype.is_floating_point and abs(value) > torch.finfo(dtype).max:
        value *= math.inf  # as converting a tensor would give, where making one raises
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")


def read(values: Sequence[Scalar]) -> list[float]:
    """All on the host, in one copy."""
    if not isinstance(values[0], Tensor):
        return [float(value) for value in values]
    # With offloading, the update's scalars are plain though the loss is on the device.
    tensors = [value if isinstance(value, Tensor) else to_tensor(value, torch.float64) for value in values]
    return torch.stack([tensor.to(values[0].device) for tensor in tensors]).tolist()


class AsTensors(Mapping[str, Tensor]):
    """Scalars by name, of which only those that are looked up become tensors, each time new ones."""

    def __init__(self, values: Mapping[str, Scalar], device: torch.device) -> None:
        self._values, self._device = values, device

    def __getitem__(self, name: str) -> Tensor:
        value = self._values[name]
        if isinstance(value, Tensor):
            return value.clone()  # the log has yet to read it
        return torch.scalar_tensor(
            value, dtype=torch.bool if type(value) is bool else torch.float64, device=self._device
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(dict(self))
