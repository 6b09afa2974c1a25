"""Transformers' own plan for `tp`, in PyTorch's styles."""

import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel

from samerun.errors import InputError
from samerun.hf.abilities import decoder_of
from samerun.hf.nf4 import Nf4Linear

HANDS_ON_A_PART, TAKES_A_PART = ("colwise", "unit_colwise"), ("rowwise", "unit_rowwise")
"""Between such layers, a rank has only its part of the activations."""
_SPLITS_OUTPUT: dict[str, Callable[[], ParallelStyle]] = {
    **dict.fromkeys(HANDS_ON_A_PART, ColwiseParallel),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), lambda: ColwiseParallel(output_layouts=Replicate())),
}
_SPLITS_INPUT: dict[str, Callable[[], ParallelStyle]] = {
    **dict.fromkeys(TAKES_A_PART, RowwiseParallel),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep"), lambda: RowwiseParallel(input_layouts=Replicate())),
}
_SHARED_BY_HEADS, _SHARED_ROTARY_KEY = "replicated_with_grad_allreduce", "mla_kv_a_proj"


def tensor_plan(model: Any) -> dict[str, ParallelStyle]:
    """Adapters are split along with their layers. The embedding, the head and an MoE's experts stay whole."""
    config = model.config.get_text_config(decoder=True)
    if any(isinstance(module, Nf4Linear) for module in model.modules()):
        raise InputError("layout has tp, which cannot split the 4-bit layers of lora.quantize. Use fsdp.", "layout")
    if any(getattr(module, "lora_magnitude_vector", None) for module in model.modules()):
        raise InputError("layout has tp, which cannot split the norms of lora.use_dora. Use fsdp.", "layout")
    if (whole := model.samerun_abilities.unsplittable) is None:
        raise InputError(f"layout has tp, but {model.samerun_abilities.cause}. Use fsdp.", "layout")
    plan: dict[str, ParallelStyle] = {}
    for name, style in styles_of(model, whole).items():
        module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
        if style == _SHARED_BY_HEADS:  # so its gradient is a sum over the ranks
            plan[name] = SequenceParallel(sequence_dim=2, use_local_output=True)
            continue
        if style == _SHARED_ROTARY_KEY:
            plan[name] = _SharedRotaryKey(parent.qk_rope_head_dim)
            continue
        if style in HANDS_ON_A_PART and hasattr(parent, "num_key_value_groups"):
            # `tp` looks here for the heads that it must not cut through; Transformers has them only in the config.
            parent.num_key_value_heads = _key_heads(parent, config)
        factor = "lora_B" if style in _SPLITS_OUTPUT else "lora_A"
        adapters = [f"{name}.{factor}.{adapter}" for adapter in getattr(module, factor, ())]
        parts = [f"{name}.base_layer", *adapters] if hasattr(module, "base_layer") else [name]
        plan |= {part: (_SPLITS_OUTPUT | _SPLITS_INPUT)[style]() for part in parts}
    if not plan:
        raise InputError(
            f"layout has tp, but Transformers has no plan that splits the linear layers of a {config.model_type}. "
            "Use fsdp.",
            "layout",
        )
    return plan


def styles_of(model: Any, left_whole: Collection[str]) -> dict[str, str]:
    """By the modules' names. Layers of one parent are split together, so none is if one of them cannot be."""
    if not (given := model.config.get_text_config(decoder=True).base_model_tp_plan):
        return {}
    modules, styles, whole, decoder = dict(model.named_modules()), {}, set(left_whole), decoder_of(model)
    prefix = next(f"{name}." for name, module in modules.items() if module is decoder)
    for name in (*modules, *dict(model.named_parameters())):
        style = given.get(re.sub(r"\.\d+(?=\.|$)", ".*", name.removeprefix(prefix)))
        if style is None or not name.startswith(prefix) or ".experts" in name:
            continue
        layer = getattr(module := modules.get(name), "base_layer", module)
        is_linear = isinstance(layer, nn.Linear) and not hasattr(module, "parameter_name")  # peft's, on a parameter
        if style in (_SHARED_BY_HEADS, _SHARED_ROTARY_KEY) or (is_linear and style in _SPLITS_OUTPUT | _SPLITS_INPUT):
            styles[name] = style
        else:
            whole.add(name.rpartition(".")[0])
    return {name: style for name, style in styles.items() if name.rpartition(".")[0] not in whole}


def _key_heads(attention: Any, config: Any) -> int:
    if (keys := getattr(attention, "k_proj", None)) is not None and hasattr(attention, "head_dim"):
        return keys.out_features // attention.head_dim
    return config.num_attention_heads // attention.num_key_value_groups


class _SharedRotaryKey(ParallelStyle):
    """In multi-head latent attention, the end of this layer's output is a part of every head's key.

    Each rank has only its own heads' gradient for that part, so the ranks sum it.
    """

    def __init__(self, width: int) -> None:
        self._width = width

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def share(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
            latent, key = output.split([output.shape[-1] - self._width, self._width], -1)
            shared = DTensor.from_local(key, device_mesh, [Replicate()]).to_local(grad_placements=[Partial()])
            return torch.cat([latent, shared], -1)

        module.register_forward_hook(share)
        return module
