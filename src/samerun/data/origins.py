"""Where a sample comes from. A dataset tells through `samerun_origins`, given an index or, of a stream, a sample."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from samerun.data.fetching import unwrapped

_SHOWN_CHARACTERS = 60


@dataclass(frozen=True)
class Origin:
    """One of a sample's documents, or its image."""

    file: str | None = None
    line: int | None = None
    """From 1: where the record or the passage starts."""
    text: str | None = None
    alone: Callable[[], Any] | None = field(default=None, compare=False, repr=False)
    """Gives the sample with only this document counted in the loss."""
    is_row: bool = False
    """Whether `line` counts the rows of a table, or the samples of a shard."""
    answer: str | None = field(default=None, compare=False)
    """The text from the first token that the loss counts, if a prompt comes before it."""

    def as_json(self) -> dict[str, Any]:
        return {"file": self.file, "line": self.line, "text": self.text}

    def __str__(self) -> str:
        """One short line."""
        place = (self.file or "") + ("" if self.line is None else f"{', row ' if self.is_row else ':'}{self.line}")
        text = f"...{self.answer}" if self.answer else self.text or ""  # chats often start with the same system prompt
        start = json.dumps(text[:_SHOWN_CHARACTERS] + "..." * (len(text) > _SHOWN_CHARACTERS), ensure_ascii=False)
        return escaped("  ".join(filter(None, [place, text and start])))


def escaped(text: str) -> str:
    """Data may hold line breaks, a terminal's control sequences, and names that are not Unicode."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def origins_of(dataset: Any, index: Any) -> list[Origin]:
    """The main one first. A subclass with a `__getitem__` of its own may give any sample for an index."""
    if hasattr(type(dataset), "samerun_origins"):
        return list(dataset.samerun_origins(index))
    if inner := unwrapped(dataset, index):
        return origins_of(*inner)
    get = getattr(type(dataset), "__getitem__", None)
    if getattr(get, "__module__", None) == "torchvision.datasets.folder":
        path, label = dataset.samples[index]
        return [Origin(str(path), text={n: name for name, n in dataset.class_to_idx.items()}.get(label))]
    return []
