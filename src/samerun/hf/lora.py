"""LoRA through peft. The adapters go into the model itself, so no wrapper changes its class or its names."""

import math
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor, nn

from samerun.config.arguments import bad_argument, check_keys
from samerun.device.precision import declare_cast_only, is_cast_only
from samerun.errors import InputError, listing, missing_extra, suggest
from samerun.hf import lora_targets, nf4
from samerun.hf.architecture import is_causal_class
from samerun.hf.lora_start import PREFIX, PeftAdapter, names_in_file
from samerun.hf.model_files import ModelFiles
from samerun.hf.preference import REFERENCE
from samerun.tensors.lazy import LazyTensor, as_dtype, write_safetensors
from samerun.tensors.meta import is_planning, placeholder
from samerun.tensors.shards import Shard

if TYPE_CHECKING:
    from samerun.hf.source import ModelSource

_PEFT_NAMES = {"r": "rank", "lora_alpha": "alpha", "lora_dropout": "dropout", "target_modules": "targets"}
_DOWN, _UP, _MAGNITUDE = (f"lora_{part}.default.weight" for part in ("A", "B", "magnitude_vector"))


@dataclass(frozen=True)
class _Adapter:
    weight: str
    """The name of what it adapts, in the model without adapters."""
    is_of_layer: bool
    """Whether that is a linear layer's weight. Any other is one of peft's `target_parameters`."""
    rank: int
    alpha: float

    @property
    def module(self) -> str:
        return self.weight.rpartition(".")[0]

    @property
    def target(self) -> str:
        return self.module if self.is_of_layer else self.weight


