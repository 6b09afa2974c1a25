"""Text for the terminal: streams that never raise, and tables."""

import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TextIO, cast

from rich.console import Console
from rich.table import Column, Table


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):
            try:
                self._stream.write(text)
            except UnicodeEncodeError as error:
                encoding = getattr(self._stream, "encoding", None) or error.encoding
                self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def forgiving(stream: TextIO) -> TextIO:
    """Printing must not end a run, whatever has become of the terminal, the pipe or the disk behind it."""
    return stream and cast(TextIO, _Forgiving(stream))  # Python has None for a stream that was closed at the start


def table(widths: Sequence[int], rows: Iterable[Sequence[str]]) -> list[str]:
    """The lines. A column is at least as wide as its width says, and a negative one is aligned to the left."""
    columns = [Column(min_width=abs(w), justify="left" if w < 0 else "right", no_wrap=True) for w in widths]
    grid, text = Table.grid(*columns, padding=0), io.StringIO()
    for row in rows:
        grid.add_row(*row)
    Console(file=text, width=10_000, color_system=None, markup=False, emoji=False, force_jupyter=False).print(grid)
    return [line.rstrip() for line in text.getvalue().splitlines()]
