"""For an update that needs whole tensors, as Muon and `exact` do, on a layout that splits them.

Each parameter is dealt to one rank, which has its optimizer state. For a step that rank is sent the weights and the
gradient, and sends the new weights back. So the work and the state are still shared out, as under zero.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from samerun.distributed.world import World
from samerun.optim.trainable import Trainable
from samerun.tensors.shards import Shard, region

_VALUES_A_RANK, _FEWEST_EXCHANGES = 2**22, 4
"""These bound the memory that one exchange needs."""


class WholeTensors:
    def __init__(self, trainable: Trainable, world: World) -> None:
        self._held, self._device, self._world = trainable.held, trainable.device, world
        self._owners, self._shapes = deal_by_size(trainable.shapes, world.size), trainable.shapes
        mine = {
            name: (shard.copy == 0, shard.local.dtype, [region(offset, box.shape) for offset, box in shard.boxes()])
            for name, shard in self._held.items()
        }
        self._parts = [
            {name: parts[name] for name in self._owners if name in parts and self._owners[name] == world.rank}
            for parts in world.cpu_group.gather(mine)
        ]
        """By rank, of this rank's tensors: whether that one has the first copy, the type, and where its parts lie."""
        dtypes = {name: dtype for parts in self._parts for name, (_, dtype, _) in parts.items()}
        self.shards = {
            name: Shard.whole(torch.zeros(shape, dtype=dtypes[name], device=self._device, requires_grad=True))
            for name, shape in trainable.shapes.items()
            if name in dtypes
        }
        with torch.no_grad():
            for names in self._buckets(self._owners):
                self._exchange(names, lambda tensor: tensor, to_owners=True)

    @contextmanager
    def gathered(self, frees_parts: bool = False) -> Iterator[None]:
        """All ranks enter it, without gradients, for the update. It may free the gradients that it has sent."""
        has_gradient = [name in self._held and self._held[name].local.grad is not None for name in self._owners]
        names = [
            name for name, has in zip(self._owners, self._world.cpu_group.largest(has_gradient), strict=True) if has
        ]
        for bucket in self._buckets(names):
            # The weights too, as a hook or a resume may have changed them.
            self._exchange(bucket, lambda tensor: tensor, to_owners=True)
            for name in self.shards.keys() & bucket:
                self.shards[name].local.grad = torch.empty_like(self.shards[name].local)
            self._exchange(bucket, lambda t: torch.zeros_like(t) if t.grad is None else t.grad, to_owners=True)
            for name in self._held.keys() & bucket if frees_parts else ():
                self._held[name].local.grad = None
        yield
        for shard in self.shards.values():
            shard.local.grad = None
        for bucket in self._buckets(names):
            self._exchange(bucket, lambda tensor: tensor, to_owners=False)

    def _buckets(self, names: Iterable[str]) -> Iterator[list[str]]:
        most = min(_VALUES_A_RANK * self._world.size, sum(map(math.prod, self._shapes.values())) / _FEWEST_EXCHANGES)
        bucket, values = [], 0
        for name in names:
            bucket.append(name)
            if (values := values + math.prod(self._shapes[name])) >= most:
                yield bucket
                bucket, values = [], 0
        yield from filter(None, [bucket])

    def _exchange(self, names: Sequence[str], pick: Callable[[Tensor], Tensor], to_owners: bool) -> None:
        """Only a first copy is sent to an owner, but every copy gets the result."""
        held: list[list[Tensor]] = [[] for _ in self._parts]
        owned: list[list[Tensor]] = [[] for _ in self._parts]
        for name in names:
            if (shard := self._held.get(name)) and not (to_owners and shard.copy):
                held[self._owners[name]] += [box for _, box in shard.like(pick(shard.local)).boxes()]
            for rank, parts in enumerate(self._parts if name in self.shards else ()):
                if name in parts and (parts[name][0] or not to_owners):
                    owned[rank] += [pick(self.shards[name].local).detach()[place] for place in parts[name][2]]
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


def deal_by_size(shapes: dict[str, tuple[int, ...]], ranks: int) -> dict[str, int]:
    """Give the largest parameter that is left to the rank that has least."""
    loads, owners = [0] * ranks, {}
    for name in sorted(shapes, key=lambda name: -math.prod(shapes[name])):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += math.prod(shapes[name])
    return owners
