"""What a checkpoint records of a Transformers model, and how the model is built again from that."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from samerun.errors import InputError


def class_of(model: nn.Module) -> type | None:
    """The Transformers model that it is. fsdp and users make classes of their own from those."""
    own = (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models."))
    return next(own, None) if hasattr(model, "save_pretrained") else None


def describe(model: Any) -> dict[str, Any] | None:
    """What a checkpoint records, so that a folder can be exported without the task's code."""
    if (kind := class_of(model)) is None:
        return None
    generation = getattr(model, "generation_config", None)
    try:
        texts = {
            "config": model.config.to_json_string(use_diff=False),
            "generation": generation and generation.to_json_string(),
        }
    except (TypeError, ValueError):  # a task has put an object in the config, which must not cost a save
        return None
    return {"class": kind.__name__, **texts}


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
