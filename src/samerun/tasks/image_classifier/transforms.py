"""timm's transforms, for the size and normalisation that the model expects, and its mixup on a micro-batch."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import torch
from PIL import Image
from timm.data import Mixup, create_transform, resolve_model_data_config
from torch import Tensor, nn

from samerun import InputError
from samerun.config.arguments import bad_argument, check_choice, check_keys
from samerun.tasks.image_classifier.images import Decoder

Transform = Callable[[Image.Image], Tensor]

_CHANCES = "hflip", "vflip", "color_jitter_prob", "grayscale_prob", "gaussian_blur_prob", "re_prob"
_AUGMENTATIONS = *_CHANCES, "scale", "ratio", "train_crop_mode", "color_jitter", "auto_augment", "re_mode", "re_count"
_KEYS = *_AUGMENTATIONS, "no_aug", "interpolation", "mean", "std", "crop_pct", "crop_mode"
_NOT_OF_MIXUP = {
    "num_classes": "follows from the data. Remove it.",
    "label_smoothing": "is task_args.label_smoothing. Remove it.",
}


class ToMix(NamedTuple):
    """A training sample. The type tells it from one for evaluation, as both go through the same `collate`."""

    image: Tensor
    label: int


class Encoded(NamedTuple):
    """A sample that is not decoded yet, and so takes little room in the shuffle buffer."""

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


def make_transforms(
    model: nn.Module, mode: str, image_size: int | None, settings: dict[str, Any]
) -> tuple[Transform, Transform]:
    """For training and for evaluation."""
    _check(settings)
    arguments = resolve_model_data_config(model)
    size = (image_size, image_size) if image_size else tuple(arguments["input_size"][-2:])
    if mode == "L":
        arguments |= {key: [fmean(arguments[key])] for key in ("mean", "std")}
    arguments |= settings | {"input_size": (len(mode), *size)}
    try:
        train, val = (create_transform(is_training=is_training, **arguments) for is_training in (True, False))
        val(Image.new(mode, size))
    except (TypeError, ValueError, LookupError, AssertionError, RuntimeError, ZeroDivisionError) as error:
        problem = f"is {settings}, and timm says: {error!r}.\nGive values that timm.data.create_transform takes."
        raise bad_argument("transform", problem) from None
    return train, val


def make_mixup(settings: dict[str, Any], classes: int, label_smoothing: float) -> Any:
    known = [name for name in inspect.signature(Mixup).parameters if name not in _NOT_OF_MIXUP]
    check_keys("mixup", settings, known, _NOT_OF_MIXUP)
    check_choice("mixup.mode", settings.get("mode", "batch"), ("batch", "pair", "elem"))  # timm checks none
    try:
        mixup = Mixup(**settings, label_smoothing=label_smoothing, num_classes=classes)
        if not (0 <= mixup.mix_prob <= 1 and 0 <= mixup.switch_prob <= 1):
            raise ValueError("prob and switch_prob are chances from 0 to 1")
        if min(mixup.mixup_alpha, mixup.cutmix_alpha) < 0 or max(mixup.mixup_alpha, mixup.cutmix_alpha) == 0:
            raise ValueError("mixup_alpha or cutmix_alpha must be above 0, and neither below")
    except (TypeError, ValueError, AssertionError) as error:
        raise bad_argument("mixup", f"is {settings}, which timm's Mixup cannot use: {error}.") from None
    return mixup


def _check(settings: dict[str, Any]) -> None:
    check_keys("transform", settings, _KEYS)
    for key, value in settings.items():
        # timm would take true for 1, and flip every image.
        if key in _CHANCES and (value is True or not isinstance(value, int | float) or not 0 <= value <= 1):
            raise bad_argument(f"transform.{key}", f"is {value!r}. Set it to a chance from 0 to 1, such as 0.5.")
        if key in _AUGMENTATIONS and settings.get("no_aug"):
            raise bad_argument(f"transform.{key}", "has no effect with transform.no_aug. Remove one of them.")
