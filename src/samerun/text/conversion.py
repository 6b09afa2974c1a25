"""Turns a record into the document that it stands for."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

from samerun.errors import InputError
from samerun.text.documents import PAIR, Chat, Completion, Fields, Pair, Text
from samerun.text.fields import SYSTEM, Record
from samerun.text.messages import (
    REASONING_KEYS,
    ROLES,
    Message,
    chat_or_same,
    checked_functions,
    checked_messages,
    checked_text,
    describe,
    parsed,
    remove_null_padding,
    text_of,
)
from samerun.text.opening import Place

_CHATS = ("messages",), ("conversations",)
_RAW = "text", "content", "code"
"""In a corpus of code, these may well hold a JSON file that looks like a chat."""


def as_document(
    values: Mapping[str, Any], fields: Fields, place: Place, *, is_named: bool, has_old_defaults: bool
) -> Text | Completion | Chat | Pair:
    """`is_named` says that the user chose the `fields`."""
    record = Record(values, place, has_old_defaults)
    document: Text | Completion | Chat | Pair
    if fields == PAIR:
        document = Pair(*(_old_answer(record, field) for field in PAIR[1:])) if has_old_defaults else _pair(record)
    elif fields[0] == "instruction" and not is_named:
        document = _instructed(record, fields[1])
    else:
        document = _plain_or_chat(record, fields)

    if has_old_defaults:
        return document
    if isinstance(document, Text) and not is_named:
        record.check_text()
    elif not isinstance(document, Text):
        chat = document.chosen if isinstance(document, Pair) else document
        ends_unanswered = isinstance(chat, Chat) and chat.messages[-1]["role"] != "assistant"
        record.check_answer(fields, is_chat=isinstance(chat, Chat), ends_unanswered=ends_unanswered)
    return document


def has_empty_answer(document: Text | Completion | Chat | Pair) -> bool:
    match document:
        case Pair():
            return has_empty_answer(document.chosen) or has_empty_answer(document.rejected)
        case Completion():
            return not document.completion.strip()
        case Chat():
            return any(_is_empty(document.messages[index]) for index in document.answers)
    return False


def _is_empty(message: Message) -> bool:
    return not (text_of(message).strip() or any(message.get(key) for key in ("tool_calls", *REASONING_KEYS)))


def _plain_or_chat(record: Record, fields: Fields) -> Text | Completion | Chat:
    place, first = record.place, record.read(fields[0])
    is_raw = record.has_old_defaults or fields[0] in _RAW
    if fields in _CHATS or isinstance(first if is_raw else chat_or_same(first, fields[0], place), list):
        *prompt, last = (checked_messages(record.read(f), f, place, record.has_old_defaults) for f in fields)
        return _chat([message for part in prompt for message in part], last, record)
    if len(fields) == 1:
        return Text([checked_text(first, fields[0], place)], place)
    # Where a prompt has several fields, some records may lack one.
    given = [field for field in fields[:-1] if record.read(field) is not None] or fields[:1]
    texts = [checked_text(record.read(field), field, place) for field in given]
    return Completion(_joined(texts), checked_text(record.read(fields[-1]), fields[-1], place), place)


def _instructed(record: Record, answer_field: str) -> Chat:
    place = record.place
    history = parsed(record.read("history")) or []
    if not (isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)):
        raise InputError(f"{place}: 'history' is no list of [question, answer] pairs. Fix or remove the record.")
    turns = [[checked_text(text, "history", place) for text in turn] for turn in history]

    given = [key for key in ("instruction", "input") if record.read(key) is not None]
    asked = [checked_text(record.read(key), key, place) for key in given]
    if record.adds_to_what_was_read("context"):
        asked.append(checked_text(record.read("context"), "context", place))
    if not (_joined(asked) or record.has_old_defaults):
        checked_text(record.read("instruction"), "instruction", place)  # it may be empty, but not missing
    turns.append([_joined(asked), checked_text(record.read(answer_field), answer_field, place)])
    roles = "user", "assistant"
    return _chat([], [{"role": r, "content": t} for turn in turns for r, t in zip(roles, turn, strict=True)], record)


def _joined(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _pair(record: Record) -> Pair:
    place = record.place
    prompt = chat_or_same(record.values.get("prompt"), "prompt", place)
    answers = {field: chat_or_same(record.read(field), field, place) for field in PAIR[1:]}
    if not any(isinstance(value, list) for value in (prompt, *answers.values())):
        return _pair_of_texts(record, [checked_text(answer, field, place) for field, answer in answers.items()])

    start = _as_messages(prompt or [], "prompt", "user", record)
    chosen, rejected = (_as_messages(answer, field, "assistant", record) for field, answer in answers.items())
    if not start or all(_is_whole_chat(answer, start) for answer in (chosen, rejected)):
        start = chosen[: _shared_length(chosen, rejected)]
        chosen, rejected = chosen[len(start) :], rejected[len(start) :]
        if not start and any(message["role"] == "assistant" for message in (*chosen[:1], *rejected[:1])):
            raise _no_prompt(place)
    else:
        record.read("prompt")
        chosen, rejected = (
            answer[len(start) :] if answer[: len(start)] == start else answer for answer in (chosen, rejected)
        )
    return Pair(_chat(start, chosen, record), _chat(start, rejected, record))


def _old_answer(record: Record, field: str) -> Completion | Chat:
    """Under the defaults of v0.1, only the last turn of a whole chat counts."""
    place, prompt, answer = record.place, record.read("prompt"), record.read(field)
    if not (isinstance(prompt, list) or isinstance(answer, list)):
        return Completion(checked_text(prompt, "prompt", place), checked_text(answer, field, place), place)
    prompt, answer = _as_messages(prompt, "prompt", "user", record), _as_messages(answer, field, "assistant", record)
    if answer and answer[0]["role"] != "assistant":
        prompt, answer = answer[:-1], answer[-1:]
    return _chat(prompt, answer, record)


def _pair_of_texts(record: Record, answers: list[str]) -> Pair:
    if (prompt := record.read("prompt")) is None:
        # Up to a space, so that the first word that differs is learned whole.
        shared = answers[0][: _shared_length(*answers)]
        prompt = shared.rpartition(" ")[0] or shared
        if not prompt:
            raise _no_prompt(record.place)
        answers = [answer[len(prompt) :] for answer in answers]
    chosen, rejected = (Completion(checked_text(prompt, "prompt", record.place), a, record.place) for a in answers)
    return Pair(chosen, rejected)


def _shared_length(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """Of their common prefix, which never includes the last item of either."""
    return sum(takewhile(bool, map(eq, chosen[:-1], rejected[:-1])))


def _no_prompt(place: str) -> InputError:
    return InputError(
        f"{place}: the pair has no 'prompt', and 'chosen' and 'rejected' do not start with one. "
        "Give the field that holds it the name prompt."
    )


def _as_messages(value: object, field: str, role: str, record: Record) -> list[Message]:
    turns = [{"role": role, "content": value}] if isinstance(value, str) else value
    return checked_messages(turns, field, record.place, record.has_old_defaults)


def _is_whole_chat(answer: list[Message], prompt: list[Message]) -> bool:
    return bool(answer) and (answer[0]["role"] in ("system", "developer", "user") or prompt[-1] in answer[:-1])


def _chat(prompt: list[Message], rest: list[Message], record: Record) -> Chat:
    place, messages = record.place, prompt + rest
    # An assistant's message that opens a chat answers nothing, and one inside a prompt is only context.
    first = max(1, len(prompt))
    for name in SYSTEM:
        if name in record.values and all(message["role"] != "system" for message in messages) and record.read(name):
            messages.insert(0, {"role": "system", "content": checked_text(record.read(name), name, place)})
            first += 1
    answers = [i for i, m in enumerate(messages) if i >= first and m["role"] == "assistant" and m.get("weight", 1)]
    if not answers:
        raise InputError(
            f"{place}: the chat has no answer with the role 'assistant' and a weight, so there is nothing to learn. "
            "Fix or remove the record."
        )
    options = parsed(record.read("chat_template_kwargs")) or {}
    if not isinstance(options, dict):
        raise InputError(f"{place}: 'chat_template_kwargs' is {describe(options)}, not an object.")
    tools = _tools(record)
    if record.has_old_defaults:
        return Chat(messages, answers, place, tools, options)
    remove_null_padding(messages, tools)
    unusual_roles = tuple(message["role"] for message in messages if message["role"] not in ROLES)
    return Chat(messages, answers, place, tools, options, unusual_roles)


def _tools(record: Record) -> list[dict[str, Any]] | None:
    if tools := parsed(record.read("tools")):
        return checked_functions(tools, "tools", record.place)
    if older := parsed(record.read("functions")):
        return [{"type": "function", "function": f} for f in checked_functions(older, "functions", record.place)]
    return None
