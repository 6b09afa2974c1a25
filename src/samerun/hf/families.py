"""What a model allows. This file alone goes by `model_type`; tests/tasks/test_hugging_face.py proves every entry.

Any other causal language model trains too, through its own forward, unpacked and on data-parallel layouts.
"""

from typing import Any

from torch import nn

from samerun.config.arguments import bad_argument
from samerun.errors import InputError, listing
from samerun.hf.describing import class_of

_PLAIN_HEAD = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gpt2", "gpt_neox", "olmo2", "phi", "phi3", "smollm3"),
    *("starcoder2", "mixtral", "qwen2_moe", "qwen3_moe", "olmoe"),
)
"""The logits are the head's output on the base model's, with no scale or cap."""
_CAPPED_HEAD = ("gemma2", "gemma3_text")
"""That output is soft-capped at `final_logit_softcapping`, if the config sets it."""
_SCALED_HEAD = ("granite",)
"""That output, of a head without a bias, is divided by `logits_scaling`."""
_SLIDING = "mistral", "mixtral", "phi3", "qwen3_moe", "starcoder2"
"""All their layers have a sliding window, if the config sets one."""

KNOWN = (*_PLAIN_HEAD, *_CAPPED_HEAD, *_SCALED_HEAD)
"""Tokens meet only in attention, whose mask starts anew wherever `position_ids` do. So rows can be packed."""


def unwrapped(model: Any) -> Any:
    """The Transformers model inside a peft model with plain LoRA. Other methods need the wrapper's own forward."""
    config = getattr(model, "active_peft_config", None)
    is_plain_lora = config and config.peft_type == "LORA" and not config.alora_invocation_tokens
    return model.get_base_model() if is_plain_lora else model


def is_known(model: Any) -> bool:
    """Whether it can take packed rows and samerun's attention, and be split by Transformers' plans."""
    return class_of(model) is not None and model.config.model_type in KNOWN


def has_known_head(model: Any) -> bool:
    """Whether its logits can be computed in chunks, from the base model's output and the head's weight."""
    own: Any = class_of(model)
    return (
        is_known(model) and type(model).forward is own.forward and isinstance(model.get_output_embeddings(), nn.Linear)
    )


def logits_divisor(config: Any) -> float | None:
    return config.logits_scaling if config.model_type in _SCALED_HEAD else None


def logits_cap(config: Any) -> float | None:
    return config.final_logit_softcapping if config.model_type in _CAPPED_HEAD else None


def window_of(config: Any, layer: int) -> int | None:
    """How many tokens a query of this layer sees at most."""
    kinds = getattr(config, "layer_types", None)
    slides = kinds[layer] == "sliding_attention" if kinds else config.model_type in _SLIDING
    return config.sliding_window if slides else None


def check_causal(config: Any, name: str) -> None:
    from transformers.models.auto import modeling_auto

    text, kind = config.get_text_config(), config.model_type
    is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(text, "is_decoder", False)
    looks_ahead = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    is_decoder = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.is_encoder_decoder
    if not is_decoder or is_encoder or looks_ahead or not getattr(text, "is_causal", True):
        raise InputError(
            f"{name} is no causal language model (its type is {kind}). Choose one, or write a task of your own.",
            "task_args.model",
        )


def check_rows(config: Any, name: str, context: int, packing: bool) -> None:
    text = config.get_text_config()
    if 0 < (longest := getattr(text, "max_position_embeddings", None) or 0) < context:
        raise bad_argument("context", f"is {context}, but {name} has {longest} positions. Set it to {longest} or less.")
    if packing and config.model_type not in KNOWN:
        raise InputError(
            f"Packed documents might see each other in a model of type {config.model_type}. "
            f"Set task_args.packing to false.\nPacking works with {listing(sorted(KNOWN), 30)}.",
            "task_args.packing",
        )
    rope = getattr(text, "rope_parameters", None) or {}
    if packing and rope.get("rope_type") == "longrope" and context > rope["original_max_position_embeddings"]:
        raise InputError(
            f"In {name}, a document of over {rope['original_max_position_embeddings']} tokens changes the "
            "rotary frequencies of those beside it. Lower context to that, or set task_args.packing to false.",
            "task_args.packing",
        )
