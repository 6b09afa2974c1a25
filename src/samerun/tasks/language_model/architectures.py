"""The task's two kinds of model, each as its tokenizer and the fields that it gives the `Task`."""

import logging
import os
from collections.abc import Mapping
from typing import Any, NoReturn

from samerun import InputError
from samerun.device.precision import declare_linear_layers_cast_only
from samerun.hf import parallel as hugging_face_parallel
from samerun.hf.building import Builder
from samerun.hf.lora import Lora
from samerun.hf.loss import causal_loss
from samerun.hf.preference import Dpo
from samerun.hf.source import ModelSource
from samerun.hf.tokenizer import ModelTokenizer
from samerun.tasks.language_model import parallel
from samerun.tasks.language_model.model import GPT, check_shape, next_token_loss
from samerun.tensors.meta import is_planning
from samerun.text.tokenizer import ByteTokenizer, Tokenizer

logger = logging.getLogger("samerun")

Architecture = tuple[Tokenizer, dict[str, Any]]


def built_in(*, width: int = 128, depth: int = 4, heads: int = 4, dropout: float = 0.0) -> Architecture:
    check_shape(width=width, depth=depth, heads=heads, dropout=dropout)
    tokenizer = ByteTokenizer()

    def build() -> GPT:
        model = GPT(vocabulary=tokenizer.vocabulary, width=width, depth=depth, heads=heads, dropout=dropout)
        declare_linear_layers_cast_only(model)
        return model

    return tokenizer, {
        "model": build,
        "loss": next_token_loss,
        "blocks": lambda model: model.blocks,
        "layers": parallel.layers,
        "tensor_plan": parallel.tensor_plan,
    }


def from_hugging_face(
    name: str | os.PathLike[str],
    context: int,
    packing: bool,
    has_old_defaults: bool,
    *,
    pretrained: bool = True,
    model_config: Mapping[str, Any] | None = None,
    lora: Mapping[str, Any] | None = None,
    dpo: Mapping[str, Any] | None = None,
) -> Architecture:
    adapters, preferences = None if lora is None else Lora.parse(lora), None if dpo is None else Dpo.parse(dpo)
    if adapters and adapters.modules_to_save and preferences:
        raise InputError(
            "dpo's reference shares the base, but lora.modules_to_save changes that. Remove one of them.",
            "task_args.dpo",
        )
    source = ModelSource(name, model_config or {})
    source.check_rows(context, packing)
    if preferences and getattr(source.config, "output_router_logits", False):
        raise InputError("dpo has no router loss. Set model_config.output_router_logits to false.", "task_args.dpo")
    return _tokenizer_of(source), {
        "model": Builder(source, pretrained, adapters, bool(preferences), has_old_defaults).as_model(),
        "loss": preferences or causal_loss,
        "layers": _refuse_pipeline if preferences else hugging_face_parallel.layers,
        "tensor_plan": hugging_face_parallel.tensor_plan,
    }


def _tokenizer_of(source: ModelSource) -> Tokenizer:
    try:
        return ModelTokenizer(source.tokenizer(), source.config.get_text_config().vocab_size)
    except InputError as error:
        if not is_planning.get():
            raise
        logger.warning("%s\nThis plan counts the data in bytes, so it has too many samples.", error)
        return ByteTokenizer()


def _refuse_pipeline(_model: object) -> NoReturn:
    raise InputError("layout has pp, but dpo runs two models on each pair. Use fsdp.", "layout")
