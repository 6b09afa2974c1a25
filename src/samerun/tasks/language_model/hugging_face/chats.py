"""A chat as the text that its template makes of it, and where the answers lie in that text."""

from datetime import datetime
from itertools import takewhile
from typing import Any

from samerun import InputError
from samerun.tasks.language_model.documents import Chat

# Some templates write today's date, which would give a run that is resumed tomorrow other tokens.
_TODAY = datetime(2024, 7, 26)


def render(tokenizer: Any, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
    """An answer starts where the model would start to generate, and takes in what ends its turn."""
    if not tokenizer.chat_template:
        raise InputError(
            f"{chat.place}: the record is a chat, but the tokenizer of {tokenizer.name_or_path} has no chat template. "
            "Choose a model that has one, put a chat_template.jinja in its folder, or give prompts and completions."
        )

    def first(count: int, *, then_prompt: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(
                chat.messages[:count], tokenize=False, add_generation_prompt=then_prompt, strftime_now=_TODAY.strftime
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"{chat.place}: the model's chat template refuses the record: {error}") from None

    text, spans = first(len(chat.messages)), []
    for index in chat.answers:
        before, through = first(index, then_prompt=True), first(index + 1)
        end = _end_of_turn(text, through, len(before), chat.messages[index]["content"].strip())
        if end is None or not text.startswith(before):
            raise InputError(
                f"{chat.place}: the model's chat template rewrites the chat as it grows, so the answer in message "
                f"{index + 1} cannot be told from the rest. Give the rendered text as a prompt and a completion."
            )
        spans.append((len(before), end))
    return text, spans


def _end_of_turn(text: str, through: str, start: int, content: str) -> int | None:
    """`through` is the chat up to this answer. Some templates write a last turn otherwise than an earlier one."""
    if text.startswith(through):
        return len(through) if len(through) > start else None
    in_text, in_through = text.find(content, start), through.find(content, start)
    if not content or min(in_text, in_through) < 0 or text[start:in_text].strip():
        return None
    agreeing = takewhile(bool, map(str.__eq__, text[in_text:], through[in_through:]))
    return in_text + sum(agreeing)
