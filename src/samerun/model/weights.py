"""A model's parameters and buffers by name, as far as this rank holds them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from samerun.distributed.world import World
from samerun.model.attributes import Attributes
from samerun.model.buffers import Buffers
from samerun.model.catalog import Catalog, Entry, modules_with_extra_state
from samerun.tensors.shards import Shard, region


@dataclass(frozen=True)
class Ownership:
    """What a layout leaves on this rank."""

    parameters: dict[str, Shard]
    buffers: dict[str, tuple[int, int]]
    """Buffers are whole. For each, which of how many copies this rank has."""
    is_whole: bool
    """Whether every rank holds all of everything."""
    on_change: Callable[[], None] = lambda: None
    """Brings any working copies up to date with `parameters`."""
    copied: Collection[str] = ()
    """The parameters of which a forward gets only a working copy."""
    replica: World | None = None
    """The ranks among which copies are counted, if those are not all."""

    def clear_gradients(self) -> None:
        for shard in self.parameters.values():
            shard.local.grad = None


class Weights:
    def __init__(
        self, module: nn.Module, catalog: Catalog, attributes: Attributes, ownership: Ownership, world: World
    ) -> None:
        self.module, self.catalog, self._ownership = module, catalog, ownership
        self.replica = ownership.replica or world
        self.buffers = Buffers(module, [*ownership.buffers, *catalog.empty_buffers], attributes, catalog.aliases)
        self.reshaped: set[str] = set()
        """The buffers that no longer have the shape or type that the model was built with."""

    def shards(self) -> dict[str, Shard]:
        """After writing to them, call `changed`."""
        copies, buffers = self._ownership.buffers, self.buffers.tensors()
        return self._ownership.parameters | {n: Shard.whole(buffers[n], *copies[n]) for n in copies if n in buffers}

    def reshape(self, name: str, value: Tensor | None) -> None:
        """Give a buffer another shape or type, or its first. All ranks call it."""
        if name not in self.buffers.values():
            self.buffers.add(name)
        self.reshaped.add(name)
        self.buffers.assign({name: None if value is None else value.to(self.replica.device, copy=True)})
        if value is None:
            self.catalog.entries.pop(name, None)
        else:
            self.catalog.entries[name] = Entry(tuple(value.shape), value.dtype, False, False)
            self._ownership.buffers.setdefault(name, (self.replica.rank, self.replica.size))

    def changed(self) -> None:
        self._ownership.on_change()

    @contextmanager
    def swapped_with(self, others: Mapping[str, Shard]) -> Iterator[None]:
        """Put these values in the model's place for a while. They hold the model's own meanwhile. All ranks call it."""
        self._swap(others)
        try:
            self.changed()
            yield
        finally:
            self._swap(others)
            self.changed()

    def _swap(self, others: Mapping[str, Shard]) -> None:
        """One tensor at a time, to need no room for a third copy.

        It goes through `data`, so that a graph which has saved the weights still serves once they are back.
        """
        shards = self.shards()
        for name, other in others.items():
            live = shards[name].local.data
            kept = live.clone()
            live.copy_(other.local)
            other.local.copy_(kept)
        torch.clear_autocast_cache()

    def state_dict(self, replacements: dict[str, Shard]) -> dict[str, Tensor]:
        """Whole CPU copies under each of the model's names. `replacements`, such as an EMA, take precedence."""
        shards = self.shards() | replacements
        whole = {name: self.gather(name, shards.get(name)) for name in self.catalog.entries}
        extra = {name: module.get_extra_state() for name, module in modules_with_extra_state(self.module)}
        return whole | {alias: whole[name] for alias, name in self.catalog.aliases.items()} | extra

    def gather(self, name: str, shard: Shard | None) -> Tensor:
        """Gather a tensor that is sharded like this weight. All ranks call it, with None if they hold no shard."""
        entry, is_whole = self.catalog.entries[name], self._ownership.is_whole
        if is_whole and shard:
            return shard.local.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        whole = torch.zeros(entry.shape, dtype=entry.dtype)
        if shard and shard.copy == 0:
            for offset, values in shard.boxes():
                whole[region(offset, values.shape)] = values
        if not is_whole:
            # Each byte is zero on all ranks but one, so this sum is exact for any dtype.
            self.replica.sum(whole.view(-1).view(torch.uint8))
        return whole
