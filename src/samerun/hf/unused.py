"""Tensors that a checkpoint has, and that its model does not use."""

import re
from collections.abc import Collection
from typing import Any

# Earlier releases of Transformers saved these buffers, which are now computed: causal masks and rotary frequencies.
_OLD_BUFFER = re.compile(r"(^|\.)(inv_freq|position_ids|masked_bias|causal_mask|(attn|(cross)?attention)\.bias)$")


def unexplained(names: Collection[str], model: Any) -> set[str]:
    """Those of the unused tensors without which the model may compute something else than the checkpoint's did."""
    return {name for name in names if not _OLD_BUFFER.search(name)} - optional(names, model)


def optional(names: Collection[str], model: Any) -> set[str]:
    """Those that only other programs use, such as a head for multi-token prediction (MTP)."""
    patterns = _optional_patterns(model)
    return {name for name in names if not _OLD_BUFFER.search(name) and any(re.search(p, name) for p in patterns)}


def may_have_optional(model: Any) -> bool:
    return bool(_optional_patterns(model))


def _optional_patterns(model: Any) -> list[str]:
    declared = [p for p in model._keys_to_ignore_on_load_unexpected or () if not _OLD_BUFFER.search(p)]
    # Transformers declares the MTP layers by their numbers in the largest model, but they follow any model's last.
    text = model.config.get_text_config()
    count = getattr(text, "num_nextn_predict_layers", None) or getattr(text, "num_mtp_layers", None) or 0
    return declared + [rf"(^|\.)layers\.{text.num_hidden_layers + number}\." for number in range(count)]
