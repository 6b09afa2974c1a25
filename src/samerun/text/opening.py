"""A data file's extension, its bytes, decompressed by xopen, and its text, with \\n for every line end."""

import io
import json
import os
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, cast

from samerun.data.places import File, on_disk
from samerun.errors import InputError

Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "arrow", "text", "tokens"]

COMPRESSION = r"\.(?:gz|bz2|xz|zst)"
AFTER_EXTENSION = r"(?:[-_.]\d+(?:-of-\d+)?|\.txt)?"
"""A shard's number, as in data.jsonl-00001-of-00008, or the .txt that an editor adds."""
_EXTENSION = re.compile(
    rf"\.(?:(?P<records>jsonl|ndjson|json|csv|tsv|parquet|arrow){AFTER_EXTENSION}|(?P<tokens>npy|bin))(?:{COMPRESSION})?$"
)
_PART_CHARACTERS = 1 << 20
# The decoder reads ahead, so its own error could not tell the line. It leaves a surrogate for each bad byte.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Place(str):
    """Where a document starts: the words for a message, with the numbers for the token cache."""

    __slots__ = "file", "is_row", "line"
    file: int
    line: int
    """From 1, or 0 in a file that has neither lines nor rows."""
    is_row: bool


@dataclass(frozen=True)
class DataFile:
    path: File
    encoding: str | None = None
    number: int = 0
    """Among the files of its corpus."""

    def __str__(self) -> str:
        return str(self.path)

    def place(self, line: int, words: str | None = None, is_row: bool = False) -> Place:
        """`words` follow the file's name. By default they give the line or the row."""
        if words is None:
            words = f", row {line}" if is_row else f":{line}"
        place = Place(str(self.path) + words)
        place.file, place.line, place.is_row = self.number, line, is_row
        return place

    @contextmanager
    def open(self) -> Iterator[Any]:
        from xopen import xopen

        try:
            # By descriptor, so that the content tells the compression: browsers decompress a .gz and keep its name.
            with os.fdopen(os.open(on_disk(self.path), os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as file:
                yield file
        except (InputError, MemoryError):
            raise
        except Exception as error:  # each compression has errors of its own
            cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({str(error).rstrip('.')})"
            raise InputError(f"{self} cannot be read: {cause}.") from None

    def lines(self) -> Generator[str]:
        with self._text() as text:
            for number, line in enumerate(text, 1):
                yield self._checked(line, number)

    def parts(self, size: int | None = None) -> Generator[str]:
        """The text in parts of a bounded size, even if it is all one line."""
        with self._text() as text:
            number = 1
            while part := text.read(size or _PART_CHARACTERS):
                yield self._checked(part, number)
                number += part.count("\n")

    @contextmanager
    def _text(self) -> Iterator[io.TextIOWrapper]:
        with self.open() as file:
            yield io.TextIOWrapper(file, self.encoding or json.detect_encoding(file.peek(4)[:4]), "surrogateescape")

    def _checked(self, text: str, first_line: int) -> str:
        if ("\0" not in text and text.isascii()) or not (bad := _NOT_TEXT.search(text)):
            return text
        line = first_line + text.count("\n", 0, bad.start())
        if bad[0] == "\0":
            raise InputError(f"{self}:{line}: the line has a NUL byte, so this is no text file. Leave it out.")
        raise InputError(
            f"{self}:{line}: the line has bytes that are not {self.encoding or 'UTF-8'}. "
            "Save it as UTF-8. Or, if all the files share an encoding, such as cp1252, set task_args.encoding."
        )


def format_by_name(name: str) -> Format | None:
    """None for plain text."""
    if not (extension := _EXTENSION.search(name.lower())):
        return None
    return cast(Format, "tokens" if extension["tokens"] else extension["records"].replace("ndjson", "jsonl"))
