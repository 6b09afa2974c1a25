"""A file's bytes, unpacked by xopen, and its text, with \\n for every line end."""

import io
import json
import os
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun import InputError

_PART_CHARACTERS = 1 << 20
# The decoder reads ahead, so its own error could not tell the line. It leaves a surrogate for each bad byte.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


@dataclass(frozen=True)
class DataFile:
    path: Path
    encoding: str | None = None

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def open(self) -> Iterator[Any]:
        from xopen import xopen

        try:
            # By descriptor, so that the content tells the compression: a browser unpacks a .gz and keeps its name.
            with os.fdopen(os.open(self.path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as file:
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

    def parts(self) -> Generator[str]:
        """The text in parts of a bounded size, even if it is all one line."""
        with self._text() as text:
            number = 1
            while part := text.read(_PART_CHARACTERS):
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
