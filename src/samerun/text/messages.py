"""A record's values, checked: text, and a chat's messages in the form that chat templates take."""

import ast
import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from samerun.errors import InputError

Message = dict[str, Any]

REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
"""The keys under which templates look for an answer's reasoning."""
ROLES = "system", "developer", "user", "assistant", "tool", "function", "ipython", "environment", "observation"
_STANDARD_ROLES = {role: role for role in (*ROLES, "function_call")} | {"human": "user"}
_STANDARD_ROLES |= dict.fromkeys(["gpt", "chatgpt", "model", "bot", "ai"], "assistant")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}

_WEIGHTS = "weight", "loss", "loss_weight", "loss_scale"
"""Keys that say whether an answer is learned. The trainers that define them ignore them on other turns."""
_SWITCHES = "train", "training", "trainable", "loss_mask", "step_loss_mask", "masked"
"""Keys that say whether any turn is learned. `masked` says the opposite."""
_UNSUPPORTED = "mask", "train_detail"
_KEYS = {"role", "content", "from", "value", "name", "tool_calls", "tool_call_id", "function_call"}
_KEYS |= {*REASONING_KEYS, *_WEIGHTS, *_SWITCHES, *_UNSUPPORTED}
_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}

_JSON_NAMES = {type(None): "null", dict: "an object", list: "a list", str: "a string", bool: "true or false"}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_TURN = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|model)["']""", re.IGNORECASE)


@lru_cache(1024)
def folded(name: str) -> str:
    """The same for `System Prompt` and `system_prompt`."""
    return re.sub(r"[\s-]+", "_", name.removeprefix("\ufeff").strip().casefold())


def as_flag(value: object) -> bool | None:
    return _FLAGS.get(str(value).strip().lower())


def describe(value: object) -> str:
    return _JSON_NAMES.get(type(value), f"of type {type(value).__name__}")


def parsed(value: object) -> Any:
    """Tables hold nested values as text: JSON, or from pandas Python's own notation."""
    if isinstance(value, str):
        for parse in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value.strip())
    return value


def chat_or_same(value: object, field: str, place: str) -> Any:
    """A string that holds a list of messages, parsed. Any other value as it is."""
    if not (isinstance(value, str) and _LIST_OF_OBJECTS.match(value) and _TURN.search(value)):
        return value
    if isinstance(messages := parsed(value), list):
        return messages
    with suppress(ValueError, RecursionError):
        json.JSONDecoder().raw_decode(value.lstrip())
        return value  # it quotes a chat, and goes on
    raise InputError(f"{place}: {field!r} starts as a list of messages, but is not JSON. Fix or remove the record.")


def checked_text(value: object, field: str, place: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{place}: {field!r} is {describe(value)}, not text. Fix or remove the record.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{place}: {field!r} has {value[error.start]!a}, which is half of a surrogate pair and no "
            "character. Fix or remove the record."
        ) from None
    return value


def checked_messages(value: object, field: str, place: str, has_old_defaults: bool) -> list[Message]:
    """v0.1 left keys and roles as they are spelled, and read no switch but `weight`."""
    if not isinstance(turns := chat_or_same(value, field, place), list):
        raise InputError(f"{place}: {field!r} is {describe(value)}, not a list of messages. Fix or remove the record.")
    turns = turns if has_old_defaults else [_standardised(parsed(turn)) for turn in turns]
    turns = [turn if isinstance(turn, dict) else {} for turn in turns]
    if any(turn.get("function_call") for turn in turns):
        turns = list(map(_from_function_calling, turns))
    switches = ("weight",) if has_old_defaults else (*_WEIGHTS, *_SWITCHES, *_UNSUPPORTED)
    named = ((turn, f"{field}[{index}]") for index, turn in enumerate(turns))
    return [_with_weight(_message(turn, name, place), switches, name, place) for turn, name in named]


def checked_functions(value: object, field: str, place: str) -> list[dict[str, Any]]:
    items: list[Any] = list(map(parsed, value)) if isinstance(value, list) else [None]
    functions = (isinstance(item, dict) and function_of(item) for item in items)
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        example = '[{"type": "function", "function": {"name": ...}}]'
        raise InputError(f"{place}: {field!r} is no list of named functions, such as {example}.")
    return items


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """Of a tool or a call to one, with or without OpenAI's wrapping."""
    return tool.get("function", tool)


