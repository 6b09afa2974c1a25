"""Causal attention that stays inside a document, without a mask of length x length.

A GPU runs flex attention, which skips whole blocks of keys. Anything else goes document by document.
"""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from samerun.device import flops
from samerun.device.compiling import always_compiled, missing_tool
from samerun.internals.core import without_donated_buffers
from samerun.text.by_document import attend_by_document
from samerun.text.row_parts import RowPart, Rows


@dataclass(frozen=True, eq=False)
class PartMask:
    """For queries, keys and values that are a part of their rows."""

    whole: Tensor | BlockMask | None
    part: RowPart


Mask = Tensor | BlockMask | PartMask | None
"""Which keys a query sees. A tensor has each query's first key. None is plain causal attention."""

logger = logging.getLogger("samerun")

_FLEX_WIDTHS = 16, 32, 64, 128, 256
_BLOCK = 128


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    scale: float,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """On (rows, heads, length, width). With `cap`, a score s counts as cap * tanh(s / cap).

    `sinks` has one more score for each head's softmax, which belongs to no value. Both need a mask.
    """
    is_grouped = query.shape[1] != key.shape[1]
    if mask is None:
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=is_grouped)
    dtype = product_dtype(value)
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if isinstance(mask, PartMask):
        part = mask.part
        own_sinks = None if sinks is None else part.own_heads(sinks)
        output = attend(*part.to_heads(query, key, value), mask.whole, scale, cap, own_sinks)
        return part.to_tokens(output, query.shape[1])
    if isinstance(mask, Tensor):
        parts = _padded(query, key, value, max(query.shape[-1], value.shape[-1]))
        return _as_wide_as(value, attend_by_document(*parts, mask, scale, cap, sinks)[0])
    if torch.compiler.is_compiling():
        return _flex_attention(query, key, value, mask, scale, cap, sinks)
    return _flex_attention_alone(query, key, value, mask, scale, cap, sinks)


def _padded(query: Tensor, key: Tensor, value: Tensor, width: int) -> list[Tensor]:
    return [
        F.pad(part, (0, width - part.shape[-1])) if width > part.shape[-1] else part for part in (query, key, value)
    ]


def _as_wide_as(value: Tensor, output: Tensor) -> Tensor:
    return output[..., : value.shape[-1]].contiguous() if output.shape[-1] > value.shape[-1] else output


@torch.overrides.wrap_torch_function(lambda *args: args[:1])
def _flex_attention_alone(*args: Any) -> Tensor:
    """A torch function mode, such as the one that tracks split activations under `tp`, sees this as one operator."""
    # A zero-bubble pipeline goes through its graph twice.
    return without_donated_buffers(_flex_attention, *args)


@always_compiled
def _flex_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scale: float, cap: Any, sinks: Tensor | None
) -> Tensor:
    capped = (lambda score, _row, _head, _query, _key: cap * torch.tanh(score / cap)) if cap else None
    # The kernel works on a power of two in any case, but Inductor has tile sizes only for those. Its default for other
    # widths can need more shared memory than a GPU has.
    width = min(power for power in _FLEX_WIDTHS if power >= max(query.shape[-1], value.shape[-1]))
    kernel: Any = flex_attention
    arguments = *_padded(query, key, value, width), capped, mask, scale, query.shape[1] != key.shape[1]
    # For rows under 128 tokens Inductor would choose its decoding kernel, which has no shape for most grouped heads.
    options = {"BACKEND": "TRITON"}
    if sinks is None:
        return _as_wide_as(value, kernel(*arguments, kernel_options=options))
    output, extra = kernel(*arguments, kernel_options=options, return_aux=AuxRequest(lse=True))
    return _as_wide_as(value, output) * torch.sigmoid(extra.lse - sinks[:, None])[..., None].to(output.dtype)


def first_keys(positions: Tensor, window: int | None = None) -> Tensor:
    """Token i sees tokens `i - positions[i]` to i, and no more than `window` of them."""
    index = torch.arange(positions.shape[1], device=positions.device)
    return (index - (positions.clamp(max=window - 1) if window else positions)).clamp(min=0).int()


def document_mask(starts: Tensor, head_width: int = 64, dtype: torch.dtype = torch.float32) -> Mask:
    return block_mask(starts) if starts.is_cuda and _has_flex_kernel(head_width, dtype) else starts


def mask_for(rows: Rows, whole: Any) -> Mask:
    return PartMask(whole, rows) if isinstance(rows, RowPart) else whole


def fits_flex_kernel(query: Tensor, value: Tensor) -> bool:
    """For a model whose layers differ in their heads, but share a mask."""
    return query.dtype != torch.float64 and _FLEX_WIDTHS[0] <= max(query.shape[-1], value.shape[-1]) <= _FLEX_WIDTHS[-1]


def _has_flex_kernel(head_width: int, dtype: torch.dtype) -> bool:
    return dtype != torch.float64 and _FLEX_WIDTHS[0] <= head_width <= _FLEX_WIDTHS[-1] and _can_build_flex_kernel()


def count_flops(starts: Tensor, width: int, rows: Rows) -> None:
    """The FLOP counter sees into neither kernel. A document counts as its length squared, as it would unpacked."""

    def pairs() -> int:
        seen = torch.arange(1, starts.shape[1] + 1, device=starts.device) - starts
        return int((2 * seen - 1).sum())

    flops.add_attention(pairs, width // rows.count)


def block_mask(starts: Tensor) -> BlockMask:
    """Worked out block by block. PyTorch's `create_block_mask` would first ask about every pair of tokens."""

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= starts[row, query])

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        return blocks.sum(-1).int(), blocks.int().argsort(dim=-1, descending=True, stable=True).int()

    rows, length = starts.shape
    # The queries that fill up the last block see nothing.
    by_block = F.pad(starts, (0, -length % _BLOCK), value=length).view(rows, 1, -1, _BLOCK)
    earliest, latest = by_block.aminmax(dim=-1, keepdim=True)
    edges = torch.arange(0, length, _BLOCK, device=starts.device)
    some = (edges <= edges[:, None]) & (edges + _BLOCK > earliest)
    every = (edges < edges[:, None]) & (edges >= latest)
    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), _BLOCK, sees, (length, length))


def product_dtype(operand: Tensor) -> torch.dtype:
    """The dtype that a matrix product with this operand would compute in."""
    device = operand.device.type
    autocast = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast and operand.dtype != torch.float64 else operand.dtype


@cache
def _can_build_flex_kernel() -> bool:
    if lack := missing_tool("cuda"):
        logger.warning("Packed rows run document by document, which is slower, as flex attention needs %s.", lack)
    return not lack
