"""`exact` in a pipeline: each stage's backward pass ends in the tree of sums.

A weight that several stages use has one gradient for each micro-batch, to which one process adds from the last use to
the first. So it travels back with the activations' gradients, and is summed on the first stage that has the weight.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from samerun.parallel.exact.split import SplitSums
from samerun.parallel.exact.tree import Gradients
from samerun.parallel.pipeline.cuts import Stage
from samerun.parallel.pipeline.p2p import Message
from samerun.parallel.pipeline.passes import StagePasses


def stages_with(model: nn.Module, layers: Sequence[nn.Module], stages: Sequence[Stage]) -> dict[str, list[int]]:
    """For each parameter. One that no layer has may be used by any."""
    held = [{tensor for layer in layers[s.first : s.end] for tensor in layer.parameters()} for s in stages]
    users = {name: [n for n, own in enumerate(held) if tensor in own] for name, tensor in model.named_parameters()}
    return {name: numbers or [*range(len(stages))] for name, numbers in users.items()}


class ExactStages:
    def __init__(self, sums: SplitSums, stages: Mapping[str, list[int]]) -> None:
        """`stages` has those of each trainable parameter."""
        self._sums, self._stages = sums, stages

    def backward(self, passes: StagePasses, stage: int, slot: int, arrived: Message | None) -> Message:
        so_far: Gradients = {}
        if arrived:
            arrived, so_far = arrived.open()
        names = [name for name, numbers in self._stages.items() if stage in numbers]
        mine = {name: so_far.pop(name) for name in names if name in so_far}

        def run(scalar: Tensor) -> None:
            # As roots of the backward pass, they are the first terms of their sums.
            targets = {name: target for name in mine if (target := self._sums.target_of(name)) is not None}
            roots = [(target, mine.pop(name)) for name, target in targets.items() if target.requires_grad]
            if roots := [(scalar, torch.ones_like(scalar))] * scalar.requires_grad + roots:
                torch.autograd.backward([tensor for tensor, _ in roots], [gradient for _, gradient in roots])

        self._sums.begin_pass(slot, keeping=[name for name in names if self._stages[name][0] < stage])
        leaving = passes.backward(stage, arrived, run)
        unused = {name: mine.get(name) for name in names if self._stages[name][-1] > stage}
        return Message.of((leaving, so_far | self._sums.end_pass(names, unused)))
