"""The records in a file of JSON Lines or of JSON, each with its place."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from samerun.errors import InputError
from samerun.text.messages import folded
from samerun.text.opening import DataFile

_WRAPPERS = "data", "records", "examples", "rows", "items", "instances", "samples"
"""The keys under which an object may hold the array of records."""


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears more than once")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates)


def read_json_lines(file: DataFile) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(file.lines(), 1):
        # Files that were joined with `cat` keep their byte order marks.
        if not (line := line.lstrip("\ufeff").rstrip()):
            continue
        try:
            yield f"{file}:{number}", _DECODER.decode(line)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{file}:{number}: the line is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
                "Each line must be one whole JSON object, or a .json file one array of them."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file}:{number}: {error}. Fix or remove the line.") from None


def read_json(file: DataFile, field_names: Collection[str]) -> Iterator[tuple[str, Any]]:
    """`field_names` are the folded keys that a record may have. Many a .json file holds lines."""
    with closing(file.parts()) as parts, suppress(json.JSONDecodeError, RecursionError):
        start = next(parts, "").lstrip()
        if start.startswith("{") and any(folded(key) in field_names for key in json.loads(start.partition("\n")[0])):
            return read_json_lines(file)
    return _streamed(file, field_names)


def _streamed(file: DataFile, field_names: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The file may be larger than memory."""
    import json_stream

    count = 0
    try:
        for value in json_stream.load_many(file.parts(), buffering=1 << 16):
            for record in _records(value, file, field_names):
                count += 1
                yield f"{file}, record {count}", record
    except InputError:
        raise
    except (ValueError, OSError, RecursionError) as error:
        for _ in file.parts():  # the parser hides an error in reading, which this raises again
            pass
        raise InputError(f"{file}, record {count + 1}: the file is not JSON ({error}). Fix it.") from None


def _records(value: Any, file: DataFile, field_names: Collection[str]) -> Iterator[Any]:
    """The items of an array, or of the one that an object wraps. Any other value is a record itself."""
    if not isinstance(value, Mapping):
        yield from map(_loaded, value if _is_array(value) else [value])
        return
    wrapper, others = None, []
    for key, item in value.items():
        if wrapper is None and folded(key) in _WRAPPERS and folded(key) not in field_names and _is_array(item):
            wrapper = key
            yield from map(_loaded, item)
        else:
            others.append((key, _loaded(item)))
    if wrapper is None:
        yield _without_duplicates(others)
    for key, item in others if wrapper else ():
        if folded(key) in field_names or (isinstance(item, list) and any(isinstance(one, dict) for one in item)):
            raise InputError(
                f"{file}: {key!r} lies beside the records in {wrapper!r}, and would not be read. Move it into them, "
                "or remove it."
            )


def _loaded(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _without_duplicates([(key, _loaded(item)) for key, item in value.items()])
    return [_loaded(item) for item in value] if _is_array(value) else value


def _is_array(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)
