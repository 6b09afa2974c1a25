"""The rows of CSV, TSV, Parquet and Arrow files."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from samerun.errors import InputError, missing_extra
from samerun.text.messages import folded
from samerun.text.opening import DataFile, Place

Row = tuple[int, list[str]]
"""The line that it starts on, and its cells."""
_Table = tuple[Any, Callable[[list[str]], Iterator[Any]]]
"""Its schema, and a function that gives batches of some of its columns."""

_BATCH_ROWS = 256
DELIMITERS = "\t;|,"
"""The comma is last, as a column's name may have one."""
_MOST_TITLE_LINES = 20
_NO_CELLS = re.compile(rf"[{DELIMITERS} \n]*|sep=.\s*", re.IGNORECASE)
"""An empty row, or the line that tells Excel the delimiter."""


def read_csv(file: DataFile, is_tsv: bool, wanted: Collection[str], has_old_defaults: bool) -> Iterator[Row]:
    """The header comes first, and all rows are as wide as it. `wanted` are the columns that may hold the text."""
    if not (found := _header(file, is_tsv, wanted, has_old_defaults)):
        return
    first, dialect = found
    if is_tsv and dialect["delimiter"] == "\t" and _has_literal_quotes(file, first, dialect, has_old_defaults):
        dialect["quoting"] = csv.QUOTE_NONE
    rows = _rows(file, _from(file, first), first, dialect)
    number, cells = next(rows, (first, []))
    header, width = _trimmed([cell.strip() for cell in cells]), None
    yield number, header
    for number, row in rows:
        if not has_old_defaults and _is_header_again(row, header, f"{file}:{number}"):
            continue
        # A trailing delimiter is harmless only if every record has it.
        width = width or len(row)
        if len(row) != width or width < len(header) or any(cell.strip() for cell in row[len(cells) :]):
            other = f"the header has {len(cells)}" if len(row) != len(cells) else f"the first one has {width}"
            raise InputError(
                f"{file}:{number}: the record has {len(row)} field(s), but {other}. "
                "Put double quotes around text that has a delimiter or a line break in it."
            )
        yield number, row[: len(header)]


def _header(file: DataFile, is_tsv: bool, wanted: Collection[str], is_old: bool) -> tuple[int, dict[str, Any]] | None:
    """Its line and its dialect. It is the first line, unless that is a title: a lone cell above several."""
    lines = ((number, line) for number, line in enumerate(file.lines(), 1) if not _NO_CELLS.fullmatch(line))
    first = None
    for number, line in islice(lines, _MOST_TITLE_LINES):
        dialect = _dialect(line, is_tsv)
        cells = _trimmed(next(csv.reader([line[:100_000]], **dialect)))
        is_named = bool(set(map(folded, cells)) & set(map(folded, wanted)))
        if is_named if is_old else len(cells) > 1 or (is_named and not first):
            return number, dialect
        first = first or (number, dialect)
    return first


def _is_header_again(row: list[str], header: list[str], place: str) -> bool:
    """As in files that were joined with `cat`."""
    if any(len(cell) > 200 for cell in row):
        return False
    names, expected = list(map(folded, _trimmed(row))), list(map(folded, header))
    if sorted(names) != sorted(expected):
        return False
    if len(header) == 1:
        raise InputError(
            f"{place}: the line may be a second header or a text. Remove it, or save the records as JSON Lines."
        )
    if names != expected:
        raise InputError(f"{place}: a second header has the columns in another order. Give each table its own file.")
    return True


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty ones at the end."""
    return cells[: max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _dialect(header: str, is_tsv: bool) -> dict[str, Any]:
    """The header alone decides, as text is full of punctuation."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(DELIMITERS)
    with suppress(csv.Error):  # a single column has no delimiter
        found = sniffer.sniff(header[:4096].replace("'", ""), DELIMITERS)
        return {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}
    return {"delimiter": "\t" if is_tsv else ","}


