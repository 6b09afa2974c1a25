"""A small GPT: RMSNorm before each branch, rotary positions, a GELU MLP, no biases, tied embeddings."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samerun import Mean
from samerun.config.arguments import bad_argument, check_fractions, check_whole_numbers
from samerun.device.memory import host_bytes
from samerun.model.pipeline_layers import Layer, OncePerBatch
from samerun.tensors.meta import is_planning
from samerun.text.attention import Mask, PartMask, attend, count_flops, document_mask, first_keys, mask_for
from samerun.text.loss import head_loss
from samerun.text.row_parts import WHOLE, Rows, rows_of

# Fixed, because RMSNorm's default depends on the dtype, and float64 would then compute another model.
_NORM_EPS = 1e-5
_INIT_STD = 0.02
_ROTARY_BASE = 10_000.0


class GPT(nn.Module):
    samerun_obstacles: Mapping[str, str] = {}
    """Nothing keeps cp from cutting its rows."""

    def __init__(self, *, vocabulary: int, width: int, depth: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        check_shape(width=width, depth=depth, heads=heads, dropout=dropout)
        self.head_width = width // heads
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(depth))
        self.norm = nn.RMSNorm(width, eps=_NORM_EPS)
        self.head = nn.Linear(width, vocabulary, bias=False, device="meta")
        self.head.weight = self.embedding.weight
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                # The 2 * depth branches add up, and together should start no larger than one.
                ends_branch = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=_INIT_STD / math.sqrt(2 * depth) if ends_branch else _INIT_STD)

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """Logits for each token's successor. Packed rows need `positions`, which tell the documents apart."""
        return self.head(self.features(tokens, positions))

    def features(self, tokens: Tensor, positions: Tensor | None = None, rows: Rows = WHOLE) -> Tensor:
        """What the head turns into logits, for this rank's part of the `rows`."""
        hidden = self.embedding(rows.cut(tokens))
        arguments = BlockArguments(hidden, tokens, positions, rows, self.head_width)
        for block in self.blocks:
            hidden = block(hidden, *arguments.for_call())
        return self.norm(hidden)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(width, eps=_NORM_EPS)
        self.attention = Attention(width, heads)
        self.mlp_norm = nn.RMSNorm(width, eps=_NORM_EPS)
        self.mlp = MLP(width)
        # Only on the branches' outputs: `tp` leaves those whole, so the masks are the same on every layout.
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden: Tensor, rotation: Tensor, mask: Mask) -> Tensor:
        hidden = hidden + self._dropped(self.attention(self.attention_norm(hidden), rotation, mask), mask)
        return hidden + self._dropped(self.mlp(self.mlp_norm(hidden)), mask)

    def _dropped(self, branch: Tensor, mask: Mask) -> Tensor:
        if isinstance(mask, PartMask) and self.dropout.training and self.dropout.p:
            return mask.part.dropout(branch, self.dropout.p)
        return self.dropout(branch)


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
        return self.out(attend(query, key, value, mask, self.head_width**-0.5).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(hidden)))


class BlockArguments:
    """What every block takes beside the hidden state."""

    def __init__(self, hidden: Tensor, tokens: Tensor, positions: Tensor | None, rows: Rows, head_width: int) -> None:
        self._rows, self._width = rows, hidden.shape[-1]
        self._starts = None if positions is None else first_keys(positions.expand(tokens.shape))
        mask = None if self._starts is None else document_mask(self._starts, head_width, hidden.dtype)
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=hidden.device)[None]
        self._mask, self._rotation = mask_for(rows, mask), rotation(rows.cut(positions), head_width, hidden.dtype)

    def for_call(self) -> tuple[Tensor, Mask]:
        if self._starts is not None:
            count_flops(self._starts, self._width, self._rows)
        return self._rotation, self._mask


def next_token_loss(model: GPT, batch: Mapping[str, Tensor]) -> Mean:
    """The loss on a batch of `tokens`, `targets` (-100 where there is none) and, if packed, `positions`."""
    features = model.features(batch["tokens"], batch.get("positions"), rows := rows_of(batch["tokens"]))
    return rows.loss(partial(head_loss, model.head, features), batch["targets"])


