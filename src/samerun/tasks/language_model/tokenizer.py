"""Text to tokens. The cache and the rows know a tokenizer only by the `Tokenizer` protocol."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from samerun import InputError
from samerun.tasks.language_model.documents import Chat, Completion


class Tokenizer(Protocol):
    @property
    def identity(self) -> str:
        """Part of the cache's key: it must change whenever the tokens of some text would."""

    @property
    def vocabulary(self) -> int: ...

    def encode(self, document: Iterable[str]) -> Iterator[np.ndarray]:
        """The tokens of a document that arrives in parts, with whatever marks its start and end."""

    def encode_answers(self, document: Completion | Chat) -> tuple[np.ndarray, np.ndarray]:
        """The tokens, and for each whether it is to be learned."""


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

    def encode_answers(self, document: Completion | Chat) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(document, Chat):
            raise InputError(
                f"{document.place}: the record is a chat, but the built-in model has no chat template. "
                "Set task_args.model to a model that has one, or give prompts and completions."
            )
        tokens = np.concatenate(list(self.encode([document.prompt, document.completion])))
        return tokens, np.arange(len(tokens)) > len(document.prompt.encode())
