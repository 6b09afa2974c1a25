"""What a model is made of beside its tensors' shapes, taken before a layout changes its modules."""

import re
from typing import Any

from torch import nn

from samerun.hf.pretrained import describe

_OF_THIS_PROCESS = re.compile(r" at 0x[0-9a-f]+|,? ?device=[\w:'\"]+")


def structure_of(model: nn.Module) -> dict[str, Any]:
    """Its entries in the record of a run."""
    modules = dict(model.named_modules())
    found: dict[str, Any] = {"modules": {name: _text_of(module) for name, module in modules.items()}}
    # peft's LoRA layers multiply what their adapters give by alpha / rank.
    adapted = (module for module in modules.values() if hasattr(module, "lora_A"))
    if scales := {scale for module in adapted for scale in _values(getattr(module, "scaling", None))}:
        found["adapter_scales"] = sorted(scales)
    return found | ({"transformers": described} if (described := describe(model)) else {})


def _text_of(module: nn.Module) -> str:
    """As `print(model)` shows it."""
    name = next(kind.__name__ for kind in type(module).__mro__ if not kind.__name__.startswith("FSDP"))
    return f"{name}({_OF_THIS_PROCESS.sub('', module.extra_repr())})"


def _values(scaling: object) -> list[float]:
    return [float(value) for value in (scaling.values() if isinstance(scaling, dict) else ())]
