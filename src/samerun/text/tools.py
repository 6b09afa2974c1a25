"""The tools that a chat may call."""

from typing import Any

from samerun.text.fields import Record
from samerun.text.messages import Message, checked_functions, function_of, parsed

Tools = list[dict[str, Any]]


def checked_tools(record: Record) -> Tools | None:
    if tools := parsed(record.read("tools")):
        return checked_functions(tools, "tools", record.place)
    if older := parsed(record.read("functions")):
        return [{"type": "function", "function": f} for f in checked_functions(older, "functions", record.place)]
    return None


def remove_null_padding(messages: list[Message], tools: Tools | None) -> None:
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
