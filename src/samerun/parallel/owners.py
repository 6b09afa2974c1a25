"""Who updates a parameter: every rank that holds a copy, or one owner, which alone has its optimizer state.

There are owners under `zero`, and wherever the update needs a whole tensor that the layout splits, as Muon and `exact`
do. Each tensor goes to the rank that has least so far, largest first.
If the update needs all at once, all go to the first rank. Each `ddp` replica has owners of its own, so that the loss of
one rank loses no state.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samerun.distributed.buckets import in_buckets
from samerun.distributed.mesh import ZERO_AXES, Mesh, for_experts
from samerun.distributed.world import World
from samerun.optim.trainable import EveryCopy, Needs, Owners, Trainable
from samerun.tensors.shards import Shard, region

_VALUES_PER_RANK, _FEWEST_EXCHANGES = 2**22, 4
"""These bound the memory that one exchange needs."""

CopyNumbers = Mapping[str, tuple[tuple[str, ...], int, int]]
"""For each parameter under `zero`: the axes along which its owner is chosen, this rank's number among those that update
the same shard, and how many they are."""


def choose_owners(
    world: World,
    mesh: Mesh,
    zero_copies: CopyNumbers | None,
    on_change: Callable[[], None],
    trainable: Trainable,
    needs: Needs,
) -> Owners:
    """`world` is the replica. `zero_copies` is given under `zero`. `on_change` updates a backend's working copies."""
    if needs != "shards":
        return WholeTensorOwners(trainable, world, on_change, owners=1 if needs == "model" else world.size)
    if zero_copies is not None:
        return ShardOwners(trainable.held, mesh, zero_copies)
    return EveryCopy(trainable.held, on_change)


class ShardOwners:
    """`zero=N`: of N ranks that hold a shard and its summed gradient, one updates it and broadcasts the result.

    This is ZeroRedundancyOptimizer's scheme. That class is not used, because it hides the real optimizer: it
    passes on neither the fused kernels' scale and skip flag nor state by name.
    """

    def __init__(self, held: Mapping[str, Shard], mesh: Mesh, copies: CopyNumbers) -> None:
        self._owned: list[tuple[Any, int, list[Tensor]]] = []
        mine = set()
        for axes in (ZERO_AXES, for_experts(ZERO_AXES)) if mesh.dims.ep else (ZERO_AXES,):
            group, (place, count) = mesh.group(axes), mesh.index_along(axes)
            owners = _balance({n: shard.local.numel() for n, shard in held.items() if copies[n][0] == axes}, count)
            self._owned += [(group, p, [held[n].local for n in owners if owners[n] == p]) for p in range(count)]
            mine |= {name for name in owners if owners[name] == place}
        self.stepped = {
            name: replace(shard, copy=copies[name][1], copies=copies[name][2])
            for name, shard in held.items()
            if name in mine
        }

    @contextmanager
    def updating(self, frees_gradients: bool = False) -> Iterator[None]:
        yield
        for group, place, weights in self._owned:
            in_buckets(weights, partial(dist.broadcast, group=group, group_src=place))

    editing = updating


