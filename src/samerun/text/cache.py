"""Folders that are built once, by one process, and appear whole or not at all. Only their owner can read them."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from samerun import InputError

# Raise it whenever the same files and arguments would give other contents.
_VERSION = 4
_SIZES = "sizes.json"
_PRIVATE = 0o700


def cached(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """The folder for `key`, which is anything that JSON can write. If it is missing, `build` fills it."""
    digest = hashlib.sha256(json.dumps([_VERSION, key]).encode()).hexdigest()
    entry = _root() / kind / digest[:32]
    _make_private(entry.parent)
    if _is_whole(entry):
        return entry
    try:
        _root().mkdir(_PRIVATE, parents=True, exist_ok=True)
        entry.parent.mkdir(_PRIVATE, exist_ok=True)
        with _lock(entry):
            if not _is_whole(entry):
                _build(entry, build)
    except OSError as error:
        raise InputError(
            f"The token cache cannot be written in {_root()}: {error.strerror or error}. "
            "Set the environment variable SAMERUN_CACHE to a folder that you can write to and that has room."
        ) from None
    return entry


def _root() -> Path:
    if folder := os.environ.get("SAMERUN_CACHE"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "samerun"


def _make_private(folder: Path) -> None:
    """Tokens give the text away. The root stays as it is, as it may be a folder with other uses."""
    with suppress(OSError):  # it is not there yet, or its file system has no such modes
        if folder.stat().st_mode & 0o077:
            folder.chmod(_PRIVATE)


def _is_whole(entry: Path) -> bool:
    # Clusters purge old files from scratch space one by one, so a folder that was whole may not stay so.
    try:
        sizes = json.loads((entry / _SIZES).read_text())
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


@contextmanager
def _lock(entry: Path) -> Iterator[None]:
    """The kernel drops this lock with its holder, so one that is killed blocks nobody."""
    import filelock  # only now, as importing it registers fork hooks

    with ExitStack() as stack:
        # Some cluster file systems have no locks. Each process then builds, and the first wins.
        with suppress(OSError):
            stack.enter_context(filelock.FileLock(entry.with_suffix(".lock"), mode=0o600, fallback_to_soft=False))
            for abandoned in entry.parent.glob(f"{entry.name}.*.partial"):
                shutil.rmtree(abandoned, ignore_errors=True)
        yield


def _build(entry: Path, build: Callable[[Path], None]) -> None:
    partial = entry.with_suffix(f".{uuid.uuid4().hex}.partial")
    partial.mkdir(_PRIVATE)
    try:
        build(partial)
        sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
        (partial / _SIZES).write_text(json.dumps(sizes))
        for path in partial.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
            with suppress(OSError):
                path.chmod(0o600)
        if entry.exists() and not _is_whole(entry):
            shutil.rmtree(entry, ignore_errors=True)
        try:
            partial.rename(entry)
        except OSError:
            if not _is_whole(entry):
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
