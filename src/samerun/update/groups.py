"""Which parameters train, and with what share of the learning rate and weight decay."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from samerun.config import recipe
from samerun.errors import InputError, listing, suggest


@dataclass(frozen=True)
class Group:
    names: tuple[str, ...]
    lr_scale: float
    weight_decay_scale: float


class _Names:
    """A model's parameters under their first names. A tied one is matched by any of its names."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = dict(model.named_parameters())
        first = {parameter: name for name, parameter in self.parameters.items()}
        self._first = {name: first[tensor] for name, tensor in model.named_parameters(remove_duplicate=False)}

    def find(self, patterns: Iterable[str]) -> set[str]:
        return {first for pattern in patterns for name, first in self._first.items() if fnmatchcase(name, pattern)}

    def require(self, patterns: Sequence[str], setting: str) -> set[str]:
        for pattern in patterns:
            if not self.find([pattern]):
                hint = f" Did you mean {pattern}.*?" if self.find([f"{pattern}.*"]) else ""
                raise InputError(
                    f"{setting} has the pattern {pattern!r}, which matches no parameter."
                    f"{hint or suggest(pattern, self._first)}\nPatterns match whole names: {listing(self._first)}.",
                    setting,
                )
        return self.find(patterns)


def freeze(model: nn.Module, settings: recipe.Optimizer) -> None:
    names = _Names(model)
    frozen = names.require(settings.freeze, "optimizer.freeze")
    if settings.train_only:
        frozen |= names.parameters.keys() - names.require(settings.train_only, "optimizer.train_only")
    if not any(tensor.requires_grad and name not in frozen for name, tensor in names.parameters.items()):
        raise InputError(
            "The model has no parameter left to train. Check optimizer.freeze, optimizer.train_only and "
            "the model's requires_grad.",
            "optimizer.freeze",
        )
    for name in frozen:
        names.parameters[name].requires_grad_(False)


def make_groups(model: nn.Module, blocks: Sequence[nn.Module], settings: recipe.Optimizer) -> list[Group]:
    """Group the trainable parameters of the bare model, before any layout renames or reshapes them."""
    names = _Names(model)
    trainable = {name: tensor for name, tensor in names.parameters.items() if tensor.requires_grad}
    undecayed = names.require(settings.no_decay, "optimizer.no_decay")
    undecayed |= names.find(["bias", "*.bias", *getattr(model, "no_weight_decay", tuple)()])
    undecayed |= {name for name, tensor in trainable.items() if tensor.ndim <= 1}
    rules = [(rule, names.require([rule.match], "optimizer.groups")) for rule in settings.groups]
    for rule, matched in rules:
        if not matched & trainable.keys():
            raise InputError(
                f"optimizer.groups has the pattern {rule.match!r}, which matches only frozen parameters. Remove it.",
                "optimizer.groups",
            )
    layer_scales = _layer_scales(model, blocks, settings.layer_decay) if settings.layer_decay else {}

    members: dict[tuple[float, float], list[str]] = {}
    for name in trainable:
        applying = [rule for rule, matched in rules if name in matched]
        lr_scale = layer_scales.get(name, 1.0) * math.prod(rule.lr_scale for rule in applying)
        decay_scale = float(name not in undecayed) * math.prod(rule.weight_decay_scale for rule in applying)
        members.setdefault((lr_scale, decay_scale), []).append(name)
    return [Group(tuple(group), *scales) for scales, group in members.items()]


def _layer_scales(model: nn.Module, blocks: Sequence[nn.Module], decay: float) -> dict[str, float]:
    if matcher := getattr(model, "group_matcher", None):
        from timm.models import group_parameters

        layers: dict[str, int] = group_parameters(model, matcher(coarse=False), reverse=True)
    else:
        layers = _layers_around_blocks(model, blocks)
    last = max(layers.values())
    return {name: decay ** (last - layer) for name, layer in layers.items()}


def _layers_around_blocks(model: nn.Module, blocks: Sequence[nn.Module]) -> dict[str, int]:
    """What precedes the blocks, each block with what lies between it and the next, and the rest."""
    if not blocks:
        raise InputError(
            "optimizer.layer_decay needs layers, but the model has neither blocks nor a group_matcher.\n"
            "Give Task.blocks, or use optimizer.groups.",
            "optimizer.layer_decay",
        )
    block_of = {tensor: number for number, block in enumerate(blocks, 1) for tensor in block.parameters()}
    layers, layer = {}, 0
    for name, tensor in model.named_parameters():
        layer = block_of.get(tensor, layer + (layer == len(blocks)))
        layers[name] = layer
    return layers
