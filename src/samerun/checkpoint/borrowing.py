"""Gives a model that is training a checkpoint's state for a while, and then its own back, bit for bit."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.state import ATTRIBUTES, AttributesState
from samerun.model.catalog import modules_with_extra_state
from samerun.model.ema import Ema
from samerun.model.weights import Weights
from samerun.tensors.lazy import LazyTensor
from samerun.tensors.shards import Shard


@dataclass(frozen=True)
class Borrowed:
    """This rank's part of what `samerun eval` would load. It is read first, so that a failure changes nothing."""

    shards: dict[str, Shard]
    averages: dict[str, Shard]
    reshaped: dict[str, Tensor | None]
    """The buffers whose shapes may differ from the checkpoint's, so that they cannot be overwritten."""
    extra: dict[str, Any]
    attributes: dict[str, Any]

    @classmethod
    def read(cls, checkpoint: Checkpoint, weights: Weights, ema: Ema | None, attributes: AttributesState) -> Self:
        saved, state = checkpoint.weights(ema=False), checkpoint.manifest["state"]
        averaged = checkpoint.weights(ema=bool(checkpoint.shapes("ema/")))  # a resume may have added the EMA since
        names, device = weights.reshaped & weights.buffers.values().keys(), weights.replica.device

        def on_host(shards: Mapping[str, Shard], tensors: Mapping[str, LazyTensor]) -> dict[str, Shard]:
            read = {n: s.like(torch.empty_like(s.local, device="cpu")) for n, s in shards.items() if n not in names}
            for name, shard in read.items():
                tensors[name].read_into(shard)
            return read

        extra = [key for key, _ in modules_with_extra_state(weights.module) if f"extra/{key}" in state]
        return cls(
            on_host(weights.shards(), saved),
            on_host(ema.shards, averaged) if ema else {},
            {name: saved[name].read().to(device) if name in saved else None for name in names},
            {key: checkpoint.value(f"extra/{key}") for key in extra},
            attributes.entries(ATTRIBUTES, checkpoint),
        )

    @contextmanager
    def in_place_of(self, weights: Weights, ema: Ema | None) -> Iterator[None]:
        """All ranks enter it."""
        with ExitStack() as stack:
            stack.enter_context(weights.buffers.attributes.replaced(self.attributes, weights.replica.device))
            stack.enter_context(weights.buffers.replaced(self.reshaped))
            stack.enter_context(weights.swapped_with(self.shards))
            if ema:
                stack.enter_context(ema.replaced(self.averages))
            for key, module in modules_with_extra_state(weights.module):
                if key in self.extra:
                    stack.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
                    module.set_extra_state(self.extra[key])
            yield
