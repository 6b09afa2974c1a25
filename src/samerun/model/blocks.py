"""What happens around each call of a block: keyed randomness and recomputation."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samerun.errors import InputError
from samerun.model.arguments import Snapshot, is_activation
from samerun.model.attributes import Attributes
from samerun.model.buffers import Buffers, clones
from samerun.model.casts import without_cached_casts
from samerun.model.catalog import saved_buffers
from samerun.model.forwards import Forward, Forwards
from samerun.model.random.seeder import BlockSeeder


def wrap_blocks(
    blocks: Sequence[nn.Module], share: float, seeder: BlockSeeder, attributes: Attributes, forwards: Forwards
) -> None:
    """From the inside out: keyed, and recomputed for this share of the blocks."""
    if share and not blocks:
        raise InputError(
            "parallel.activation_checkpointing recomputes blocks, but the model has none.\n"
            "Give Task.blocks, or turn it off.",
            "parallel.activation_checkpointing",
        )
    for index, block in enumerate(blocks):
        forwards.wrap(block, partial(seeder.seeded, index))
        if math.ceil((index + 1) * share) > math.ceil(index * share):
            forwards.wrap(block, partial(_checkpointed, block, attributes))
            forwards.wrap(block, without_cached_casts)


def _checkpointed(block: nn.Module, attributes: Attributes, forward: Forward) -> Forward:
    """The recomputation sees the arguments, buffers and attributes that the first pass saw, and changes none."""
    buffers = Buffers(block, saved_buffers(block), attributes)

    def checkpointed_forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        # PyTorch saves these, so saved-tensor hooks apply to them, whether they came by position or by keyword.
        activations = {key: value for key, value in given.items() if is_activation(value)}
        others = Snapshot(given | dict.fromkeys(activations))
        before, rewind = buffers.copies(), attributes.mark(block.modules())
        keys, count = list(activations), len(args)
        first_pass = [partial(forward, *args, **kwargs)]  # popped, so that the graph does not hold the arguments

        def run(*tensors: Tensor) -> Any:
            if first_pass:
                return first_pass.pop()()
            undo = attributes.mark(block.modules())
            rewind()
            try:
                with buffers.replaced(clones(before)), others.restored() as arguments:
                    arguments.update(zip(keys, tensors, strict=True))
                    positional = [arguments.pop(index) for index in range(count)]
                    return forward(*positional, **arguments)
            finally:
                undo()

        return checkpoint(run, *activations.values(), use_reentrant=False)

    return checkpointed_forward
