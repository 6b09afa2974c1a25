"""Which files are trained on and which are scored, as `data`, `val_data` and the files' own names say."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from samerun import InputError, Mixture
from samerun.errors import listing
from samerun.text.files import standard_library
from samerun.text.named_splits import NamedSplits, named_splits, refuse_training_files

logger = logging.getLogger("samerun")

Paths = Path | list[Path]
Find = Callable[[Paths, str], list[Path]]


@dataclass(frozen=True)
class DataFiles:
    train: dict[str, list[Path]]
    """By a mixture's source, or else under ""."""
    val: dict[str, list[Path]]
    """By the set's name, or else under ""."""

    @property
    def are_the_same(self) -> bool:
        """That is no accident: `samerun eval` gives the files to score as both."""
        return _resolved(self.train.values()) == _resolved(self.val.values())


def choose_files(
    data: Paths | Mapping[Path, float] | None,
    val_data: Paths | Mapping[str, Paths] | None,
    find: Find,
    *,
    reads_split_names: bool,
    has_val_share: bool,
) -> DataFiles:
    if isinstance(data, Mapping):
        Mixture({str(path): ([None], share) for path, share in data.items()})  # for its errors, before the long work
    sources = {str(path): path for path in data} if isinstance(data, Mapping) else {} if data is None else {"": data}
    val_sets = val_data if isinstance(val_data, Mapping) else {} if val_data is None else {"": val_data}
    val = {name: _find_each(paths, find, "task_args.val_data") for name, paths in val_sets.items()}
    train = {name: _find_each(paths, find, "task_args.data") for name, paths in sources.items()}
    files = DataFiles(
        {name: _joined(found) for name, found in train.items()} or {"": standard_library()},
        {name: _joined(found) for name, found in val.items()},
    )
    if reads_split_names:
        for found in val.values():
            for paths in found:
                refuse_training_files(paths)
        if train and not files.are_the_same:
            scored = _resolved(files.val.values())
            splits = {name: [named_splits(paths, scored) for paths in found] for name, found in train.items()}
            files = _as_named(splits, files.val, has_val_share)
    if not files.are_the_same and (both := _resolved(files.train.values()) & _resolved(files.val.values())):
        raise InputError(
            f"Both data and val_data take in {listing(map(str, sorted(both)), 3)}, so validation would score "
            "text that was trained on. Move the validation files away, or narrow data with a glob.",
            "task_args.val_data",
        )
    return files


def _as_named(sources: Mapping[str, list[NamedSplits]], val: dict[str, list[Path]], has_val_share: bool) -> DataFiles:
    """Validation files are scored if every source has some, and no setting says what else to score."""
    train = {name: _joined(splits.train for splits in found) for name, found in sources.items()}
    every = [splits for found in sources.values() for splits in found]
    if not val and not has_val_share and all(any(splits.val for splits in found) for found in sources.values()):
        val = {"": _joined(splits.val for splits in every)}
        logger.info("Scored, as their names say: %s.", listing(map(str, val[""]), 3))
    if unseen := _joined(splits.val + splits.test for splits in every):
        used = _resolved([*train.values(), *val.values()])
        if left_out := [str(path) for path in unseen if path.resolve() not in used]:
            logger.info("Left out, as their names say that they are not for training: %s.", listing(left_out, 3))
    return DataFiles(train, val)


def _find_each(paths: Paths, find: Find, setting: str) -> list[list[Path]]:
    """The files of each file, folder or glob."""
    named: list[Paths] = [paths] if isinstance(paths, str | os.PathLike) or not paths else [*paths]
    return [find(path, setting) for path in named]


def _joined(lists: Iterable[list[Path]]) -> list[Path]:
    """Each file once."""
    found: dict[Path, Path] = {}
    for paths in lists:
        for path in paths:
            found.setdefault(path.resolve(), path)
    return list(found.values())


def _resolved(lists: Iterable[list[Path]]) -> set[Path]:
    return {path.resolve() for paths in lists for path in paths}
