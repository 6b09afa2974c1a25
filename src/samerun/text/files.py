"""Which text files are trained on and which are scored, as `data`, `val_data` and the files' own names say."""

import logging
import re
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.config.arguments import bad_argument
from samerun.data import files as data_files
from samerun.data.mixture import Mixture
from samerun.data.places import File
from samerun.errors import InputError, listing
from samerun.paths import without_secrets
from samerun.text.finding import Found, find, is_hidden
from samerun.text.named_splits import NamedSplits, declared_splits, named_splits, refuse_training_files
from samerun.text.records import Reading

logger = logging.getLogger("samerun")

Paths = str | Path | Sequence[str | Path]
"""Files, folders or globs, on a disk or at a URL."""

# Test suites, installed packages, and generated tables that differ between builds or are hardly code.
_NOT_LIBRARY_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_GENERATED = ("encodings", "pydoc_data", "config-", "_sysconfig")


@dataclass(frozen=True)
class DataFiles:
    train: dict[str, list[File]]
    """By a mixture's source, or else under ""."""
    val: dict[str, list[File]]
    """By the set's name, or else under ""."""
    weights: list[float]
    """Of a mixture's sources. Empty if there is no mixture."""

    @property
    def are_the_same(self) -> bool:
        """That is allowed, as `samerun eval` gives the files to score as both."""
        return _resolved(self.train.values()) == _resolved(self.val.values())


def choose_files(
    data: Paths | Mapping[Any, float] | None,
    val_data: Paths | Mapping[str, Paths] | None,
    reading: Reading,
    has_val_share: bool,
) -> DataFiles:
    sources, weights = _mixture(data) if isinstance(data, Mapping) else ({} if data is None else {"": data}, [])
    val_sets = val_data if isinstance(val_data, Mapping) else {} if val_data is None else {"": val_data}
    val = {name: _find_each(paths, reading, "task_args.val_data") for name, paths in val_sets.items()}
    train = {name: _find_each(paths, reading, "task_args.data") for name, paths in sources.items()}
    files = DataFiles(
        {name: _joined(one.files for one in found) for name, found in train.items()} or {"": [*standard_library()]},
        {name: _joined(map(_to_score, found)) for name, found in val.items()},
        weights,
    )
    for one in () if reading.has_old_defaults else (one for found in val.values() for one in found if not one.splits):
        refuse_training_files(one.files)
    if train and not files.are_the_same:
        scored = _resolved(files.val.values())
        splits = {name: [_splits(one, scored, reading) for one in found] for name, found in train.items()}
        files = _as_named(splits, files, has_val_share)
    if not files.are_the_same:
        data_files.refuse_shared_files(_resolved(files.train.values()), _resolved(files.val.values()))
    names = [path.name.lower() for paths in (*files.train.values(), *files.val.values()) for path in paths]
    if reading.token_dtype and reading.format != "tokens" and not any(name.endswith(".bin") for name in names):
        raise bad_argument("token_dtype", "applies only to .bin files. Remove it, or set format to tokens.")
    return files


def standard_library() -> list[Path]:
    def skip(name: str) -> bool:
        return is_hidden(name) or name in _NOT_LIBRARY_FOLDERS or name.startswith(_GENERATED)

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


def _mixture(data: Mapping[Any, float]) -> tuple[dict[str, Paths], list[float]]:
    """Its sources by name, and their weights. The names are stored, so they have no secrets."""
    sources = {without_secrets(str(path)): path for path in data}
    if len(sources) < len(data):
        problem = "has a source twice, or two URLs that differ only in a password, token or key. Give each one once."
        raise bad_argument("data", problem)
    # For its errors, before the long work.
    Mixture({name: ([None], weight) for name, weight in zip(sources, data.values(), strict=True)})
    return sources, [float(weight) for weight in data.values()]


def _find_each(paths: Paths, reading: Reading, setting: str) -> list[Found]:
    if not (named := paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]):
        raise InputError(f"{setting} is an empty list. Name a file, a folder or a glob.", setting)
    return [find(source, reading, setting) for source in named]


def _splits(found: Found, scored: set[File], reading: Reading) -> NamedSplits:
    if not found.splits:
        return NamedSplits(found.files) if reading.has_old_defaults else named_splits(found.files, scored)
    if not (splits := declared_splits(found.splits)).train:
        raise _no_split(found, "train", "task_args.data")
    return splits


def _to_score(found: Found) -> list[File]:
    if len(found.splits) < 2:
        return found.files
    if not (files := declared_splits(found.splits).val):
        raise _no_split(found, "validation", "task_args.val_data")
    return files


def _no_split(found: Found, wanted: str, setting: str) -> InputError:
    ways = listing((f"{name} ({_glob_of(files)})" for name, files in found.splits.items()), 12)
    return InputError(
        f"{found.place} has no split named {wanted}. In {setting}, name the files of one of these: {ways}.", setting
    )


def _glob_of(files: list[File]) -> str:
    globs = dict.fromkeys(str(file.parent / re.sub(r"\d+-of-\d+", "*", file.name)) for file in files)
    return listing(globs, 2)


def _joined(lists: Iterable[list[File]]) -> list[File]:
    """Each file once."""
    found: dict[File, File] = {}
    for paths in lists:
        for path in paths:
            found.setdefault(path.resolve(), path)
    return list(found.values())


def _resolved(lists: Iterable[list[File]]) -> set[File]:
    return {path.resolve() for paths in lists for path in paths}
