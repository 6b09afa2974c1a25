"""A user's data files: which to ignore, their order, and which split a name stands for."""

import os
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from pathlib import Path

from samerun.errors import InputError, listing

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}

_IGNORED_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
_IGNORED_SUFFIXES = "~", ".bak", ":zone.identifier", "\uf03azone.identifier"


def is_ignored(name: str) -> bool:
    """Whether it is hidden, or one of the files that operating systems and editors leave in a folder."""
    return name.startswith((".", "~$")) or name.lower() in _IGNORED_NAMES or name.lower().endswith(_IGNORED_SUFFIXES)


def entries(
    folder: Path, skip: Callable[[str], bool] = is_ignored, key: Callable[[str], str] = str
) -> list[os.DirEntry[str]]:
    """Sorted by `key(name)`, as the file system's own order differs between machines."""
    with os.scandir(folder) as found:
        return sorted((entry for entry in found if not skip(entry.name)), key=lambda entry: key(entry.name))


def walk(
    folder: Path,
    skip: Callable[[str], bool] = is_ignored,
    key: Callable[[str], str] = str,
    above: tuple[Path, ...] = (),
) -> Iterator[str]:
    """The files at any depth, in the order of `entries`. Links are followed, but not back up to a folder `above`."""
    if (real := folder.resolve()) in above:
        return
    for entry in entries(folder, skip, key):
        yield from walk(Path(entry), skip, key, (*above, real)) if entry.is_dir() else [entry.path]


@contextmanager
def reading(path: object, setting: str | None = None, advice: str = "") -> Iterator[None]:
    """Reports a system error at or below `path` as bad input."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or path} cannot be read: {error.strerror}.{advice}", setting) from None


def refuse_shared_files(train: Set[object], val: Set[object]) -> None:
    if both := train & val:
        raise InputError(
            f"Both data and val_data take in {listing(sorted(map(str, both)), 3)}, so validation would score what was "
            "trained on. Move the validation files away, or narrow data with a glob.",
            "task_args.val_data",
        )
