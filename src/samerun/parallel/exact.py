"""`exact: true`: gradients are summed in a tree that the micro-batches' numbers fix, whichever ranks run them.

Each replica of the model sums consecutive micro-batches as far as the tree allows, and the replicas then finish it
together. The ranks that shard one replica run neighbouring micro-batches at the same time. As a block's backward pass
ends, each sends the others their shards of its gradients, unsummed, so no whole gradient outlives its block.

No other rounding depends on the layout: the loss has a row for each micro-batch, and the norm and the update are
computed on whole tensors.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from samerun.data.order import DataRank
from samerun.distributed.mesh import REPLICA_AXES, Mesh
from samerun.distributed.world import World
from samerun.parallel.reducer import Backend, Gradients, Reducer, Sums, no_gradient
from samerun.parallel.sum_tree import TreeSum, leaf, nodes_within, sum_over_ranks
from samerun.tensors.shards import Shard


class ExactReducer(Reducer):
    def __init__(
        self,
        names: Collection[str],
        parameters: Mapping[str, Tensor],
        shards: Mapping[str, Shard],
        sums: Sums,
        world: World,
        mesh: Mesh,
        data_rank: DataRank,
        micro_batches: int,
        sharded: Collection[str],
    ) -> None:
        """It sums over the data ranks itself. `sums` are the others, in which only one rank may have a gradient."""
        super().__init__(names, parameters, shards, sums, world)
        self._is_alone, self._micro_batches, self._sharded = False, micro_batches, sharded
        self._unsharded = [name for name in parameters if name not in sharded]
        self._replica, replicas = mesh.index_along(REPLICA_AXES)
        self._covered = [DataRank(replica, replicas).own(micro_batches) for replica in range(replicas)]
        """The micro-batches of each replica. An idle one has none."""
        first, width = data_rank.rank - mesh.place["fsdp"], mesh.sizes["fsdp"]
        self._shares = [replace(data_rank, rank=first + turn).share(micro_batches) for turn in range(width)]
        """Those of each rank of this replica."""
        self._replica_group = mesh.group(REPLICA_AXES) if replicas > 1 else None
        self._shard_group = mesh.group(["fsdp"]) if width > 1 else None

    def begin_step(self) -> None:
        super().begin_step()
        self._trees: dict[tuple[str, ...], TreeSum] = {}
        """One for each set of parameters whose gradients come together."""
        self._used: set[str] = set()
        self._receive: Callable[[], None] | None = None

    def begin_pass(self, slot: int, complete: Collection[str] | None = None) -> None:
        """In a pipeline only some gradients are `complete` after a stage's pass. The others go to `incomplete`."""
        self._indices = [None if share[slot][1] else share[slot][0] for share in self._shares]
        self._complete = self.parameters if complete is None else complete
        self.incomplete: Gradients = {}

    def end_pass(self) -> None:
        self.take({name: self.parameters[name] for name in self._unsharded})
        self._wait()

    @torch.no_grad()
    def take(self, parameters: Mapping[str, Tensor]) -> None:
        """Take this pass's gradients from whole parameters. All data ranks call it with the same names."""
        gradients = {name: tensor.grad for name, tensor in parameters.items() if tensor.grad is not None}
        for tensor in parameters.values():
            tensor.grad = None
        self._used.update(gradients)
        self.incomplete |= {name: gradients.pop(name) for name in [*gradients] if name not in self._complete}
        names = tuple(name for name in parameters if name in self._complete)
        if self._shard_group is None:
            self._add(names, self._indices[0], gradients, may_keep=True)
            return
        for dtype in dict.fromkeys(parameters[name].dtype for name in names):
            self._exchange({n: self._rows(n, gradients.get(n)) for n in names if parameters[n].dtype == dtype})

    def _used_here(self, backend: Backend) -> set[str]:
        return self._used

    def _local_sums(self, names: Collection[str]) -> Gradients:
        nodes = [nodes_within(covered, self._micro_batches) for covered in self._covered]
        sums: dict[range, Gradients] = {node: {} for node in nodes[self._replica]}
        while self._trees:
            _, tree = self._trees.popitem()
            tree.complete(self._covered[self._replica])
            for node, gradients in tree.nodes.items():
                sums[node] |= gradients
        mine = [
            {name: own[name] if name in own else no_gradient(self._shards[name].local) for name in names}
            for own in sums.values() or [{}]
        ]
        if self._replica_group:
            sum_over_ranks([[*own.values()] for own in mine], nodes, self._replica_group)
        return mine[0]

    def _rows(self, name: str, gradient: Tensor | None) -> Tensor:
        """One for each rank of the replica, with its shard. The last shards may be short or empty."""
        shard, width = self._shards[name], len(self._shares)
        flat = shard.local.new_full([math.prod(shard.shape)], -0.0) if gradient is None else gradient.reshape(-1)
        if name not in self._sharded:
            return flat.expand(width, -1)
        missing = -shard.shape[0] % width * math.prod(shard.shape[1:])
        return (functional.pad(flat, (0, missing)) if missing else flat).view(width, -1)

    def _exchange(self, rows: Gradients) -> None:
        """It overlaps with the next block's backward pass."""
        self._wait()
        sent, sizes = torch.cat([*rows.values()], 1), {name: own.shape[1] for name, own in rows.items()}
        received = torch.empty_like(sent)
        work = dist.all_to_all_single(received, sent, group=self._shard_group, async_op=True)

        def receive() -> None:
            assert work is not None
            work.wait()
            for index, row in zip(self._indices, received, strict=True):
                chunks = zip(sizes, row.split([*sizes.values()]), strict=True)
                shards = {name: (chunk, self._shards[name].local) for name, chunk in chunks}
                gradients = {name: chunk[: local.numel()].view_as(local) for name, (chunk, local) in shards.items()}
                self._add(tuple(sizes), index, gradients, may_keep=False)

        self._receive = receive

    def _wait(self) -> None:
        receive, self._receive = self._receive, None
        if receive:
            receive()

    def _add(self, names: tuple[str, ...], index: int | None, gradients: Gradients, may_keep: bool) -> None:
        """`index` is None for a micro-batch that only pads a rank's share."""
        if names and index is not None:
            if names not in self._trees:
                self._trees[names] = TreeSum(self._micro_batches)
            self._trees[names].add(leaf(index), gradients, may_keep)
