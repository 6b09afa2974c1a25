"""A file's bytes as text: unzipped, decoded by its byte order mark, and with \\n for every line end."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from samerun import InputError

# UTF-32's little-endian mark begins with UTF-16's, so it has to come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ARCHIVES = re.compile(rb"(?P<zip>PK\x03\x04)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<xz>\xfd7zXZ)|(?P<bzip2>BZh\d1AY&SY)")
_PART_CHARACTERS = 1 << 20

# The decoder reads ahead, so its own error cannot tell the line. It leaves a mark that no sound text has.
_UNDECODABLE = "\udcff"
codecs.register_error("samerun.mark", lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, through gzip if it is gzipped, whatever its name says."""
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if zipped else file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the gzip file is damaged or cut short ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None


def read_lines(path: Path) -> Iterator[str]:
    with _open_text(path) as text:
        for number, line in enumerate(text, 1):
            _check(line, path, number)
            yield line


def read_parts(path: Path) -> Iterator[str]:
    """The text in parts of a bounded size, even if it is all one line."""
    with _open_text(path) as text:
        number = 1
        while part := text.read(_PART_CHARACTERS):
            _check(part, path, number)
            number += part.count("\n")
            yield part


@contextmanager
def _open_text(path: Path) -> Iterator[IO[str]]:
    with open_bytes(path) as file:
        head = file.read(16)
        file.seek(0)
        if archive := _ARCHIVES.match(head):
            raise InputError(f"{path} is a {archive.lastgroup} file, and only gzip is read. Unpack it first.")
        encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8-sig")
        with io.TextIOWrapper(file, encoding, errors="samerun.mark") as text:
            yield text


def _check(text: str, path: Path, first_line: int) -> None:
    if "\0" not in text and _UNDECODABLE not in text:
        return
    place = min(place for place in (text.find("\0"), text.find(_UNDECODABLE)) if place >= 0)
    line = first_line + text.count("\n", 0, place)
    cause = (
        "a NUL byte, so this is a binary file, or UTF-16 without a byte order mark"
        if text[place] == "\0"
        else "bytes that are not UTF-8, so the file's encoding is unknown"
    )
    raise InputError(f"{path}:{line}: the line has {cause}. Save the file as UTF-8, or leave it out.")
