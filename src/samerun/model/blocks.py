"""What happens around each call of a block: keyed randomness and recomputation."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from samerun.errors import InputError
from samerun.model.attributes import Attributes
from samerun.model.buffers import Buffers, clones
from samerun.model.casts import without_cached_casts
from samerun.model.catalog import saved_buffers
from samerun.model.forwards import Forward, Forwards
from samerun.model.keys import BlockKeys


def wrap_blocks(
    blocks: Sequence[nn.Module], share: float, keys: BlockKeys, attributes: Attributes, forwards: Forwards
) -> None:
    """From the inside out: keyed, and recomputed for this share of the blocks."""
    if share and not blocks:
        raise InputError(
            "parallel.activation_checkpointing recomputes blocks, but the model has none.\n"
            "Give Task.blocks, or turn it off.",
            "parallel.activation_checkpointing",
        )
    for index, block in enumerate(blocks):
        forwards.wrap(block, partial(keys.keyed, index))
        if math.ceil((index + 1) * share) > math.ceil(index * share):
            forwards.wrap(block, partial(_recomputed, block, attributes))
            forwards.wrap(block, without_cached_casts)


def _recomputed(block: nn.Module, attributes: Attributes, forward: Forward) -> Forward:
    buffers = Buffers(block, saved_buffers(block), attributes)

    def recomputed_forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # The second forward sees the state that the first one saw, and its changes are thrown away.
        before, rewind, is_repeat = buffers.copies(), attributes.mark(block.modules()), False

        def run(*args: Any) -> Any:
            nonlocal is_repeat
            if not is_repeat:
                is_repeat = True
                return forward(*args, **kwargs)
            undo = attributes.mark(block.modules())
            rewind()
            try:
                with buffers.replaced(clones(before)):
                    return forward(*args, **kwargs)
            finally:
                undo()

        return checkpoint(run, *args, use_reentrant=False)

    return recomputed_forward
