"""The cross-entropy of each next token, without ever holding all the logits of a large vocabulary."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samerun import Mean
from samerun.data.packing import Packer
from samerun.internals import is_last_backward
from samerun.tasks.language_model.model import GPT

# Up to here the logits are no larger than a block's own activations.
_SMALL_VOCABULARY = 2048
# A CPU gains from logits that stay in its caches; an accelerator needs large products to stay busy.
_CPU_CHUNK_TOKENS = 128
_ACCELERATOR_CHUNK_TOKENS = 2048


def next_token_loss(model: GPT, batch: Mapping[str, Tensor]) -> Mean:
    """The loss on a batch of `tokens`, `targets` (-100 where there is none) and, if packed, `positions`."""
    return head_loss(model.head, model.features(batch["tokens"], batch.get("positions")), batch["targets"])


def head_loss(head: nn.Linear, features: Tensor, targets: Tensor, cap: float | None = None) -> Mean:
    """The logits are the head's output z, or cap * tanh(z / cap)."""
    features = features.flatten(0, -2)
    if head.out_features <= _SMALL_VOCABULARY:
        logits = head(features)
        return logits_loss(torch.tanh(logits / cap) * cap if cap else logits, targets)
    total = _ChunkedCrossEntropy.apply(
        features, head.weight, head.bias, targets.flatten(), cap, torch.is_grad_enabled()
    )
    return Mean(total, (targets != Packer.IGNORED).sum())


def logits_loss(logits: Tensor, targets: Tensor) -> Mean:
    logits = logits.flatten(0, -2).to(_at_least_float32(logits.dtype))
    return Mean(F.cross_entropy(logits, targets.flatten(), reduction="sum"), (targets != Packer.IGNORED).sum())


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so that none is kept or computed twice.

    The gradient of the total by the logits is softmax(logits) - onehot(target). The total is a scalar, so
    the backward pass has only to multiply by the incoming gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        cap: float | None,
        grad_enabled: bool,
    ) -> Tensor:
        device = features.device.type
        product_dtype, sum_dtype = _product_dtype(weight), _at_least_float32(weight.dtype)
        needs_features, needs_weight, needs_bias = (grad_enabled and needed for needed in ctx.needs_input_grad[:3])
        features_grad = torch.empty_like(features) if needs_features else None
        weight_grad = torch.zeros_like(weight, dtype=sum_dtype) if needs_weight else None
        bias_grad = weight.new_zeros(len(weight), dtype=sum_dtype) if needs_bias else None
        features, weight = features.to(product_dtype), weight.to(product_dtype)
        total = features.new_zeros((), dtype=sum_dtype)

        size = _CPU_CHUNK_TOKENS if device == "cpu" else _ACCELERATOR_CHUNK_TOKENS
        for start in range(0, len(features), size):
            chunk = slice(start, start + size)
            # Classes by tokens: with few tokens, a CPU computes this product faster than its transpose.
            logits = (weight @ features[chunk].T).to(sum_dtype)
            if bias is not None:
                logits += bias[:, None]
            if cap:
                total += _capped_total_leaving_gradient(logits, targets[chunk], cap)
            else:
                total += _total_leaving_gradient(logits, targets[chunk])
            if bias_grad is not None:
                bias_grad += logits.sum(1)
            logits_grad = logits.to(product_dtype)
            if features_grad is not None:
                features_grad[chunk] = logits_grad.T @ weight
            if weight_grad is not None:
                _add_product(weight_grad, logits_grad, features[chunk])
            del logits, logits_grad  # or they would live on beside the next chunk's

        ctx.save_for_backward(features_grad, weight_grad, bias_grad)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, total_grad: Tensor) -> tuple[Tensor | None, ...]:
        # A zero-bubble pipeline comes through twice, for the input and then for the weight.
        multiply = Tensor.mul_ if is_last_backward() else Tensor.mul
        return *(None if grad is None else multiply(grad, total_grad) for grad in ctx.saved_tensors), None, None, None


def _total_leaving_gradient(logits: Tensor, targets: Tensor) -> Tensor:
    """The summed cross-entropy of logits that are (classes, tokens). It overwrites them with its gradient."""
    ignored = targets == Packer.IGNORED
    counted, targets = (~ignored).to(logits.dtype)[None], targets.masked_fill(ignored, 0)[None]
    chosen = logits.sub_(logits.amax(0)).gather(0, targets)
    sums = logits.exp_().sum(0, dtype=logits.dtype)
    logits.mul_(counted / sums).scatter_add_(0, targets, -counted)
    return ((sums.log() - chosen) * counted).sum()


def _capped_total_leaving_gradient(outputs: Tensor, targets: Tensor, cap: float) -> Tensor:
    """The same for the logits cap * tanh(outputs / cap)."""
    logits = outputs.div_(cap).tanh_() * cap
    total = _total_leaving_gradient(logits, targets)
    outputs.square_().neg_().add_(1).mul_(logits)
    return total


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


def _product_dtype(weight: Tensor) -> torch.dtype:
    """The dtype that a linear layer with this weight would compute in."""
    device = weight.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast and weight.dtype != torch.float64 else weight.dtype


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