def text_of(message: Message) -> str:
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def remove_null_padding(messages: list[Message], tools: list[dict[str, Any]] | None) -> None:
    """Data that has been through a table gives each tool and call the parameters of all others, as nulls.

    A null for a parameter that the tool does have is kept.
    """
    declared = {}
    for function in map(function_of, tools or ()):
        schema = function.get("parameters")
        if isinstance(schema, dict) and isinstance(properties := schema.get("properties"), dict):
            schema["properties"] = {name: kind for name, kind in properties.items() if kind is not None}
            declared[function["name"]] = schema["properties"]
    for call in (function_of(call) for message in messages for call in message.get("tool_calls", ())):
        if call["name"] in declared and isinstance(given := call.get("arguments"), dict):
            call["arguments"] = {k: v for k, v in given.items() if v is not None or k in declared[call["name"]]}


def _standardised(turn: object) -> object:
    """With the usual spelling of its keys and its role."""
    if not isinstance(turn, dict):
        return turn
    names = {key: folded(str(key)) for key in turn}
    message = {names[key] if names[key] in _KEYS and names[key] not in turn else key: turn[key] for key in turn}
    for key in "role", "from":
        if isinstance(role := message.get(key), str):
            message[key] = _STANDARD_ROLES.get(folded(role), role)
    return message


def _message(given: Message, field: str, place: str) -> Message:
    if given.get("role") is None and {"from", "value"} <= given.keys():
        given = _from_sharegpt(given, field, place)
    if not ("role" in given and given.keys() & {"content", "tool_calls"}):
        raise InputError(
            f'{place}: {field} is no message. Make each one an object such as {{"role": "user", "content": "..."}}.'
        )
    # Templates ask whether a key is there, and tables give every message all keys.
    message = {"content": None} | {key: value for key, value in given.items() if value is not None}
    checked_text(given["role"], f"{field}.role", place)
    if calls := parsed(message.pop("tool_calls", None)):
        message["tool_calls"] = checked_functions(calls, f"{field}.tool_calls", place)
    if isinstance(message["content"], list):
        for number, part in enumerate(message["content"]):
            if not (isinstance(part, dict) and part.get("type") == "text"):
                raise InputError(f"{place}: {field}.content[{number}] is no part of type text, and only text is read.")
            checked_text(part.get("text"), f"{field}.content[{number}].text", place)
    elif not (message["content"] is None and calls):
        checked_text(message["content"], f"{field}.content", place)
    return message


def _with_weight(message: Message, switches: tuple[str, ...], field: str, place: str) -> Message:
    """`weight: 0` stands for every way to say that an answer is not learned."""
    is_answer, is_learned = message["role"] == "assistant", True
    for key in filter(message.__contains__, switches):
        value = message.pop(key)
        if key in _UNSUPPORTED or (flag := as_flag(value)) is None:
            raise InputError(
                f"{place}: {field}.{key} is {value!r}. In its place give weight: 1 to learn the turn, or 0 not to."
            )
        is_on = flag != (key == "masked")
        if is_on and key in _SWITCHES and not is_answer:
            raise InputError(f"{place}: {field}.{key} asks to learn a turn that is not the assistant's. Remove it.")
        is_learned &= is_on
    return message | {"weight": 0} if is_answer and not is_learned else message


def _from_function_calling(given: Message) -> Message:
    """OpenAI's older form."""
    message = given | {"role": "tool"} if given.get("role") == "function" else dict(given)
    if call := message.pop("function_call", None):
        message["tool_calls"] = [{"type": "function", "function": call}]
    return message


def _from_sharegpt(turn: Message, field: str, place: str) -> Message:
    role = checked_text(turn["from"], f"{field}.from", place)
    rest = {key: value for key, value in turn.items() if key not in ("from", "value")}
    if role != "function_call":
        return rest | {"role": _SHAREGPT_ROLES.get(role, role), "content": turn["value"]}
    calls = parsed(turn["value"])
    wrapped = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
    return rest | {"role": "assistant", "tool_calls": wrapped}
