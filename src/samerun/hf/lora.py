"""LoRA through peft. The adapters go into the model itself, so no wrapper changes its class or its names."""

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor, nn

from samerun.config.arguments import bad_argument, check_keys
from samerun.errors import InputError, listing, missing_extra
from samerun.hf import nf4
from samerun.hf.preference import REFERENCE
from samerun.hf.source import ModelSource
from samerun.tensors.lazy import LazyTensor, as_dtype, write_safetensors

_PEFT_NAMES = {"r": "rank", "lora_alpha": "alpha", "lora_dropout": "dropout", "target_modules": "targets"}


class Lora(BaseModel):
    """Each target's weight W acts as W + alpha / rank * B A, and only A and B train."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    # Each description completes "Set it to".
    rank: int = Field(ge=1, description="a whole number from 1, such as 8")
    alpha: float = Field(default_factory=lambda given: given.get("rank"), gt=0, description="a number above 0")
    dropout: float = Field(default=0.0, ge=0, lt=1, description="a fraction from 0 to below 1")
    targets: list[str] | None = Field(
        default=None,
        min_length=1,
        description="a list of layers' names, such as [q_proj, v_proj], or remove it for all",
    )
    modules_to_save: list[str] = Field(
        default=[], description="a list of modules' names, such as [embed_tokens, lm_head]"
    )
    quantize: Literal["nf4"] | None = Field(default=None, description="nf4, or remove it")

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "Lora":
        hints = {theirs: f"is no setting. Here that is lora.{ours}." for theirs, ours in _PEFT_NAMES.items()}
        check_keys("lora", settings, cls.model_fields, hints)
        try:
            lora = cls.model_validate(dict(settings))
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            shown = "not set" if settings.get(key) is None else repr(settings[key])
            problem = f"is {shown}. Set it to {cls.model_fields[key].description}."
            raise bad_argument(f"lora.{key}", problem) from None
        if find_spec("peft") is None:
            raise missing_extra("transformers", "LoRA", "task_args.lora")
        if lora.quantize and find_spec("bitsandbytes") is None:
            raise missing_extra("nf4", "lora.quantize", "task_args.lora.quantize")
        nf4.import_bitsandbytes()  # before peft does
        return lora

    def add_to(self, model: Any, placeholders: set[Tensor]) -> None:
        """Changes the model in place. `placeholders`, its tensors that have no values yet, is kept up to date."""
        from peft import LoraModel

        saved = self._find_saved(model)
        LoraModel(model, self._config(model), "default")
        for module in saved.values():  # where peft would train a copy, and keep the original beside it
            module.requires_grad_(True)
        if self.quantize:
            nf4.quantize(model, placeholders)

    def stored(self, weights: Mapping[str, LazyTensor], names: list[str]) -> dict[str, LazyTensor]:
        """The values of the placeholders with these `names`, from the `weights` of the model without adapters."""
        stored = {}
        for name in names:
            module, _, key = (plain := name.replace(".base_layer.", ".")).rpartition(".")
            is_quantized = key in (nf4.CODES, nf4.SCALES)
            stored[name] = nf4.quantized(weights[f"{module}.weight"], key) if is_quantized else weights[plain]
        return stored

    def merged(self, model: Any, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """A run's tensors under the names of `model`, which has no adapters."""
        own = nf4.dequantized(_without_reference(tensors))
        plain = {name.replace(".base_layer.", "."): tensor for name, tensor in own.items()}
        for name, layer in self._find_targets(model).items():
            down, up = (plain.pop(f"{name}.lora_{letter}.default.weight", None) for letter in "AB")
            if not (down and up and (base := plain.get(f"{name}.weight"))):
                raise InputError(f"The run's weights do not fit task_args.lora: they have no adapter for {name}.")
            merge = partial(self._merge, base, down, up, not isinstance(layer, nn.Linear))
            plain[f"{name}.weight"] = LazyTensor.made_by(merge, base.shape, torch.promote_types(base.dtype, up.dtype))
        return plain

    def write_adapter(
        self, model: Any, tensors: Mapping[str, LazyTensor], dtype: torch.dtype | None, folder: Path, base: ModelSource
    ) -> None:
        config, saved = self._config(model), self._find_saved(model)
        config.task_type, config.base_model_name_or_path, config.inference_mode = "CAUSAL_LM", base.name, True
        config.modules_to_save, config.revision = list(saved) or None, base.files.commit
        config.save_pretrained(folder)
        prefixes = tuple(f"{name}." for name in saved)
        own = {
            f"base_model.model.{name.replace('.default.', '.')}": as_dtype(tensor, dtype)
            for name, tensor in _without_reference(tensors).items()
            if ".lora_" in name or name.startswith(prefixes)
        }
        write_safetensors(folder / "adapter_model.safetensors", own, {"format": "pt"})

    def _merge(self, base: LazyTensor, down: LazyTensor, up: LazyTensor, is_transposed: bool) -> Tensor:
        dtype = torch.promote_types(torch.promote_types(base.dtype, up.dtype), torch.float32)
        factors = (down.read(dtype).T, up.read(dtype).T) if is_transposed else (up.read(dtype), down.read(dtype))
        return base.read(dtype).addmm_(*factors, alpha=self.alpha / self.rank)

    def _config(self, model: Any) -> Any:
        from peft import LoraConfig

        targets = self._find_targets(model)
        return LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha,  # type: ignore[arg-type]
            lora_dropout=self.dropout,
            target_modules=list(targets),
            # GPT-2's layers keep their weights transposed.
            fan_in_fan_out=not any(isinstance(layer, nn.Linear) for layer in targets.values()),
        )

    def _find_saved(self, model: Any) -> dict[str, nn.Module]:
        """With any module that is tied to one of them, as training one trains both."""
        modules = {name: m for name, m in model.named_modules() if name and next(m.parameters(), None) is not None}
        found = _named(modules, self.modules_to_save, "modules_to_save", "the model's modules")
        trained = {parameter for module in found.values() for parameter in module.parameters()}
        inner = {child for module in found.values() for child in module.modules()}
        tied = {
            name: m for name, m in modules.items() if m not in inner and not trained.isdisjoint(m.parameters(False))
        }
        return found | tied

    def _find_targets(self, model: Any) -> dict[str, nn.Module]:
        from transformers.pytorch_utils import Conv1D

        # Never the head: merging into one that is tied would change the embedding as well.
        head = model.get_output_embeddings()
        layers: dict[str, nn.Module] = {
            n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head
        }
        saved = {module for whole in self._find_saved(model).values() for module in whole.modules()}
        layers = {name: layer for name, layer in layers.items() if layer not in saved}
        if self.targets is None:
            return layers
        return _named(layers, self.targets, "targets", "the layers that can take an adapter")


def _named(modules: Mapping[str, nn.Module], suffixes: list[str], key: str, subject: str) -> dict[str, nn.Module]:
    """Those whose names end in one of the suffixes, as peft matches them."""
    for suffix in suffixes:
        if not any(f".{name}".endswith(f".{suffix}") for name in modules):
            known = dict.fromkeys(last for name in modules if not (last := name.rpartition(".")[2]).isdigit())
            raise bad_argument(f"lora.{key}", f"has {suffix!r}, but {subject} are {listing(known, 20)}.")
    return {name: module for name, module in modules.items() if any(f".{name}".endswith(f".{s}") for s in suffixes)}


def _without_reference(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    return {name: tensor for name, tensor in tensors.items() if f".{REFERENCE}." not in name}
