"""A Hugging Face tokenizer, as the token cache needs it."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from samerun.errors import InputError
from samerun.hf.chats import Template
from samerun.text.documents import Chat, Completion, Notes, Text
from samerun.text.tokenizer import Encoded, Passage

# Tokens do not reach back over a lone space, so a long text can be cut before one without changing them.
_UP_TO_LAST_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)


class ModelTokenizer:
    """A text starts as the tokenizer would start it, and ends with its end token. A chat is all its template's."""

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
            lack = "an eos_token to end documents with" if tokenizer.eos_token_id is None else "a tokenizer.json"
            raise InputError(
                f"The tokenizer of {tokenizer.name_or_path} lacks {lack}. Save the model to a folder with one.",
                "task_args.model",
            )
        self._backend, self._template = tokenizer.backend_tokenizer, Template(tokenizer)
        self.vocabulary = vocabulary
        self.cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        # This call also turns off any truncation and padding that the backend was saved with.
        self._start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
        self._end = [tokenizer.eos_token_id]
        self.marks = [*self._start, *self._end]
        is_split = tokenizer.split_special_tokens
        self._start_texts, self._end_texts = (
            () if is_split else (t,) for t in (tokenizer.bos_token, tokenizer.eos_token)
        )
        rules = [tokenizer.backend_tokenizer.to_str(), tokenizer.split_special_tokens, tokenizer.chat_template]
        marks = [tokenizer.special_tokens_map, self._start, self._end, vocabulary]
        self.identity = hashlib.sha256(json.dumps([rules, marks], sort_keys=True, default=str).encode()).hexdigest()

    def passages(self, document: Text | Completion | Chat, notes: Notes) -> Iterator[Passage]:
        if isinstance(document, Chat):
            text, answers = self._template.render(document, notes)
            yield Passage(text, learned=answers)
        elif isinstance(document, Completion):
            # As one text: alone, the completion might get other tokens than the model will meet after this prompt.
            text = document.prompt + document.completion
            end = self._end_of(document.completion)
            yield Passage(text, self._start_of(text), end, [(len(document.prompt), len(text))])
        else:
            texts = _cut_between_words(document.parts)
            held = next(texts)
            before = self._start_of(held)
            for text in texts:
                yield Passage(held, before)
                held, before = text, []
            yield Passage(held, before, self._end_of(held))

    def prompt(self, text: str, system: str | None) -> list[int]:
        """The tokens to generate after: a user's turn if there is a chat template, and else the start of a text."""
        chat = self._template.prompt(text, system)
        if chat is None and system is not None:
            raise InputError("--system needs a chat template, and this model has none. Put it into the prompt.")
        passage = Passage(text, self._start_of(text)) if chat is None else Passage(chat)
        tokens: list[int] = self.encode([passage])[0][0].tolist()
        return tokens

    def encode(self, passages: Sequence[Passage]) -> list[Encoded]:
        has_prompts = any(passage.learned is not None for passage in passages)
        encode = self._backend.encode_batch if has_prompts else self._backend.encode_batch_fast
        encodings = encode([passage.text for passage in passages], add_special_tokens=False)
        return [
            (self._checked([*passage.before, *encoding.ids, *passage.after]), _learned(passage, encoding))
            for passage, encoding in zip(passages, encodings, strict=True)
        ]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(list(tokens), skip_special_tokens=False)

    def starts(self, text: str) -> Sequence[int]:
        return [start for start, _ in self._backend.encode(text, add_special_tokens=False).offsets]

    def _start_of(self, text: str) -> list[int]:
        """Text that a template has rendered has its own start and end."""
        return [] if self._start and text.startswith(self._start_texts) else self._start

    def _end_of(self, text: str) -> list[int]:
        return [] if text.rstrip().endswith(self._end_texts) else self._end

    def _checked(self, tokens: list[int]) -> np.ndarray:
        array = np.array(tokens, np.int64)
        if (largest := int(array.max(initial=0))) >= self.vocabulary:
            raise InputError(
                f"The tokenizer gives {self._backend.id_to_token(largest)!r} the number {largest}, but "
                f"the model's vocab_size is {self.vocabulary}. Give a model and a tokenizer that belong together."
            )
        return array


def _learned(passage: Passage, encoding: Any) -> np.ndarray | None:
    """A token is learned if its last character is."""
    if passage.learned is None:
        return None
    ends = np.array([end for _, end in encoding.offsets], np.int64)
    inside = np.zeros(len(ends), bool)
    for start, stop in passage.learned:
        inside |= (start < ends) & (ends <= stop)
    return np.concatenate([np.zeros(len(passage.before), bool), inside, np.ones(len(passage.after), bool)])


def _cut_between_words(parts: Iterable[str]) -> Iterator[str]:
    held = ""
    for part in parts:
        if held:
            cut = gap.end() if (gap := _UP_TO_LAST_GAP.match(held)) else len(held)
            yield held[:cut]
            held = held[cut:]
        held += part
    yield held
