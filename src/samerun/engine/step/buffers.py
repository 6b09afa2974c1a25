"""What a phase does to the buffers: the same on all data ranks or refused, and nothing if its update is skipped."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from samerun.config import Config
from samerun.data.batches import BatchSizes, MicroBatch
from samerun.device import scalars
from samerun.distributed.connections import connections
from samerun.engine.runtime import Runtime
from samerun.engine.step.merging import Averaged, InstanceNormCalls, Rows, RunningStatistics, norm_layers
from samerun.errors import InputError, listing
from samerun.model import step_context, values
from samerun.model.batchnorm import BATCHNORMS
from samerun.model.buffers import clones
from samerun.model.build import Placement
from samerun.model.catalog import saved_buffers
from samerun.model.weights import Weights

_WATCHED_FORWARDS = 2
"""How many are watched for changes to attributes, in each of a launch's steps 1, 2, 4, 8 and so on."""
_REMEDIES = """Choose one of these, or a layout with one data rank:
  For a running mean, such as a centre or a codebook's sums, a count or spectral_norm: set buffers: averaged.
  For a queue, such as MoCo's, which averaging would ruin: update it in Task.batch_loss, which sees the whole batch.
  To drop the other ranks' updates, as PyTorch's DDP does: set buffers: first-rank."""


