"""The task's arguments, checked and turned into a `Task`."""

from functools import partial
from pathlib import Path
from typing import Any

from samerun import InputError, Task
from samerun.config.section import Defaults
from samerun.tasks.image_classifier import tars
from samerun.tasks.image_classifier.batches import Collate, make_mixup
from samerun.tasks.image_classifier.folders import LabelledImages, find_splits
from samerun.tasks.image_classifier.loss import Criterion
from samerun.tasks.image_classifier.model import plan_model
from samerun.tasks.image_classifier.parallel import is_plain_transformer, layers
from samerun.tasks.image_classifier.transforms import make_transforms


def make_task(
    *,
    data: Path,
    val_data: Path | None = None,
    val_share: float | None = None,
    model: str,
    pretrained: bool = False,
    model_args: dict[str, Any] | None = None,
    image_size: int | None = None,
    transform: dict[str, Any] | None = None,
    label_smoothing: float = 0.0,
    mixup: dict[str, Any] | None = None,
    defaults: Defaults = "v0.2",
) -> Task:
    """A timm model that learns to tell which folder an image is from.

    Args:
        data: A folder with a folder for each class, or with `train` and `val` folders of that kind. Or
            WebDataset shards: a .tar file, a glob or a folder of them.
        val_data: A folder with a folder for each class, to evaluate on. Default: `val`, or else a share of `data`.
        val_share: That share. Default: 0.1. With 0, there is no evaluation.
        model: A name that timm knows, a repository on the Hugging Face Hub, or a local copy of one.
        pretrained: Whether to start from that name's published weights.
        model_args: More keyword arguments of `timm.create_model`.
        image_size: The side of the square that the model sees, in pixels. Default: the model's own size.
        transform: Keyword arguments of `timm.data.create_transform`, such as `hflip`.
        label_smoothing: The share of each training label that is spread over all classes.
        mixup: Keyword arguments of `timm.data.Mixup`, such as `mixup_alpha` and `cutmix_alpha`.
        defaults: The run's setting of that name, which the command line passes on.
    """
    if image_size is not None and (type(image_size) is not int or image_size < 1):
        raise InputError(f"image_size is {image_size!r}. Set it to a whole number from 1.", "task_args.image_size")
    if not 0 <= label_smoothing < 1:
        raise InputError(
            f"label_smoothing is {label_smoothing}. Set it to a share from 0 to below 1, such as 0.1.",
            "task_args.label_smoothing",
        )
    model_args = dict(model_args or {})
    if shards := tars.find_splits(data, val_data, val_share):
        class_count = tars.checked_class_count(model_args.pop("num_classes", None))
    else:
        train, val = find_splits(data, val_data, val_share)
        class_count = len(classes := list(train.files))
    blueprint, skeleton = plan_model(model, pretrained, model_args, class_count, image_size)
    channels = blueprint.arguments.get("in_chans", getattr(skeleton, "in_chans", 3))
    mode = "L" if channels == 1 else "RGB"
    train_transform, val_transform = make_transforms(skeleton, mode, image_size, transform or {})
    criterion = Criterion(label_smoothing)
    mix = None if mixup is None else make_mixup(mixup, class_count, label_smoothing)
    train_data: Any
    val_images: Any
    if shards:
        train_data, val_images = tars.as_streams(*shards, class_count)
    else:
        train_data = LabelledImages(train, classes, mode, train_transform, is_mixed=bool(mix))
        val_images = LabelledImages(val, classes, mode, val_transform) if val else None
    return Task(
        model=blueprint.build,
        train_data=train_data,
        val_data=val_images,
        collate=Collate(mode, train_transform, val_transform, mix) if shards or mix else None,
        criterion=criterion,
        layers=partial(layers, criterion=criterion) if is_plain_transformer(skeleton) else None,
    )
