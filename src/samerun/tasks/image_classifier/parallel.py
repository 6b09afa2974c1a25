"""timm's vision transformer as a chain of layers, for `pp`."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from samerun import Mean
from samerun.model.pipeline_layers import Layer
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

    def loss(hidden: Tensor, batch: Sequence[Tensor], part: Any) -> dict[str, Mean]:
        return criterion(part.forward_head(part.norm(hidden)), batch[1])

    return [
        Layer(lambda _, batch, part: part.forward_features(batch[0]), _part(model, _BEFORE_BLOCKS | tokens)),
        *(Layer(lambda hidden, _, block: block(hidden), block) for block in model.blocks),
        Layer(loss, _part(model, after_blocks)),
    ]


def _part(model: nn.Module, kept: Collection[str]) -> Any:
    """A model that shares these children and parameters and lacks the rest, so timm's own methods run on it."""
    proxies: dict[int, Any] = {
        id(child): child if name in kept else nn.Sequential() for name, child in model.named_children()
    }
    proxies |= {id(own): own if name in kept else None for name, own in model.named_parameters(recurse=False)}
    return copy.deepcopy(model, proxies)
