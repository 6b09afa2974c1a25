"""Which fields of a record are read, and which others would change what it means."""

from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

from samerun.errors import InputError, listing, suggest
from samerun.text.documents import PAIR, Fields
from samerun.text.messages import as_flag, folded
from samerun.text.opening import Place

_USUAL: tuple[Fields, ...] = ("text",), ("messages",), ("prompt", "completion")
_OTHERS: tuple[Fields, ...] = ("conversations",), ("instruction", "output"), ("instruction", "response")
"""ShareGPT's, Alpaca's and Dolly's, for records that have none of the usual fields."""

SYSTEM = "system", "system_prompt", "systemprompt", "system_message"
_PROMPTS = {*SYSTEM, "prompt", "instruction", "input", "context", "history", "conversations", "tools", "functions"}
_ATTACHMENTS = {"question", "query", "passage", "documents", "choices", "options", "messages", "chat_template_kwargs"}
_MEDIA = {"image", "images", "audio", "audios", "video", "videos"}
_ANSWERS = {"completion", "output", "response", "answer"}
_SWITCHES = {"label", "loss", "train"}
_WEIGHTS = {"weight", "loss_weight", "sample_weight", "loss_scale"}

_BESIDE_A_TEXT = _PROMPTS | _ANSWERS
_BESIDE_AN_ANSWER = _PROMPTS | _ATTACHMENTS | _MEDIA
KNOWN = frozenset({"text", *PAIR} | _BESIDE_A_TEXT | _BESIDE_AN_ANSWER | _SWITCHES | _WEIGHTS)
"""A field of any other name is metadata, unless `text_field` names it."""


class Record:
    """Remembers which of its fields were read, so that none that matters is ignored in silence."""

    def __init__(self, values: Mapping[str, Any], place: Place, has_old_defaults: bool) -> None:
        self.values, self.place, self.has_old_defaults = values, place, has_old_defaults
        self._read: set[str] = set()

    def read(self, name: str) -> Any:
        """None for a field that is missing or null."""
        self._read.add(name)
        return None if _is_null(value := self.values.get(name)) else value

    def adds_to_what_was_read(self, name: str) -> bool:
        """Many published sets repeat a part of the chat or the prompt in a field of its own."""
        if not (texts := list(_texts(self.values.get(name)))):
            return False
        read = "\n".join(text for other in self._read for text in _texts(self.values.get(other)))
        return any(text not in read for text in texts)

    def check_text(self) -> None:
        """For a record that is about to be learned whole, though the user has not said so."""
        for name in self._unread(_BESIDE_A_TEXT):
            is_answer = folded(name) in _ANSWERS
            if any(_texts(self.values[name])) if is_answer else self.adds_to_what_was_read(name):
                order = f"[text, {name}]" if is_answer else f"[{name}, text]"
                raise InputError(
                    f"{self.place}: the record has {name!r} beside 'text', so it is unclear what to learn.\n"
                    f"Set task_args.text_field to text to learn that alone and whole, or to {order} for a prompt and "
                    "its completion. If 'text' only repeats other fields, set task_args.ignore_fields to [text]."
                )

    def check_answer(self, fields: Fields, *, is_chat: bool, ends_unanswered: bool) -> None:
        for name in self._unread(_BESIDE_AN_ANSWER | _ANSWERS if ends_unanswered else _BESIDE_AN_ANSWER):
            if self.adds_to_what_was_read(name):
                way = "Move it into the messages" if is_chat else "Move it into 'prompt'"
                if folded(name) in _MEDIA:
                    way = "Only text is read. Remove such records"
                elif not is_chat and fields != PAIR and isinstance(self.values[name], str):
                    way = f"To start the prompt with it, set task_args.text_field to [{', '.join((name, *fields))}]"
                self._refuse(name, f"has {name!r}, which the model would not see", way)
        for name in self._unread(_SWITCHES):
            # A number may be a class or a score.
            if str(self.values[name]).strip().lower() == "false":
                self._refuse(name, f"has {name!r} false, but its answer would be learned", "Remove such records")
        for name in self._unread(_WEIGHTS):
            if any(_texts(weight := self.values[name])) and as_flag(weight) is not True:
                self._refuse(name, f"has {name!r} {weight}, but all records weigh the same", "Remove such records")

    def _unread(self, names: Collection[str]) -> list[str]:
        return [name for name in self.values if name not in self._read and folded(name) in names]

    def _refuse(self, name: str, cause: str, way: str) -> None:
        raise InputError(
            f"{self.place}: the record {cause}.\n{way}. Or, if the field does not matter, add {name} to "
            "task_args.ignore_fields."
        )


