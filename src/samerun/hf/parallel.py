"""How a Hugging Face model is split, by Transformers' own plans: into a chain of layers for `pp`, and for `tp`."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import Tensor, nn

from samerun.errors import InputError, listing
from samerun.hf import attention, families
from samerun.hf.loss import features_loss
from samerun.hf.nf4 import Nf4Linear
from samerun.internals.core import child_slots, shallow_copy
from samerun.model.pipeline_layers import Layer, OncePerBatch
from samerun.task import Mean

Call = tuple[tuple[Any, ...], dict[str, Any]]


def layers(model: Any) -> list[nn.Module]:
    """The model's own modules, as a chain that computes `causal_loss`."""
    model = families.unwrapped(model)
    base, names = model.base_model, list(_plan_of(model, "pp"))
    if not families.has_known_head(model):
        raise InputError("layout has pp, which needs a causal language model with its own head. Use fsdp.", "layout")
    if getattr(model.config, "output_router_logits", False):
        raise InputError("layout has pp, but the router loss needs all layers' routers at once. Use fsdp.", "layout")
    dry_run = _DryRun(model, names[-1])
    calls = OncePerBatch(lambda hidden, batch: dry_run.calls(batch, inputs_embeds=hidden.detach()))

    def embed(_hidden: None, batch: Mapping[str, Tensor], *_parts: nn.Module) -> Tensor:
        (hidden, *_), _ = dry_run.calls(batch, input_ids=batch["tokens"])[0][0]  # the first block's input
        return hidden

    def run_block(index: int, hidden: Tensor, batch: Mapping[str, Tensor], block: nn.Module, _rotary: nn.Module) -> Any:
        of_blocks, documents = calls(hidden, batch)
        (_, *arguments), keywords = of_blocks[index]
        masks = {"document_masks": documents.arguments([index])["document_masks"]} if documents else {}
        return block(hidden, *arguments, **keywords | masks)

    def loss(hidden: Tensor, batch: Mapping[str, Tensor], norm: nn.Module, head: nn.Linear) -> Mean:
        return features_loss(model.config, head, norm(hidden), batch["targets"])

    # The dry run calls the rotary embedding, so every stage keeps it.
    return [
        Layer(embed, *(getattr(base, name) for name in names[: names.index("layers")]), base.rotary_emb),
        *(Layer(partial(run_block, index), block, base.rotary_emb) for index, block in enumerate(base.layers)),
        Layer(loss, getattr(base, names[-1]), model.get_output_embeddings()),
    ]


def tensor_plan(model: Any) -> dict[str, Any]:
    """Adapters are split along with their layers. The embedding, the head and an MoE's experts stay whole."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel

    given, config = _plan_of(families.unwrapped(model), "tp"), model.config
    if any(isinstance(module, Nf4Linear) for module in model.modules()):
        raise InputError("layout has tp, which cannot split the 4-bit layers of lora.quantize. Use fsdp.", "layout")
    styles = {
        "colwise": ColwiseParallel,
        "rowwise": RowwiseParallel,
        "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
        "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
        # All heads share such a weight, so its gradient is a sum over the ranks.
        "replicated_with_grad_allreduce": lambda: SequenceParallel(sequence_dim=2, use_local_output=True),
    }
    plan: dict[str, Any] = {}
    for name, module in model.named_modules():
        inner = re.search(r"\blayers\.\d+\..*", name)
        style = next((s for pattern, s in given.items() if inner and fnmatchcase(inner[0], pattern)), None)
        if style is None or ".experts" in name:
            continue
        if style not in styles:
            raise InputError(
                f"layout has tp, but Transformers splits {name} as {style}, which samerun cannot.", "layout"
            )
        parent = model.get_submodule(name.rpartition(".")[0])
        if style == "colwise" and "Attention" in type(parent).__name__:
            # `tp` looks here for the heads that it must not cut through; Transformers has them only in the config.
            parent.num_key_value_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        factor = "lora_B" if style.startswith("colwise") else "lora_A"
        adapters = [f"{name}.{factor}.{adapter}" for adapter in getattr(module, factor, ())]
        parts = [f"{name}.base_layer", *adapters] if hasattr(module, "base_layer") else [name]
        plan |= {part: styles[style]() for part in parts}  # type: ignore[operator]
    return plan


def _plan_of(model: Any, factor: str) -> Mapping[str, Any]:
    kind = model.config.model_type
    if not families.is_known(model):
        cause = f"which can split the types {listing(families.KNOWN, 30)}, also with LoRA, but this one is a {kind}"
    elif plan := getattr(model.config, f"base_model_{factor}_plan", None):
        return plan
    else:
        cause = f"but Transformers has no such plan for a {kind}"
    raise InputError(f"layout has {factor}, {cause}. Use fsdp.", "layout")


class _DryRun:
    """Runs the base model's own forward with proxies for its blocks, to learn what each would be given."""

    def __init__(self, model: Any, norm: str) -> None:
        self._base, self._config, self._norm = model.base_model, model.config, norm

    def calls(self, batch: Mapping[str, Tensor], **inputs: Any) -> tuple[list[Call], attention.Documents | None]:
        """The arguments of each block, and the masks if the attention is ours."""
        calls: list[Call] = []
        base, positions, documents = shallow_copy(self._base), batch.get("positions"), None
        proxies = nn.ModuleList(_RecordingProxy(block, calls) for block in self._base.layers)
        child_slots(base).update({"layers": proxies, self._norm: nn.Identity()})
        if attention.is_used(self._base):
            dtype = inputs["inputs_embeds"].dtype if "inputs_embeds" in inputs else self._config.dtype
            documents = attention.Documents(self._config, batch["tokens"], positions, dtype)
            inputs |= documents.arguments([])
        type(base).forward(base, position_ids=positions, use_cache=False, **inputs)
        return calls, documents


class _RecordingProxy(nn.Module):
    def __init__(self, block: nn.Module, calls: list[Call]) -> None:
        super().__init__()
        self._calls, self.attention_type = calls, getattr(block, "attention_type", None)

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        self._calls.append((arguments, keywords))
        return arguments[0]
