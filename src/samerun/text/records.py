"""The documents in a file: one for plain text, and one a record for JSON, CSV and Parquet."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from samerun import InputError
from samerun.text.conversion import as_document, has_empty_answer
from samerun.text.documents import Document, Fields, Text
from samerun.text.fields import KNOWN, candidates, check_unique, choose, old_names, standard_names
from samerun.text.formats import Format
from samerun.text.json_files import read_json, read_json_lines
from samerun.text.messages import chat_or_same, describe, folded
from samerun.text.notes import Notes
from samerun.text.opening import DataFile
from samerun.text.parquet_files import read_parquet
from samerun.text.tables import read_table
from samerun.text.token_files import read_tokens

EmptyAnswers = Literal["refuse", "drop", "keep"]
_Placed = tuple[str, dict[str, Any]]
"""A record's place, and its values under their standard names."""


@dataclass(frozen=True)
class Reading:
    """The task's arguments that say how files are read."""

    fields: Fields = ()
    format: Format | None = None
    encoding: str | None = None
    token_dtype: str | None = None
    ignored: Fields = ()
    empty_answers: EmptyAnswers = "refuse"
    has_old_defaults: bool = False
    """Files and records are then read as v0.1 read them, so that its runs go on with the same samples."""


def read_documents(file: DataFile, kind: Format, reading: Reading, notes: Notes) -> Iterator[Document]:
    match kind:
        case "text":
            return iter([Text(file.parts(), str(file), is_record=False)])
        case "tokens":
            return read_tokens(file.path, reading.token_dtype)
        case "json":
            records = _of_json(read_json(file, KNOWN.union(map(folded, reading.fields))), reading)
        case "jsonl":
            records = _of_json(read_json_lines(file), reading)
        case "csv" | "tsv":
            records = _of_table(file, kind == "tsv", reading)
        case "parquet":
            select = partial(_columns, reading=reading, subject=f"{file}: the table", is_csv=False)
            records = read_parquet(file, select, reading.has_old_defaults)
    return _documents(records, reading, notes)


def _documents(records: Iterable[_Placed], reading: Reading, notes: Notes) -> Iterator[Document]:
    is_old = reading.has_old_defaults
    for place, record in records:
        fields = choose(reading.fields, record, f"{place}: the record", "key")
        document = as_document(record, fields, place, is_named=bool(reading.fields), has_old_defaults=is_old)
        if reading.empty_answers == "drop" and has_empty_answer(document):
            notes.add("record(s) have an empty answer, and are dropped as task_args.empty_answers asks", place)
        elif reading.empty_answers == "refuse" and not is_old and has_empty_answer(document):
            raise InputError(
                f"{place}: the record has an empty answer, which would teach the model to say nothing.\n"
                "Set task_args.empty_answers to drop to leave such records out, or to keep to learn them."
            )
        else:
            yield document


def _of_json(values: Iterable[tuple[str, Any]], reading: Reading) -> Iterator[_Placed]:
    for place, record in values:
        if not isinstance(record, dict):
            example = json.dumps(dict.fromkeys(reading.fields or ["text"], "..."), ensure_ascii=False)
            hint = " For one array of records, set task_args.format to json." * place.endswith(":1")
            raise InputError(f"{place}: the record is {describe(record)}. Make each an object: {example}.{hint}")
        names = _names(tuple(record), reading, is_csv=False)
        check_unique(names, reading.fields, f"{place}: the record", "key")
        yield place, {name: value for name, value in zip(names, record.values(), strict=True) if name is not None}


def _of_table(file: DataFile, is_tsv: bool, reading: Reading) -> Iterator[_Placed]:
    rows = read_table(file, is_tsv, candidates(reading.fields), reading.has_old_defaults)
    number, header = next(rows, (0, []))
    try:
        names = _columns(header, reading, f"{file}:{number}: the header", is_csv=True) if header else {}
    except InputError as error:
        raise InputError(f"{error} If that line is not the header, delete what lies above the header.") from None
    for number, row in rows:
        place, cells = f"{file}:{number}", zip(header, row, strict=True)
        record = {names[key]: cell for key, cell in cells if key in names}
        if reading.has_old_defaults:
            yield place, record
        # A row with nothing but metadata, such as one of totals or units, is no record.
        elif any(record.values()) or len(header) == 1:
            yield place, {name: chat_or_same(cell, name, place) for name, cell in record.items()}


def _names(given: tuple[str, ...], reading: Reading, *, is_csv: bool) -> tuple[str | None, ...]:
    names = standard_names(given, reading.fields, reading.ignored)
    if not reading.has_old_defaults:
        return names
    return tuple(new and old for new, old in zip(names, old_names(given, reading.fields, is_csv=is_csv), strict=True))


def _columns(columns: Sequence[str], reading: Reading, subject: str, *, is_csv: bool) -> dict[str, str]:
    """Those that are no metadata, each with its standard name."""
    names = _names(tuple(columns), reading, is_csv=is_csv)
    check_unique(names, reading.fields, subject, "column")
    present = dict.fromkeys(filter(None, names), "")
    if reading.fields or not (present.keys() & {"text", "messages"}):
        choose(reading.fields, present, subject, "column")
    return {
        column: name
        for column, name in zip(columns, names, strict=True)
        if name is not None and (folded(name) in KNOWN or name in reading.fields)
    }