class WholeTensorOwners:
    """For each step an owner is sent the shards of the weights and of the gradient, and sends the new weights back."""

    def __init__(self, trainable: Trainable, world: World, on_change: Callable[[], None], owners: int) -> None:
        """The first `owners` ranks share the tensors."""
        self._held, self._device, self._world, self._on_change = trainable.held, trainable.device, world, on_change
        self._sizes = {name: math.prod(shape) for name, shape in trainable.shapes.items()}
        self._owners = _balance(self._sizes, owners)
        mine = {
            name: (shard.copy == 0, shard.local.dtype, [region(offset, box.shape) for offset, box in shard.boxes()])
            for name, shard in self._held.items()
        }
        self._parts = [
            {name: parts[name] for name in self._owners if name in parts and self._owners[name] == world.rank}
            for parts in world.cpu_group.gather(mine)
        ]
        """By rank, of this rank's tensors: whether that one has the first copy, the type, and where its shards lie."""
        dtypes = {name: dtype for parts in self._parts for name, (_, dtype, _) in parts.items()}
        self.stepped = {
            name: Shard.whole(torch.zeros(shape, dtype=dtypes[name], device=self._device, requires_grad=True))
            for name, shape in trainable.shapes.items()
            if name in dtypes
        }
        self._move_weights(self._owners, to_owners=True)

    @contextmanager
    def updating(self, frees_gradients: bool = False) -> Iterator[None]:
        has_gradient = [name in self._held and self._held[name].local.grad is not None for name in self._owners]
        names = list(compress(self._owners, self._world.cpu_group.largest(has_gradient)))
        self._move_weights(names, to_owners=True)  # a hook or a resume may have changed them
        for bucket in self._buckets(names):
            for name in self.stepped.keys() & bucket:
                self.stepped[name].local.grad = torch.empty_like(self.stepped[name].local)
            self._exchange(bucket, lambda t: torch.zeros_like(t) if t.grad is None else t.grad, to_owners=True)
            for name in self._held.keys() & bucket if frees_gradients else ():
                self._held[name].local.grad = None
        yield
        for shard in self.stepped.values():
            shard.local.grad = None
        self._move_weights(names, to_owners=False)

    @contextmanager
    def editing(self) -> Iterator[None]:
        self._move_weights(self._owners, to_owners=True)
        yield
        self._move_weights(self._owners, to_owners=False)
        self._on_change()

    def _move_weights(self, names: Iterable[str], to_owners: bool) -> None:
        for bucket in self._buckets(names):
            self._exchange(bucket, lambda tensor: tensor, to_owners)

    def _buckets(self, names: Iterable[str]) -> Iterator[list[str]]:
        most = min(_VALUES_PER_RANK * self._world.size, sum(self._sizes.values()) / _FEWEST_EXCHANGES)
        bucket, values = [], 0
        for name in names:
            bucket.append(name)
            if (values := values + self._sizes[name]) >= most:
                yield bucket
                bucket, values = [], 0
        yield from filter(None, [bucket])

    @torch.no_grad()
    def _exchange(self, names: Sequence[str], pick: Callable[[Tensor], Tensor], to_owners: bool) -> None:
        """Only a first copy is sent to an owner, but every copy gets the result."""
        held: list[list[Tensor]] = [[] for _ in self._parts]
        owned: list[list[Tensor]] = [[] for _ in self._parts]
        for name in names:
            if (shard := self._held.get(name)) and not (to_owners and shard.copy):
                held[self._owners[name]] += [box for _, box in shard.like(pick(shard.local)).boxes()]
            for rank, parts in enumerate(self._parts if name in self.stepped else ()):
                if name in parts and (parts[name][0] or not to_owners):
                    owned[rank] += [pick(self.stepped[name].local).detach()[place] for place in parts[name][2]]
        sources, targets = (held, owned) if to_owners else (owned, held)
        sent_sizes, sizes = ([sum(tensor.nbytes for tensor in part) for part in side] for side in (sources, targets))
        nothing = torch.empty(0, dtype=torch.uint8, device=self._device)
        flat = torch.cat([nothing, *(t.contiguous().view(-1).view(torch.uint8) for part in sources for t in part)])
        if self._world.size > 1:
            group, sent = self._world.cpu_group.group if flat.is_cpu else self._world.group, flat
            dist.all_to_all_single(flat := sent.new_empty(sum(sizes)), sent, sizes, sent_sizes, group)
        boxes = [box for part in targets for box in part]
        for box, values in zip(boxes, flat.split([box.nbytes for box in boxes]) if boxes else (), strict=True):
            box.copy_(values.clone().view(box.dtype).view(box.shape))  # a clone is aligned


def _balance(sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    loads, owners = [0] * ranks, {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += sizes[name]
    return owners
