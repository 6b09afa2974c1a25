"""The cache of what is computed from data files. One process builds each entry, atomically."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from samerun.data.files import reading
from samerun.errors import InputError
from samerun.storage import disk

# Raise it whenever the same files and arguments would give other contents.
_VERSION = 5
_SIZES = "sizes.json"
_PRIVATE = 0o700
# Smaller files are hashed at every start, which is quicker than looking their hash up.
_LARGE_BYTES = 1 << 24
# Two writes within one tick of the file system's clock leave the same times. The coarsest tick is 2 s.
_SETTLED_NS = 3 * 10**9


def cached(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """The folder for `key`, which is anything that JSON can write. If it is missing, `build` fills it."""
    return _entry(kind, key, _is_intact, lambda entry: _build(entry, build))


def cached_file(kind: str, key: object, write: Callable[[Path], None], newer_than: float) -> Path:
    """As `cached`, for one file. It is written again unless it was finished after that time."""

    def replace(entry: Path) -> None:
        with disk.replacing(entry, unique=True) as partial:
            write(partial)
            with suppress(OSError):
                partial.chmod(0o600)

    return _entry(kind, key, lambda entry: entry.is_file() and entry.stat().st_mtime >= newer_than, replace)


def _entry(kind: str, key: object, is_ready: Callable[[Path], bool], make: Callable[[Path], None]) -> Path:
    digest = hashlib.sha256(json.dumps([_VERSION, key]).encode()).hexdigest()
    entry = _root() / kind / digest[:32]
    _make_private(entry.parent)
    try:
        if is_ready(entry):
            return entry
        _root().mkdir(_PRIVATE, parents=True, exist_ok=True)
        entry.parent.mkdir(_PRIVATE, exist_ok=True)
        with _lock(entry):
            if not is_ready(entry):
                make(entry)
    except OSError as error:
        raise InputError(
            f"The token cache cannot be written in {_root()}: {error.strerror or error}. "
            "Set the environment variable SAMERUN_CACHE to a folder that you can write to and that has room."
        ) from None
    return entry


def cached_json(kind: str, key: object, compute: Callable[[], object]) -> Any:
    def build(folder: Path) -> None:
        (folder / "result.json").write_text(json.dumps(compute()))

    return json.loads((cached(kind, key, build) / "result.json").read_text())


def stamp_of(paths: Sequence[str | Path]) -> str | None:
    """A key that changes when any of the files is written to or replaced. None if one is too new for that to hold."""
    # Unlike the modification time, the change time cannot be set back.
    stamps = [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, paths)]
    if not is_settled(max(stamp[-1] for stamp in stamps)):
        return None
    return hashlib.sha256(f"{Path(paths[0]).resolve()} {stamps}".encode(errors="replace")).hexdigest()


def is_settled(written_ns: float) -> bool:
    """Whether another write would leave another time."""
    return time.time_ns() - written_ns >= _SETTLED_NS


def content_digest(path: Path) -> str:
    """The SHA-256 of the file. A large one is read again only if its stamp has changed."""

    def compute() -> str:
        with reading(path), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with reading(path):
        stamp = stamp_of([path]) if path.stat().st_size >= _LARGE_BYTES else None
    return compute() if stamp is None else cached_json("digests", stamp, compute)


def _root() -> Path:
    if folder := os.environ.get("SAMERUN_CACHE"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "samerun"


def _make_private(folder: Path) -> None:
    """The text can be recovered from its tokens. The root keeps its mode, as it may be a folder with other uses."""
    with suppress(OSError):  # it is not there yet, or its file system has no such modes
        if folder.stat().st_mode & 0o077:
            folder.chmod(_PRIVATE)


def _is_intact(entry: Path) -> bool:
    # Clusters purge old files from scratch space one by one, so an intact entry may not stay so.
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
            disk.remove_partials(entry)
        yield


def _build(entry: Path, build: Callable[[Path], None]) -> None:
    with disk.replacing(entry, unique=True, move=_move_unless_built) as partial:
        partial.mkdir(_PRIVATE)
        build(partial)
        (partial / _SIZES).write_text(json.dumps({path.name: path.stat().st_size for path in partial.iterdir()}))
        for path in partial.iterdir():
            with suppress(OSError):
                path.chmod(0o600)


def _move_unless_built(partial: Path, entry: Path) -> None:
    if entry.exists() and not _is_intact(entry):
        disk.remove(entry)
    try:
        partial.rename(entry)
    except OSError:
        if not _is_intact(entry):
            raise
