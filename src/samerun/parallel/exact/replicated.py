"""`exact` where each rank has the whole model: it sums one node of the tree, and the ranks add theirs in pairs."""

from collections.abc import Sequence
from functools import partial

import torch.distributed as dist

from samerun.data.batches import MicroBatch
from samerun.data.order import DataRank
from samerun.distributed.buckets import in_buckets
from samerun.engine.step.passes import Passes
from samerun.model import agreement
from samerun.model.build import Model
from samerun.parallel.exact.tree import Gradients, all_reduce_in_pairs, nothing_like, sum_node
from samerun.parallel.protocol import Context
from samerun.parallel.single import Single


class Exact(Single):
    def __init__(self, model: Model, context: Context) -> None:
        super().__init__(model, context)
        self._world, self._micro_batches = context.world, context.micro_batches
        if context.world.size > 1:
            agreement.take_first_ranks(model.module, model.catalog.entries, context.world.cpu_group)

    def train(self, passes: Passes, micro_batches: Sequence[MicroBatch]) -> None:
        by_index, world = {micro.index: micro for micro in micro_batches}, self._world

        def gradients_of(index: int) -> Gradients:
            self.ownership.clear_gradients()
            passes.forward_and_backward(by_index[index])
            gradients = self.trainable.gradients()
            self.ownership.clear_gradients()
            return gradients

        sums = sum_node(DataRank(world.rank, world.size), self._micro_batches, gradients_of)
        if world.group and world.size > 1:
            sums = self._sum_over_ranks(sums, world.group)
        for name, gradient in sums.items():
            self.trainable.held[name].local.grad = gradient

    def _sum_over_ranks(self, mine: Gradients, group: dist.ProcessGroup) -> Gradients:
        held = self.trainable.held
        self._world.error_sync.check()
        is_used = self._world.cpu_group.largest([name in mine for name in held])
        sums = {
            name: mine[name] if name in mine else nothing_like(held[name].local)
            for name, used in zip(held, is_used, strict=True)
            if used
        }
        in_buckets(sums.values(), partial(all_reduce_in_pairs, group=group), multiple_of=group.size())
        return sums
