"""Causal attention that stays inside a document."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from samerun.tasks.language_model.rotary import rotate

Mask = Tensor | BlockMask | None
"""Which keys a query sees. None is for rows of one document each."""

_FLEX_HEAD_WIDTHS = 16, 32, 64, 128, 256


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.num_heads = heads
        self.head_width = width // heads
        # Each head's query, key and value lie together, so that `tp` can cut the outputs between heads.
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, hidden: Tensor, rotation: Tensor, mask: Mask) -> Tensor:
        # Under `tp` only some of the heads are here.
        query, key, value = self.qkv(hidden).unflatten(-1, (-1, 3, self.head_width)).unbind(-2)
        heads = rotate(query, rotation), rotate(key, rotation), value
        query, key, value = (part.transpose(1, 2) for part in heads)
        if isinstance(mask, BlockMask):
            mixed = _flex_kernel(query.device.type)(query, key, value, block_mask=mask)
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        return self.out(mixed.transpose(1, 2).flatten(2))


def document_mask(positions: Tensor, head_width: int, dtype: torch.dtype) -> Mask:
    """Token i sees tokens `i - positions[i]` to i. Flex attention skips the rest, where it has a kernel."""
    if positions.is_cuda and dtype != torch.float64 and head_width in _FLEX_HEAD_WIDTHS:
        return block_mask(positions)
    index = torch.arange(positions.shape[1], device=positions.device)
    distance = index[:, None] - index
    return (distance >= 0) & (distance <= positions[:, None, :, None])


def block_mask(positions: Tensor) -> BlockMask:
    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key <= positions[row, query])

    rows, length = positions.shape
    return create_block_mask(sees, rows, None, length, length, device=positions.device)


def _flex_kernel(device_type: str) -> Callable[..., Tensor]:
    # Flex attention is one fused kernel only when it is compiled, by itself or as part of its block.
    compile_here = device_type == "cuda" and not torch.compiler.is_compiling()
    return _compiled_flex_attention() if compile_here else flex_attention  # type: ignore[return-value]


@cache
def _compiled_flex_attention() -> Callable[..., object]:
    return torch.compile(flex_attention)
