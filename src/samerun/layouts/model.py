"""Makes the user's model ready for any layout: built under the seed, cast, frozen and catalogued."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from samerun.config import Config
from samerun.errors import InputError
from samerun.randomness import Generators
from samerun.task import Task
from samerun.update.groups import Group, freeze, make_groups


@dataclass(frozen=True)
class Entry:
    """One parameter or saved buffer of the whole model."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_parameter: bool
    is_trainable: bool


@dataclass(frozen=True)
class Catalog:
    """What every rank knows of the whole model, however little of it that rank holds."""

    entries: dict[str, Entry]
    aliases: dict[str, str]
    """The other names of tied tensors, each with the name that it has in `entries`."""
    groups: list[Group]
    final_layer: frozenset[str]

    @property
    def trainable(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self.entries.items() if entry.is_trainable}

    @property
    def frozen(self) -> set[str]:
        return {name for name, entry in self.entries.items() if entry.is_parameter and not entry.is_trainable}

    @property
    def buffers(self) -> list[str]:
        return [name for name, entry in self.entries.items() if not entry.is_parameter]


def prepare(task: Task, config: Config) -> tuple[nn.Module, list[nn.Module], Catalog]:
    """The model, still whole and where it was built, with its blocks and its catalog."""
    model = _build(task, config.seed)
    freeze(model, config.optimizer)
    _cast(model, config.precision)
    _set_training_mode(model)
    blocks = _check_blocks(model, list(task.blocks(model))) if task.blocks else _repeated_children(model)
    blocks = list(dict.fromkeys(blocks))
    entries, aliases = _list_tensors(model)
    last = next(reversed(dict(model.named_parameters()))).rpartition(".")[0]
    final_layer = frozenset(name for name in entries if name.rpartition(".")[0] == last)
    return model, blocks, Catalog(entries, aliases, make_groups(model, blocks, config.optimizer), final_layer)


def place_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that has the tensor of this name, and the attribute under which it does."""
    module, _, attribute = name.rpartition(".")
    return model.get_submodule(module), attribute


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def _build(task: Task, seed: int) -> nn.Module:
    model = task.model
    if not isinstance(model, nn.Module):
        Generators(seed).seed_plainly()
        model = model()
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
        if tensor.is_meta:
            raise InputError(f"The parameter {name} is on the meta device. Build the model with real weights.")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise InputError(f"{name or 'The model'} has sparse gradients, which are not supported. Set sparse=False.")
    return model


def _cast(model: nn.Module, precision: str) -> None:
    if precision in ("fp32", "fp64"):
        for tensor in (*model.parameters(), *model.buffers()):
            _widen(tensor, torch.float64 if precision == "fp64" else torch.float32)
    else:
        # An update of 1e-6 is lost on a 16-bit weight near 1. Frozen weights get none, so they may stay small.
        for module in model.modules():
            if trainable := [tensor for tensor in module.parameters(recurse=False) if tensor.requires_grad]:
                for tensor in (*trainable, *module.buffers(recurse=False)):
                    _widen(tensor, torch.float32)


def _widen(tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.is_floating_point() and 2 <= tensor.element_size() < dtype.itemsize:
        tensor.data = tensor.data.to(dtype)


def _set_training_mode(model: nn.Module) -> None:
    kept: dict[nn.Module, bool] = {}
    for module in model.modules():
        flags = [tensor.requires_grad for tensor in module.parameters()]
        if not module.training and flags and not any(flags):
            kept |= {inner: inner.training for inner in module.modules()}
    model.train()
    for module, is_training in kept.items():
        module.training = is_training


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


def _list_tensors(model: nn.Module) -> tuple[dict[str, Entry], dict[str, str]]:
    entries, aliases, first_names = {}, {}, dict[Tensor, str]()
    for name, tensor, is_parameter in _saved_tensors(model):
        if tensor in first_names:
            aliases[name] = first_names[tensor]
        else:
            first_names[tensor] = name
            is_trainable = is_parameter and tensor.requires_grad
            entries[name] = Entry(tuple(tensor.shape), tensor.dtype, is_parameter, is_trainable)
    return entries, aliases


def _saved_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    for name, parameter in model.named_parameters(remove_duplicate=False):
        yield name, parameter, True
    saved = model.state_dict(keep_vars=True)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if name in saved:
            yield name, buffer, False
