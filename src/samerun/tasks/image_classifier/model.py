"""A timm model by name, its loss, and its layers for `pp`.

It is checked on the meta device, and built later under the run's seed.
"""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from samerun import InputError, Mean
from samerun.config.arguments import bad_argument
from samerun.errors import suggest
from samerun.model.pipeline_layers import Layer

_BEFORE_BLOCKS = {"patch_embed", "pos_drop", "patch_drop", "norm_pre"}
_SET_ELSEWHERE = {
    "num_classes": "follows from the folders. Remove it",
    "img_size": "has a key of its own. Set task_args.image_size instead",
    "pretrained": "has a key of its own. Set task_args.pretrained instead",
    "checkpoint_path": "has a key of its own. Set init.path instead",
    "features_only": "would leave the model without a classifier. Remove it",
}


@dataclass(frozen=True)
class Builder:
    name: str
    pretrained: bool
    arguments: dict[str, Any]

    def build(self) -> nn.Module:
        try:
            return timm.create_model(self.name, pretrained=self.pretrained, **self.arguments)
        except (OSError, RuntimeError) as error:
            if not self.pretrained:
                raise
            raise InputError(
                f"The pretrained weights of {self.name} cannot be loaded: {error}\n"
                "Check the connection and model_args, or set pretrained to false for random weights or those of "
                "init.path.",
                "task_args.pretrained",
            ) from None

    def meta_model(self) -> Any:
        """The model for its class and settings alone. It takes no memory, unless it cannot be built so."""
        try:
            try:
                with torch.device("meta"), torch.random.fork_rng(devices=[]):
                    return timm.create_model(self.name, **self.arguments)
            except RuntimeError:
                with torch.random.fork_rng(devices=[]):
                    return timm.create_model(self.name, **self.arguments)
        except (TypeError, AssertionError, KeyError) as error:
            given = {key: value for key, value in self.arguments.items() if key != "num_classes"}
            raise InputError(
                f"timm cannot build {self.name} with {given}: {error!r}.\nCheck model_args and image_size.",
                "task_args.model_args",
            ) from None
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(
                f"timm cannot build {self.name}: {error}\nCheck model and model_args.", "task_args.model"
            ) from None


@dataclass(frozen=True)
class Criterion:
    """Cross-entropy and accuracy."""

    label_smoothing: float

    def __call__(self, logits: Tensor, labels: Tensor) -> dict[str, Mean]:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        # Evaluation scores the true labels, as timm's does, so that runs with any smoothing can be compared.
        is_mixed = labels.is_floating_point()  # and so smoothed already
        smoothing = self.label_smoothing if torch.is_grad_enabled() and not is_mixed else 0.0
        total = functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
        labels = labels.argmax(1) if is_mixed else labels
        hits = logits.detach().topk(min(5, logits.shape[1])).indices == labels[:, None]
        count = len(labels)
        return {"loss": Mean(total, count), "top1": Mean(hits[:, 0].sum(), count), "top5": Mean(hits.sum(), count)}


def plan_model(
    name: str, pretrained: bool | None, model_args: dict[str, Any], classes: int, image_size: int | None
) -> tuple[Builder, Any]:
    """How to build the model, and a copy on the meta device."""
    for key in sorted(model_args.keys() & _SET_ELSEWHERE):
        raise bad_argument(f"model_args.{key}", f"{_SET_ELSEWHERE[key]}.")
    if model_args.get("in_chans", 3) not in (1, 3):
        raise bad_argument(
            "model_args.in_chans", f"is {model_args['in_chans']!r}. Set it to 3 for colour or 1 for grey."
        )
    overlay = model_args.get("pretrained_cfg_overlay") or {}
    builder = Builder(_name_for_timm(name), bool(pretrained), model_args | {"num_classes": classes})
    meta_model = builder.meta_model()
    # A plain architecture's name has none of these characters. A tag may have no weights, such as .untrained.
    if pretrained is None and (set(name) & set("./:") or builder.name != name or _has_weights(overlay)):
        builder = replace(builder, pretrained=_has_weights(meta_model.pretrained_cfg))
    if image_size and meta_model.pretrained_cfg.get("fixed_input_size"):  # the others take any size, and no img_size
        builder = replace(builder, arguments=builder.arguments | {"img_size": image_size})
        meta_model = builder.meta_model()
    return builder, meta_model


def is_plain_transformer(model: nn.Module) -> bool:
    """Whether it is a VisionTransformer, or a subclass that runs its blocks in the same way."""
    methods = "forward", "forward_features"
    return all(getattr(type(model), name, None) is getattr(VisionTransformer, name) for name in methods)


def layers(model: Any, criterion: Criterion) -> list[nn.Module]:
    """For `pp`: a vision transformer's own modules and parameters, as a chain that computes the criterion."""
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


def _has_weights(pretrained_cfg: dict[str, Any]) -> bool:
    return any(pretrained_cfg.get(source) for source in ("url", "file", "hf_hub_id"))


def _name_for_timm(name: str) -> str:
    if ":" in name:
        return name
    if timm.is_model(registered := name.removeprefix("timm/")):
        return registered
    if Path(name).is_dir():
        return f"local-dir:{name}"
    if name.count("/") == 1 and not name.startswith("."):
        return f"hf-hub:{name}"
    hint = suggest(name.partition(".")[0], timm.list_models()) or " timm.list_models() gives all names."
    raise InputError(f"model is {name!r}, which is no timm model and no folder.{hint}", "task_args.model")
