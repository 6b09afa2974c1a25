"""A narrow copy of a Transformers model with random weights, small enough to test on a CPU at start-up.

It has all of the model's layers. Its windows, chunks and other thresholds are so low that a short row crosses them.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch

from samerun.hf.describing import public_settings

SIZE = 16
"""What any large setting becomes, unless its name says that it must agree with another."""
VOCABULARY = 128
PLAIN_TOKENS = range(SIZE + 1, 96)
"""No setting names one of these as a special token."""
_HEADS = 4

CONSTANT = re.compile(r"logit|lm_head|scal(ing|e)$|cap(ping)?$|multiplier|coef|loss_weight")
"""Settings that may scale or cap the logits, or weigh a term of the loss."""
_KEPT = re.compile(
    r"layers?$|layer_index|num_blocks|max_(\w+_)?(position|seq)|n_positions|n_ctx|context_length|max_length|rope_(theta|param)"
)
_TOKEN = re.compile(r"token_ids?$|_index$")
_WIDTH = re.compile(r"^(\w+_)?(?<!ffn_)(hidden_size(_global)?|embed(ding)?_(proj_)?(size|dim))$|d_model|n_embd|emb_dim")
_HEAD_COUNT = re.compile(r"heads?$|heads_per_layer")
_SHARED_HEAD_COUNT = re.compile(r"(key|key_value|kv|index_num)_heads$")
_HEAD_WIDTH = re.compile(r"head_?(dim|size)|^d(im)?_(head|kv)$|kv_channels|rotary_dim")


def narrowed(settings: Mapping[str, Any], keeps_heads: bool = False) -> dict[str, Any]:
    """A config's settings for the copy. `keeps_heads` keeps each head's width, which some models' code fixes."""
    heads = next((settings[key] for key in ("num_attention_heads", "num_heads", "n_head") if key in settings), None)
    width = settings.get("hidden_size")
    head_width = width // heads if keeps_heads and type(heads) is type(width) is int and heads else SIZE
    new_width = _HEADS * head_width

    def narrow(key: str, value: Any) -> Any:
        if _KEPT.search(key) or (CONSTANT.search(key) and not isinstance(value, Mapping)):
            return value
        if isinstance(value, Mapping):
            return narrowed(value, keeps_heads)
        if isinstance(value, list) and (_TOKEN.search(key) or _HEAD_COUNT.search(key) or "intermediate" in key):
            return [narrow(key, item) for item in value]
        if type(value) is not int or value < 2:
            return value
        if _TOKEN.search(key):
            return value if value <= SIZE else PLAIN_TOKENS.stop + value % 23
        if "vocab" in key and not key.endswith("_by"):
            return VOCABULARY - 8 * (value < settings.get("vocab_size", 0))  # a head may be padded beyond the tokens
        if _HEAD_WIDTH.search(key):
            return value if keeps_heads else min(value, SIZE)
        if _WIDTH.search(key) or (value == width and key.endswith(("_width", "input_size", "_in_dim"))):
            return new_width * max(1, value // width if type(width) is int else 1)
        if _HEAD_COUNT.search(key):
            return _HEADS // 2 if _SHARED_HEAD_COUNT.search(key) and value != heads else _HEADS
        return min(value, SIZE)

    new = {key: narrow(str(key), value) for key, value in settings.items()}
    if not keeps_heads and (sections := (settings.get("rope_parameters") or {}).get("mrope_section")):
        total = sum(sections) * SIZE // (settings.get("head_dim") or settings["hidden_size"] // heads)
        equal = [total // len(sections)] * (len(sections) - 1)
        new["rope_parameters"] = settings["rope_parameters"] | {"mrope_section": [*equal, total - sum(equal)]}
    if new.get("qk_head_dim"):
        new["qk_head_dim"] = new["qk_nope_head_dim"] + new["qk_rope_head_dim"]
    return new | _state_space_sizes(new)


def _state_space_sizes(settings: Mapping[str, Any]) -> dict[str, int]:
    """The heads of a Mamba-2 layer must fill its inner width, and its groups must divide them."""
    sizes = {key: 1 for key in ("n_groups", "mamba_n_groups", "mamba_ngroups") if key in settings}
    if (expand := settings.get("mamba_expand") or settings.get("expand")) and "hidden_size" in settings:
        inner = int(expand * settings["hidden_size"])
        widths = {"mamba_d_ssm": inner} | dict.fromkeys(("mamba_d_head", "mamba_headdim"), inner // _HEADS)
        widths |= {} if "num_attention_heads" in settings else {"head_dim": inner // _HEADS}
        sizes |= {key: size for key, size in widths.items() if settings.get(key)}
    return sizes


def miniature(kind: Any, config: Any, keeps_heads: bool, attention: str | None) -> Any:
    """A model of the class `kind`, in eval mode. It draws from the global generator."""
    small = type(config).from_dict(narrowed(public_settings(config.to_dict()), keeps_heads))
    options = {"dtype": torch.float32, "attn_implementation": attention, "experts_implementation": "eager"}
    with torch.device("meta"):
        if kind._from_config(small, **options).num_parameters() > 10**8:
            raise ValueError("no small copy of it can be made")
    return enliven(kind._from_config(small, **options)).eval()


@torch.no_grad()
def enliven(model: Any) -> Any:
    """Fresh weights are small, and some gates start at zero. Either would hide a leak between documents."""
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.2)
    return model
