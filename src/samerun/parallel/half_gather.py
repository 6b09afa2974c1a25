"""Halves the traffic of a block's all-gather under autocast, with the same bits as before.

A weight that the block uses only through autocast's cast can be cast before it is sent. It arrives in fp32 again,
rounded, so FSDP, the gradients and compiled code see no difference. The other weights, such as norms, travel whole.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samerun.internals.compat import all_gather_flat

_ALIGNED_BYTES = 16


class HalfGather:
    """For `set_custom_all_gather`. FSDP gives it one flat tensor, with this rank's shards one after another."""

    def __init__(self, shards: Sequence[tuple[int, bool]], dtype: torch.dtype, applies: Callable[[], bool]) -> None:
        """`shards` has each one's number of values, and whether it may travel in `dtype`."""
        self._applies, self._sizes = applies, [size for size, _ in shards]
        self._dtypes = [dtype if is_cast else torch.float32 for _, is_cast in shards]
        lengths = [size * dtype.itemsize for size, dtype in zip(self._sizes, self._dtypes, strict=True)]
        *starts, self._bytes = itertools.accumulate((n + -n % _ALIGNED_BYTES for n in lengths), initial=0)
        self._places = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        if input_tensor.dtype != torch.float32 or not self._applies():  # weights of several types come as bytes
            return all_gather_flat(output_tensor, input_tensor, group, async_op)
        everyone = input_tensor.new_empty(group.size(), self._bytes, dtype=torch.uint8)
        mine = everyone[group.rank()]
        for target, shard in zip(self._shards_in(mine), input_tensor.split(self._sizes), strict=True):
            target.copy_(shard)
        all_gather_flat(everyone.view(-1), mine, group, async_op=False)  # on a GPU, only FSDP's own stream waits
        targets = output_tensor.view(group.size(), -1).split(self._sizes, dim=1)
        for target, shards in zip(targets, self._shards_in(everyone), strict=True):
            target.copy_(shards)
        return None

    def _shards_in(self, data: Tensor) -> list[Tensor]:
        return [data[..., place].view(dtype) for place, dtype in zip(self._places, self._dtypes, strict=True)]
