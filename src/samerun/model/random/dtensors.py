"""Random numbers for a DTensor are generated whole, as in one process, and each rank keeps its shard.

On a GPU, DTensor itself would first broadcast rank 0's generator to all ranks. That gives data ranks the same dropout
masks, and hangs a pipeline, as not all stages reach the broadcast. On a CPU it would give each shard the same numbers.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from samerun.internals.core import tree_map_only
from samerun.internals.dispatcher import handling_dtensor_operators

_FILLING = "bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"
_MAKING = "bernoulli", "rand_like", "randint_like", "randn_like"


def whole_dtensor_rng() -> AbstractContextManager[None]:
    return handling_dtensor_operators(_handlers())


@cache
def _handlers() -> dict[Any, Callable[..., Any]]:
    packets = [getattr(torch.ops.aten, name) for name in (*_FILLING, *_MAKING)]
    operators = [getattr(packet, form) for packet in packets for form in packet.overloads() if "out" not in form]
    return dict.fromkeys(operators, _generate) | {torch.ops.aten.native_dropout.default: _dropout}


def _generate(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    from torch.distributed.tensor import DTensor

    like, *others = args
    whole = like.full_tensor() if operator is torch.ops.aten.bernoulli.default else _whole_like(like)
    part = _part_for(like, operator(whole, *tree_map_only(DTensor, DTensor.full_tensor, others), **kwargs))
    return like.copy_(part) if operator.overloadpacket.__name__ in _FILLING else part


def _dropout(operator: Any, args: tuple[Any, ...], _kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    values, rate, is_training = args
    mask = _part_for(values, operator(_whole_like(values), rate, is_training)[1])
    return values * mask * (1 / (1 - rate) if rate < 1 and is_training is not False else 1), mask


def _whole_like(like: Any) -> Tensor:
    """With the same strides, since a kernel generates random numbers in memory order."""
    form = torch.empty_like(torch.empty_strided(like.shape, like.stride(), device="meta"))
    return torch.empty_strided(form.shape, form.stride(), dtype=like.dtype, device=like.device)


def _part_for(like: Any, whole: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate

    mesh, placements = like.device_mesh, [Replicate() if each.is_partial() else each for each in like.placements]
    return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, placements)
