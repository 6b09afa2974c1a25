"""How the GPT is split: into a chain of layers for `pp`, and inside its blocks for `tp`."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Generic, TypeVar

from torch import Tensor, nn

from samerun import Mean
from samerun.tasks.language_model.model import GPT, BlockArguments
from samerun.text.loss import head_loss

if TYPE_CHECKING:
    from torch.distributed.tensor.parallel import ParallelStyle

T = TypeVar("T")


def layers(model: GPT) -> list[nn.Module]:
    """The model's own modules, as a chain that computes `next_token_loss`."""
    arguments = OncePerBatch(lambda hidden, batch: BlockArguments(hidden, batch.get("positions"), model.head_width))
    blocks = [_BlockLayer(block, arguments) for block in model.blocks]
    return [EmbeddingLayer(model.embedding), *blocks, LossLayer(model.norm, model.head)]


def tensor_plan(model: GPT) -> dict[str, "ParallelStyle"]:
    """Each branch's first product is split by outputs and its second by inputs: one all-reduce a branch."""
    # Imported here, as it is slow and only `tp` needs it.
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    return {
        "blocks.*.attention.qkv": ColwiseParallel(),
        "blocks.*.attention.out": RowwiseParallel(),
        "blocks.*.mlp.up": ColwiseParallel(),
        "blocks.*.mlp.down": RowwiseParallel(),
    }


class EmbeddingLayer(nn.Module):
    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.embedding = embedding

    def forward(self, hidden: None, batch: Mapping[str, Tensor]) -> Tensor:
        return self.embedding(batch["tokens"])


class OncePerBatch(Generic[T]):
    """Only the hidden state passes between stages. What else the blocks need, a stage's first one makes for all."""

    def __init__(self, make: Callable[[Tensor, Mapping[str, Tensor]], T]) -> None:
        self._make = make
        self._latest: tuple[Tensor, T] | None = None

    def __call__(self, hidden: Tensor, batch: Mapping[str, Tensor]) -> T:
        if self._latest is None or self._latest[0] is not batch["tokens"]:
            self._latest = batch["tokens"], self._make(hidden, batch)
        return self._latest[1]


class _BlockLayer(nn.Module):
    def __init__(self, block: nn.Module, arguments: OncePerBatch[BlockArguments]) -> None:
        super().__init__()
        self.block = block
        self._arguments = arguments

    def forward(self, hidden: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return self.block(hidden, *self._arguments(hidden, batch).for_call())


class LossLayer(nn.Module):
    def __init__(self, norm: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.norm = norm
        self.head = head

    def forward(self, hidden: Tensor, batch: Mapping[str, Tensor]) -> Mean:
        return head_loss(self.head, self.norm(hidden), batch["targets"])
