"""The ways to write one chat, of which a template may take only some."""

import json
from contextlib import suppress
from dataclasses import replace

from samerun.text.documents import Chat
from samerun.text.messages import Message, function_of

# What a template writes when it prints a null or a list of parts as it is, or JSON text with its escapes.
_MISREADINGS = "None", "null", "'text'", '"text"', '\\"', "\\u"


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
    content = message["content"] or ""
    message = message | {"content": content if isinstance(content, str) else "".join(p["text"] for p in content)}
    return message | {"tool_calls": list(map(_parsed, message["tool_calls"]))} if "tool_calls" in message else message


def _parsed(call: Message) -> Message:
    function = function_of(call)
    with suppress(ValueError, TypeError, KeyError):
        function = function | {"arguments": json.loads(function["arguments"])}
    return call | {"function": function} if "function" in call else function
