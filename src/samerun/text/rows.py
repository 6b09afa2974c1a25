"""Text files as the rows of a training and a validation set. Which chunks make a row is cached too."""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, Dataset

from samerun.config.arguments import check_choice, check_whole_numbers
from samerun.data.cache import cached
from samerun.data.mixture import Mixture
from samerun.data.origins import Origin
from samerun.data.packing import Packer
from samerun.data.places import File
from samerun.text.corpus import Corpus, MappedArray
from samerun.text.documents import PAIR
from samerun.text.files import DataFiles
from samerun.text.holding_out import OldSplit, Overlap, Split, hold_out, without_repeats
from samerun.text.overlong import LengthLimit, Overlong, refuse_overlong
from samerun.text.records import Reading
from samerun.text.tokenising import tokenise
from samerun.text.tokenizer import Tokenizer

Batch = dict[str, Tensor]

_LONGEST_CONTEXT = 2**24


@dataclass(frozen=True)
class TextData:
    """How documents become samples. The fields are described under the task's arguments of these names."""

    reading: Reading
    context: int
    packing: bool
    overlong: Overlong
    val_share: float
    val_overlap: Overlap

    def __post_init__(self) -> None:
        check_whole_numbers(_LONGEST_CONTEXT, context=self.context)
        check_choice("overlong", self.overlong, get_args(Overlong))
        check_choice("val_overlap", self.val_overlap, get_args(Overlap))

    def task_fields(self, files: DataFiles, tokenizer: Tokenizer) -> dict[str, Any]:
        """The fields of a `Task` that describe its data."""
        is_old, has_pairs = self.reading.has_old_defaults, self.reading.fields == PAIR
        sources = [self._corpus(paths, tokenizer, "task_args.data") for paths in files.train.values()]
        split: Split | OldSplit = Split()
        if holds_out := bool(self.val_share) and not files.val:
            split = OldSplit(self.val_share) if is_old else hold_out(sources, self.val_share, self.context)
        trained, held_out = zip(*(self._rows(corpus, split) for corpus in sources), strict=True)

        def scored(name: str) -> Rows:
            corpus = self._corpus(files.val[name], tokenizer, "task_args.val_data")
            if is_old or files.are_the_same or not (rest := without_repeats(corpus, sources, self.val_overlap, name)):
                return self._rows(corpus, Split())[0]
            return self._rows(corpus, rest)[1]

        train, val = trained[0], held_out[0] if holds_out else None
        if files.weights:
            train = Mixture(dict(zip(files.train, zip(trained, files.weights, strict=True), strict=True)))
            val = JoinedRows(held_out) if holds_out else None
        if files.val:
            val = scored("") if [*files.val] == [""] else {name: scored(name) for name in files.val}
        tokens = self.context * (2 if has_pairs else 1) if is_old else _mean_tokens(trained, files.weights or [1.0])
        collate = None if self.packing else collate_pairs if has_pairs else collate_padded
        return {"train_data": train, "val_data": val, "collate": collate, "tokens_per_sample": tokens}

    def _corpus(self, paths: list[File], tokenizer: Tokenizer, setting: str) -> Corpus:
        # Under the defaults of v0.1, a long record that is not dropped is cut into chunks as plain text is.
        is_old = self.reading.has_old_defaults
        has_limit = self.overlong == "drop" or (self.overlong == "cut" and not is_old)
        limit = LengthLimit(self.overlong, self.context) if has_limit else None
        corpus = tokenise(paths, tokenizer, self.reading, limit, setting)
        if not is_old:
            refuse_overlong(corpus, self.context, setting)
        return corpus

    def _rows(self, corpus: Corpus, split: Split | OldSplit) -> tuple["Rows", "Rows"]:
        """The rows to train on, and those held out. The chunks of each are the same with and without packing."""
        context, packing = self.context, self.packing

        def build(folder: Path) -> None:
            for name, held_out in ("train", False), ("val", True):
                chunks: Any = split.chunks(corpus, context, held_out)
                unpacked = zip(chunks, chunks, strict=True) if corpus.has_pairs else zip(chunks)
                _write(folder / name, Packer(context).fill(chunks) if packing else unpacked)
            content = hashlib.sha256()
            for chunk in split.chunks(corpus, context, True):
                content.update(b"".join(part.astype("<i8").tobytes() for part in corpus.read(*chunk)))
            (folder / "val.sha256").write_text(content.hexdigest())

        folder = cached("rows", [corpus.identity, context, packing, astuple(split)], build)
        val = Rows(corpus, folder / "val", context, packing, f"tokens {(folder / 'val.sha256').read_text()[:12]}")
        fingerprint = corpus.fingerprint
        if len(val) and isinstance(split, Split):
            fingerprint += f" without {val.samerun_fingerprint}"
        return Rows(corpus, folder / "train", context, packing, fingerprint), val


