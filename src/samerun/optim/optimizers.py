"""Builds the optimizer: any of timm's registry, or the task's own."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.optim import Optimizer

from samerun.config import recipe
from samerun.config.words import translate
from samerun.errors import InputError, listing, suggest
from samerun.internals import compat
from samerun.optim import muon
from samerun.optim.groups import Group

Factory = Callable[[list[dict[str, Any]]], Optimizer]

_WITHOUT_TIMM = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam}
"""What timm's registry gives for these names, without the 3 s that importing it takes."""


class Builder:
    def __init__(
        self,
        settings: recipe.Optimizer,
        batch_size: int,
        weight_decay_end: float | None,
        own: Factory | None,
        groups: Sequence[Group],
    ) -> None:
        self._settings, self._own, self.groups, self.weight_decay_end = settings, own, groups, weight_decay_end
        ratio = batch_size / (settings.lr_batch or batch_size)
        self._lr_factor = ratio if self._settings.lr_scaling == "linear" else math.sqrt(ratio)
        self.own_max_norm: float | None = None
        """LAMB clips by the norm of all gradients, which the update does for it, as a rank may have only some."""
        self.name = None if own else self._settings.name.lower()
        self.label = "Task.optimizer" if own else f"optimizer.name {self._settings.name}"
        if own:
            for key in ("name", "betas", "eps", "momentum", "args"):
                if getattr(self._settings, key) != getattr(recipe.Optimizer(), key):
                    raise InputError(
                        f"optimizer.{key} has no effect, as Task.optimizer builds the optimizer. Remove one.",
                        f"optimizer.{key}",
                    )

    def build(self, tensors: Mapping[str, Tensor]) -> Optimizer:
        """An optimizer for those parameters that are in `tensors`. It has every group, even empty ones."""
        groups = [self._options(group, tensors) for group in self.groups]
        if self._own:
            optimizer = self._own(groups)
            self._check_own(optimizer, tensors)
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] * self._lr_factor
        else:
            # Scaled beforehand, as some optimizers keep the lr that they were built with.
            optimizer = _by_name(groups, self._settings, self._settings.lr * self._lr_factor)
        self._check_args(optimizer)
        _start_fused_sgd(inner := innermost(optimizer))
        if type(inner).__module__ == "timm.optim.lamb":
            self.own_max_norm, inner.defaults["max_grad_norm"] = inner.defaults["max_grad_norm"], None
        if any(group.get("is_stack") for group in inner.param_groups):
            muon.step_stacks_by_matrix(inner)
        if has_eval_point(optimizer):
            optimizer.train()
        return optimizer

    def _options(self, group: Group, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        names = [name for name in group.names if name in tensors]
        options: dict[str, Any] = {
            "params": [tensors[name] for name in names],
            "param_names": names,
            "lr_scale": group.lr_scale,
            "weight_decay_scale": group.weight_decay_scale,
        }
        # A group's value overrides the optimizer's own argument, so a task's optimizer gets only what is set.
        if self._own:
            options |= self._set_for_own()
        else:
            options["weight_decay"] = self._settings.weight_decay
        if not group.weight_decay_scale:
            options["weight_decay"] = 0.0
        options |= muon.OPTIONS[group.algorithm]
        return options | {key: tuple(value) if isinstance(value, list) else value for key, value in group.args.items()}

    def _check_args(self, optimizer: Optimizer) -> None:
        """PyTorch keeps any key of a group, and checks the values only of its own arguments."""
        defaults = innermost(optimizer).defaults
        for key, value in [item for group in self.groups for item in group.args.items()]:
            if key not in defaults:
                fault = f"which is no option of {describe(optimizer)}.{suggest(key, defaults)}"
            elif defaults[key] is not None and _form(value) != _form(defaults[key]):
                fault = f"which is {value!r}, but must be like {defaults[key]!r}."
            elif not any(_form(group.get(key)) == _form(value) for group in optimizer.param_groups):
                fault = "which Task.optimizer left out. It must build on the groups that it is given."
            else:
                continue
            raise InputError(f"optimizer.groups has args.{key}, {fault}", "optimizer.groups")

    def _set_for_own(self) -> dict[str, float]:
        settings = self._settings
        return {key: getattr(settings, key) for key in ("lr", "weight_decay") if key in settings.model_fields_set}

    def _check_own(self, optimizer: object, tensors: Mapping[str, Tensor]) -> None:
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"Task.optimizer must return an Optimizer, but gave a {type(optimizer).__name__}.")
        _refuse_unless_steppable(optimizer)
        scales = {tensor: group.get("lr_scale", 1.0) for group in optimizer.param_groups for tensor in group["params"]}
        wanted = {name: group.lr_scale for group in self.groups for name in group.names if name in tensors}
        if lost := [name for name, scale in wanted.items() if scales.get(tensors[name]) != scale]:
            raise InputError(
                f"Task.optimizer left out {listing(lost)}, or their lr_scale. It must build on the groups that "
                "it is given; use optimizer.freeze for what should not train."
            )
        if len(scales) > len(wanted):
            raise InputError("Task.optimizer added tensors that are no trainable parameters of the model.")
        if (self._settings.weight_decay or self.weight_decay_end) and "weight_decay" not in optimizer.defaults:
            key = "optimizer.weight_decay" if self._settings.weight_decay else "schedule.weight_decay_end"
            raise InputError(f"{key} has no effect, as {describe(optimizer)} has no weight decay. Remove it.", key)
        regrouped = [group for group in optimizer.param_groups if "lr_scale" not in group]
        for key, value in self._set_for_own().items():
            if regrouped and all(group.get(key, 0.0) != value for group in optimizer.param_groups):
                raise InputError(
                    f"optimizer.{key} has no effect, as Task.optimizer makes groups of its own. "
                    "Build on the groups that it is given, or remove the setting.",
                    f"optimizer.{key}",
                )