class Lora(BaseModel):
    """Each target's weight W acts as W + alpha / rank * B A, and only A and B train."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    # Each description completes "Set it to".
    rank: int = Field(ge=1, description="a whole number from 1, such as 8")
    alpha: float = Field(default_factory=lambda given: given.get("rank"), gt=0, description="a number above 0")
    dropout: float = Field(default=0.0, ge=0, lt=1, description="a fraction from 0 to below 1")
    targets: list[str] | None = Field(
        default=None, description="a list of layers' names, such as [q_proj, v_proj], or remove it for all"
    )
    target_parameters: list[str] | None = Field(
        default=None, description="a list of parameters' names, such as [experts.gate_up_proj, experts.down_proj]"
    )
    modules_to_save: list[str] = Field(
        default=[], description="a list of modules' names, such as [embed_tokens, lm_head]"
    )
    use_dora: bool = Field(default=False, description="true or false")
    use_rslora: bool = Field(default=False, description="true or false")
    quantize: Literal["nf4"] | None = Field(default=None, description="nf4, or remove it")
    path: str | None = Field(default=None, min_length=1, description="the folder or the hub name of a peft adapter")

    _start: PeftAdapter | None = None
    _has_old_defaults: bool = False
    _transposed: Collection[str] = ()
    """The layers whose weights have a column for each output, once `add_to` has seen the model."""

    @classmethod
    def parse(cls, settings: Mapping[str, Any], has_old_defaults: bool = False) -> "Lora":
        hints = {theirs: f"is no setting. Here that is lora.{ours}." for theirs, ours in _PEFT_NAMES.items()}
        check_keys("lora", settings, cls.model_fields, hints)
        if find_spec("peft") is None:
            raise missing_extra("transformers", "LoRA", "task_args.lora")
        nf4.import_bitsandbytes()  # before peft does
        settings, start = dict(settings), None
        if isinstance(path := settings.get("path"), str | os.PathLike) and path:
            start = PeftAdapter(path if isinstance(path, str) else str(Path(path).absolute()))
            settings = _settings_from(start, settings)
        try:
            lora = cls.model_validate(settings)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            key = key if settings.get("path") is None or start else "path"
            shown = "not set" if settings.get(key) is None else repr(settings[key])
            problem = f"is {shown}. Set it to {cls.model_fields[key].description}."
            raise bad_argument(f"lora.{key}", problem) from None
        if lora.targets == [] and not lora.target_parameters:
            raise bad_argument("lora.targets", f"is []. Set it to {cls.model_fields['targets'].description}.")
        if lora.use_dora and lora.target_parameters:
            raise bad_argument("lora.use_dora", "is for linear layers only. Remove it, or lora.target_parameters.")
        if lora.quantize and find_spec("bitsandbytes") is None:
            raise missing_extra("nf4", "lora.quantize", "task_args.lora.quantize")
        lora._start, lora._has_old_defaults = start, has_old_defaults
        return lora

    def kept_with(self, files: ModelFiles) -> ModelFiles:
        """The model's files, and what else the run must keep to build its adapters again."""
        return self._start.kept_with(files) if self._start else files

    def add_to(self, model: Any, placeholders: set[Tensor]) -> None:
        """Changes the model in place. `placeholders`, its tensors that have no values yet, is kept up to date."""
        adapters, saved = self._plan(model, placeholders)
        layers = {f"{name}.weight": layer for name, layer in lora_targets.linear_layers(model).items()}
        weights = {*layers, *(adapter.weight for adapter in adapters)}
        obstacles = {} if self._has_old_defaults else lora_targets.obstacles(model, weights)
        adapters = self._usable(model, adapters, obstacles)
        base = {} if placeholders else {name: LazyTensor.of(t) for name, t in model.state_dict().items()}
        self._inject(model, adapters)
        for adapter in adapters:
            if adapter.weight in obstacles:  # such as a vision tower's in `path`, which an export should still have
                model.get_submodule(adapter.module).requires_grad_(False)
        for name in saved:  # where peft would train a copy, and keep the original beside it
            model.get_submodule(name).requires_grad_(True)
        if self.quantize:
            nf4.quantize(model, {layer for name, layer in layers.items() if name not in obstacles}, placeholders)
        if self._start:
            model.samerun_files = self.kept_with(model.samerun_files)

        tensors, prefixes = dict(model.named_parameters()), tuple(f"{name}." for name in saved)
        started = [
            name
            for name in tensors
            if name.endswith(_MAGNITUDE) or (self._start and (".lora_" in name or name.startswith(prefixes)))
        ]
        if placeholders:
            placeholders.update(tensors[name] for name in started)
        elif started and not is_planning.get():
            for name, value in self.stored(base, [*started, *(n for n in tensors if n.endswith(nf4.CODES))]).items():
                if name in started:
                    tensors[name].data = value.read(torch.promote_types(tensors[name].dtype, torch.float32))

    def stored(self, weights: Mapping[str, LazyTensor], names: list[str]) -> dict[str, LazyTensor]:
        """The values of the placeholders with these `names`, from the `weights` of the model without adapters."""
        start, stored, known = self._start.tensors(weights) if self._start else {}, {}, set(names)
        for name in names:
            module, _, key = (plain := _plain_name(name)).rpartition(".")
            if _peft_name(name) in start:
                stored[name] = LazyTensor.of(start[_peft_name(name)])
            elif key in (nf4.CODES, nf4.SCALES):
                stored[name] = nf4.quantized(weights[f"{module}.weight"], key)
            elif (layer := name.removesuffix(f".{_MAGNITUDE}")) != name:
                is_quantized = f"{layer}.base_layer.{nf4.CODES}" in known
                stored[name] = _norms(weights[f"{layer}.weight"], layer in self._transposed, is_quantized)
            else:
                stored[name] = weights[plain]
        return stored

    def merged(self, model: Any, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """A run's tensors under the names of `model`, which has no adapters."""
        from samerun.hf.lora_experts import is_transposed

        own = nf4.dequantized(_without_reference(tensors))
        plain = {_plain_name(name): tensor for name, tensor in own.items() if ".lora_" not in name}
        for adapter, place in _places(self._of_run(model, tensors)[0]).items():
            base, module = plain[adapter.weight], model.get_submodule(adapter.module)
            transposed = _is_conv1d(module) or is_transposed(module, len(base.shape))
            parts = [own.get(f"{place}.{part}") for part in (_DOWN, _UP, _MAGNITUDE)]
            merge = partial(_merge, base, self._scale(adapter), transposed, *parts)
            dtype = torch.promote_types(base.dtype, own[f"{place}.{_UP}"].dtype)
            merged = LazyTensor.made_by(merge, base.shape, dtype)
            # A block that the model calls at several depths has a name for each.
            key = adapter.weight.rpartition(".")[2]
            plain |= {f"{name}.{key}": merged for name, m in model.named_modules(remove_duplicate=False) if m is module}
        return plain

    def write_adapter(
        self,
        model: Any,
        tensors: Mapping[str, LazyTensor],
        dtype: torch.dtype | None,
        folder: Path,
        base: "ModelSource",
    ) -> None:
        adapters, saved = self._of_run(model, tensors)
        config = self._config(model, adapters)
        config.task_type, config.base_model_name_or_path, config.inference_mode = "CAUSAL_LM", base.name, True
        if not is_causal_class(model):  # so that AutoPeftModel loads the base as this class
            config.task_type = None
            config.auto_mapping = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
        config.modules_to_save, config.revision, config.use_dora = saved or None, base.files.commit, self.use_dora
        if parameters := [adapter.weight for adapter in adapters if not adapter.is_of_layer]:
            config.target_parameters, config.lora_dropout = parameters, 0.0  # peft refuses the two together
        config.save_pretrained(folder)
        prefixes = tuple(f"{name}." for name in saved)
        own = {
            _peft_name(name): as_dtype(tensor, dtype)
            for name, tensor in _without_reference(tensors).items()
            if ".lora_" in name or name.startswith(prefixes)
        }
        in_file = names_in_file(own, model, config)
        own = {in_file[name]: tensor for name, tensor in own.items()}
        write_safetensors(folder / "adapter_model.safetensors", own, {"format": "pt"})

    def _scale(self, adapter: _Adapter) -> float:
        return adapter.alpha / (math.sqrt(adapter.rank) if self.use_rslora else adapter.rank)

    def _plan(self, model: Any, placeholders: set[Tensor]) -> tuple[list[_Adapter], list[str]]:
        """The adapters that the settings name, of which not all may be able to train, and the modules to save."""
        if self._start:
            return _plan_of(self._start, model, placeholders)
        saved = self._find_saved(model)
        inner = {module for whole in saved.values() for module in whole.modules()}
        layers = {name: m for name, m in lora_targets.linear_layers(model).items() if m not in inner}
        matrices = {name: m for name, m in lora_targets.bare_matrices(model).items() if m not in inner}
        if self.targets is not None:
            layers = _named(layers, self.targets, "targets", "the layers that can take an adapter")
        if self.target_parameters is not None:
            subject = "the matrices outside linear layers and embeddings"
            matrices = _named(matrices, self.target_parameters, "target_parameters", subject)
        elif self.targets is not None or self.use_dora or self._has_old_defaults:
            matrices = {}
        else:
            matrices = {n: m for n, m in matrices.items() if lora_targets.is_experts(m, model.get_parameter(n))}
        adapters = [_Adapter(f"{name}.weight", True, self.rank, self.alpha) for name in layers]
        return adapters + [_Adapter(name, False, self.rank, self.alpha) for name in matrices], list(saved)

    def _usable(self, model: Any, adapters: list[_Adapter], obstacles: Mapping[str, str]) -> list[_Adapter]:
        """Those that can train. A name in the settings that matches none of those is refused."""
        if self._start:
            for adapter in adapters:
                if (reason := obstacles.get(adapter.weight, lora_targets.UNUSED)) != lora_targets.UNUSED:
                    raise self._start.refuse_layer(adapter.target, reason)
            return adapters
        named = {"targets": self.targets, "target_parameters": self.target_parameters}
        for key, names in named.items():
            for suffix in names or ():
                matched = [a for a in adapters if a.is_of_layer == (key == "targets") and _ends_in(a.target, [suffix])]
                if all(adapter.weight in obstacles for adapter in matched):
                    problem = f"has {suffix!r}, but {matched[0].target} cannot take an adapter: "
                    raise bad_argument(f"lora.{key}", f"{problem}{obstacles[matched[0].weight]}. Remove it.")
        # A module's adapters go or stay together, as an export tells them apart by their order.
        blocked = {adapter.module for adapter in adapters if adapter.weight in obstacles}
        suffixes = [*(self.targets or ()), *(self.target_parameters or ())]
        wanted = (a for a in adapters if model.get_parameter(a.weight).requires_grad or _ends_in(a.target, suffixes))
        usable = [adapter for adapter in wanted if adapter.module not in blocked]
        if not usable:
            raise bad_argument("lora", "finds no layer in this model that can take an adapter. Remove it.")
        return usable

    def _of_run(self, model: Any, tensors: Collection[str]) -> tuple[list[_Adapter], list[str]]:
        """As `_plan`, with the adapters that these tensors have. So an export does not depend on today's defaults."""
        adapters, saved = self._plan(model, set())
        adapters = [adapter for adapter in adapters if f"{adapter.module}.{_DOWN}" in tensors]
        firsts = dict(model.named_modules())
        found = {name for name in tensors if name.endswith(_DOWN) and _plain_name(name)[: -len(_DOWN) - 1] in firsts}
        differing = found ^ {f"{place}.{_DOWN}" for place in _places(adapters).values()}
        if differing or not found:
            detail = f"they differ in {listing(sorted(differing), 2)}" if found else "they have no adapter"
            raise InputError(f"The run's weights do not fit task_args.lora: {detail}.")
        return adapters, saved

    def _inject(self, model: Any, adapters: list[_Adapter]) -> None:
        from peft import LoraConfig, LoraModel

        from samerun.hf.lora_experts import ParameterLora

        of_layers = [adapter for adapter in adapters if adapter.is_of_layer]
        self._transposed = {adapter.module for adapter in of_layers if _is_conv1d(model.get_submodule(adapter.module))}
        model.requires_grad_(False)
        try:
            if of_layers:
                LoraModel(model, self._config(model, of_layers), "default")
        except ValueError as error:
            raise bad_argument("lora", f"is refused by peft: {error}") from None
        for layer in (model.get_submodule(adapter.module) for adapter in of_layers):
            for factor in (layer.lora_A, layer.lora_B) if is_cast_only(layer.base_layer, "weight") else ():
                declare_cast_only(factor["default"], ["weight"])
            if self.use_dora:
                _add_magnitude(layer)
        config = LoraConfig(use_rslora=self.use_rslora)
        for adapter in adapters:
            if not adapter.is_of_layer:
                module, key = model.get_submodule(adapter.module), adapter.weight.rpartition(".")[2]
                wrapper = ParameterLora(module, "default", key, config, adapter.rank, adapter.alpha)  # type: ignore[arg-type]
                model.set_submodule(adapter.module, wrapper)

    def _config(self, model: Any, adapters: list[_Adapter]) -> Any:
        from peft import LoraConfig

        layers = [adapter.module for adapter in adapters if adapter.is_of_layer]
        return LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha,  # type: ignore[arg-type]
            rank_pattern={re.escape(a.target): a.rank for a in adapters if a.rank != self.rank},
            alpha_pattern={re.escape(a.target): a.alpha for a in adapters if a.alpha != self.alpha},
            lora_dropout=self.dropout,
            use_rslora=self.use_rslora,
            target_modules=layers,
            fan_in_fan_out=any(_is_conv1d(model.get_submodule(name)) for name in layers),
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


def _settings_from(start: PeftAdapter, given: Mapping[str, Any]) -> dict[str, Any]:
    """The adapter's own. Those that are `given` must agree, but for the ones that leave its tensors as they are."""
    defaults = {"rank": 8, "alpha": 8, "dropout": 0.0, "use_dora": False, "use_rslora": False, "modules_to_save": []}
    own: dict[str, Any] = defaults | {"targets": [], "target_parameters": []}
    own |= {_PEFT_NAMES.get(key, key): value for key, value in start.config.items() if value is not None}
    free = {key: given[key] for key in given.keys() & {"dropout", "quantize"}} | {"path": start.path}
    for key in sorted(given.keys() - free.keys()):
        ours, theirs = (sorted(map(str, v)) if isinstance(v, list) else v for v in (given[key], own[key]))
        if ours not in (None, theirs):
            raise bad_argument(f"lora.{key}", f"is {ours!r}, but the adapter in lora.path has {theirs!r}. Remove it.")
    return {key: own[key] for key in defaults} | free


def _plan_of(start: PeftAdapter, model: Any, placeholders: set[Tensor]) -> tuple[list[_Adapter], list[str]]:
    """Where the adapter has trained a tied head or embedding apart from the other, this unties them in the model."""
    from peft.tuners.lora import LoraLayer
    from peft.utils import ModulesToSaveWrapper

    fitted, adapters = dict(start.fit(model).named_modules()), []
    layers, matrices = lora_targets.linear_layers(model), lora_targets.bare_matrices(model)
    for name, layer in reversed(fitted.items()):  # the inner of two on one module comes first
        if isinstance(layer, LoraLayer):
            key = getattr(layer, "parameter_name", None)
            weight = f"{_plain_name(name)}.{key or 'weight'}"
            adapters.append(adapter := _Adapter(weight, not key, layer.r["default"], layer.lora_alpha["default"]))
            if adapter.target not in (matrices if key else layers):
                raise start.refuse_layer(adapter.target, "only hidden linear layers and experts take adapters")
    saved = [name for name, module in fitted.items() if isinstance(module, ModulesToSaveWrapper)]
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    is_saved = not {head, embedding}.isdisjoint(map(model.get_submodule, saved))
    if is_saved and head.weight is embedding.weight and not start.config.get("ensure_weight_tying"):
        tied = head.weight
        head.weight = nn.Parameter(placeholder(tied.shape, tied.dtype) if placeholders else tied.detach().clone())
        placeholders.update([head.weight] if placeholders else [])
        if tied.is_meta:  # for an export. A run records the config that it was given
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return adapters, saved


def _places(adapters: list[_Adapter]) -> dict[_Adapter, str]:
    """Each one's name in the adapted model. Of several on one module, each wraps the one before."""
    places, outermost = {}, dict[str, str]()
    for adapter in reversed(adapters):
        place = f"{outermost[adapter.module]}.base_layer" if adapter.module in outermost else adapter.module
        places[adapter] = outermost[adapter.module] = place
    return places


def _add_magnitude(layer: Any) -> None:
    """Makes it a DoRA layer. peft's own way takes the weight's norms now, when they may not be loaded yet."""
    from peft.tuners.lora.dora import DoraLinearLayer
    from peft.tuners.lora.variants import DoraLinearVariant

    magnitude = layer.lora_magnitude_vector["default"] = DoraLinearLayer(layer.fan_in_fan_out)
    magnitude.weight = nn.Parameter(torch.zeros(layer.out_features))
    layer.lora_variant["default"], layer.use_dora["default"] = DoraLinearVariant(), True
    layer.adapter_layer_names += ("lora_magnitude_vector",)
    declare_cast_only(layer.base_layer, [])  # the norms are taken in fp32


def _norms(weight: LazyTensor, is_transposed: bool, is_quantized: bool) -> LazyTensor:
    """Of each output's weights. As DoRA's magnitudes they leave the layer as it is. A rank reads only its own rows."""
    if is_transposed:
        return LazyTensor.made_by(lambda: weight.read(torch.float64).norm(dim=0), weight.shape[1:], torch.float64)

    def read_into(shard: Shard) -> None:
        for (first,), box in shard.boxes():
            rows = weight.read_rows(first, len(box))
            box.copy_((nf4.rounded(rows) if is_quantized else rows).double().norm(dim=1))

    return LazyTensor(weight.shape[:1], torch.float64, read_into)


def _merge(
    base: LazyTensor, scale: float, is_transposed: bool, down: Any, up: Any, magnitude: LazyTensor | None
) -> Tensor:
    from samerun.hf.lora_experts import merged

    dtype = torch.promote_types(torch.promote_types(base.dtype, up.dtype), torch.float32)
    weight = merged(base.read(dtype), down.read(dtype), up.read(dtype), scale, is_transposed)
    if magnitude:
        outputs = weight.T if is_transposed else weight
        outputs *= (magnitude.read(dtype) / outputs.norm(dim=1))[:, None]
    return weight


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layers, which keep their weights transposed."""
    from transformers.pytorch_utils import Conv1D

    return isinstance(module, Conv1D)


def _plain_name(name: str) -> str:
    return re.sub(r"\.base_layer\b", "", name)


def _peft_name(name: str) -> str:
    """As peft's files have it."""
    return PREFIX + name.replace(_MAGNITUDE, "lora_magnitude_vector").replace(".default.", ".")


def _ends_in(name: str, suffixes: list[str]) -> bool:
    """As peft matches names."""
    return any(f".{name}".endswith(f".{suffix}") for suffix in suffixes)


def _named(modules: Mapping[str, nn.Module], suffixes: list[str], key: str, subject: str) -> dict[str, nn.Module]:
    for suffix in suffixes:
        if not any(_ends_in(name, [suffix]) for name in modules):
            trainable = (name for name, module in modules.items() if any(p.requires_grad for p in module.parameters()))
            ends = (".".join(name.split(".")[-2 if key == "target_parameters" else -1 :]) for name in trainable)
            known = dict.fromkeys(end for end in ends if not end.isdigit())
            problem = f"has {suffix!r}, but {subject} are {listing(known, 20) or 'none'}.{suggest(suffix, known)}"
            raise bad_argument(f"lora.{key}", problem)
    return {name: module for name, module in modules.items() if _ends_in(name, suffixes)}


def _without_reference(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    return {name: tensor for name, tensor in tensors.items() if f".{REFERENCE}." not in name}
