"""Keeps the scored text apart from the trained text. Records are known by a hash of their tokens."""

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import islice
from typing import Literal

from samerun.data.cache import cached_json
from samerun.data.packing import Chunk
from samerun.errors import InputError
from samerun.text.corpus import HASHES, Corpus, Kind, Record

logger = logging.getLogger("samerun")

Overlap = Literal["refuse", "drop"]

# A file with this much of its source's tokens is a corpus in itself, and holding it out whole would cost too much.
_LARGE_FRACTION = 1 / 8


@dataclass(frozen=True)
class Split:
    """A record is held out if its hash lies in the lowest `fraction` of all hashes, or as these lists of hashes say."""

    fraction: float = 0.0
    held_out: Sequence[int] = ()
    trained: Sequence[int] = ()
    divided: Sequence[int] = ()
    """Their last `fraction` is held out."""

    def chunks(self, corpus: Corpus, context: int, held_out: bool) -> Iterator[Chunk]:
        for record, end in self.ends(corpus):
            start, stop = (end, record.length) if held_out else (0, end)
            yield from corpus.chunks(record, start, stop, context)

    def ends(self, corpus: Corpus) -> Iterator[tuple[Record, int]]:
        """Each record, with how many of its first targets are trained on."""
        held_out, trained, divided = set(self.held_out), set(self.trained), set(self.divided)
        for record in corpus.records():
            if record.hash in divided:
                yield record, min(max(round(record.length * (1 - self.fraction)), 1), record.length - 1)
            elif record.hash not in trained and (record.hash < self.fraction * HASHES or record.hash in held_out):
                yield record, 0
            else:
                yield record, record.length


@dataclass(frozen=True)
class OldSplit:
    """Under the defaults of v0.1: chunks or pairs by their place, spread evenly. Stored runs depend on each line."""

    fraction: float

    def chunks(self, corpus: Corpus, context: int, held_out: bool) -> Iterator[Chunk]:
        def every_chunk() -> Iterator[Chunk]:
            return (chunk for record in corpus.records() for chunk in corpus.chunks(record, 0, record.length, context))

        total = sum(1 for _ in (corpus.records() if corpus.has_pairs else every_chunk()))
        count = min(max(round(total * self.fraction), 1), total - 1)
        if corpus.has_pairs:
            pairs = {(2 * number + 1) * total // (2 * count) for number in range(count)}
            chosen = {2 * pair + answer for pair in pairs for answer in (0, 1)}
        else:
            generator = random.Random(0)
            ranges = (range(total * number // count, total * (number + 1) // count) for number in range(count))
            chosen = {places[int(generator.random() * len(places))] for places in ranges}
        return (chunk for place, chunk in enumerate(every_chunk()) if (place in chosen) == held_out)


def hold_out(sources: Sequence[Corpus], fraction: float, context: int) -> Split:
    """One split for all sources, so that copies fall on one side. Each source gives text to both sides if it can."""

    def choose() -> object:
        divided = sorted({record.hash for corpus in sources for record in _too_large(corpus, fraction, context)})
        held_out, trained = list[int](), list[int]()
        split = Split(fraction, held_out, trained, divided)
        for corpus in sources:
            if all(end == record.length for record, end in split.ends(corpus)):
                held_out.append(min(corpus.records(), key=lambda record: (record.is_empty, record.hash)).hash)
        for corpus in sources:
            if not any(end for _, end in split.ends(corpus)):
                trained.append(max(corpus.records(), key=lambda record: (not record.is_empty, record.hash)).hash)
        if all(end == record.length for corpus in sources for record, end in split.ends(corpus)):
            raise InputError(
                "The data is one short document, or copies of one, so nothing can be held out for validation. "
                "Give more data or val_data, or set val_share to 0.",
                "task_args.data",
            )
        return astuple(split)

    # Going through all records takes too long for every start.
    return Split(*cached_json("rows", ["split", [corpus.identity for corpus in sources], fraction, context], choose))


def without_repeats(val: Corpus, sources: Sequence[Corpus], overlap: Overlap, name: str) -> Split | None:
    """A split that holds out all of `val` but its copies of trained records. None if it has no such copies."""

    def find() -> object:
        known = {record.hash for record in val.records() if not record.is_empty}
        both = {record.hash for corpus in sources for record in corpus.records() if record.hash in known}
        repeats = (record for record in val.records() if record.hash in both)
        first = [val.beginning(record) for record in islice(repeats, 1)]
        return sorted(both), len(first) + sum(1 for _ in repeats), first, both == known

    hashes, count, first, is_all = cached_json("rows", ["repeats", val.identity, [c.identity for c in sources]], find)
    if not count:
        return None
    scored = f"the validation set {name}" if name else "the validation data"
    found = f"{count:,} record(s) of {scored} are also in the training data. The first starts with {first[0]!r}."
    if is_all or overlap == "refuse":
        way_on = "That is all of them. Give other files, or hold some out with val_share in their place."
        if not is_all:
            way_on = "Remove them from either, or set task_args.val_overlap to drop to score only the others."
        raise InputError(f"{found}\nValidation would score text that was trained on. {way_on}", "task_args.val_data")
    logger.warning("%s They are left out of validation.", found)
    return Split(1.0, trained=hashes)


def _too_large(corpus: Corpus, fraction: float, context: int) -> Iterator[Record]:
    """Files much larger than the held-out fraction, and a text that is its source's only one."""
    total = sum(record.length for record in corpus.records())
    first = next(corpus.records())
    is_alone = all(record.hash == first.hash for record in corpus.records())
    for record in corpus.records():
        is_large = record.kind == Kind.FILE and record.length >= max(_LARGE_FRACTION, 2 * fraction) * total
        if record.length > context and (is_large or (is_alone and record.kind != Kind.PROMPTED)):
            yield record
