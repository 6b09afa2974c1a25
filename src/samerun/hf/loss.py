"""The next-token loss of a Transformers or peft model, on `tokens`, `targets` and, if packed, `positions`."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samerun.data.packing import Packer
from samerun.errors import InputError
from samerun.hf import attention, families
from samerun.task import Mean
from samerun.text.loss import head_loss, logits_loss, soft_capped


def causal_loss(model: Any, batch: Mapping[str, Tensor]) -> Mean | dict[str, Mean]:
    model = families.unwrapped(model)
    config, targets, has_known_head = model.config, batch["targets"], families.has_known_head(model)
    has_router_loss = getattr(config, "output_router_logits", False)
    inputs = _inputs(model, batch) | ({"output_router_logits": True} if has_router_loss else {})
    if has_known_head:
        outputs = model.base_model(**inputs)
        loss = features_loss(config, model.get_output_embeddings(), outputs.last_hidden_state, targets)
    else:
        outputs = model(**inputs)
        loss = logits_loss(_without_virtual_tokens(outputs.logits, targets), targets)
    if not has_router_loss:
        return loss
    total = (_router_loss(model, outputs.router_logits, targets) if has_known_head else outputs.aux_loss) * loss.count
    return {
        "loss": Mean(loss.total + config.router_aux_loss_coef * total, loss.count),
        "router_loss": Mean(total, loss.count),
    }


def features_loss(config: Any, head: nn.Linear, features: Tensor, targets: Tensor) -> Mean:
    return head_loss(head, _scaled(config, features), targets, families.logits_cap(config))


def row_losses(model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    """Each row's total. One row's logits are held at a time."""
    model = families.unwrapped(model)
    config, head, inputs, targets = model.config, model.get_output_embeddings(), _inputs(model, batch), batch["targets"]

    def of_features(features: Tensor, targets: Tensor) -> Any:
        return logits_loss(soft_capped(head(_scaled(config, features)), families.logits_cap(config)), targets).total

    if not families.has_known_head(model):
        rows = zip(_without_virtual_tokens(model(**inputs).logits, targets), targets, strict=True)
        return torch.stack([torch.as_tensor(logits_loss(*row).total) for row in rows])
    rows = zip(model.base_model(**inputs).last_hidden_state, targets, strict=True)
    return torch.stack([checkpoint(of_features, *row, use_reentrant=False, preserve_rng_state=False) for row in rows])


def _inputs(model: Any, batch: Mapping[str, Tensor]) -> dict[str, Any]:
    config, tokens, positions = model.config, batch["tokens"], batch.get("positions")
    # Transformers' own attention keeps packed documents apart by their positions, but only without a cache.
    inputs: dict[str, Any] = {"input_ids": tokens, "use_cache": False, "return_dict": True}
    if positions is not None:
        if not families.is_known(model):
            raise InputError(f"Packed documents might see each other in a {type(model).__name__}. Do not pack them.")
        inputs["position_ids"] = positions
    if attention.is_used(model):
        documents = attention.Documents(config, tokens, positions, model.dtype)
        inputs |= documents.arguments(range(config.num_hidden_layers))
    return inputs


def _scaled(config: Any, features: Tensor) -> Tensor:
    return features / divisor if (divisor := families.logits_divisor(config)) else features


def _without_virtual_tokens(logits: Tensor, targets: Tensor) -> Tensor:
    """peft's prompt tuning puts those before each row."""
    return logits[:, logits.shape[1] - targets.shape[1] :]


def _router_loss(model: Any, router_logits: tuple[Tensor, ...], targets: Tensor) -> Tensor:
    """The family's own, over the micro-batch's tokens. What follows a row's last target is padding."""
    is_token = (targets != Packer.IGNORED).flip(1).cumsum(1).flip(1) > 0
    balancing = sys.modules[type(model.base_model).__module__].load_balancing_loss_func
    return balancing(router_logits, model.num_experts, model.num_experts_per_tok, is_token.long())
