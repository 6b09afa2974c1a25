"""The documents in a file: one for plain text, and one a record for JSON, CSV, Parquet and Arrow."""

import codecs
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from samerun.config.arguments import bad_argument, check_choice
from samerun.data.places import location, on_disk
from samerun.errors import InputError
from samerun.text.conversion import as_document, has_empty_answer
from samerun.text.documents import Document, Fields, Notes, Text, Tokens
from samerun.text.fields import KNOWN, candidates, check_unique, choose, old_names, standard_names
from samerun.text.json_files import read_json, read_json_lines
from samerun.text.messages import chat_or_same, describe, folded
from samerun.text.opening import DataFile, Format, Place
from samerun.text.tables import read_columns, read_csv

TokenDtype = Literal["uint16", "uint32"]
EmptyAnswers = Literal["refuse", "drop", "keep"]
_Placed = tuple[Place, dict[str, Any]]
"""A record's place, and its values under their standard names."""


@dataclass(frozen=True)
class Reading:
    """How files are read. It is part of the token cache's key."""

    fields: Fields = ()
    format: Format | None = None
    encoding: str | None = None
    token_dtype: str | None = None
    ignored: Fields = ()
    empty_answers: EmptyAnswers = "refuse"
    has_old_defaults: bool = False
    """Files and records are then read as v0.1 read them, so that its runs go on with the same samples."""

    def __post_init__(self) -> None:
        check_choice("format", self.format, (None, *get_args(Format)))
        check_choice("token_dtype", self.token_dtype, (None, *get_args(TokenDtype)))
        check_choice("empty_answers", self.empty_answers, get_args(EmptyAnswers))
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            problem = f"is {self.encoding!r}, which Python does not know. Give one such as cp1252."
            raise bad_argument("encoding", problem) from None


def as_fields(text_field: str | list[str] | None) -> Fields:
    fields = () if text_field is None else (text_field,) if isinstance(text_field, str) else tuple(text_field)
    if not isinstance(text_field, str | None) and not len(fields) == len(set(fields)) >= 2:
        problem = f"is {text_field}. Give one name, or two or more: the prompt's, and last the completion's."
        raise bad_argument("text_field", problem)
    return fields


def read_documents(file: DataFile, kind: Format, reading: Reading, notes: Notes) -> Iterator[Document]:
    match kind:
        case "text":
            return iter([Text(file.parts(), file.place(1, ""), is_record=False)])
        case "tokens":
            return _read_tokens(file, reading.token_dtype)
        case "json":
            records = _of_json(read_json(file, KNOWN.union(map(folded, reading.fields))), reading)
        case "jsonl":
            records = _of_json(read_json_lines(file), reading)
        case "csv" | "tsv":
            records = _of_csv(file, kind == "tsv", reading)
        case "parquet" | "arrow":
            select = partial(_columns, reading=reading, subject=f"{file}: the table", is_csv=False)
            records = read_columns(file, kind == "arrow", select, reading.has_old_defaults)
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


def _of_json(values: Iterable[tuple[Place, Any]], reading: Reading) -> Iterator[_Placed]:
    for place, record in values:
        if not isinstance(record, dict):
            example = json.dumps(dict.fromkeys(reading.fields or ["text"], "..."), ensure_ascii=False)
            hint = " For one array of records, set task_args.format to json." * place.endswith(":1")
            raise InputError(f"{place}: the record is {describe(record)}. Make each an object: {example}.{hint}")
        names = _names(keys := tuple(record), reading, is_csv=False)
        if names == keys:  # as in most files, and then no two are the same
            yield place, record
            continue
        check_unique(names, reading.fields, f"{place}: the record", "key")
        yield place, {name: value for name, value in zip(names, record.values(), strict=True) if name is not None}


def _of_csv(file: DataFile, is_tsv: bool, reading: Reading) -> Iterator[_Placed]:
    rows = read_csv(file, is_tsv, candidates(reading.fields), reading.has_old_defaults)
    number, header = next(rows, (0, []))
    try:
        names = _columns(header, reading, f"{file}:{number}: the header", is_csv=True) if header else {}
    except InputError as error:
        raise InputError(f"{error} If that line is not the header, delete what lies above the header.") from None
    for number, row in rows:
        place, cells = file.place(number), zip(header, row, strict=True)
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
    """Those that are not metadata, each with its standard name."""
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


def _read_tokens(file: DataFile, dtype: str | None) -> Iterator[Tokens]:
    """A flat array is one document, and a table has one in each row."""
    path = file.path
    is_npy, copy = ".npy" in map(str.lower, location(path).suffixes), on_disk(path)
    if not (is_npy or dtype):
        raise InputError(f"{path} does not say how wide its tokens are. Set task_args.token_dtype to uint16 or uint32.")
    try:
        values = np.load(copy, mmap_mode="r") if is_npy else np.memmap(copy, np.dtype(dtype).newbyteorder("<"), "r")
    except (ValueError, OSError, EOFError) as error:
        raise InputError(
            f"{path} is not an intact, uncompressed file of tokens ({str(error).split('.')[0]})."
        ) from None
    if values.dtype.kind not in "iu" or values.ndim not in (1, 2) or values.shape[-1] < 2:
        raise InputError(f"{path} holds {values.dtype} of shape {values.shape}. Give whole numbers, flat or in rows.")
    if not is_npy and dtype == "uint16" and len(values) > 64 and values[1:4096:2].max() < 4 < values[:4096].max():
        raise InputError(f"{path}: every second token is all but 0, so they are wider. Set token_dtype to uint32.")
    if values.ndim == 1:
        yield Tokens(values, file.place(0, ""))
    else:
        yield from (Tokens(row, file.place(number, is_row=True)) for number, row in enumerate(values, 1))
