"""Documents to tokens, in batches that keep all cores busy and that do not grow with the corpus."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from samerun.text.corpus import Kind
from samerun.text.documents import Document, Notes, Pair, Text, Tokens
from samerun.text.opening import Place
from samerun.text.tokenizer import Encoded, Passage, Tokenizer

_CHARACTERS_PER_CORE = 1 << 18
_PASSAGE_OVERHEAD = 64
"""A passage counts as this many characters longer, so that a batch of empty ones is bounded too."""


class Segment(NamedTuple):
    """Some or all of a document's tokens."""

    tokens: np.ndarray
    learned: np.ndarray | None
    source: Document
    part: int
    """Its document's number. A pair counts as two documents."""
    characters: int
    newlines: int = 0
    """Counted only in plain text, where a row may start on any line."""

    @property
    def kind(self) -> Kind:
        if isinstance(self.source, Text):
            return Kind.TEXT if self.source.is_record else Kind.FILE
        return Kind.FILE if isinstance(self.source, Tokens) else Kind.PROMPTED

    @property
    def place(self) -> Place:
        return (self.source.chosen if isinstance(self.source, Pair) else self.source).place

    def cut(self, length: int) -> "Segment":
        learned = None if self.learned is None else self.learned[:length]
        return self._replace(tokens=self.tokens[:length], learned=learned)


_Job = tuple[Passage | np.ndarray, Document, int]


def encode(documents: Iterable[Document], tokenizer: Tokenizer, notes: Notes) -> Iterator[Segment]:
    """One batch is read, and the last one written, while the tokenizer works on another."""
    with ThreadPoolExecutor(1) as thread:
        waiting: list[tuple[list[_Job], Future[list[Encoded]]]] = []
        for batch in _batches(_jobs(documents, tokenizer, notes), tokenizer.cores):
            passages = [work for work, *_ in batch if isinstance(work, Passage)]
            waiting.append((batch, thread.submit(tokenizer.encode, passages)))
            if len(waiting) > 1:
                yield from _segments(*waiting.pop(0))
        for batch, future in waiting:
            yield from _segments(batch, future)


def _jobs(documents: Iterable[Document], tokenizer: Tokenizer, notes: Notes) -> Iterator[_Job]:
    parts = (
        (source, part)
        for source in documents
        for part in ((source.chosen, source.rejected) if isinstance(source, Pair) else (source,))
    )
    for number, (source, part) in enumerate(parts):
        works = part.parts(tokenizer.vocabulary) if isinstance(part, Tokens) else tokenizer.passages(part, notes)
        yield from ((work, source, number) for work in works)


def _batches(jobs: Iterable[_Job], cores: int) -> Iterator[list[_Job]]:
    batch, size = [], 0
    for job in jobs:
        batch.append(job)
        work = job[0]
        size += min(len(work.text if isinstance(work, Passage) else work) + _PASSAGE_OVERHEAD, _CHARACTERS_PER_CORE)
        if size >= cores * _CHARACTERS_PER_CORE:
            yield batch
            batch, size = [], 0
    yield batch


def _segments(batch: list[_Job], future: Future[list[Encoded]]) -> Iterator[Segment]:
    encoded = iter(future.result())
    for work, source, part in batch:
        if isinstance(work, Passage):
            newlines = _newlines(work.text) if isinstance(source, Text) and not source.is_record else 0
            yield Segment(*next(encoded), source, part, len(work.text), newlines)
        else:
            yield Segment(work, None, source, part, work.nbytes)


def _newlines(text: str) -> int:
    """`str.count` takes three times as long, which shows beside a tokenizer of bytes."""
    return int(np.count_nonzero(np.frombuffer(text.encode(), np.uint8) == ord("\n")))
