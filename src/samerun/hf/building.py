"""A causal language model with its adapters, its tokenizer and its loss, from the arguments that name them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

from samerun.config.arguments import bad_argument
from samerun.device.precision import declare_linear_layers_cast_only
from samerun.errors import InputError
from samerun.hf import attention, families, parallel, preference
from samerun.hf.lora import Lora
from samerun.hf.loss import causal_loss
from samerun.hf.preference import Dpo
from samerun.hf.source import ModelSource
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

    @classmethod
    def of(cls, arguments: Mapping[str, Any], has_old_defaults: bool = False) -> "Builder":
        """Reads `model`, and any `model_config`, `pretrained`, `lora` and `dpo`, as docs/hugging-face.md has them."""
        lora = None if arguments.get("lora") is None else Lora.parse(arguments["lora"])
        dpo = None if arguments.get("dpo") is None else Dpo.parse(arguments["dpo"])
        if dpo and lora and lora.modules_to_save:
            raise InputError(
                "dpo's reference shares the base, but lora.modules_to_save changes that. Remove one of them.",
                "task_args.dpo",
            )
        source = ModelSource.of(arguments)
        families.check_causal(source.config, source.name)
        if dpo and getattr(source.config, "output_router_logits", False):
            raise bad_argument("dpo", "has no router loss. Set model_config.output_router_logits to false.")
        return cls(source, arguments.get("pretrained") is not False, lora, dpo, has_old_defaults)

    def task_fields(self) -> dict[str, Any]:
        """The fields of a `Task` that describe its model. A run loads the weights only once it has sharded them."""
        return {
            "model": LazyModel(self._loaded, self._unloaded, self.is_pretrained),
            "loss": self.dpo or causal_loss,
            "layers": _refuse_pipeline if self.dpo else parallel.layers,
            "tensor_plan": parallel.tensor_plan,
        }

    def tokenizer(self) -> Tokenizer:
        try:
            return ModelTokenizer(self.source.tokenizer(), self.source.config.get_text_config().vocab_size)
        except InputError as error:
            if not is_planning.get():
                raise
            logger.warning("%s\nThis plan counts the data in bytes, so it has too many samples.", error)
            return ByteTokenizer()

    def _loaded(self) -> nn.Module:
        model = self._adapted(self.source.pretrained() if self.is_pretrained else self.source.fresh(), set())
        self._prepare_dpo(model, None)
        return model

    def _unloaded(self) -> MetaModel:
        model = self.source.unloaded() if self.is_pretrained else self.source.fresh()
        placeholders = replace_meta_parameters(model)
        if placeholders:
            placeholders.update(
                tensor for tensor in model.state_dict(keep_vars=True).values() if isinstance(tensor, Tensor)
            )
        self._adapted(model, placeholders)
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

    def _adapted(self, model: Any, placeholders: set[Tensor]) -> nn.Module:
        if self.source.changes.get("attn_implementation") is None:
            attention.install(model)
        if self.lora:
            self.lora.add_to(model, placeholders)
        if families.is_known(model):
            declare_linear_layers_cast_only(model)
        # It is loaded in eval mode. A run would leave the frozen parts so, and they would lose their dropout.
        return model.train()

    def _stored(self, names: list[str]) -> dict[str, LazyTensor]:
        weights = self.source.weights()
        return self.lora.stored(weights, names) if self.lora else {name: weights[name] for name in names}


def _refuse_pipeline(_model: object) -> NoReturn:
    raise InputError("layout has pp, but dpo runs two models on each pair. Use fsdp.", "layout")
