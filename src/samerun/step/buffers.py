"""What a phase does to the buffers: the same on all data ranks, and nothing if its update is skipped."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from samerun.caveats import warn
from samerun.data.batches import MicroBatch
from samerun.data.cutting import Cutting
from samerun.data.order import DataRank
from samerun.distributed.world import World
from samerun.errors import InputError, listing
from samerun.internals import version_of
from samerun.model.buffers import clones
from samerun.model.catalog import saved_buffers
from samerun.model.weights import Weights
from samerun.step.merging import Mean, Merge, Rows, RunningStatistics


@dataclass(frozen=True)
class BufferRules:
    is_averaged: bool
    is_exact: bool
    has_sync_batchnorm: bool
    is_pipeline: bool
    cutting: Cutting
    data_rank: DataRank
    data_group: dist.ProcessGroup | None


class BufferUpdates:
    def __init__(self, weights: Weights, rules: BufferRules, world: World) -> None:
        self._weights, self._buffers, self._rules, self._world = weights, weights.buffers, rules, world
        self._group = rules.data_group if rules.data_rank.ranks > 1 else None
        rows = rules.cutting.micro_batches if rules.is_exact else rules.data_rank.ranks
        self._rows = Rows(rows, self._group, rules.is_exact)
        self._is_apart = rules.is_averaged or rules.is_exact
        """Whether each micro-batch works on copies of the buffers that are merged."""
        self._layers = RunningStatistics.layers_of(weights.module, self._buffers.tensors())
        self._known = set(saved_buffers(weights.module))
        self._was_built_with_any = bool(weights.catalog.buffers or weights.catalog.empty_buffers)
        self._examined: set[str] = set()
        self._named: set[str] = set()
        self.begin()

    @property
    def _has_any(self) -> bool:
        """On any rank."""
        return self._was_built_with_any or bool(self._weights.reshaped)

    def begin(self) -> None:
        self._originals = self._buffers.values()
        tensors = {name: tensor for name, tensor in self._originals.items() if tensor is not None}
        self._versions = {name: version_of(tensor) for name, tensor in tensors.items()}
        self._packed = _Packed(tensors)
        self._start = self._packed.unpack(self._packed.flats)
        self._reshaped: dict[str, Tensor | None] = {}
        self._of_whole_batch: dict[str, Tensor] = {}
        self._merge: Merge | None = None
        if self._rules.is_averaged and tensors:
            self._merge = Mean(self._start, self._rules.cutting.micro_batches)
        elif self._layers and (self._rules.is_exact or self._group) and not self._rules.has_sync_batchnorm:
            self._merge = RunningStatistics(self._layers, self._start)

    def during(self, micro: MicroBatch, counts: bool = True) -> AbstractContextManager[None]:
        """For a micro-batch's passes. A forward that does not count sees what the real one will."""
        if micro.is_padding or (self._rules.is_averaged and not counts):
            return self._buffers.spared()
        return self._apart(micro) if self._is_apart and self._has_any and counts else nullcontext()

    @contextmanager
    def whole_batch(self) -> Iterator[None]:
        """For `batch_loss`, which all data ranks run alike. What it changes is changed once, at the end."""
        with self._buffers.replaced(dict.fromkeys(self._originals) | clones(self._start)):
            yield
            self._of_whole_batch = self._left(is_first=True)

    def abandon(self) -> None:
        self._restore(self._buffers.values())

    @torch.no_grad()
    def end(self, skipped: Tensor, is_thorough: bool) -> None:
        """`is_thorough` allows it to wait for the device, to find changes that leave no other trace."""
        if is_thorough:
            self._find_new()
        elif not self._has_any:
            return
        left = self._left(is_first=True)
        self._agree(left, is_thorough)
        final = dict(left)
        if self._merge:
            if not self._is_apart:
                self._merge.add(self._rules.data_rank.rank, left, is_first=False)
            final |= self._merge.result(self._rows)
        flats, packed = self._packed.pack(final), self._packed
        once = packed.pack(self._of_whole_batch) if self._of_whole_batch else packed.flats
        for index, (before, after, whole) in enumerate(zip(packed.flats, flats, once, strict=True)):
            if self._group is not None:
                dist.broadcast(after.view(torch.uint8), group=self._group, group_src=0)
            after = after if whole is before else torch.where(whole == before, after, whole)
            flats[index] = torch.where(skipped.to(after.device), before, after)
        kept = {name: value for name, value in packed.unpack(flats).items() if name not in self._reshaped}
        if kept:
            torch._foreach_copy_([left[name] for name in kept], list(kept.values()))
        if self._reshaped and skipped:
            self._restore(self._reshaped)
        else:
            for name, value in self._reshaped.items():
                self._weights.reshape(name, value)

    @contextmanager
    def _apart(self, micro: MicroBatch) -> Iterator[None]:
        names = self._originals if self._rules.is_averaged else self._merge.names if self._merge else ()
        with self._buffers.replaced(clones({name: self._start.get(name) for name in names})):
            yield
            left = self._left(is_first=micro.index == 0 or not self._rules.is_averaged)
            if self._merge:
                row = micro.index if self._rules.is_exact else self._rules.data_rank.rank
                self._merge.add(row, left, is_first=micro.index == 0)

    def _left(self, is_first: bool) -> dict[str, Tensor]:
        """The buffers as they are now. Those of another shape or type are set aside, and count as unchanged."""
        left = dict(self._start)
        for name, value in self._buffers.values().items():
            if _is_alike(value, self._start.get(name)):
                if value.device != self._start[name].device:  # as after `self.seen = torch.tensor(count)` on a GPU
                    value = value.to(self._start[name].device)
                    self._buffers.assign({name: value})
                left[name] = value
            elif (value is not None or name in self._start) and (is_first or name not in self._reshaped):
                self._reshaped[name] = value
        return left

    def _find_new(self) -> None:
        for name in saved_buffers(self._weights.module):
            if name not in self._known and name not in self._originals:
                self._known.add(name)
                self._buffers.add(name)

    def _agree(self, left: Mapping[str, Tensor], is_thorough: bool) -> None:
        """Take the first rank's reshaped buffers, and name those that make the run depend on the layout."""
        suspects, ranks = [], self._world.cpu_group
        if self._group and not self._rules.is_averaged:
            statistics = tuple(f"{prefix}{kind}" for prefix in self._layers for kind in ("running_", "num_batches_"))
            suspects = [
                name
                for name in left.keys() - (self._named if is_thorough else self._examined)
                if (is_thorough or self._is_written(name, left[name])) and not name.startswith(statistics)
            ]
        if not ranks.largest([bool(suspects or self._reshaped)])[0]:
            return
        self._examined.update(name for name in suspects if self._is_written(name, left[name]))
        changed = [name for name in suspects if not _is_same(left[name], self._start[name])]
        reshaped = {name: None if value is None else value.detach().cpu() for name, value in self._reshaped.items()}
        everyone = ranks.gather((changed, reshaped))
        self._reshaped = {name: value for _, values in reversed(everyone) for name, value in values.items()}
        if self._reshaped and self._rules.is_pipeline:
            raise InputError(
                f"The buffer {listing(self._reshaped)} got another shape or type in a forward, which pp cannot "
                "follow.\nCall the model once in the function that builds it, or use a layout without pp.",
                "layout",
            )
        if names := sorted({name for changed, _ in everyone for name in changed} - self._named):
            self._named.update(names)
            self._examined.update(names)
            warn(
                self._world.rank,
                f"The forward changes the buffer{'s' * (len(names) > 1)} {listing(names, 4)}. A step keeps only what "
                "the first data rank's micro-batches leave, so the run depends on the layout. Set buffers: averaged "
                "to get the same run on all.",
            )

    def _is_written(self, name: str, tensor: Tensor) -> bool:
        return tensor is not self._originals[name] or version_of(tensor) != self._versions[name]

    def _restore(self, names: Mapping[str, object]) -> None:
        for name in names:
            original = self._originals.get(name)
            if original is not None and _is_alike(original, self._start[name]):
                original.detach().copy_(self._start[name])
            elif original is not None:
                original = self._start[name].clone()
            self._buffers.assign({name: original})


class _Packed:
    """Copies of tensors in one flat tensor for each type and device, so that a step takes few kernels."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        kinds: dict[tuple[torch.dtype, torch.device], dict[str, torch.Size]] = defaultdict(dict)
        for name, tensor in tensors.items():
            kinds[tensor.dtype, tensor.device][name] = tensor.shape
        self._kinds = kinds
        self.flats = self.pack(tensors)

    def pack(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        return [
            torch.cat([tensors[name].detach().reshape(-1) for name in shapes]).to(dtype)
            for (dtype, _), shapes in self._kinds.items()
        ]

    def unpack(self, flats: list[Tensor]) -> dict[str, Tensor]:
        return {
            name: part.view(shape)
            for flat, shapes in zip(flats, self._kinds.values(), strict=True)
            for (name, shape), part in zip(
                shapes.items(), flat.split([s.numel() for s in shapes.values()]), strict=True
            )
        }


def _is_alike(one: Tensor | None, other: Tensor | None) -> TypeGuard[Tensor]:
    return one is not None and other is not None and (one.shape, one.dtype) == (other.shape, other.dtype)


def _is_same(one: Tensor, other: Tensor) -> bool:
    return bool(((one == other) | (one != one) & (other != other)).all())
