"""What a file's contents become: a text that is learned whole, a prompt with its completion, a chat, or a pair."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from samerun.errors import InputError
from samerun.text.messages import Message
from samerun.text.opening import Place

Fields = tuple[str, ...]
"""One key or column, or those of a prompt and then its completion's. Empty stands for the usual ones."""

PAIR = "prompt", "chosen", "rejected"
_PART_TOKENS = 1 << 20


@dataclass(frozen=True)
class Text:
    parts: Iterable[str]
    """A plain file may be larger than memory."""
    place: Place
    is_record: bool = True


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str
    place: Place


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    answers: list[int]
    """Which of the messages are learned."""
    place: Place
    tools: list[dict[str, Any]] | None
    options: dict[str, Any]
    """More variables for the template."""
    unusual_roles: tuple[str, ...] = ()
    """Roles other than the standard ones. They are refused unless the template names them."""


@dataclass(frozen=True)
class Pair:
    chosen: Completion | Chat
    rejected: Completion | Chat


@dataclass(frozen=True)
class Tokens:
    """A document that needs no tokenizer."""

    values: np.ndarray
    place: Place

    def parts(self, vocabulary: int) -> Iterator[np.ndarray]:
        for start in range(0, len(self.values), _PART_TOKENS):
            part = np.array(self.values[start : start + _PART_TOKENS])
            if len(bad := np.flatnonzero((part < 0) | (part >= vocabulary))):
                raise InputError(
                    f"{self.place}: token {start + bad[0]:,} is {part[bad[0]]}, but the model has {vocabulary:,}. "
                    "Check that the file is for this model, has no header, and is of task_args.token_dtype."
                )
            yield part


Document = Text | Completion | Chat | Pair | Tokens


@dataclass
class Notes:
    """Warnings about records that were dropped or changed. They are cached with the tokens, for every start."""

    _found: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, text: str, place: str) -> None:
        """`text` follows a count, as in "3 record(s) are dropped"."""
        before, first = self._found.get(text, (0, place))
        self._found[text] = before + 1, first

    def lines(self) -> list[str]:
        return [f"{count:,} {text}. The first: {first}." for text, (count, first) in self._found.items()]
