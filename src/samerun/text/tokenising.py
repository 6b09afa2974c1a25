"""Turns files into a corpus in the cache, or finds the one that they have given before."""

import hashlib
import json
import logging
import struct
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from samerun import InputError
from samerun.errors import listing
from samerun.text.batching import Stretch, encode
from samerun.text.cache import cached
from samerun.text.corpus import HASHES, Corpus, Kind
from samerun.text.digests import content_digest
from samerun.text.documents import PAIR
from samerun.text.formats import Format, format_of
from samerun.text.notes import Notes
from samerun.text.opening import DataFile
from samerun.text.overlong import Fitting
from samerun.text.records import Reading, read_documents
from samerun.text.tokenizer import Tokenizer

logger = logging.getLogger("samerun")

_PACKED = ".gz", ".bz2", ".xz", ".zst", ".parquet"


def tokenise(
    paths: list[Path], tokenizer: Tokenizer, reading: Reading, fitting: Fitting | None, setting: str
) -> Corpus:
    dtype = "<u2" if tokenizer.vocabulary <= 1 << 16 else "<u4"

    def build(folder: Path) -> None:
        notes = Notes()
        documents = (document for file in files for document in read_documents(file, files[file], reading, notes))
        stretches = _with_progress(encode(documents, tokenizer, notes), paths)
        if not _write(folder, fitting.apply(stretches, notes) if fitting else stretches, dtype):
            cause = " ".join(notes.lines()) if notes.lines() else "Give files that have some."
            raise InputError(f"There is no text in {listing(map(str, paths), 3)}. {cause}")
        (folder / "notes.json").write_text(json.dumps(notes.lines()))
        for path, digest in zip(paths, digests, strict=True):
            # Otherwise the new text's tokens would be filed under the old text's key.
            if content_digest(path) != digest:
                raise InputError(f"{path} changed while it was being read. Start again once it is complete.")

    try:
        digests = [content_digest(path) for path in paths]
        files = {file: format_of(file, reading.format) for file in (DataFile(path, reading.encoding) for path in paths)}
        _check_formats(files, reading)
        folder = cached("tokens", [tokenizer.identity, astuple(reading), fitting, digests, list(files.values())], build)
    except InputError as error:
        raise InputError(str(error), setting) from None
    for line in json.loads((folder / "notes.json").read_text()):
        logger.warning("%s", line)
    return Corpus(folder, dtype, tokenizer, reading.fields == PAIR)


def _check_formats(files: dict[DataFile, Format], reading: Reading) -> None:
    others = [str(file) for file, kind in files.items() if kind in ("text", "tokens")]
    if others and reading.fields == PAIR:
        raise InputError(f"{others[0]} is plain text, but task_args.dpo needs records with {listing(PAIR)}.")
    if len(others) == len(files) and reading.fields:
        raise InputError(
            f"task_args.text_field is set, but there are no records in {listing(others, 3)}. "
            "Remove it, or set task_args.format to what the files hold, such as jsonl."
        )


def _with_progress(stretches: Iterable[Stretch], paths: list[Path]) -> Iterator[Stretch]:
    """The bar takes a character for a byte, and has no end if a file is packed."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield from stretches
        return
    is_packed = any(path.suffix.lower() in _PACKED for path in paths)
    with Progress(console=console, transient=True) as progress:
        task = progress.add_task("Tokenising", total=None if is_packed else sum(path.stat().st_size for path in paths))
        for stretch in stretches:
            progress.advance(task, stretch.characters)
            yield stretch


def _write(folder: Path, stretches: Iterable[Stretch], dtype: str) -> bool:
    """Whether there was any text."""
    has_text, end, longest = False, 0, (0, "")
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "offsets").open("wb") as offsets,
        (folder / "prompts").open("wb") as prompts,
        (folder / "hashes").open("wb") as hashes,
        (folder / "kinds").open("wb") as kinds,
    ):
        offsets.write(struct.pack("<q", end))
        for _, document in groupby(stretches, lambda stretch: stretch.part):
            start, content = end, hashlib.sha256()
            for stretch in document:
                if stretch.learned is not None:
                    prompts.seek(end)  # the gap over plain texts reads as zeros
                    prompts.write((~stretch.learned).tobytes())
                tokens.write(written := stretch.tokens.astype(dtype).tobytes())
                content.update(written)
                end += len(stretch.tokens)
                has_text |= stretch.characters > 0
            offsets.write(struct.pack("<q", end))
            hashes.write(struct.pack("<q", int.from_bytes(content.digest()[:8]) % HASHES))
            kinds.write(bytes([kind := stretch.kind]))
            if kind == Kind.PROMPTED and end - start - 1 > longest[0]:
                longest = end - start - 1, stretch.place
        if prompts.tell():
            prompts.truncate(end)
    (folder / "longest.json").write_text(json.dumps(longest))
    return has_text