def layers(model: GPT) -> list[nn.Module]:
    """For `pp`: the model's own modules, as a chain that computes `next_token_loss`."""

    def arguments_of(hidden: Tensor, batch: Mapping[str, Tensor]) -> BlockArguments:
        return BlockArguments(
            hidden, batch["tokens"], batch.get("positions"), rows_of(batch["tokens"]), model.head_width
        )

    def start(_hidden: None, batch: Mapping[str, Tensor], embedding: nn.Module) -> Tensor:
        return embedding(rows_of(batch["tokens"]).cut(batch["tokens"]))

    def run_block(hidden: Tensor, batch: Mapping[str, Tensor], block: nn.Module) -> Tensor:
        return block(hidden, *arguments(hidden, batch).for_call())

    def finish(hidden: Tensor, batch: Mapping[str, Tensor], norm: nn.Module, head: nn.Linear) -> Mean:
        return rows_of(batch["tokens"]).loss(partial(head_loss, head, norm(hidden)), batch["targets"])

    arguments = OncePerBatch(arguments_of)
    return [
        Layer(start, model.embedding),
        *(Layer(run_block, block) for block in model.blocks),
        Layer(finish, model.norm, model.head),
    ]


def tensor_plan(model: GPT) -> dict[str, Any]:
    """For `tp`: a branch's first product is split by outputs and its second by inputs, so it takes one all-reduce."""
    # Imported here, as it is slow and only `tp` needs it.
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    return {
        "blocks.*.attention.qkv": ColwiseParallel(),
        "blocks.*.attention.out": RowwiseParallel(),
        "blocks.*.mlp.up": ColwiseParallel(),
        "blocks.*.mlp.down": RowwiseParallel(),
    }


def rotation(positions: Tensor, head_width: int, dtype: torch.dtype) -> Tensor:
    """RoPE: channels 2i and 2i + 1 of a head turn by position * 10000^(-2i / head_width).

    Gives cosines and sines, as (rows, length, 1, head_width / 2, 2). A buffer of them would keep its float32 rounding
    when the model is cast to float64.
    """
    dtype = torch.promote_types(dtype, torch.float32)
    pairs = head_width // 2
    frequencies = torch.logspace(0, 1 / pairs - 1, pairs, _ROTARY_BASE, dtype=dtype, device=positions.device)
    angles = positions[:, :, None, None] * frequencies
    return torch.stack((angles.cos(), angles.sin()), dim=-1)


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """Turns `heads`, which is (rows, length, heads, head_width)."""
    dtype = torch.promote_types(heads.dtype, torch.float32)
    pairs, rotation = heads.to(dtype).unflatten(-1, (-1, 2)), rotation.to(dtype)
    if torch.compiler.is_compiling():
        # The compiler fuses these, but has no complex numbers.
        (x, y), (cos, sin) = pairs.unbind(-1), rotation.unbind(-1)
        turned = torch.stack((x * cos - y * sin, x * sin + y * cos), dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation))
    return turned.flatten(-2).to(heads.dtype)


def check_shape(*, width: int, depth: int, heads: int, dropout: float) -> None:
    check_whole_numbers(width=width, depth=depth, heads=heads)
    check_fractions(dropout=dropout)
    if width % (2 * heads):
        raise bad_argument(
            "width",
            f"is {width}, which {heads} heads cannot share: each needs an equal, even part. "
            f"Set width to a multiple of {2 * heads}, such as {(width // (2 * heads) + 1) * 2 * heads}.",
        )
    if 12 * depth * width**2 * 4 > (available := host_bytes()) and not is_planning.get():
        raise bad_argument(
            "width",
            f"{width:,} and depth {depth:,} give {12 * depth * width**2:,} weights, which do not fit this "
            f"host's {available / 1e9:.0f} GB of memory. Lower one of them.",
        )
