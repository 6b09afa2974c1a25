"""Makes the user's model ready for any layout: built under the seed, cast, frozen and catalogued."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from samerun.config import recipe
from samerun.device.precision import Precision
from samerun.device.randomness import Generators
from samerun.errors import InputError
from samerun.model.catalog import Catalog
from samerun.model.initializers import Initialize
from samerun.model.meta import MetaParameters, from_meta
from samerun.model.step_context import set_training_mode
from samerun.model.teachers import start_teachers
from samerun.optim.groups import Grouping, freeze, make_groups
from samerun.tensors.meta import LazyModel, MetaModel, is_planning, placeholder


def construct(
    source: nn.Module | Callable[[], nn.Module],
    find_blocks: Callable[[nn.Module], Iterable[nn.Module]] | None,
    initialize: Initialize | None,
    seed: int,
    precision: Precision,
    optimizer: recipe.Optimizer,
    groupings: Mapping[str, Grouping],
    teachers: Sequence[recipe.Teacher],
    has_old_defaults: bool,
) -> tuple[nn.Module, list[nn.Module], Catalog, MetaParameters]:
    """The model, still whole and where it was built, with its blocks, its catalog and what it lacks."""
    built = _build(source, initialize, seed, has_old_defaults)
    model = built.module
    freeze(model, optimizer, has_old_defaults)
    _cast(model, precision, built.placeholders)
    tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    for name, original in built.copies.items():  # so that it also rounds as that one does
        _widen(tensors[name], tensors[original].dtype, built.placeholders)
    taught = start_teachers(model, teachers, built.placeholders)
    set_training_mode(model, has_old_defaults)
    blocks = _check_blocks(model, list(find_blocks(model))) if find_blocks else _repeated_children(model)
    blocks = list(dict.fromkeys(blocks))
    firsts = [*model.named_parameters(), *model.named_buffers()]
    names = frozenset(name for name, tensor in firsts if tensor in built.placeholders and tensor not in taught)
    catalog = Catalog.of(model, make_groups(model, blocks, groupings))
    return model, blocks, catalog, MetaParameters(names, built.stored, built.copies, built.not_from_init)


def _build(
    source: nn.Module | Callable[[], nn.Module], initialize: Initialize | None, seed: int, has_old_defaults: bool
) -> MetaModel:
    build = None if isinstance(source, nn.Module) else source
    if build:
        Generators(seed).seed_plainly()
    built = (
        build.unloaded() if isinstance(build, LazyModel) else MetaModel(build() if build else cast(nn.Module, source))
    )
    _check(model := built.module)
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        return from_meta(model, build, initialize, seed)
    if initialize and not (is_planning.get() or has_old_defaults):
        raise InputError(
            "Task.initialize would never be called, as Task.model builds nothing on the meta device.\n"
            "Call it yourself as you build the model, with model.apply, or build under torch.device('meta')."
        )
    return built


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"Task.model must build an nn.Module, but gave a {type(model).__name__}.")
    if isinstance(model, DistributedDataParallel | nn.DataParallel) or hasattr(model, "_orig_mod"):
        raise InputError(
            f"Task.model is wrapped in {type(model).__name__}. Give the plain model, and set layout or compile."
        )
    for name, tensor in model.named_parameters():
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"The parameter {name} is lazy. Call the model once in the function that builds it.")
        if hasattr(tensor, "device_mesh"):
            raise InputError(
                f"The parameter {name} is already sharded, perhaps by an earlier Trainer. "
                "Give Task.model as a function that builds the model."
            )
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise InputError(f"{name or 'The model'} has sparse gradients, which are not supported. Set sparse=False.")


def _cast(model: nn.Module, precision: Precision, placeholders: Collection[Tensor]) -> None:
    if not precision.is_mixed:
        for tensor in (*model.parameters(), *model.buffers()):
            _widen(tensor, precision.dtype, placeholders)
    else:
        # An update of 1e-6 is lost on a 16-bit weight near 1. Frozen weights get none, so they may stay small.
        for module in model.modules():
            if trainable := [tensor for tensor in module.parameters(recurse=False) if tensor.requires_grad]:
                for tensor in (*trainable, *module.buffers(recurse=False)):
                    _widen(tensor, torch.float32, placeholders)


def _widen(tensor: Tensor, dtype: torch.dtype, placeholders: Collection[Tensor]) -> None:
    if tensor.is_complex():
        dtype = torch.promote_types(tensor.dtype, dtype)
    elif not (tensor.is_floating_point() and 2 <= tensor.element_size() < dtype.itemsize):
        return
    tensor.data = placeholder(tensor.shape, dtype) if tensor in placeholders else tensor.data.to(dtype)


def _repeated_children(module: nn.Module) -> list[nn.Module]:
    """The outermost composite modules that stand beside another of their class in a list."""
    children = list(module.children())
    is_list = isinstance(module, nn.Sequential | nn.ModuleList)
    composite = [child for child in children if is_list and _is_composite(child)]
    kinds = Counter(map(type, composite))
    blocks = []
    for child in children:
        blocks += [child] if child in composite and kinds[type(child)] > 1 else _repeated_children(child)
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
