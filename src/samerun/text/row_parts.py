"""What a language model does with its rows under `cp`, where each rank runs one part of every row.

Most layers treat each token by itself, and need nothing. For attention the ranks trade tokens for heads, so that each
has whole rows for some heads, and runs the usual kernel with the usual mask (Jacobs et al., 2023, DeepSpeed Ulysses).
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from samerun.data.packing import Packer
from samerun.task import Mean


class Rows:
    """How a rank sees a micro-batch's rows. Without `cp` they are whole, and these methods change nothing."""

    count = 1

    def cut(self, whole: Tensor, fill: int = 0) -> Tensor:
        """This rank's tokens of a tensor that is (rows, length, ...). `fill` pads the last parts."""
        return whole

    def sum(self, own: Tensor) -> Tensor:
        """Over all parts. Every rank gets the same bits."""
        return own

    def loss(self, compute: Callable[[Tensor], Mean], targets: Tensor) -> Mean:
        """That of the whole rows. `compute` gives the loss on this rank's targets."""
        return compute(targets)


WHOLE = Rows()


@dataclass(frozen=True)
class RowPart(Rows):
    """Part `index` of `count`, of `rows` rows that have `length` tokens each."""

    rows: int
    length: int
    index: int
    count: int = field()

    @property
    def size(self) -> int:
        """Of each part, with its padding."""
        return -(-self.length // self.count)

    def cut(self, whole: Tensor, fill: int = 0) -> Tensor:
        own = whole[:, self.index * self.size : (self.index + 1) * self.size]
        return _padded(own, 1, self.size, fill) if own.shape[1] < self.size else own.clone()

    def join(self, own: Tensor) -> Tensor:
        """The whole rows, from every rank's tokens."""
        return self._as_rows(_exchange(own.expand(self.count, *own.shape)))

    def join_heads(self, own: Tensor) -> Tensor:
        """The same for (rows, heads, tokens, width)."""
        return self.join(own.transpose(1, 2)).transpose(1, 2)

    def sum(self, own: Tensor) -> Tensor:
        return _Sum.apply(own, self.count)

    def loss(self, compute: Callable[[Tensor], Mean], targets: Tensor) -> Mean:
        own: Any = compute(self.cut(targets, Packer.IGNORED)).total
        return Mean(self.sum(own), (targets != Packer.IGNORED).sum())

    def dropout(self, own: Tensor, rate: float) -> Tensor:
        """With one process's mask, on (rows, tokens, ...) or (rows * tokens, ...). Only this part of it is kept."""
        factors = self.drawn(lambda whole: F.dropout(whole.fill_(1), rate), own)
        # A GPU's kernel multiplies by 1 / (1 - rate) before it rounds, and a CPU's after.
        return own * factors if own.is_cpu or rate == 1 else own * (factors != 0) * (1 / (1 - rate))

    def drawn(self, draw: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
        """This part of the random numbers that `draw` gives for an empty tensor of the whole rows."""
        is_flat = like.shape[1] != self.size or len(like) != self.rows_held
        tokens = (self.rows * self.length,) if is_flat else (self.rows, self.length)
        whole = draw(like.new_empty(*tokens, *like.shape[len(tokens) :]))
        return self.cut(whole.view(self.rows, self.length, -1)).view(like.shape)

    @property
    def rows_held(self) -> int:
        """The first dimension of a tensor that has been cut."""
        return self.rows

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From all heads of its tokens to this rank's heads of all tokens. All are (rows, heads, tokens, width).

        Heads that the ranks cannot share evenly are padded with zeros. A key that several ranks need is sent to each.
        """
        heads, shared = query.shape[1], key.shape[1]
        copies = heads // shared if heads % self.count else self.count // math.gcd(shared, self.count)
        parts = [query, *(part.repeat_interleave(copies, 1) if copies > 1 else part for part in (key, value))]
        sent = [self._by_rank(part, 1).permute(1, 0, 3, 2, 4).flatten(3) for part in parts]
        received = self._as_rows(_exchange(torch.cat(sent, -1))).split([part.shape[-1] for part in sent], -1)
        query, key, value = (
            own.unflatten(-1, (-1, part.shape[-1])).transpose(1, 2) for own, part in zip(received, parts, strict=True)
        )
        return query, key, value

    def own_heads(self, values: Tensor) -> Tensor:
        """This rank's, of one value for each head."""
        return self._by_rank(values, 0)[self.index]

    def to_tokens(self, output: Tensor, heads: int) -> Tensor:
        """The way back from `to_heads`."""
        received = _exchange(self._by_rank(output, 2).permute(2, 0, 3, 1, 4))
        return received.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :heads].transpose(1, 2)

    def _by_rank(self, tensor: Tensor, dim: int) -> Tensor:
        """With dimension `dim` made into two: the rank, and what that rank gets."""
        size = tensor.shape[dim]
        return _padded(tensor, dim, size + -size % self.count).unflatten(dim, (self.count, -1))

    def _as_rows(self, parts: Tensor) -> Tensor:
        rows = parts.transpose(0, 1).flatten(1, 2)
        return rows[:, : self.length] if self.length % self.count else rows


@dataclass
class Cut:
    """The ranks that share each row."""

    index: int
    count: int
    group: Any
    """None in `plan`, whose tensors hold no values."""
    is_used: bool = False
    """Whether a loss has asked for its part."""


_active: Cut | None = None
"""Not a `ContextVar`, since autograd runs backward passes on its own threads."""


@contextmanager
def cutting(cut: Cut | None) -> Iterator[None]:
    """Around forwards and their backward passes."""
    global _active
    outer, _active = _active, cut
    try:
        yield
    finally:
        _active = outer


def rows_of(tokens: Tensor) -> Rows:
    if _active is None:
        return WHOLE
    _active.is_used = True
    return RowPart(len(tokens), tokens.shape[1], _active.index, _active.count)


def _padded(tensor: Tensor, dim: int, size: int, fill: int = 0) -> Tensor:
    missing = size - tensor.shape[dim]
    return F.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [0, missing], value=fill) if missing else tensor


@torch.library.custom_op("samerun::exchange_row_parts", mutates_args=())
def _exchange(sent: Tensor) -> Tensor:
    """Rank i gets `sent[i]` from every rank. As an operator of its own, `compile` and `plan` can follow it."""
    assert _active is not None
    dist.all_to_all_single(received := _empty_like(sent), sent.contiguous(), group=_active.group)
    return received


def _empty_like(sent: Tensor) -> Tensor:
    return sent.new_empty(sent.shape)


_exchange.register_fake(_empty_like)
_exchange.register_autograd(lambda _, gradient: _exchange(gradient))


class _Sum(torch.autograd.Function):
    """All ranks compute the same loss from the sum, so its gradient needs no communication."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, count: int) -> Tensor:
        ctx.count = count
        return _exchange(own.expand(count, *own.shape)).sum(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.count, None  # each rank starts its backward pass from 1 / count of the loss
