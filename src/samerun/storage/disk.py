"""Writes that survive a kill or a power cut."""

import glob
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from samerun.errors import CheckpointError
from samerun.paths import is_url, without_secrets


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """A file or a whole folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):  # on a read-only disk, unlinking a missing file would raise
        path.unlink(missing_ok=True)


@contextmanager
def replacing(
    path: Path, *, unique: bool = False, move: Callable[[Path, Path], object] = Path.replace
) -> Iterator[Path]:
    """An atomic write. Make a file or a folder at the path that this gives: it is flushed, and renamed to `path`.

    By default the temporary name is always the same, so the next write reuses what a kill has left. Ask for a `unique`
    one for a folder, or where several processes may write at once. `move(temporary, path)` takes the place of the
    rename, which cannot replace a folder that has files.
    """
    tag = f".{secrets.token_hex(8)}" if unique else ""
    partial = path.with_name(f".{path.name}{tag}.partial")
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            flush(written)
        move(partial, path)
    finally:
        remove(partial)


def remove_partials(path: Path) -> None:
    """What killed writers have left of `replacing(path, unique=True)`. Call it only under a lock on `path`."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        remove(partial)


@contextmanager
def writing(what: str | Path) -> Iterator[None]:
    """Report a full or read-only disk as a CheckpointError."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        advice = "Earlier checkpoints are intact. Free some space or fix the permissions"
        if is_url(what):
            advice = "Check the bucket's name, the address and the credentials"
        elif isinstance(error, FileNotFoundError | NotADirectoryError):
            advice = "A folder on that path is gone, or is a file. Put it back"
        raise CheckpointError(
            f"Could not write {what}: {_cause(error)}.\n{advice}, and run the same command again."
        ) from error


@contextmanager
def reading(what: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Could not read {what}: {_cause(error)}.") from error


def _cause(error: Exception) -> str:
    return without_secrets(str(getattr(error, "strerror", None) or error)).rstrip(".")
