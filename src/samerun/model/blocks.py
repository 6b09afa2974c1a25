"""What happens around each call of a block: keyed randomness and recomputation."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from samerun.errors import InputError
from samerun.model.buffers import Buffers, clones
from samerun.model.casts import without_cached_casts
from samerun.model.catalog import saved_buffers
from samerun.model.forwards import Forward, Forwards
from samerun.model.keys import BlockKeys


def wrap_blocks(blocks: Sequence[nn.Module], share: float, keys: BlockKeys, forwards: Forwards) -> None:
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
            forwards.wrap(block, partial(_recomputed, block))
            forwards.wrap(block, without_cached_casts)


def _recomputed(block: nn.Module, forward: Forward) -> Forward:
    buffers = Buffers(block, saved_buffers(block))

    def recomputed_forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # The second forward sees the buffers that the first one saw, and its changes are thrown away.
        before, is_repeat = buffers.copies(), False

        def run(*args: Any) -> Any:
            nonlocal is_repeat
            stand_ins = clones(before) if is_repeat else None
            is_repeat = True
            with buffers.replaced(stand_ins) if stand_ins else nullcontext():
                return forward(*args, **kwargs)

        return checkpoint(run, *args, use_reentrant=False)

    return recomputed_forward
