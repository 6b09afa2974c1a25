"""Text to tokens. The cache and the rows know a tokenizer only by the `Tokenizer` protocol."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np


class Tokenizer(Protocol):
    @property
    def identity(self) -> str:
        """Part of the cache's key: it must change whenever the tokens of some text would."""

    @property
    def vocabulary(self) -> int: ...

    def encode(self, document: Iterable[str]) -> Iterator[np.ndarray]:
        """The tokens of a document that arrives in parts, with whatever marks its start and end."""


class ByteTokenizer:
    """UTF-8 bytes, between two boundary tokens: so the first byte and the end are both predicted."""

    identity = "utf-8 bytes"
    boundary = 256
    vocabulary = 257

    def encode(self, document: Iterable[str]) -> Iterator[np.ndarray]:
        boundary = np.array([self.boundary])
        yield boundary
        for part in document:
            yield np.frombuffer(part.encode(), np.uint8)
        yield boundary