class BufferUpdates:
    def __init__(
        self, weights: Weights, config: Config, sizes: BatchSizes, placement: Placement, runtime: Runtime
    ) -> None:
        self._weights, self._buffers, self._attributes = weights, weights.buffers, weights.buffers.attributes
        self._config, self._batch_sizes, self._world, self._dims = config, sizes, runtime.world, runtime.dims
        self._mode, self._is_averaged = config.buffers, config.buffers == "averaged"
        self._data_rank = placement.data_rank
        self._group = placement.data_group if self._data_rank.ranks > 1 else None
        self._rows = Rows(sizes.micro_batches if config.exact else self._data_rank.ranks, self._group, config.exact)
        self._uses_copies = self._is_averaged or config.exact
        """Whether each micro-batch works on copies of the buffers that are merged."""
        self._layers = norm_layers(weights.module, BATCHNORMS, self._buffers.tensors(), RunningStatistics.BUFFERS)
        self._instance_norms = InstanceNormCalls(weights.module, self._buffers.tensors(), config.has_old_defaults)
        self._known = set(saved_buffers(weights.module))
        self._was_built_with_any = bool(weights.catalog.buffers or weights.catalog.empty_buffers)
        self._resized: set[str] = set()
        """Unsaved buffers that have turned out to be caches, until that is synced with the other ranks."""
        self._must_agree = self._group is not None and config.buffers == "sequential" and not config.has_old_defaults
        self._unmerged: dict[tuple[_Kind, tuple[tuple[str, torch.Size], ...]], _Unmerged] = {}
        self._steps = self._watched = 0
        self._undo_attributes: Callable[[], None] = lambda: None
        self._originals: dict[str, Tensor | None] = {}
        self._start: dict[str, Tensor] = {}
        self._merge: Averaged | RunningStatistics | None = None
        self._is_open = self._is_idle = False
        self.any_rank_has_reshaped = False
        """Whether `has_reshaped` held on any rank. The error sync after the passes carries it."""

    def include_unsaved(self) -> None:
        """`averaged` and `first-rank` also hold for a criterion's buffers, and for those that are not persistent."""
        if self._mode != "sequential" and not self._config.has_old_defaults:
            for name, slot in self._attributes.buffers().items():
                self._was_built_with_any = True
                if slot.value.device.type == self._world.device.type:
                    self._buffers.include(name, slot)

    @property
    def _has_any(self) -> bool:
        """On any rank."""
        return self._was_built_with_any or bool(self._weights.reshaped)

    def begin(self, is_thorough: bool) -> None:
        """Before a phase's passes. `is_thorough` allows a GPU sync, to find changes that leave no other trace."""
        self._steps += 1
        self._watched = 0 if self._steps.bit_count() == 1 else _WATCHED_FORWARDS
        self._undo_attributes = self._attributes.mark()
        self._originals = self._buffers.values()
        self._reshaped: dict[str, Tensor | None] = {}
        self._of_whole_batch: dict[str, Tensor] = {}
        self._left: dict[str, Tensor] = {}
        self._merge, self._packed, self._start = None, _NO_TENSORS, {}
        tensors = {name: tensor for name, tensor in self._originals.items() if tensor is not None}
        if tensors:
            self._packed = _Packed(tensors)
            self._start = self._packed.unpack(self._packed.flats)
        self._is_thorough, self._is_open = is_thorough, True
        self._is_idle = not self._data_rank.own(self._batch_sizes.micro_batches)
        layers = ({} if self._config.parallel.sync_batchnorm else self._layers) | self._instance_norms.layers
        if self._is_averaged and tensors:
            self._merge = Averaged(self._start, self._batch_sizes.micro_batches)
        elif layers and (self._mode == "sequential" if self._group else self._config.exact):
            self._merge = RunningStatistics(layers, self._start, self._instance_norms)

    def during(self, micro: MicroBatch, counts: bool = True) -> AbstractContextManager[object]:
        """For a micro-batch's passes. Without `counts`, the forward is a preview: it sees what the real one will."""
        # An idle rank has only padding. Its model's state must follow the others', but add nothing to a merge.
        if (micro.is_padding and not (self._is_idle and self._is_open)) or (not counts and self._is_averaged):
            return self._buffers.preserved()
        has_work = self._uses_copies or self._merge or self._watched < _WATCHED_FORWARDS
        return self._tracking(micro) if counts and has_work else nullcontext()

    @contextmanager
    def _tracking(self, micro: MicroBatch) -> Iterator[None]:
        with ExitStack() as stack:
            if self._uses_copies and self._has_any:
                stack.enter_context(self._on_copies(micro))
            if isinstance(self._merge, RunningStatistics) and not self._is_idle:
                stack.enter_context(self._instance_norms.counting())
            if self._watched < _WATCHED_FORWARDS:
                self._watched += 1
                stack.enter_context(self._attributes.watching(every_tensor=bool(self._group) and self._steps == 1))
            yield

    @contextmanager
    def whole_batch(self) -> Iterator[None]:
        """For `batch_loss`, which all data ranks run alike. What it changes is changed once, at the end."""
        held, start = self._buffers.values(), dict.fromkeys(self._originals) | clones(self._start)
        with self._buffers.replaced({name: value for name, value in start.items() if name in held}):
            yield
            self._of_whole_batch = self._after_forward(is_first=True)

    def updated_in_turn(self) -> list[str]:
        """After the passes: the buffers that end up updated once for each micro-batch. It is a GPU sync."""
        if self._mode != "sequential":
            return []
        # With several data ranks, a change to any other buffer is refused elsewhere, or merged by `sync_batchnorm`.
        merged = tuple(self._instance_norms.layers) if self._must_agree else ("",)
        return [
            name
            for name, value in self._buffers.values().items()
            if name.startswith(merged) and name.removesuffix(name.rpartition(".")[2]) not in self._layers
            if _is_alike(value, start := self._start.get(name)) and not values.equal(value, start)
        ]

    def has_reshaped(self) -> bool:
        """After the passes: whether a buffer may have got another shape or type. Thorough steps look for new ones."""
        if self._is_thorough or self._reshaped or self._resized:
            return True
        for name, value in self._buffers.values().items() if self._has_any else ():
            if (start := self._start.get(name)) is not value and not _is_alike(value, start):
                return True
        return False

    def abandon(self) -> None:
        """Undo the passes since `begin`, if they have not been ended."""
        if self._is_open:
            self._is_open, self._steps = False, self._steps - 1
            self._restore(self._buffers.values().keys() - self._buffers.unsaved)
            self._undo_attributes()

    def merge(self) -> None:
        """After the passes: give all ranks the merged buffers. `abandon` can still undo it."""
        if self._is_thorough:
            self._find_new()
        if self._is_thorough or self._has_any:
            self._merge_and_store()
        if self._group and (self._steps.bit_count() == 1 or (now := step_context.current()).step == now.total_steps):
            self._require_agreement()

    @torch.no_grad()
    def end(self, skipped: Tensor) -> None:
        """After the update: put the old buffers back if it was skipped. It needs no other rank."""
        self._is_open = False
        if self._left and (not scalars.are_plain(skipped.device) or skipped):
            pairs = zip(self._packed.flats, self._packed.pack(self._left), strict=True)
            self._store([torch.where(skipped.to(after.device), before, after) for before, after in pairs])
        if self._reshaped and skipped:
            self._restore(self._reshaped)
        else:
            for name, value in self._reshaped.items():
                self._weights.reshape(name, value)

    def checked(self) -> AbstractContextManager[None]:
        """For a save: refuses if the ranks' buffers have diverged. Ranks that cannot compare ask `have_diverged`."""
        if not connections.is_cut:
            self._require_agreement()
        return nullcontext()

    def have_diverged(self) -> bool:
        """As far as this rank has seen."""
        return any(unmerged.names() for unmerged in self._unmerged.values())

    @torch.no_grad()
    def _merge_and_store(self) -> None:
        final = dict(left := self._after_forward(is_first=True))
        self._left = left
        if self.any_rank_has_reshaped:
            self._sync_reshaped()
        if not (self._merge or self._of_whole_batch or self._group):
            return
        if self._merge:
            if not self._uses_copies:
                self._merge.add(self._data_rank.rank, self._start if self._is_idle else left, is_first=False)
            final |= self._merge.result(self._rows)
        flats, packed = self._packed.pack(final), self._packed
        once = packed.pack(self._of_whole_batch) if self._of_whole_batch else packed.flats
        for index, (kind, before, after, whole) in enumerate(zip(packed.kinds, packed.flats, flats, once, strict=True)):
            if self._group is not None:
                own = after.clone() if self._must_agree else None
                dist.broadcast(after.view(torch.uint8), group=self._group, group_src=0)
                if own is not None:
                    self._unmerged_of(kind).note(before, own, first_ranks=after)
            flats[index] = after if whole is before else torch.where(whole == before, after, whole)
        self._store(flats)

    def _store(self, flats: list[Tensor]) -> None:
        names = self._buffers.values().keys() - self._reshaped.keys()
        if kept := {name: value for name, value in self._packed.unpack(flats).items() if name in names}:
            torch._foreach_copy_([self._left[name] for name in kept], list(kept.values()))

    @contextmanager
    def _on_copies(self, micro: MicroBatch) -> Iterator[None]:
        names = self._originals if self._is_averaged else self._merge.names if self._merge else ()
        held = self._buffers.values()
        with self._buffers.replaced(clones({name: self._start.get(name) for name in names if name in held})):
            yield
            left = self._after_forward(is_first=micro.index == 0 or not self._is_averaged)
            if self._merge:
                row = micro.index if self._config.exact else self._data_rank.rank
                self._merge.add(row, self._start if self._is_idle else left, is_first=micro.index == 0)

    def _after_forward(self, is_first: bool) -> dict[str, Tensor]:
        """The buffers as they are now. Those of another shape or type are set aside, and count as unchanged."""
        left = dict(self._start)
        for name, value in self._buffers.values().items():
            if _is_alike(value, self._start.get(name)):
                if value.device != self._start[name].device:  # as after `self.seen = torch.tensor(count)` on a GPU
                    value = value.to(self._start[name].device)
                    self._buffers.assign({name: value})
                left[name] = value
            elif name in self._buffers.unsaved:  # a cache, which stays with its rank
                self._resized.add(name)
                self._buffers.exclude(name)
            elif (value is not None or name in self._start) and (is_first or name not in self._reshaped):
                self._reshaped[name] = value
        return left

    def _find_new(self) -> None:
        for name in saved_buffers(self._weights.module):
            if name not in self._known and name not in self._originals:
                self._known.add(name)
                self._buffers.add(name)

    def _sync_reshaped(self) -> None:
        """Take the first rank's reshaped buffers or, of a table that grows with the input, the largest."""
        ranks = self._world.cpu_group
        if not ranks.largest([bool(self._reshaped or self._resized)])[0]:
            return
        reshaped = {name: None if value is None else value.detach().cpu() for name, value in self._reshaped.items()}
        everyone, resized = zip(*ranks.gather((reshaped, self._resized)), strict=True)
        for name in set().union(*resized) & self._buffers.values().keys():
            self._buffers.exclude(name)
        self._resized = set()
        self._reshaped = {name: value for theirs in reversed(everyone) for name, value in theirs.items()}
        if self._reshaped and self._dims.pp:
            raise InputError(
                f"The buffer {listing(self._reshaped)} got another shape or type in a forward, which pp cannot "
                "follow.\nCall the model once in the function that builds it, or use a layout without pp.",
                "layout",
            )
        if self._must_agree:
            found = {name: [theirs[name] for theirs in everyone if name in theirs] for name in self._reshaped}
            self._reshaped = {name: max(tensors, key=values.size_of) for name, tensors in found.items()}
            self._refuse([n for n, whole in self._reshaped.items() if not all(_is_prefix(whole, t) for t in found[n])])

    def _unmerged_of(self, kind: "_Kind") -> "_Unmerged":
        shapes = self._packed.kinds[kind]
        if (key := (kind, tuple(shapes.items()))) not in self._unmerged:
            norms = self._layers | self._instance_norms.layers
            merged = {prefix + name for prefix in norms for name in RunningStatistics.BUFFERS}
            self._unmerged[key] = _Unmerged(shapes, merged, kind[1])
        return self._unmerged[key]

    @torch.no_grad()
    def _require_agreement(self) -> None:
        """All ranks call it. It is a GPU sync."""
        if self._group is None or self._mode == "first-rank" or self._config.has_old_defaults:
            return
        self._refuse(self._on_any_rank([name for unmerged in self._unmerged.values() for name in unmerged.names()]))
        carried = {name: (getattr(v, "shape", ()), values.digest(v)) for name, v in self._attributes.carried().items()}
        moving = [] if self._is_averaged else sorted(self._attributes.moving_buffers() & carried.keys())
        if not self._world.error_sync.check(bool(carried))[0]:
            return
        everyone = self._world.cpu_group.gather(carried)
        peers = [everyone[rank] for rank in dist.get_process_group_ranks(self._group)]
        # Tables of different lengths are caches of the ranks' own inputs.
        differing = [
            n
            for n, (shape, digest) in carried.items()
            for p in peers
            if n in p and p[n][0] == shape and p[n][1] != digest
        ]
        advice = "It must be a buffer, of the shape that it will keep, for averaged or first-rank to merge it.\n"
        names = self._on_any_rank(differing + moving)
        self._refuse(names, advice * bool(self._is_averaged or set(names) - self._attributes.buffers().keys()))

    def _on_any_rank(self, names: list[str]) -> list[str]:
        is_any = self._world.error_sync.check(bool(names))[0]
        return sorted(set().union(*self._world.cpu_group.gather(names))) if is_any else []

    def _refuse(self, names: Collection[str], advice: str = "") -> None:
        if names:
            raise InputError(
                f"The forward updates {listing(names, 4)} on each data rank for its own micro-batches, and samerun "
                f"cannot merge that into what one process would have.\n{advice}{_REMEDIES}",
                "buffers",
            )

    def _restore(self, names: Collection[str]) -> None:
        for name in names:
            original = self._originals.get(name)
            if original is not None and _is_alike(original, self._start[name]):
                original.detach().copy_(self._start[name])
            elif original is not None:
                original = self._start[name].clone()
            self._buffers.assign({name: original})


