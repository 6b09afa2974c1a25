"""Exports a model that a user's own task has given to peft. peft itself merges each layer, and names each tensor."""

import copy
import json
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from samerun.errors import InputError, listing, missing_extra
from samerun.hf.describing import skeleton_of
from samerun.hf.lora_start import PREFIX
from samerun.tensors.lazy import LazyTensor, as_dtype, write_safetensors

_ROUNDING = 2**-7
"""The run may have loaded its base in bf16."""


def merged(described: Mapping[str, Any], tensors: Mapping[str, LazyTensor], plain: Any) -> dict[str, LazyTensor]:
    """The run's tensors under the names of `plain`, a meta model without adapters. It is untied if peft has done so."""
    name, config = _adapter_of(described)
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise _cannot_merge(f"{config.peft_type.value} adds tokens, and changes no weight")
    adapted = _skeleton(described, name, config, is_wrapped=False)
    tensors = {key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()}
    layers = dict(_adapted_layers(adapted))

    @lru_cache(maxsize=1)
    def merge(prefix: str) -> dict[str, Tensor]:
        layer = copy.deepcopy(layers[prefix])
        _fill(layer, prefix, tensors)
        try:
            if hasattr(layer, "unload_and_optionally_merge_module"):
                layer = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            else:
                layer.merge()
                layer = layer.get_base_layer()
        except (NotImplementedError, TypeError, ValueError) as error:
            raise _cannot_merge(f"at {prefix.rstrip('.')}, peft says: {str(error).rstrip('.')}") from None
        return dict(layer.state_dict())

    def read(prefix: str, key: str) -> Tensor:
        return merge(prefix)[key.removeprefix(prefix)]

    state, results, changed = plain.state_dict(keep_vars=True), {}, set[Tensor]()
    for key, meta in state.items():
        if prefix := next((prefix for prefix in layers if key.startswith(prefix)), None):
            results[key] = LazyTensor.made_by(partial(read, prefix, key), meta.shape, meta.dtype)
            changed.add(meta)
        elif key in tensors:
            results[key] = tensors[key]
    # An adapter or a trained copy acts on one user of a tied weight. Transformers ties none that a folder has apart.
    for module in plain.modules():
        for key, meta in module.named_parameters(recurse=False):
            if meta in changed:
                setattr(module, key, nn.Parameter(torch.empty_like(meta)))
    return results


def write_adapter(
    described: Mapping[str, Any], tensors: Mapping[str, LazyTensor], dtype: torch.dtype | None, folder: Path
) -> None:
    name, config = _adapter_of(described)
    from peft import get_peft_model_state_dict

    if not described["peft"]["is_wrapped"]:
        tensors = {PREFIX + key: tensor for key, tensor in tensors.items()}
    model = _skeleton(described, name, config, is_wrapped=True)
    if config.is_prompt_learning:  # peft saves what the encoder computes
        _fill(model.prompt_encoder, "prompt_encoder.", tensors)
    state = {key: tensor.detach() for key, tensor in model.state_dict().items()}
    _require_fit(state, "", tensors)
    stored = {id(meta): tensors[key] for key, meta in state.items()}
    base = _base_of(described)
    is_resized = base is not None and _has_other_embedding(base, model.get_base_model())
    saved = get_peft_model_state_dict(model, state, name, save_embedding_layers=is_resized)
    if derived := [key for key, tensor in saved.items() if tensor.is_meta and id(tensor) not in stored]:
        raise InputError(f"peft computes {listing(derived, 3)} as it saves. Export without --adapter.")
    lazy = {key: as_dtype(stored.get(id(tensor)) or LazyTensor.of(tensor), dtype) for key, tensor in saved.items()}
    write_safetensors(folder / "adapter_model.safetensors", lazy, {"format": "pt"})
    config.inference_mode = True
    config.base_model_name_or_path = config.base_model_name_or_path or _origin_of(described)
    config.save_pretrained(folder)
    if base is not None:
        if is_resized:
            base.resize_token_embeddings(len(model.get_base_model().get_input_embeddings().weight), mean_resizing=False)
        _require_same_model(base, folder, name, tensors)


