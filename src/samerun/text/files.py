"""Which text files are trained on and which are scored, as `data`, `val_data` and the files' own names say."""

import logging
import os
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from samerun.config.arguments import bad_argument
from samerun.data import files as data_files
from samerun.data.mixture import Mixture
from samerun.errors import InputError, listing, suggest
from samerun.text.named_splits import NamedSplits, named_splits, refuse_training_files
from samerun.text.records import Reading
from samerun.text.side_files import without_side_files

logger = logging.getLogger("samerun")

Paths = Path | list[Path]

# Test suites, installed packages, and generated tables that differ between builds or are hardly code.
_NOT_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_GENERATED = ("encodings", "pydoc_data", "config-", "_sysconfig")


@dataclass(frozen=True)
class DataFiles:
    train: dict[str, list[Path]]
    """By a mixture's source, or else under ""."""
    val: dict[str, list[Path]]
    """By the set's name, or else under ""."""
    weights: list[float]
    """Of a mixture's sources. Empty if there is no mixture."""

    @property
    def are_the_same(self) -> bool:
        """That is allowed, as `samerun eval` gives the files to score as both."""
        return _resolved(self.train.values()) == _resolved(self.val.values())


def choose_files(
    data: Paths | Mapping[Path, float] | None,
    val_data: Paths | Mapping[str, Paths] | None,
    reading: Reading,
    has_val_share: bool,
) -> DataFiles:
    weights = []
    if isinstance(data, Mapping):
        Mixture({str(path): ([None], weight) for path, weight in data.items()})  # for its errors, before the long work
        weights = [float(weight) for weight in data.values()]
    sources = {str(path): path for path in data} if isinstance(data, Mapping) else {} if data is None else {"": data}
    val_sets = val_data if isinstance(val_data, Mapping) else {} if val_data is None else {"": val_data}
    val = {name: _find_each(paths, reading, "task_args.val_data") for name, paths in val_sets.items()}
    train = {name: _find_each(paths, reading, "task_args.data") for name, paths in sources.items()}
    files = DataFiles(
        {name: _joined(found) for name, found in train.items()} or {"": standard_library()},
        {name: _joined(found) for name, found in val.items()},
        weights,
    )
    if not reading.has_old_defaults:
        for found in val.values():
            for paths in found:
                refuse_training_files(paths)
        if train and not files.are_the_same:
            scored = _resolved(files.val.values())
            splits = {name: [named_splits(paths, scored) for paths in found] for name, found in train.items()}
            files = _as_named(splits, files, has_val_share)
    if not files.are_the_same:
        data_files.refuse_shared_files(_resolved(files.train.values()), _resolved(files.val.values()))
    names = [path.name.lower() for paths in (*files.train.values(), *files.val.values()) for path in paths]
    if reading.token_dtype and reading.format != "tokens" and not any(name.endswith(".bin") for name in names):
        raise bad_argument("token_dtype", "applies only to .bin files. Remove it, or set format to tokens.")
    return files


def standard_library() -> list[Path]:
    def skip(name: str) -> bool:
        return _is_hidden(name) or name in _NOT_LIBRARY_FOLDERS or name.startswith(_GENERATED)

    root = Path(sysconfig.get_path("stdlib"))
    if not (sources := [Path(path) for path in data_files.walk(root, skip) if path.endswith(".py")]):
        raise InputError(
            f"This Python has no source files in {root}. Set data to some text of your own.", "task_args.data"
        )
    return sources


def _as_named(sources: Mapping[str, list[NamedSplits]], files: DataFiles, has_val_share: bool) -> DataFiles:
    """Validation files are scored if every source has some, and no setting says what else to score."""
    train, val = {name: _joined(splits.train for splits in found) for name, found in sources.items()}, files.val
    every = [splits for found in sources.values() for splits in found]
    if not val and not has_val_share and all(any(splits.val for splits in found) for found in sources.values()):
        val = {"": _joined(splits.val for splits in every)}
        logger.info("Scored, as their names say: %s.", listing(map(str, val[""]), 3))
    if unseen := _joined(splits.val + splits.test for splits in every):
        used = _resolved([*train.values(), *val.values()])
        if left_out := [str(path) for path in unseen if path.resolve() not in used]:
            logger.info("Left out, as their names say that they are not for training: %s.", listing(left_out, 3))
    return DataFiles(train, val, files.weights)


def _find_each(paths: Paths, reading: Reading, setting: str) -> list[list[Path]]:
    """The files of each file, folder or glob."""
    if not (named := [paths] if isinstance(paths, str | os.PathLike) else paths):
        raise InputError(f"{setting} is an empty list. Name a file, a folder or a glob.", setting)
    found = []
    for source in named:
        with data_files.reading(source, setting):
            files = _expand(Path(source).expanduser(), setting)
            files = files if reading.has_old_defaults else without_side_files(files, reading.format, setting)
            found.append(_joined([files]))
    return found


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

    files = [
        Path(file) for path in matches for file in (data_files.walk(path, _is_hidden) if path.is_dir() else [path])
    ]
    if not files:
        raise InputError(f"No files are found at {source}. Check the path.", setting)
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is a broken link, a pipe or a device. Data must be in regular files.", setting)
    return files


def _is_hidden(name: str) -> bool:
    return data_files.is_ignored(name) or name == "__pycache__"


def _joined(lists: Iterable[list[Path]]) -> list[Path]:
    """Each file once."""
    found: dict[Path, Path] = {}
    for paths in lists:
        for path in paths:
            found.setdefault(path.resolve(), path)
    return list(found.values())


def _resolved(lists: Iterable[list[Path]]) -> set[Path]:
    return {path.resolve() for paths in lists for path in paths}
