"""Which format a data file has: the one that is set, or that of its name. Records are never taken for plain text."""

import json
import re
from contextlib import closing, suppress
from itertools import islice, product

from samerun.data.places import location
from samerun.errors import InputError
from samerun.text.fields import KNOWN
from samerun.text.messages import folded
from samerun.text.opening import DataFile, Format, format_by_name
from samerun.text.records import Reading
from samerun.text.tables import DELIMITERS, read_csv

_POINTER = b"version https://git-lfs.github.com/spec/"
_SPREADSHEETS = ".xlsx", ".xlsm", ".xls", ".ods", ".numbers"
_COLUMN_NAME = re.compile(r"\w*(?:[ .:/-]+\w+){0,3}")
_ROWS_TRIED = 4


def format_of(file: DataFile, reading: Reading) -> Format:
    with file.open() as content:
        head = content.read(len(_POINTER))
    if head == _POINTER:
        raise InputError(f"{file} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository.")
    if kind := reading.format or format_by_name(file.path.name):
        return kind
    if file.path.name.lower().endswith(_SPREADSHEETS) and b"\0" in head:
        raise InputError(f"{file} is a spreadsheet. Save it as CSV in UTF-8, or leave it out.")
    if b"{" in head and _starts_with_records(file):
        if ".jl" in map(str.lower, location(file.path).suffixes):  # which is also Julia's extension
            return "jsonl"
        raise _unnamed(file, "JSON Lines", "jsonl")
    if not reading.has_old_defaults and (delimiter := _delimiter_of_table(file)):
        raise _unnamed(file, "a table", "tsv" if delimiter == "\t" else "csv")  # as Excel saves "Unicode Text"
    return "text"


def _unnamed(file: DataFile, content: str, kind: Format) -> InputError:
    return InputError(
        f"{file}:1: the file holds {content}, but its name does not say so. "
        f"Set task_args.format to {kind} to learn its records, or to text to learn it as it is written."
    )


def _starts_with_records(file: DataFile) -> bool:
    """Two lines of JSON objects, or one with text in it. A lone line without, such as a notebook, may be code."""
    with closing(file.parts()) as parts, suppress(ValueError, RecursionError):
        records = [json.loads(line) for line in [*filter(str.strip, next(parts, "").split("\n", 9))][:2]]
        if records and all(isinstance(record, dict) for record in records):
            return len(records) == 2 or bool(records[0].keys() & {"text", "messages", "prompt"})
    return False


def _delimiter_of_table(file: DataFile) -> str | None:
    """If the header, as in CSV, has short names, one of them a field of records, and the next rows are as wide."""
    with closing(file.parts(1024)) as parts:
        start = next(parts, "")
    # Most text has no such line, and is spared the reader, which would hold a whole line of any length.
    for line, delimiter in product(start.split("\n"), DELIMITERS):
        names = [cell.strip(' "') for cell in line.rstrip(delimiter).split(delimiter)]
        if names[1:] and all(map(_COLUMN_NAME.fullmatch, names)) and KNOWN.intersection(map(folded, names)):
            with suppress(InputError):
                rows = [cells for _, cells in islice(read_csv(file, delimiter == "\t", (), False), _ROWS_TRIED)]
                return delimiter if rows[1:] and rows[0] == names else None
    return None
