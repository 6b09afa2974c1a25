"""Finds the model's blocks, and wraps their calls in seeding and activation checkpointing."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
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


def find_blocks(
    model: nn.Module, given: Callable[[nn.Module], Iterable[nn.Module]] | None, reads_marks: bool = True
) -> list[nn.Module]:
    """`given` is `Task.blocks`. A block that the model lists twice counts once."""
    if given:
        return list(dict.fromkeys(_check_blocks(model, list(given(model)))))
    return list(dict.fromkeys(_listed_layers(model, _marked_classes(model) if reads_marks else set())))


def wrap_blocks(
    blocks: Sequence[nn.Module], fraction: float, seeder: BlockSeeder, attributes: Attributes, forwards: Forwards
) -> None:
    """Seed each block, and checkpoint `fraction` of them, evenly spaced. A recomputation is seeded again."""
    if fraction and not blocks:
        raise InputError(
            "parallel.activation_checkpointing recomputes blocks, but the model has none.\n"
            "Give Task.blocks, or turn it off.",
            "parallel.activation_checkpointing",
        )
    for index, block in enumerate(blocks):
        forwards.wrap(block, partial(seeder.seeded, index))
        if math.ceil((index + 1) * fraction) > math.ceil(index * fraction):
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


def _marked_classes(model: nn.Module) -> set[str]:
    """The names of those by which Transformers says what a layer is."""
    named = (getattr(module, "_no_split_modules", None) or () for module in model.modules())
    return {"GradientCheckpointingLayer"}.union(*named)


def _listed_layers(module: nn.Module, marked: set[str]) -> list[nn.Module]:
    """The outermost composite modules in a list that stand beside another of their class, or are of a marked one."""
    children = list(module.children())
    is_list = isinstance(module, nn.Sequential | nn.ModuleList)
    composite = [child for child in children if is_list and _is_composite(child)]
    kinds = Counter(map(type, composite))
    blocks = []
    for child in children:
        is_layer = kinds[type(child)] > 1 or any(kind.__name__ in marked for kind in type(child).__mro__)
        blocks += [child] if child in composite and is_layer else _listed_layers(child, marked)
    return blocks


def _is_composite(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False  # these cannot be called
    return next(module.children(), None) is not None and next(module.parameters(), None) is not None


def _check_blocks(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    names = {module: name for name, module in model.named_modules()}
    for block in blocks:
        if not isinstance(block, nn.Module) or block not in names:
            raise InputError(f"Task.blocks gave a {type(block).__name__} that is no submodule of the model.")
        if isinstance(block, nn.ModuleList | nn.ModuleDict):
            raise InputError(f"Task.blocks gave {names[block]}, which cannot be called. Give its children.")
        if inner := [module for module in block.modules() if module is not block and module in blocks]:
            raise InputError(f"Task.blocks gave both {names[block]} and {names[inner[0]]} inside it. Give one.")
    return blocks
