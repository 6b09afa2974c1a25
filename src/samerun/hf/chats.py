"""A chat as the text that its template makes of it, and where the answers lie in that text."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from typing import Any

from samerun.errors import InputError, suggest
from samerun.hf.chat_variants import Part, Rendering, in_parts, is_misread, plain, with_marks
from samerun.text.documents import Chat, Notes
from samerun.text.messages import ROLES, function_of
from samerun.text.opening import Place

Span = tuple[int, int]

# Some templates write today's date, which would give a run that is resumed tomorrow other tokens.
# Transformers hands a template no function of ours, so this macro is put before it.
_FIXED_DATE = (
    "{% macro strftime_now(pattern) %}{% set date = namespace(text=pattern) %}{% for code, value in fixed_date %}"
    "{% set date.text = date.text.replace(code, value) %}{% endfor %}{{ date.text }}{% endmacro %}\n"
)
_CODES = [f"%{code}" for code in (*"aAbBdDeFHIjmMpSTuwxXyYzZ", "-d", "-m", "-H", "-I")]
_TODAY = [[code, datetime(2024, 7, 26).strftime(code)] for code in _CODES]
_PROBE = Chat([{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me."}], [1], Place(), None, {})
_FUNCTION = {"name": "now", "description": "The time", "parameters": {"type": "object", "properties": {}}}
_CALLS = [{"id": "call00001", "type": "function", "function": {"name": "now", "arguments": {}}}]
_CALL = replace(
    _PROBE,
    messages=[_PROBE.messages[0], {"role": "assistant", "content": "", "tool_calls": _CALLS}],
    tools=[{"type": "function", "function": _FUNCTION}],
)
NO_STOP = (
    "So generate has none to stop on: end the template's turns with {{ eos_token }}, or add their mark to the tokenizer"
)


@dataclass(frozen=True)
class _Marked:
    chat: Chat
    parts: list[Part]
    whole: Rendering

    def of_message(self, index: int) -> list[int]:
        """Those of its parts that were rendered, in the text's order."""
        return sorted((n for n in self.whole.ends if self.parts[n].message == index), key=self.whole.ends.__getitem__)

    def within(self, start: int, end: int) -> list[int]:
        return [number for number, at in self.whole.ends.items() if start < at <= end]


