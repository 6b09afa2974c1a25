"""Which parameters train, and with what factors on the learning rate and weight decay."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from samerun.config import Config, recipe
from samerun.config.duration import Duration
from samerun.config.phases import PhaseSettings
from samerun.errors import InputError, listing, suggest
from samerun.optim import muon
from samerun.task import Task

MAIN = "main"
"""The name, as in a checkpoint, of the one phase of a task without `Task.phases`."""


@dataclass(frozen=True)
class Group:
    names: tuple[str, ...]
    lr_scale: float
    weight_decay_scale: float
    args: dict[str, Any] = field(default_factory=dict)
    starts: tuple[str, ...] = ()
    """Durations. The parameters are frozen until all have passed."""
    algorithm: muon.Algorithm = ""


@dataclass(frozen=True)
class Grouping:
    """What one optimizer is to update."""

    settings: recipe.Optimizer
    trains: Sequence[str] = ("*",)
    has_own_groups: bool = True
    """Whether `settings.groups` is for this optimizer alone, so that each entry must match some of its parameters."""
    has_old_defaults: bool = False


def groupings_of(task: Task, config: Config) -> dict[str, Grouping]:
    known = task.phases or {}
    for name in config.phases:
        if name not in known:
            hint = (suggest(name, known) or f" It has {listing(known)}.") if known else " It has none."
            raise InputError(f"phases.{name} is none of Task.phases.{hint}", f"phases.{name}")
    return {
        name: Grouping(
            config.recipe_of(name).optimizer,
            phase.trains,
            has_own_groups="groups" in config.phases.get(name, PhaseSettings()).optimizer,
            has_old_defaults=config.has_old_defaults,
        )
        for name, phase in known.items()
    } or {MAIN: Grouping(config.optimizer, has_old_defaults=config.has_old_defaults)}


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


def freeze(model: nn.Module, settings: recipe.Optimizer, has_old_defaults: bool) -> None:
    names = _Names(model)
    frozen = names.require(settings.freeze, "optimizer.freeze")
    if settings.train_only:
        frozen |= names.parameters.keys() - names.require(settings.train_only, "optimizer.train_only")
    for pattern in () if has_old_defaults else settings.train_only:
        if not any(names.parameters[name].requires_grad for name in names.find([pattern])):
            raise InputError(
                f"optimizer.train_only has {pattern!r}, which names only what the task has frozen, so it would not "
                "train.\nRemove the pattern, or build the model with requires_grad on for it.",
                "optimizer.train_only",
            )
    if not any(tensor.requires_grad and name not in frozen for name, tensor in names.parameters.items()):
        raise InputError(
            "The model has no parameter left to train. Check optimizer.freeze, optimizer.train_only and "
            "the model's requires_grad.",
            "optimizer.freeze",
        )
    for name in frozen:
        names.parameters[name].requires_grad_(False)


def make_groups(
    model: nn.Module, blocks: Sequence[nn.Module], groupings: Mapping[str, Grouping]
) -> dict[str, list[Group]]:
    """Group the trainable parameters of the bare model for each phase, before a layout renames or reshapes them."""
    names = _Names(model)
    trainable = [name for name, tensor in names.parameters.items() if tensor.requires_grad]
    groups, left = {}, set(trainable)
    for phase, grouping in groupings.items():
        matched = names.require(grouping.trains, f"Task.phases[{phase!r}].trains")
        if not (own := [name for name in trainable if name in matched]):
            raise InputError(f"Task.phases[{phase!r}].trains matches only frozen parameters, so it would do nothing.")
        _require_matches(names, grouping.settings, own if grouping.has_own_groups else trainable)
        algorithms = {}
        if muon.is_muon(grouping.settings) and not grouping.has_old_defaults:
            algorithms = muon.algorithms(model, blocks, {names.parameters[name] for name in matched})
        groups[phase] = _group(model, blocks, names, own, grouping.settings, algorithms)
        left -= matched
    if left:
        raise InputError(
            f"No phase trains {listing(name for name in trainable if name in left)}.\n"
            "Add them to a phase's trains, or to optimizer.freeze."
        )
    return groups


def _require_matches(names: _Names, settings: recipe.Optimizer, trained: list[str]) -> None:
    for rule in settings.groups:
        if names.require([rule.match], "optimizer.groups").isdisjoint(trained):
            is_frozen = not any(names.parameters[name].requires_grad for name in names.find([rule.match]))
            raise InputError(
                f"optimizer.groups has the pattern {rule.match!r}, which matches only "
                f"{'frozen parameters' if is_frozen else 'parameters of another phase'}. Remove it.",
                "optimizer.groups",
            )


def _group(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    names: _Names,
    trained: list[str],
    settings: recipe.Optimizer,
    algorithms: Mapping[Tensor, muon.Algorithm],
) -> list[Group]:
    undecayed = names.require(settings.no_decay, "optimizer.no_decay")
    undecayed |= names.find(["bias", "*.bias", *getattr(model, "no_weight_decay", tuple)()])
    undecayed |= {name for name in trained if names.parameters[name].ndim <= 1}
    rules = [(rule, names.find([rule.match])) for rule in settings.groups]
    layer_scales = _layer_scales(model, blocks, settings.layer_decay) if settings.layer_decay else {}

    members: dict[str, tuple[Group, list[str]]] = {}
    for name in trained:
        applying = [rule for rule, matched in rules if name in matched]
        args = {key: value for rule in applying for key, value in rule.args.items()}
        if (algorithm := algorithms.get(names.parameters[name], "")) and isinstance(args.get("use_muon"), bool):
            algorithm = muon.chosen(args.pop("use_muon"), algorithm, name, names.parameters[name])
        lr_scale = layer_scales.get(name, 1.0) * (muon.adamw_lr_scale(settings) if algorithm == "AdamW" else 1.0)
        group = Group(
            names=(),
            lr_scale=lr_scale * math.prod(rule.lr_scale for rule in applying),
            weight_decay_scale=float(name not in undecayed) * math.prod(rule.weight_decay_scale for rule in applying),
            args=args,
            starts=tuple(rule.start for rule in applying if Duration.parse(rule.start).amount),
            algorithm=algorithm,
        )
        members.setdefault(repr(group), (group, []))[1].append(name)
    return [replace(group, names=tuple(own)) for group, own in members.values()]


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
