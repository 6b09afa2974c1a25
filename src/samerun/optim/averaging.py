"""One update of a moving average, which the EMA and teachers share."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from samerun.optim.spectral import SpectralNorm
from samerun.tensors.shards import Shard


class Source(Protocol):
    """A model's weights and buffers by name."""

    @property
    def reshaped(self) -> Collection[str]:
        """The buffers that have changed their shape. They cannot be averaged."""

    @property
    def spectral_norms(self) -> Sequence[SpectralNorm]: ...

    def shards(self) -> dict[str, Shard]: ...

    def gather(self, name: str, shard: Shard | None) -> Tensor: ...


class Averaging:
    def __init__(self, averages: Mapping[str, Tensor]) -> None:
        # Integers are copied, and so is a buffer such as a mask of -inf, which arithmetic would make NaN.
        self._averaged: dict[tuple[torch.device, torch.dtype], list[str]] = {}
        self._copied: list[str] = []
        for name, tensor in averages.items():
            if (tensor.is_floating_point() or tensor.is_complex()) and tensor.isfinite().all():
                self._averaged.setdefault((tensor.device, tensor.dtype), []).append(name)
            else:
                self._copied.append(name)

    def leave_out(self, left_out: Collection[str]) -> None:
        for names in (self._copied, *self._averaged.values()):
            names[:] = [name for name in names if name not in left_out]

    @torch.no_grad()
    def update(
        self, averages: Mapping[str, Tensor], weights: Mapping[str, Tensor], decay: float, skipped: Tensor
    ) -> None:
        for (device, dtype), names in self._averaged.items():
            if not names:
                continue
            ours, targets = [averages[n] for n in names], [_like(averages[n], weights[n]) for n in names]
            if dtype in (torch.float32, torch.float64) and device.type in ("cpu", "cuda"):
                _lerp_unless(skipped.to(device, torch.float32), ours, targets, 1 - decay)
            else:  # a step size of zero skips without asking the device whether to
                torch._foreach_lerp_(ours, targets, [(~skipped).to(device, dtype) * (1 - decay)] * len(names))
        if self._copied:
            torch._foreach_copy_([averages[name] for name in self._copied], [weights[name] for name in self._copied])


def _lerp_unless(skipped: Tensor, averages: list[Tensor], targets: list[Tensor], step_size: float) -> None:
    """In one kernel, where `_foreach_lerp_` with a step size on the device takes one a tensor.

    Fused SGD that maximises, with a weight decay of 1, computes average -= lr * (average - gradient), and can skip.
    """
    sgd(
        averages,
        targets,
        [None] * len(averages),
        fused=True,
        found_inf=skipped,
        lr=step_size,
        maximize=True,
        weight_decay=1.0,
        momentum=0.0,
        dampening=0.0,
        nesterov=False,
    )


def _like(average: Tensor, weight: Tensor) -> Tensor:
    """A fused kernel pairs values by their place in memory."""
    is_alike = weight.device == average.device and weight.stride() == average.stride()
    is_alike = is_alike and weight.dtype == average.dtype
    return weight if is_alike else torch.empty_like(average).copy_(weight)
