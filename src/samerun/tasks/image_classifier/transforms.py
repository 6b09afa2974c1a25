"""timm's transforms, for the size and normalisation that the model expects."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from torch import Tensor, nn

from samerun import InputError
from samerun.errors import listing, suggest

Transform = Callable[[Image.Image], Tensor]

_CHANCES = "hflip", "vflip", "color_jitter_prob", "grayscale_prob", "gaussian_blur_prob", "re_prob"
_AUGMENTATIONS = *_CHANCES, "scale", "ratio", "train_crop_mode", "color_jitter", "auto_augment", "re_mode", "re_count"
_KEYS = *_AUGMENTATIONS, "no_aug", "interpolation", "mean", "std", "crop_pct", "crop_mode"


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
        raise InputError(
            f"transform is {settings}, and timm says: {error!r}.\nGive values that timm.data.create_transform takes.",
            "task_args.transform",
        ) from None
    return train, val


def _check(settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        setting = f"task_args.transform.{key}"
        if key not in _KEYS:
            hint = suggest(key, _KEYS) or f" The keys are {listing(_KEYS, len(_KEYS))}."
            raise InputError(f"transform.{key} is not a setting.{hint}", setting)
        # timm would take true for 1, and flip every image.
        if key in _CHANCES and (value is True or not isinstance(value, int | float) or not 0 <= value <= 1):
            raise InputError(f"transform.{key} is {value!r}. Set it to a chance from 0 to 1, such as 0.5.", setting)
        if key in _AUGMENTATIONS and settings.get("no_aug"):
            raise InputError(f"transform.{key} has no effect with transform.no_aug. Remove one of them.", setting)
