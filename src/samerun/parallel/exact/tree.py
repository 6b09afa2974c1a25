"""The tree. With M micro-batches, node i at depth d covers those from ceil(i M / 2^d) up to the next node's.

So of 2^d data ranks that are dealt consecutive micro-batches, each has just what one node at depth d covers.
"""

from collections.abc import Callable
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from samerun.data.order import DataRank

Gradients = dict[str, Tensor]
_Span = tuple[int, int]
"""The first and the last micro-batch that a node covers."""


def sum_node(node: DataRank, micro_batches: int, gradients_of: Callable[[int], Gradients]) -> Gradients:
    """Sum what a node covers. It holds one partial sum for each level below it."""
    covered = node.share(micro_batches)
    if len(covered) <= 1:
        return gradients_of(covered[0][0]) if covered else {}
    left, right = (sum_node(child, micro_batches, gradients_of) for child in _children(node))
    if both := [name for name in left if name in right]:
        torch._foreach_add_([left[name] for name in both], [right[name] for name in both])
    return right | left


class NodeSum:
    """The same sum for one tensor, whose gradients are handed in as they come. Two are added as soon as they can be."""

    def __init__(self, node: DataRank, micro_batches: int) -> None:
        self.added: set[int] = set()
        self._joins = _joins(node, micro_batches)
        self._waiting: dict[_Span, Tensor | None] = {}

    def add(self, index: int, gradient: Tensor | None, may_keep: bool = True) -> None:
        """Each micro-batch once, with None if it has no gradient. One that it may not keep is copied if need be."""
        self.added.add(index)
        span = index, index
        while span in self._joins and self._joins[span][0] in self._waiting:
            sibling, span = self._joins[span]
            if (other := self._waiting.pop(sibling)) is not None:
                gradient, may_keep = other if gradient is None else other.add_(gradient), True
        self._waiting[span] = gradient if may_keep or gradient is None else gradient.clone()

    def total(self) -> Tensor | None:
        (total,) = self._waiting.values()
        return total


def all_reduce_in_pairs(flat: Tensor, group: dist.ProcessGroup) -> None:
    """Add the nodes of one depth, as a single process would."""
    if group.size() == 2:  # a sum of two has no order
        dist.all_reduce(flat, group=group)
        return
    parts = torch.empty_like(flat).view(group.size(), -1)
    dist.all_to_all_single(parts.view(-1), flat, group=group)
    while len(parts) > 1:
        parts = parts[0::2].add_(parts[1::2])
    dist.all_gather(list(flat.view(group.size(), -1)), parts[0], group=group)


def nothing_like(tensor: Tensor) -> Tensor:
    """Adding -0.0 changes no bit of anything, not even of a zero."""
    return torch.full_like(tensor, -0.0)


def _children(node: DataRank) -> tuple[DataRank, DataRank]:
    return DataRank(2 * node.rank, 2 * node.ranks), DataRank(2 * node.rank + 1, 2 * node.ranks)


@cache
def _joins(top: DataRank, micro_batches: int) -> dict[_Span, tuple[_Span, _Span]]:
    """For each node below the top, its sibling and its parent."""
    joins = {}

    def visit(node: DataRank) -> _Span:
        covered = node.share(micro_batches)
        span = covered[0][0], covered[-1][0]
        if len(covered) > 1:
            left, right = map(visit, _children(node))
            joins[left], joins[right] = (right, span), (left, span)
        return span

    visit(top)
    return joins