_Kind = tuple[torch.dtype, torch.device]


class _Packed:
    """Copies of tensors in one flat tensor for each type and device, so that a step takes few kernels."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        kinds: dict[_Kind, dict[str, torch.Size]] = defaultdict(dict)
        for name, tensor in tensors.items():
            kinds[tensor.dtype, tensor.device][name] = tensor.shape
        self.kinds = kinds
        self.flats = self.pack(tensors)

    def pack(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        return [
            torch.cat([tensors[name].detach().reshape(-1) for name in shapes]).to(dtype)
            for (dtype, _), shapes in self.kinds.items()
        ]

    def unpack(self, flats: list[Tensor]) -> dict[str, Tensor]:
        parts = map(_split, flats, self.kinds.values())
        return {name: tensor for part in parts for name, tensor in part.items()}


_NO_TENSORS = _Packed({})


class _Unmerged:
    """Marks, without a GPU sync, the values of a flat tensor that are not what one process would have.

    Those are the ones in which data ranks differ, and the ones that keep changing, such as a count of calls: one
    process would have changed them for the other ranks' micro-batches too. A flag that all ranks set once is right.
    """

    def __init__(self, shapes: Mapping[str, torch.Size], merged: Collection[str], device: torch.device) -> None:
        self._shapes = shapes
        parts = [torch.full([shape.numel()], name not in merged, device=device) for name, shape in shapes.items()]
        self._is_watched = torch.cat(parts)
        self._has_changed, self._marks = torch.zeros_like(self._is_watched), torch.zeros_like(self._is_watched)

    def note(self, before: Tensor, own: Tensor, first_ranks: Tensor) -> None:
        changed = _differs(before, own) & self._is_watched
        self._marks |= _differs(own, first_ranks) | (changed & self._has_changed)
        self._has_changed |= changed

    def names(self) -> list[str]:
        parts = _split(self._marks, self._shapes) if self._marks.any() else {}
        return [name for name, marks in parts.items() if marks.any()]


def _differs(one: Tensor, other: Tensor) -> Tensor:
    """NaN equals NaN."""
    return (one != other) & ((one == one) | (other == other))


def _split(flat: Tensor, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    parts = flat.split([shape.numel() for shape in shapes.values()])
    return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def _is_alike(one: Tensor | None, other: Tensor | None) -> TypeGuard[Tensor]:
    return one is not None and other is not None and (one.shape, one.dtype) == (other.shape, other.dtype)


def _is_prefix(whole: Any, part: Any) -> bool:
    """Whether `part` is the corner of `whole` at which all indices start."""
    if whole is None or part is None or whole.ndim != part.ndim:
        return whole is part
    return values.equal(whole[tuple(map(slice, part.shape))], part)
