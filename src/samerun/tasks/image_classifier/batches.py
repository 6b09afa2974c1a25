"""Joins samples to a micro-batch, decoding those from shards, and mixing those for training."""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from timm.data import Mixup
from torch import Tensor

from samerun import InputError
from samerun.errors import listing, suggest
from samerun.tasks.image_classifier.images import Decoder
from samerun.tasks.image_classifier.transforms import Transform

_SET_ELSEWHERE = {"num_classes": "follows from the data", "label_smoothing": "is task_args.label_smoothing"}


class ToMix(NamedTuple):
    """A sample for training. Those for evaluation meet the same `collate`."""

    image: Tensor
    label: int


class Encoded(NamedTuple):
    """A sample as its shard has it, which is how it takes least room in a buffer."""

    content: bytes
    label: int
    place: str
    is_training: bool


@dataclass(frozen=True)
class Collate:
    decoder: Decoder
    train_transform: Transform
    val_transform: Transform
    mixup: Any

    def __call__(self, samples: list[Any]) -> list[Tensor]:
        first = samples[0]
        is_training = first.is_training if isinstance(first, Encoded) else isinstance(first, ToMix)
        transform = self.train_transform if is_training else self.val_transform
        images = torch.stack(
            [
                transform(self.decoder.read(s.place, content=s.content)) if isinstance(s, Encoded) else s[0]
                for s in samples
            ]
        )
        labels = torch.tensor([sample[1] for sample in samples])
        if not (self.mixup and is_training):
            return [images, labels]
        if len(samples) % 2:
            raise InputError(
                f"mixup pairs a micro-batch's images, but one has {len(samples)}. Set batch.micro to an even number, "
                "and not to auto, as the pairs and so the run depend on it."
            )
        return list(self.mixup(images, labels))


def make_mixup(settings: dict[str, Any], classes: int, label_smoothing: float) -> Any:
    known = [name for name in inspect.signature(Mixup).parameters if name not in _SET_ELSEWHERE]
    for key in settings.keys() - known:
        hint = suggest(key, known) or f" The keys are {listing(known)}."
        problem = f"{_SET_ELSEWHERE[key]}. Remove it." if key in _SET_ELSEWHERE else f"is not a setting.{hint}"
        raise InputError(f"mixup.{key} {problem}", f"task_args.mixup.{key}")
    if settings.get("mode", "batch") not in ("batch", "pair", "elem"):  # timm takes any other for batch
        raise InputError(f"mixup.mode is {settings['mode']!r}. Set it to batch, pair or elem.", "task_args.mixup.mode")
    try:
        mixup = Mixup(**settings, label_smoothing=label_smoothing, num_classes=classes)
        if not (0 <= mixup.mix_prob <= 1 and 0 <= mixup.switch_prob <= 1):
            raise ValueError("prob and switch_prob are chances from 0 to 1")
        if min(mixup.mixup_alpha, mixup.cutmix_alpha) < 0 or max(mixup.mixup_alpha, mixup.cutmix_alpha) == 0:
            raise ValueError("mixup_alpha or cutmix_alpha must be above 0, and neither below")
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f"mixup is {settings}, which timm's Mixup cannot use: {error}.", "task_args.mixup") from None
    return mixup
