"""Runs a collective on many tensors as on a few large ones, since each call has a cost of its own."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

_BUCKET_VALUES = 2**24
"""Bounds the memory that an exchange needs."""


@torch.no_grad()
def in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    """`collective` changes a flat tensor in place."""
    for bucket in buckets(tensors):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            collective(bucket[0].view(-1))
        else:
            collective(flat := flatten(bucket))
            copy_back(flat, bucket)


def buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Each has tensors of one type and device."""
    filling: dict[object, list[Tensor]] = defaultdict(list)
    filled: dict[object, int] = defaultdict(int)
    for tensor in tensors:
        if tensor.numel() >= _BUCKET_VALUES:
            yield [tensor]
            continue
        kind = tensor.dtype, tensor.device
        filling[kind].append(tensor)
        filled[kind] += tensor.numel()
        if filled[kind] >= _BUCKET_VALUES:
            del filled[kind]
            yield filling.pop(kind)
    yield from filling.values()


def flatten(bucket: Sequence[Tensor], multiple_of: int = 1) -> Tensor:
    """A copy, padded with zeros to a length that is `multiple_of`."""
    padding = -sum(tensor.numel() for tensor in bucket) % multiple_of
    return torch.cat([*(tensor.reshape(-1) for tensor in bucket), bucket[0].new_zeros(padding)])


def copy_back(flat: Tensor, bucket: list[Tensor]) -> None:
    """Views of `flat` would not do, as some kernels sum in another order when a tensor is aligned differently."""
    sizes = [tensor.numel() for tensor in bucket]
    chunks = flat[: sum(sizes)].split(sizes)
    torch._foreach_copy_(bucket, [chunk.view_as(tensor) for chunk, tensor in zip(chunks, bucket, strict=True)])
