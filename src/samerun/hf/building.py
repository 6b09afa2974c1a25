"""A causal language model with its adapters, its tokenizer and its loss, from the arguments that name them."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from samerun.config.arguments import bad_argument
from samerun.errors import InputError
from samerun.hf import pipeline, preference
from samerun.hf.abilities import Abilities
from samerun.hf.lora import Lora
from samerun.hf.loss import causal_loss
from samerun.hf.preference import Dpo
from samerun.hf.probing import probe
from samerun.hf.source import ModelSource
from samerun.hf.tensor_plan import tensor_plan
from samerun.hf.tokenizer import ModelTokenizer
from samerun.tensors.lazy import LazyTensor
from samerun.tensors.meta import LazyModel, MetaModel, is_planning, replace_meta_parameters
from samerun.text.tokenizer import ByteTokenizer, Tokenizer

logger = logging.getLogger("samerun")


@dataclass(frozen=True)
class Builder:
    source: ModelSource
    is_pretrained: bool
    lora: Lora | None
    dpo: Dpo | None
    has_old_defaults: bool
    arguments: Mapping[str, Any]

    @classmethod
    def of(cls, arguments: Mapping[str, Any], has_old_defaults: bool = False) -> "Builder":
        """Reads `model`, and any `model_config`, `pretrained`, `lora` and `dpo`, from a task's arguments."""
        lora = None if arguments.get("lora") is None else Lora.parse(arguments["lora"], has_old_defaults)
        dpo = None if arguments.get("dpo") is None else Dpo.parse(arguments["dpo"])
        if dpo and lora and lora.modules_to_save:
            raise InputError(
                "dpo's reference shares the base, but lora.modules_to_save changes that. Remove one of them.",
                "task_args.dpo",
            )
        source = ModelSource.of(arguments, has_old_defaults)
        if dpo and getattr(source.config.get_text_config(decoder=True), "output_router_logits", False):
            raise bad_argument("dpo", "has no router loss. Set model_config.output_router_logits to false.")
        return cls(source, arguments.get("pretrained") is not False, lora, dpo, has_old_defaults, arguments)

    def saved(self) -> dict[str, Any]:
        """As JSON, for `restored`."""
        own = {**self.arguments, "model": self.source.name, "has_old_defaults": self.has_old_defaults}
        return dict(json.loads(json.dumps(own, default=str)))

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> "Builder":
        return cls.of(saved, saved["has_old_defaults"])

    def task_fields(self, context: int, is_packed: bool) -> dict[str, Any]:
        """The fields of a `Task` that describe its model. A run loads the weights only once it has sharded them."""
        longest = getattr(self.source.config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
        if 0 < longest < context:
            problem = f"is {context}, but {self.source.name} has {longest} positions. Set it to {longest} or less."
            raise bad_argument("context", problem)
        abilities = self._abilities  # which refuses a model that cannot be trained
        asked = self.source.changes.get("text_config", self.source.changes).get("output_router_logits")
        if asked and abilities.router_loss_factor is None and not self.has_old_defaults:
            problem = (
                f"has output_router_logits, but Transformers has no router loss for {self.source.name}. Remove it."
            )
            raise bad_argument("model_config", problem)
        rows = context, is_packed
        return {
            "model": BuiltModel(partial(self._loaded, rows), partial(self._unloaded, rows), self.is_pretrained, self),
            "loss": self.dpo or causal_loss,
            "layers": _refuse_pipeline if self.dpo else partial(pipeline.layers, context=context, is_packed=is_packed),
            "tensor_plan": tensor_plan,
        }

    @cached_property
    def _abilities(self) -> Abilities:
        with torch.device("meta"):
            model = self.source.fresh()
        return probe(model, self.source.name, self.source.changes.get("attn_implementation") is not None)

    def tokenizer(self) -> Tokenizer:
        try:
            return ModelTokenizer(self.source.tokenizer(), self.source.config.get_text_config().vocab_size)
        except InputError as error:
            if not is_planning.get():
                raise
            logger.warning("%s\nThis plan counts the data in bytes, so it has too many samples.", error)
            return ByteTokenizer()

    def _loaded(self, rows: tuple[int, bool]) -> nn.Module:
        model = self._adapted(self.source.pretrained() if self.is_pretrained else self.source.fresh(), set(), rows)
        self._prepare_dpo(model, None)
        return model

    def _unloaded(self, rows: tuple[int, bool]) -> MetaModel:
        model = self.source.unloaded() if self.is_pretrained else self.source.fresh()
        placeholders = replace_meta_parameters(model)
        if placeholders:
            placeholders.update(
                tensor for tensor in model.state_dict(keep_vars=True).values() if isinstance(tensor, Tensor)
            )
        self._adapted(model, placeholders, rows)
        names = [name for name, tensor in model.state_dict(keep_vars=True).items() if tensor in placeholders]
        copies = self._prepare_dpo(model, placeholders)
        not_from_init = () if self.has_old_defaults else preference.REFERENCE_TENSORS
        return MetaModel(model, placeholders, partial(self._stored, names), copies, not_from_init)

    def _prepare_dpo(self, model: nn.Module, placeholders: set[Tensor] | None) -> dict[str, str]:
        if not self.dpo or (self.has_old_defaults and self.lora):
            return {}
        copies = preference.add_reference(model, placeholders)
        if not self.has_old_defaults:
            preference.keep_in_eval_mode(model)
        return copies

    def _adapted(self, model: Any, placeholders: set[Tensor], rows: tuple[int, bool]) -> nn.Module:
        """`rows` are their length, and whether they are packed."""
        self._abilities.install(model)
        model.samerun_summary = self._abilities.summary(*rows)
        model.samerun_obstacles = self._abilities.obstacles(model, *rows)
        if self.lora:
            self.lora.add_to(model, placeholders)
        # It is loaded in eval mode. A run would leave the frozen parts so, and they would lose their dropout.
        return model.train()

    def _stored(self, names: list[str]) -> dict[str, LazyTensor]:
        weights = self.source.weights()
        return self.lora.stored(weights, names) if self.lora else {name: weights[name] for name in names}


@dataclass(frozen=True)
class BuiltModel(LazyModel):
    builder: Builder
    """A run records it, so that an export needs neither the task's code nor its `task_args`."""


def _refuse_pipeline(_model: object) -> NoReturn:
    raise InputError("layout has pp, but dpo runs two models on each pair. Use fsdp.", "layout")
