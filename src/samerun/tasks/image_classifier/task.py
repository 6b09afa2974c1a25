"""The task's arguments, checked and turned into a `Task`."""

from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from samerun import InputError, Task
from samerun.config.spelling import with_flags
from samerun.tasks.image_classifier import folders, tars
from samerun.tasks.image_classifier.batches import Collate, make_mixup
from samerun.tasks.image_classifier.contents import Overlap, white_level_of
from samerun.tasks.image_classifier.images import FULL_RANGE, Decoder
from samerun.tasks.image_classifier.loss import Criterion
from samerun.tasks.image_classifier.model import plan_model
from samerun.tasks.image_classifier.parallel import is_plain_transformer, layers
from samerun.tasks.image_classifier.splits import DataArguments
from samerun.tasks.image_classifier.transforms import make_transforms


def make_task(
    *,
    data: Path,
    val_data: Path | None = None,
    val_share: float | None = None,
    val_overlap: Overlap = "refuse",
    model: str,
    pretrained: bool | None = None,
    model_args: dict[str, Any] | None = None,
    image_size: int | None = None,
    white_level: int | None = None,
    transform: dict[str, Any] | None = None,
    label_smoothing: float = 0.0,
    mixup: dict[str, Any] | None = None,
    defaults: Literal["v0.1", "v0.2"] = "v0.2",
) -> Task:
    """A timm model that learns to tell which folder an image is from.

    Args:
        data: A folder with a folder for each class, or with `train` and `val` folders of that kind. Or
            WebDataset shards: a .tar file, a glob or a folder of them.
        val_data: A folder with a folder for each class, to evaluate on. Default: `val`, or else a share of `data`.
        val_share: That share. Default: 0.1 of folders, and 0 of shards. With 0, there is no evaluation.
        val_overlap: What to do about validation images that are copies of training images: refuse, drop or keep.
        model: A name that timm knows, a repository on the Hugging Face Hub, or a local copy of one.
        pretrained: Whether to start from that name's weights. Default: true for a repository, a local copy or a name
            with a tag, such as resnet18.a1_in1k, and false for an architecture alone, such as resnet18.
        model_args: More keyword arguments of `timm.create_model`.
        image_size: The side of the square that the model sees, in pixels. Default: the model's own size.
        white_level: The value that is white in 16-bit images. Default: the top of the bits that the training set uses.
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
    if val_share is not None and not 0 <= val_share < 1:
        raise InputError(
            f"val_share is {val_share}. Set it to a share from 0 to below 1, such as 0.1.", "task_args.val_share"
        )
    if val_overlap not in get_args(Overlap):
        raise InputError(f"val_overlap is {val_overlap!r}. Set it to refuse, drop or keep.", "task_args.val_overlap")
    if white_level is not None and (type(white_level) is not int or not 1 <= white_level <= FULL_RANGE):
        raise InputError(
            f"white_level is {white_level!r}. Set it to a whole number from 1 to {FULL_RANGE}.", "task_args.white_level"
        )
    model_args, transform = dict(model_args or {}), transform or {}
    if has_old_defaults := defaults == "v0.1":
        pretrained = bool(pretrained)
    else:
        model_args, transform, mixup = with_flags(model_args), with_flags(transform), mixup and with_flags(mixup)
    val_path = None if val_data is None else Path(val_data).expanduser()
    given = DataArguments(Path(data).expanduser(), val_path, val_share, val_overlap, has_old_defaults)
    train: Any
    val: Any
    if shards := tars.find(given.data):
        class_count = tars.checked_class_count(model_args.pop("num_classes", None))
        train, val = tars.find_splits(shards, given, class_count)
    else:
        train, val = folders.find_splits(given)
        class_count = len(train.classes)
    blueprint, skeleton = plan_model(model, pretrained, model_args, class_count, image_size)
    channels = blueprint.arguments.get("in_chans", getattr(skeleton, "in_chans", 3))
    mode = "L" if channels == 1 else "RGB"
    if not (white_level or has_old_defaults):
        white_level = white_level_of(train.contents, (val or train).contents)
    decoder = Decoder(mode, white_level or FULL_RANGE, has_old_defaults)
    train_transform, val_transform = make_transforms(skeleton, mode, image_size, transform)
    criterion = Criterion(label_smoothing)
    mix = None if mixup is None else make_mixup(mixup, class_count, label_smoothing)
    train_data: Any
    if shards:
        train_data, val_images = tars.ImageShards(train, decoder), val and tars.ImageShards(val, decoder)
    else:
        train_data = folders.LabelledImages(train, decoder, train_transform, is_mixed=bool(mix))
        val_images = val and folders.LabelledImages(val, decoder, val_transform)
    return Task(
        model=blueprint.build,
        train_data=train_data,
        val_data=val_images,
        collate=Collate(decoder, train_transform, val_transform, mix) if shards or mix else None,
        criterion=criterion,
        layers=partial(layers, criterion=criterion) if is_plain_transformer(skeleton) else None,
    )
