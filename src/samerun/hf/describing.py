"""What a checkpoint records of a Transformers model, and how the model is built again from that."""

import json
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from samerun.errors import InputError


def class_of(model: nn.Module) -> type | None:
    """The Transformers model that it is. fsdp and users make classes of their own from those."""
    own = (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models."))
    return next(own, None) if hasattr(model, "save_pretrained") else None


def without_peft(model: nn.Module) -> Any:
    """The model inside a `PeftModel`, or else the model itself."""
    peft = sys.modules.get("peft")
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def describe(given: Any) -> dict[str, Any] | None:
    """What a checkpoint records, so that a folder can be exported without the task's code."""
    model = without_peft(given)
    if (kind := class_of(model)) is None:
        return None
    generation = getattr(model, "generation_config", None)
    try:
        texts: dict[str, Any] = {
            "config": model.config.to_json_string(use_diff=False),
            "generation": generation and generation.to_json_string(),
        }
        # A model that `Builder` has made gets its adapters exported by `Lora`.
        if getattr(given, "peft_config", None) and not hasattr(model, "samerun_files"):
            texts["peft"] = {"active": _active_adapters(given), "is_wrapped": given is not model}
    except (TypeError, ValueError):  # a task has put an object in the config, which must not cost a save
        return None
    return {"class": kind.__name__, **texts}


def _active_adapters(model: Any) -> dict[str, str]:
    """Each one's config, as peft saves it."""
    layers = [module for module in model.modules() if isinstance(getattr(module, "active_adapters", None), list)]
    names = layers[0].active_adapters if layers else model.peft_config
    return {name: json.dumps(model.peft_config[name].to_dict(), default=sorted) for name in names}


def skeleton_of(described: Mapping[str, Any]) -> Any:
    import transformers

    kind = getattr(transformers, described["class"], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise InputError(f"This Transformers has no model {described['class']}. Export to a .safetensors file.")
    config_class: Any = kind.config_class
    with torch.device("meta"):
        return kind(config_class.from_dict(public_settings(json.loads(described["config"]))))


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A private key can name an attention kernel, which Transformers would fetch from the hub and run."""
    return {
        key: public_settings(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in settings.items()
        if key[:1] != "_" and key not in ("auto_map", "attn_implementation")
    }


def has_router_loss(model: nn.Module) -> bool:
    """Whether a Transformers model in it is set to compute one."""
    return any(getattr(vars(module).get("config"), "output_router_logits", False) is True for module in model.modules())
