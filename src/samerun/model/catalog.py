"""Describes the whole model, before a layout splits it: its tensors by name, and its modules."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samerun.internals.core import buffer_slots, unsaved_buffers
from samerun.model.spectral import SpectralNorm, spectral_norms
from samerun.optim.groups import Group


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
    groups: dict[str, list[Group]]
    """By phase."""
    empty_buffers: list[str]
    """The buffers that are None so far."""
    spectral_norms: list[SpectralNorm]

    @classmethod
    def of(cls, model: nn.Module, groups: dict[str, list[Group]]) -> "Catalog":
        parameters, saved = dict(model.named_parameters(remove_duplicate=False)), model.state_dict(keep_vars=True)
        buffers = {name: tensor for name, tensor in model.named_buffers(remove_duplicate=False) if name in saved}
        entries, aliases, first_names = {}, {}, dict[Tensor, str]()
        for name, tensor in (parameters | buffers).items():
            if (first := first_names.setdefault(tensor, name)) != name:
                aliases[name] = first
            else:
                is_trainable = name in parameters and tensor.requires_grad
                entries[name] = Entry(tuple(tensor.shape), tensor.dtype, name in parameters, is_trainable)
        empty = [name for name in saved_buffers(model) if getattr(*place_of(model, name)) is None]
        norms = [norm for norm in spectral_norms(model) if norm.left in entries]
        return cls(entries, aliases, groups, empty, norms)

    def final_layer(self, phase: str) -> set[str]:
        """The tensors of the model's last module. With several phases, of the last module that this phase trains."""
        trained = {name for group in self.groups[phase] for name in group.names}
        last = [name for name in self.parameters if name in trained or len(self.groups) == 1][-1].rpartition(".")[0]
        return {name for name in self.entries if name.rpartition(".")[0] == last}

    @property
    def parameters(self) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.is_parameter]

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(self.entries[name].shape) for name in self.parameters)

    @property
    def trainable(self) -> dict[str, tuple[int, ...]]:
        return {name: entry.shape for name, entry in self.entries.items() if entry.is_trainable}

    @property
    def frozen(self) -> set[str]:
        return {name for name, entry in self.entries.items() if entry.is_parameter and not entry.is_trainable}

    @property
    def buffers(self) -> list[str]:
        return [name for name, entry in self.entries.items() if not entry.is_parameter]


def place_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that has the tensor of this name, and the attribute under which it does."""
    module, _, attribute = name.rpartition(".")
    return model.get_submodule(module), attribute


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def modules_with_extra_state(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each with the key that its extra state has in the model's `state_dict`."""
    for name, module in model.named_modules():
        if has_extra_state(module):
            yield f"{name}._extra_state".lstrip("."), module


def saved_buffers(module: nn.Module) -> list[str]:
    """The persistent buffers, even if None. It avoids `state_dict`, which would make fsdp reshard the weights."""
    return [
        f"{prefix}.{attribute}".lstrip(".")
        for prefix, owner in module.named_modules()
        for attribute in buffer_slots(owner)
        if attribute not in unsaved_buffers(owner)
    ]


_OF_THIS_PROCESS = re.compile(r" at 0x[0-9a-f]+|,? ?device=[\w:'\"]+")


def structure_of(model: nn.Module) -> dict[str, Any]:
    """The model's entries in the record of a run, which a resume compares."""
    modules = dict(model.named_modules())
    found: dict[str, Any] = {"modules": {name: _text_of(module) for name, module in modules.items()}}
    # peft's LoRA layers multiply what their adapters give by alpha / rank.
    scalings = [getattr(module, "scaling", None) for module in modules.values() if hasattr(module, "lora_A")]
    if scales := {float(scale) for scaling in scalings if isinstance(scaling, dict) for scale in scaling.values()}:
        found["adapter_scales"] = sorted(scales)
    return found


def _text_of(module: nn.Module) -> str:
    """As `print(model)` shows it."""
    name = next(kind.__name__ for kind in type(module).__mro__ if not kind.__name__.startswith("FSDP"))
    return f"{name}({_OF_THIS_PROCESS.sub('', module.extra_repr())})"