class Rows(Dataset[Any]):
    """With packing, a `Packer`'s rows. Without, one chunk's `tokens` and `targets`, not padded yet, or a pair's two."""

    def __init__(self, corpus: Corpus, index: Path, context: int, packing: bool, fingerprint: str) -> None:
        self._corpus = corpus
        self._chunks = MappedArray(index.with_suffix(".chunks"), "<i8")
        self._offsets = MappedArray(index.with_suffix(".offsets"), "<i8")
        self._context = context
        self._packing = packing
        self.samerun_fingerprint = fingerprint
        self.tokens = int(index.with_suffix(".tokens").read_text())
        """In all rows, without padding."""

    def samerun_show(self, index: int) -> str:
        return "\n".join(map(self._corpus.show, self[index] if self._corpus.has_pairs else [self[index]]))

    def samerun_origins(self, index: int) -> list[Origin]:
        """A packed row has its longest chunk first, and a pair its chosen answer."""
        origins = [self._corpus.origin(*place) for place in self._places(index)]
        if not self._packing:
            return origins
        return [replace(origin, alone=partial(self._alone, index, number)) for number, origin in enumerate(origins)]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Any:
        chunks = [self._corpus.read(*place) for place in self._places(index)]
        if self._packing:
            return Packer(self._context).row(chunks)
        rows = [Packer(len(chunk[0])).row([chunk]) for chunk in chunks]
        return rows if self._corpus.has_pairs else {"tokens": rows[0]["tokens"], "targets": rows[0]["targets"]}

    def _places(self, index: int) -> list[list[int]]:
        index = range(len(self))[index]
        first, last = self._offsets.read(index, index + 2).tolist()
        return self._chunks.read(3 * first, 3 * last).reshape(-1, 3).tolist()

    def _alone(self, index: int, kept: int) -> Batch:
        chunks = enumerate(self._corpus.read(*place) for place in self._places(index))
        return Packer(self._context).row(
            (tokens, np.where(number == kept, targets, Packer.IGNORED)) for number, (tokens, targets) in chunks
        )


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


def _mean_tokens(sources: Sequence[Rows], weights: Sequence[float]) -> float:
    """In a sample, without padding."""
    means = (Fraction(rows.tokens, len(rows)) * Fraction(weight) for rows, weight in zip(sources, weights, strict=True))
    return float(sum(means) / sum(map(Fraction, weights)))


def _write(index: Path, rows: Iterable[Sequence[tuple[int, int, int]]]) -> None:
    end = tokens = 0
    with (
        index.with_suffix(".chunks").open("wb") as chunks,
        index.with_suffix(".offsets").open("wb") as offsets,
    ):
        offsets.write(struct.pack("<q", end))
        for row in rows:
            chunks.writelines(struct.pack("<3q", *chunk) for chunk in row)
            end += len(row)
            tokens += sum(length for *_, length in row)
            offsets.write(struct.pack("<q", end))
    index.with_suffix(".tokens").write_text(str(tokens))
