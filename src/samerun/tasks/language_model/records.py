"""The documents in a file: one for plain text, and one a record for .jsonl, .csv and .parquet."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from samerun import InputError
from samerun.errors import missing_extra
from samerun.tasks.language_model.decoding import open_bytes, read_lines, read_parts
from samerun.tasks.language_model.documents import Document, Fields, as_document, candidates, choose, describe

_DELIMITERS = ",;\t|"


def file_format(path: Path) -> str:
    """The ending that decides how the file is read, or "" for plain text."""
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    return ending if ending in _READERS else ""


def read_documents(path: Path, fields: Fields) -> Iterator[Document]:
    if ending := file_format(path):
        yield from _READERS[ending](path, fields)
    else:
        yield read_parts(path)


def _read_jsonl(path: Path, fields: Fields) -> Iterator[Document]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates)
    for number, line in enumerate(read_lines(path), 1):
        # Files that were joined with `cat` keep their byte order marks.
        line = line.lstrip("\ufeff").rstrip()
        if not line:
            continue
        place = f"{path}:{number}"
        try:
            record = decoder.decode(line)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{place}: the line is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
                "Each line must be one whole JSON object."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place}: {error}. Mend or remove the line.") from None
        if not isinstance(record, dict):
            example = json.dumps(dict.fromkeys(fields or ["text"], "..."), ensure_ascii=False)
            raise InputError(f"{place}: the line is {describe(record)}. Make each line one object: {example}.")
        yield as_document(record, choose(fields, record, f"{place}: the record", "key"), place)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears more than once")
    return record


def _read_csv(path: Path, fields: Fields) -> Iterator[Document]:
    rows = _csv_rows(path, fields)
    number, header = next(rows, (0, []))
    if not header:
        return
    names = [name.strip() for name in header]
    for field in candidates(fields):
        if field not in names:
            names = [field if name.casefold() == field.casefold() else name for name in names]
    columns = _columns(names, fields, f"{path}:{number}: the header, which must be the first row,")
    for number, row in rows:
        if len(row) != len(header):
            raise InputError(
                f"{path}:{number}: the record has {len(row)} field(s), but the header has {len(header)}. "
                "Put double quotes around text that has a delimiter or a line break in it."
            )
        yield as_document(dict(zip(names, row, strict=True)), columns, f"{path}:{number}")


def _csv_rows(path: Path, fields: Fields) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line that it starts on."""
    lines = read_lines(path)
    skipped = 0
    for header in lines:
        # Spreadsheets write an empty row as bare delimiters, and may name the delimiter in a first line.
        if header.strip(_DELIMITERS + " \n") and header.strip()[:-1].lower() != "sep=":
            break
        skipped += 1
    else:
        return
    delimiter = _delimiter(header, fields)
    # A text may start with a space. Only a header like "id, text" shows that the spaces are mere layout.
    spaced = 0 < header.count(f"{delimiter} ") == header.count(delimiter)
    reader = csv.reader(chain([header], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        number = skipped + reader.line_num + 1
        # The limit on a field's length is the whole process's, so it is lifted only while a row is read.
        limit = csv.field_size_limit(2**31 - 1)
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{path}:{number}: the record is not CSV ({error}). "
                'Close each quoted field, and write a quote inside one as "".'
            ) from None
        finally:
            csv.field_size_limit(limit)
        if row is None:
            return
        # A lone "" is how a file of one column writes an empty text.
        if row == [""] or any(cell.strip() for cell in row):
            yield number, row


def _delimiter(header: str, fields: Fields) -> str:
    """The delimiter that makes a column of a field. The header alone decides: text is full of punctuation."""
    wanted = {field.casefold() for field in candidates(fields)}
    for delimiter in _DELIMITERS:
        if wanted & {name.strip().strip('"').casefold() for name in header.split(delimiter)}:
            return delimiter
    return max(_DELIMITERS, key=header.count)


def _read_parquet(path: Path, fields: Fields) -> Iterator[Document]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("parquet", f"Reading {path}") from None

    with open_bytes(path) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            columns = _columns(table.schema_arrow.names, fields, f"{path}: the table")
            batches = table.iter_batches(batch_size=256, columns=list(columns), use_threads=False)
            for number, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield as_document(record, columns, f"{path}, row {number}")
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{path} is not a sound Parquet file ({str(error).strip().rstrip('.')}). Copy it again."
            ) from None


def _columns(names: Sequence[str], fields: Fields, subject: str) -> Fields:
    columns = choose(fields, names, subject, "column")
    for column in columns:
        if names.count(column) > 1:
            raise InputError(f"{subject} has {names.count(column)} columns named {column!r}. Rename all but one.")
    return columns


_READERS: dict[str, Callable[[Path, Fields], Iterator[Document]]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_jsonl,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
