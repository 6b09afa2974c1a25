"""Gives a Transformers model the attention for packed rows, through Transformers' attention and mask interfaces.

Outside samerun's loss, as in `generate`, the model gets the attention and the mask that it would have had.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samerun.hf.documents import current, running_on
from samerun.text.attention import Mask, attend, count_flops, document_mask, first_keys, fits_flex_kernel, mask_for
from samerun.text.row_parts import WHOLE, RowPart, Rows

_OURS = {"sdpa": "samerun_sdpa", "eager": "samerun_eager"}
"""The name that ours is registered under, by the implementation that serves all other calls."""


@dataclass(frozen=True, eq=False)
class DocumentMask:
    """What the model hands its attention layers in place of a mask of length x length."""

    starts: Tensor
    """Each query's first key."""
    is_plain: bool
    """Whether that is always the row's first."""
    for_kernel: Mask
    part: Rows = WHOLE
    """What the layers have of the rows. The mask is always that of whole ones."""

    @classmethod
    def of(cls, starts: Tensor, is_plain: bool, part: Rows) -> "DocumentMask":
        return cls(starts, is_plain, document_mask(starts), part)

    def of_document(self, row: int, span: slice) -> "DocumentMask":
        return DocumentMask(starts := self.starts[row : row + 1, span] - span.start, self.is_plain, starts)

    def __getitem__(self, index: tuple[slice, ...]) -> "DocumentMask":
        """A decoder may cut its masks to the tokens whose logits are wanted, which in training are all."""
        if any(part.start or part.stop is not None or part.step for part in index):
            raise IndexError("A mask for packed rows cannot be cut.")
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """For pp. Flex attention's mask holds a closure, so the next stage makes its own."""
        return DocumentMask.of, (self.starts, self.is_plain, self.part)


def can_install(config: Any) -> bool:
    return config.get_text_config(decoder=True)._attn_implementation in _OURS


def install(model: Any, attending: Iterable[nn.Module]) -> None:
    """`attending` are the blocks whose FLOPs are to be counted."""
    from transformers import AttentionInterface, AttentionMaskInterface

    config = model.config.get_text_config(decoder=True)
    usual = config._attn_implementation
    AttentionInterface.register(_OURS[usual], _attention)
    AttentionMaskInterface.register(_OURS[usual], partial(_mask, AttentionMaskInterface()[usual]))
    config._attn_implementation = _OURS[usual]
    for block in attending:
        block.register_forward_pre_hook(partial(_count_flops, _width_of_heads(block, config)), with_kwargs=True)


def _width_of_heads(block: nn.Module, config: Any) -> int:
    outputs = (layer for name, layer in block.named_modules() if name.endswith("o_proj"))
    return getattr(next(outputs, None), "in_features", config.hidden_size)


def _count_flops(width: int, _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Outside the block's forward, which may be compiled."""
    for mask in (*args, *kwargs.values()):
        if isinstance(mask, DocumentMask) and not mask.is_plain:
            count_flops(mask.starts, width, mask.part)


def _mask(usual: Callable[..., Any], **options: Any) -> Any:
    if (documents := current.get()) is None:
        return usual(**options)
    positions, size = documents.positions, options.get("local_size")
    if not size or size >= documents.length:
        return DocumentMask.of(first_keys(positions), not documents.is_packed, documents.part)
    # A query sees either a sliding window or the chunk that it lies in. The model's own mask says which.
    zero = positions.new_zeros(())
    slides = options["mask_function"](zero, zero, zero + size, zero + 1)
    return DocumentMask.of(first_keys(torch.where(slides, positions, positions % size), size), False, documents.part)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    mask, cap, sinks = attention_mask, options.get("softcap"), options.get("s_aux")
    if isinstance(mask, DocumentMask) and options.get("dropout"):  # which no kernel of ours has
        if isinstance(part := mask.part, RowPart):
            return _on_whole_rows(module, [query, key, value], mask, part, options), None
        mask = _square(mask, query.dtype, _is_eager(module))
    if not isinstance(mask, DocumentMask):
        return _usual_attention(module)(module, query, key, value, mask, **options)
    if mask.is_plain and not cap and sinks is None:
        keys = None
    else:
        keys = mask.for_kernel if fits_flex_kernel(query, value) else mask.starts
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return attend(query, key, value, mask_for(mask.part, keys), scale, cap, sinks).transpose(1, 2).contiguous(), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _on_whole_rows(module: Any, heads: list[Tensor], mask: DocumentMask, part: RowPart, options: Any) -> Tensor:
    """A kernel draws its dropout mask for all heads at once, so each rank computes them all."""
    query, key, value = map(part.join_heads, heads)
    with running_on(None):
        return part.cut(_attention(module, query, key, value, replace(mask, part=WHOLE), **options)[0])


def _square(mask: DocumentMask, dtype: torch.dtype, is_additive: bool) -> Tensor | None:
    if mask.is_plain and not is_additive:
        return None
    index = torch.arange(mask.starts.shape[1], device=mask.starts.device)
    sees = (index <= index[:, None]) & (index >= mask.starts[:, None, :, None])
    return torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min) if is_additive else sees


def _is_eager(module: Any) -> bool:
    return module.config._attn_implementation == _OURS["eager"]


def _usual_attention(module: Any) -> Any:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return sys.modules[type(module).__module__].eager_attention_forward if _is_eager(module) else sdpa_attention_forward
