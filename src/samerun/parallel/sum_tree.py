"""The binary tree in which `exact` adds gradients. It depends on the number of micro-batches alone.

With M micro-batches, node i at depth d covers those from ceil(i M / 2^d) up to the next node's. Stored runs depend on
this shape, so it must never change.
"""

from collections.abc import Iterable
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from samerun.distributed.buckets import buckets, copy_back, flatten

Node = range
"""The micro-batches that it covers."""


class TreeSum:
    """Takes the gradients of nodes in any order, and adds two siblings as soon as it has both.

    Given consecutive micro-batches, it holds at most two partial sums for each level of the tree.
    """

    def __init__(self, micro_batches: int) -> None:
        self.nodes: dict[Node, dict[str, Tensor]] = {}
        """Those whose sibling has not come. A parameter without a gradient is left out."""
        self._joins = _joins(micro_batches)

    def add(self, node: Node, gradients: dict[str, Tensor], may_keep: bool = True) -> None:
        """Without `may_keep`, the gradients are copied if they have to wait."""
        owned = gradients if may_keep else {}
        while node in self._joins and self._joins[node][0] in self.nodes:
            sibling, node = self._joins[node]
            waiting = self.nodes.pop(sibling)
            if both := [name for name in waiting if name in gradients]:
                torch._foreach_add_([waiting[name] for name in both], [gradients[name] for name in both])
            gradients, owned = gradients | waiting, owned | waiting
        self.nodes[node] = {name: tensor if name in owned else tensor.clone() for name, tensor in gradients.items()}

    def complete(self, micro_batches: Iterable[int]) -> None:
        """Those of these micro-batches that have not come had no gradients."""
        for index in [index for index in micro_batches if not any(index in node for node in self.nodes)]:
            self.add(leaf(index), {})


def leaf(index: int) -> Node:
    return range(index, index + 1)


@cache
def nodes_within(covered: range, micro_batches: int) -> list[Node]:
    """The fewest nodes that cover just these micro-batches."""
    tree = TreeSum(micro_batches)
    tree.complete(covered)
    return sorted(tree.nodes, key=lambda node: node.start)


def sum_over_ranks(mine: list[list[Tensor]], nodes: list[list[Node]], group: dist.ProcessGroup) -> None:
    """Finish the tree from the `nodes` of each rank. `mine` has this rank's tensors for each of its own nodes.

    Each rank adds up one chunk of the values, and all then gather the chunks. The sums are left in `mine[0]`,
    which a rank without nodes gives filled with -0.0.
    """
    ranks, in_order = group.size(), [node for own in nodes for node in own]
    for bucket in zip(*map(buckets, mine), strict=True):
        flats = [flatten(tensors, multiple_of=ranks) for tensors in bucket]
        if len(in_order) <= 2:  # a sum of two has no order
            dist.all_reduce(flats[0], group=group)
        else:
            count = len(nodes[group.rank()])
            sent = torch.stack([flat.view(ranks, -1) for flat in flats], 1)[:, :count].flatten(0, 1)
            received = sent.new_empty(len(in_order), sent.shape[1])
            dist.all_to_all_single(received, sent, [*map(len, nodes)], [count] * ranks, group)
            tree = TreeSum(in_order[-1].stop)
            for node, chunk in zip(in_order, received, strict=True):
                tree.add(node, {"": chunk})
            (root,) = tree.nodes.values()
            dist.all_gather(list(flats[0].view(ranks, -1)), root[""], group=group)
        copy_back(flats[0], bucket[0])


@cache
def _joins(micro_batches: int) -> dict[Node, tuple[Node, Node]]:
    """For each node below the root, its sibling and its parent."""
    joins = {}

    def visit(number: int, width: int) -> Node:
        node = range(*(-(-edge * micro_batches // width) for edge in (number, number + 1)))
        if len(node) > 1:
            left, right = visit(2 * number, 2 * width), visit(2 * number + 1, 2 * width)
            joins[left], joins[right] = (right, node), (left, node)
        return node

    visit(0, 1)
    return joins
