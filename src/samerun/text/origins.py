"""The file, the line and the text of some tokens of a corpus. The text is decoded from them, so no file is read."""

import re
import struct
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samerun.data.origins import Origin
from samerun.data.places import on_disk
from samerun.text.documents import Notes, Text
from samerun.text.opening import DataFile
from samerun.text.tokenizer import Tokenizer

INDEX = "origins"
"""In the corpus's folder, the file that has a `_Segment` for each record, and for each passage of plain text."""
SEGMENT = struct.Struct("<qIq?I")

_BROKEN_START, _BROKEN_END = re.compile(r"\A\ufffd{1,3}"), re.compile(r"\ufffd{1,3}\Z")
"""What decoding makes of a character whose bytes lie in two chunks."""


class _Segment(NamedTuple):
    start: int
    """In the corpus's tokens."""
    file: int
    line: int
    is_row: bool
    newlines: int


class Origins:
    def __init__(
        self, folder: Path, read: Callable[[int, int], np.ndarray], tokenizer: Tokenizer, files: list[DataFile]
    ) -> None:
        self._index, self._read, self._tokenizer = folder / INDEX, read, tokenizer
        # As plain strings, since a loader's workers get a copy, and a URL's client may not pickle.
        self._files = [(str(file), str(on_disk(file.path)), file.encoding) for file in files]

    def of(self, span: range, document: range, prompt_tokens: int) -> Origin:
        segment, stop = self._segment_at(span.start, document.stop)
        line = segment.line + (self._lines_before(span.start, segment, stop) if segment.newlines else 0)
        text, answer = self._text(span, document), self._text(span[prompt_tokens:], document) if prompt_tokens else None
        return Origin(self._files[segment.file][0], line or None, text, is_row=segment.is_row, answer=answer)

    def _text(self, span: range, document: range) -> str:
        tokens, marks = self._read(span.start, span.stop).tolist(), self._tokenizer.marks
        is_start, is_end = span.start == document.start, span.stop == document.stop
        first, end = is_start and tokens[0] in marks, len(tokens) - (is_end and tokens[-1] in marks)
        text = self._tokenizer.decode(tokens[first:end])
        text = text if is_start else _BROKEN_START.sub("", text)
        return text if is_end else _BROKEN_END.sub("", text)

    def _segment_at(self, token: int, document_end: int) -> tuple[_Segment, int]:
        """With the token before which it ends."""
        count = self._index.stat().st_size // SEGMENT.size
        with self._index.open("rb", buffering=0) as file:

            def segment(number: int) -> _Segment:
                file.seek(number * SEGMENT.size)
                return _Segment(*SEGMENT.unpack(file.read(SEGMENT.size)))

            after = bisect_right(range(count), token, key=lambda number: segment(number).start)
            return segment(after - 1), segment(after).start if after < count else document_end

    def _lines_before(self, token: int, segment: _Segment, stop: int) -> int:
        newlines = self._newlines[self._read(segment.start, stop)]
        if newlines.sum() == segment.newlines:
            return int(newlines[: token - segment.start].sum())
        # This tokenizer drops or adds line breaks, so only the file can tell them.
        lines = _lines_of_tokens(self._tokenizer, *self._files[segment.file][1:], segment.line)
        return int(lines[token - segment.start])

    @cached_property
    def _newlines(self) -> np.ndarray:
        """In each token of the vocabulary."""
        return np.array([self._tokenizer.decode([token]).count("\n") for token in range(self._tokenizer.vocabulary)])


@lru_cache(16)
def _lines_of_tokens(tokenizer: Tokenizer, path: str, encoding: str | None, first_line: int) -> np.ndarray:
    """For each token of the passage that has the end of that line, how many lines further down it starts."""
    file, line = DataFile(Path(path), encoding), 1
    for passage in tokenizer.passages(Text(file.parts(), file.place(1, ""), is_record=False), Notes()):
        if (line := line + passage.text.count("\n")) > first_line:
            break
    starts = [0] * len(passage.before) + [*tokenizer.starts(passage.text)] + [len(passage.text)] * len(passage.after)
    return np.searchsorted([found.start() for found in re.finditer("\n", passage.text)], starts)