def _adapter_of(described: Mapping[str, Any]) -> tuple[str, Any]:
    """The name and config of the one that was active."""
    if find_spec("peft") is None:
        raise missing_extra("transformers", "The export of a peft model")
    from peft import PeftConfig

    if len(configs := described["peft"]["active"]) != 1:
        raise InputError(
            f"A folder takes one adapter, but the run has {len(configs)} active. Export to a .safetensors file."
        )
    ((name, settings),) = configs.items()
    return name, PeftConfig.from_peft_type(**json.loads(settings))


def _skeleton(described: Mapping[str, Any], name: str, config: Any, is_wrapped: bool) -> Any:
    """With its adapter, on the meta device."""
    from peft import get_peft_model, inject_adapter_in_model

    config, model = copy.deepcopy(config), skeleton_of(described)
    if isinstance(getattr(config, "init_lora_weights", None), str):  # such as pissa, which needs the base's values
        config.init_lora_weights, config.loftq_config = True, {}
    if not is_wrapped:
        return inject_adapter_in_model(config, model, name, low_cpu_mem_usage=True)
    if not described["peft"]["is_wrapped"]:  # for a task, peft would add a copy of the head that the run has not
        config.task_type = None
    return get_peft_model(model, config, name, low_cpu_mem_usage=True)


def _adapted_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost of peft's layers, each with the prefix of its tensors."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    for name, child in module.named_children():
        if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            yield f"{prefix}{name}.", child
        else:
            yield from _adapted_layers(child, f"{prefix}{name}.")


def _fill(module: nn.Module, prefix: str, tensors: Mapping[str, LazyTensor]) -> None:
    """In fp32 at least, as 16 bits would round much of a small update away."""
    _require_fit(state := module.state_dict(), prefix, tensors)
    values = {}
    for key in state:
        dtype = tensors[prefix + key].dtype
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        values[key] = tensors[prefix + key].read(wide)
    module.load_state_dict(values, assign=True)


def _require_fit(state: Mapping[str, Tensor], prefix: str, tensors: Mapping[str, LazyTensor]) -> None:
    shapes = {prefix + key: tuple(tensor.shape) for key, tensor in state.items()}
    if unfit := [key for key, shape in shapes.items() if key not in tensors or tensors[key].shape != shape]:
        raise InputError(
            f"The run's {listing(unfit, 3)} is not what peft builds from the configs, as after quantizing or replacing "
            "a layer. Export to a .safetensors file."
        )


def _origin_of(described: Mapping[str, Any]) -> str:
    if not (origin := json.loads(described["config"]).get("_name_or_path")):
        raise InputError(
            "The run's base is not pretrained, so nothing could take its adapter. Export without --adapter."
        )
    return str(origin)


def _base_of(described: Mapping[str, Any]) -> Any:
    """As whoever loads the adapter gets it. None if it has moved, in which case they have to say where to."""
    model, origin = skeleton_of(described), _origin_of(described)
    config, options = model.config, {"trust_remote_code": False, "use_kernels": False}
    try:
        if hasattr(text := config.get_text_config(), "vocab_size"):
            text.vocab_size = type(config).from_pretrained(origin).get_text_config().vocab_size
        return type(model).from_pretrained(origin, config=config, dtype="auto", ignore_mismatched_sizes=True, **options)
    except (OSError, ValueError):
        return None


def _has_other_embedding(base: Any, model: Any) -> bool:
    base_size, size = (getattr(one.config.get_text_config(), "vocab_size", None) for one in (base, model))
    return base_size != size


def _require_same_model(base: Any, folder: Path, name: str, tensors: Mapping[str, LazyTensor]) -> None:
    """The adapter on its base must be the model that was trained."""
    from peft import PeftModel

    loaded = PeftModel.from_pretrained(base, folder, name, torch_device="cpu")
    differing = [
        key.removeprefix(PREFIX)
        for key, tensor in loaded.state_dict().items()
        if key.startswith("base_model.") and key in tensors and ".original_module." not in key
        if not torch.allclose(tensor.float(), tensors[key].read(torch.float32), rtol=_ROUNDING, atol=1e-7)
    ]
    if differing:
        raise InputError(
            f"The adapter would not give the run's model, whose {listing(differing, 3)} is not that of "
            f"{base.name_or_path}: it was new, has trained, or came from init.path.\n"
            "Export without --adapter, which gives the whole model. In a new run, add it to modules_to_save."
        )


def _cannot_merge(cause: str) -> InputError:
    return InputError(f"The adapter cannot be merged, as {cause}. Export with --adapter.")
