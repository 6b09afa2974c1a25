"""`lora.path`: an adapter that peft wrote, from which a run's own adapters start. peft says what its config means."""

import json
import textwrap
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samerun.config.arguments import bad_argument
from samerun.errors import InputError, listing
from samerun.hf import model_files
from samerun.hf.abilities import decoder_of
from samerun.hf.hub import is_hub_name
from samerun.hf.lora_targets import with_parameters
from samerun.hf.model_files import ModelFiles
from samerun.hf.source import ModelSource
from samerun.tensors.lazy import starts_alike
from samerun.tensors.meta import is_planning

PREFIX = "base_model.model."
"""What peft puts before the model's names."""
KEPT = "lora.json"
"""Among the run's copy of the model's files: the adapter's config, and its commit if it is from the hub."""

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_UNDERSTOOD = (
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_dropout", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "ensure_weight_tying", "peft_type", "peft_version", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
)
"""Any other key that is set belongs to a variant of LoRA that computes something else."""
_PLAIN: dict[str, Any] = {
    "bias": ["none"],
    "task_type": ["CAUSAL_LM"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],  # the others, such as PiSSA, change the base
}
_MERGE = "Merge it into its base with peft's merge_and_unload, and start from that model."


def as_peft_loads(tensors: dict[str, Tensor], model: Any, config: Any) -> dict[str, Tensor]:
    """peft renames and fuses an adapter's tensors by the rules that Transformers has for the model's own files."""
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    return convert_peft_adapter_state_dict_for_transformers(model, config, tensors)


def names_in_file(names: Collection[str], model: Any, config: Any) -> dict[str, str]:
    """For each name, one that peft loads as it. A few of those rules would spoil a name that is the model's own."""
    from transformers.core_model_loading import revert_weight_conversion

    def lost(in_file: Mapping[str, str]) -> list[str]:
        loaded = as_peft_loads({in_file[name]: tensor for name, tensor in tensors.items()}, model, config)
        return [name for name, tensor in tensors.items() if loaded.get(name) is not tensor]

    tensors, in_file = {name: torch.empty(1, 1, device="meta") for name in names}, {name: name for name in names}
    for name in lost(in_file):
        in_file[name] = PREFIX + next(iter(revert_weight_conversion(model, {name.removeprefix(PREFIX): tensors[name]})))
    if still_lost := lost(in_file):
        raise InputError(f"peft would not load {listing(still_lost, 1)} into this model. Export without --adapter.")
    return in_file


