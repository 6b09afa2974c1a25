"""The task's arguments, checked and turned into a `Task`."""

from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from samerun import Task
from samerun.config.arguments import check_choice, check_fractions, check_whole_numbers, given, refuse_urls
from samerun.config.spelling import with_flags
from samerun.tasks.image_classifier import folders, tars
from samerun.tasks.image_classifier.contents import DataArguments, Overlap, white_level_of
from samerun.tasks.image_classifier.images import FULL_RANGE, Decoder
from samerun.tasks.image_classifier.model import Criterion, is_plain_transformer, layers, plan_model
from samerun.tasks.image_classifier.transforms import Collate, make_mixup, make_transforms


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
        val_data: A folder with a folder for each class, to evaluate on. Default: `val`, or else a fraction of `data`.
        val_share: That fraction. Default: 0.1 of folders, and 0 of shards. With 0, there is no evaluation.
        val_overlap: What to do about validation images that are copies of training images: refuse, drop or keep.
        model: A name that timm knows, a repository on the Hugging Face Hub, or a local copy of one.
        pretrained: Whether to start from that name's weights. Default: true for a repository, a local copy or a name
            with a tag, such as resnet18.a1_in1k, and false for an architecture alone, such as resnet18.
        model_args: More keyword arguments of `timm.create_model`.
        image_size: The side of the square that the model sees, in pixels. Default: the model's own size.
        white_level: The value that is white in 16-bit images. Default: the top of the bits that the training set uses.
        transform: Keyword arguments of `timm.data.create_transform`, such as `hflip`.
        label_smoothing: The fraction of each training label that is spread over all classes.
        mixup: Keyword arguments of `timm.data.Mixup`, such as `mixup_alpha` and `cutmix_alpha`.
        defaults: The run's setting of that name, which the command line passes on.
    """
    refuse_urls(**given(data=data, val_data=val_data))
    check_whole_numbers(**given(image_size=image_size))
    check_whole_numbers(FULL_RANGE, **given(white_level=white_level))
    check_fractions(**given(label_smoothing=label_smoothing, val_share=val_share))
    check_choice("val_overlap", val_overlap, get_args(Overlap))
    model_args, transform = dict(model_args or {}), transform or {}
    if has_old_defaults := defaults == "v0.1":
        pretrained = bool(pretrained)
    else:
        model_args, transform, mixup = with_flags(model_args), with_flags(transform), mixup and with_flags(mixup)
    val_path = None if val_data is None else Path(val_data).expanduser()
    arguments = DataArguments(Path(data).expanduser(), val_path, val_share, val_overlap, has_old_defaults)
    train: Any
    val: Any
    if shards := tars.find(arguments.data):
        class_count = tars.checked_class_count(model_args.pop("num_classes", None))
        train, val = tars.find_splits(shards, arguments, class_count)
    else:
        train, val = folders.find_splits(arguments)
        class_count = len(train.classes)
    builder, meta_model = plan_model(model, pretrained, model_args, class_count, image_size)
    channels = builder.arguments.get("in_chans", getattr(meta_model, "in_chans", 3))
    mode = "L" if channels == 1 else "RGB"
    if not (white_level or has_old_defaults):
        white_level = white_level_of(train.contents, (val or train).contents)
    decoder = Decoder(mode, white_level or FULL_RANGE, has_old_defaults)
    train_transform, val_transform = make_transforms(meta_model, mode, image_size, transform)
    criterion = Criterion(label_smoothing)
    mix = None if mixup is None else make_mixup(mixup, class_count, label_smoothing)
    train_data: Any
    if shards:
        train_data, val_images = tars.ImageShards(train, decoder), val and tars.ImageShards(val, decoder)
    else:
        train_data = folders.LabelledImages(train, decoder, train_transform, is_mixed=bool(mix))
        val_images = val and folders.LabelledImages(val, decoder, val_transform)
    train_data.samerun_defaults = defaults  # for a run to compare with its own
    return Task(
        model=builder.build,
        train_data=train_data,
        val_data=val_images,
        collate=Collate(decoder, train_transform, val_transform, mix) if shards or mix else None,
        criterion=criterion,
        layers=partial(layers, criterion=criterion) if is_plain_transformer(meta_model) else None,
    )
