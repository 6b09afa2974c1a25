"""The chat templates that trl ships, each with a tokenizer of bytes and of the marks that the template writes."""

import re
from contextlib import suppress
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from samerun.hf.tokenizer import ModelTokenizer
from samerun.text.conversion import as_document
from samerun.text.documents import Notes

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
MARK = re.compile(r"<[|｜][^<>\s'{}]+>|<[a-z_]+\|>|</?[a-z_]+>|\[/?[A-Z_]{3,}\]")  # noqa: RUF001
# As in the publishers' tokenizers, the tags around thoughts, calls and results are tokens, but no special ones.
ORDINARY = re.compile(r"</?(think|tool\w*|arg_\w+|function\w*|parameter\w*)>")


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


FIRST, SECOND = (
    [turn("user", "Q-one?"), turn("assistant", "A-one.")],
    [turn("user", "Q-two?"), turn("assistant", "A-two.")],
)
PARAMETERS = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "Where"}},
    "required": ["port"],
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Q-tool", "parameters": PARAMETERS}}]
CALLS = [{"id": "call12345", "type": "function", "function": {"name": "tide", "arguments": {"port": "A-port"}}}]
RESULT = turn("tool", "Q-result", tool_call_id="call12345", name="tide")
# What has to be learned starts with A-, and what must not with Q-.
CHATS = {
    "single": {"messages": FIRST},
    "several": {"messages": FIRST + SECOND},
    "system": {"messages": [turn("system", "Q-system."), *FIRST, *SECOND]},
    "thoughts": {"messages": [*FIRST, SECOND[0], SECOND[1] | {"reasoning_content": "A-thought"}]},
    "inline thoughts": {"messages": [FIRST[0], turn("assistant", "<think>\nA-thought\n</think>\n\nA-one.")]},
    "tools": {"tools": TOOLS, "messages": [FIRST[0], turn("assistant", None, tool_calls=CALLS), RESULT, FIRST[1]]},
    "last call": {"tools": TOOLS, "messages": [FIRST[0], turn("assistant", "", tool_calls=CALLS)]},
}


def tokenizer_for(template):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    bytes_ = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    bytes_.pre_tokenizer, bytes_.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bytes_, chat_template=template, bos_token="<bos>", eos_token="<eos>"
    )
    texts = [template]
    with suppress(Exception):
        texts.append(tokenizer.apply_chat_template(FIRST + SECOND, tokenize=False))
    marks = sorted({*MARK.findall("".join(texts)), "<think>", "</think>"})
    tokenizer.add_tokens([mark for mark in marks if ORDINARY.fullmatch(mark)])
    tokenizer.add_tokens([mark for mark in marks if not ORDINARY.fullmatch(mark)], special_tokens=True)
    return tokenizer


def encode(tokenizer, record):
    """The tokens, and for each whether it is learned."""
    ours, notes = ModelTokenizer(tokenizer, 10_000), Notes()
    document = as_document(record, ("messages",), "here", is_named=True, has_old_defaults=False)
    [(tokens, learned)] = ours.encode(list(ours.passages(document, notes)))
    return tokens.tolist(), learned.tolist()


def runs(tokenizer, tokens, learned):
    """The text, in stretches that are learned or not."""
    grouped = groupby(zip(tokens, map(bool, learned), strict=True), lambda pair: pair[1])
    return [(is_learned, tokenizer.decode([token for token, _ in run])) for is_learned, run in grouped]
