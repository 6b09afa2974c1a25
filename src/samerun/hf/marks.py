"""A chat with a mark at the end of each part. In what a template makes of it, they show what went where."""

import copy
import re
from dataclasses import dataclass, replace
from typing import Any

from samerun.text.documents import Chat
from samerun.text.messages import REASONING_KEYS, function_of

# Capitals and digits come through a template's escaping, trimming and `upper`.
_MARK = re.compile(r"Z9Q(\d+)Q9Z")
_THOUGHT_END = "</think>"


@dataclass(frozen=True)
class Part:
    message: int
    """-1 for a tool."""
    kind: str
    """In words."""
    text: str


@dataclass(frozen=True)
class Rendering:
    text: str
    """Without the marks."""
    ends: dict[int, int]
    """Where each part that is in it first ends, by the part's number."""

    @classmethod
    def of(cls, marked: str) -> "Rendering":
        ends, removed = dict[int, int](), 0
        for mark in _MARK.finditer(marked):
            ends.setdefault(int(mark[1]), mark.start() - removed)
            removed += len(mark[0])
        return cls(_MARK.sub("", marked), ends)


def with_marks(chat: Chat) -> tuple[Chat, list[Part]]:
    parts: list[Part] = []

    def mark(holder: dict[str, Any], key: str, message: int, kind: str) -> None:
        if isinstance(text := holder.get(key), str):
            thought, end, rest = text.rpartition(_THOUGHT_END) if kind == "answer" else ("", "", text)
            has_thought = thought.replace("<think>", "").strip()
            holder[key] = (marked(thought, message, "thoughts") if has_thought else thought) + end
            holder[key] += marked(rest, message, kind)

    def marked(text: str, message: int, kind: str) -> str:
        if not (words := text.rstrip()):
            return text
        parts.append(Part(message, kind, words.lstrip()))
        return f"{words}Z9Q{len(parts) - 1}Q9Z{text[len(words) :]}"

    messages, tools = copy.deepcopy((chat.messages, chat.tools))
    for tool in tools or ():
        mark(function_of(tool), "name", -1, "tool")
    for index, message in enumerate(messages):
        kind = "answer" if message["role"] == "assistant" else "text"
        for key in REASONING_KEYS:
            mark(message, key, index, "thoughts")
        mark(message, "content", index, kind)
        for part in message["content"] if isinstance(message["content"], list) else ():
            mark(part, "text", index, kind)
        for call in message.get("tool_calls", ()):
            mark(function_of(call), "name", index, "tool call")
    return replace(chat, messages=messages, tools=tools), parts
