"""`zero=N`: as ddp, but each parameter's optimizer state is on just one rank of every N.

This is ZeroRedundancyOptimizer's scheme. That class is not used, because it hides the real optimizer: it
passes on neither the fused kernels' scale and skip flag nor state by name.
"""

from dataclasses import replace
from functools import partial

import torch.distributed as dist

from samerun.distributed.buckets import in_buckets
from samerun.optim.whole import deal_by_size
from samerun.parallel.protocol import Context, Layout


class Zero:
    """Adds the sharding to a layout on which every rank has all gradients."""

    def __init__(self, summing: Layout, context: Context) -> None:
        self.ownership, self.caveats, self.counts_losses = summing.ownership, summing.caveats, summing.counts_losses
        self.train, self.evaluate, self.gathered = summing.train, summing.evaluate, summing.gathered
        self.editing, self.recover = summing.editing, summing.recover
        whole, size = summing.trainable, context.dims.zero
        self._group, _ = dist.new_subgroups(size, timeout=context.world.group_timeout)
        owners = deal_by_size(whole.shapes, size)
        self._owned = [[whole.held[name].local for name in owners if owners[name] == place] for place in range(size)]
        copy, place = divmod(context.world.rank, size)
        updated = {
            name: replace(shard, copy=copy, copies=context.dims.ddp or 1)
            for name, shard in whole.held.items()
            if owners[name] == place
        }
        self.trainable = replace(whole, updated=updated, split="tensors", spread=self.end_step)

    def end_step(self) -> None:
        for place, weights in enumerate(self._owned):
            in_buckets(weights, partial(dist.broadcast, group=self._group, group_src=place))
