"""Gives a sharded model's blanks their values. Each rank reads or keeps only its own parts."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from samerun.device.allocator import release_freed_memory
from samerun.distributed.cpu_group import CpuGroup
from samerun.model.weights import Weights
from samerun.tensors.lazy import LazyTensor


@dataclass(frozen=True)
class MetaParameters:
    names: frozenset[str] = frozenset()
    stored: Callable[[], Mapping[str, LazyTensor]] | None = None
    copies: Mapping[str, str] = field(default_factory=dict)
    passed_over: Sequence[str] = ()

    @torch.no_grad()
    def fill(self, weights: Weights, loaded: Collection[str], ranks: CpuGroup) -> None:
        """All but those that `init` has `loaded`. All ranks call it."""
        if not self.names:
            return
        shards = weights.shards()

        def read() -> None:
            for name, tensor in self.stored().items() if self.stored else ():
                if name in shards and name in self.names and name not in loaded:
                    tensor.read_into(shards[name])

        if self.names.difference(loaded, self.copies):
            ranks.on_each(read)
        for name, original in self.copies.items():
            if name in self.names and name not in loaded:
                ours, theirs = shards.get(name), shards.get(original)
                is_alike = ours and theirs and (ours.offset, ours.local.shape) == (theirs.offset, theirs.local.shape)
                if ranks.largest([not is_alike])[0]:
                    whole = weights.gather(original, theirs)
                    if ours:
                        ours.fill_from(whole)
                elif ours and theirs:
                    ours.local.copy_(theirs.local)
        weights.changed()
        release_freed_memory()