def _form(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_form(item) for item in value]
    return float if isinstance(value, int | float | Tensor) and not isinstance(value, bool) else type(value)


def has_eval_point(optimizer: object) -> TypeGuard[Any]:
    """Whether it trains at one point and is scored at another, as the schedule-free ones are."""
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer that holds the state. A wrapper such as timm's Lookahead shares only its groups."""
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer) and inner is not optimizer and inner.param_groups is optimizer.param_groups:
            return innermost(inner)
    return optimizer


def describe(optimizer: Optimizer) -> str:
    inner, name = innermost(optimizer), type(optimizer).__name__
    return name if inner is optimizer else f"{name}({type(inner).__name__})"


def _refuse_unless_steppable(optimizer: Optimizer) -> None:
    closure = inspect.signature(innermost(optimizer).step).parameters.get("closure")
    if closure and closure.default is inspect.Parameter.empty:
        lack = "a closure to compute the loss again, and a step computes it once"
    elif getattr(optimizer, "is_second_order", False):
        lack = "second derivatives, and a step keeps no graph for them"
    elif any(group.get("lr") is None for group in optimizer.param_groups):
        raise InputError("Task.optimizer gives an optimizer with no lr to schedule. Set optimizer.lr.")
    else:
        return
    raise InputError(f"Task.optimizer gives {describe(optimizer)}, which needs {lack}. Choose another optimizer.")


def takes_scale_and_skip(optimizer: Optimizer) -> bool:
    """Whether `step` reads the tensors `grad_scale` and `found_inf`, as PyTorch's fused optimizers do."""
    kinds = torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad
    return type(optimizer) in kinds and all(
        # On its first step, fused SGD dampens wrongly unless it makes the buffers itself; see below.
        group.get("fused") and not group.get("dampening")
        for group in optimizer.param_groups
    )


