"""Tells the data in a folder from what lies beside it: a README, the script that made it, and that script's log."""

import logging
import os
import re
from collections import defaultdict
from pathlib import PurePath
from typing import Literal

from samerun.data.places import File, location, size_of
from samerun.errors import InputError, listing
from samerun.text.opening import COMPRESSION, Format, format_by_name

logger = logging.getLogger("samerun")

_Kind = Literal["records", "text", "code", "about", "log"]

_ABOUT = re.compile(
    r"(read_?me([-_.][a-z]{2}([-_][a-z]{2})?)?|licen[cs]e(-\w+)?|copying|notice|changelog|citation|requirements"
    r"|data_?(set_?)?card|(md5|sha\d+)sums)(\.(md|txt|rst|cff))?"
)
_OF_DATASETS = "dataset_info.json", "dataset_infos.json", "dataset_dict.json"
_LOG = re.compile(r"(.*[-_.])?log\.txt|.*\.(log(\.\d+)?|err)|(nohup|slurm-[\d_]+)\.out")
_CODE = re.compile(
    r".*\.(py|pyi|ipynb|sh|bash|zsh|bat|ps1|sbatch|slurm|r|pl|rb|js|ts|sql|c|h|cc|cpp|hpp|cu|rs|go|java"
    r"|ya?ml|toml|ini|cfg|conf|env|lock)|makefile|dockerfile|cmakelists\.txt"
)


def without_side_files(paths: list[File], given: Format | None, setting: str) -> list[File]:
    """Of the files that one folder or glob holds. If all are of one kind, they are the data."""
    by_kind: dict[_Kind, list[File]] = defaultdict(list)
    for path in paths:
        by_kind[_kind(path, given)].append(path)
    if len(by_kind) == 1:
        return paths
    kept = set(_data(by_kind, setting))
    if left_out := [str(path) for path in paths if path not in kept]:
        logger.info("Left out, as they are not data: %s. To learn one, name it in %s.", listing(left_out, 3), setting)
    return [path for path in paths if path in kept]


def _data(by_kind: dict[_Kind, list[File]], setting: str) -> list[File]:
    records, text, code, about = (by_kind[kind] for kind in ("records", "text", "code", "about"))
    if records and text:
        raise _unclear(text, "plain text", records, "records", setting)
    data = records or text
    has_more_code = len(code) > len(data), _size(code) > _size(data)
    is_code = all(has_more_code) and not records
    if any(has_more_code) and not is_code:
        raise _unclear(code, "code", data, "records" if records else "text", setting)
    if is_code or all(".md" in location(path).suffixes for path in data):
        # A README further down is a page of such a corpus. The one at the top is about it.
        top = PurePath(os.path.commonpath([location(path) for paths in by_kind.values() for path in paths]))
        data = data + (code if is_code else []) + [path for path in about if location(path).parent != top]
    return data or about


def _kind(path: File, given: Format | None) -> _Kind:
    name = re.sub(f"{COMPRESSION}$", "", path.name.lower())
    if name in _OF_DATASETS:
        return "log"
    if format_by_name(name) or name.endswith(".jl"):
        return "code" if given == "text" else "records"
    if _ABOUT.fullmatch(name):
        return "about"
    if _LOG.fullmatch(name):
        return "log"
    if _CODE.fullmatch(name):
        return "code"
    return "text" if given in (None, "text") else "records"


def _size(paths: list[File]) -> int:
    return sum(map(size_of, paths))


def _unclear(doubtful: list[File], what: str, others: list[File], other_kind: str, setting: str) -> InputError:
    globs = [path.parent / f"*{end}" if (end := location(path).suffix) else path for path in (others[0], doubtful[0])]
    return InputError(
        f"There is {what} among the {other_kind}, and it is unclear whether to learn it: "
        f"{listing(map(str, doubtful), 3)}.\nName what is data, with a glob such as {globs[0]}, or with a list such "
        f"as [{globs[0]}, {globs[1]}].",
        setting,
    )
