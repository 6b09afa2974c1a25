"""Which images belong to which class and split, in an order that is the same on every machine."""

import hashlib
import logging
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from samerun import InputError
from samerun.data.files import entries, reading, walk
from samerun.data.origins import Origin
from samerun.errors import listing, suggest
from samerun.tasks.image_classifier.contents import (
    Contents,
    DataArguments,
    fingerprint,
    held_out,
    repeats_to_drop,
    split_named,
    survey,
)
from samerun.tasks.image_classifier.images import Decoder, has_image_extension, is_image, unreadable
from samerun.tasks.image_classifier.transforms import ToMix, Transform

logger = logging.getLogger("samerun")

_VAL_SHARE = 0.1
_ADVICE = "Give a folder that has a folder of images for each class."
_VAL_NAMES = "val", "valid", "validation"
_SPLIT_NAMES = {"train", "test", *_VAL_NAMES}
_NOTES = re.compile(r"(readme|licen[cs]e|copying).*|.*\.(txt|md|rst|csv|tsv|json|ya?ml|xml|html?)", re.IGNORECASE)
_MOST_FILES_TO_OPEN = 20_000
"""In a larger folder, opening every file would hold up each start, so a known extension is trusted."""
_FILES_A_GROUP = 2048
"""On average, in one entry of the cache."""

Files = dict[str, list[str]]
"""Paths, by the name of their class."""


@dataclass(frozen=True)
class Split:
    classes: list[str]
    samples: list[tuple[str, int]]
    """Each path with its label."""
    setting: str
    contents: Contents | None = None
    """None under the defaults of v0.1, which go by names."""

    def where(self, is_kept: Sequence[bool] | NDArray[np.bool_]) -> "Split":
        contents = None if self.contents is None else self.contents[is_kept]
        return replace(self, samples=list(compress(self.samples, is_kept)), contents=contents)


class LabelledImages(Dataset[tuple[Tensor, int]]):
    def __init__(self, split: Split, decoder: Decoder, transform: Transform, is_mixed: bool = False) -> None:
        self.classes, self.samples, self._setting = split.classes, split.samples, split.setting
        self._contents, self._decoder, self._transform, self._is_mixed = split.contents, decoder, transform, is_mixed

    @property
    def samerun_fingerprint(self) -> str:
        if self._contents is not None:
            return fingerprint(self._contents, self.classes, self._decoder.white_level)
        digest, has_sizes = hashlib.sha256(), len(self.samples) <= _MOST_FILES_TO_OPEN
        for path, label in self.samples:
            size = Path(path).stat().st_size if has_sizes else 0
            digest.update(os.fsencode(_nfc(f"{self.classes[label]}/{path.rpartition(os.sep)[2]} {size}\n")))
        return f"images {digest.hexdigest()[:12]}"

    def samerun_origins(self, index: int) -> list[Origin]:
        path, label = self.samples[index]
        return [Origin(path, text=self.classes[label])]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        image = self._transform(self._decoder.read(path, self._setting))
        return ToMix(image, label) if self._is_mixed else (image, label)


