"""Text to tokens. The cache and the rows know a tokenizer only by the `Tokenizer` protocol."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from samerun.errors import InputError
from samerun.text.documents import Chat, Completion, Notes, Text

_PASSAGE_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Passage:
    """A document, or a part of a long one, as it goes to the tokenizer."""

    text: str
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    learned: Sequence[tuple[int, int]] | None = None
    """The spans of characters that the loss counts, along with `after`. None stands for everything."""


Encoded = tuple[np.ndarray, np.ndarray | None]
"""A passage's tokens, and for each whether it is learned, unless all are."""


class Tokenizer(Hashable, Protocol):
    @property
    def identity(self) -> str:
        """Part of the cache's key: it must change whenever the tokens of some text would."""

    @property
    def vocabulary(self) -> int: ...

    @property
    def cores(self) -> int:
        """How many passages it encodes at once."""

    @property
    def marks(self) -> Sequence[int]:
        """The tokens that it puts before and after a text."""

    def passages(self, document: Text | Completion | Chat, notes: Notes) -> Iterator[Passage]:
        """With the tokens that start and end a document. A record gives one passage."""

    def encode(self, passages: Sequence[Passage]) -> list[Encoded]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def starts(self, text: str) -> Sequence[int]:
        """For each of its tokens, the character at which that starts."""


class ByteTokenizer:
    """UTF-8 bytes, between two boundary tokens: so the first byte and the end are both predicted."""

    identity = "utf-8 bytes"
    boundary = 256
    vocabulary = 257
    cores = 1
    marks = (boundary,)

    def passages(self, document: Text | Completion | Chat, notes: Notes) -> Iterator[Passage]:
        if isinstance(document, Chat):
            raise InputError(
                f"{document.place}: the record is a chat, but the built-in model has no chat template. "
                "Set task_args.model to a model that has one, or give prompts and completions."
            )
        mark = [self.boundary]
        if isinstance(document, Completion):
            text = document.prompt + document.completion
            yield Passage(text, mark, mark, [(len(document.prompt), len(text))])
        elif document.is_record:
            yield Passage("".join(document.parts), mark, mark)
        else:
            yield Passage("", before=mark)
            for part in document.parts:
                for start in range(0, len(part), _PASSAGE_CHARACTERS):
                    yield Passage(part[start : start + _PASSAGE_CHARACTERS])
            yield Passage("", after=mark)

    def encode(self, passages: Sequence[Passage]) -> list[Encoded]:
        return list(map(self._encode, passages))

    def decode(self, tokens: Sequence[int]) -> str:
        encoded = b"".join(b"<|>" if token == self.boundary else bytes([token]) for token in tokens)
        return encoded.decode(errors="replace")

    def starts(self, text: str) -> Sequence[int]:
        return [place for place, character in enumerate(text) for _ in character.encode()]

    def _encode(self, passage: Passage) -> Encoded:
        text, first = passage.text.encode(), len(passage.before)
        tokens = np.empty((end := first + len(text)) + len(passage.after), np.uint16)
        tokens[:first], tokens[first:end], tokens[end:] = passage.before, np.frombuffer(text, np.uint8), passage.after
        if passage.learned is None:
            return tokens, None
        return tokens, np.arange(len(tokens)) >= first + len(passage.text[: passage.learned[0][0]].encode())
