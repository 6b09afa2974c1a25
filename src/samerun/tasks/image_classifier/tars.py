"""WebDataset's shards: tar files in which one sample's members follow each other, and differ in their extensions."""

import glob
import os
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from samerun import InputError, Shards
from samerun.data.files import entries, is_ignored, refuse_shared_files
from samerun.data.origins import Origin
from samerun.errors import listing
from samerun.tasks.image_classifier.contents import (
    Contents,
    DataArguments,
    content_hash,
    fingerprint,
    held_out,
    repeats_to_drop,
    split_named,
    survey,
)
from samerun.tasks.image_classifier.images import Decoder, has_image_extension, is_system_error, unreadable
from samerun.tasks.image_classifier.transforms import Encoded

_EXTENSIONS = ".tar", ".tar.gz", ".tgz"
_BUFFER = 128
"""Samples, for each lane."""
_READ_BYTES = 1 << 19


@dataclass(frozen=True)
class Split:
    shards: list[Path]
    classes: int
    is_training: bool
    contents: Contents | None = None
    """Of the images that are kept. None under the defaults of v0.1, which go by names."""
    listed: frozenset[int] = frozenset()
    """The hashes of the images to leave out, or of the only ones to keep."""
    keeps_listed: bool = False

    def selecting(self, hashes: Any, keeps: bool) -> "Split":
        assert self.contents is not None
        contents = self.contents[np.isin(self.contents["hash"], hashes) == keeps]
        return replace(self, contents=contents, listed=frozenset(hashes.tolist()), keeps_listed=keeps)

    def read(self, shard: Path) -> Iterator[Encoded]:
        for sample in _read(self.classes, self.is_training, shard):
            if not self.listed or (content_hash(sample.content) in self.listed) == self.keeps_listed:
                yield sample


class ImageShards(Shards):
    def __init__(self, split: Split, decoder: Decoder) -> None:
        super().__init__(split.shards, split.read, buffer=_BUFFER if split.is_training else 0)
        self.classes = list(map(str, range(split.classes)))
        self._contents, self._white_level = split.contents, decoder.white_level

    @property
    def samerun_fingerprint(self) -> str:
        if self._contents is None:
            return super().samerun_fingerprint
        return f"{len(self.shards)} shards of {fingerprint(self._contents, self.classes, self._white_level)}"

    def samerun_origins(self, sample: Encoded) -> list[Origin]:
        return [Origin(sample.place, text=self.classes[sample.label])]


def find_splits(shards: list[Path], given: DataArguments, classes: int) -> tuple[Split, Split | None]:
    """`shards` are those of `data`."""
    val_shards = find(given.val_data) if given.val_data else []
    if given.val_data and not val_shards:
        raise InputError(
            f"data is shards, so val_data must be too, but {given.val_data} has none.", "task_args.val_data"
        )
    named: dict[str | None, list[Path]] = {}
    common = os.path.commonpath(shards)
    for path in shards:
        named.setdefault(split_named(str(path.relative_to(common))), []).append(path)
    if len(named) > 1 and named.keys() & {"val", "test"} and not given.has_old_defaults:
        if None in named or "train" not in named:
            raise InputError(
                f"data has shards of different splits, such as {listing(str(paths[0]) for paths in named.values())}, "
                "so it is unclear which to train on.\nGive those as data and the others as val_data, each by a glob.",
                "task_args.data",
            )
        shards, val_shards = named["train"], val_shards or named.get("val", [])
    if val_shards != shards:
        refuse_shared_files(set(shards), set(val_shards))
    if val_shards and given.val_share:
        given.refuse_val_share(val_shards[0].name)
    train, val = Split(shards, classes, True), Split(val_shards, classes, False)
    if given.has_old_defaults and not given.val_share:
        return train, val if val_shards else None
    train = replace(train, contents=(contents := _survey(shards, classes)))
    if val_shards:
        val = replace(val, contents=(val_contents := _survey(val_shards, classes)))
        dropped = repeats_to_drop(contents, val_contents, given.val_overlap, partial(_place_of, val))
        return train, val.selecting(dropped, keeps=False)
    if given.val_share:
        held = held_out(contents, given.val_share)
        return train.selecting(held, keeps=False), replace(train, is_training=False).selecting(held, keeps=True)
    return train, None


