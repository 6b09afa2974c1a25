"""Which files a task reads, in an order that is the same on every machine."""

import os
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path

from samerun import InputError
from samerun.data.ignored_files import is_ignored
from samerun.errors import suggest
from samerun.text.records import Reading
from samerun.text.side_files import without_side_files

# Test suites, installed packages, and generated tables that differ between builds or are hardly code.
_NOT_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_GENERATED = ("encodings", "pydoc_data", "config-", "_sysconfig")
_USUAL_READING = Reading()


def find_files(sources: Path | list[Path], setting: str, reading: Reading = _USUAL_READING) -> list[Path]:
    """The files that these files, folders and globs name: in the order given, each once."""
    named = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not named:
        raise InputError(f"{setting} is an empty list. Name a file, a folder or a glob.", setting)
    found: dict[Path, Path] = {}
    for source in named:
        try:
            paths = _expand(Path(source).expanduser(), setting)
            for path in paths if reading.has_old_defaults else without_side_files(paths, reading.format, setting):
                found.setdefault(path.resolve(), path)
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.", setting) from None
    return list(found.values())


def standard_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    files = _walk(root, lambda name: _is_hidden(name) or name in _NOT_LIBRARY_FOLDERS or name.startswith(_GENERATED))
    sources = [path for path in files if path.suffix == ".py"]
    if not sources:
        raise InputError(
            f"This Python has no source files in {root}. Set data to some text of your own.", "task_args.data"
        )
    return sources


def _expand(source: Path, setting: str) -> list[Path]:
    # Only the part that does not exist as written is a pattern: a folder may well be called "books [en]".
    base = next(path for path in (source, *source.parents) if path.exists())
    pattern = source.relative_to(base)
    if base == source:
        matches = [source]
    elif any(character in str(pattern) for character in "*?["):
        try:
            matches = sorted(base.glob(str(pattern)))
        except ValueError as error:
            raise InputError(f"{source} is not a glob: {error}.", setting) from None
        if not any(_is_hidden(part) for part in pattern.parts):
            matches = [path for path in matches if not any(map(_is_hidden, path.relative_to(base).parts))]
    else:
        names = [path.name for path in base.iterdir()] if base.is_dir() else []
        hint = " Braces are not expanded: use a glob, with * or [0-3]." if "{" in str(pattern) else ""
        raise InputError(f"{source} does not exist.{hint or suggest(pattern.parts[0], names)}", setting)

    files = [file for path in matches for file in (_walk(path, _is_hidden) if path.is_dir() else [path])]
    if not files:
        raise InputError(f"No files are found at {source}. Check the path.", setting)
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is a broken link, a pipe or a device. Data must be in regular files.", setting)
    return files


def _walk(folder: Path, skip: Callable[[str], bool], above: tuple[Path, ...] = ()) -> Iterator[Path]:
    # A link to a folder is followed, unless it leads back up.
    if (real := folder.resolve()) in above:
        return
    for path in sorted(folder.iterdir()):
        if not skip(path.name):
            yield from _walk(path, skip, (*above, real)) if path.is_dir() else [path]


def _is_hidden(name: str) -> bool:
    return is_ignored(name) or name == "__pycache__"