class PeftAdapter:
    def __init__(self, path: str) -> None:
        """A stored run has its own copy of the config. The weights are read only for a start from step 0."""
        self.path, self._commit = path, None
        if (kept := model_files.stored_with_run.get()) and KEPT in kept.contents:
            self._commit, self.config = json.loads(kept.contents[KEPT])
            return
        with self._loading():
            if not (file := self._file(_CONFIG)):
                raise self.error(
                    f"which is no folder with an {_CONFIG}. "
                    "Give one that peft or `samerun export --adapter` wrote, or a hub name."
                )
            self.config = dict(json.loads(file.read_bytes()))
        if (method := self.config.get("peft_type")) != "LORA":
            raise self.error(f"whose method is {method}, and not LoRA. {_MERGE}")
        for key, value in self.config.items():
            if value and key not in _UNDERSTOOD and value not in _PLAIN.get(key, ()):
                raise self.error(f"whose config has {key}: {value}, which samerun's adapters do not have. {_MERGE}")

    def kept_with(self, files: ModelFiles) -> ModelFiles:
        own = json.dumps([self._commit, self.config], indent=2, sort_keys=True).encode()
        return replace(files, contents={**files.contents, KEPT: own})

    def fit(self, model: Any) -> nn.Module:
        """A copy of the model on the meta device, with the adapter's layers as peft puts them in."""
        from peft import LoraConfig, get_peft_model

        is_fake = is_planning.get()  # a plan's tensors have no values either, and cannot move to the meta device

        def empty(tensor: Tensor) -> Tensor:
            return nn.Parameter(torch.empty_like(tensor, device=None if is_fake else "meta"))

        with self._loading(self._advice()), warnings.catch_warnings(action="ignore"):
            config = LoraConfig(**{key: self.config[key] for key in _UNDERSTOOD if self.config.get(key) is not None})
            self._fitted = get_peft_model(with_parameters(model, empty), config, low_cpu_mem_usage=not is_fake)
        return self._fitted.get_base_model()

    def tensors(self, base: Mapping[str, Any]) -> dict[str, Tensor]:
        """Under peft's names, for the model that it was last fitted to. `base` has that model's lazy weights."""
        from peft import get_peft_model_state_dict, load_peft_weights

        wanted = get_peft_model_state_dict(self._fitted, save_embedding_layers=False)
        with self._loading():
            if not (file := next(filter(None, map(self._file, _WEIGHTS)), None)):
                raise self.error(f"which has no {_WEIGHTS[0]}.")
            found = load_peft_weights(str(file.parent), "cpu")
            found = self._under_the_models_names(found, wanted)
            if wanted.keys() - found.keys():  # before Transformers 5, each expert was a layer with its own adapter
                found = as_peft_loads(found, self._fitted, self._fitted.active_peft_config)

        def is_of_base(name: str) -> bool:
            """peft may save the embeddings with an adapter, though they did not train."""
            own = base.get(name.removeprefix(PREFIX))
            return own is not None and torch.equal(own.read(), found[name].to(own.dtype))

        faults = {
            "Missing": [name for name in wanted if name not in found],
            "Not in the model, or different there": [n for n in found if n not in wanted and not is_of_base(n)],
            "Of another shape": [
                f"{name} ({tuple(found[name].shape)}, but the model has {tuple(tensor.shape)})"
                for name, tensor in wanted.items()
                if name in found and found[name].shape != tensor.shape
            ],
        }
        if lines := [f"{fault}: {listing(names, 2)}.".replace(PREFIX, "") for fault, names in faults.items() if names]:
            raise self.error("\n".join(["which does not fit the model.", *lines, self._advice()]))
        self._require_own_base(base, wanted)
        return {name: found[name] for name in wanted}

    def _under_the_models_names(self, found: dict[str, Tensor], wanted: Collection[str]) -> dict[str, Tensor]:
        """An adapter may have been made on the class without the checkpoint's towers, whose decoder is `model`."""
        model = self._fitted.get_base_model()
        decoder = {module: name for name, module in model.named_modules()}[decoder_of(model)]
        moved = {name: name.replace(f"{PREFIX}model.", f"{PREFIX}{decoder}.", 1) for name in found}
        return {moved[name] if moved[name] in wanted else name: tensor for name, tensor in found.items()}

    def _require_own_base(self, base: Mapping[str, Any], wanted: Collection[str]) -> None:
        """On its own merged export, an adapter would act twice. That shows if its base is a folder that is at hand."""
        if not ((named := self.config.get("base_model_name_or_path")) and Path(named).is_dir()):
            return
        try:
            own = ModelSource(named, {}).weights()
        except InputError:
            return
        for name in (name.removeprefix(PREFIX).replace(".lora_A.", ".") for name in wanted if ".lora_A." in name):
            is_comparable = name in own and name in base and own[name].shape == base[name].shape
            if is_comparable and not starts_alike(own[name], base[name]):
                raise self.error(
                    f"which was trained on {named}, whose weights are not those of task_args.model. Set that to it.\n"
                    f"To put it on these weights all the same, remove base_model_name_or_path from its {_CONFIG}."
                )

    def _advice(self) -> str:
        named = self.config.get("base_model_name_or_path")
        return f"Set task_args.model to its own base{f', {named}' * bool(named)}. If it is that already: {_MERGE}"

    def refuse_layer(self, name: str, reason: str) -> InputError:
        return self.error(f"which has an adapter on {name}. That cannot train, as {reason}. {_MERGE}")

    def error(self, problem: str) -> InputError:
        return bad_argument("lora.path", f"is {self.path}, {problem}")

    def _file(self, name: str) -> Path | None:
        """The first download from the hub decides the commit of the others."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import RemoteEntryNotFoundError
        from huggingface_hub.utils import disable_progress_bars

        if not is_hub_name(self.path):
            return path if (path := Path(self.path).expanduser() / name).is_file() else None
        try:
            with disable_progress_bars():
                path = Path(hf_hub_download(self.path, name, revision=self._commit))
        except RemoteEntryNotFoundError:
            return None
        self._commit = path.parent.name
        return path

    @contextmanager
    def _loading(self, advice: str = "") -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # bad files raise anything
            cause = textwrap.shorten(str(error), 300, placeholder=" ...") or type(error).__name__
            raise self.error(f"which cannot be loaded: {cause}\n{advice}".rstrip()) from None
