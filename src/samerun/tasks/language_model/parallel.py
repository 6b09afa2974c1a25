"""How the GPT is split: into a chain of layers for `pp`, and inside its blocks for `tp`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor, nn

from samerun import Mean
from samerun.tasks.language_model.loss import head_loss
from samerun.tasks.language_model.model import GPT, block_arguments

if TYPE_CHECKING:
    from torch.distributed.tensor.parallel import ParallelStyle


def layers(model: GPT) -> list[nn.Module]:
    """The model's own modules, as a chain that computes `next_token_loss`."""
    blocks = [_BlockLayer(block, model.head_width) for block in model.blocks]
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


class _BlockLayer(nn.Module):
    def __init__(self, block: nn.Module, head_width: int) -> None:
        super().__init__()
        self.block = block
        self.head_width = head_width

    def forward(self, hidden: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
        return self.block(hidden, *block_arguments(hidden, batch.get("positions"), self.head_width))


class LossLayer(nn.Module):
    def __init__(self, norm: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.norm = norm
        self.head = head

    def forward(self, hidden: Tensor, batch: Mapping[str, Tensor]) -> Mean:
        return head_loss(self.head, self.norm(hidden), batch["targets"])
