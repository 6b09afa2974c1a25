"""Real chats of uneven length that every machine has: each asks for a function of Python's standard library."""

import ast
import json
import random
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samerun.text.files import standard_library

Chat = dict[str, list[dict[str, str]]]


def write_chats(path: Path, tokenizer: Any, context: int, count: int) -> Path:
    """A sample of those that fit a row, as JSON Lines with a `prompt` and a `completion`."""
    chats, fitting = list(_chats()), []
    random.Random(0).shuffle(chats)
    for chat in chats:
        text = tokenizer.apply_chat_template(chat["prompt"] + chat["completion"], tokenize=False)
        if len(fitting) < count and len(tokenizer(text, verbose=False)["input_ids"]) <= context:
            fitting.append(chat)
    path.write_text("".join(json.dumps(chat) + "\n" for chat in fitting))
    return path


def _chats() -> Iterator[Chat]:
    """The request is the first paragraph of a function's docstring, and the answer is its source."""
    for path in standard_library():
        lines = path.read_text(errors="replace").split("\n")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                summary = " ".join(docstring.partition("\n\n")[0].split())
                source = textwrap.dedent("\n".join(lines[node.lineno - 1 : node.end_lineno]))
                yield {
                    "prompt": [{"role": "user", "content": f"Write the Python function `{node.name}`. {summary}"}],
                    "completion": [{"role": "assistant", "content": f"```python\n{source}\n```"}],
                }