def find_splits(given: DataArguments) -> tuple[Split, Split | None]:
    """The images to train on, and those to evaluate on."""
    train_folder, val_folder = _split_folders(given.data, given.val_data is not None)
    if val_folder := given.val_data or val_folder:
        given.refuse_val_share(val_folder)
    if val_folder and train_folder.resolve() in val_folder.resolve().parents:
        raise InputError(
            f"val_data is {val_folder}, inside {train_folder}, so it would be trained on. Move it out.",
            "task_args.val_data",
        )
    files = _read_split(train_folder, "task_args.data")
    _check_classes(files, train_folder)
    if not given.has_old_defaults:
        _refuse_splits_among_classes(files, train_folder)
    train = _labelled(files, list(files), "task_args.data", given)
    if val_folder is None:
        fraction = _VAL_SHARE if given.val_share is None else given.val_share
        if not fraction:
            return train, None
        if train.contents is None:
            is_held = _held_out_by_name(files, train_folder, fraction)
        else:
            is_held = np.isin(train.contents["hash"], held_out(train.contents, fraction))
        return train.where(~is_held), train.where(is_held)

    setting = "task_args.val_data" if given.val_data else "task_args.data"
    val_files = _read_split(val_folder, setting)
    if unknown := [name for name, paths in val_files.items() if paths and name not in files]:
        raise InputError(
            f"{val_folder} has classes that {train_folder} lacks: {listing(unknown)}."
            f"{suggest(unknown[0], files)}\nRename or remove them, or add training images for them.",
            setting,
        )
    val = _labelled(val_files, train.classes, setting, given)
    if train.contents is None or val.contents is None:
        return train, val
    dropped = repeats_to_drop(train.contents, val.contents, given.val_overlap, lambda row: val.samples[row][0])
    return train, val.where(~np.isin(val.contents["hash"], dropped))


def _labelled(files: Files, classes: list[str], setting: str, given: DataArguments) -> Split:
    samples = [(path, label) for label, name in enumerate(classes) for path in files.get(name, ())]
    if given.has_old_defaults:
        return Split(classes, samples, setting)
    # Names decide where a group ends, so that a new or deleted file changes only its own group.
    groups: list[list[str]] = []
    for path, _ in samples:
        if not groups or zlib.crc32(os.fsencode(path.rpartition(os.sep)[2])) % _FILES_A_GROUP == 0:
            groups.append([])
        groups[-1].append(path)
    contents = survey(groups, _read_files)
    contents["label"] = [label for _, label in samples]
    return Split(classes, samples, setting, contents)


def _read_files(paths: Sequence[str]) -> Iterator[tuple[bytes, int]]:
    """Without labels, which a new class would shift while the cache kept the old ones."""
    for path in paths:
        try:
            yield Path(path).read_bytes(), 0
        except OSError as error:
            raise unreadable(path, error) from None


def _split_folders(data: Path, has_val_data: bool) -> tuple[Path, Path | None]:
    folders = {entry.name.lower(): Path(entry) for entry in _entries(data, "task_args.data") if entry.is_dir()}
    inner = _entries(folders["train"], "task_args.data") if "train" in folders else []
    has_other_splits = bool(folders.keys() & _SPLIT_NAMES - {"train"})
    # A class may be called train, as in CIFAR-100. It has images where a split has folders.
    if not any(entry.is_dir() for entry in inner) or (
        not has_other_splits and any(has_image_extension(entry.name) for entry in inner)
    ):
        return data, None
    val_folders = [folders[name] for name in _VAL_NAMES if name in folders]
    others = [folder.name for name, folder in folders.items() if name not in ("train", "test")]
    if others and len(val_folders) != 1 and not has_val_data:
        raise InputError(
            f"{data} has {listing(others)} beside {folders['train'].name}, so it is unclear what to evaluate on.\n"
            f"Set val_data, or set data to {folders['train']} to hold out a fraction of that.",
            "task_args.data",
        )
    return folders["train"], next(iter(val_folders), None)


