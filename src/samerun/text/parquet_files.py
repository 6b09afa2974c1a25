"""The rows of a Parquet file, as the records that JSON would hold."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from samerun import InputError
from samerun.errors import missing_extra
from samerun.text.opening import DataFile


def read_parquet(
    file: DataFile, select: Callable[[list[str]], dict[str, str]], has_old_defaults: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    """`select` is given all the columns, and returns those to read, each with its name in a record."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("parquet", f"Reading {file}") from None

    with file.open() as content:
        try:
            table = pyarrow.parquet.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False)
            names = select(table.schema_arrow.names)
            types = {column: table.schema_arrow.field(column).type for column in names}
            batches = table.iter_batches(batch_size=256, columns=list(names), use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                values = (_as_json(row[key], types[key], has_old_defaults) for key in names)
                yield f"{file}, row {number}", dict(zip(names.values(), values, strict=True))
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
            raise InputError(
                f"{file} is not an intact Parquet file ({str(error).strip().rstrip('.')}). Copy it again."
            ) from None


def _as_json(value: Any, kind: Any, is_old: bool) -> Any:
    kind, extension = getattr(kind, "storage_type", kind), getattr(kind, "extension_name", None)
    if isinstance(value, str) and extension == "arrow.json":  # how `datasets` stores objects whose keys vary
        return value if is_old else json.loads(value)
    if isinstance(value, dict):  # a struct has the keys of all others in its column, as nulls
        return {key: _as_json(item, kind.field(key).type, is_old) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return value if is_old else {key: _as_json(item, kind.item_type, is_old) for key, item in value}
    return [_as_json(item, kind.value_type, is_old) for item in value] if isinstance(value, list) else value
