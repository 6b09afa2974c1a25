"""Direct preference optimization (Rafailov et al., 2023): raises a chosen answer's odds against a rejected one's."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samerun.config.arguments import bad_argument, check_keys
from samerun.hf.loss import row_losses
from samerun.model.step_context import in_eval_mode
from samerun.tensors.meta import placeholder

REFERENCE = "reference"
REFERENCE_TENSORS = f"{REFERENCE}.*", f"*.lora_*.{REFERENCE}.*"
_TRAINED = "default"
"""peft's name for the adapter that trains."""


@dataclass(frozen=True)
class Dpo:
    beta: float

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "Dpo":
        check_keys("dpo", settings, ["beta"])
        if type(beta := settings.get("beta", 0.1)) not in (int, float) or not 0 < beta < float("inf"):
            raise bad_argument("dpo.beta", f"is {beta!r}. Set it to a number above 0, such as 0.1.")
        return cls(beta)

    def __call__(self, model: Any, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The batch's rows are each pair's chosen answer and then its rejected one."""
        with torch.no_grad(), _reference_of(model) as reference:
            before = row_losses(reference, batch)
        chosen, rejected = (self.beta * (before - row_losses(model, batch))).view(-1, 2).unbind(1)
        margins = chosen - rejected
        return {
            "loss": -F.logsigmoid(margins).mean(),
            "margin": margins.mean(),
            "accuracy": (margins > 0).float().mean(),
        }


def add_reference(model: Any, placeholders: set[Tensor] | None) -> dict[str, str]:
    """Give the model a frozen copy of its adapters, or else of itself, and pair the copies' names with the originals'.

    With `placeholders`, the copies join those, and get their values once the run has its starting weights.
    """
    layers, before = _adapted_layers(model), model.state_dict().keys()
    for layer in layers:
        for part in filter(None, [layer.lora_A, layer.lora_B, layer.lora_magnitude_vector]):
            part[REFERENCE] = _frozen_copy(part[_TRAINED], placeholders)
        if _TRAINED in layer.lora_variant:  # DoRA
            layer.lora_variant[REFERENCE] = layer.lora_variant[_TRAINED]
        layer.lora_dropout[REFERENCE], layer.scaling[REFERENCE] = nn.Identity(), layer.scaling[_TRAINED]
    if not layers:
        setattr(model, REFERENCE, _frozen_copy(model, placeholders))
    copies = [name for name in model.state_dict() if name not in before]
    return {name: name.removeprefix(f"{REFERENCE}.").replace(f".{REFERENCE}.", f".{_TRAINED}.") for name in copies}


def keep_in_eval_mode(model: nn.Module) -> None:
    """Dropout of any kind would make the model differ from its reference before it has learned anything."""
    model.train = partial(_stay_in_eval_mode, model.eval())  # type: ignore[method-assign]


def _stay_in_eval_mode(model: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(model, False)


def _frozen_copy(module: Any, placeholders: set[Tensor] | None) -> nn.Module:
    memo: dict[int, Any] = {id(module.config): module.config} if hasattr(module, "config") else {}
    for tensor in module.parameters() if placeholders is not None else ():
        memo[id(tensor)] = nn.Parameter(placeholder(tensor.shape, tensor.dtype), requires_grad=False)
    frozen = copy.deepcopy(module, memo).requires_grad_(False).eval()
    for inner in frozen.modules():  # `samerun plan` sees a parameter only when it is registered
        for key, parameter in list(inner.named_parameters(recurse=False)):
            setattr(inner, key, parameter)
    if placeholders is not None:
        placeholders.update(frozen.state_dict(keep_vars=True).values())
    return frozen


def _adapted_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "base_layer")]


@contextmanager
def _reference_of(model: Any) -> Iterator[Any]:
    """The frozen copy, or else the model with its frozen adapters. Under the defaults of v0.1 it has none of those."""
    if hasattr(model, REFERENCE):
        yield getattr(model, REFERENCE)
        return
    layers = _adapted_layers(model)
    try:
        for layer in layers:
            layer._active_adapter = [REFERENCE]  # peft's own switch would also change which of them train
        with in_eval_mode(model):
            yield model
    finally:
        for layer in layers:
            layer._active_adapter = [_TRAINED]
