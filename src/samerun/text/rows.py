"""A corpus as the rows of a training and a validation set. Which pieces make a row is cached as well."""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, Dataset

from samerun import Packer
from samerun.text.cache import cached
from samerun.text.corpus import Corpus
from samerun.text.holding_out import OldSplit, Split
from samerun.text.mapped import MappedArray

Batch = dict[str, Tensor]


class Rows(Dataset[Any]):
    """With packing, a `Packer`'s rows. Without, one piece's `tokens` and `targets`, not padded yet, or a pair's two."""

    def __init__(self, corpus: Corpus, index: Path, context: int, packing: bool, fingerprint: str) -> None:
        self._corpus = corpus
        self._pieces = MappedArray(index.with_suffix(".pieces"), "<i8")
        self._offsets = MappedArray(index.with_suffix(".offsets"), "<i8")
        self._context = context
        self._packing = packing
        self.samerun_fingerprint = fingerprint
        self.tokens = int(index.with_suffix(".tokens").read_text())
        """In all rows, without padding."""

    def samerun_show(self, index: int) -> str:
        return "\n".join(map(self._corpus.show, self[index] if self._corpus.has_pairs else [self[index]]))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        first, last = self._offsets.read(index, index + 2).tolist()
        places = self._pieces.read(3 * first, 3 * last).reshape(-1, 3).tolist()
        pieces = [self._corpus.read(*place) for place in places]
        if self._packing:
            return Packer(self._context).row(pieces)
        rows = [Packer(len(piece[0])).row([piece]) for piece in pieces]
        return rows if self._corpus.has_pairs else {"tokens": rows[0]["tokens"], "targets": rows[0]["targets"]}


class JoinedRows(ConcatDataset[Any]):
    """The held-out rows of a mixture's sources."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        super().__init__(parts)
        fingerprints = " ".join(part.samerun_fingerprint for part in parts)
        self.samerun_fingerprint = f"tokens {hashlib.sha256(fingerprints.encode()).hexdigest()[:12]}"


def collate_padded(rows: list[Batch]) -> Batch:
    """Pads to the longest row. Padding comes last, so causal attention needs no mask to ignore it."""
    return {
        name: pad_sequence([row[name] for row in rows], batch_first=True, padding_value=padding)
        for name, padding in (("tokens", 0), ("targets", Packer.IGNORED))
    }


def collate_pairs(pairs: list[list[Batch]]) -> Batch:
    return collate_padded([row for pair in pairs for row in pair])


def lay_out(corpus: Corpus, context: int, packing: bool, split: Split | OldSplit) -> tuple[Rows, Rows]:
    """The rows to train on, and those held out. The pieces of each are the same with and without packing."""

    def build(folder: Path) -> None:
        for name, held_out in ("train", False), ("val", True):
            pieces: Any = split.pieces(corpus, context, held_out)
            unpacked = zip(pieces, pieces, strict=True) if corpus.has_pairs else zip(pieces)
            _write(folder / name, Packer(context).fill(pieces) if packing else unpacked)
        content = hashlib.sha256()
        for piece in split.pieces(corpus, context, True):
            content.update(b"".join(part.astype("<i8").tobytes() for part in corpus.read(*piece)))
        (folder / "val.sha256").write_text(content.hexdigest())

    folder = cached("rows", [corpus.identity, context, packing, astuple(split)], build)
    val = Rows(corpus, folder / "val", context, packing, f"tokens {(folder / 'val.sha256').read_text()[:12]}")
    fingerprint = corpus.fingerprint
    if len(val) and isinstance(split, Split):
        fingerprint += f" without {val.samerun_fingerprint}"
    return Rows(corpus, folder / "train", context, packing, fingerprint), val


def _write(index: Path, rows: Iterable[Sequence[tuple[int, int, int]]]) -> None:
    end = tokens = 0
    with (
        index.with_suffix(".pieces").open("wb") as pieces,
        index.with_suffix(".offsets").open("wb") as offsets,
    ):
        offsets.write(struct.pack("<q", end))
        for row in rows:
            pieces.writelines(struct.pack("<3q", *piece) for piece in row)
            end += len(row)
            tokens += sum(length for *_, length in row)
            offsets.write(struct.pack("<q", end))
    index.with_suffix(".tokens").write_text(str(tokens))
