"""For `exact`: a block's own gradients for an input are summed before any others are added to them.

Stored runs depend on that order of sums. It also holds where a pipeline's cut falls between the input's users.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from samerun.model.forwards import Forward, Forwards


def view_inputs(blocks: Sequence[nn.Module], forwards: Forwards) -> None:
    for block in blocks:
        forwards.wrap(block, _with_own_inputs)


def _with_own_inputs(forward: Forward) -> Forward:
    def forward_on_views(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            args, kwargs = _own((args, kwargs), undo)
            return forward(*args, **kwargs)

    return forward_on_views


def _own(value: Any, undo: ExitStack) -> Any:
    """With a view in each tensor's place. They are made from the last, as a backward pass runs the newest node first.

    A list or dict stays the caller's own, since a block may add to it.
    """
    if isinstance(value, Tensor):
        return value[...] if value.requires_grad and value.layout == torch.strided and not value.is_nested else value
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", tuple)([_own(item, undo) for item in reversed(value)][::-1])
    for key in reversed(range(len(value)) if type(value) is list else value if type(value) is dict else ()):
        if (view := _own(original := value[key], undo)) is not original:
            value[key] = view
            undo.callback(_put_back, value, key, view, original)
    return value


def _put_back(container: Any, key: Any, view: Any, original: Any) -> None:
    with suppress(LookupError):
        if container[key] is view:
            container[key] = original
