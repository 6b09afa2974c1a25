"""The documents in a file: one for plain text, and one a record for .jsonl, .csv and .parquet."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from samerun import InputError
from samerun.errors import listing, missing_extra, suggest
from samerun.tasks.language_model.decoding import open_bytes, read_lines, read_parts

_DELIMITERS = ",;\t|"
_JSON_NAMES = {type(None): "null", dict: "an object", list: "a list", str: "a string", bool: "true or false"}


def file_format(path: Path) -> str:
    """The ending that decides how the file is read, or "" for plain text."""
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    return ending if ending in _READERS else ""


def read_documents(path: Path, text_field: str) -> Iterator[Iterable[str]]:
    """Each document as the parts of its text, since a plain file may be larger than memory."""
    if ending := file_format(path):
        yield from ([text] for text in _READERS[ending](path, text_field))
    else:
        yield read_parts(path)


def _read_jsonl(path: Path, field: str) -> Iterator[str]:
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
            raise InputError(
                f'{place}: the line is {_describe(record)}. Make each line one object: {{"{field}": "..."}}.'
            )
        if field not in record:
            raise _missing_field(f"{place}: the record", "key", field, list(record))
        yield _checked_text(record[field], field, place)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears more than once")
    return record


def _read_csv(path: Path, field: str) -> Iterator[str]:
    rows = _csv_rows(path, field)
    number, header = next(rows, (0, []))
    if not header:
        return
    names = [name.strip() for name in header]
    if field not in names:
        names = [field if name.casefold() == field.casefold() else name for name in names]
    column = _column(names, field, f"{path}:{number}: the header, which must be the first row,")
    for number, row in rows:
        if len(row) != len(header):
            raise InputError(
                f"{path}:{number}: the record has {len(row)} field(s), but the header has {len(header)}. "
                "Put double quotes around text that has a delimiter or a line break in it."
            )
        yield row[column]


def _csv_rows(path: Path, field: str) -> Iterator[tuple[int, list[str]]]:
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
    delimiter = _delimiter(header, field)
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


def _delimiter(header: str, field: str) -> str:
    """The delimiter that makes `field` a column. The header alone decides: text is full of punctuation."""
    for delimiter in _DELIMITERS:
        if field.casefold() in (name.strip().strip('"').casefold() for name in header.split(delimiter)):
            return delimiter
    return max(_DELIMITERS, key=header.count)


def _read_parquet(path: Path, field: str) -> Iterator[str]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("parquet", f"Reading {path}") from None

    with open_bytes(path) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            _column(table.schema_arrow.names, field, f"{path}: the table")
            batches = table.iter_batches(batch_size=256, columns=[field], use_threads=False)
            values = chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
            for number, value in enumerate(values, 1):
                yield _checked_text(value, field, f"{path}, row {number}")
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{path} is not a sound Parquet file ({str(error).strip().rstrip('.')}). Copy it again."
            ) from None


def _column(names: Sequence[str], field: str, subject: str) -> int:
    if field not in names:
        raise _missing_field(subject, "column", field, names)
    if names.count(field) > 1:
        raise InputError(f"{subject} has {names.count(field)} columns named {field!r}. Rename all but one.")
    return names.index(field)


def _missing_field(subject: str, kind: str, field: str, names: Sequence[str]) -> InputError:
    present = f", only {listing(repr(name[:40]) for name in names)}" if names else ""
    return InputError(
        f"{subject} has no {kind} {field!r}{present}.{suggest(field, names)}\n"
        f"Set task_args.text_field to the {kind} that holds the text, or mend the file."
    )


def _checked_text(value: object, field: str, place: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{place}: {field!r} is {_describe(value)}, not text. Mend or remove the record.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{place}: {field!r} has {value[error.start]!a}, which is half of a surrogate pair and no "
            "character. Mend or remove the record."
        ) from None
    return value


def _describe(value: object) -> str:
    return _JSON_NAMES.get(type(value), f"of type {type(value).__name__}")


_READERS: dict[str, Callable[[Path, str], Iterator[str]]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_jsonl,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
