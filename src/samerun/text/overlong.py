"""What becomes of a record that does not fit in a row. Plain text needs none of this: it is cut into pieces."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from samerun import InputError
from samerun.text.batching import Stretch
from samerun.text.corpus import Corpus, Kind
from samerun.text.documents import Pair
from samerun.text.notes import Notes

Overlong = Literal["refuse", "drop", "cut"]


class Fitting(NamedTuple):
    """Drops or cuts records as they are tokenised."""

    choice: Overlong
    context: int

    def apply(self, stretches: Iterable[Stretch], notes: Notes) -> Iterator[Stretch]:
        """A record's text is one stretch, and a pair's two."""
        longer, stretches = f"record(s) are longer than context, {self.context} tokens, and are", iter(stretches)
        for stretch in stretches:
            record = [stretch, next(stretches)] if isinstance(stretch.source, Pair) else [stretch]
            is_affected = stretch.kind == Kind.PROMPTED or (stretch.kind == Kind.TEXT and self.choice == "drop")
            if not is_affected or all(len(part.tokens) - 1 <= self.context for part in record):
                yield from record
            elif self.choice == "drop":
                notes.add(f"{longer} dropped", stretch.place)
            elif _has_answer(record := [part.cut(self.context + 1) for part in record]):
                notes.add(f"{longer} cut there", stretch.place)
                yield from record
            else:
                notes.add(f"{longer} dropped, as no answer is left to learn once they are cut", stretch.place)


def refuse_overlong(corpus: Corpus, context: int, setting: str) -> None:
    length, place = corpus.longest_prompted
    if length > context:
        count = sum(record.kind == Kind.PROMPTED and record.length > context for record in corpus.records())
        raise InputError(
            f"{count:,} record(s) with a prompt are longer than context, {context} tokens. The longest has {length}: "
            f"{place}.\nRaise task_args.context to {length}. Or set task_args.overlong to drop to leave them out, or "
            "to cut to keep the start of each.",
            setting,
        )


def _has_answer(record: list[Stretch]) -> bool:
    """Two answers that start alike show no preference."""
    is_tie = len(record) == 2 and np.array_equal(record[0].tokens, record[1].tokens)
    return not is_tie and all(part.learned is None or part.learned[1:].any() for part in record)
