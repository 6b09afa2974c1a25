"""Variants of one chat: with marks that show where a template puts each part, and in the forms that templates take."""

import copy
import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from samerun.text.documents import Chat
from samerun.text.messages import REASONING_KEYS, Message, function_of, text_of

# Capitals and digits survive a template's escaping, trimming and `upper`.
_MARK = re.compile(r"Z9Q(\d+)Q9Z")
_REASONING_END = "</think>"
# What a template writes when it prints a null or a list of parts as it is, or JSON text with its escapes.
_MISREADINGS = "None", "null", "'text'", '"text"', '\\"', "\\u"


@dataclass(frozen=True)
class Part:
    message: int
    """-1 for a tool."""
    kind: str
    """Such as "answer" or "tool call". It is shown in errors."""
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
    """The chat with a numbered mark at the end of each part."""
    parts: list[Part] = []

    def mark(holder: dict[str, Any], key: str, message: int, kind: str) -> None:
        if isinstance(text := holder.get(key), str):
            reasoning, end, rest = text.rpartition(_REASONING_END) if kind == "answer" else ("", "", text)
            has_reasoning = reasoning.replace("<think>", "").strip()
            holder[key] = (marked(reasoning, message, "reasoning") if has_reasoning else reasoning) + end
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
            mark(message, key, index, "reasoning")
        mark(message, "content", index, kind)
        for part in message["content"] if isinstance(message["content"], list) else ():
            mark(part, "text", index, kind)
        for call in message.get("tool_calls", ()):
            mark(function_of(call), "name", index, "tool call")
    return replace(chat, messages=messages, tools=tools), parts


def plain(chat: Chat) -> Chat:
    """Each content is a string, and each call's arguments an object."""
    return replace(chat, messages=list(map(_plain, chat.messages)))


def in_parts(chat: Chat) -> Chat:
    """As the templates of models that also see images want it."""
    messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in plain(chat).messages]
    return replace(chat, messages=messages)


def is_misread(text: str, of_plain: str) -> bool:
    return any(text.count(sign) > of_plain.count(sign) for sign in _MISREADINGS)


def _plain(message: Message) -> Message:
    message = message | {"content": text_of(message)}
    return message | {"tool_calls": list(map(_parsed, message["tool_calls"]))} if "tool_calls" in message else message


def _parsed(call: Message) -> Message:
    function = function_of(call)
    with suppress(ValueError, TypeError, KeyError):
        function = function | {"arguments": json.loads(function["arguments"])}
    return call | {"function": function} if "function" in call else function