def candidates(fields: Fields) -> list[str]:
    return list(fields) or [name for usual in (*_USUAL, *_OTHERS) for name in usual]


@lru_cache(256)
def standard_names(names: tuple[str, ...], fields: Fields, ignored: Fields) -> tuple[str | None, ...]:
    """Each name as it is spelled in `fields` or `KNOWN`, and None for one that is ignored."""
    standard = {folded(name): name for name in (*KNOWN, *fields)}
    left_out = {folded(name) for name in ignored if name not in names}

    def spelled(name: str) -> str | None:
        if name in ignored or folded(name) in left_out:
            return None
        usual = standard.get(folded(name), name)
        return name if name in fields or usual in names else usual

    return tuple(map(spelled, names))


def old_names(names: tuple[str, ...], fields: Fields, *, is_csv: bool) -> tuple[str | None, ...]:
    """Those that v0.1 read, and None for the others. Only in CSV and TSV could they be in another letter case."""
    read = [*candidates(fields), "tools", "functions", "system", "input", "history", "chat_template_kwargs"]
    respelled = {name.casefold(): name for name in read if is_csv and name not in names}
    return tuple(name if name in read else respelled.get(name.casefold()) for name in names)


def check_unique(names: Collection[str | None], fields: Fields, subject: str, kind: str) -> None:
    for name in KNOWN.union(fields).intersection(names) if len(set(names)) < len(names) else ():
        if (count := list(names).count(name)) > 1:
            raise InputError(f"{subject} has {count} {kind}s named {name!r}. Rename all but one.")


def choose(fields: Fields, record: Mapping[str, Any], subject: str, kind: str) -> Fields:
    """The fields to read. A table gives every record all its columns, so those with a value come first."""
    if fields == PAIR:
        for name in PAIR[1:]:
            if name not in record:
                raise InputError(f"{subject} has no {kind} {name!r}, which task_args.dpo needs.")
        return PAIR
    options = [fields] if fields else _USUAL
    for names in {name for name, value in record.items() if not _is_null(value)}, set(record):
        present = [option for option in options if names.issuperset(option)]
        if len(present) > 1:
            settings = (option[0] if len(option) == 1 else f"[{listing(option)}]" for option in present)
            raise InputError(
                f"{subject} has both {present[0][-1]!r} and {present[1][-1]!r}, so it is unclear which to learn.\n"
                f"Set task_args.text_field to {' or '.join(settings)}."
            )
        if found := present or [option for option in _OTHERS if not fields and names.issuperset(option)]:
            return found[0]
    if not fields and names.issuperset(PAIR[1:]):
        raise InputError(f"{subject} is a preference pair. Set task_args.dpo, as in {{beta: 0.1}}, to train on those.")
    if not fields and "input_ids" in names:
        raise InputError(
            f"{subject} holds tokens. Give the text or the chats that they were made from, or a token file."
        )
    nearest = max(options, key=lambda option: len(names.intersection(option)))
    missing = next(name for name in nearest if name not in names)
    only = f", only {listing(repr(name[:40]) for name in record)}" if record else ""
    raise InputError(
        f"{subject} has no {kind} {missing!r}{only}.{suggest(missing, record)}\n"
        f"Set task_args.text_field to the {kind} that holds the text, fix the file, or leave it out with a glob.\n"
        "For a prompt and its completion, name both, as in [question, answer]."
    )


def _is_null(value: object) -> bool:
    """pandas has NaN for a missing value."""
    return value is None or value != value


def _texts(value: object) -> Iterator[str]:
    """The strings and numbers in a value, at any depth, as stripped text."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif not _is_null(value) and (text := str(value).strip()) not in ("", "[]", "{}"):
        yield text
