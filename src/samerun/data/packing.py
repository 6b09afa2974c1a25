"""Documents of any length as rows of one length, with almost no padding."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import Dataset

from samerun.data.batches import IGNORED_LABEL
from samerun.errors import InputError

# How many chunks are packed together. It bounds the memory, and more would hardly fill rows better.
_WINDOW = 8192


class Chunk(NamedTuple):
    """Tokens `start` to `start + length` of a document. Their targets lie one token further on."""

    document: int
    start: int
    length: int


@dataclass(frozen=True)
class Packer:
    """Packs documents into rows of `context` tokens, for predicting the next token.

    A row is a dict of three int64 tensors. `tokens` is the input. `targets` has each token's successor in
    its own document, and -100 under padding. `positions` restarts from 0 with each chunk, so token i may
    attend to tokens `i - positions[i]` to i.

    `pack` does it all. For documents that do not fit in memory, call `cut`, `fill` and `row` yourself.
    """

    context: int

    IGNORED: ClassVar[int] = IGNORED_LABEL

    def __post_init__(self) -> None:
        if type(self.context) is not int or self.context < 1:
            raise InputError(f"A Packer's context must be a whole number from 1, but is {self.context!r}.")

    def pack(self, documents: Sequence[Sequence[int] | Tensor | np.ndarray]) -> "PackedRows":
        """A map-style dataset in which each token but a document's first is a target exactly once."""
        lengths = [len(document) for document in documents]
        for number, length in enumerate(lengths):
            if length < 2:
                raise InputError(
                    f"Document {number} has {length} token(s), so there is no next token to predict. "
                    "Give each document a start and an end token, or leave this one out."
                )
        return PackedRows(self, documents, list(self.fill(self.cut(lengths))))

    def cut(self, lengths: Iterable[int]) -> Iterator[Chunk]:
        """Cuts documents of these lengths into chunks that fit a row. No cut depends on another document."""
        for document, length in enumerate(lengths):
            inputs = length - 1
            for start in range(0, inputs, self.context):
                yield Chunk(document, start, min(self.context, inputs - start))

    def fill(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        """Best-fit decreasing: the longest chunk first, each into the fullest row that has room for it."""
        chunks = iter(chunks)
        while window := list(islice(chunks, _WINDOW)):
            rows: list[list[Chunk]] = []
            open_rows: list[tuple[int, int]] = []  # (room, row), sorted
            for chunk in sorted(window, key=lambda chunk: -chunk.length):
                place = bisect_left(open_rows, (chunk.length, 0))
                if place < len(open_rows):
                    room, row = open_rows.pop(place)
                else:
                    room, row = self.context, len(rows)
                    rows.append([])
                rows[row].append(chunk)
                if room > chunk.length:
                    insort(open_rows, (room - chunk.length, row))
            # Back in the documents' order, or an unshuffled run would meet all short chunks last.
            yield from sorted(rows)

    def row(self, chunks: Iterable[tuple[ArrayLike, ArrayLike]]) -> dict[str, Tensor]:
        """Joins chunks, each given as its tokens and their targets, into one padded row."""
        tokens = np.zeros(self.context, np.int64)
        targets = np.full(self.context, self.IGNORED, np.int64)
        positions = np.arange(self.context, dtype=np.int64)
        end = 0
        for chunk_tokens, chunk_targets in chunks:
            chunk_tokens = np.asarray(chunk_tokens)
            start, end = end, end + len(chunk_tokens)
            tokens[start:end] = chunk_tokens
            targets[start:end] = chunk_targets
            # Padding counts from 0 too, as a document of its own: attention needs a key for every query.
            positions[end:] -= end - start
        return {
            "tokens": torch.from_numpy(tokens),
            "targets": torch.from_numpy(targets),
            "positions": torch.from_numpy(positions),
        }


@dataclass(frozen=True, eq=False, repr=False)
class PackedRows(Dataset[dict[str, Tensor]]):
    """The rows of `Packer.pack`. It refers to the documents and does not copy them."""

    packer: Packer
    documents: Sequence[Sequence[int] | Tensor | np.ndarray]
    rows: list[list[Chunk]]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        spans = (
            np.asarray(self.documents[document][start : start + length + 1])
            for document, start, length in self.rows[index]
        )
        return self.packer.row((span[:-1], span[1:]) for span in spans)
