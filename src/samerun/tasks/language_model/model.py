"""A small GPT: RMSNorm before each branch, rotary positions, a GELU MLP, no biases, tied embeddings."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samerun import InputError
from samerun.device.memory import host_bytes
from samerun.tensors.meta import is_planning
from samerun.text.attention import Attention, Mask, count_flops, document_mask, first_keys
from samerun.text.rotary import rotation

# Fixed, because RMSNorm's default depends on the dtype, and float64 would then compute another model.
_NORM_EPS = 1e-5
_INIT_STD = 0.02


class GPT(nn.Module):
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

    def features(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """What the head turns into logits."""
        hidden = self.embedding(tokens)
        arguments = BlockArguments(hidden, positions, self.head_width)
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
        hidden = hidden + self.dropout(self.attention(self.attention_norm(hidden), rotation, mask))
        return hidden + self.dropout(self.mlp(self.mlp_norm(hidden)))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(hidden)))


class BlockArguments:
    """What every block takes beside the hidden state."""

    def __init__(self, hidden: Tensor, positions: Tensor | None, head_width: int) -> None:
        rows, length, self._width = hidden.shape
        self._starts = None if positions is None else first_keys(positions.expand(rows, length))
        self._mask = None if self._starts is None else document_mask(self._starts, head_width, hidden.dtype)
        if positions is None:
            positions = torch.arange(length, device=hidden.device)[None]
        self._rotation = rotation(positions, head_width, hidden.dtype)

    def for_call(self) -> tuple[Tensor, Mask]:
        if self._starts is not None:
            count_flops(self._starts, self._width)
        return self._rotation, self._mask


def check_shape(*, width: int, depth: int, heads: int, dropout: float) -> None:
    for name, value in ("width", width), ("depth", depth), ("heads", heads):
        if type(value) is not int or value < 1:
            raise InputError(f"{name} is {value!r}. Set it to a whole number from 1.", f"task_args.{name}")
    if width % (2 * heads):
        raise InputError(
            f"width is {width}, which {heads} heads cannot share: each needs an equal, even share. "
            f"Set width to a multiple of {2 * heads}, such as {(width // (2 * heads) + 1) * 2 * heads}.",
            "task_args.width",
        )
    if 12 * depth * width**2 * 4 > (available := host_bytes()) and not is_planning.get():
        raise InputError(
            f"width {width:,} and depth {depth:,} give {12 * depth * width**2:,} weights, which do not fit this "
            f"host's {available / 1e9:.0f} GB of memory. Lower one of them.",
            "task_args.width",
        )
    if not 0 <= dropout < 1:
        raise InputError(
            f"dropout is {dropout}. Set it to a share from 0 to below 1, such as 0.1.", "task_args.dropout"
        )
