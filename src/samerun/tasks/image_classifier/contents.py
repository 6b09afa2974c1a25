"""How images are split into sets, and what their content decides: the held-out ones, repeats, scale and fingerprint.

Files are read for this once. A later start only checks that they have not been written to.
"""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from samerun import InputError
from samerun.config.arguments import bad_argument
from samerun.data.cache import cached, stamp_of
from samerun.data.files import SPLIT_WORDS
from samerun.errors import listing
from samerun.tasks.image_classifier.images import FULL_RANGE, peak_of, unreadable

logger = logging.getLogger("samerun")

Contents = NDArray[np.void]
"""A row of `_ROW` for each image."""
Overlap = Literal["refuse", "drop", "keep"]
Reader = Callable[[Sequence[str]], Iterable[tuple[bytes, int]]]
"""Gives the bytes and the label of each image in some files."""

_ROW = np.dtype([("hash", "<u8"), ("label", "<u4"), ("peak", "<u2")])
_THREADS = 8
_BIT_DEPTHS = 8, 10, 12, 14, 16


@dataclass(frozen=True)
class DataArguments:
    """The task's arguments of these names."""

    data: Path
    val_data: Path | None
    val_share: float | None
    val_overlap: Overlap
    has_old_defaults: bool

    def refuse_val_share(self, val: object) -> None:
        if self.val_share is not None:
            problem = f"is {self.val_share}, but nothing is held out, as {val} is there to evaluate on. Remove it."
            raise bad_argument("val_share", problem)


def split_named(name: str) -> str | None:
    """train, val or test, if a word of the name says so, as in seg_train, Testing or imagenet-val-0001.tar."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    return next((SPLIT_WORDS[word.lower()] for word in reversed(words) if word.lower() in SPLIT_WORDS), None)


def content_hash(content: bytes) -> int:
    """Stored runs depend on it for their held-out images, so it must never change."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def survey(groups: Sequence[Sequence[str]], read: Reader) -> Contents:
    """Each group of files is one entry of the cache, and is read again if any of them changes."""
    try:
        # One thread takes the stamps: several would spend longer on handing over the GIL than on the calls.
        stamps = list(map(stamp_of, groups))
    except OSError as error:
        raise unreadable(error.filename, error) from None
    with ThreadPoolExecutor(_THREADS) as pool:
        return np.concatenate([np.empty(0, _ROW), *pool.map(partial(_survey_group, read), groups, stamps)])


def held_out(contents: Contents, fraction: float) -> NDArray[np.uint64]:
    """The hashes of the images to evaluate on: those in the lowest `fraction` of all possible hashes.

    So whether an image is held out depends on no other, except in tiny sets. A class keeps one image to train on, and
    if no hash is low enough, the lowest is held out.
    """
    hashes = contents["hash"]
    highest = np.zeros(int(contents["label"].max(initial=0)) + 1, np.uint64)
    np.maximum.at(highest, contents["label"], hashes)
    spare = hashes[~np.isin(hashes, highest)]
    if not len(spare):
        raise InputError(
            "No class has two different images, so none can be held out. Set val_share to 0.", "task_args.val_share"
        )
    return np.unique(spare[spare <= max(np.uint64(fraction * 2**64), spare.min())])


def repeats_to_drop(
    train: Contents, val: Contents, choice: Overlap, name_of: Callable[[int], str]
) -> NDArray[np.uint64]:
    """The hashes to leave out of the evaluation. `name_of` tells where a row of `val` is from."""
    repeated = np.flatnonzero(np.isin(val["hash"], train["hash"]) & (choice != "keep"))
    is_all = len(repeated) == len(val)
    if len(repeated) and (choice == "refuse" or is_all):
        ways = "Give other images, or set" if is_all else "Set task_args.val_overlap to drop to leave them out, or set"
        raise InputError(
            f"{len(repeated):,} of the {len(val):,} validation images are copies of training images, so the scores "
            f"would be too good. See {listing(dict.fromkeys(map(name_of, repeated[:3])))}.\n"
            f"{ways} task_args.val_overlap to keep to score them all the same.",
            "task_args.val_data",
        )
    return val["hash"][repeated]


def white_level_of(train: Contents, val: Contents) -> int:
    """The top of the fewest bits that hold the 16-bit training images, such as 4,095 for 12. All share that scale.

    Validation images count only if training has no 16-bit ones, so that any other set is scored on the same scale.
    """
    peaks = train["peak"] if train["peak"].any() else val["peak"]
    if not len(peaks := peaks[peaks > 0]):
        return FULL_RANGE
    peak, typical, val_peak = int(peaks.max()), int(np.median(peaks)), int(val["peak"].max())
    white = next(2**bits - 1 for bits in _BIT_DEPTHS if peak < 2**bits)
    # In the second case, most images would be left with under 16 grey levels.
    if val_peak > white or (white > 255 and typical * 16 < white):
        problem = (
            f"The 16-bit training images go up to {peak:,}, but a validation image to {val_peak:,}"
            if val_peak > white
            else f"Half of the 16-bit images have no value above {typical:,}, but one goes up to {peak:,}"
        )
        raise InputError(
            f"{problem}, so it is unclear what scale they share.\n"
            "Set task_args.white_level to the value that is white, such as 4095 for 12 bits. Higher ones are clipped.",
            "task_args.white_level",
        )
    return white


def fingerprint(contents: Contents, classes: list[str], white_level: int) -> str:
    """Of the images in order, their labels and their scale."""
    digest = hashlib.sha256(contents.tobytes())
    digest.update(os.fsencode("/".join([*classes, str(white_level)])))
    return f"images {digest.hexdigest()[:12]}"


def _survey_group(read: Reader, paths: Sequence[str], stamp: str | None) -> Contents:
    def rows() -> Contents:
        return np.array([(content_hash(content), label, peak_of(content)) for content, label in read(paths)], _ROW)

    if stamp is None:
        return rows()
    try:
        entry = cached("images", stamp, lambda folder: rows().tofile(folder / "rows"))
    except InputError:
        contents = rows()  # which fails again if the fault lies with the images, and not with the cache
        _warn_of_no_cache()
        return contents
    return np.fromfile(entry / "rows", _ROW)


@cache
def _warn_of_no_cache() -> None:
    logger.warning(
        "The cache cannot be written, so every start reads all images. Set SAMERUN_CACHE to a folder that has room."
    )
