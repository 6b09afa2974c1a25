"""What a file's contents become: a text that is learned whole, a prompt with its completion, a chat, or a pair."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from samerun import InputError
from samerun.text.messages import Message
from samerun.text.token_files import Tokens

Fields = tuple[str, ...]
"""One key or column, or those of a prompt and then its completion's. Empty stands for the usual ones."""

PAIR = "prompt", "chosen", "rejected"


@dataclass(frozen=True)
class Text:
    parts: Iterable[str]
    """A plain file may be larger than memory."""
    place: str
    is_record: bool = True


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str
    place: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    answers: list[int]
    """Which of the messages are learned."""
    place: str
    tools: list[dict[str, Any]] | None
    options: dict[str, Any]
    """More variables for the template."""
    unusual_roles: tuple[str, ...] = ()
    """Those that the template has to name."""


@dataclass(frozen=True)
class Pair:
    chosen: Completion | Chat
    rejected: Completion | Chat


Document = Text | Completion | Chat | Pair | Tokens


def as_fields(text_field: str | list[str] | None) -> Fields:
    fields = () if text_field is None else (text_field,) if isinstance(text_field, str) else tuple(text_field)
    if not isinstance(text_field, str | None) and not len(fields) == len(set(fields)) >= 2:
        raise InputError(
            f"text_field is {text_field}. Give one name, or two or more: the prompt's, and last the completion's.",
            "task_args.text_field",
        )
    return fields
