"""The tokens of some files, as the cache keeps them. They are read through a memory map."""

import hashlib
import json
import mmap
from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import lru_cache
from itertools import count, groupby, pairwise
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from torch import Tensor

from samerun.data.cache import content_digest
from samerun.data.origins import Origin
from samerun.data.packing import Chunk, Packer
from samerun.text.opening import DataFile
from samerun.text.origins import Origins
from samerun.text.tokenizer import Tokenizer

HASHES = 1 << 63
"""A record's hash is below this."""
# Pages that were read count as resident until they are unmapped, so a long run would seem to load the whole
# corpus. Unmapping them now and then is cheap: they stay in the system's page cache.
_READS_BETWEEN_RELEASES = 16
_SCAN_ITEMS = 1 << 14
# Each map holds a file open, and a process may often have only 1,024 open, or 256 on macOS.
_MOST_MAPS = 128


class Kind(IntEnum):
    TEXT = 0
    """A record that is learned whole."""
    FILE = 1
    """Plain text or tokens."""
    PROMPTED = 2
    """A prompt with its completion, a chat, or an answer of a pair."""


class Record(NamedTuple):
    """One document, or a pair's two."""

    document: int
    hash: int
    """Of its tokens."""
    kind: int
    length: int
    """In targets. Of a pair, the longer answer's."""

    @property
    def is_empty(self) -> bool:
        """Whether it has no more to predict than its end."""
        return self.length <= 1


class MappedArray:
    """A file of numbers. It holds only the path, so a loader's workers share the pages and copy nothing."""

    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        self._path = path
        self._dtype = np.dtype(dtype)
        self._length = path.stat().st_size // self._dtype.itemsize
        self._reads = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self), _SCAN_ITEMS):
            yield from self.read(start, start + _SCAN_ITEMS).tolist()

    def read(self, start: int, stop: int) -> np.ndarray:
        pages, mapped = _map(self, self._path, self._dtype)
        items = mapped[start:stop].astype(np.int64)
        self._reads += 1
        if self._reads % _READS_BETWEEN_RELEASES == 0:
            pages.madvise(mmap.MADV_DONTNEED)
        return items


@lru_cache(_MOST_MAPS)
def _map(_owner: MappedArray, path: Path, dtype: np.dtype) -> tuple[mmap.mmap, np.ndarray]:
    """By its owner too, as a file that was built again has the old one's path."""
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pages, np.frombuffer(pages, dtype)


class Corpus:
    """All documents' tokens end to end, and the offsets at which the documents start and the last ends."""

    def __init__(self, folder: Path, dtype: str, tokenizer: Tokenizer, has_pairs: bool, files: list[DataFile]) -> None:
        self.identity, self.has_pairs, self._folder, self._decode = folder.name, has_pairs, folder, tokenizer.decode
        self._tokens = MappedArray(folder / "tokens", dtype)
        self._origins = Origins(folder, self._tokens.read, tokenizer, files)
        self._offsets = MappedArray(folder / "offsets", "<i8")
        self._hashes, self._kinds = MappedArray(folder / "hashes", "<i8"), MappedArray(folder / "kinds", "u1")
        # A byte for each token, 1 in prompts. It is empty if there are none.
        self._prompts = MappedArray(folder / "prompts", "u1") if (folder / "prompts").stat().st_size else None
        self.longest_prompted: tuple[int, str] = tuple(json.loads((folder / "longest.json").read_text()))
        """Its length and its place."""

    @property
    def fingerprint(self) -> str:
        """Of the tokens, so that it is the same for a file that was only saved in another way."""
        digests = [content_digest(self._folder / name) for name in ("tokens", "offsets", "prompts")]
        return f"tokens {hashlib.sha256(''.join(digests).encode()).hexdigest()[:12]}"

    def records(self) -> Iterator[Record]:
        lengths = (end - start - 1 for start, end in pairwise(self._offsets))
        documents = map(Record, count(), self._hashes, self._kinds, lengths)
        if not self.has_pairs:
            return documents
        return (
            Record(first.document, (first.hash + second.hash) % HASHES, first.kind, max(first.length, second.length))
            for first, second in zip(documents, documents, strict=True)
        )

    def chunks(self, record: Record, start: int, stop: int, context: int) -> Iterator[Chunk]:
        """Its targets from `start` to `stop`, in chunks that have something to learn. Of a pair, its two answers."""
        if self.has_pairs:
            offsets = self._offsets.read(record.document, record.document + 3).tolist() if start < stop else []
            for document, (first, end) in enumerate(pairwise(offsets), record.document):
                yield Chunk(document, 0, min(context, end - first - 1))
            return
        for first in range(start, stop, context):
            chunk = Chunk(record.document, first, min(context, stop - first))
            if record.kind != Kind.PROMPTED or (self.read(*chunk)[1] != Packer.IGNORED).any():
                yield chunk

    def beginning(self, record: Record) -> str:
        """Enough of its text to search for."""
        start, end = self._offsets.read(record.document, record.document + 2).tolist()
        return self._decode(self._tokens.read(start, min(end, start + 80)).tolist())

    def read(self, document: int, start: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """A chunk's tokens and their targets."""
        start += int(self._offsets.read(document, document + 1)[0])
        span = self._tokens.read(start, start + length + 1)
        if self._prompts is None:
            return span[:-1], span[1:]
        return span[:-1], np.where(self._prompts.read(start + 1, start + length + 1), Packer.IGNORED, span[1:])

    def origin(self, document: int, start: int, length: int) -> Origin:
        """Of a chunk, with its last target."""
        first, end = self._offsets.read(document, document + 2).tolist()
        span = range(first + start, first + start + length + 1)
        prompt_tokens = int(self._prompts.read(span.start, span.stop).argmin()) if self._prompts else 0
        return self._origins.of(span, range(first, end), prompt_tokens)

    def show(self, row: Mapping[str, Tensor]) -> str:
        """A row's text, with what the loss counts between « and », and a line for each chunk."""
        tokens, targets = row["tokens"].tolist(), row["targets"].tolist()
        starts = [place for place, position in enumerate(row.get("positions", [0])) if position == 0]
        lines = []
        for start, end in pairwise([*starts, len(tokens)]):
            counted = [False, *(target != Packer.IGNORED for target in targets[start:end])]
            if any(counted):  # or it is padding
                marked = zip([*tokens[start:end], *targets[end - 1 : end] * counted[-1]], counted, strict=False)
                runs = ((key, self._decode([token for token, _ in run])) for key, run in groupby(marked, itemgetter(1)))
                lines.append("".join(f"«{text}»" if is_counted else text for is_counted, text in runs))
        return "\n".join(repr(line)[1:-1] for line in lines)
