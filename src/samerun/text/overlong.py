"""What becomes of a record that does not fit in a row. Plain text needs none of this: it is cut into chunks."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from samerun.errors import InputError
from samerun.text.batching import Segment
from samerun.text.corpus import Corpus, Kind
from samerun.text.documents import Notes, Pair

Overlong = Literal["refuse", "drop", "cut"]


class LengthLimit(NamedTuple):
    """Drops or cuts records as they are tokenised."""

    choice: Overlong
    context: int

    def apply(self, segments: Iterable[Segment], notes: Notes) -> Iterator[Segment]:
        """A record's text is one segment, and a pair's two."""
        longer, segments = f"record(s) are longer than context, {self.context} tokens, and are", iter(segments)
        for segment in segments:
            record = [segment, next(segments)] if isinstance(segment.source, Pair) else [segment]
            is_affected = segment.kind == Kind.PROMPTED or (segment.kind == Kind.TEXT and self.choice == "drop")
            if not is_affected or all(len(part.tokens) - 1 <= self.context for part in record):
                yield from record
            elif self.choice == "drop":
                notes.add(f"{longer} dropped", segment.place)
            elif _has_answer(record := [part.cut(self.context + 1) for part in record]):
                notes.add(f"{longer} cut there", segment.place)
                yield from record
            else:
                notes.add(f"{longer} dropped, as no answer is left to learn once they are cut", segment.place)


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


def _has_answer(record: list[Segment]) -> bool:
    """Two answers that start alike show no preference."""
    is_tie = len(record) == 2 and np.array_equal(record[0].tokens, record[1].tokens)
    return not is_tie and all(part.learned is None or part.learned[1:].any() for part in record)
