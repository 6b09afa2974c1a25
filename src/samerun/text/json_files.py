"""The records in a file of JSON Lines or of JSON, each with its place."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from samerun.errors import InputError
from samerun.text.messages import folded
from samerun.text.opening import DataFile, Place

_WRAPPERS = "data", "records", "examples", "rows", "items", "instances", "samples"
"""The keys under which an object may hold the array of records."""
_SCALARS = str, int, float
_TO_THE_END_OF_A_LINE_WITH_A_BRACE = re.compile(r"(?=.)([^{]*)[^\n]*", re.DOTALL)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears more than once")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates)


def read_json_lines(file: DataFile) -> Iterator[tuple[Place, Any]]:
    for number, line in enumerate(file.lines(), 1):
        # Files that were joined with `cat` keep their byte order marks.
        if not (line := line.lstrip("\ufeff").rstrip()):
            continue
        try:
            yield file.place(number), _DECODER.decode(line)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{file}:{number}: the line is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
                "Each line must be one whole JSON object, or a .json file one array of them."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file}:{number}: {error}. Fix or remove the line.") from None


def read_json(file: DataFile, field_names: Collection[str]) -> Iterator[tuple[Place, Any]]:
    """`field_names` are the folded keys that a record may have. Many a .json file holds lines."""
    with closing(file.parts()) as parts, suppress(json.JSONDecodeError, RecursionError):
        start = next(parts, "").lstrip()
        if start.startswith("{") and any(folded(key) in field_names for key in json.loads(start.partition("\n")[0])):
            return read_json_lines(file)
    return _streamed(file, field_names)


def _streamed(file: DataFile, field_names: Collection[str]) -> Iterator[tuple[Place, Any]]:
    """The file may be larger than memory."""
    import json_stream

    count, text = 0, _LineCounter(file)
    try:
        for value in json_stream.load_many(text, buffering=1 << 16):
            for line, record in _records(value, text, file, field_names):
                count += 1
                yield file.place(line or count, f", record {count}", is_row=not line), record
    except InputError:
        raise
    except (ValueError, OSError, RecursionError) as error:
        for _ in file.parts():  # the parser hides an error in reading, which this raises again
            pass
        raise InputError(f"{file}, record {count + 1}: the file is not JSON ({error}). Fix it.") from None


class _LineCounter:
    """The parser tells no positions. So it gets the text in pieces whose opening braces all lie on one line."""

    def __init__(self, file: DataFile) -> None:
        self._file = file
        self.line = 0
        """Of the brace that the parser has met last. It stays 0 if the file is all one line."""

    def __iter__(self) -> Iterator[str]:
        line, has_lines = 1, False
        for part in self._file.parts():
            has_lines = has_lines or "\n" in part.rstrip()
            for piece in _TO_THE_END_OF_A_LINE_WITH_A_BRACE.finditer(part):
                line += piece[1].count("\n")
                self.line = line * has_lines
                yield piece[0]


def _records(value: Any, text: _LineCounter, file: DataFile, field_names: Collection[str]) -> Iterator[tuple[int, Any]]:
    """The items of an array, or of the one that an object wraps, each after its line. Any other value is a record."""
    if not isinstance(value, Mapping):
        yield from ((text.line, _loaded(item)) for item in (value if _is_array(value) else [value]))
        return
    wrapper, others, line = None, [], text.line
    for key, item in value.items():
        if wrapper is None and folded(key) in _WRAPPERS and folded(key) not in field_names and _is_array(item):
            wrapper = key
            yield from ((text.line, _loaded(record)) for record in item)
        else:
            others.append((key, _loaded(item)))
    if wrapper is None:
        yield line, _without_duplicates(others)
    for key, item in others if wrapper else ():
        if folded(key) in field_names or (isinstance(item, list) and any(isinstance(one, dict) for one in item)):
            raise InputError(
                f"{file}: {key!r} lies beside the records in {wrapper!r}, and would not be read. Move it into them, "
                "or remove it."
            )


def _loaded(value: Any) -> Any:
    if isinstance(value, _SCALARS):  # most values are, and the checks for abstract classes are slow
        return value
    if isinstance(value, Mapping):
        return _without_duplicates([(key, _loaded(item)) for key, item in value.items()])
    return [_loaded(item) for item in value] if _is_array(value) else value


def _is_array(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)
