"""`exact` under fsdp and pp, where a rank sums only its own parts of the gradients.

The ranks that shard a model run neighbouring micro-batches at the same time. As a block's backward pass ends, each
sends the others their parts of its gradients, unsummed, and adds what it gets to its trees. So a whole gradient lives
no longer than it does without `exact`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from samerun.data.order import DataRank
from samerun.distributed.buckets import in_buckets
from samerun.distributed.cpu_group import CpuGroup
from samerun.distributed.mesh import Mesh
from samerun.errors import InputError
from samerun.parallel.exact.tree import Gradients, NodeSum, all_reduce_in_pairs, nothing_like
from samerun.parallel.fsdp.sharding import Sharding
from samerun.tensors.shards import Shard


class SplitSums:
    def __init__(
        self,
        live: Mapping[str, nn.Parameter],
        shards: Mapping[str, Shard],
        sharding: Sharding | None,
        mesh: Mesh,
        data_rank: DataRank,
        micro_batches: int,
    ) -> None:
        """`live` are this rank's trainable parameters."""
        self._live, self._shards, self._sharding, self._mesh = live, shards, sharding, mesh
        self._names: dict[Tensor, str] = {tensor: name for name, tensor in live.items()}
        self._whole = {name for name, tensor in live.items() if not (sharding and tensor in sharding.parameters)}
        self._data_ranks, self._rank, self._width = CpuGroup(mesh.data_cpu_group), data_rank.rank, mesh.sizes["fsdp"]
        self._first = data_rank.rank - mesh.place["fsdp"]
        """The first of the data ranks that shard the model with this one."""
        self._shares = [replace(data_rank, rank=self._first + n).share(micro_batches) for n in range(self._width)]
        self._new_sum = partial(NodeSum, DataRank(mesh.place["ddp"], mesh.sizes["ddp"]), micro_batches)
        self._indices: list[int | None] = []
        self._kept: dict[str, Tensor | None] = {}
        self.begin_step()
        if sharding:
            sharding.divert_gradients(self._take_from)

    def begin_step(self) -> None:
        self._sums: dict[str, NodeSum] = defaultdict(self._new_sum)
        self._arrive: Callable[[], None] | None = None

    def begin_pass(self, slot: int, keeping: Collection[str] = ()) -> None:
        """For the backward pass of this rank's micro-batch at this place. Gradients that it is `keeping` are not yet
        complete, and are left to the caller."""
        self._indices = [None if share[slot][1] else share[slot][0] for share in self._shares]
        self._kept = dict.fromkeys(keeping)

    def end_pass(self, names: Collection[str], unused: Mapping[str, Tensor | None] | None = None) -> Gradients:
        """`names` are those that the pass could reach, and `unused` what any of them had before it, and it has not
        added to. Gives the gradients that were kept."""
        left = _stolen({name: self._live[name] for name in names if name in self._whole})
        self._take(left | {name: _only(name, left.get(name), before) for name, before in (unused or {}).items()})
        self._wait()
        for name in set(names) - self._kept.keys():
            for index in self._indices:
                if index is not None and index not in self._sums[name].added:
                    self._sums[name].add(index, None)
        return {name: gradient for name, gradient in self._kept.items() if gradient is not None}

    def target_of(self, name: str) -> Tensor | None:
        """Where a backward pass leaves this parameter's gradient."""
        parameter = self._live[name]
        return self._sharding.gathered_copy(parameter) if self._sharding and name not in self._whole else parameter

    def end_step(self, names: Collection[str], ranks: CpuGroup) -> None:
        """Leave the sums on the shards. `names` are those of all ranks."""
        totals = {name: total for name, node in self._sums.items() if (total := node.total()) is not None}
        self.begin_step()
        gradients = []
        for name, is_used in zip(names, ranks.largest([name in totals for name in names]), strict=True):
            if is_used and name in self._live:
                local = self._shards[name].local
                local.grad = total = totals.pop(name) if name in totals else nothing_like(local)
                if total.stride() != local.stride():  # fused optimizers pair values by their place in memory
                    local.grad = torch.empty_like(local).copy_(total)
                gradients.append(local.grad)
        if (replicas := self._mesh.sizes["ddp"]) > 1:
            summing = partial(all_reduce_in_pairs, group=self._mesh.devices.get_group("ddp"))
            in_buckets(gradients, summing, multiple_of=replicas)

    def _take_from(self, copies: Mapping[Tensor, Tensor]) -> None:
        self._take(_stolen({self._names[own]: copy for own, copy in copies.items() if own in self._names}))

    @torch.no_grad()
    def _take(self, gradients: Mapping[str, Tensor | None]) -> None:
        """All data ranks call it with the same names."""
        for name in self._kept.keys() & gradients.keys():
            self._kept[name] = _only(name, self._kept[name], gradients[name])
        gradients = {name: gradient for name, gradient in gradients.items() if name not in self._kept}
        if self._width == 1:
            for name, gradient in gradients.items():
                self._add(name, self._indices[0], gradient, may_keep=True)
            return
        flags = [False] * (len(gradients) * self._data_ranks.size)
        flags[self._rank :: self._data_ranks.size] = [gradient is not None for gradient in gradients.values()]
        by_rank = iter(torch.tensor(self._data_ranks.largest(flags)).view(-1, self._data_ranks.size) if flags else ())
        senders = {name: next(by_rank)[self._first :][: self._width].tolist() for name in gradients}
        by_type: dict[torch.dtype, dict[str, Tensor]] = defaultdict(dict)
        for name, gradient in gradients.items():
            if any(senders[name]):
                by_type[self._live[name].dtype][name] = self._rows(name, gradient)
        for rows in by_type.values():
            self._exchange(rows, senders)

    def _rows(self, name: str, gradient: Tensor | None) -> Tensor:
        """One for each rank, with its part. The last parts may be short or empty."""
        shard, width = self._shards[name], self._width
        flat = shard.local.new_zeros(math.prod(shard.shape)) if gradient is None else gradient.reshape(-1)
        if name in self._whole:
            return flat.expand(width, -1)
        missing = -shard.shape[0] % width * math.prod(shard.shape[1:])
        return (functional.pad(flat, (0, missing)) if missing else flat).view(width, -1)

    def _exchange(self, rows: Mapping[str, Tensor], senders: Mapping[str, list[int]]) -> None:
        """It goes on beside the next block's backward pass."""
        self._wait()
        sent, sizes = torch.cat([*rows.values()], 1), {name: part.shape[1] for name, part in rows.items()}
        received = torch.empty_like(sent)
        work = dist.all_to_all_single(received, sent, group=self._mesh.devices.get_group("fsdp"), async_op=True)

        def arrive() -> None:
            assert work is not None
            work.wait()
            for name, parts in zip(sizes, received.split([*sizes.values()], 1), strict=True):
                local = self._shards[name].local
                for index, part, has_sent in zip(self._indices, parts, senders[name], strict=True):
                    self._add(name, index if has_sent else None, part[: local.numel()].view_as(local), may_keep=False)

        self._arrive = arrive

    def _wait(self) -> None:
        arrive, self._arrive = self._arrive, None
        if arrive:
            arrive()

    def _add(self, name: str, index: int | None, gradient: Tensor | None, may_keep: bool) -> None:
        if index is not None and gradient is not None:
            if index in self._sums[name].added:
                raise _twice(name)
            self._sums[name].add(index, gradient, may_keep)


def _stolen(tensors: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    gradients = {name: tensor.grad for name, tensor in tensors.items()}
    for tensor in tensors.values():
        tensor.grad = None
    return gradients


def _only(name: str, one: Tensor | None, other: Tensor | None) -> Tensor | None:
    if one is not None and other is not None:
        raise _twice(name)
    return other if one is None else one


def _twice(name: str) -> InputError:
    return InputError(
        f"exact is true, but {name} got a second gradient in one micro-batch, after fsdp had sent off the first.\n"
        "Call torch.utils.checkpoint with use_reentrant=False, or use a layout without fsdp.",
        "exact",
    )
