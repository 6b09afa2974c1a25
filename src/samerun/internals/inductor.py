"""Sets up Inductor so that compiled code gets the same random numbers as uncompiled code.

It is imported only when something is compiled, as that takes seconds.
"""

import itertools
from functools import cache
from operator import getitem
from typing import Any

import torch
from torch._inductor import decomposition, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes import control_dependencies, post_grad


@cache
def inductor_options() -> dict[str, Any]:
    """For `torch.compile`. The public `fallback_random` alone still reshapes and reorders random operators."""
    _keep_random_operators()
    options: dict[str, Any] = {"fallback_random": True}  # PyTorch's random kernels, and not Inductor's own
    if not hasattr(post_grad, "_chain_random_ops_for_ordering"):  # torch 2.11 reorders random operators
        options |= {"reorder_for_locality": False, "post_grad_custom_post_pass": _KeepRandomOrder()}
    return options


def _keep_random_operators() -> None:
    """Inductor rewrites these as random numbers of another shape or dtype, and may reorder their inputs in memory.

    Code that is compiled without `fallback_random` still gets those rewrites, from the second table.
    """
    aten = torch.ops.aten
    for packet in aten.bernoulli, aten.rand_like, aten.randint_like, aten.randn_like:
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            if rewrite := decomposition.decompositions.pop(operator, None):
                decomposition.extra_random_decomps[operator] = rewrite
                lowering.make_fallback(operator, lowering.constrain_to_fx_strides, override_decomp=True)
    lowering.add_layout_constraint(aten.native_dropout.default, lowering.constrain_to_fx_strides)


class _KeepRandomOrder(CustomGraphPass):
    def __call__(self, graph: torch.fx.Graph) -> None:
        calls = [node for node in graph.nodes if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())]
        after: Any = {later: _tensors_of(earlier) for earlier, later in itertools.pairwise(calls)}
        control_dependencies.preserve_node_ordering(graph, after)

    def uuid(self) -> str:
        """A part of the compile cache's key."""
        return "samerun-order-of-draws"


def _tensors_of(node: torch.fx.Node) -> list[torch.fx.Node]:
    """Inductor ignores a wait for a tuple, such as dropout's values and mask."""
    return [user for user in node.users if user.target is getitem] or [node]
