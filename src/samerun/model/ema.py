"""Exponential moving averages of weights, sharded as the weights are: `ema`, and the update that teachers share."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from samerun.config import recipe
from samerun.errors import InputError
from samerun.model.weights import Weights
from samerun.tensors.shards import Shard


class Ema:
    """Of trainable parameters and buffers: average += (1 - decay) * (weights - average), unless a step is skipped."""

    def __init__(self, settings: recipe.Ema, weights: Weights) -> None:
        self._settings, self._weights, self._device = settings, weights, _device(settings.device)
        self.shards = self._copies(weights.shards().keys() - weights.catalog.frozen)
        self._averaging = Averaging({name: shard.local for name, shard in self.shards.items()})

    def update(self, step: int, skipped: Tensor) -> None:
        decay = self._settings.decay
        if self._settings.warmup:
            decay = min(decay, 1 - step ** (-2 / 3))
        weights = {name: shard.local for name, shard in self._weights.shards().items()}
        self._copy_reshaped()
        self._averaging.update({name: shard.local for name, shard in self.shards.items()}, weights, decay, skipped)

    @torch.no_grad()
    def settle(self) -> None:
        """Give the spectral norms the average's own singular vectors. All ranks call it before the average is used."""
        live = self._weights.shards()
        for norm in self._weights.catalog.spectral_norms:
            weight = self._weights.gather(norm.weight, (live | self.shards).get(norm.weight))
            if norm.left in self.shards:
                for name, vector in norm.vectors(weight, live[norm.left].local).items():
                    self.shards[name].local.copy_(vector)

    @torch.no_grad()
    def restart(self) -> None:
        self._copy_reshaped()
        weights = self._weights.shards()
        for name, shard in self.shards.items():
            shard.local.copy_(weights[name].local)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Put the average in the model's place for a while."""
        self.settle()
        with self._weights.swapped_with(self.shards):
            yield

    @contextmanager
    def replaced(self, shards: dict[str, Shard]) -> Iterator[None]:
        """Let another average, such as a checkpoint's, stand for this one for a while."""
        own, self.shards = self.shards, shards
        try:
            yield
        finally:
            self.shards = own

    def _copy_reshaped(self) -> None:
        if names := self._weights.reshaped:
            self._averaging.leave_out(names)
            self.shards = {name: shard for name, shard in self.shards.items() if name not in names}
            self.shards |= self._copies(names)

    def _copies(self, names: Collection[str]) -> dict[str, Shard]:
        live = {name: shard for name, shard in self._weights.shards().items() if name in names}
        return {name: shard.like(shard.local.detach().to(self._device, copy=True)) for name, shard in live.items()}


def _device(name: str | None) -> torch.device | None:
    if name is None:
        return None
    try:
        return torch.zeros(1, device=name).add(1).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(
            f"ema.device is {name!r}, which is no device of this machine. Use cpu, or leave it out.",
            "ema.device",
        ) from None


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
