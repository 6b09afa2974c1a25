"""The Hugging Face model with its adapters: loaded for a caller, or in placeholders for a run to load once sharded."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from samerun.device.precision import declare_linear_layers_cast_only
from samerun.hf import attention, nf4, preference
from samerun.hf.families import KNOWN_HEAD
from samerun.hf.lora import Lora
from samerun.hf.source import ModelSource
from samerun.tensors.lazy import LazyTensor
from samerun.tensors.meta import LazyModel, MetaModel, replace_meta_parameters


@dataclass(frozen=True)
class Builder:
    source: ModelSource
    is_pretrained: bool
    lora: Lora | None
    is_dpo: bool
    has_old_defaults: bool

    def as_model(self) -> LazyModel:
        return LazyModel(self._loaded, self._unloaded, self.is_pretrained)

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
        if not self.is_dpo or (self.has_old_defaults and self.lora):
            return {}
        copies = preference.add_reference(model, placeholders)
        if not self.has_old_defaults:
            preference.keep_in_eval_mode(model)
        return copies

    def _adapted(self, model: Any, placeholders: set[Tensor]) -> nn.Module:
        if self.source.takes_our_attention:
            attention.install(model)
        if self.lora:
            self.lora.add_to(model)
            if self.lora.quantize:
                nf4.quantize(model, placeholders)
        if self.source.config.model_type in KNOWN_HEAD:
            declare_linear_layers_cast_only(model)
        # It is loaded in eval mode, which a run would leave its frozen parts in, and so without their dropout.
        return model.train()

    def _stored(self, names: list[str]) -> dict[str, LazyTensor]:
        weights, stored = self.source.weights(), {}
        for name in names:
            module, _, key = (plain := name.replace(".base_layer.", ".")).rpartition(".")
            is_packed = key in (nf4.CODES, nf4.SCALES)
            stored[name] = nf4.quantized(weights[f"{module}.weight"], key) if is_packed else weights[plain]
        return stored
