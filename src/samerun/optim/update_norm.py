"""`update_norm`: the norm of what a step does to the weights, found from a copy of them.

A large model has no room for a whole copy. PyTorch's fused optimizers treat each tensor by itself, so they are stepped
bucket by bucket, with a copy of one bucket at a time. For any other, the copy waits on the host if the GPU is full.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from samerun.device import memory
from samerun.optim.trainable import Trainable
from samerun.tensors.shards import Shard

_BUCKET_VALUES = 2**22


class UpdateNorm:
    def __init__(
        self, trainable: Trainable, stepped: Mapping[str, Shard], sum_over_ranks: Callable[[Tensor], Tensor]
    ) -> None:
        is_split = trainable.split != "nothing"
        self._sum_over_ranks, self._device = sum_over_ranks if is_split else None, trainable.device
        self._tensors = [shard.local for shard in stepped.values()]
        self._is_large = sum(tensor.numel() for tensor in self._tensors) > _BUCKET_VALUES
        self._places = len(trainable.shapes)
        self._buckets: dict[int, list[Tensor]] = {}
        """By the place of their first tensor in the model. Under `exact` each has one, which fixes the sum's order."""
        bucket, room = [], 0
        for place, name in enumerate(trainable.shapes):
            if (shard := stepped.get(name)) and not (is_split and shard.copy):
                if trainable.is_exact or shard.local.numel() >= room:
                    bucket, room = self._buckets.setdefault(place, []), _BUCKET_VALUES
                bucket.append(shard.local)
                room -= shard.local.numel()

    def of(self, step: Callable[[], object], may_repeat: bool) -> Tensor:
        """Take the optimizer's step. With `may_repeat`, it may be taken for a few of the gradients at a time."""
        squares = torch.zeros(self._places, dtype=torch.float64, device=self._device)
        if self._is_large and may_repeat:
            self._step_by_bucket(step, squares)
        else:
            place_of_copy = "cpu" if self._is_large and not self._has_room() else self._device
            before = {place: _flat(bucket).to(place_of_copy) for place, bucket in self._buckets.items()}
            step()
            for place, bucket in self._buckets.items():
                squares[place] = _squared_change(before.pop(place).to(self._device), bucket)
        return (self._sum_over_ranks(squares) if self._sum_over_ranks else squares).sum().sqrt()

    def _step_by_bucket(self, step: Callable[[], object], squares: Tensor) -> None:
        gradients = {tensor: tensor.grad for tensor in self._tensors}
        waiting = dict(gradients)

        def step_only(tensors: list[Tensor]) -> None:
            for tensor in tensors:
                tensor.grad = waiting.pop(tensor)
            step()
            for tensor in tensors:
                tensor.grad = None

        for tensor in gradients:
            tensor.grad = None
        for place, bucket in self._buckets.items():
            before = _flat(bucket)
            step_only(bucket)
            squares[place] = _squared_change(before, bucket)
            del before
        step_only([*waiting])  # those that another rank counts
        for tensor, gradient in gradients.items():
            tensor.grad = gradient

    def _has_room(self) -> bool:
        """Whether the freed activations have left room for the copy, and as much for the optimizer's own use."""
        if self._device.type != "cuda":
            return True
        freed = memory.peak_bytes(self._device) - torch.cuda.memory_allocated(self._device)
        return freed > 2 * sum(tensor.nbytes for tensor in self._tensors)


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.ravel() for tensor in tensors])


def _squared_change(before: Tensor, bucket: list[Tensor]) -> Tensor:
    change = before.sub_(_flat(bucket) if len(bucket) > 1 else bucket[0].ravel())
    # On a CPU, `sum` is far more accurate than `norm`.
    return (torch.view_as_real(change) if change.is_complex() else change).square_().sum()
