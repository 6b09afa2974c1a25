"""`update_norm`: the norm of what a step does to the weights, found from a copy of them.

A large model has no room for a whole copy. PyTorch's fused optimizers treat each tensor by itself, so they are stepped
bucket by bucket, with a copy of one bucket at a time. For any other, the copy waits on the host if the GPU is full.
"""

from collections.abc import Callable, Mapping
from functools import reduce

import torch
from torch import Tensor

from samerun.device import memory
from samerun.optim.trainable import Trainable
from samerun.tensors.shards import Shard

_BUCKET_VALUES = 2**22


class _Bucket:
    def __init__(self, keeps_views: bool) -> None:
        self.tensors: list[Tensor] = []
        self._keeps_views = keeps_views
        self._views: list[Tensor] = []
        """For a small model, making these takes longer than the arithmetic."""

    def copy(self) -> Tensor:
        return torch.cat(self._flat())

    def squared_change(self, copy: Tensor) -> Tensor:
        change = copy.sub_(self.copy() if len(self.tensors) > 1 else self._flat()[0])
        squares = (torch.view_as_real(change) if change.is_complex() else change).square_()
        # In float64, so that it hardly matters how a layout groups the tensors. Each cast copies one part.
        return reduce(torch.add, (part.sum(dtype=torch.float64) for part in squares.split(_BUCKET_VALUES)))

    def _flat(self) -> list[Tensor]:
        views = self._views
        # A hook may have replaced a tensor's `data`, and one that is not contiguous has no flat view.
        if [*map(Tensor.data_ptr, views)] != [*map(Tensor.data_ptr, self.tensors)]:
            views = [tensor.detach().ravel() for tensor in self.tensors]
            self._views = views if self._keeps_views else []
        return views


class UpdateNorm:
    def __init__(
        self, trainable: Trainable, stepped: Mapping[str, Shard], sum_over_ranks: Callable[[Tensor], Tensor]
    ) -> None:
        is_split = trainable.split != "nothing"
        self._sum_over_ranks, self._device = sum_over_ranks if is_split else None, trainable.device
        self._tensors = [shard.local for shard in stepped.values()]
        self._is_large = sum(tensor.numel() for tensor in self._tensors) > _BUCKET_VALUES
        self._places = len(trainable.shapes)
        self._buckets: dict[int, _Bucket] = {}
        """By the place of their first tensor in the model. Under `exact` each has one, which fixes the sum's order."""
        room = 0
        for place, name in enumerate(trainable.shapes):
            if (shard := stepped.get(name)) and not (is_split and shard.copy):
                if trainable.is_exact or shard.local.numel() >= room:
                    bucket = self._buckets[place] = _Bucket(keeps_views=not self._is_large)
                    room = _BUCKET_VALUES
                bucket.tensors.append(shard.local)
                room -= shard.local.numel()

    def of(self, step: Callable[[], object], may_repeat: bool) -> Tensor:
        """Take the optimizer's step. With `may_repeat`, it may be taken for a few of the gradients at a time."""
        squares = self._step_by_bucket(step) if self._is_large and may_repeat else self._step_at_once(step)
        if len(squares) == 1 and not self._sum_over_ranks:
            return squares.popitem()[1].sqrt()
        row = torch.zeros(self._places, dtype=torch.float64, device=self._device)
        for place, square in squares.items():
            row[place] = square
        return (self._sum_over_ranks(row) if self._sum_over_ranks else row).sum().sqrt()

    def _step_at_once(self, step: Callable[[], object]) -> dict[int, Tensor]:
        device = "cpu" if self._is_large and not self._has_room() else self._device
        copies = {place: bucket.copy().to(device) for place, bucket in self._buckets.items()}
        step()
        return {place: self._buckets[place].squared_change(copy.to(self._device)) for place, copy in copies.items()}

    def _step_by_bucket(self, step: Callable[[], object]) -> dict[int, Tensor]:
        gradients = {tensor: tensor.grad for tensor in self._tensors}
        waiting, squares = dict(gradients), {}

        def step_only(tensors: list[Tensor]) -> None:
            for tensor in tensors:
                tensor.grad = waiting.pop(tensor)
            step()
            for tensor in tensors:
                tensor.grad = None

        for tensor in gradients:
            tensor.grad = None
        for place, bucket in self._buckets.items():
            copy = bucket.copy()
            step_only(bucket.tensors)
            squares[place] = bucket.squared_change(copy)
            del copy
        step_only([*waiting])  # those that another rank counts
        for tensor, gradient in gradients.items():
            tensor.grad = gradient
        return squares

    def _has_room(self) -> bool:
        """Whether the freed activations have left room for the copy, and as much for the optimizer's own use."""
        if self._device.type != "cuda":
            return True
        freed = memory.peak_bytes(self._device) - torch.cuda.memory_allocated(self._device)
        return freed > 2 * sum(tensor.nbytes for tensor in self._tensors)