def _start_fused_sgd(optimizer: Optimizer) -> None:
    # Fused SGD leaves its momentum uninitialised if its first step is skipped, and fails when only some
    # parameters have one. Without dampening, starting from zero is the same.
    if isinstance(optimizer, torch.optim.SGD) and takes_scale_and_skip(optimizer):
        for group in optimizer.param_groups:
            for tensor in group["params"] if group["momentum"] else ():
                optimizer.state[tensor]["momentum_buffer"] = torch.zeros_like(tensor)


def _by_name(groups: list[dict[str, Any]], settings: recipe.Optimizer, lr: float) -> Optimizer:
    name = settings.name.lower()
    arguments = {key: getattr(settings, key) for key in ("betas", "eps", "momentum")}
    arguments = {key: value for key, value in arguments.items() if value is not None} | settings.args
    if "betas" in arguments:
        arguments["betas"] = tuple(arguments["betas"])
    kind, defaults = _WITHOUT_TIMM.get(name) or _look_up(name), {}
    accepted = inspect.signature(kind).parameters
    for key in arguments.keys() - accepted.keys():
        setting = f"optimizer.args.{key}" if key in settings.args else f"optimizer.{key}"
        raise InputError(f"{setting} is not an argument of {name}.{suggest(key, accepted)} Remove it.", setting)
    if "betas" in arguments and len(arguments["betas"]) != (count := len(accepted["betas"].default or range(2))):
        raise InputError(f"optimizer.betas must have {count} values for {name}.", "optimizer.betas")
    if kind is torch.optim.SGD and (arguments.get("momentum") == 0 or arguments.get("dampening")):
        defaults["nesterov"] = False  # timm's sgd is Nesterov's, which PyTorch refuses with these
    if not arguments.keys() & {"fused", "foreach"}:
        tensors = [tensor for group in groups for tensor in group["params"]]
        is_fusable = "fused" in accepted and all(tensor.is_floating_point() for tensor in tensors)
        is_dampened = any(options.get("dampening") for options in (arguments, *groups))
        if is_fusable and compat.has_fused_kernel(kind, tensors) and not is_dampened:
            defaults["fused"] = True
        elif "foreach" in accepted and kind.__module__.startswith("torch."):
            defaults["foreach"] = True  # timm's own choose foreach wherever it serves their options
    try:
        options: dict[str, Any] = defaults | {"lr": lr, "weight_decay": 0.0} | arguments
        return kind(groups, **options) if name in _WITHOUT_TIMM else _from_timm(name, groups, options)
    except (ValueError, TypeError, AssertionError, RuntimeError) as error:
        raise InputError(f"optimizer.name {name} does not accept these settings: {error}", "optimizer") from None


def _from_timm(name: str, groups: list[dict[str, Any]], options: dict[str, Any]) -> Optimizer:
    from timm.optim import create_optimizer_v2

    # Its factory drops these where its registry does not list them, though the class may take them.
    own = {key: options[key] for key in ("betas", "eps", "momentum") if key in options}
    return create_optimizer_v2([own | group for group in groups], name, **options)


def _look_up(name: str) -> Any:
    """The class that timm has under this name."""
    from timm import optim

    base, known = name.removeprefix("lookahead_"), optim.list_optimizers()
    if base not in known:
        hint = (
            translate("optimizer.name", base)
            or suggest(base, known)
            or " timm.optim.list_optimizers() lists the names."
        )
        raise InputError(f"optimizer.name is {name!r}, which timm does not know.{hint}", "optimizer.name")
    info = optim.get_optimizer_info(base)
    if info.second_order:
        raise InputError(
            f"optimizer.name is {name}, which needs second derivatives, and a step keeps no graph for them. "
            "Choose another optimizer.",
            "optimizer.name",
        )
    try:
        return optim.get_optimizer_class(base, bind_defaults=False)
    except (ImportError, AssertionError) as error:
        raise InputError(f"optimizer.name is {name}, which cannot be loaded: {error}", "optimizer.name") from None
