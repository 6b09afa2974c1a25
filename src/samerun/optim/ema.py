"""An exponential moving average of the trainable parameters and the buffers, split like the weights."""

from collections.abc import Collection

import torch
from torch import Tensor

from samerun.config import recipe
from samerun.errors import InputError
from samerun.optim.averaging import Averaging, Source


class Ema:
    """average += (1 - decay) * (weights - average), after every step that was not skipped."""

    def __init__(self, settings: recipe.Ema, source: Source, frozen: Collection[str]) -> None:
        self._settings, self._source, self._device = settings, source, _device(settings.device)
        self.shards = {
            name: shard.like(shard.local.detach().to(self._device, copy=True))
            for name, shard in source.shards().items()
            if name not in frozen
        }
        self._averaging = Averaging({name: shard.local for name, shard in self.shards.items()})

    def update(self, step: int, skipped: Tensor) -> None:
        decay = self._settings.decay
        if self._settings.warmup:
            decay = min(decay, 1 - step ** (-2 / 3))
        weights = {name: shard.local for name, shard in self._source.shards().items()}
        self._copy_reshaped()
        self._averaging.update({name: shard.local for name, shard in self.shards.items()}, weights, decay, skipped)

    @torch.no_grad()
    def settle(self) -> None:
        """All ranks call it before the average is used."""
        live = self._source.shards()
        for norm in self._source.spectral_norms:
            weight = self._source.gather(norm.weight, (live | self.shards).get(norm.weight))
            if norm.left in self.shards:
                for name, vector in norm.vectors(weight, live[norm.left].local).items():
                    self.shards[name].local.copy_(vector)

    @torch.no_grad()
    def restart(self) -> None:
        self._copy_reshaped()
        weights = self._source.shards()
        for name, shard in self.shards.items():
            shard.local.copy_(weights[name].local)

    def swap(self) -> None:
        """Exchange the average with the weights, one tensor at a time to need no room for a third copy.

        It goes through `data`, so that a graph which has saved the weights still serves once they are back.
        """
        weights = self._source.shards()
        for name, shard in self.shards.items():
            live = weights[name].local.data
            kept = live.clone()
            live.copy_(shard.local)
            shard.local.copy_(kept)
        torch.clear_autocast_cache()

    def _copy_reshaped(self) -> None:
        if names := self._source.reshaped:
            self._averaging.leave_out(names)
            self.shards = {name: shard for name, shard in self.shards.items() if name not in names} | {
                name: shard.like(shard.local.detach().to(self._device, copy=True))
                for name, shard in self._source.shards().items()
                if name in names
            }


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
