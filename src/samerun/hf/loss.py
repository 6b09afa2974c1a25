"""The next-token loss of a Hugging Face model."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samerun.data.packing import Packer
from samerun.hf import attention
from samerun.hf.families import CAPPED_HEAD, KNOWN_HEAD, SCALED_HEAD
from samerun.task import Mean
from samerun.text.loss import head_loss, logits_loss


def causal_loss(model: Any, batch: Mapping[str, Tensor]) -> Mean | dict[str, Mean]:
    config, targets = model.config, batch["targets"]
    has_router_loss = getattr(config, "output_router_logits", False)
    inputs = inputs_of(model, batch) | ({"output_router_logits": True} if has_router_loss else {})
    if config.model_type in KNOWN_HEAD:
        outputs = model.base_model(**inputs)
        loss = features_loss(config, model.get_output_embeddings(), outputs.last_hidden_state, targets)
    else:
        outputs = model(**inputs)
        loss = logits_loss(outputs.logits, targets)
    if not has_router_loss:
        return loss
    balance = (
        _router_loss(model, outputs.router_logits, targets) if config.model_type in KNOWN_HEAD else outputs.aux_loss
    )
    total = balance * loss.count
    return {
        "loss": Mean(loss.total + config.router_aux_loss_coef * total, loss.count),
        "router_loss": Mean(total, loss.count),
    }


def inputs_of(model: Any, batch: Mapping[str, Tensor]) -> dict[str, Any]:
    config, tokens, positions = model.config, batch["tokens"], batch.get("positions")
    # Transformers' own attention keeps packed documents apart by their positions, but only without a cache.
    inputs: dict[str, Any] = {"input_ids": tokens, "use_cache": False, "return_dict": True}
    if positions is not None:
        inputs["position_ids"] = positions
    if attention.is_used(config, model.training):
        documents = attention.Documents(config, tokens, positions, model.dtype)
        inputs |= documents.arguments(range(config.num_hidden_layers))
    return inputs


def features_loss(config: Any, head: nn.Linear, features: Tensor, targets: Tensor) -> Mean:
    return head_loss(head, _scaled(config, features), targets, _cap_of(config))


def row_losses(model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    """Each row's total. One row's logits are held at a time."""
    config, head, inputs = model.config, model.get_output_embeddings(), inputs_of(model, batch)

    def of_features(features: Tensor, targets: Tensor) -> Any:
        logits, cap = head(_scaled(config, features)), _cap_of(config)
        return logits_loss(torch.tanh(logits / cap) * cap if cap else logits, targets).total

    if config.model_type not in KNOWN_HEAD:
        rows = zip(model(**inputs).logits, batch["targets"], strict=True)
        return torch.stack([torch.as_tensor(logits_loss(*row).total) for row in rows])
    rows = zip(model.base_model(**inputs).last_hidden_state, batch["targets"], strict=True)
    return torch.stack([checkpoint(of_features, *row, use_reentrant=False, preserve_rng_state=False) for row in rows])


def _scaled(config: Any, features: Tensor) -> Tensor:
    return features / config.logits_scaling if config.model_type in SCALED_HEAD else features


def _cap_of(config: Any) -> float | None:
    return config.final_logit_softcapping if config.model_type in CAPPED_HEAD else None


def _router_loss(model: Any, router_logits: tuple[Tensor, ...], targets: Tensor) -> Tensor:
    """The family's own, over the micro-batch's tokens. What follows a row's last target is padding."""
    is_token = (targets != Packer.IGNORED).flip(1).cumsum(1).flip(1) > 0
    balancing = sys.modules[type(model.base_model).__module__].load_balancing_loss_func
    return balancing(router_logits, model.num_experts, model.num_experts_per_tok, is_token.long())
