"""Turns files into a corpus in the cache, or finds the one that they have given before."""

import hashlib
import json
import logging
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import astuple
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from samerun.data.cache import cached, content_digest
from samerun.data.places import File, location, on_disk, size_of
from samerun.errors import InputError, listing
from samerun.text.batching import Segment, encode
from samerun.text.corpus import HASHES, Corpus, Kind
from samerun.text.documents import PAIR, Notes
from samerun.text.formats import format_of
from samerun.text.opening import COMPRESSION, DataFile, Format
from samerun.text.origins import INDEX, SEGMENT
from samerun.text.overlong import LengthLimit
from samerun.text.records import Reading, read_documents
from samerun.text.tokenizer import Tokenizer

logger = logging.getLogger("samerun")


def tokenise(
    paths: list[File], tokenizer: Tokenizer, reading: Reading, limit: LengthLimit | None, setting: str
) -> Corpus:
    dtype = "<u2" if tokenizer.vocabulary <= 1 << 16 else "<u4"

    def build(folder: Path) -> None:
        notes = Notes()
        documents = (document for file in files for document in read_documents(file, files[file], reading, notes))
        segments = _with_progress(encode(documents, tokenizer, notes), paths)
        if not _write(folder, limit.apply(segments, notes) if limit else segments, dtype):
            cause = " ".join(notes.lines()) if notes.lines() else "Give files that have some."
            raise InputError(f"There is no text in {listing(map(str, paths), 3)}. {cause}")
        (folder / "notes.json").write_text(json.dumps(notes.lines()))
        for path, digest in zip(paths, digests, strict=True):
            # Otherwise the new text's tokens would be filed under the old text's key.
            if content_digest(on_disk(path)) != digest:
                raise InputError(f"{path} changed while it was being read. Start again once it is complete.")

    try:
        digests = [content_digest(on_disk(path)) for path in paths]
        numbered = (DataFile(path, reading.encoding, number) for number, path in enumerate(paths))
        files = {file: format_of(file, reading) for file in numbered}
        _check_formats(files, reading)
        key = [tokenizer.identity, astuple(reading), limit, digests, list(files.values()), SEGMENT.format]
        folder = cached("tokens", key, build)
    except InputError as error:
        raise InputError(str(error), setting) from None
    for line in json.loads((folder / "notes.json").read_text()):
        logger.warning("%s", line)
    return Corpus(folder, dtype, tokenizer, reading.fields == PAIR, list(files))


def _check_formats(files: dict[DataFile, Format], reading: Reading) -> None:
    others = [str(file) for file, kind in files.items() if kind in ("text", "tokens")]
    if others and reading.fields == PAIR:
        raise InputError(f"{others[0]} is plain text, but task_args.dpo needs records with {listing(PAIR)}.")
    if len(others) == len(files) and reading.fields:
        raise InputError(
            f"task_args.text_field is set, but there are no records in {listing(others, 3)}. "
            "Remove it, or set task_args.format to what the files hold, such as jsonl."
        )


def _with_progress(segments: Iterable[Segment], paths: list[File]) -> Iterator[Segment]:
    """The bar takes a character for a byte, and has no total if a file is compressed."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield from segments
        return
    is_compressed = any(re.fullmatch(rf"{COMPRESSION}|\.parquet", location(path).suffix.lower()) for path in paths)
    total = None if is_compressed else sum(map(size_of, paths))
    with Progress(console=console, transient=True) as progress:
        task = progress.add_task("Tokenising", total=total)
        for segment in segments:
            progress.advance(task, segment.characters)
            yield segment


def _write(folder: Path, segments: Iterable[Segment], dtype: str) -> bool:
    """Whether there was any text."""
    has_text, end, longest = False, 0, (0, "")
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "offsets").open("wb") as offsets,
        (folder / "prompts").open("wb") as prompts,
        (folder / "hashes").open("wb") as hashes,
        (folder / "kinds").open("wb") as kinds,
        (folder / INDEX).open("wb") as index,
    ):
        offsets.write(struct.pack("<q", end))
        for _, document in groupby(segments, lambda segment: segment.part):
            start, content, lines = end, hashlib.sha256(), 0
            for segment in document:
                place = segment.place
                index.write(SEGMENT.pack(end, place.file, place.line + lines, place.is_row, segment.newlines))
                lines += segment.newlines
                if segment.learned is not None:
                    prompts.seek(end)  # the gap over plain texts reads as zeros
                    prompts.write((~segment.learned).tobytes())
                tokens.write(written := segment.tokens.astype(dtype, copy=False).data)
                content.update(written)
                end += len(segment.tokens)
                has_text |= segment.characters > 0
            offsets.write(struct.pack("<q", end))
            hashes.write(struct.pack("<q", int.from_bytes(content.digest()[:8]) % HASHES))
            kinds.write(bytes([kind := segment.kind]))
            if kind == Kind.PROMPTED and end - start - 1 > longest[0]:
                longest = end - start - 1, segment.place
        if prompts.tell():
            prompts.truncate(end)
    (folder / "longest.json").write_text(json.dumps(longest))
    return has_text
