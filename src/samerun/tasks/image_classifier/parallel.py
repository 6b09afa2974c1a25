"""timm's vision transformer as a chain of layers, for `pp`."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from samerun import Mean
from samerun.tasks.image_classifier.model import Criterion

_BEFORE_BLOCKS = {"patch_embed", "pos_drop", "patch_drop", "norm_pre"}


def is_plain_transformer(model: nn.Module) -> bool:
    """Whether it is a VisionTransformer, or a subclass that runs its blocks in the same way."""
    methods = "forward", "forward_features"
    return all(getattr(type(model), name, None) is getattr(VisionTransformer, name) for name in methods)


def layers(model: Any, criterion: Criterion) -> list[nn.Module]:
    """The model's own modules and parameters, as a chain that computes the criterion."""
    tokens = {name for name, _ in model.named_parameters(recurse=False)}
    after_blocks = {name for name, _ in model.named_children()} - _BEFORE_BLOCKS - {"blocks"}
    return [
        _EmbeddingLayer(_part(model, _BEFORE_BLOCKS | tokens)),
        *map(_BlockLayer, model.blocks),
        _LossLayer(_part(model, after_blocks), criterion),
    ]


def _part(model: nn.Module, kept: Collection[str]) -> Any:
    """A model that shares these children and parameters and lacks the rest, so timm's own methods run on it."""
    proxies: dict[int, Any] = {
        id(child): child if name in kept else nn.Sequential() for name, child in model.named_children()
    }
    proxies |= {id(own): own if name in kept else None for name, own in model.named_parameters(recurse=False)}
    return copy.deepcopy(model, proxies)


class _EmbeddingLayer(nn.Module):
    def __init__(self, part: Any) -> None:
        super().__init__()
        self.part = part

    def forward(self, hidden: None, batch: Sequence[Tensor]) -> Tensor:
        return self.part.forward_features(batch[0])


class _BlockLayer(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, hidden: Tensor, batch: Sequence[Tensor]) -> Tensor:
        return self.block(hidden)


class _LossLayer(nn.Module):
    def __init__(self, part: Any, criterion: Criterion) -> None:
        super().__init__()
        self.part = part
        self.criterion = criterion

    def forward(self, hidden: Tensor, batch: Sequence[Tensor]) -> dict[str, Mean]:
        return self.criterion(self.part.forward_head(self.part.norm(hidden)), batch[1])