def checked_class_count(given: object) -> int:
    if type(given) is not int or given < 2:
        raise InputError(
            "Shards do not say how many classes there are. Set task_args.model_args.num_classes to 2 or more.",
            "task_args.model_args",
        )
    return given


def find(source: Path) -> list[Path]:
    """The shards in a folder, in a glob or in one file. There are none in a folder of images."""
    source = source.absolute()
    if source.is_dir():
        paths = list(map(Path, entries(source)))
        if any(path.is_dir() for path in paths):  # of images, perhaps beside the archive that they came in
            return []
    else:
        paths = [source] if source.exists() else list(map(Path, glob.glob(str(source))))  # noqa: PTH207
        if not paths and source.name.lower().endswith(_EXTENSIONS):
            raise InputError(f"There are no shards at {source}. Give a file, a folder or a glob such as train-*.tar.")
    return sorted(path for path in paths if path.name.lower().endswith(_EXTENSIONS))


def _survey(shards: list[Path], classes: int) -> Contents:
    def read(paths: Sequence[str]) -> Iterator[tuple[bytes, int]]:
        return ((sample.content, sample.label) for sample in _read(classes, False, Path(paths[0])))

    contents = survey([[str(shard)] for shard in shards], read)
    if not len(contents):
        raise InputError(f"There is no image in {listing(map(str, shards), 3)}.")
    if contents["label"].max() >= classes:  # the cache is from a start with more classes
        for shard in shards:
            list(_read(classes, False, shard))
    return contents


def _place_of(split: Split, row: int) -> str:
    return next(islice((sample for shard in split.shards for sample in split.read(shard)), row, None)).place


def _read(classes: int, is_training: bool, shard: Path) -> Iterator[Encoded]:
    for key, members in groupby(_members(shard), lambda member: member[0]):
        contents, place = {extension: content for _, extension, content in members}, f"{shard}: {key}"
        images = [extension for extension in contents if has_image_extension(extension)]
        if len(images) != 1 or "cls" not in contents:
            raise InputError(
                f"{place} has {listing(f'.{name}' for name in contents)}, but a sample needs one image and a .cls "
                "with its class's number, next to each other. Write the shard again, with `tar --sort=name`."
            )
        label = contents["cls"].decode("utf-8-sig", "replace").strip()
        if not (label.isdecimal() and len(label) < 10 and int(label) < classes):
            raise InputError(
                f"{place}.cls has {label[:40]!r}, which is no class from 0 to {classes - 1}. "
                "Check model_args.num_classes."
            )
        yield Encoded(contents[images[0]], int(label), f"{place}.{images[0]}", is_training)


def _members(shard: Path) -> Iterator[tuple[str, str, bytes]]:
    """Each file's sample, extension and content."""
    try:
        # It opens the file only to read a block: each lane is partway through a shard, and there may be thousands.
        file = AbstractBufferedFile(LocalFileSystem(), str(shard), block_size=_READ_BYTES, size=shard.stat().st_size)
        file.read(1)  # tarfile would take a system error in its first read for a sign of another format
        file.seek(0)
        with tarfile.open(fileobj=file) as archive:
            for member in archive:
                folder, slash, name = member.name.rpartition("/")
                if (content := member.isfile() and archive.extractfile(member)) and not is_ignored(name):
                    stem, _, extension = name.partition(".")
                    yield folder + slash + stem, extension.lower(), content.read()
            # tarfile takes a file that stops at or in a header for one that has ended.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("it is cut short")
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        if is_system_error(error):
            raise unreadable(shard, error) from None
        raise InputError(f"{shard} is not a whole tar file ({str(error).splitlines()[0]}). Copy it again.") from None
