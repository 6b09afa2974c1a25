"""Training, validation and test files that a folder or a glob holds together, told apart by their names."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from samerun.data.files import SPLIT_WORDS
from samerun.data.places import File, location
from samerun.errors import InputError, listing
from samerun.text.opening import AFTER_EXTENSION, COMPRESSION

_SPLITS = SPLIT_WORDS | {"evaluation": "val"}
# A source file such as train.py or test_loader.py belongs to no split.
_DATA_EXTENSION = re.compile(
    rf"(\.(jsonl|ndjson|jl|json|csv|tsv|parquet|arrow|npy|bin|txt|text|raw|tokens){AFTER_EXTENSION}|^[^.]*)({COMPRESSION})?$"
)
_NUMBERED = re.compile(r"([a-z]+)([-_.]?\d+(-of-\d+)?)*")


@dataclass
class NamedSplits:
    train: list[File] = field(default_factory=list)
    val: list[File] = field(default_factory=list)
    test: list[File] = field(default_factory=list)


def named_splits(files: list[File], scored: Collection[File] = ()) -> NamedSplits:
    """Of one folder's or glob's files. Without splits, all train. `scored` are the resolved files of `val_data`."""
    splits, others, plainly_named = _sort(files)
    unseen = splits.val + splits.test
    if not unseen or len(files) in (len(splits.val), len(splits.test)):
        return NamedSplits(files)
    if splits.train and not others:
        return splits
    is_mostly_splits = bool(splits.train) and 2 * len(others) <= len(files)
    is_mostly_data = 2 * sum(bool(_stem(path)) for path in files) >= len(files)
    has_sure_sign = is_mostly_splits or (is_mostly_data and not plainly_named.isdisjoint(unseen))
    if not has_sure_sign or all(path.resolve() in scored for path in unseen):
        return NamedSplits(files)
    raise InputError(
        f"data takes in {listing(map(str, unseen), 3)}, which by name is for validation or testing, and it is unclear "
        f"what to train on{f': there is also {listing(map(str, others), 3)}' if others else ''}.\n"
        "List the files to train on in data, or give a glob for each kind. Name any to score in val_data.",
        "task_args.data",
    )


def declared_splits(splits: Mapping[str, list[File]]) -> NamedSplits:
    """From the names that a data set gives its splits. Any that is neither learned nor scored counts as a test."""
    found = NamedSplits()
    for name, files in splits.items():
        getattr(found, _SPLITS.get(name.lower(), "test")).extend(files)
    # A lone split with a name of its own, such as "full" or "train_sft", is the data.
    if len(splits) == 1 and all(_SPLITS.get(word, "train") == "train" for word in re.findall("[a-z]+", name.lower())):
        return NamedSplits(found.train + found.test)
    return found


def has_data_extension(path: File) -> bool:
    return "." in path.name and bool(_stem(path))


def refuse_training_files(files: list[File]) -> None:
    """Among those that one folder or glob of `val_data` holds."""
    splits, others, _ = _sort(files)
    if splits.train and (unseen := splits.val + splits.test) and not others:
        raise InputError(
            f"val_data takes in {listing(map(str, splits.train), 3)}, which by name is for training. "
            f"Name only what to score, such as {unseen[0]}.",
            "task_args.val_data",
        )


def _sort(files: list[File]) -> tuple[NamedSplits, list[File], set[File]]:
    """The files by split, those of none, and those named by a split's word alone, unlike "the-test-of-time.txt"."""
    splits, others, plainly_named = NamedSplits(), list[File](), set[File]()
    root = os.path.commonpath([location(path).parent for path in files]) if files else ""
    for path in files:
        folders, stem = location(path).relative_to(root).parts[:-1], _stem(path)
        bare = [match[1] for name in (*folders, stem) if (match := _NUMBERED.fullmatch(name.lower()))]
        plain = [_SPLITS[word] for word in bare if word in _SPLITS]
        found = set(plain[:1]) or {_SPLITS[word] for word in re.findall("[a-z]+", stem) if word in _SPLITS}
        (getattr(splits, found.pop()) if len(found) == 1 else others).append(path)
        if plain:
            plainly_named.add(path)
    return splits, others, plainly_named


def _stem(path: File) -> str:
    """A data file's name without its extensions. Empty for any other file."""
    name = path.name.lower()
    extension = _DATA_EXTENSION.search(name)
    return "" if not extension else name[: extension.start()] or name.partition(".")[0]
