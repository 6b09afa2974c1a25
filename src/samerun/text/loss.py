"""The cross-entropy of each next token, without ever holding all the logits of a large vocabulary."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samerun.data.packing import Packer
from samerun.device.compiling import compiled_with_run, run_compiles
from samerun.internals.core import holds_values, is_last_backward
from samerun.task import Mean
from samerun.text.attention import product_dtype

# Up to here the logits are no larger than a block's own activations.
_SMALL_VOCABULARY = 2048
# A CPU's products gain speed up to the larger size; an accelerator needs far more to stay busy.
_CPU_CHUNK_TOKENS = 128, 512
_ACCELERATOR_CHUNK_LOGITS = 2**28
# A GPU's fast matrix kernels need rows that are multiples of 16 bytes.
_ALIGNED_TOKENS = 8


def head_loss(head: nn.Linear, features: Tensor, targets: Tensor, cap: float | None = None) -> Mean:
    """The logits are the head's output z, or cap * tanh(z / cap)."""
    features, targets, count = features.flatten(0, -2), targets.flatten(), (targets != Packer.IGNORED).sum()
    if head.out_features <= _SMALL_VOCABULARY:
        return Mean(_whole_total(head, features, targets, cap), count)
    if _is_on_cpu(features) and holds_values(targets):
        # Prompts and padding need no logits. Finding them on a GPU would need a GPU sync.
        counted = (targets != Packer.IGNORED).nonzero()[:, 0]
        features, targets = features.index_select(0, counted), targets[counted]
    total = _ChunkedCrossEntropy.apply(features, head.weight, head.bias, targets, cap, torch.is_grad_enabled())
    return Mean(total, count)


def logits_loss(logits: Tensor, targets: Tensor) -> Mean:
    return Mean(_total(logits, targets), (targets != Packer.IGNORED).sum())


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(logits / cap) * cap if cap else logits


@compiled_with_run
def _whole_total(head: nn.Linear, features: Tensor, targets: Tensor, cap: float | None) -> Tensor:
    return _total(soft_capped(head(features), cap), targets)


@compiled_with_run
def _total(logits: Tensor, targets: Tensor) -> Tensor:
    logits = logits.flatten(0, -2).to(_at_least_float32(logits.dtype))
    return F.cross_entropy(logits, targets.flatten(), reduction="sum")


class _Head(NamedTuple):
    """What all chunks share, and the sums that each adds to. A gradient that is not needed is None."""

    weight: Tensor
    bias: Tensor | None
    cap: float | None
    needs_features_grad: bool
    total: Tensor
    weight_grad: Tensor | None
    bias_grad: Tensor | None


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
        tokens, sum_dtype = len(features), _at_least_float32(weight.dtype)
        needs_features, needs_weight, needs_bias = (grad_enabled and needed for needed in ctx.needs_input_grad[:3])
        features_grad = torch.empty_like(features) if needs_features else None
        weight_grad = torch.zeros_like(weight, dtype=sum_dtype) if needs_weight else None
        bias_grad = weight.new_zeros(len(weight), dtype=sum_dtype) if needs_bias else None
        weight = weight.detach().to(product_dtype(weight))
        features, bias = features.detach().to(weight.dtype), None if bias is None else bias.detach()
        head = _Head(weight, bias, cap, needs_features, features.new_zeros((), dtype=sum_dtype), weight_grad, bias_grad)

        is_on_cpu, add_chunk = _is_on_cpu(features), _add_chunk
        size = _chunk_size(tokens, len(weight), weight.shape[1], is_on_cpu)
        if not is_on_cpu:  # whole chunks are aligned, and need one compiled graph
            add_chunk, padding = _add_fused_chunk if run_compiles() else _add_chunk, -tokens % size
            features, targets = F.pad(features, (0, 0, 0, padding)), F.pad(targets, (0, padding), value=Packer.IGNORED)
        for start in range(0, tokens, size):
            chunk = slice(start, start + size)
            chunk_grad = add_chunk(features[chunk], targets[chunk], head)
            if features_grad is not None:
                features_grad[chunk] = chunk_grad[: tokens - start]

        ctx.save_for_backward(features_grad, weight_grad, bias_grad)
        return head.total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, total_grad: Tensor) -> tuple[Tensor | None, ...]:
        # A zero-bubble pipeline runs this twice, for the input and then for the weight.
        multiply = Tensor.mul_ if is_last_backward() else Tensor.mul
        return *(None if grad is None else multiply(grad, total_grad) for grad in ctx.saved_tensors), None, None, None


def _is_on_cpu(features: Tensor) -> bool:
    return features.is_cpu


def _chunk_size(tokens: int, vocabulary: int, width: int, is_on_cpu: bool) -> int:
    """Of equal chunks. On a CPU, a chunk's logits take about half the memory of the head's weight."""
    fewest, most = _CPU_CHUNK_TOKENS
    limit = min(most, max(fewest, width // 2)) if is_on_cpu else max(1, _ACCELERATOR_CHUNK_LOGITS // vocabulary)
    chunks = math.ceil(tokens / limit)
    return _ALIGNED_TOKENS * math.ceil(tokens / chunks / _ALIGNED_TOKENS) if tokens else _ALIGNED_TOKENS


def _add_chunk(features: Tensor, targets: Tensor, head: _Head) -> Any:
    """Adds to the head's sums, and gives the features' gradient if it is needed. It holds one copy of the logits."""
    # Vocabulary by tokens: with few tokens, a CPU computes this product faster than its transpose.
    logits, cap = (head.weight @ features.T).to(head.total.dtype), head.cap
    if head.bias is not None:
        logits += head.bias[:, None]
    total = _capped_total_leaving_gradient(logits, targets, cap) if cap else _total_leaving_gradient(logits, targets)
    head.total.add_(total)
    return _add_gradients(logits.T, features, head)


@compiled_with_run
def _add_fused_chunk(features: Tensor, targets: Tensor, head: _Head) -> Any:
    """The same, without overwriting the logits, so that the compiler can fuse everything between the products."""
    logits, cap = (features @ head.weight.T).to(head.total.dtype), head.cap
    logits = soft_capped(logits if head.bias is None else logits + head.bias, cap)
    counted = (targets != Packer.IGNORED).to(logits.dtype)
    is_target = torch.arange(len(head.weight), device=targets.device) == targets[:, None]
    log_sums = logits.logsumexp(1)
    head.total.add_(((log_sums - logits.gather(1, targets.clamp(min=0)[:, None])[:, 0]) * counted).sum())
    logits_grad = ((logits - log_sums[:, None]).exp() - is_target.to(logits.dtype)) * counted[:, None]
    logits_grad = logits_grad * (1 - (logits / cap).square()) if cap else logits_grad
    return _add_gradients(logits_grad, features, head)


def _add_gradients(logits_grad: Tensor, features: Tensor, head: _Head) -> Tensor | None:
    if head.bias_grad is not None:
        head.bias_grad.add_(logits_grad.sum(0))
    logits_grad = logits_grad.to(head.weight.dtype)
    if head.weight_grad is not None:
        _add_product(head.weight_grad, logits_grad.T, features)
    return logits_grad @ head.weight if head.needs_features_grad else None


def _total_leaving_gradient(logits: Tensor, targets: Tensor) -> Tensor:
    """The summed cross-entropy of logits that are (vocabulary, tokens). It overwrites them with its gradient."""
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


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
