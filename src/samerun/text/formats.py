"""Which format a file has."""

import json
import re
from contextlib import closing, suppress
from typing import Literal, cast

from samerun import InputError
from samerun.text.opening import DataFile

Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "text", "tokens"]

_ENDING = re.compile(
    r"\.(?:(?P<records>jsonl|ndjson|json|csv|tsv|parquet)(?:[-_.]\d+(?:-of-\d+)?|\.txt)?|(?P<tokens>npy|bin))"
    r"(?:\.(?:gz|bz2|xz|zst))?$"
)
_POINTER = b"version https://git-lfs.github.com/spec/"


def format_by_name(name: str) -> Format | None:
    """None for plain text."""
    if not (ending := _ENDING.search(name.lower())):
        return None
    return cast(Format, "tokens" if ending["tokens"] else ending["records"].replace("ndjson", "jsonl"))


def format_of(file: DataFile, given: Format | None) -> Format:
    with file.open() as content:
        head = content.read(len(_POINTER))
    if head == _POINTER:
        raise InputError(f"{file} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository.")
    if kind := given or format_by_name(file.path.name):
        return kind
    if b"{" in head and _starts_with_records(file):
        if ".jl" in map(str.lower, file.path.suffixes):  # which is also Julia's ending
            return "jsonl"
        raise InputError(
            f"{file}:1: the file holds JSON Lines, but its name does not say so. "
            "Set task_args.format to jsonl to learn its records, or to text to learn it as it is written."
        )
    return "text"


def _starts_with_records(file: DataFile) -> bool:
    """Two lines of JSON objects, or one with text in it. A lone line without, such as a notebook, may be code."""
    with closing(file.parts()) as parts, suppress(ValueError, RecursionError):
        records = [json.loads(line) for line in [*filter(str.strip, next(parts, "").split("\n", 9))][:2]]
        if records and all(isinstance(record, dict) for record in records):
            return len(records) == 2 or bool(records[0].keys() & {"text", "messages", "prompt"})
    return False
