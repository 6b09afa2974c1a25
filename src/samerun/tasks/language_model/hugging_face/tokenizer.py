"""A Hugging Face tokenizer, as the token cache needs it."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from samerun import InputError
from samerun.tasks.language_model.documents import Chat, Completion
from samerun.tasks.language_model.hugging_face import chats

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
        self._tokenizer = tokenizer
        self.vocabulary = vocabulary
        self._start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
        self._end = [tokenizer.eos_token_id]
        rules = [tokenizer.backend_tokenizer.to_str(), tokenizer.split_special_tokens, tokenizer.chat_template]
        marks = [tokenizer.special_tokens_map, self._start, self._end, vocabulary]
        self.identity = hashlib.sha256(json.dumps([rules, marks], sort_keys=True, default=str).encode()).hexdigest()

    def encode(self, document: Iterable[str]) -> Iterator[np.ndarray]:
        yield self._checked(self._start)
        for text in _cut_between_words(document):
            yield self._checked(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        yield self._checked(self._end)

    def encode_answers(self, document: Completion | Chat) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(document, Chat):
            tokens, learned = self._with_spans(*chats.render(self._tokenizer, document))
            return self._checked(tokens), np.array(learned)
        # As one text: alone, the completion might get other tokens than the model will meet after this prompt.
        text = document.prompt + document.completion
        tokens, learned = self._with_spans(text, [(len(document.prompt), len(text))])
        return self._checked(self._start + tokens + self._end), np.array([False] * len(self._start) + learned + [True])

    def _with_spans(self, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[bool]]:
        """The tokens, and for each whether its last character lies in one of the spans."""
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        inside = [any(start < end <= stop for start, stop in spans) for _, end in encoded["offset_mapping"]]
        return encoded["input_ids"], inside

    def _checked(self, tokens: list[int]) -> np.ndarray:
        if (largest := max(tokens, default=0)) >= self.vocabulary:
            raise InputError(
                f"The tokenizer gives {self._tokenizer.convert_ids_to_tokens(largest)!r} the number {largest}, but "
                f"the model's vocab_size is {self.vocabulary}. Give a model and a tokenizer that belong together."
            )
        return np.array(tokens, np.int64)


def _cut_between_words(parts: Iterable[str]) -> Iterator[str]:
    held = ""
    for part in parts:
        if held:
            cut = gap.end() if (gap := _UP_TO_LAST_GAP.match(held)) else len(held)
            yield held[:cut]
            held = held[cut:]
        held += part
    yield held