def _has_literal_quotes(file: DataFile, first: int, dialect: dict[str, Any], is_old: bool) -> bool:
    """Whether the quotes in a TSV file are part of the text. Those that a spreadsheet writes enclose a field."""
    widths = {line.count("\t") + 1 for line in _from(file, first) if line.strip()}
    if len(widths) > 1:
        return False
    read: list[str] = []
    joined = []

    def remembered() -> Iterator[str]:
        for line in _from(file, first):
            read.append(line)
            yield line

    try:
        for number, row in _rows(file, remembered(), first, dialect):
            has_bare_quote = any('"' in cell for cell in row) and not any('""' in line for line in read)
            if has_bare_quote or len(row) not in widths:
                return True
            joined += [number] * (len(row) > 1 and any("\n" in cell for cell in row))
            read.clear()
    except InputError:
        return True
    if joined and not is_old:
        raise InputError(
            f"{file}:{joined[0]}: a quoted field goes on over lines that could be records of their own. If it is one "
            "field, set task_args.format to csv. If the quotes are text, save the records as JSON Lines."
        )
    return False


def _from(file: DataFile, first: int) -> Iterator[str]:
    return islice(file.lines(), first - 1, None)


def _rows(file: DataFile, lines: Iterable[str], first: int, dialect: dict[str, Any]) -> Iterator[Row]:
    """Those that are not blank."""
    reader = csv.reader(lines, strict=True, **dialect)
    while True:
        number = first + reader.line_num
        # The limit on a field's length is the whole process's, so it is lifted only while a row is read.
        limit = csv.field_size_limit(2**31 - 1)
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{file}:{number}: the record is not CSV ({error}). "
                'Close each quoted field, and write a quote inside one as "".'
            ) from None
        finally:
            csv.field_size_limit(limit)
        if row is None:
            return
        # A lone "" is how a file of one column writes an empty text.
        if row == [""] or any(cell.strip() for cell in row):
            yield number, row


def read_columns(
    file: DataFile, is_arrow: bool, select: Callable[[list[str]], dict[str, str]], has_old_defaults: bool
) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Gives records as JSON would hold them. `select` picks the columns to read, each with its name in a record."""
    try:
        import pyarrow
    except ImportError:
        raise missing_extra("parquet", f"Reading {file}") from None

    with file.open() as content:
        try:
            schema, batches_of = _open_arrow(content) if is_arrow else _open_parquet(content)
            names = select(schema.names)
            types = {column: schema.field(column).type for column in names}
            for number, row in enumerate((row for batch in batches_of(list(names)) for row in batch.to_pylist()), 1):
                values = (_as_json(row[key], types[key], has_old_defaults) for key in names)
                yield file.place(number, is_row=True), dict(zip(names.values(), values, strict=True))
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
            kind, cause = "Arrow" if is_arrow else "Parquet", str(error).strip().rstrip(".")
            raise InputError(f"{file} is not an intact {kind} file ({cause}). Copy it again.") from None


def _open_parquet(content: Any) -> _Table:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False)
    return table.schema_arrow, lambda columns: table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)


def _open_arrow(content: Any) -> _Table:
    """`datasets` writes Arrow's streams, and pandas and Polars write its files."""
    import pyarrow.ipc

    if content.peek(6).startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(content)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = reader = pyarrow.ipc.open_stream(content)

    def batches_of(columns: list[str]) -> Iterator[Any]:
        for batch in batches:
            batch = batch.select(columns)
            batch.validate(full=True)  # Arrow trusts its offsets, so a damaged one could crash the process
            yield from (batch.slice(start, _BATCH_ROWS) for start in range(0, len(batch), _BATCH_ROWS))

    return reader.schema, batches_of


def _as_json(value: Any, kind: Any, is_old: bool) -> Any:
    kind, extension = getattr(kind, "storage_type", kind), getattr(kind, "extension_name", None)
    if isinstance(value, str) and extension == "arrow.json":  # how `datasets` stores objects whose keys vary
        return value if is_old else json.loads(value)
    if isinstance(value, dict):  # a struct has the keys of all others in its column, as nulls
        return {key: _as_json(item, kind.field(key).type, is_old) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return value if is_old else {key: _as_json(item, kind.item_type, is_old) for key, item in value}
    return [_as_json(item, kind.value_type, is_old) for item in value] if isinstance(value, list) else value