def _read_split(folder: Path, setting: str) -> Files:
    found = _entries(folder, setting)
    loose = [entry.name for entry in found if not entry.is_dir()]
    if images := list(filter(has_image_extension, loose)):
        raise InputError(
            f"{folder} has images that are in no class: {listing(images, 3)}.\n"
            "Move each into a folder that is named after its class.",
            setting,
        )
    if loose:
        logger.warning("Not read, as they are in no class folder of %s: %s.", folder, listing(loose))
    files: Files = {}
    with reading(folder, setting):
        for entry in filter(os.DirEntry.is_dir, found):
            below = walk(Path(entry), key=_nfc, above=(folder.resolve(),))
            files.setdefault(_nfc(entry.name), []).extend(below)
    if notes := {path for paths in files.values() for path in paths if _is_note(path)}:
        logger.warning("Not read, as they are no images: %s.", listing(sorted(notes), 3))
        files = {name: [path for path in paths if path not in notes] for name, paths in files.items()}
    paths = [path for paths in files.values() for path in paths]
    if not paths:
        raise InputError(f"{folder} has no images. {_ADVICE}", setting)
    doubted = paths if len(paths) <= _MOST_FILES_TO_OPEN else [path for path in paths if not has_image_extension(path)]
    if strays := [path for path in doubted if not _is_image_file(path)]:
        raise InputError(
            f"These files are no images that can be read: {listing(strays)}.\n"
            "Convert or remove them, or start their names with a dot.",
            setting,
        )
    return files


def _is_note(path: str) -> bool:
    return bool(_NOTES.fullmatch(path.rpartition(os.sep)[2])) and not (
        has_image_extension(path) or _is_image_file(path)
    )


def _is_image_file(path: str) -> bool:
    return Path(path).is_file() and is_image(path)


def _check_classes(files: Files, folder: Path) -> None:
    if empty := [name for name, paths in files.items() if not paths]:
        raise InputError(
            f"{folder} has classes without images: {listing(empty)}. Fill or remove them.", "task_args.data"
        )
    names = {name.lower() for name in files}
    if len(names) < 2 or (names <= _SPLIT_NAMES and "train" in names):
        raise InputError(
            f"{folder} has only the folder{'s' * (len(names) > 1)} {listing(files)}.\n"
            "Give a folder that has a folder of images for each of two or more classes.",
            "task_args.data",
        )


def _refuse_splits_among_classes(files: Files, folder: Path) -> None:
    """Folders inside a class are read, so a test set that lay there would be learned.

    A name alone proves nothing: ImageNet has the classes "bullet train" and "test tube".
    """
    inside = {}
    for name, paths in files.items():
        below = (Path(parent).relative_to(folder).parts for parent in {path.rpartition(os.sep)[0] for path in paths})
        inside[name] = {_nfc(parts[1]) for parts in below if len(parts) > 1}
    trained = [name for name in files if split_named(name) == "train"]
    scored = [name for name in files if split_named(name) in ("val", "test")]
    are_splits = len(trained + scored) == len(files) or any(len(inside[name]) > 1 for name in trained)
    if (trained and scored and are_splits) or any(inside[name] & files.keys() - {name} for name in scored):
        raise InputError(
            f"{folder} has {listing(trained + scored)}, which look like splits and would be learned as classes.\n"
            "Set data to a folder of the training classes alone, and val_data to one of the validation classes.",
            "task_args.data",
        )
    for name, inner in inside.items():
        if len(set(map(split_named, inner)) - {None}) > 1:
            raise InputError(
                f"The class {folder / name} has the folders {listing(sorted(inner))}, which would all be learned.\n"
                f"Put the splits above the classes, as in train/{name} and val/{name}.",
                "task_args.data",
            )


def _held_out_by_name(files: Files, folder: Path, fraction: float) -> NDArray[np.bool_]:
    """As v0.1 chose: the same fraction of each class, by a hash of the path."""

    def path_hash(path: str) -> bytes:
        return hashlib.sha256(os.fsencode(_nfc(path.removeprefix(f"{folder}/").removeprefix("./")))).digest()

    held = set()
    for paths in files.values():
        held.update(sorted(paths, key=path_hash)[: min(max(1, round(fraction * len(paths))), len(paths) - 1)])
    return np.array([path in held for paths in files.values() for path in paths])


def _entries(folder: Path, setting: str) -> list[os.DirEntry[str]]:
    with reading(folder, setting, f"\n{_ADVICE}"):
        return entries(folder, key=_nfc)


def _nfc(name: str) -> str:
    """macOS may store the é of a name as two characters."""
    return unicodedata.normalize("NFC", name)
