"""Attention on packed rows, one document at a time, for devices and types that have no fused kernel for it.

It is an operator of its own, so that `compile` and `plan` see its shapes without the documents' lengths.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samerun.internals.core import cpu_attention, cpu_attention_backward

_CHUNK_QUERIES = 512
"""Where scores or a mask must be held, it is for this many queries at a time."""
_KEY_BLOCKS, _LEAST_BLOCK_KEYS = 8, 96


class _Span(NamedTuple):
    """Queries of one row, and the keys that they may see. Both index a tensor of (rows, heads, length, ...)."""

    queries: tuple[slice, slice, slice]
    keys: tuple[slice, slice, slice]
    hidden: Tensor | None
    """Which key each query does not see. None for plain causal attention, where both begin with one token."""


@torch.library.custom_op("samerun::attend_by_document", mutates_args=())
def attend_by_document(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, scale: float, cap: float | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Query i of a row sees keys `starts[row, i]` to i. Gives the result, and the log of each softmax's sum."""
    output, log_sums = _results(query, key, value, starts, scale, cap)
    has_kernel = query.is_cpu and not cap
    if not has_kernel:
        key, value = (_for_each_head(part, query) for part in (key, value))
    for queries, keys, hidden in _spans(starts, has_kernel):
        operands = query[queries], key[keys], value[keys]
        if has_kernel:
            output[queries], log_sums[queries] = cpu_attention(*operands, **_options(hidden, query, scale))
            continue
        scores, _ = _scores(*operands[:2], hidden, scale, cap)
        log_sums[queries] = scores.logsumexp(-1)
        output[queries] = scores.sub_(log_sums[queries][..., None]).exp_().to(value.dtype) @ operands[2]
    if sinks is not None:  # with these results, the backward pass is that of attention without sinks
        output.mul_(torch.sigmoid(log_sums - sinks[:, None])[..., None])
        log_sums = torch.logaddexp(log_sums, sinks[:, None].to(log_sums.dtype))
    return output, log_sums


@attend_by_document.register_fake
def _results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _by_token(query), query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))


@torch.library.custom_op("samerun::attend_by_document_backward", mutates_args=())
def _gradients(
    output_grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    output: Tensor,
    log_sums: Tensor,
    scale: float,
    cap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    has_kernel, key_heads = query.is_cpu and not cap, key.shape[1]
    key, value = (_for_each_head(part, query) for part in (key, value))
    query_grad, key_grad, value_grad = (_by_token(part).zero_() for part in (query, key, value))
    spans = _spans(starts, has_kernel)
    # In 16 bits, each block's part of a query's gradient would be rounded before it is added.
    for queries, keys, hidden in spans if query.element_size() < 4 else _by_key_blocks(spans):
        operands = output_grad[queries], query[queries], key[keys], value[keys], output[queries], log_sums[queries]
        if has_kernel:
            parts = cpu_attention_backward(*operands, **_options(hidden, query, scale))
        else:
            parts = _plain_gradients(*operands, hidden, scale, cap)
        query_grad[queries].add_(parts[0])
        key_grad[keys].add_(parts[1])
        value_grad[keys].add_(parts[2])
    return query_grad, _sum_groups(key_grad, key_heads), _sum_groups(value_grad, key_heads)


@_gradients.register_fake
def _empty_gradients(_grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _by_token(query), _by_token(key), _by_token(value)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output, inputs[6])
    ctx.options = inputs[4:6]


def _backward(ctx: Any, output_grad: Tensor, _log_sums_grad: Tensor) -> tuple[Tensor | None, ...]:
    *operands, output, log_sums, sinks = ctx.saved_tensors
    sinks_grad = None
    if ctx.needs_input_grad[6]:
        mean_grad = (output_grad.to(log_sums.dtype) * output).sum(-1)
        sinks_grad = -((sinks[:, None] - log_sums).exp() * mean_grad).sum((0, 2)).to(sinks.dtype)
    return *_gradients(output_grad, *operands, output, log_sums, *ctx.options), None, None, None, sinks_grad


attend_by_document.register_autograd(_backward, setup_context=_save)


def _spans(starts: Tensor, has_kernel: bool) -> Iterator[_Span]:
    every_head = slice(None)
    for number, first_keys in enumerate(starts.cpu().numpy()):
        row, length = slice(number, number + 1), len(first_keys)
        # A document begins where no later query looks further back.
        begins = np.flatnonzero(np.minimum.accumulate(first_keys[::-1])[::-1] == np.arange(length)).tolist()
        for begin, end in itertools.pairwise([*begins, length]):
            if has_kernel and first_keys[begin:end].max() == begin:
                document = row, every_head, slice(begin, end)
                yield _Span(document, document, None)
                continue
            for first in range(begin, end, _CHUNK_QUERIES):
                last = min(end, first + _CHUNK_QUERIES)
                oldest = int(first_keys[first:last].min())
                index = torch.arange(oldest, last, device=starts.device)
                hidden = (index > index[first - oldest :, None]) | (index < starts[number, first:last, None])
                yield _Span((row, every_head, slice(first, last)), (row, every_head, slice(oldest, last)), hidden)


def _by_key_blocks(spans: Iterator[_Span]) -> Iterator[_Span]:
    """Each block of a whole document's keys, with the queries from its first on.

    The CPU's kernel skips keys in blocks of 512, so for a shorter document it would compute the hidden half too.
    """
    for span in spans:
        if span.hidden is not None:
            yield span
            continue
        row, heads, tokens = span.keys
        size = max(_LEAST_BLOCK_KEYS, (tokens.stop - tokens.start) // _KEY_BLOCKS)
        for first in range(tokens.start, tokens.stop, size):
            last = min(tokens.stop, first + size)
            yield _Span((row, heads, slice(first, tokens.stop)), (row, heads, slice(first, last)), None)


def _options(hidden: Tensor | None, query: Tensor, scale: float) -> dict[str, Any]:
    mask = None if hidden is None else query.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
    return {"dropout_p": 0.0, "is_causal": hidden is None, "attn_mask": mask, "scale": scale}


def _scores(query: Tensor, key: Tensor, hidden: Any, scale: float, cap: float | None) -> tuple[Tensor, Tensor | float]:
    """With their derivative by the products of queries and keys."""
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)).mul_(scale)
    slope: Tensor | float = scale
    if cap:
        slope = (1 - scores.div_(cap).tanh_().square()) * scale
        scores.mul_(cap)
    return scores.masked_fill_(hidden, -math.inf), slope


def _plain_gradients(
    output_grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sums: Tensor, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    scores, slope = _scores(query, key, *options)
    weights = scores.sub_(log_sums[..., None]).exp_()
    mean_grad = (output_grad.to(weights.dtype) * output).sum(-1, keepdim=True)
    products_grad = (output_grad @ value.mT - mean_grad).mul_(weights).mul_(slope).to(query.dtype)
    return products_grad @ key, products_grad.mT @ query, weights.to(query.dtype).mT @ output_grad


def _by_token(heads: Tensor) -> Tensor:
    """An empty tensor of this shape, in which each token's heads lie together."""
    rows, count, length, width = heads.shape
    return heads.new_empty(rows, length, count, width).transpose(1, 2)


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Under grouped-query attention, several heads share a key and a value."""
    group = query.shape[1] // shared.shape[1]
    return shared if group == 1 else shared.repeat_interleave(group, 1)


def _sum_groups(gradient: Tensor, heads: int) -> Tensor:
    if gradient.shape[1] == heads:
        return gradient
    return gradient.transpose(1, 2).unflatten(2, (heads, -1)).sum(3).transpose(1, 2)
