"""Gives a Transformers model the attention for packed rows, in calls that bring the documents' masks.

Any other call, such as one from `generate`, gets the attention and the mask that the model would have had.
"""

import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samerun.hf.families import is_known, unwrapped, window_of
from samerun.internals import compat
from samerun.text.attention import Mask, attend, count_flops, document_mask, first_keys

_OURS = {"sdpa": "samerun_sdpa", "eager": "samerun_eager"}
"""The name that ours is registered under, by the implementation that serves all other calls."""
_DROPOUTS = "attention_dropout", "attn_pdrop"


def install(model: Any) -> None:
    """A model that cannot take it keeps its own."""
    from transformers import AttentionInterface, AttentionMaskInterface, GradientCheckpointingLayer

    if not is_known(model := unwrapped(model)) or (usual := model.config._attn_implementation) not in _OURS:
        return
    AttentionInterface.register(_OURS[usual], _attention)
    AttentionMaskInterface.register(_OURS[usual], AttentionMaskInterface()[usual])
    model.set_attn_implementation(_OURS[usual])
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for number, layer in enumerate(layers):
        layer.register_forward_pre_hook(partial(_choose_mask, window_of(model.config, number)), with_kwargs=True)


def is_used(model: Any) -> bool:
    """Our kernels have no attention dropout, whose mask would be length x length in any case."""
    drops = model.training and any(getattr(model.config, key, 0.0) for key in _DROPOUTS)
    return model.config._attn_implementation in _OURS.values() and is_known(model) and not drops


class Documents:
    """A micro-batch's masks, one for each size of window."""

    def __init__(self, config: Any, tokens: Tensor, positions: Tensor | None, dtype: torch.dtype) -> None:
        self._config, self._is_packed, self._dtype = config, positions is not None, dtype
        row = torch.arange(tokens.shape[1], device=tokens.device)
        self._positions = row.expand_as(tokens) if positions is None else positions
        self._head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._starts: dict[int | None, Tensor] = {}
        self._masks: dict[int | None, Mask] = {}

    def arguments(self, layers: Iterable[int]) -> dict[str, Any]:
        """The keywords for one call of these layers."""
        for window in (window_of(self._config, layer) for layer in layers):
            if window not in self._masks:
                self._add_mask(window)
            if self._masks[window] is not None:
                count_flops(self._starts[window], self._head_width * self._config.num_attention_heads)
        # Given a mask with four dimensions, Transformers neither makes one nor reads the positions from the device.
        return {"attention_mask": self._positions.new_empty(0, 0, 0, 0), "document_masks": dict(self._masks)}

    def _add_mask(self, window: int | None) -> None:
        slides = window is not None and window < self._positions.shape[1]
        if self._is_packed or slides or compat.needs_eager_attention(self._config):
            self._starts[window] = first_keys(self._positions, window)
            self._masks[window] = document_mask(self._starts[window], self._head_width, self._dtype)
        else:
            self._masks[window] = None


def _choose_mask(window: int | None, _layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Outside the layer's forward, so that one compiled graph serves the layers of every window."""
    if "document_masks" not in kwargs:
        return None
    kwargs = dict(kwargs)
    kwargs["document_mask"] = kwargs.pop("document_masks")[window]
    return args, kwargs


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if "document_mask" not in options:
        return _usual_attention(module)(module, query, key, value, attention_mask, **options)
    mask = options["document_mask"]
    return attend(query, key, value, mask, options["scaling"], options.get("softcap")).transpose(1, 2), None


def _usual_attention(module: Any) -> Any:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    is_eager = module.config._attn_implementation == _OURS["eager"]
    return sys.modules[type(module).__module__].eager_attention_forward if is_eager else sdpa_attention_forward
