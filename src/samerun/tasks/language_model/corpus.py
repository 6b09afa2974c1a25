"""The tokens of some files, made once and kept in the cache."""

import struct
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from samerun import InputError
from samerun.errors import listing
from samerun.tasks.language_model.cache import cached
from samerun.tasks.language_model.digests import content_digest
from samerun.tasks.language_model.mapped import MappedArray
from samerun.tasks.language_model.records import file_format, read_documents
from samerun.tasks.language_model.tokenizer import Tokenizer


class Corpus:
    """All documents' tokens end to end, and the offsets at which the documents start and the last ends."""

    def __init__(self, folder: Path, dtype: str) -> None:
        self.identity = folder.name
        self._tokens = MappedArray(folder / "tokens", dtype)
        self._offsets = MappedArray(folder / "offsets", "<i8")

    def lengths(self) -> Iterator[int]:
        return (end - start for start, end in pairwise(self._offsets))

    def read(self, document: int, start: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """A piece's tokens and their targets. A target that is not to be learned would be masked here."""
        start += int(self._offsets.read(document, document + 1)[0])
        span = self._tokens.read(start, start + length + 1)
        return span[:-1], span[1:]


def tokenise(files: list[Path], tokenizer: Tokenizer, text_field: str, setting: str) -> Corpus:
    dtype = "<u2" if tokenizer.vocabulary <= 1 << 16 else "<u4"

    def build(folder: Path) -> None:
        _write(folder, files, tokenizer, text_field, dtype)
        for path, digest in zip(files, digests, strict=True):
            # Otherwise the new text's tokens would be filed under the old text's key.
            if content_digest(path) != digest:
                raise InputError(f"{path} changed while it was being read. Start again once it is complete.")

    try:
        digests = [content_digest(path) for path in files]
        key = [tokenizer.identity, text_field, digests, [file_format(path) for path in files]]
        return Corpus(cached("tokens", key, build), dtype)
    except InputError as error:
        raise InputError(str(error), setting) from None


def _write(folder: Path, files: list[Path], tokenizer: Tokenizer, text_field: str, dtype: str) -> None:
    empty_length = sum(map(len, tokenizer.encode([])))
    has_text = False
    end = 0
    with (folder / "tokens").open("wb") as tokens, (folder / "offsets").open("wb") as offsets:
        offsets.write(struct.pack("<q", end))
        for path in files:
            for document in read_documents(path, text_field):
                start = end
                for part in tokenizer.encode(document):
                    tokens.write(part.astype(dtype).tobytes())
                    end += len(part)
                offsets.write(struct.pack("<q", end))
                has_text |= end - start > empty_length
    if not has_text:
        raise InputError(f"There is no text in {listing(map(str, files), 3)}. Give files that have some.")
