"""How the GPT is split: into a chain of layers for `pp`, and inside its blocks for `tp`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor, nn

from samerun import Mean
from samerun.tasks.language_model.model import GPT, BlockArguments
from samerun.text.attention import OncePerBatch
from samerun.text.loss import head_loss

if TYPE_CHECKING:
    from torch.distributed.tensor.parallel import ParallelStyle


def layers(model: GPT) -> list[nn.Module]:
    """The model's own modules, as a chain that computes `next_token_loss`."""
    arguments = OncePerBatch(lambda hidden, batch: BlockArguments(hidden, batch.get("positions"), model.head_width))
    blocks = [_BlockLayer(block, arguments) for block in model.blocks]
    return [_EmbeddingLayer(model.embedding), *blocks, _LossLayer(model.norm, model.head)]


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


class _EmbeddingLayer(nn.Module):
    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.embedding = embedding

    def forward(self, hidden: None, batch: Mapping[str, Tensor]) -> Tensor:
        return self.embedding(batch["tokens"])


class _BlockLayer(nn.Module):
    def __init__(self, block: nn.Module, arguments: OncePerBatch[BlockArguments]) -> None:
        super().__init__()
        self.block = block
        self._arguments = arguments

    def forward(self, hidden: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return self.block(hidden, *self._arguments(hidden, batch).for_call())


class _LossLayer(nn.Module):
    def __init__(self, norm: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.norm = norm
        self.head = head

    def forward(self, hidden: Tensor, batch: Mapping[str, Tensor]) -> Mean:
        return head_loss(self.head, self.norm(hidden), batch["targets"])
