"""Where the chain is cut. It depends on the layers' shapes alone, so all ranks, and a plan, agree."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from samerun.errors import InputError


class Stage(NamedTuple):
    """`layers[first:end]`, run by the ranks whose place along pp is `rank`."""

    rank: int
    first: int
    end: int


def choose_stages(layers: Sequence[nn.Module], blocks: Sequence[nn.Module], ranks: int, chunks: int) -> list[Stage]:
    """`chunks` stages for each rank, dealt in turn. Each has a block or, if the model has none, some weights."""
    block_set = set(blocks)
    starts = [
        index
        for index, layer in enumerate(layers)
        if (not block_set.isdisjoint(layer.modules()) if blocks else list(layer.parameters()))
    ]
    if max(len(starts), 1) < ranks * chunks:
        raise _too_few(len(starts), "a block" if blocks else "weights", ranks, chunks)
    bounds = [0, *starts[1:], len(layers)]
    costs = [sum(map(cost, layers[first:end])) for first, end in itertools.pairwise(bounds)]
    spans = itertools.pairwise(bounds[index] for index in _balance(costs, ranks * chunks))
    return [Stage(number % ranks, first, end) for number, (first, end) in enumerate(spans)]


def cost(layer: nn.Module) -> int:
    """The weights that a layer multiplies by. An embedding only looks its weights up."""
    modules = [module for module in layer.modules() if not isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    return sum(tensor.numel() for module in modules for tensor in module.parameters(recurse=False))


def _balance(costs: list[int], parts: int) -> tuple[int, ...]:
    """The bounds of consecutive parts whose costs have the least sum of squares."""
    sums = list(itertools.accumulate(costs, initial=0))
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, (0,))}
    for part in range(1, parts + 1):
        best = {
            end: min(
                (squares + (sums[end] - sums[first]) ** 2, (*bounds, end))
                for first, (squares, bounds) in best.items()
                if first < end
            )
            for end in range(part, len(sums))
        }
    return best[len(costs)][1]


def _too_few(found: int, what: str, ranks: int, chunks: int) -> InputError:
    most = max(found, 1)
    remedies = [f"pp to {most // chunks} or less"] if most >= chunks else []
    if most >= ranks:
        remedies.append(f"parallel.pipeline_chunks to {most // ranks} or less")
    remedy = " or ".join(remedies) or f"pp to {most} or less and parallel.pipeline_chunks to 1"
    asked = f"pp={ranks}" + (f" with parallel.pipeline_chunks {chunks}" if chunks > 1 else "")
    return InputError(
        f"layout has {asked}, which makes {ranks * chunks} stages. Each needs a layer with {what}, but the task "
        f"has {found}.\nSet {remedy}, or give finer Task.blocks and Task.layers.",
        "layout",
    )
