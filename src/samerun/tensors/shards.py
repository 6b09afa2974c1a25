"""The part of a logical tensor that one rank holds, on any layout."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

Box = tuple[tuple[int, ...], Tensor]
"""An offset in the whole tensor, and a view of the values from there."""


@dataclass(frozen=True)
class Shard:
    local: Tensor
    shape: tuple[int, ...]
    """Of the whole tensor."""
    offset: tuple[int, ...] | int
    """Where `local` starts. An int means that `local` is a contiguous range of the flattened tensor."""
    copy: int = 0
    copies: int = 1
    """`copies` ranks of a `ddp` replica hold these same values, and this rank is number `copy` among them."""

    @classmethod
    def whole(cls, tensor: Tensor, copy: int = 0, copies: int = 1) -> "Shard":
        return cls(tensor, tuple(tensor.shape), (0,) * tensor.ndim, copy, copies)

    @property
    def is_whole(self) -> bool:
        return self.local.shape == self.shape

    @property
    def holds_origin(self) -> bool:
        return self.is_whole or any(not any(offset) for offset, _ in self.boxes())

    def like(self, tensor: Tensor) -> "Shard":
        """Another tensor that is split in the same way."""
        return replace(self, local=tensor)

    def boxes(self) -> list[Box]:
        local = self.local.detach()
        if not local.numel():
            return []
        if isinstance(self.offset, int):
            return list(_boxes_of_range(local, self.offset, self.shape))
        return [(self.offset, local)]

    def fill_from(self, whole: Tensor) -> None:
        for offset, values in self.boxes():
            values.copy_(whole[region(offset, values.shape)])


def is_split(tensor: object) -> bool:
    """Whether it is a DTensor, without the slow import."""
    return hasattr(tensor, "device_mesh")


def whole_of(tensor: Any) -> Tensor:
    """A DTensor's whole value, which all its ranks must ask for together, or else the tensor itself."""
    return tensor.full_tensor() if is_split(tensor) else tensor


def region(offset: tuple[int, ...], sizes: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offset, sizes, strict=True))


def _boxes_of_range(values: Tensor, start: int, shape: tuple[int, ...]) -> Iterator[Box]:
    """Cut a flat range into the end of a row, whole rows, and the start of a row."""
    if not shape:
        yield (), values.view(())
        return
    row_size = math.prod(shape[1:])
    while len(values):
        row, within = divmod(start, row_size)
        if within == 0 and len(values) >= row_size:
            taken = len(values) // row_size * row_size
            yield (row, *(0 for _ in shape[1:])), values[:taken].view(-1, *shape[1:])
        else:
            taken = min(len(values), row_size - within)
            for offset, box in _boxes_of_range(values[:taken], within, shape[1:]):
                yield (row, *offset), box.unsqueeze(0)
        values, start = values[taken:], start + taken