class Template:
    """Needs no `{% generation %}` marks, and allows for templates that render a turn differently once it is past."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        longest_first = sorted({*special, tokenizer.eos_token}, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)))

    def render(self, chat: Chat, notes: Notes) -> tuple[str, list[Span]]:
        """An answer starts where the model would start to generate, and includes its stop token."""
        if not self._tokenizer.chat_template:
            raise InputError(
                f"{chat.place}: the record is a chat, but the tokenizer of {self._tokenizer.name_or_path} has no chat "
                "template. Set task_args.chat_template to a template's file or to a model that has one, or give "
                "prompts and completions."
            )
        self._check_roles(chat)
        marked = self._best_variant(chat, notes)
        spans = [self._span(marked, index) for index in chat.answers]
        stop = self._missing_stop(marked, spans[-1]) if chat.answers[-1] + 1 == len(chat.messages) else ""
        text, (start, end) = marked.whole.text + stop, spans[-1]
        spans[-1] = start, end + len(stop)
        if not self._special.search(text, *spans[-1]):
            notes.add(f"chat(s) end their answer with no special token. {NO_STOP}", chat.place)
        return text, spans

    def prompt(self, message: str, system: str | None = None) -> str | None:
        """A user's turn, up to where the answer starts. None if there is no template."""
        if not self._tokenizer.chat_template:
            return None
        turns = ({} if system is None else {"system": system}) | {"user": message}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        chat = Chat(messages, [], Place("The prompt"), None, {})
        # The template of a model that also sees images may refuse or leave out a message that is no list of parts.
        for variant in chat, in_parts(chat):
            with suppress(InputError):
                text = self._apply(variant, then_prompt=True)
                if all(content.strip() in text for content in turns.values()):
                    return text
        text = self._apply(chat, then_prompt=True)
        if system and system.strip() not in text:
            raise InputError("The model's chat template leaves out a system prompt. Put it into the message.")
        return text

    def stop_tokens(self) -> list[str]:
        """The special tokens that end a last answer, and a call to a tool."""
        stops = []
        with suppress(InputError, ValueError):
            text, [(start, _)] = self.render(_PROBE, Notes())
            stops += self._special.findall(text, text.index(_PROBE.messages[1]["content"], start))[:1]
            text, [span] = self.render(_CALL, Notes())
            stops += self._special.findall(text, *span)[-1:]
        return stops

    def _check_roles(self, chat: Chat) -> None:
        """Many templates print any role, so a misspelt 'assistant' would pass for a turn that is not learned."""
        for role in chat.unusual_roles:
            source = self._tokenizer.get_chat_template(None, chat.tools)
            if f"'{role}'" not in source and f'"{role}"' not in source:
                raise InputError(
                    f"{chat.place}: the chat has a turn with the role {role[:40]!r}, which the model's chat template "
                    f"does not name.{suggest(role, ROLES)} Change it to system, user, assistant or tool."
                )

    def _apply(self, chat: Chat, count: int | None = None, then_prompt: bool = False) -> str:
        options: dict[str, Any] = {"tools": chat.tools, "tokenize": False, "add_generation_prompt": then_prompt}
        try:
            if "strftime_now" in (source := self._tokenizer.get_chat_template(None, chat.tools)):
                options |= {"chat_template": _FIXED_DATE + source, "fixed_date": _TODAY}
            return self._tokenizer.apply_chat_template(chat.messages[:count], **chat.options | options)
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"{chat.place}: the model's chat template refuses the record: {error}") from None

    def _best_variant(self, chat: Chat, notes: Notes) -> _Marked:
        """As it was given, unless the template would refuse or misread that."""
        simplest = plain(chat)
        if chat != simplest and (marked := self._if_understood(chat, simplest, notes)):
            return marked
        try:
            return self._whole(simplest, notes)
        except InputError:
            if marked := self._if_understood(in_parts(chat), simplest, notes):
                return marked
            raise

    def _if_understood(self, chat: Chat, simplest: Chat, notes: Notes) -> _Marked | None:
        with suppress(InputError):
            if is_misread(self._apply(chat), self._apply(simplest)):
                return None
        with suppress(InputError):
            return self._whole(chat, notes)
        return None

    def _whole(self, chat: Chat, notes: Notes) -> _Marked:
        text, (marked, parts) = self._apply(chat), with_marks(chat)
        whole = Rendering.of(self._apply(marked))
        lost = {number: part for number, part in enumerate(parts) if number not in whole.ends}
        for number, part in lost.items():
            if part.kind != "reasoning" or number not in Rendering.of(self._apply(marked, part.message + 1)).ends:
                role = chat.messages[part.message]["role"]
                what = f"{part.kind} of message {part.message + 1} ({role})" if part.message >= 0 else "tools"
                raise InputError(
                    f"{chat.place}: the model's chat template leaves out the {what}. Take that out of the record, or "
                    "set task_args.chat_template to a template that renders it."
                )
        if lost:
            notes.add("chat(s) have reasoning in earlier turns, which the model's template leaves out", chat.place)
        # A template may act on how a text ends. Then only its prefixes can tell where the answers are.
        return _Marked(marked, parts, whole) if whole.text == text else _Marked(chat, [], Rendering(text, {}))

    def _span(self, marked: _Marked, index: int) -> Span:
        chat, whole, own = marked.chat, marked.whole, marked.of_message(index)
        before = Rendering.of(self._apply(chat, index, then_prompt=True))
        through = whole if index + 1 == len(chat.messages) else Rendering.of(self._apply(chat, index + 1))
        start, end = _end_within(whole, before), _end_within(whole, through)
        if start is not None and not whole.text.startswith(before.text):  # they may diverge mid-token
            start = next((t.start() for t in self._special.finditer(whole.text) if t.start() < start < t.end()), start)
        if start is not None and own:  # the prompt and the answer may happen to start alike
            first, ends_at = marked.parts[own[0]].text, whole.ends[own[0]]
            start = min(start, ends_at - len(first)) if whole.text.endswith(first, 0, ends_at) else start
        if start is None or end is None or end < start or own != marked.within(start, end):
            raise InputError(
                f"{chat.place}: the model's chat template rewrites the chat as it grows, so the answer in message "
                f"{index + 1} cannot be told from the rest. Give the rendered text as a prompt and a completion."
            )
        words_end = whole.ends[own[-1]] if own else start
        if self._always_prompts and (stop := self._special.search(whole.text, words_end, end)):
            return start, end - len(whole.text[stop.end() : end].lstrip())
        if self._has_stop(whole.text, words_end, end, "tool_calls" in chat.messages[index]):
            return start, end
        if self._end_of_turn.strip() and whole.text.startswith(self._end_of_turn, words_end):
            return start, max(end, words_end + len(self._end_of_turn))
        following = min((at for at in whole.ends.values() if at > words_end), default=len(whole.text))
        stops = (stop.end() for stop in self._special.finditer(whole.text, words_end, following))
        return start, next((at for at in stops if at > end), end)

    def _has_stop(self, text: str, words_end: int, end: int, has_calls: bool) -> bool:
        """A call has special tokens of its own, so only one at its very end counts."""
        stops = list(self._special.finditer(text, words_end, end))
        if not (stops and has_calls):
            return bool(stops)
        rest = text[stops[-1].end() : end].lstrip()
        return not rest or bool(self._special.match(text, end - len(rest)))

    def _missing_stop(self, marked: _Marked, span: Span) -> str:
        """Some templates end no turn, and their models stop on the token that opens the next."""
        chat, whole, own = marked.chat, marked.whole, marked.of_message(len(marked.chat.messages) - 1)
        calls = chat.messages[-1].get("tool_calls")
        if not own or self._has_stop(whole.text, whole.ends[own[-1]], span[1], bool(calls)):
            return ""
        reply = {"role": "user", "content": chat.messages[0]["content"]}
        if calls:
            reply |= {"role": "tool", "name": function_of(calls[-1])["name"], "tool_call_id": calls[-1].get("id")}
        with suppress(InputError, KeyError):
            longer = Rendering.of(self._apply(replace(chat, messages=[*chat.messages, reply])))
            closing, after = whole.text[whole.ends[own[-1]] :], longer.text[longer.ends[own[-1]] :]
            stop = after.startswith(closing) and self._special.search(after, len(closing))
            if stop and not after[len(closing) : stop.start()].strip():
                return after[len(closing) : stop.end()]
        return ""

    @cached_property
    def _always_prompts(self) -> bool:
        """Whether it always adds a generation prompt, which is then no part of the last answer."""
        with suppress(InputError):
            prompted = self._apply(_PROBE, 1, then_prompt=True)
            return prompted == self._apply(_PROBE, 1) and self._apply(_PROBE).endswith(self._end_of_turn)
        return False

    @cached_property
    def _end_of_turn(self) -> str:
        """What follows a user's words."""
        with suppress(InputError):
            return "".join(self._apply(_PROBE, 1).split(_PROBE.messages[0]["content"])[1:])
        return ""


def _end_within(whole: Rendering, shorter: Rendering) -> int | None:
    """Where the text of a chat's first messages ends in the whole chat's. They are compared from their last mark on."""
    if whole.text.startswith(shorter.text):
        return len(shorter.text)
    if not (shared := shorter.ends.keys() & whole.ends.keys()):
        return None
    last = max(shared, key=shorter.ends.__getitem__)
    agreeing = map(str.__eq__, shorter.text[shorter.ends[last] :], whole.text[whole.ends[last] :])
    return whole.ends[last] + sum(takewhile(bool, agreeing))
