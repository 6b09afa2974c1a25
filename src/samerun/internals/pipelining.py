"""Every use of `torch.distributed.pipelining` that leans on more than its public interface."""

import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.distributed.pipelining import schedules

from samerun.internals.releases import naming_missing_names

with naming_missing_names():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.pipelining._backward import stage_backward_input


def order_of_passes(schedule: str, ranks: int, chunks: int, micro_batches: int) -> list[list[tuple[str, int]]]:
    """For each rank, its passes as (kind, stage). A stage takes the micro-batches in order for each kind.

    The kinds are F, B, and the halves of B: I for the inputs' gradients and W for the weights'. PyTorch's schedules
    keep this order in a table that is not documented, and can run it only on stages of their own.
    """
    # A schedule works out its order from these few facts about its stages.
    stages: list[Any] = [
        SimpleNamespace(
            stage_index=chunk * ranks, num_stages=chunks * ranks, group_size=ranks, group_rank=0, submod=nn.Identity()
        )
        for chunk in range(chunks)
    ]
    build: Any = {
        "1f1b": schedules.Schedule1F1B,
        "gpipe": schedules.ScheduleGPipe,
        "interleaved": schedules.ScheduleInterleaved1F1B,
        "zero-bubble": schedules.ScheduleInterleavedZeroBubble,
    }[schedule]
    level = schedules.logger.level
    schedules.logger.setLevel(logging.ERROR)  # it warns of idle slots in its own table, which is not run
    try:
        is_single = issubclass(build, schedules.PipelineScheduleSingle)
        order = build(stages[0] if is_single else stages, micro_batches).pipeline_order
    finally:
        schedules.logger.setLevel(level)
    passes = [[(a.computation_type.value, a.stage_index) for a in order[rank] if a] for rank in range(ranks)]
    return [[(kind, stage) for kind, stage in row if kind in ("F", "B", "I", "W")] for row in passes]


def backward_to_input(output: Tensor, source: Tensor) -> Callable[[], None] | None:
    """Backpropagate from a scalar to the leaf `source`. Gives what then adds the other leaves' gradients, if any.

    `autograd.backward(inputs=...)` would run the graph twice. PyTorch's zero-bubble has a private way that does not.
    """
    nodes = _nodes(output)
    # Read from the graph, as a layer may use a weight that is none of its attributes.
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    weights = [leaf for leaf in leaves if leaf is not source]
    if len(weights) in (0, len(leaves)) or any(map(_overwrites_saved_tensors, nodes)):
        output.backward()
        return None
    # PyTorch detaches the output that it is given.
    _, groups = stage_backward_input([output.clone()], None, [source], iter(weights))
    is_simple = all(len(group["intermediates"]) == 1 for group in groups)
    if not is_simple or sum(len(group["params"]) for group in groups) != len(weights):
        # A weight that is used twice can land in two groups, and would get its gradient twice.
        return lambda: torch.autograd.backward(output, inputs=weights)

    def backward_to_weights() -> None:
        for group in groups:
            (node,), (gradients,) = group["intermediates"], group["grads"]
            if arrived := {place: gradient for place, gradient in enumerate(gradients) if gradient is not None}:
                edges = [GradientEdge(node, place) for place in arrived]
                leaves = [accumulator.variable for accumulator in group["params"]]
                torch.autograd.backward(edges, list(arrived.values()), inputs=leaves)

    return backward_to_weights


def _nodes(output: Tensor) -> list[Any]:
    nodes: list[Any] = [output.grad_fn]
    seen = {None, output.grad_fn}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def _overwrites_saved_tensors(node: Any) -> bool:
    """Compiled code may, in "donated buffers", and then allows only one pass through the graph."""
    metadata = getattr(getattr(node, "_forward_cls", None), "metadata", None)
    return bool(getattr(metadata, "bw_donated_idxs", None))


def settled(tensor: Tensor) -> Tensor:
    """The plain result of a collective of tp's, which may still be running. Its class has no public name."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor
